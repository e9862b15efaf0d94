"""Experiments as TOML files. Every key is checked before anything is built."""

from dualtd_jax.experiments.experiment import Experiment, load, named_problem

__all__ = ["Experiment", "load", "named_problem"]
