"""Features for the primal form."""

from typing import Any

import numpy as np

from dualtd_jax import checks
from dualtd_jax.problems.problem import Problem, require_problem

MOST_ENTRIES = 2**31 - 1


def random(problem: Problem, k: int = 5, seed: int = 0) -> Any:
    """The paper's φ, (S, k): N(0, 1) entries, and zeros for terminal states."""
    features = _generator(seed).standard_normal(_shape(problem, k))
    return features * ~problem.terminal[:, None]


def binary(problem: Problem, k: int = 6, active: int = 3, seed: int = 0) -> Any:
    """Collision's features: `active` ones at random places, and zeros for terminal states."""
    shape = _shape(problem, k)
    ones = np.arange(shape[1]) < checks.whole_number("active", active, most=shape[1])
    features = _generator(seed).permuted(np.broadcast_to(ones, shape), axis=1)
    return 1.0 * features * ~problem.terminal[:, None]


def boyan(problem: Problem, k: int = 4) -> Any:
    """Boyan's features, which interpolate between `k` evenly spaced states, the last state first.

    >>> from dualtd_jax.problems import boyan_chain
    >>> boyan(boyan_chain())[11].tolist()
    [0.75, 0.25, 0.0, 0.0]
    """
    states, k = _shape(problem, k)
    distance = np.linspace(k - 1, 0, states)[:, None] - np.arange(k)
    return np.maximum(1 - np.abs(distance), 0)


def baird(problem: Problem) -> Any:
    """The features of Baird's star, (S, S + 1): 2wᵢ + w₈ in the upper states, w₇ + 2w₈ below."""
    require_problem(problem)
    states, _ = _shape(problem, problem.states + 1)
    features = np.c_[2 * np.eye(states), np.ones(states)]
    features[-1, -2:] = 1, 2
    return features


def _shape(problem: Problem, k: int) -> tuple[int, int]:
    require_problem(problem)
    return problem.states, checks.whole_number("k", k, most=MOST_ENTRIES // problem.states)


def _generator(seed: int) -> np.random.Generator:
    # A stream of its own: the same seed also draws the problem's rewards.
    return np.random.default_rng(checks.seed_number("seed", seed)).spawn(1)[0]
