"""Expected discounted sums of rewards, in float64 on the host."""

from typing import TypeVar

import jax
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.exact import linear
from dualtd_jax.exact.moves import continuing, is_dense
from dualtd_jax.problems.problem import Problem

LONGEST_HORIZON = 1e13  # beyond it, rounding the probabilities to float64 changes the values

Array = TypeVar("Array", np.ndarray, jax.Array)


def discounted_sums(
    problem: Problem, gammas: np.ndarray, rewards: np.ndarray, transposed: bool = False
) -> np.ndarray:
    """(I − γΠP)⁻¹, or its transpose, times each of the `rewards`, (n, S): (n, S, gammas).

    Sums stop at terminal states and, at γ=1, at endless ones. They are NaN if they are not found.
    """
    sums = np.empty((*rewards.shape, len(gammas)))
    for chosen, stopped in (gammas != 1, None), (gammas == 1, problem.endless):
        if not chosen.any():
            continue
        moves, gamma = continuing(problem, stopped), gammas[chosen]
        if transposed:
            moves = moves.T if is_dense(problem) else moves.T.tocsr()
        if transposed or gamma.max() < 1 - 1 / LONGEST_HORIZON:
            sums[..., chosen] = linear.solve(moves, gamma, rewards)
        else:
            found = linear.solve(moves, gamma, np.vstack([rewards, np.ones(problem.states)]))
            bounded = is_modest(found[-1]).all(0)
            sums[..., chosen] = np.where(bounded, found[:-1], np.nan)
    return sums


def is_modest(horizon: Array) -> Array:
    """Whether a solve that found this many discounted steps can be trusted."""
    return (horizon > 0) & (horizon <= LONGEST_HORIZON)


def require_found(sums: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    cure = (
        "the values cannot be found to float64's precision, because the chain mixes too slowly or "
        f"episodes last over {LONGEST_HORIZON:.0e} steps, so use a lower gamma"
    )
    for gamma in gammas[np.isnan(sums).any((0, 1))]:
        checks.require(False, "gamma", gamma, cure)
    return sums
