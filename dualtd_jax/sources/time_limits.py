"""Dropping the steps at a time limit without biasing the rest towards termination."""

import numpy as np


def terminations_at_the_limit(
    state: np.ndarray,
    starts: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    lost: np.ndarray,
) -> np.ndarray:
    """The mask of rows that terminate at a time limit at which the truncated rows are `lost`.

    Keeping only these would make terminations look too frequent. They are kept in a state that
    seldom terminates earlier, because little else shows the reward for terminating there.

    Args:
      state: a number for each row's state. It and the masks are in episode order.
    """
    places = np.arange(len(state))
    age = places - np.maximum.accumulate(places * starts)
    # Gymnasium sets both flags on a termination at the limit.
    at_limit = truncated if (terminated & truncated).any() else age == age.max()
    if (lost & at_limit).sum() < 2:
        return np.zeros(len(state), bool)
    state = np.unique(state, return_inverse=True)[1]
    cut, late, early = (
        np.bincount(state, rows)[state]
        for rows in (lost & at_limit, terminated & at_limit, terminated & ~at_limit)
    )
    return terminated & at_limit & (cut > 0) & (2 * early >= late)
