"""Tests of seed-paired differences."""

import warnings

import numpy as np
import pandas
import xarray
from scipy import stats

from dualtd_jax.results.statistics import mean_interval

LEVEL = 0.05
# Two forms of one algorithm differ by rounding, which leans the same way on every seed.
_ROUNDING = {4: 1e-4, 8: 1e-10}


def paired_tests(
    first: np.ndarray, second: np.ndarray, testable: np.ndarray, dtype: np.dtype
) -> pandas.DataFrame:
    """A row for each pair of scores, (pairs, seeds). `winner` is 0 or 1, or −1 for neither."""
    paired = ~np.isnan(first) & ~np.isnan(second)
    first, second = (np.where(paired, x, np.nan)[:, paired.any(0)] for x in (first, second))
    seeds, lost = paired.sum(1), [np.isinf(x).sum(1) for x in (first, second)]
    diverged = lost[0] + lost[1] > 0
    with warnings.catch_warnings(action="ignore"):  # of inf − inf, and of equal differences
        interval = mean_interval(xarray.DataArray(first - second, dims=("pair", "seed")))
        mean, size = np.nanmean(first, 1) - np.nanmean(second, 1), np.nanmean(np.abs(first), 1)
        by_t = stats.ttest_rel(first, second, axis=1, nan_policy="omit").pvalue

    wins, losses = (first < second).sum(1), (first > second).sum(1)
    by_sign = np.minimum(2 * stats.binom.cdf(np.minimum(wins, losses), wins + losses, 0.5), 1)
    tested = testable & (seeds > 1)
    p = np.where(tested, np.where(diverged | (wins + losses == 0), by_sign, by_t), np.nan)
    adjusted = p.copy()
    adjusted[tested] = stats.false_discovery_control(p[tested], method="by")

    winner = np.where(diverged, losses > wins, mean > 0).astype(int)
    steadier = np.choose(winner, lost) <= np.choose(1 - winner, lost)
    clear = np.where(diverged, steadier, np.abs(mean) > _ROUNDING[dtype.itemsize] * size)
    columns = {
        "difference": mean,
        **{end: np.where(diverged, np.nan, interval[end]) for end in ("low", "high")},
        "seeds": seeds,
        "first_diverged": lost[0],
        "second_diverged": lost[1],
        "test": np.where(diverged, "sign", "t"),
        "p": p,
        "adjusted_p": adjusted,
        "winner": np.where((adjusted < LEVEL) & clear, winner, -1),
    }
    return pandas.DataFrame(columns)
