"""`results.nc`, written and read a piece at a time, so that it may be larger than memory."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray

from dualtd_jax.results import storage
from dualtd_jax.results.additions import ROOT, Additions
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Piece

NAME = "results.nc"
_BYTES_AT_ONCE = 2**25


def write(
    path: Path,
    frame: Frame,
    pieces: Iterable[Piece],
    attrs: dict[str, Any],
    additions: Additions,
) -> None:
    sizes, row_bytes = frame.empty_dataset().sizes, len(frame.times) * frame.dtype.itemsize
    with storage.replacing(path) as draft:
        with _for_hdf5(draft, "w+") as file, h5netcdf.File(file, "w") as skeleton:
            skeleton.dimensions = dict(sizes)
            errors = skeleton.create_variable("error", tuple(sizes), frame.dtype)
            errors[(0,) * len(sizes)] = 0
            errors.attrs.update(additions.attrs.get("error", {}))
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

            assembly = Assembly(frame, {"error": write_errors})
            for piece in pieces:
                assembly.add(piece)
            absent = np.flatnonzero(~assembly.per_run["ran"])
            for rows in np.array_split(absent, len(absent) * row_bytes // _BYTES_AT_ONCE + 1):
                write_errors(rows, np.full((len(rows), len(frame.times)), np.nan, frame.dtype))

        used = [f"float{bits}" for bits in (32, 64) if bits in assembly.per_run["precision"]]
        attrs = attrs | {"precision": ", ".join(used), "format_version": storage.FORMAT_VERSION}
        root = additions.joined_to(assembly.dataset()).assign_attrs(attrs)
        for group, content in {ROOT: root, **additions.groups}.items():
            with _for_hdf5(draft, "r+") as file:
                content.to_netcdf(file, "a", group=group, engine="h5netcdf")


def read_block(
    variable: xarray.Variable, block: Mapping[Any, slice], first: Sequence[Any]
) -> np.ndarray:
    """Part of a variable, with those of the dimensions `first` that it has in that order."""
    part = variable.isel(block, missing_dims="ignore")
    # Transposing before reading would have xarray index the file number by number.
    return part.compute().transpose(*first, ..., missing_dims="ignore").values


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
