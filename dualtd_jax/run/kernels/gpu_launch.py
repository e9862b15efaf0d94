"""Laying a tile out in a GPU's memory, and launching its kernels with CuPy."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels import gpu_code
from dualtd_jax.run.kernels.block import Block
from dualtd_jax.run.kernels.bundles import Bundles, in_order
from dualtd_jax.run.kernels.cache import Shape, any_length
from dualtd_jax.run.kernels.gpu_code import BLOCK, Arguments, Given, Kernel, Progress
from dualtd_jax.run.monitor import Job, Monitor
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.sources.samplers import Sampler
from dualtd_jax.translator.code import INT32, INT64, Buffer
from dualtd_jax.translator.cuda import THREADS_PER_BLOCK, WARP, Source, padded


class Part(NamedTuple):
    """The runs of one batch in a tile: some of its settings, for some of the tile's seeds."""

    batch: Batch
    settings: np.ndarray
    rows: np.ndarray  # of each setting, for the tile's first seed
    seeds: np.ndarray


def learning_kernel(sampler: Sampler, recording: Recording, batch: Batch) -> Kernel | None:
    by_warps = batch.step_width > Source.unrolled
    shared, own = Bundles.of(batch.task, np.zeros((1, 1 if by_warps else WARP), int))
    given = _sampled(sampler.in_precision(batch.dtype), recording)._replace(
        runs=Shape((1, 4), INT32),
        starts=_one_of(batch.start),
        bundles=Bundles(_one_of(shared), own),
    )
    blocks = _blocks(sampler, [batch.dtype]) if batch.task.shares_trajectory else None
    with batch.precision():
        return gpu_code.learning(_shapes(given, blocks, recording.outputs(0)), by_warps)


def sampling_kernel(
    sampler: Sampler, recording: Recording, dtypes: Sequence[np.dtype]
) -> Kernel | None:
    """The kernel that fills a block in each of these precisions, which are in rising order."""
    given = _sampled(sampler.in_precision(dtypes[-1]), recording)
    with jax.enable_x64(dtypes[-1] == np.float64):
        return gpu_code.sampling(_shapes(given, _blocks(sampler, dtypes), None))


def _sampled(sampler: Sampler, recording: Recording) -> Given:
    """Arguments of the right shapes for sampling."""
    keys, draws = np.zeros((1, 2), np.uint32), np.zeros(1, INT32)
    return Given(np.int32(0), recording.budget.limits, keys, _one_of(sampler), draws)


def _one_of(arrays: PyTree) -> PyTree:
    """The shapes of a stack of such arrays."""
    return jax.tree.map(lambda x: Shape((1, *x.shape), x.dtype), arrays)


def _blocks(sampler: PyTree, dtypes: Sequence[np.dtype]) -> list[Block]:
    return [Block.empty(sampler, dtype, (0, BLOCK, WARP)) for dtype in dtypes]


def _shapes(given: Given, blocks: list[Block] | None, outputs: Outputs | None) -> Arguments:
    progress = Progress(np.zeros(1, INT64), np.zeros(1, INT32))
    return Arguments(given, progress, *any_length((blocks, outputs)))


def _runs(parts: Sequence[Part], lanes: int) -> dict[str, PyTree]:
    """The fields of `Given` that describe the runs of these parts."""
    tables, bundles, first = [], [], 0
    for number, (batch, settings, rows, seeds) in enumerate(parts):
        chosen = settings[in_order(len(settings), lanes)]
        bundles.append(Bundles.of(batch.task, chosen))
        # A seed's runs are neighbours, so that those of a warp mostly read the same steps.
        columns = seeds[:, None], number, first + np.arange(len(settings)), rows + seeds[:, None]
        tables.append(np.stack(np.broadcast_arrays(*columns), -1, dtype=INT32).reshape(-1, 4))
        first += chosen.size
    own = jax.tree.map(lambda *x: np.concatenate(x), *(x.own for x in bundles))
    return {
        "count": np.int32(sum(map(len, tables))),
        "runs": np.concatenate(tables),
        "starts": _stacked([part.batch.start for part in parts]),
        "bundles": Bundles(_stacked([x.shared for x in bundles]), own),
    }


def _stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class _Call(NamedTuple):
    """A kernel with its arguments."""

    source: str
    launch: Callable[[], None]
    progress: Progress
    slots: list[Array]  # the memory that keeps its runs' states


