"""`results.nc`, written and read a piece at a time, so that it may be larger than memory."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray

from dualtd_jax.results import storage
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Piece, Runs

NAME = "results.nc"
_BYTES_AT_ONCE = 2**25


def write(
    path: Path,
    frame: Frame,
    pieces: Iterable[Piece],
    attrs: dict[str, Any],
    problem: xarray.Dataset | None,
) -> None:
    sizes, row_bytes = frame.empty_dataset().sizes, len(frame.times) * frame.dtype.itemsize
    with storage.replacing(path) as draft:
        with _for_hdf5(draft, "w+") as file, h5netcdf.File(file, "w") as skeleton:
            skeleton.dimensions = dict(sizes)
            skeleton.create_variable("error", tuple(sizes), frame.dtype)[(0,) * len(sizes)] = 0
        with h5py.File(draft, locking=False) as skeleton:
            offset = skeleton["error"].id.get_offset()

        # The errors lie in one block of the file, and HDF5 is slow to write scattered rows.
        with draft.open("r+b") as block:

            def write_errors(rows: np.ndarray, errors: np.ndarray) -> None:
                rows, errors = rows.ravel(), np.ascontiguousarray(errors, frame.dtype)
                starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
                for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
                    block.seek(offset + int(rows[start]) * row_bytes)
                    block.write(errors.reshape(len(rows), -1)[start:stop].data)

            assembly = Assembly(frame, write_errors)
            for piece in pieces:
                assembly.add(piece)
            absent = np.flatnonzero(~assembly.per_run["ran"])
            for rows in np.array_split(absent, len(absent) * row_bytes // _BYTES_AT_ONCE + 1):
                write_errors(rows, np.full((len(rows), len(frame.times)), np.nan, frame.dtype))

        used = [f"float{bits}" for bits in (32, 64) if bits in assembly.per_run["precision"]]
        attrs = attrs | {"precision": ", ".join(used), "format_version": storage.FORMAT_VERSION}
        for group, content in (None, assembly.dataset().assign_attrs(attrs)), ("problem", problem):
            if content is not None:
                with _for_hdf5(draft, "r+") as file:
                    content.to_netcdf(file, "a", group=group, engine="h5netcdf")


def pieces(results: xarray.Dataset) -> Iterator[Piece]:
    """The runs of a dataset, which may be an opened file, in pieces that fit in memory."""
    if "step_size" not in results.dims:
        results = results.assign_coords(step_size=[np.nan])
    frame = Frame.of(results)
    axes = [*frame.settings, "seed"]
    for block in blocks((*frame.shape, len(frame.seeds)), frame.run_bytes):
        part = results.isel(dict(zip(axes, block, strict=True)))
        own = Frame.of(part)
        fields = {x: part[x].values for x in Runs._fields if x in part}
        shapes = {x: (*own.size, -1) if x in ("error", "weights") else own.size for x in fields}
        runs = Runs(**{name: field.reshape(shapes[name]) for name, field in fields.items()})
        yield Piece(own.labels(*map(np.arange, own.size)), runs)


def blocks(shape: tuple[int, ...], item_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cut an array into contiguous blocks of a modest size."""
    most = max(_BYTES_AT_ONCE // item_bytes, 1)
    steps = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    for corner in np.ndindex(*(-(-size // step) for size, step in zip(shape, steps, strict=True))):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(corner, steps, strict=True))


@contextmanager
def _for_hdf5(path: Path, mode: str) -> Iterator[Any]:
    """A file whose failures are raised only at the end, as HDF5 can crash after a failed write."""
    failures: list[OSError] = []

    def deferred(method: Callable[..., int]) -> Callable[..., int]:
        def attempt(*args: Any) -> int:
            try:
                return method(*args)
            except OSError as error:
                failures.append(error)
                return 0

        return attempt

    class Deferring(io.FileIO):
        truncate = deferred(io.FileIO.truncate)

        @deferred
        def write(self, data: Any) -> int:
            left = memoryview(data).cast("B")
            while left := left[io.FileIO.write(self, left) :]:
                pass
            return len(data)

    try:
        with Deferring(path, mode) as file:
            yield file
    finally:
        if failures:
            raise failures[0]
