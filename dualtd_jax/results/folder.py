"""A sweep's folder: `results.nc`, and below `work/` the runs that are not yet merged into it.

Each shard has a subfolder of `work/`, called a share. It holds the request (the coordinates and
hashes of the sweep), a piece for each finished tile of runs, and checkpoints of running tiles.

Every file is written atomically, and a piece is removed only once `results.nc` has it, so a process
may die at any moment. The operating system releases its locks. The user may keep files anywhere in
the folder, as only those that a sweep wrote are ever removed.
"""

import json
import math
import os
import re
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import xarray
from tqdm import tqdm

from dualtd_jax.core import checks
from dualtd_jax.problems import Problem
from dualtd_jax.results import results_file, storage, stored_problem
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.contents import Contents
from dualtd_jax.results.frame import Frame, Piece, require_within_limits
from dualtd_jax.results.locks import locked
from dualtd_jax.results.share import (
    CHECKPOINT_NAMES,
    PIECE_NAMES,
    REQUEST,
    SHARE_NAMES,
    Share,
    in_every_share,
)
from dualtd_jax.results.stored_runs import StoredRuns

Attrs = dict[str, str | int]  # of a netCDF file

_PROBLEM_NAMES = r"problem-[0-9a-f]{32}\.nc"
_OF_ONE_REQUEST = "experiment_toml", "experiment_path"  # attributes that a later request drops
_SMALL_FILES_BYTES = 10**5
# The values of the hashes that a sweep may leave out.
_UNLESS_STATED = {
    "the error": "rms",
    "the metrics": "",
    "the number of weights kept": "0",
    "the task": "prediction",
}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.results, self._work = path, path / results_file.NAME, path / "work"

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The lock of the whole folder, which is held only to inspect it or to merge."""
        checks.writable_folder("out", self.path)
        if self.results.exists() and not self._work.is_dir():  # refuse before creating `work`
            _stored_by_a_sweep(self.results).close()
        checks.writable_folder("the work folder of out", self._work)
        with locked(self._work / "folder.lock"):
            yield

    def stored_hashes(self) -> dict[str, str]:
        with self._lock():
            stored = [json.loads(x.attrs["hashes"]) for x in self._requests(newest=1)]
        return dict(ChainMap(*stored))

    def contents(
        self, frame: Frame, hashes: dict[str, str], add: Callable[[Piece], None] | None = None
    ) -> Contents:
        """The folder's runs, if it has these hashes. `add` is called with each piece of them."""
        with self._lock():
            self._joined_hashes({"hashes": json.dumps(hashes)}, newest=1)
            contents = self._contents(frame)
            if add is not None:
                for piece in contents.read():
                    add(piece)
        return contents

    @contextmanager
    def share(
        self,
        index: int,
        count: int,
        frame: Frame,
        attrs: Attrs,
        problem: Problem | None,
        patient: bool,
    ) -> Iterator[Share]:
        """Lock a share for writing. If another process has it, wait if `patient`, or refuse.

        `attrs["device"]` lists the kinds of device on offer. Each piece stores those that it used.
        """
        path = self._work / f"{index}-of-{count}"
        with ExitStack() as held:
            with self._lock():  # other processes lock shares briefly, to test if they are in use
                acquired = held.enter_context(_share_lock(path))
            if not acquired and not (patient and held.enter_context(_share_lock(path, wait=True))):
                raise ValueError(
                    f"another process is running this sweep in {self.path}; "
                    "wait for it, or choose another folder"
                )
            # The folder is read outside its lock, so that shards that start together do not queue.
            with self._lock():
                self._joined_hashes(attrs, newest=1, own=path)
            contents = self._contents(frame)
            runs, done = math.prod(contents.grown.size), contents.done
            require_within_limits(runs, len(frame.times))
            if unmerged := contents.unmerged or not done[frame.wanted].all():
                contents.additions()  # refuse now, and not at the merge after all the work
            with self._lock():
                hashes = json.dumps(self._joined_hashes(attrs, newest=1, own=path))
                if unmerged:
                    _save_request(path, frame, attrs | {"hashes": hashes})
                    self._keep_problem(problem, attrs)
                storage.remove_drafts(self.path, re.escape(self.results.name))
            merged_bytes = (runs * frame.run_bytes + _SMALL_FILES_BYTES) * unmerged
            yield Share(path, frame, done, merged_bytes, str(attrs["device"]))

    def require_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path).free):
            needs, has = (tqdm.format_sizeof(size, "B") for size in (needed, free))
            raise ValueError(
                f"the sweep needs {needs} of disk and {self.path} has {has}; "
                "free some, or choose another folder"
            )

    def merge_shards(self) -> Path:
        """Merge the most recent request's runs. Raises ValueError if some are not finished."""
        if not (newest := next(filter(_is_request, self._by_age()), None)):
            if self.results.exists():
                _stored_by_a_sweep(self.results).close()
                return self.results
            raise ValueError(
                f"{self.path} holds no sweep; pass the folder that the shards wrote to"
            )
        with self._lock(), storage.opened(newest) as request:
            frame = replace(Frame.of(request), wanted=request["wanted"].values)
            attrs = {key: value for key, value in request.attrs.items() if key != "dtype"}
            self._joined_hashes(attrs, newest=0)
            count, done = int(newest.parent.name.split("-")[-1]), self._contents(frame).done
        shares = frame.shares(count)
        if (missing := (shares >= 0) & ~done).any():
            shards = [f"{index}/{count}" for index in np.unique(shares[missing])]
            raise ValueError(
                f"{self.path} lacks {missing.sum():,} runs, of the shards {', '.join(shards[:20])}"
                f"{' and more' * (len(shards) > 20)}; run those again, or the sweep without a shard"
            )
        self.merge(frame, attrs)
        return self.results

    def merge(self, frame: Frame, attrs: Attrs, rewrite: bool = False) -> None:
        """Write `results.nc` with every run that the folder has, and remove the pieces.

        If it already has them all, it is left as it is unless `rewrite` is true.
        """
        with self._lock():
            attrs = attrs | {"hashes": json.dumps(self._joined_hashes(attrs))}
            contents = self._contents(frame)
            if not contents.done[frame.wanted].all():
                raise ValueError(f"{self.path} has lost some runs meanwhile; run the sweep again")
            if contents.unmerged or rewrite:
                self._write_results(contents, attrs)
            for path in contents.pieces:
                storage.remove(path)
            self._tidy()

    def load(self, frame: Frame) -> xarray.Dataset:
        """The frame's runs from `results.nc`, in memory."""
        assembly = Assembly(frame)
        with self._lock():
            stored = StoredRuns(self.results, frame)
            for piece in stored.pieces():
                assembly.add(piece)
        return assembly.dataset().assign_attrs(stored.attrs)

    def _write_results(self, contents: Contents, attrs: Attrs) -> None:
        kept = {key: x for key, x in contents.attrs.items() if key not in _OF_ONE_REQUEST}
        # If each seed draws its own problem, the folder keeps the first one that it stored.
        first = {key: x for key, x in kept.items() if key == "problem_hash"}
        attrs, additions = kept | attrs | first | contents.provenance(), contents.additions()
        if stored_problem.GROUP not in additions.groups:
            problem = stored_problem.load(self._problem_path(attrs), "/")
            additions.groups.update({} if problem is None else {stored_problem.GROUP: problem})
        results_file.write(self.results, contents.grown, contents.read(), attrs, additions)

    def _contents(self, frame: Frame) -> Contents:
        return Contents(self.results, in_every_share(self._work, PIECE_NAMES), frame)

    def _by_age(self) -> list[Path]:
        """The shares' requests, newest first."""
        requests = (share / REQUEST for share in storage.named(self._work, SHARE_NAMES))
        return sorted(filter(Path.exists, requests), key=os.path.getmtime, reverse=True)

    def _requests(self, newest: int | None, own: Path | None = None) -> Iterator[xarray.Dataset]:
        """`results.nc`, and the requests of the newest shares that hold something or are in use.

        Each request includes the hashes of earlier ones. The caller holds the lock of `own`.
        """

        def counts(share: Path) -> bool:
            begun = bool(storage.named(share, f"{PIECE_NAMES}|{CHECKPOINT_NAMES}"))
            return begun or (share != own and _is_in_use(share))

        shares = islice((path for path in self._by_age() if counts(path.parent)), newest)
        for path in [*[self.results] * self.results.exists(), *shares]:
            with _stored_by_a_sweep(path) as request:
                yield request

    def _joined_hashes(
        self, attrs: Attrs, newest: int | None = None, own: Path | None = None
    ) -> dict[str, str]:
        """The hashes of this experiment and the folder's. Raises ValueError if they disagree."""
        hashes = _UNLESS_STATED | json.loads(str(attrs["hashes"]))
        for request in self._requests(newest, own):
            for key, stored in (_UNLESS_STATED | json.loads(request.attrs["hashes"])).items():
                if hashes.setdefault(key, stored) != stored:
                    was = f" (it was {stored or 'none'})" * (" " in stored or len(stored) < 64)
                    name = re.sub("^[0-9]+: ", "", key)  # without the hash's revision
                    raise ValueError(
                        f"{self.path} belongs to a different experiment: {name} has changed{was}; "
                        "choose another folder, or undo the change"
                    )
        return hashes

    def _problem_path(self, attrs: Attrs) -> Path:
        return self._work / f"problem-{attrs.get('problem_hash', '')!s:.32}.nc"

    def _keep_problem(self, problem: Problem | None, attrs: Attrs) -> None:
        storage.remove_drafts(self._work, _PROBLEM_NAMES)
        path = self._problem_path(attrs)
        if not path.exists() and (content := stored_problem.as_dataset(problem)) is not None:
            storage.save(content, path)

    def _tidy(self) -> None:
        """Remove the shares that hold nothing and that no process is using."""
        requests = list(filter(_is_request, self._by_age()))
        for request in requests:
            with _share_lock(share := request.parent) as acquired:
                if acquired and not storage.named(share, PIECE_NAMES):
                    storage.remove_drafts(share, ".*")
                    for path in *storage.named(share, CHECKPOINT_NAMES), request:
                        storage.remove(path)
                    with suppress(OSError):  # it holds something of the user's
                        share.rmdir()
        if not any(map(Path.exists, requests)):
            for path in storage.named(self._work, _PROBLEM_NAMES):
                storage.remove(path)


