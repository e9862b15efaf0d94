"""A share: the subfolder in which one shard keeps its finished pieces and its checkpoints."""

import io
import json
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dualtd_jax.core.programs import digest
from dualtd_jax.core.version import __version__
from dualtd_jax.results import devices, storage
from dualtd_jax.results.frame import Frame, Labels, Piece, Runs
from dualtd_jax.results.layout import SETTINGS

# Regular expressions for file names, strict enough that the user's own files never match.
SHARE_NAMES = r"[0-9]+-of-[0-9]+"
PIECE_NAMES, CHECKPOINT_NAMES = r"piece-[0-9a-f]{32}\.npz", r"checkpoint-[0-9a-f]{64}\.npz"
REQUEST, PIECES, CHECKPOINTS = "request.nc", "piece-*.npz", "checkpoint-*.npz"
LIBRARIES = "dualtd_jax", "jax", "jaxlib", "llvmlite", "numpy", "optax", "scipy", "xarray"
PROVENANCE = "device", *LIBRARIES
_METRIC = "metrics."  # begins the name of a metric's array in a piece


class Share:
    def __init__(
        self, path: Path, frame: Frame, done: np.ndarray, merged_bytes: int, device: str
    ) -> None:
        self._path, self._device = path, device
        self.done = done  # the mask of the frame's runs that the whole folder has
        self.merged_bytes = merged_bytes  # of the `results.nc` that is still to be written
        self._frame_key = digest(
            json.dumps([x.tolist() for x in frame.settings.values()]), frame.seeds
        )
        versions = {name: version(name) for name in LIBRARIES[1:]}
        self._versions = {"dualtd_jax": __version__} | versions

    def add(self, piece: Piece) -> None:
        path = self._path / PIECES.replace("*", uuid.uuid4().hex)
        fields = {name: x for name, x in piece.runs._asdict().items() if x is not None}
        metrics = {_METRIC + name: x for name, x in fields.pop("metrics", {}).items()}
        provenance = {"device": devices.used(self._device, piece.runs.on_gpu)} | self._versions
        _save(path, **piece.labels, **fields, **metrics, provenance=json.dumps(provenance))

    def checkpoint(self, places: np.ndarray, seeds: np.ndarray) -> "Checkpoint":
        name = CHECKPOINTS.replace("*", digest(self._frame_key, places, seeds))
        return Checkpoint(self._path / name, places, seeds)

    def begun(self, pending: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The places and seeds of each usable checkpoint, which may be another share's."""
        tiles, free = [], pending.copy()
        every = in_every_share(self._path.parent, CHECKPOINT_NAMES)
        for path in sorted(every, key=lambda path: path.parent != self._path):
            tile = _load(path, ["places", "seeds"])
            own = tile and self.checkpoint(*tile).path
            if tile and own and path.name == own.name and free[np.ix_(*tile)].all():
                free[np.ix_(*tile)] = False
                tiles.append((tile[0], tile[1]))
                if path != own:
                    with suppress(FileNotFoundError), storage.replacing(own) as draft:
                        shutil.copyfile(path, draft)
            elif path.parent == self._path:
                storage.remove(path)
        return tiles


class Checkpoint:
    """The state of a running tile, under a key that names the program that it belongs to."""

    def __init__(self, path: Path, places: np.ndarray, seeds: np.ndarray) -> None:
        self.path, self._tile = path, {"places": places, "seeds": seeds}

    def load(self, key: str) -> list[np.ndarray] | None:
        head = _load(self.path, ["key", "count"])
        if not head or head[0] != key:
            return None
        return _load(self.path, [f"arr_{number}" for number in range(head[1])])

    def save(self, key: str, arrays: list[np.ndarray]) -> None:
        _save(self.path, *arrays, key=key, count=len(arrays), **self._tile)

    def remove(self) -> None:
        storage.remove(self.path)


def in_every_share(work: Path, pattern: str) -> list[Path]:
    shares = storage.named(work, SHARE_NAMES)
    return [path for share in shares for path in storage.named(share, pattern)]


def heads(paths: Sequence[Path]) -> Iterator[tuple[Path, Labels, dict[str, str]]]:
    """Each piece's labels and provenance, without reading its results.

    A piece that cannot be read is skipped and not removed, as it may still be being copied.
    """
    for path in paths:
        labels = _named(path, lambda name: not _is_result(name))
        if {*SETTINGS, "seed", "provenance"} <= labels.keys():
            provenance = json.loads(str(labels.pop("provenance")))
            yield path, labels, provenance


def read_runs(path: Path, provenance: dict[str, str]) -> Runs:
    # Read the bytes first, so that a failure of the disk is not taken for a damaged piece.
    fields = _arrays(io.BytesIO(path.read_bytes()), _is_result)
    names = [name for name in fields if name.startswith(_METRIC)]
    metrics = {name.removeprefix(_METRIC): fields.pop(name) for name in names}
    if {*Runs._fields} - Runs._field_defaults.keys() <= fields.keys():
        return Runs(**{"on_gpu": devices.only_gpus(provenance)} | fields, metrics=metrics)
    if path.is_symlink():
        raise ValueError(f"{path} is damaged; remove it, and run the sweep again to replace it")
    path.unlink()
    raise ValueError(f"{path} was damaged and has been removed; run the sweep again to replace it")


def _is_result(name: str) -> bool:
    return name in Runs._fields or name.startswith(_METRIC)


def _save(path: Path, *arrays: np.ndarray, **named: Any) -> None:
    with storage.replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, *arrays, **named)


def _load(path: Path, names: Sequence[str]) -> list[np.ndarray] | None:
    found = _named(path, set(names).__contains__)
    return [found[name] for name in names] if len(found) == len(names) else None


def _named(path: Path, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Some of a file's arrays, or none if it is damaged or gone."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return _arrays(file, wanted)
    return {}


def _arrays(file: BinaryIO, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    try:
        with np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive if wanted(name)}
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        if isinstance(error.__context__, OSError):  # zipfile reports a failed read as damage
            raise error.__context__ from None
        return {}
