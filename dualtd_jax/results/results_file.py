"""`results.nc`, written and read a piece at a time, so that it may be larger than memory."""

import errno
import io
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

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
Dim = TypeVar("Dim", bound=Hashable)


def write(
    path: Path,
    frame: Frame,
    pieces: Iterable[Piece],
    attrs: Mapping[str, object],
    additions: Additions,
) -> None:
    """Replace the file with one that holds the pieces' runs, and NaN for the frame's others."""
    sizes = dict(frame.empty_dataset().sizes)
    run_dims = tuple(sizes)[:-1]
    with storage.replacing(path) as draft:
        with _deferring_failures(draft, "w+") as file, h5netcdf.File(file, "w") as skeleton:
            for name, shape in frame.curves.items():
                sizes.update(zip(frame.curve_dims(name), shape, strict=True))
            skeleton.dimensions = sizes
            for name in frame.curves:
                dims = *run_dims, *frame.curve_dims(name)
                variable = skeleton.create_variable(name, dims, frame.dtype)
                variable[(0,) * len(dims)] = 0  # the first write allocates the whole variable
                variable.attrs.update(additions.attrs.get(name, {}))

        with _unbuffered(draft) as file:
            writers = {x: partial(_write_rows, file[x], len(run_dims)) for x in frame.curves}
            assembly = Assembly(frame, writers)
            for piece in pieces:
                assembly.add(piece)
            absent = np.flatnonzero(~assembly.per_run["ran"])
            for rows in np.array_split(absent, len(absent) * frame.run_bytes // _BYTES_AT_ONCE + 1):
                for name, shape in frame.curves.items():
                    writers[name](rows, np.full((len(rows), *shape), np.nan, frame.dtype))

        used = [f"float{bits}" for bits in (32, 64) if bits in assembly.per_run["precision"]]
        root = additions.joined_to(assembly.dataset())
        root = storage.with_format_version(root.assign_attrs(attrs, precision=", ".join(used)))
        for group, content in {ROOT: root, **additions.groups}.items():
            with _deferring_failures(draft, "r+") as file:
                content.to_netcdf(file, "a", group=group, engine="h5netcdf")


def _write_rows(variable: h5py.Dataset, rank: int, rows: np.ndarray, values: np.ndarray) -> None:
    """Write `values` at `rows`, which index the variable's first `rank` dimensions as one.

    This uses h5py's low-level calls, as its indexing costs several times more for each hyperslab.
    """
    if not rows.size:
        return
    origin, row_shape = (0,) * (variable.ndim - rank), variable.shape[rank:]
    if rows.ndim == 2 and (np.diff(rows[0]) == 1).all():
        # Every setting has the same adjacent seeds, so one hyperslab can span many settings.
        rank, row_shape = rank - 1, (rows.shape[1], *row_shape)
        rows, first_seeds = np.divmod(rows[:, 0], variable.shape[rank])
        origin = int(first_seeds[0]), *origin
    values = np.ascontiguousarray(values, variable.dtype).reshape(rows.size, -1)
    target, dtype = variable.id.get_space(), variable.id.get_type()
    source, write = cache(h5py.h5s.create_simple), variable.id.write
    firsts, corners, counts = _hyperslabs(rows.ravel(), variable.shape[:rank])
    try:
        for first, corner, count in zip(firsts, corners, counts, strict=True):
            target.select_hyperslab(corner + origin, shape := count + row_shape)
            write(source(shape), target, values[first:], dtype)
    except OSError as error:  # HDF5's message buries the system's among its own details
        raise OSError(error.errno, os.strerror(error.errno or errno.EIO)) from error


def _hyperslabs(
    rows: np.ndarray, shape: tuple[int, ...]
) -> tuple[list[int], Iterator[tuple[int, ...]], Iterator[tuple[int, ...]]]:
    """Cut flat indices into boxes of adjacent ones, each as large as the array's shape allows.

    Returns each box's position in `rows`, its first corner and its shape.
    """
    strides = np.cumprod((1, *shape[:0:-1]))[::-1]
    after_gap = np.diff(rows, prepend=-2) != 1
    run = np.cumsum(after_gap) - 1
    start, stop = rows[after_gap][run], rows[np.roll(after_gap, -1)][run] + 1
    # A row's box extends along the first axis on which its whole slice lies within its run.
    axis = np.zeros(len(rows), int)
    for stride in strides[:-1]:
        aligned = rows - rows % stride
        axis += (aligned < start) | (aligned + stride > stop)
    wraps = rows % (strides * shape)[axis] == 0
    firsts = np.flatnonzero(after_gap | wraps | (np.diff(axis, prepend=0) != 0))
    counts = np.clip(np.diff(firsts, append=len(rows)) // strides[:, None], 1, np.c_[[*shape]])
    corners = np.array(np.unravel_index(rows[firsts], shape))
    return firsts.tolist(), zip(*corners.tolist(), strict=True), zip(*counts.tolist(), strict=True)


def read_block(
    variable: xarray.Variable, block: Mapping[Dim, slice], first: Sequence[Hashable]
) -> np.ndarray:
    """Read part of a variable, with the dimensions in `first` moved to the front."""
    part = variable.isel(block, missing_dims="ignore")
    # Transposing before reading would have xarray index the file number by number.
    return part.compute().transpose(*first, ..., missing_dims="ignore").values


def blocks(shape: tuple[int, ...], item_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cut an array into contiguous blocks of a modest size."""
    most = max(_BYTES_AT_ONCE // item_bytes, 1)
    steps = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    for corner in np.ndindex(*(-(-size // step) for size, step in zip(shape, steps, strict=True))):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(corner, steps, strict=True))


def _unbuffered(path: Path) -> h5py.File:
    """Open a file to fill variables that are already allocated.

    Without HDF5's sieve buffer, a full disk fails the write itself and leaves nothing to flush.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_file_locking(False, True)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, access))


@contextmanager
def _deferring_failures(path: Path, mode: str) -> Iterator[Any]:
    """A file whose failures are raised only at the end, as HDF5 can crash after a failed write."""
    failures: list[OSError] = []

    def deferred(method: Callable[..., int]) -> Callable[..., int]:
        def attempt(*args: object) -> int:
            try:
                return method(*args)
            except OSError as error:
                failures.append(error)
                return 0

        return attempt

    class Deferring(io.FileIO):
        truncate = deferred(io.FileIO.truncate)

        @deferred
        def write(self, data: bytes) -> int:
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
