"""Many learners and settings on logged data, scored without a model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.bits import seed_words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.programs import trace
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.adapter import as_learner
from dualtd_jax.learners.contract import Learner
from dualtd_jax.results.frame import Runs
from dualtd_jax.run import scan, threads
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.costs import Load
from dualtd_jax.run.divergence import NEVER, with_divergence
from dualtd_jax.run.kernels import cpu, cpu_log
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.machine import Device, Machine
from dualtd_jax.run.monitor import Job, Monitor
from dualtd_jax.run.task import Step, Task
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources import walk
from dualtd_jax.sources.log import Log
from dualtd_jax.sweeps import execution, identity
from dualtd_jax.sweeps.batches import batch_of, by_kind_of_step
from dualtd_jax.sweeps.grid import Entry, Grid, Learners
from dualtd_jax.sweeps.held_out import Score, Scorer, checked_score, splits
from dualtd_jax.sweeps.work import TileJob, Work, size_in_bytes

if TYPE_CHECKING:
    import xarray

_FLOAT64 = np.dtype(np.float64)
_UPDATES_BETWEEN_REPORTS = 10**8


def sweep_log(
    log: Log,
    learners: Learners,
    *,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.0,
    step_size: ArrayLike | None = None,
    held_out: Log | None = None,
    folds: int | None = None,
    score: Score | None = None,
    records: int = 50,
    progress: bool | str = False,
    out: str | PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    device: Device = None,
    **settings: ArrayLike | None,
) -> "xarray.Dataset":
    """Learn from a log at every setting, in float64, and score each on held-out steps.

    The error is the RMS distance between the values and the discounted returns of held-out steps.
    A return that is cut off is completed from other held-out steps that start where it stopped.

    Args:
      held_out: a second log to score on.
      folds: without one, how many parts of `log` are held out in turn. Default: 5.
      score: in place of both, a JAX function of `(learner, state, hyper)`. Lower is better.
      records: how many times to score, evenly spaced along the log.

    The other arguments and the results are those of `sweep`, with a `seed` for each fold.

    >>> import dualtd_jax as dtd
    >>> log = Log.from_arrays([0, 1] * 50, reward=1, terminated=[False, True] * 50)
    >>> results = sweep_log(log, dtd.tabular_td(log), gamma=1, step_size=[0.01, 0.5])
    >>> results["error"].isel(step=-1).mean("seed").squeeze().idxmin().item()
    0.5
    """
    for name in {"error", "metrics"} & settings.keys():
        raise ValueError(f"a log has no exact values for {name}; pass your own function as score")
    axes = {"gamma": gamma, "lam": lam, "step_size": step_size, **settings}
    with Machine.of(device).in_use():
        work = Replays(log, learners, axes, held_out, folds, score, records)
        return execution.results_of(work, progress, out, shard)


class Replays(Work):
    has_folds = True

    def __init__(
        self,
        log: Log,
        learners: Learners,
        axes: Mapping[str, ArrayLike | None],
        held_out: Log | None = None,
        folds: int | None = None,
        score: Score | None = None,
        records: int = 50,
    ) -> None:
        self._log, self._held_out = log, held_out
        self._scoring = held_out, folds, score, records
        grid = Grid.of(learners, axes)
        self._splits = splits(log, np.sort(grid.coordinates["gamma"]), held_out, folds, score)
        self._score = None if score is None else checked_score(score)
        records = min(checks.whole_number("records", records), len(log))
        self._stops = np.arange(1, records + 1) * len(log) // records
        seeds = np.arange(len(self._splits))
        attrs = {"error_name": "Held-out RMS error" if score is None else "Score"}
        super().__init__(grid.prepared(self._prepare), seeds, records, attrs, _FLOAT64)
        self._batches = list(self._new_batches())

    def for_learner(
        self, name: str, axes: Mapping[str, ArrayLike | None], seeds: np.ndarray
    ) -> Work:
        learners = {name: self.grid.entries[name].learner}
        return Replays(self._log, learners, {"step_size": None, **axes}, *self._scoring)

    def time(self) -> tuple[str, np.ndarray]:
        return "step", self._stops

    def description(self) -> dict[str, Any]:
        return {"log": repr(self._log), **super().description()}

    def hashes(self, seeds: Sequence[int], stored: Collection[str] = ()) -> dict[str, str]:
        first = self._log.steps.first()
        hashes = {
            "the problem": identity.of_log(self._log),
            "the held-out log": identity.of_log(self._held_out),
            "the budget": f"folds={len(self.seeds)}, records={len(self._stops)}",
            "the kind of error": self.attrs["error_name"],
        }
        if any(split.completed for split in self._splits):  # earlier versions left those steps out
            hashes["the kind of error"] += ", with cut-off returns completed"
        with jax.enable_x64(True):
            for name, entry in self.grid.entries.items():
                hashes |= identity.of_learner(name, entry, first, has_states=False)
                if self._score is not None:
                    hyper = Hyper(0.5, 0.5, 0.5).with_defaults(entry.learner.setting_defaults())
                    given = entry.learner, entry.learner.init_for(first.state), hyper
                    score = {"the score of ": [trace(self._score, *given)]}
                    hashes |= identity.of_programs(name, score)
        return hashes

    def held_bytes(self) -> tuple[int, int]:
        return size_in_bytes(self._log.steps), max(size_in_bytes(x.start) for x in self._batches)

    def jobs(
        self, pending: np.ndarray, begun: Sequence[Tile] | None, shards: int
    ) -> Iterator[TileJob]:
        for fold, split in enumerate(self._splits):
            steps = jax.tree.map(np.asarray, split.training_steps())
            for batch in self._batches:
                load = Load.of(batch, len(self._splits) / shards, len(self._log))
                on_gpu = self.machine.prefers_scan(load, load.by_cpu_kernel(threads.cores()))
                team, left = self.machine.team(on_gpu), pending[:, fold].copy()
                tiles = [
                    x for x in begun or () if x.seeds[0] == fold and x.places[0] in batch.places
                ]
                for tile in tiles:
                    left[tile.places] = False
                if len(places := batch.places[left[batch.places]]):
                    run_bytes = size_in_bytes(batch.start) + 8 * (split.size + len(self._stops))
                    most = cpu.LIMIT.runs(batch, run_bytes, len(self._log))
                    workers = math.ceil(team.size / len(self._splits))
                    tiles += Tile(places, np.array([fold])).split(most, 1, workers)
                run = partial(self._run, batch, on_gpu, fold, steps)
                yield from ((team, (x, partial(run, x.places))) for x in tiles)

    def _prepare(self, entry: Entry) -> Learner:
        learner = as_learner(entry.learner)
        for log in filter(None, (self._log, self._held_out)):
            learner.check_log(log)
            if (count := learner.state_count()) is not None:
                if log.states is None:
                    raise ValueError("the log holds observations; use features that are a function")
                if (largest := max(log.steps.state.max(), log.steps.next_state.max())) >= count:
                    raise ValueError(f"it has {count} states, and the log reaches state {largest}")
        if learner.acts and self._score is None:
            raise ValueError("a log's returns cannot judge control; pass score=")
        learner.checked_actions(self._log.steps, (len(self._log),))
        return learner

    def _new_batches(self) -> Iterator[Batch]:
        for name, entry in self.grid.entries.items():
            settings, places = self.grid.settings(name)
            for hyper, chosen in by_kind_of_step(entry.learner, settings):
                task = Task(entry.learner, hyper)
                yield batch_of(task, places[chosen], _FLOAT64, Step(self._log.steps.first()))

    def _run(
        self,
        batch: Batch,
        on_gpu: bool,
        fold: int,
        steps: Transition,
        places: np.ndarray,
        monitor: Monitor,
    ) -> Runs:
        settings, split = batch.settings_at(places), self._splits[fold]
        with batch.precision():
            task, stops = batch.part(settings).task, self._stops
            start = _seeded(task.learner, batch.start, seed_words(np.array([fold]))[0])
            states = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], len(places), 0), start)
            scorer, lanes = (
                Scorer(task, split, self._score),
                Layout.best_for(batch, 1, False).settings,
            )
            kernel = None if on_gpu else cpu_log.Kernel.of(batch.task, batch.start, steps, lanes)
            stride = max(_UPDATES_BETWEEN_REPORTS // (len(places) * batch.touched), 1)

            def advance(memory: PyTree, _: int) -> tuple[PyTree, int]:
                states, errors, watch, clock = memory
                record = int(np.searchsorted(stops, clock, "right"))
                first, stop = int(clock), int(min(clock + stride, stops[record]))
                if kernel:
                    kernel.fold(batch.task, settings, states, steps, first, stop)
                else:
                    _fold_by_scan(task, states, steps, first, stop)
                if is_due := stop == stops[record]:
                    watch, errors[:, record] = scorer.record(watch, states)
                return (states, errors, watch, np.int64(stop)), len(places) * int(record + is_due)

            watch, initial_error = scorer.begin(states)
            memory = states, np.zeros((len(places), len(stops))), watch, np.int64(0)
            _, errors, watch, _ = monitor.run(Job(lambda: "log", memory, advance, memory[1].size))
            diverged_from = np.asarray(watch.diverged_from)[:, None]
        updates = np.broadcast_to(steps.valid, len(self._log)).sum()
        per_run = np.asarray(initial_error)[:, None], updates, np.int8(64), np.bool_(bool(kernel))
        errors = with_divergence(errors[:, None], diverged_from)
        return Runs(errors, *per_run, diverged=diverged_from != NEVER, on_gpu=on_gpu)


@jax.jit
def _seeded(learner: Learner, state: PyTree, key: jax.Array) -> PyTree:
    return learner.seeded(state, walk.learner_bits(key))


def _fold_by_scan(task: Task, states: PyTree, steps: Transition, first: int, stop: int) -> None:
    part = jax.tree.map(lambda x: x[first:stop] if x.ndim else x, steps)
    jax.tree.map(np.copyto, states, _scanned(task, states, part))


@jax.jit
def _scanned(task: Task, states: PyTree, steps: Transition) -> Any:
    count = jnp.int32(len(steps.reward))
    return scan.over_settings(
        lambda task, state: scan.over_log(task, state, steps, count)[0], task, states
    )
