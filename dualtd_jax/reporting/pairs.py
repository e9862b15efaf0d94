"""Tests of seed-paired differences."""

import warnings

import numpy as np
import pandas
import xarray
from scipy import stats

from dualtd_jax.results.statistics import mean_interval

LEVEL = 0.05
# Relative rounding error, by bytes per number. Two forms of one algorithm can differ by this much
# in the same direction on every seed, which a t-test would call significant.
_ROUNDING = {2: 1e-2, 4: 1e-4, 8: 1e-10}


def paired_tests(
    scores: np.ndarray, diverged: np.ndarray, testable: np.ndarray, dtype: np.dtype
) -> pandas.DataFrame:
    """A row for each pair. `winner` is 0 or 1, or −1 for neither.

    Args:
      scores, diverged: (2, pairs, seeds). A score may be infinite though its run has not diverged.
    """
    paired = ~np.isnan(scores).any(0)
    first, second = np.where(paired, scores, np.nan)[..., paired.any(0)]
    seeds, infinite_runs = paired.sum(1), [np.isinf(x).sum(1) for x in (first, second)]
    infinite = infinite_runs[0] + infinite_runs[1] > 0
    with warnings.catch_warnings(action="ignore"):  # of inf − inf, and of equal differences
        interval = mean_interval(xarray.DataArray(first - second, dims=("pair", "seed")))
        mean, size = np.nanmean(first, 1) - np.nanmean(second, 1), np.nanmean(np.abs(first), 1)
        by_t = stats.ttest_rel(first, second, axis=1, nan_policy="omit").pvalue

    wins, losses = (first < second).sum(1), (first > second).sum(1)
    by_sign = np.minimum(2 * stats.binom.cdf(np.minimum(wins, losses), wins + losses, 0.5), 1)
    tested = testable & (seeds > 1)
    p = np.where(tested, np.where(infinite | (wins + losses == 0), by_sign, by_t), np.nan)
    adjusted = p.copy()
    adjusted[tested] = stats.false_discovery_control(p[tested], method="by")

    winner = np.where(infinite, losses > wins, mean > 0).astype(int)
    steadier = np.choose(winner, infinite_runs) <= np.choose(1 - winner, infinite_runs)
    clear = np.where(infinite, steadier, np.abs(mean) > _ROUNDING[dtype.itemsize] * size)
    columns = {
        "difference": mean,
        **{end: np.where(infinite, np.nan, interval[end]) for end in ("low", "high")},
        "seeds": seeds,
        "first_diverged": (diverged[0] & paired).sum(1),
        "second_diverged": (diverged[1] & paired).sum(1),
        "test": np.where(infinite, "sign", "t"),
        "p": p,
        "adjusted_p": adjusted,
        "winner": np.where((adjusted < LEVEL) & clear, winner, -1),
    }
    return pandas.DataFrame(columns)
