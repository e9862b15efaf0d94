"""Leaving out the steps at a time limit without choosing among them by their outcome."""

import numpy as np


def terminations_at_the_limit(
    state: np.ndarray,
    starts: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    lost: np.ndarray,
) -> np.ndarray:
    """The rows that terminate at a time limit at which the truncated ones are `lost`.

    Keeping them alone would make terminations too frequent. They are kept in a state that seldom
    terminates earlier, as little else shows what ending there pays.

    Args:
      state: a number for each row's state, in the order of the episodes, as the masks are.
    """
    places = np.arange(len(state))
    age = places - np.maximum.accumulate(places * starts)
    # Gymnasium sets both flags there.
    at_limit = truncated if (terminated & truncated).any() else age == age.max()
    if (lost & at_limit).sum() < 2:
        return np.zeros(len(state), bool)
    state = np.unique(state, return_inverse=True)[1]
    cut, late, early = (
        np.bincount(state, rows)[state]
        for rows in (lost & at_limit, terminated & at_limit, terminated & ~at_limit)
    )
    return terminated & at_limit & (cut > 0) & (2 * early >= late)
