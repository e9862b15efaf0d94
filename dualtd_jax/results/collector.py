"""Gathering finished runs into an xarray dataset."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from dualtd_jax.engine.grid import Grid
from dualtd_jax.sampling.budget import Budget

if TYPE_CHECKING:
    import xarray


class Collector:
    """Arrays over (place in the flattened grid, seed), which threads fill in separate parts."""

    def __init__(self, grid: Grid, seeds: np.ndarray, budget: Budget, dtype: Any) -> None:
        self.grid, self.seeds, self.budget = grid, seeds, budget
        runs = (math.prod(grid.shape), len(seeds))
        self._errors = np.full((*runs, budget.records), np.nan, dtype)
        self._initial_error = np.full(runs, np.nan, dtype)
        self._updates = np.zeros(runs, np.int64)
        self._precision = np.zeros(runs, np.int8)

    def add(
        self,
        places: np.ndarray,
        seeds: slice,
        dtype: np.dtype,
        errors: np.ndarray,
        initial_error: np.ndarray,
        updates: np.ndarray,
    ) -> None:
        """Store a tile's errors, (seeds, records, *lanes). Lanes whose place is −1 are padding."""
        used = np.flatnonzero(places >= 0)
        at = places.ravel()[used]
        for seed, by_lane in enumerate(errors.reshape(*errors.shape[:2], -1), seeds.start):
            diverged = np.isinf(by_lane)
            if diverged.any():
                by_lane = np.where(np.logical_or.accumulate(diverged), np.inf, by_lane)
            self._errors[at, seed] = by_lane.T[used]
        self._initial_error[at, seeds] = np.broadcast_to(initial_error, places.shape).ravel()[
            used, None
        ]
        self._updates[at, seeds] = updates
        self._precision[at, seeds] = 8 * dtype.itemsize

    def dataset(self) -> "xarray.Dataset":
        import xarray  # slow to import, and it reads files

        time, times = self.budget.axis
        runs = {"learner": list(self.grid.entries), **self.grid.coordinates, "seed": self.seeds}
        shape = (*self.grid.shape, len(self.seeds))
        per_run = {
            "initial_error": self._initial_error,
            "diverged": np.isinf(self._errors[..., -1]),
            "ran": self._precision > 0,
            "updates": self._updates,
            "precision": self._precision,
        }
        results = xarray.Dataset(
            {"error": ([*runs, time], self._errors.reshape(*shape, -1))}
            | {name: (list(runs), array.reshape(shape)) for name, array in per_run.items()},
            coords=runs | {time: times},
            attrs={"max_steps": self.budget.max_steps},
        )
        if np.isnan(self.grid.coordinates["step_size"]).all():
            return results.squeeze("step_size", drop=True)
        return results
