"""Opening netCDF files, and replacing files atomically so that failures and readers are safe."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualtd_jax.results import layout

if TYPE_CHECKING:
    import xarray

# Version 2 adds extra axes and the values of control, and version 3 adds metrics. Results with no
# metrics are written as version 2. A reader of that version would drop them when the folder grew.
FORMAT_VERSION = 3


def with_format_version(results: "xarray.Dataset") -> "xarray.Dataset":
    return results.assign_attrs(format_version=FORMAT_VERSION if layout.metrics(results) else 2)


def as_netcdf(results: "xarray.Dataset") -> bytes:
    """The content of a file that `xarray.open_dataset` reads."""
    return bytes(with_format_version(results).to_netcdf(engine="h5netcdf"))


def save(results: "xarray.Dataset", path: Path) -> None:
    write(path, as_netcdf(results))


def write(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yields xarray's options for a netCDF file, and explains any failure to open it."""
    import h5py  # slow to import

    with path.open("rb") as file:
        is_netcdf3 = file.read(3) == b"CDF"
    if not is_netcdf3 and not h5py.is_hdf5(path):
        raise ValueError(f"{path} is damaged or is not netCDF; move it away")
    engine = {"engine": "scipy"} if is_netcdf3 else {"engine": "h5netcdf", "phony_dims": "sort"}
    try:
        yield engine | {"decode_times": False, "decode_timedelta": False}
    except BlockingIOError:
        raise _open_for_writing(path) from None
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):  # an error of the system, not of the file
            raise
        raise ValueError(
            f"{path} cannot be read ({error}); close it wherever it is open, or else move it away"
        ) from None


def opened(path: Path, group: str = "/", mask_and_scale: bool = True) -> "xarray.Dataset":
    """A stored dataset, whose arrays are read when they are used."""
    import xarray  # slow to import

    with reading(path) as options:
        options |= {} if group == "/" else {"group": group}
        # With its usual lock, xarray would reuse a handle on the file that this one has replaced.
        options |= {"lock": False, "cache": False}
        results = xarray.open_dataset(path, mask_and_scale=mask_and_scale, **options)
    version = results.attrs.get("format_version", FORMAT_VERSION)
    if group == "/" and version not in range(1, FORMAT_VERSION + 1):
        results.close()
        raise ValueError(f"{path} has the format version {version}; upgrade dualtd-jax to open it")
    return results


def groups(path: Path) -> list[str]:
    """The paths of a netCDF file's groups, each after those above it."""
    import h5py  # slow to import

    if not h5py.is_hdf5(path):
        return []
    names: list[str] = []
    with reading(path), h5py.File(path) as file:
        file.visit(names.append)
        return [f"/{name}" for name in names if file.get(name, getclass=True) is h5py.Group]


def require_replaceable(path: Path) -> None:
    """Refuse a symbolic link, and a file that is open for writing, whose writes would be lost."""
    import h5py  # slow to import

    if path.is_symlink():
        raise ValueError(
            f"{path} is a symbolic link, which would be lost; put the file itself there"
        )
    if h5py.is_hdf5(path):
        # HDF5's lock keeps out other processes. Within this one, all handles share one mode.
        with reading(path), h5py.File(path) as file:
            mode = file.mode
        if mode != "r":
            raise _open_for_writing(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is flushed to disk."""
    draft = path.with_name(f".dualtd-{secrets.token_hex(8)}.{path.name}")
    try:
        yield draft
        _flush(draft, os.O_RDWR)
        draft.replace(path)
        if os.name == "posix":  # elsewhere a folder cannot be opened
            _flush(path.parent, os.O_RDONLY)
    finally:
        draft.unlink(missing_ok=True)


def named(folder: Path, pattern: str) -> list[Path]:
    """The entries whose whole names match a regular expression. A missing folder has none."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if re.fullmatch(pattern, name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: Path) -> None:
    """Remove a file of ours, unless it is a link, which only the user can have made."""
    if not path.is_symlink():
        path.unlink(missing_ok=True)


def remove_drafts(folder: Path, pattern: str) -> None:
    """Remove the temporary files that killed processes left. No writer may still be running."""
    for draft in named(folder, rf"\.dualtd-[0-9a-f]{{16}}\.(?:{pattern})"):
        remove(draft)


def _open_for_writing(path: Path) -> ValueError:
    return ValueError(f"{path} is open for writing elsewhere; close it there, and try again")


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
