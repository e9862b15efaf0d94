"""Grids of learners, settings and seeds: planning them, running them and storing them."""
