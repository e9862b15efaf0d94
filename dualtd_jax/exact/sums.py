"""Expected discounted sums of rewards, in float64 on the host."""

from typing import TypeVar

import jax
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.exact import linear
from dualtd_jax.exact.moves import continuing, is_dense
from dualtd_jax.problems.problem import Problem

LONGEST_HORIZON = 1e13  # beyond it, rounding the probabilities to float64 changes the values

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


def discounted_sums(
    problem: Problem, gammas: np.ndarray, rewards: np.ndarray, transposed: bool = False
) -> np.ndarray:
    """Solve (I − γΠP)x = r, or its transpose, for each row r of `rewards`, (n, S), and each γ.

    Returns (n, S, gammas), with NaN where the solve fails. Sums stop at terminal states and, at
    γ=1, at states that may never terminate.
    """
    sums = np.empty((*rewards.shape, len(gammas)))
    for chosen, stopped in (gammas != 1, None), (gammas == 1, problem.endless):
        if not chosen.any():
            continue
        matrix, gamma = continuing(problem, stopped), gammas[chosen]
        if transposed:
            matrix = matrix.T if is_dense(problem) else matrix.T.tocsr()
        if transposed or gamma.max() < 1 - 1 / LONGEST_HORIZON:
            sums[..., chosen] = linear.solve(matrix, gamma, rewards)
        else:
            solution = linear.solve(matrix, gamma, np.vstack([rewards, np.ones(problem.states)]))
            bounded = is_modest(solution[-1]).all(0)
            sums[..., chosen] = np.where(bounded, solution[:-1], np.nan)
    return sums


def is_modest(horizon: AnyArray) -> AnyArray:
    """Whether the effective horizon (I − γΠP)⁻¹1 is short enough for a solve to be accurate."""
    return (horizon > 0) & (horizon <= LONGEST_HORIZON)


def require_found(sums: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    """Raise a ValueError for the first γ at which `discounted_sums` failed."""
    cure = (
        "the values cannot be found to float64's precision, because the chain mixes too slowly or "
        f"episodes last over {LONGEST_HORIZON:.0e} steps, so use a lower gamma"
    )
    for gamma in gammas[np.isnan(sums).any((0, 1))]:
        checks.require(False, "gamma", gamma, cure)
    return sums
