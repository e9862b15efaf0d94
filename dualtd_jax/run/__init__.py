"""Runs: the step that joins source, learner and metrics, and the loops that take it."""
