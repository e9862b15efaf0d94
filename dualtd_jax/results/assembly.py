"""Putting pieces of results together as one dataset."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dualtd_jax.results.frame import CONTROL_VALUES, Frame, Piece

if TYPE_CHECKING:
    import xarray


class Assembly:
    """A row for each place and seed. Threads may add pieces side by side."""

    def __init__(
        self, frame: Frame, write_errors: Callable[[Any, Any], None] | None = None
    ) -> None:
        """With `write_errors(rows, errors)`, the errors are left out of memory and the dataset."""
        runs, self._frame = math.prod(frame.size), frame
        self._errors: Any = (
            None if write_errors else np.empty((runs, len(frame.times)), frame.dtype)
        )
        self._write_errors = write_errors or partial(operator.setitem, self._errors)
        self.per_run: dict[str, np.ndarray] = {
            "initial_error": np.full(runs, np.nan, frame.dtype),
            "diverged": np.zeros(runs, bool),
            "ran": np.zeros(runs, bool),
            "updates": np.zeros(runs, np.int64),
            "precision": np.zeros(runs, np.int8),
            "kernel": np.zeros(runs, bool),
        }
        self._weights = np.full((runs, frame.width), np.nan, frame.dtype)

    def add(self, piece: Piece) -> None:
        """Take those of the piece's runs that belong in the frame and are not there yet."""
        (places, seeds), runs = self._frame.locate(piece.labels), piece.runs
        rows = places[:, None] * len(self._frame.seeds) + seeds
        new = (places >= 0)[:, None] & (seeds >= 0) & (runs.precision > 0)
        new[new] = ~self.per_run["ran"][rows[new]]
        chosen = ... if new.all() else new  # without a copy, if possible
        self._write_errors(rows[chosen], runs.error[chosen])
        if runs.weights is not None:
            self._weights[rows[chosen]] = runs.weights[chosen]
        diverged = np.isinf(runs.error[..., -1]) if runs.diverged is None else runs.diverged
        values = runs._asdict() | {"diverged": diverged, "ran": True}
        if runs.greedy_value is not None:
            for name in (x for x in CONTROL_VALUES if x not in self.per_run):
                self.per_run.setdefault(name, np.full(len(self._weights), np.nan))
        for name, array in list(self.per_run.items()):
            array[rows[chosen]] = np.broadcast_to(values[name], rows.shape)[chosen]

    def dataset(self) -> "xarray.Dataset":
        results = self._frame.empty_dataset()
        dims, shape = list(results.sizes), list(results.sizes.values())
        variables = {name: (dims[:-1], x.reshape(shape[:-1])) for name, x in self.per_run.items()}
        if self._errors is not None:
            self._errors[~self.per_run["ran"]] = np.nan
            variables = {"error": (dims, self._errors.reshape(shape))} | variables
        if self._frame.width:
            variables["weights"] = [*dims[:-1], "weight"], self._weights.reshape(*shape[:-1], -1)
        return results.assign(variables)
