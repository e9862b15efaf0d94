"""A problem's chain as a float64 matrix on the host: a NumPy array, or a sparse one of SciPy's."""

from typing import Any

import numpy as np

from dualtd_jax.problems.problem import Problem

_ALWAYS_DENSE = 500


def is_dense(problem: Problem) -> bool:
    """Whether an S×S array is small, or no larger than the problem itself."""
    return problem.states**2 <= max(_ALWAYS_DENSE**2, problem.outcomes.state.shape[-1])


def chances(problem: Problem, sampled: bool = False) -> np.ndarray:
    """The probability of each outcome given its state."""
    policy = problem.behavior if sampled and problem.behavior is not None else problem.policy
    state, action, _, probability, *_ = map(np.asarray, problem.outcomes)
    chance = np.asarray(policy, np.float64).take(state * problem.actions + action) * probability
    if probability.dtype != np.float64:  # a long horizon would multiply the rounding in the sums
        chance /= np.bincount(state, chance)[state]
    return chance


def matrix(problem: Problem, chance: np.ndarray) -> Any:
    """The (S, S) matrix that adds up a number for each outcome, by state and next state."""
    state, _, next_state, *_ = map(np.asarray, problem.outcomes)
    shape = problem.states, problem.states
    if is_dense(problem):
        return np.bincount(state * shape[0] + next_state, chance, shape[0] ** 2).reshape(shape)
    from scipy import sparse  # slow to import

    starts = np.searchsorted(state, np.arange(problem.states + 1, dtype=state.dtype))
    # A copy, because SciPy sorts and merges entries in place.
    return sparse.csr_array((chance, next_state, starts.astype(state.dtype)), shape, copy=True)


def continuing(problem: Problem, stopped: Any = None, sampled: bool = False) -> Any:
    """The chain without the steps that terminate, or that leave the states marked `stopped`."""
    chance = chances(problem, sampled)
    chance[np.asarray(problem.outcomes.terminated)] = 0
    if stopped is not None:
        chance[np.asarray(stopped)[np.asarray(problem.outcomes.state)]] = 0
    return matrix(problem, chance)
