"""Sharing runs among the CPU's cores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.kernels import cpu_fold, cpu_walk
from dualtd_jax.engine.kernels.cache import any_length
from dualtd_jax.engine.kernels.cpu_layout import Layout
from dualtd_jax.engine.kernels.tiles import Tiles, tiled
from dualtd_jax.engine.threads import Job, Report, paced
from dualtd_jax.problems import Problem
from dualtd_jax.results.collector import Collector
from dualtd_jax.translator import native

_JOB_BYTES = 2**26
_GROUP_BYTES = 2**23  # of one tile, for seeds that advance together and so must share the cache
_JOBS_PER_WORKER = 4  # where there are seeds enough, so that a slow core delays little


class Fold(NamedTuple):
    """A batch's kernel, and its arguments for all tiles and seeds."""

    function: native.Function
    arguments: cpu_fold.Arguments
    layout: Layout

    @property
    def tiles(self) -> int:
        return len(self.arguments.rows)

    @property
    def bytes_per_seed(self) -> int:
        """Of one tile."""
        return self.function.code.slot_bytes // self.layout.seeds


class Plan:
    """Kernels for batches that share their trajectories, and the jobs that run them."""

    def __init__(self, problem: Problem, collector: Collector, dtype: Any, workers: int) -> None:
        """`dtype` is the highest precision of the batches to come."""
        self._dtype, self.workers, self._collector = np.dtype(dtype), workers, collector
        reward = np.asarray(problem.outcomes.reward, dtype)  # the less to read, the more is cached
        self._problem = replace(problem, outcomes=problem.outcomes._replace(reward=reward))
        self._folds: list[Fold] = []

    def add(self, batch: Batch, states: Any = None) -> bool:
        """Take on a batch if it can be translated. Arrays for its last `states` make it a
        continuation, whose scale is already known."""
        collector = self._collector
        seeds = min(math.ceil(len(collector.keys) / self.workers), cpu_walk.MOST_SEEDS)
        layout = Layout.best_for(batch, seeds, on_grid=states is None)
        chosen = layout.arrange(batch)
        tiles, rows = Tiles.of(batch.task, chosen), tiled(collector.rows(batch.places), chosen)
        initial_error = collector.initial_error if states is None else None
        by_rows = rows, collector.errors.reshape(-1), initial_error, states
        fixed = *self._new_stream(range(0), 0), batch.start
        shapes = cpu_fold.Arguments._make(
            [*fixed, tiles.shapes(), np.int32(0), *any_length(by_rows)]
        )
        with batch.precision():
            function = cpu_fold.compiled(shapes, layout)
        if function:
            arguments = cpu_fold.Arguments._make([*fixed, tiles, None, *by_rows])
            self._folds.append(Fold(function, arguments, layout))
        return function is not None

    def jobs(self) -> Iterator[Job]:
        """Jobs that fit in memory, enough to keep every worker busy."""
        if not self._folds:
            return
        seeds, workers = len(self._collector.keys), self.workers
        heaviest = max(fold.bytes_per_seed for fold in self._folds)
        widest = int(np.clip(_GROUP_BYTES // heaviest, 1, cpu_walk.MOST_SEEDS))
        turns = int(np.clip(seeds // (widest * workers), 1, _JOBS_PER_WORKER))
        groups = _shares(seeds, min(seeds, workers * turns))
        needed = min(widest, len(groups[0])) * sum(x.bytes_per_seed * x.tiles for x in self._folds)
        parts = max(math.ceil(workers / len(groups)), math.ceil(needed / _JOB_BYTES))

        shares: list[list[tuple[Fold, range]]] = [[] for _ in range(parts)]
        pieces = [
            (x, tiles) for x in self._folds for tiles in _shares(x.tiles, min(x.tiles, parts))
        ]
        for turn, piece in enumerate(pieces):
            shares[turn % parts].append(piece)
        with jax.enable_x64(self._dtype == np.float64):
            sampler = cpu_walk.compiled(self._walk(self._new_stream(range(0), 0), any_length))
        assert sampler is not None  # it holds no code of the user's
        for share in filter(None, shares):
            for group in groups:
                width = math.ceil(len(group) / math.ceil(len(group) / widest))
                yield partial(self._run, sampler, share, group, width)

    def _new_stream(self, seeds: range, width: int) -> tuple[Any, ...]:
        cursor = cpu_walk.Cursor.over(seeds, width)
        block = cpu_walk.Block.empty(self._problem, self._dtype)
        return self._problem, self._collector.budget.limits, cursor, block

    def _walk(self, stream: tuple[Any, ...], by_seed: Any = lambda x: x) -> cpu_walk.Arguments:
        return cpu_walk.Arguments(
            *stream, *by_seed((self._collector.keys, self._collector.updates))
        )

    def _run(
        self,
        sampler: native.Function,
        share: Sequence[tuple[Fold, range]],
        seeds: range,
        width: int,
        report: Report,
    ) -> None:
        stream = self._walk(self._new_stream(seeds, width))
        calls, settings = [sampler.bound_to(stream, slots=1)], 0
        for fold, tiles in share:
            arguments = fold.arguments._replace(
                cursor=stream.cursor,
                block=stream.block,
                tiles=fold.arguments.tiles.between(tiles.start, tiles.stop),
                tile_count=np.int32(len(tiles)),
                rows=fold.arguments.rows[tiles.start : tiles.stop],
            )
            slots = len(tiles) * math.ceil(width / fold.layout.seeds)
            calls.append(fold.function.bound_to(arguments, slots))
            settings += len(np.unique(arguments.rows))

        reported, total = 0, len(seeds) * self._collector.budget.records
        for rounds in paced(1):
            native.run(calls, rounds)
            report(settings * (int(stream.cursor.recorded) - reported))
            if (reported := int(stream.cursor.recorded)) == total:
                return


def _shares(total: int, parts: int) -> list[range]:
    """Nearly equal ranges, with the longest first."""
    bounds = [math.ceil(total * part / parts) for part in range(parts + 1)]
    return list(map(range, bounds, bounds[1:]))