def _stored_by_a_sweep(path: Path) -> xarray.Dataset:
    stored = storage.opened(path)
    if "hashes" not in stored.attrs:
        stored.close()
        raise ValueError(
            f"{path} was not written by a sweep, or has lost its attribute 'hashes'; "
            "move it away, or choose another folder"
        )
    return stored


def _save_request(share: Path, frame: Frame, attrs: Attrs) -> None:
    path = share / REQUEST
    storage.require_replaceable(path)
    if path.exists() and not _is_request(path):
        raise ValueError(
            f"{path} was not written by a sweep; move it away, or choose another folder"
        )
    checks.writable_folder("the work folder of out", share)
    storage.remove_drafts(share, ".*")
    request = frame.empty_dataset().assign(
        wanted=("place", frame.wanted), order=("weight", np.arange(frame.width))
    )
    storage.save(request.assign_attrs(attrs, dtype=frame.dtype.name), path)


def _is_request(path: Path) -> bool:
    """This avoids xarray, which would be slow over thousands of shards."""
    if not h5py.is_hdf5(path):
        return False
    with storage.reading(path), h5py.File(path) as file:
        return "hashes" in file.attrs and "wanted" in file


def _share_lock(share: Path, wait: bool = False) -> AbstractContextManager[bool]:
    return locked(share.with_suffix(".lock"), wait)


def _is_in_use(share: Path) -> bool:
    with _share_lock(share) as acquired:
        return not acquired
