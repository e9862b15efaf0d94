"""Writing files so that a failure, or a reader that has one open, never damages it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 2  # which only adds to 1: extra axes, and the values of control


def save(results: "xarray.Dataset", path: Path) -> None:
    """Store results as netCDF, which `xarray.open_dataset` reads."""
    content = results.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(engine="h5netcdf")
    with replacing(path) as draft:
        draft.write_bytes(content)


def opened(path: Path) -> "xarray.Dataset":
    """A stored dataset, whose arrays are read when they are used."""
    import xarray  # slow to import

    try:
        results = xarray.open_dataset(path, engine="h5netcdf", cache=False)
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is not netCDF ({error}); move it away") from None
    if (version := results.attrs.get("format_version", FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        results.close()
        raise ValueError(f"{path} has the format version {version}; upgrade dualtd-jax to open it")
    return results


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path beside `path` to write to, which replaces it once its content is on the disk."""
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        _flush(draft, os.O_RDWR)
        draft.replace(path)
        if os.name == "posix":  # elsewhere a folder cannot be opened
            _flush(path.parent, os.O_RDONLY)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Remove what killed writers left. The caller must know that none is still at work."""
    for draft in folder.glob(f".[0-9]*.{name}"):
        draft.unlink()


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
