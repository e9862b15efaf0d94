"""Putting pieces of results together as one dataset."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dualtd_jax.results.frame import CONTROL_VALUES, Frame, Piece

if TYPE_CHECKING:
    import xarray

# Stores a curve for each of some rows, when called with the rows' numbers and their curves.
Writer = Callable[[np.ndarray, np.ndarray], None]


class Assembly:
    """Collects runs in arrays with a row for each setting and seed. `add` is thread-safe.

    Args:
      writers: by name, where to send the curves of the error and of the metrics, in place of
        keeping them in memory. A curve that has no writer is dropped.
    """

    def __init__(self, frame: Frame, writers: Mapping[str, Writer] | None = None) -> None:
        runs, self._frame = math.prod(frame.size), frame
        in_memory = frame.curves if writers is None else {}
        self._curves = {x: np.empty((runs, *shape), frame.dtype) for x, shape in in_memory.items()}
        self._writers = writers or {
            name: partial(operator.setitem, array) for name, array in self._curves.items()
        }
        self.per_run: dict[str, np.ndarray] = {
            "initial_error": np.full(runs, np.nan, frame.dtype),
            "diverged": np.zeros(runs, bool),
            "ran": np.zeros(runs, bool),
            "updates": np.zeros(runs, np.int64),
            "precision": np.zeros(runs, np.int8),
            "kernel": np.zeros(runs, bool),
            "on_gpu": np.zeros(runs, bool),
        }
        self._weights = np.full((runs, frame.width), np.nan, frame.dtype)

    def add(self, piece: Piece) -> None:
        """Add those of the piece's runs that belong in the frame and are not there yet."""
        (places, seeds), runs = self._frame.locate(piece.labels), piece.runs
        rows = places[:, None] * len(self._frame.seeds) + seeds
        new = (places >= 0)[:, None] & (seeds >= 0) & (runs.precision > 0)
        new[new] = ~self.per_run["ran"][rows[new]]
        chosen = ... if new.all() else new  # an ellipsis selects everything without a copy
        curves = {"error": runs.error, **(runs.metrics or {})}
        for name, write in self._writers.items():
            # Runs that an earlier version stored have no episode returns or lengths.
            shape = *rows.shape, *self._frame.curves[name]
            write(rows[chosen], np.broadcast_to(curves.get(name, np.nan), shape)[chosen])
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
        """The runs so far, with NaN for the others. Curves that went to writers are left out."""
        results = self._frame.empty_dataset()
        dims, shape = list(results.sizes)[:-1], list(results.sizes.values())[:-1]
        for array in self._curves.values():
            array[~self.per_run["ran"]] = np.nan
        arrays = self._curves | self.per_run
        last_dims = {name: self._frame.curve_dims(name) for name in self._curves}
        if self._frame.width:
            arrays["weights"], last_dims["weights"] = self._weights, ("weight",)
        return results.assign(
            {
                name: ([*dims, *last_dims.get(name, ())], x.reshape(*shape, *x.shape[1:]))
                for name, x in arrays.items()
            }
        )
