"""A sweep's folder: `results.nc`, and below `work/` whatever has not yet been merged into it.

Every file appears whole or not at all, and a piece is removed only once `results.nc` has it. So a
process may die at any moment. Locks are the operating system's, and die with their process.
"""

import json
import math
import os
import shutil
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xarray
from filelock import FileLock, Timeout
from tqdm import tqdm

from dualtd_jax import checks
from dualtd_jax.problems import Problem
from dualtd_jax.results import results_file, storage, stored_problem
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, require_within_limits
from dualtd_jax.results.holdings import Holdings
from dualtd_jax.results.share import CHECKPOINTS, PIECES, REQUEST, Share

_SMALL_FILES_BYTES = 10**5
_UNLESS_STATED = {"the error": "rms", "the number of weights kept": "0", "the task": "prediction"}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.results, self._work = path, path / results_file.NAME, path / "work"

    @cached_property
    def _lock(self) -> FileLock:
        """Held briefly, to look at the folder or to merge."""
        checks.writable_folder("out", self.path)
        self._work.mkdir(exist_ok=True)
        return FileLock(self._work / "folder.lock")

    def stored_hashes(self) -> dict[str, str]:
        with self._lock:
            stored = [json.loads(x.attrs["hashes"]) for x in self._requests(newest=1)]
        return dict(ChainMap(*stored))

    @contextmanager
    def share(
        self,
        index: int,
        count: int,
        frame: Frame,
        attrs: dict[str, Any],
        problem: Problem | None,
        patient: bool,
    ) -> Iterator[Share]:
        """Sole use of a share. If another process has it, wait if `patient`, or else refuse."""
        path = self._work / f"{index}-of-{count}"
        with ExitStack() as held:
            with self._lock:  # or another process's glance at this share could pass for its use
                acquired = _acquire(held, path, False)
            if not acquired and not (patient and _acquire(held, path, True)):
                raise ValueError(
                    f"another process is running this sweep in {self.path}; "
                    "wait for it, or choose another folder"
                )
            # Shards that start together must not queue for what they can do side by side.
            with self._lock:
                self._joined_hashes(attrs, newest=1, own=path)
            holdings = self._holdings()
            whole, done = holdings.extend(frame), holdings.done(frame)
            require_within_limits(math.prod(whole.size), len(frame.times))
            with self._lock:
                hashes = json.dumps(self._joined_hashes(attrs, newest=1, own=path))
                storage.remove_drafts(self.path, self.results.name)
                if unmerged := bool(holdings.pieces) or not done[frame.wanted].all():
                    path.mkdir(exist_ok=True)
                    storage.remove_drafts(path)
                    self._keep_problem(problem, attrs)
                    storage.save(_as_request(frame, attrs | {"hashes": hashes}), path / REQUEST)
            merged_bytes = math.prod(whole.size) * frame.run_bytes + _SMALL_FILES_BYTES
            yield Share(path, frame, done, merged_bytes * unmerged)

    def require_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path).free):
            needs, has = (tqdm.format_sizeof(size, "B") for size in (needed, free))
            raise ValueError(
                f"the sweep needs {needs} of disk and {self.path} has {has}; "
                "free some, or choose another folder"
            )

    def merge_shards(self) -> Path:
        """`merge`, for what the share that started last was asked for, if all of that is there."""
        if not (requests := self._by_age()):
            if self.results.exists():
                return self.results
            raise ValueError(
                f"{self.path} holds no sweep; pass the folder that the shards wrote to"
            )
        with self._lock, storage.opened(requests[0]) as request:
            frame, count = Frame.of(request), int(requests[0].parent.name.split("-")[-1])
            attrs = {key: value for key, value in request.attrs.items() if key != "dtype"}
            shares, done = frame.shares(count), self._holdings().done(frame)
        if (missing := (shares >= 0) & ~done).any():
            shards = [f"{index}/{count}" for index in np.unique(shares[missing])]
            raise ValueError(
                f"{self.path} lacks {missing.sum():,} runs, of the shards {', '.join(shards[:20])}"
                f"{' and more' * (len(shards) > 20)}; run those again, or the sweep without a shard"
            )
        self.merge(frame, attrs)
        return self.results

    def merge(self, frame: Frame, attrs: dict[str, Any]) -> None:
        """Write `results.nc` with every run that the folder has, and remove the pieces."""
        with self._lock:
            attrs = attrs | {"hashes": json.dumps(self._joined_hashes(attrs))}
            holdings = self._holdings()
            if holdings.pieces:
                # With fresh draws, the folder keeps the problem that it first had.
                attrs |= {key: x for key, x in holdings.attrs.items() if key == "problem_hash"}
                problem = stored_problem.load(self.results)
                if problem is None:
                    problem = stored_problem.load(self._problem_path(attrs), None)
                whole, attrs = holdings.extend(frame), attrs | holdings.provenance()
                results_file.write(self.results, whole, holdings.read(), attrs, problem)
            for path in holdings.pieces:
                path.unlink()
            self._tidy()

    def load(self, frame: Frame) -> xarray.Dataset:
        """The frame's runs from `results.nc`, in memory."""
        assembly = Assembly(frame)
        with self._lock, storage.opened(self.results) as results:
            for piece in results_file.pieces(results):
                assembly.add(piece)
            return assembly.dataset().assign_attrs(results.attrs)

    def _holdings(self) -> Holdings:
        return Holdings(self.results, sorted(self._work.glob(f"*/{PIECES}")))

    def _by_age(self) -> list[Path]:
        """The shares' requests, newest first."""
        return sorted(self._work.glob(f"*/{REQUEST}"), key=os.path.getmtime, reverse=True)

    def _requests(self, newest: int | None, own: Path | None = None) -> Iterator[xarray.Dataset]:
        """`results.nc`, and the requests of the newest shares that hold something or are in use.

        A request has the hashes of those before it. The caller has the lock of the share `own`.
        """

        def counts(share: Path) -> bool:
            begun = any(share.glob(PIECES)) or any(share.glob(CHECKPOINTS))
            return begun or (share != own and _is_in_use(share))

        shares = islice((path for path in self._by_age() if counts(path.parent)), newest)
        for path in [*[self.results] * self.results.exists(), *shares]:
            with storage.opened(path) as request:
                if "hashes" not in request.attrs:
                    raise ValueError(f"{path} was not written by a sweep; choose another folder")
                yield request

    def _joined_hashes(
        self, attrs: dict[str, Any], newest: int | None = None, own: Path | None = None
    ) -> dict[str, str]:
        """The hashes of this experiment and the folder's. Raises ValueError if they disagree."""
        hashes = _UNLESS_STATED | json.loads(attrs["hashes"])
        for request in self._requests(newest, own):
            for key, stored in (_UNLESS_STATED | json.loads(request.attrs["hashes"])).items():
                if hashes.setdefault(key, stored) != stored:
                    was = f" (it was {stored})" * (" " in stored or len(stored) < 64)
                    raise ValueError(
                        f"{self.path} belongs to a different experiment: {key} has changed{was}; "
                        "choose another folder, or undo the change"
                    )
        return hashes

    def _problem_path(self, attrs: dict[str, Any]) -> Path:
        return self._work / f"problem-{attrs.get('problem_hash', '')[:32]}.nc"

    def _keep_problem(self, problem: Problem | None, attrs: dict[str, Any]) -> None:
        storage.remove_drafts(self._work)
        path = self._problem_path(attrs)
        if not path.exists() and (content := stored_problem.as_dataset(problem)) is not None:
            storage.save(content, path)

    def _tidy(self) -> None:
        """Remove the shares that hold nothing and that no process is using."""
        for share in self._work.glob("[0-9]*-of-[0-9]*/"):
            with ExitStack() as held:
                if share.is_dir() and _acquire(held, share, False) and not any(share.glob(PIECES)):
                    shutil.rmtree(share)
        if not any(self._work.glob(f"*/{REQUEST}")):
            for path in self._work.glob("problem-*.nc"):
                path.unlink()


def _as_request(frame: Frame, attrs: dict[str, Any]) -> xarray.Dataset:
    request = frame.empty_dataset().assign(
        wanted=("place", frame.wanted), order=("weight", np.arange(frame.width))
    )
    return request.assign_attrs(attrs, dtype=frame.dtype.name)


def _acquire(held: ExitStack, share: Path, patient: bool) -> bool:
    try:
        held.enter_context(FileLock(share.with_suffix(".lock"), timeout=-1 if patient else 0))
    except Timeout:
        return False
    return True


def _is_in_use(share: Path) -> bool:
    with ExitStack() as held:
        return not _acquire(held, share, False)
