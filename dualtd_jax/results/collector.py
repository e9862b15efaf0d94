"""The arrays that a sweep's jobs fill, and the xarray dataset that they become."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dualtd_jax.engine.grid import Grid
from dualtd_jax.sampling.budget import Budget

if TYPE_CHECKING:
    import xarray


class Collector:
    """A row for each place in the flattened grid and each seed. Jobs fill separate rows."""

    def __init__(self, places: int, keys: np.ndarray, budget: Budget, dtype: Any) -> None:
        self.keys, self.budget = keys, budget
        self.errors = np.empty((places * len(keys), budget.records), dtype)
        self.initial_error = np.empty(places * len(keys), dtype)
        self.updates = np.zeros(len(keys), np.int64)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """The row of each place's first seed."""
        return places.astype(np.int64) * len(self.keys)


def dataset(
    collector: Collector, grid: Grid, seeds: np.ndarray, precision: np.ndarray, kernel: np.ndarray
) -> "xarray.Dataset":
    """The results. `precision` and `kernel` say how each place ran, and are 0 if it did not."""
    import xarray  # slow to import, and it reads files

    shape, ran = (*grid.shape, len(seeds)), precision.reshape(grid.shape) > 0
    errors, initial_error = (
        collector.errors.reshape(*shape, -1),
        collector.initial_error.reshape(shape),
    )
    errors[~ran] = initial_error[~ran] = np.nan
    per_run = {
        "initial_error": initial_error,
        "diverged": np.isinf(errors[..., -1]),
        "ran": ran.repeat(len(seeds)),
        "updates": ran[..., None] * collector.updates,
        "precision": precision.repeat(len(seeds)),
        "kernel": kernel.repeat(len(seeds)),
    }
    time, times = collector.budget.axis
    settings = {"learner": list(grid.entries), **grid.coordinates}
    results = xarray.Dataset(
        {"error": ([*settings, "seed", time], errors)}
        | {name: ([*settings, "seed"], array.reshape(shape)) for name, array in per_run.items()},
        coords=settings | {"seed": seeds, time: times},
        attrs={"max_steps": collector.budget.max_steps},
    )
    if np.isnan(grid.coordinates["step_size"]).all():
        return results.squeeze("step_size", drop=True)
    return results
