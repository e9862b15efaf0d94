"""Writing files so that a failure, or a reader that has one open, never damages it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray

FORMAT_VERSION = 1


def save(results: xarray.Dataset, path: Path) -> None:
    """Store results as netCDF, which `xarray.open_dataset` reads."""
    content = results.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(engine="h5netcdf")
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path beside `path` to write to, which replaces it once the writing has succeeded."""
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
