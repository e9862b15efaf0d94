"""Kernels: the learner's own `update`, translated, inside loops that are written here."""
