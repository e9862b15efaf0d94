"""A problem's transition matrix in float64 on the host, as a NumPy or a SciPy sparse array."""

from typing import Any, TypeAlias

import numpy as np
import scipy  # its subpackages load on first use

from dualtd_jax.core.types import Array
from dualtd_jax.problems.problem import Problem

SparseMatrix: TypeAlias = "scipy.sparse.sparray"
Matrix: TypeAlias = "np.ndarray | SparseMatrix"

_ALWAYS_DENSE = 500


def is_dense(problem: Problem) -> bool:
    """Whether an S×S array is small, or no larger than the problem itself."""
    return problem.states**2 <= max(_ALWAYS_DENSE**2, problem.outcomes.state.shape[-1])


def chances(problem: Problem, sampled: bool = False) -> np.ndarray:
    """The probability of each outcome given its state."""
    policy = problem.behavior if sampled and problem.behavior is not None else problem.policy
    state, action, _, probability, *_ = map(np.asarray, problem.outcomes)
    weight = np.asarray(policy, np.float64).take(state * problem.actions + action) * probability
    if probability.dtype != np.float64:  # a long horizon would amplify the rounding in the sums
        weight /= np.bincount(state, weight)[state]
    return weight


def matrix(problem: Problem, numbers: np.ndarray) -> Any:
    """Sum one number per outcome by state and next state, (S, S)."""
    state, _, next_state, *_ = map(np.asarray, problem.outcomes)
    shape = problem.states, problem.states
    if is_dense(problem):
        return np.bincount(state * shape[0] + next_state, numbers, shape[0] ** 2).reshape(shape)
    starts = np.searchsorted(state, np.arange(problem.states + 1, dtype=state.dtype))
    rows = numbers, next_state, starts.astype(state.dtype)
    return scipy.sparse.csr_array(rows, shape, copy=True)  # SciPy sorts and merges in place


def continuing(problem: Problem, stopped: Array | None = None, sampled: bool = False) -> Any:
    """The transition matrix without terminating steps, and with zero rows for `stopped` states."""
    weight = chances(problem, sampled)
    weight[np.asarray(problem.outcomes.terminated)] = 0
    if stopped is not None:
        weight[np.asarray(stopped)[np.asarray(problem.outcomes.state)]] = 0
    return matrix(problem, weight)
