"""The runs in `results.nc`, read by dimension name, as the user may have saved it again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray

from dualtd_jax.results import devices, layout, storage
from dualtd_jax.results.frame import CONTROL_VALUES, EPISODE_METRICS, Frame, Piece, Runs
from dualtd_jax.results.results_file import blocks, read_block

_PER_RUN = "initial_error", "updates", "precision", "kernel"
_OPTIONAL = "ran", "diverged", "on_gpu"
_LOSSY_ENCODINGS = {"scale_factor", "add_offset", "least_significant_digit", "significant_digits"}


class StoredRuns:
    """The file's runs, checked against the frame that a sweep requests.

    Attributes:
      present: the mask of the runs that have any error, (places, seeds).
      whole: the mask of the runs that have everything that the sweep would store.
      missing: what the other runs lack, in words.
      variables: the names of the file's variables that a sweep wrote.
    """

    def __init__(self, path: Path, request: Frame) -> None:
        with storage.opened(path) as results:
            self._results, self.attrs = results, results.attrs
            self._time = layout.time_axis(results)
            self._axes = [*layout.setting_axes(results), "seed"]
            # Before version 3, a variable with a metric's name can only be one that the user added.
            recorded = request.metrics if self.attrs.get("format_version") == 3 else {}
            metrics = {
                name: shape
                for name, shape in request.metrics.items()
                if name in results and (name in recorded or name in layout.metrics(results))
            }
            self._needed = ["error", *_PER_RUN, *["weights"] * bool(request.width)]
            self._needed += [x for x in request.metrics if x in metrics or x not in EPISODE_METRICS]
            self._needed += CONTROL_VALUES if layout.is_control(results) else ()
            self.variables = [x for x in (*self._needed, *_OPTIONAL) if x in results]
            if change := self._untrusted_change(request):
                raise ValueError(
                    f"{path} was saved again, and {change}; put the sweep's own file back, "
                    "or move this one away to have its runs computed again"
                )
            frame = Frame.of(results)
            self.frame = replace(
                frame, defaults={**request.defaults, **frame.defaults}, metrics=metrics
            )
            missing = self._missing_from_every_run(request)
            self.present, whole = self._masks()
        self.whole, self.missing = whole & (not missing), missing or "some of its numbers"

    def pieces(self) -> Iterator[Piece]:
        """The whole runs, in pieces that fit in memory."""
        order, names = np.argsort(self.frame.times), {*self.variables} - {"ran"}
        with self._results:  # xarray reopens the file when it is read
            for block, places, seeds in self._blocks():
                if not (whole := self.whole[np.ix_(places, seeds)]).any():
                    continue
                fields = {name: self._read(name, block, whole.shape) for name in names}
                if (np.diff(order) < 0).any():
                    fields |= {name: fields[name][:, :, order] for name in self.frame.curves}
                metrics = {name: fields.pop(name) for name in self.frame.metrics}
                fields["precision"] = np.where(whole, fields["precision"], 0)
                fields.setdefault("on_gpu", np.array(devices.only_gpus(self.attrs)))
                yield Piece(self.frame.labels(places, seeds), Runs(**fields, metrics=metrics))

    def _untrusted_change(self, request: Frame) -> str | None:
        """An edit after which the file no longer shows which run is which, in words."""
        results = self._results
        if "error" not in results:
            return "lacks the variable 'error'"
        for axis in layout.lost_axes(results):
            return f"lacks the coordinate {axis!r}"
        for axis in (x for x in self._axes[1:] if x in results.coords):
            exact = results[axis].dtype.kind in "iu" or _is_exact(results[axis], np.dtype(float))
            if not exact or results[axis].dims not in ((), (axis,)):
                return f"its coordinate {axis!r} no longer has the sweep's exact numbers"
        if self._time != request.time or not np.isin(results[self._time], request.times).all():
            return f"its coordinate {self._time!r} is not the sweep's"
        per_run = {*self._axes} & {*results.indexes}
        for name in self.variables:
            own = {*request.curve_dims(name)} if name in request.curves else set()
            own |= {"weight"} if name == "weights" else set()
            for dim in ({*results[name].dims} - own) ^ per_run:
                how = "lacks" if dim in per_run else "has gained"
                return f"its variable {name!r} {how} the dimension {dim!r}"
        return None

    def _missing_from_every_run(self, request: Frame) -> str | None:
        for name in self._needed:
            if name not in self._results:
                return f"the variable {name!r}"
            if name not in _PER_RUN[1:] and not _is_exact(self._results[name], request.dtype):
                return f"the full precision of {name!r}"
        if not np.array_equal(np.sort(self.frame.times), request.times):
            return f"every {self._time}"
        for name in self.frame.metrics:
            sizes = (self._results[name].sizes.get(dim, 1) for dim in request.curve_dims(name))
            if math.prod(sizes) != math.prod(request.curves[name]):
                return f"all of {name!r}"
        return "every weight" if request.width not in (0, self.frame.width) else None

    def _masks(self) -> tuple[np.ndarray, np.ndarray]:
        results, size = self._results, self.frame.size
        whole = self._read("ran", {}, size) == 1 if "ran" in results else np.ones(size, bool)
        # Only a variable with a fill value can have been masked, so the others need not be read.
        if "ran" in results and "_FillValue" not in results["error"].encoding:
            return whole, whole
        present = np.zeros(size, bool)
        for block, places, seeds in self._blocks():
            missing = np.isnan(self._read("error", block, (len(places), len(seeds))))
            present[np.ix_(places, seeds)] = ~missing.all(-1)
            whole[np.ix_(places, seeds)] &= ~missing.any(-1)
        for name in (x for x in (*_PER_RUN[1:], "on_gpu") if x in results):
            whole &= ~np.isnan(self._read(name, {}, size))
        return present, whole

    def _blocks(self) -> Iterator[tuple[dict[str, slice], np.ndarray, np.ndarray]]:
        """Each block's slices by axis, its places and its seeds' positions."""
        shape = (*self.frame.shape, len(self.frame.seeds))
        for block in blocks(shape, self.frame.run_bytes):
            *indices, seeds = (np.arange(*x.indices(n)) for x, n in zip(block, shape, strict=True))
            places = np.ravel_multi_index(np.ix_(*indices), self.frame.shape).ravel()
            yield dict(zip(self._axes, block, strict=True)), places, seeds

    def _read(self, name: str, block: Mapping[str, slice], size: Sequence[int]) -> np.ndarray:
        """A variable over (places, seeds), and then over its own dimensions."""
        values = read_block(self._results[name].variable, block, [*self._axes, self._time])
        last = self.frame.curves.get(name, (-1,) if name == "weights" else ())
        return values.reshape(*size, *last)


def _is_exact(variable: xarray.DataArray, dtype: np.dtype) -> bool:
    """Whether the file holds every digit of numbers of this type."""
    stored = np.dtype(variable.encoding.get("dtype", variable.dtype))
    wide = stored.kind == "f" and stored.itemsize >= dtype.itemsize
    return wide and not _LOSSY_ENCODINGS & {*variable.encoding, *variable.attrs}
