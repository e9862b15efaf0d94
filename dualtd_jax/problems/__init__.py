"""Markov decision processes with a policy to evaluate."""

from dualtd_jax.problems.classics import baird_star, boyan_chain, collision, random_walk
from dualtd_jax.problems.garnet import garnet
from dualtd_jax.problems.gridworlds import cliff_walking, four_rooms, gridworld
from dualtd_jax.problems.mountain_car import mountain_car
from dualtd_jax.problems.outcomes import Outcomes
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.random_mdp import random_mdp

__all__ = [
    "Outcomes",
    "Problem",
    "baird_star",
    "boyan_chain",
    "cliff_walking",
    "collision",
    "four_rooms",
    "garnet",
    "gridworld",
    "mountain_car",
    "random_mdp",
    "random_walk",
]
