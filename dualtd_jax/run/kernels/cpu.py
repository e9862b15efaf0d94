"""Sharing runs among the CPU's cores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.problems import Problem
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.kernels import cpu_fold, cpu_walk
from dualtd_jax.run.kernels.bundles import Bundles
from dualtd_jax.run.kernels.cache import any_length
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.threads import paced
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.translator import native

LIMIT = Limit(2**26, 2e10)
_GROUP_BYTES = 2**23  # of one bundle, for seeds that advance together and so must share the cache
_BY_ROWS = "rows", "errors", "initial_error", "states", "weights"
_JOBS_PER_WORKER = 4  # where there are seeds enough, so that a slow core delays little


class Fold(NamedTuple):
    """A batch's kernel. Its layout is the same in every tile, and so is its rounding."""

    function: native.Function
    batch: Batch
    layout: Layout
    sampler: native.Function | None = None

    @property
    def functions(self) -> list[native.Function]:
        return list(filter(None, (self.function, self.sampler)))

    @property
    def bytes_per_seed(self) -> int:
        """Of one bundle."""
        return self.function.code.slot_bytes // self.layout.seeds

    def arrange(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each lane of each bundle, its setting in the batch and its index among `places`."""
        settings, indices = self.batch.find(places)
        if not len(settings):
            return settings, indices
        chosen = self.layout.arrange(self.batch.task.hyper, settings)
        return settings[chosen], indices[chosen]


class Plan:
    """Kernels for batches that share their trajectories, and the tiles that they run in."""

    def __init__(
        self, problem: Problem, budget: Budget, dtype: Any, stored_as: Any, width: int = 0
    ) -> None:
        """`dtype` is the highest precision of the batches to come, and `stored_as` the errors'."""
        self._dtype, self._budget = np.dtype(dtype), budget
        reward = np.asarray(problem.outcomes.reward, dtype)  # the less to read, the more is cached
        self._problem = replace(problem, outcomes=problem.outcomes._replace(reward=reward))
        self._empty = Collector(0, np.zeros((0, 2), np.uint32), budget, stored_as, width)
        self._folds: list[Fold] = []
        self._sampler = self._compiled_sampler()

    def kernel_for(self, batch: Batch, seeds: int, states: Any = None) -> Fold | None:
        """A batch's kernel, if it can be compiled, for about this many seeds to a worker.

        Arrays for its last `states` make it a continuation, whose scale is already known.
        """
        layout = Layout.best_for(batch, min(seeds, cpu_walk.MOST_SEEDS), on_grid=states is None)
        lanes = np.zeros((1, layout.settings), np.int64)
        stream = self._walk(self._empty, range(0), 0)
        arguments = _arguments(stream, batch, lanes, lanes, self._empty, states)
        by_rows = {name: any_length(getattr(arguments, name)) for name in _BY_ROWS}
        with batch.precision():
            shapes = arguments._replace(bundles=arguments.bundles.shapes(), **by_rows)
            function = cpu_fold.compiled(shapes, layout)
        return Fold(function, batch, layout, self._sampler) if function and self._sampler else None

    def add(self, fold: Fold) -> None:
        self._folds.append(fold)

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        """Tiles within the limit, as far as lanes allow, and enough to keep every worker busy."""
        arranged = [(x, at) for x in self._folds if len(at := x.arrange(whole.places)[1])]
        if not arranged:
            return
        seeds, widest = len(whole.seeds), _widest([fold for fold, _ in arranged])
        error_bytes = (
            self._budget.records + self._empty.weights.shape[1]
        ) * self._empty.errors.itemsize
        load = sum(at.size / LIMIT.runs(x.batch, error_bytes, steps) for x, at in arranged)
        turns = int(np.clip(seeds // (widest * workers), 1, _JOBS_PER_WORKER))
        count = max(min(seeds, workers * turns), math.ceil(seeds / max(widest, 1 // load)))
        groups = _shares(seeds, count)
        held = min(widest, len(groups[0])) * sum(x.bytes_per_seed * len(at) for x, at in arranged)
        parts = math.ceil(max(workers / count, held / LIMIT.bytes, len(groups[0]) * load))

        shares: list[list[np.ndarray]] = [[] for _ in range(parts)]
        pieces = [x for _, at in arranged for x in np.array_split(at, min(len(at), parts))]
        for turn, piece in enumerate(pieces):
            shares[turn % parts].append(np.unique(piece))
        for share in filter(None, shares):
            places = whole.places[np.concatenate(share)]
            yield from (Tile(places, whole.seeds[group.start : group.stop]) for group in groups)

    def run(
        self,
        places: np.ndarray,
        rows: np.ndarray,
        seeds: range,
        collector: Collector,
        monitor: Monitor,
        states: Any = None,
    ) -> None:
        """Fill in these places for these of the collector's seeds. `rows` has each one's first."""
        share = [(x, *both) for x in self._folds if len((both := x.arrange(places))[0])]
        widest = _widest([fold for fold, *_ in share])
        width = math.ceil(len(seeds) / math.ceil(len(seeds) / widest))
        stream, sampler = self._walk(collector, seeds, width), self._sampler
        calls, kept = [sampler.bound_to(stream, slots=1)], []
        for fold, settings, indices in share:
            arguments = _arguments(stream, fold.batch, settings, rows[indices], collector, states)
            if arguments.weights is not None:
                kept.append((np.unique(rows[indices])[:, None] + seeds, arguments.weights))
            slots = len(settings) * math.ceil(width / fold.layout.seeds)
            calls.append(fold.function.bound_to(arguments, slots))

        memory = stream.cursor, collector.arrays, [call.lasting for call in calls], kept
        codes = [sampler.code, *(fold.function.code for fold, *_ in share)]
        monitor.resume_in_place(lambda: "".join(code.source() for code in codes), memory)
        reported, total = 0, len(seeds) * self._budget.records
        for rounds in paced(1):
            native.run(calls, rounds)
            monitor.report(len(places) * (int(stream.cursor.recorded) - reported))
            if (reported := int(stream.cursor.recorded)) == total:
                break
            monitor.keep(memory)
        for own, weights in kept:
            collector.keep_weights(own, weights[own])

    def _compiled_sampler(self) -> Any:
        stream = self._walk(self._empty, range(0), 0)
        keys, updates = any_length((stream.keys, stream.updates))
        with jax.enable_x64(self._dtype == np.float64):
            return cpu_walk.compiled(stream._replace(keys=keys, updates=updates))

    def _walk(self, collector: Collector, seeds: range, width: int) -> cpu_walk.Arguments:
        cursor = cpu_walk.Cursor.over(seeds, width)
        block = cpu_walk.Block.empty(self._problem, self._dtype)
        given = self._problem, self._budget.limits
        return cpu_walk.Arguments(*given, cursor, block, collector.keys, collector.updates)


def _arguments(
    stream: cpu_walk.Arguments,
    batch: Batch,
    settings: np.ndarray,
    rows: np.ndarray,
    collector: Collector,
    states: Any,
) -> cpu_fold.Arguments:
    bundles = Bundles.of(batch.task, settings), np.int32(len(settings))
    initial_error = collector.initial_error if states is None else None
    shape = len(collector.errors), *np.shape(batch.start.weights)
    weights = np.zeros(shape, batch.dtype) if collector.weights.shape[1] else None
    by_rows = rows, collector.errors.reshape(-1), initial_error, states, weights
    return cpu_fold.Arguments._make([*stream[:4], batch.start, *bundles, *by_rows])


def _widest(folds: Sequence[Fold]) -> int:
    """The most seeds that may advance together."""
    heaviest = max(fold.bytes_per_seed for fold in folds)
    return int(np.clip(_GROUP_BYTES // heaviest, 1, cpu_walk.MOST_SEEDS))


def _shares(total: int, parts: int) -> list[range]:
    """Nearly equal ranges, with the longest first."""
    bounds = [math.ceil(total * part / parts) for part in range(parts + 1)]
    return list(map(range, bounds, bounds[1:]))
