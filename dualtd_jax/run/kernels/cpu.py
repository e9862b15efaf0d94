"""The CPU's schedule for runs that share a trajectory: each block is sampled once for all."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels import cpu_fold, cpu_walk, source_trial, trial
from dualtd_jax.run.kernels.block import Block
from dualtd_jax.run.kernels.bundles import Bundles
from dualtd_jax.run.kernels.cache import any_length
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.walker import Shared
from dualtd_jax.run.monitor import Job, Monitor, in_place
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.run.plan import Plan
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources.samplers import Sampler
from dualtd_jax.translator import native

LIMIT = Limit(2**26, 2e10)
NO_KEYS = np.zeros((0, 2), np.uint32)
_GROUP_BYTES = 2**23  # of one bundle, for seeds that advance together and so must share the cache
_JOBS_PER_WORKER = 4  # where there are seeds enough, so that a slow core delays little


class Kernel(NamedTuple):
    """A batch's kernel. Its layout is the same in every tile, and so is its rounding."""

    function: native.Function
    batch: Batch
    layout: Layout
    walker: native.Function | None = None  # which samples its blocks

    def passes_trial(self, sampler: Sampler, task: Task, start: PyTree) -> bool:
        functions = list(filter(None, (self.function, self.walker)))
        step = task.map_settings(lambda x: x[..., 0]).example_step()
        passes = trial.passes(functions, task, start, step, self.layout)
        return passes and source_trial.passes(sampler, task)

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


class CpuPlan(Plan):
    def __init__(self, sampler: Sampler, recording: Recording) -> None:
        super().__init__(sampler, recording)
        self._kernels: list[Kernel] = []

    @abstractmethod
    def kernel_for(self, batch: Batch, seeds: int) -> Kernel | None:
        """A batch's kernel, if it can be compiled, for about this many seeds to a worker."""

    def add(self, kernel: Kernel) -> None:
        self._kernels.append(kernel)
        self.batches.append(kernel.batch)


class SharingPlan(CpuPlan):
    def __init__(self, sampler: Sampler, recording: Recording, dtype: np.dtype) -> None:
        """`dtype` is the highest precision of the batches to come."""
        super().__init__(sampler, recording)
        self._sampler: Any = sampler.in_precision(dtype)
        self._dtype = dtype
        stream = self._stream(NO_KEYS, range(0), 0)
        keys, updates = any_length((stream.keys, stream.updates))
        with jax.enable_x64(dtype == np.float64):
            self._walker: Any = cpu_walk.compiled(stream._replace(keys=keys, updates=updates))

    def kernel_for(self, batch: Batch, seeds: int) -> Kernel | None:
        on_grid = self.recording.continued is None
        layout = Layout.best_for(batch, min(seeds, cpu_walk.MOST_SEEDS), on_grid)
        lanes, stream = np.zeros((1, layout.settings), np.int64), self._stream(NO_KEYS, range(0), 0)
        given = _arguments(stream, batch, lanes, lanes, self.recording.outputs(0))
        with batch.precision():
            shapes = given._replace(shared=given.shared.shapes(), rows=any_length(given.rows))
            function = cpu_fold.compiled(shapes, layout)
        return Kernel(function, batch, layout, self._walker) if function and self._walker else None

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        arranged = [(x, at) for x in self._kernels if len(at := x.arrange(whole.places)[1])]
        seeds, widest = len(whole.seeds), _widest([kernel for kernel, _ in arranged])
        run_bytes = self.recording.run_bytes
        load = sum(at.size / LIMIT.runs(x.batch, run_bytes, steps) for x, at in arranged)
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
        self, tile: Tile, rows: np.ndarray, keys: np.ndarray, outputs: Outputs, monitor: Monitor
    ) -> None:
        places, seeds = tile.places, range(tile.seeds[0], tile.seeds[-1] + 1)
        share = [(x, *both) for x in self._kernels if len((both := x.arrange(places))[0])]
        widest = _widest([kernel for kernel, *_ in share])
        width = math.ceil(len(seeds) / math.ceil(len(seeds) / widest))
        stream = self._stream(keys, seeds, width)
        calls = [self._walker.bound_to(stream, slots=1)]
        for kernel, settings, indices in share:
            arguments = _arguments(stream, kernel.batch, settings, rows[indices], outputs)
            slots = len(settings) * math.ceil(width / kernel.layout.seeds)
            calls.append(kernel.function.bound_to(arguments, slots))

        def program() -> str:
            functions = self._walker, *(kernel.function for kernel, *_ in share)
            return "".join(function.code.source() for function in functions)

        def advance(memory: PyTree, blocks: int) -> tuple[PyTree, int]:
            native.run(calls, blocks)
            return memory, len(places) * int(stream.cursor.recorded)

        memory = stream.cursor, stream.updates, outputs, [call.lasting for call in calls]
        records = len(places) * len(seeds) * self.recording.budget.records
        monitor.run(Job(program, memory, advance, records, in_place))
        outputs.updates[rows[:, None] + seeds] = stream.updates[seeds]

    def _stream(self, keys: np.ndarray, seeds: range, width: int) -> cpu_walk.Arguments:
        cursor = cpu_walk.Cursor.over(seeds, width)
        block = Block.empty(self._sampler, self._dtype, (cpu_walk.MOST_SEEDS, cpu_walk.BLOCK))
        given = self._sampler, self.recording.budget.limits
        return cpu_walk.Arguments(*given, cursor, block, keys, np.zeros(len(keys), np.int64))


def _arguments(
    stream: cpu_walk.Arguments,
    batch: Batch,
    settings: np.ndarray,
    rows: np.ndarray,
    outputs: Outputs,
) -> cpu_fold.Arguments:
    bundles = Bundles.of(batch.task, settings)
    shared = Shared(stream.sampler, stream.limits, batch.start, bundles, stream.keys, outputs)
    return cpu_fold.Arguments(shared, stream.cursor, stream.block, np.int32(len(settings)), rows)


def _widest(kernels: Sequence[Kernel]) -> int:
    """The most seeds that may advance together."""
    heaviest = max(kernel.bytes_per_seed for kernel in kernels)
    return int(np.clip(_GROUP_BYTES // heaviest, 1, cpu_walk.MOST_SEEDS))


def _shares(total: int, parts: int) -> list[range]:
    """Nearly equal ranges, with the longest first."""
    bounds = [math.ceil(total * part / parts) for part in range(parts + 1)]
    return list(map(range, bounds, bounds[1:]))
