"""Markov decision processes with a policy to evaluate."""

from dualtd_jax.problems.garnet import garnet
from dualtd_jax.problems.mountain_car import mountain_car
from dualtd_jax.problems.problem import Outcomes, Problem
from dualtd_jax.problems.random_mdp import random_mdp

__all__ = ["Outcomes", "Problem", "garnet", "mountain_car", "random_mdp"]
