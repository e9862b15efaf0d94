"""Summaries over seeds that never hide a diverged run."""

from typing import TYPE_CHECKING

import numpy as np

from dualtd_jax.results import layout

if TYPE_CHECKING:
    import xarray


def mean_interval(errors: "xarray.DataArray", confidence: float = 0.95) -> "xarray.Dataset":
    """The `mean` over seeds, and the `low` and `high` ends of its Student's t interval.

    If any seed has diverged all three are +inf. With one seed the ends are NaN. Seeds that were
    not run are left out. The folds of `sweep_log` are not independent, so their ends are NaN too.
    """
    from scipy.special import stdtrit  # slow to import

    if not hasattr(errors, "to_dataset") or "seed" not in errors.dims:
        raise ValueError('errors is not one variable over seeds; pass results["error"]')
    if not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence}; pass a number between 0 and 1, such as 0.95")
    errors, seeds = errors.astype(np.float64), errors.count("seed")
    mean = errors.sum("seed") / seeds.where(seeds > 0)
    finite = np.isfinite(mean)
    squares = ((errors.where(finite, 0) - mean.where(finite, 0)) ** 2).sum("seed")
    freedom = (seeds - 1).where(seeds > 1)
    quantiles = stdtrit(np.arange(-1, errors.sizes["seed"]), (1 + confidence) / 2)  # by count
    half_width = seeds.copy(data=quantiles[seeds.values]) * np.sqrt(squares / freedom / seeds)
    half_width = half_width.where(not layout.has_folds(errors))
    return mean.to_dataset(name="mean").assign(low=mean - half_width, high=mean + half_width)
