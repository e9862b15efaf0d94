"""Finding a setting that results hold twice: at NaN on an extra axis, and at its default.

This happens in older folders and in datasets that the user has joined, which may not record the
default. A run depends only on its setting and its seed, so equal scores reveal equal settings.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import xarray

_ROUNDING = 1e-6


def without_repeats(scores: xarray.DataArray, extras: Sequence[str]) -> xarray.DataArray:
    """Scores over (learner, gamma, lam, step_size, *extras, seed), with NaN for each repeat."""
    if not any(np.isnan(scores[axis]).any() for axis in extras):
        return scores
    settings = np.array(list(product(*(scores[axis].values for axis in extras))))
    table = scores.values.reshape(len(scores), -1, len(settings), scores.sizes["seed"]).copy()
    for runs in table:
        held = np.flatnonzero(~np.isnan(runs).all((0, 2)))
        missing = np.isnan(settings[held])
        left_out = (missing & ~missing.all(0)).sum(1)  # of the axes that the learner has values on
        for row in np.argsort(-left_out)[: np.count_nonzero(left_out)]:
            fits = ((settings[held] == settings[held[row]]) | missing | missing[row]).all(1)
            for other in held[fits & (held != held[row])]:
                _blank_repeats(runs[:, held[row]], runs[:, other])
    return scores.copy(data=table.reshape(scores.shape))


def _blank_repeats(at_nan: np.ndarray, at_number: np.ndarray) -> None:
    """If the two agree wherever both ran, set to NaN each row whose seeds the other also has."""
    shared = ~np.isnan(at_nan) & ~np.isnan(at_number)
    same = np.allclose(at_nan[shared], at_number[shared], _ROUNDING, atol=0)
    if same and np.isfinite(at_nan[shared]).any():
        for one, other in (at_nan, at_number), (at_number, at_nan):
            one[(np.isnan(one) | ~np.isnan(other)).all(1)] = np.nan
