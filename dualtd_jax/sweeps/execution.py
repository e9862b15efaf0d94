"""Doing a sweep's work: in memory, or share by share into a folder."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dualtd_jax.core import checks
from dualtd_jax.results import devices
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import BYTES_PER_RUN, Frame, Piece, Runs
from dualtd_jax.run import threads
from dualtd_jax.run.kernels import cpu, gpu
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.recheck import recheck
from dualtd_jax.sweeps.work import Work

if TYPE_CHECKING:
    import xarray

    from dualtd_jax.results.folder import Folder
    from dualtd_jax.results.share import Share

MOST_SHARDS = 10**5
_LIBRARY_BYTES = 4 * 10**8  # Python with JAX, LLVM and xarray loaded


def results_of(
    work: Work, progress: bool | str, out: str | PathLike[str] | None, shard: tuple[int, int] | None
) -> "xarray.Dataset":
    frame = work.frame()
    if out is None:
        if shard is not None:
            raise ValueError("shard needs out, a folder where the shares can meet")
        assembly = Assembly(frame)
        _compute(work, frame, frame.shares(1) == 0, assembly.add, None, progress)
        ran = assembly.per_run["ran"]
        device = devices.used(work.machine.kinds, assembly.per_run["on_gpu"][ran])
        return assembly.dataset().assign_attrs(work.attrs, device=device)
    say = partial(print, file=sys.stderr) if progress else lambda _: None
    folder = store(work, Path(out), shard, progress, say)
    return folder.load(frame) if shard is None else frame.empty_dataset()


def merge(out: str | PathLike[str]) -> Path:
    """Join the finished shards in a sweep's folder into `results.nc`, and return its path."""
    from dualtd_jax.results.folder import Folder  # slow to import

    return Folder(Path(out)).merge_shards()


def store(
    work: Work,
    out: Path,
    shard: tuple[int, int] | None,
    progress: bool | str,
    say: Callable[[str], None],
    attrs: dict[str, Any] | None = None,
) -> "Folder":
    """Compute what the folder lacks of one shard, or of everything and then write `results.nc`."""
    from dualtd_jax.results.folder import Folder  # slow to import

    first, count = (
        (jax.process_index(), jax.process_count()) if shard is None else read_shard(shard)
    )
    folder, frame = Folder(out), work.frame()
    attrs = {**work.attrs, "experiment": json.dumps(work.description()), **(attrs or {})}
    attrs["device"] = work.machine.kinds
    problem = work.problem()
    if problem is not None:
        attrs["problem_hash"] = identity.of_problem(problem)

    shares, done, rechecked = frame.shares(count), np.zeros(frame.size, bool), False
    # After its own share, a process waits for each of the others, and finishes any that is left.
    for index in [first] if shard is not None else np.roll(np.arange(count), -first):
        own = shares == index
        if index != first and done[own].all():
            continue
        seeds = [*frame.seeds[own.any(0)].tolist(), int(frame.seeds[0])]
        stored = folder.stored_hashes()
        attrs["hashes"] = json.dumps(hashes := work.hashes(seeds, stored))
        if index == first:
            again = partial(_compute, share=None, progress=progress and "checking stored runs")
            rechecked = recheck(work, folder, hashes, stored, again)
        patient = shard is None and count > 1
        with folder.share(index, count, frame, attrs, problem, patient) as share:
            done, pending = share.done, own & ~share.done
            if index == first:
                needed = pending.sum() * frame.run_bytes + share.merged_bytes * (shard is None)
                needed += _checkpoint_bytes(work) * pending.any()
                say(_summary(work, frame, own, pending, needed))
                folder.require_room(needed)
            if pending.any():
                _compute(work, frame, pending, share.add, share, progress, count)
    if shard is None:
        folder.merge(frame, attrs, rewrite=rechecked)  # so that the new hashes are kept
    return folder


def estimate(work: Work, shard: tuple[int, int] | None) -> str:
    """What `store` would say of an empty folder."""
    frame, (index, count) = work.frame(), shard or (0, 1)
    own = frame.shares(count) == index
    disk = frame.run_bytes * (own.sum() + own.size * (shard is None))
    return _summary(work, frame, own, own, disk + _checkpoint_bytes(work))


def _checkpoint_bytes(work: Work) -> int:
    """Each worker's old and new one, for states large enough to matter: those run one at a time."""
    return 2 * threads.cores() * work.held_bytes()[1]


def _summary(work: Work, frame: Frame, own: np.ndarray, pending: np.ndarray, disk: int) -> str:
    inputs, state = work.held_bytes()
    tiles = threads.cores() * cpu.LIMIT.bytes
    tiles += len(work.machine.accelerators) * gpu.MOST_RESULT_BYTES
    errors = min(pending.sum() * frame.run_bytes, tiles)
    memory = _LIBRARY_BYTES + 3 * (inputs + errors + threads.cores() * state)
    memory += 3 * BYTES_PER_RUN * own.size
    sizes = [tqdm.format_sizeof(size, "B") for size in (memory, disk)]
    stored = f", of which {own.sum() - pending.sum():,} are stored" * bool((own > pending).any())
    return (
        f"{own.sum():,} runs{stored}. They need about {sizes[0]} of memory and {sizes[1]} of disk."
    )


def read_shard(shard: Sequence[int]) -> tuple[int, int]:
    """Shares may be counted from 0 or from 1, as job arrays are: the nth of n is the 0th."""
    checks.require_shape("shard", shard, (2,), "such as (0, 8) for the first of eight")
    count = checks.whole_number("the number of shards", shard[1], most=MOST_SHARDS)
    return checks.whole_number("the shard", shard[0], least=0, most=count) % count, count


def _compute(
    work: Work,
    frame: Frame,
    pending: np.ndarray,
    finish: Callable[[Piece], None],
    share: "Share | None",
    progress: bool | str,
    shards: int = 1,
) -> None:
    bar = tqdm(
        total=int(pending.sum()) * len(frame.times),
        desc=progress if isinstance(progress, str) else "sweep",
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
        disable=not progress,
    )

    def advance(records: int) -> None:
        with bar.get_lock():
            bar.update(records)

    def job(planned: tuple[Tile, Callable[[Monitor], Runs]], report: threads.Report) -> None:
        tile, run = planned
        left = len(np.unique(tile.places)) * len(np.unique(tile.seeds)) * len(frame.times)

        def report_without_padding(records: int) -> None:
            nonlocal left
            report(min(records, left))
            left = max(left - records, 0)

        checkpoint = share.checkpoint(*tile) if share else None
        finish(Piece(frame.labels(*tile), run(Monitor(report_without_padding, checkpoint))))
        if checkpoint:
            checkpoint.remove()
        advance(left)

    with bar:
        begun = [Tile(*tile) for tile in share.begun(pending)] if share else None
        threads.run_all(work.jobs(pending, begun, shards), job, advance)