class Launch:
    """One tile on CuPy's current device. `samplers` has one for all the keys, or one for each."""

    def __init__(
        self, cupy: ModuleType, samplers: Sequence[Sampler], recording: Recording, keys: np.ndarray
    ) -> None:
        self._cupy, self._samplers, self._recording, self._keys = cupy, samplers, recording, keys

    def run(self, work: dict[Kernel, list[Part]], outputs: Outputs, monitor: Monitor) -> None:
        """Fill all of the outputs, with each kernel's parts."""
        cupy, runs = self._cupy, len(outputs.updates)
        results = jax.tree.map(lambda x: cupy.empty(x.shape, x.dtype), outputs)
        calls = self._calls(work, results)
        walking = calls[:1] if len(calls) > len(work) else calls
        runs_of_a_trajectory = runs // sum(len(call.progress.records) for call in walking)

        def advance(memory: PyTree, rounds: int) -> tuple[PyTree, int]:
            for call in calls * rounds:
                call.launch()
            made = sum(cupy.asnumpy(call.progress.records).sum(dtype=INT64) for call in walking)
            return memory, runs_of_a_trajectory * int(made)

        def restore(memory: PyTree, saved: PyTree) -> PyTree:
            jax.tree.map(lambda array, numbers: array.set(numbers), memory, saved)
            return memory

        def program() -> str:
            return "".join(call.source for call in calls)

        memory = results, [call.progress for call in walking], [call.slots for call in calls]
        records = runs * self._recording.budget.records
        monitor.run(Job(program, memory, advance, records, restore, cupy.asnumpy))
        jax.tree.map(lambda array, out: cupy.asnumpy(array, out=out), results, outputs)

    def _calls(self, work: dict[Kernel, list[Part]], results: Outputs) -> list[_Call]:
        """One round: the sampler if the runs share trajectories, and then each learning kernel.

        The sampler has the null stream, which waits for the other streams as they wait for it.
        """
        batches, seeds = [parts[0].batch for parts in work.values()], len(self._keys)
        dtypes = sorted({batch.dtype for batch in batches})
        sampled = {dtype: self._sampled(dtype) for dtype in dtypes}
        calls, shared, blocks = [], None, {}
        if batches[0].task.shares_trajectory:
            if not (kernel := sampling_kernel(self._samplers[0], self._recording, dtypes)):
                raise RuntimeError("the problem's sampler could not be translated")
            shared, made = self._progress(seeds), self._blocks(kernel)
            blocks = {dtype: [block] for dtype, block in zip(dtypes, made, strict=True)}
            arguments = Arguments(sampled[dtypes[-1]], shared, made)
            calls.append(self._bound(kernel, arguments, seeds, self._cupy.cuda.Stream.null))
        for (kernel, parts), batch in zip(work.items(), batches, strict=True):
            runs = _runs(parts, kernel.code.slots_per_warp)
            given, count = sampled[batch.dtype]._replace(**self._uploaded(runs)), len(runs["runs"])
            progress = shared or self._progress(count)
            arguments = Arguments(given, progress, blocks.get(batch.dtype), results)
            calls.append(self._bound(kernel, arguments, count, self._cupy.cuda.Stream()))
        return calls

    def _sampled(self, dtype: np.dtype) -> Given:
        samplers, seeds = [x.in_precision(dtype) for x in self._samplers], len(self._keys)
        draws = np.arange(seeds, dtype=INT32) % len(samplers)
        limits = self._recording.budget.limits
        return self._uploaded(Given(np.int32(seeds), limits, self._keys, _stacked(samplers), draws))

    def _progress(self, count: int) -> Progress:
        return Progress(self._cupy.zeros(count, INT64), self._cupy.zeros(count, INT32))

    def _blocks(self, kernel: Kernel) -> list[Block]:
        warps = math.ceil(len(self._keys) / WARP)

        def empty(like: Buffer) -> Array:
            shape = (warps, *like.padded_shape[1:]) if like.shape[1:] else warps * WARP
            return self._cupy.empty(shape, like.dtype)

        return jax.tree.map(empty, kernel.parameters.blocks)

    def _bound(
        self,
        kernel: Kernel,
        arguments: Arguments,
        count: int,
        stream: AbstractContextManager[object],
    ) -> _Call:
        cupy, code = self._cupy, kernel.code
        warps = math.ceil(count / code.slots_per_warp)
        slots = {x.name: cupy.empty(warps * x.span, x.dtype) for x in code.slotted}
        constants = jax.tree.map(cupy.asarray, code.constants)
        arrays = code.in_order(kernel.parameters, arguments, constants | slots)
        function = cupy.RawKernel(kernel.source, "entry")
        grid = (math.ceil(warps * WARP / THREADS_PER_BLOCK),)

        def launch() -> None:
            with stream:
                function(grid, (THREADS_PER_BLOCK,), arrays)

        return _Call(kernel.source, launch, arguments.progress, list(slots.values()))

    def _uploaded(self, arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self._cupy.asarray(padded(np.asarray(x, order="C"))), arrays)
