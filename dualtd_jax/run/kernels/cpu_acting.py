"""The CPU's schedule for runs that draw their own steps, because they act or have a user's source.

A few runs take turns, so that each fills the time in which the others wait on memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels.bundles import Bundles
from dualtd_jax.run.kernels.cache import any_length, once_per_structure
from dualtd_jax.run.kernels.cpu import NO_KEYS, CpuPlan, Kernel, SharingPlan
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.walker import Shared, Walker, halves
from dualtd_jax.run.monitor import Job, Monitor, in_place
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources import walk
from dualtd_jax.sources.samplers import Sampler
from dualtd_jax.translator import native
from dualtd_jax.translator.code import BOOL, INT64, Value
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign, call

_LIMIT = Limit(2**26, 5e8)
_CHUNK = 64  # steps whose random bits are made together
_MOST_SLOTS = 8
_SLOTS_BYTES = 2**21  # of the runs that take turns, and so must share the cache


class Cursor(NamedTuple):
    """Where a job stands. Each field is one number."""

    slots: Any  # runs that take turns
    runs: Any
    begun: Any
    recorded: Any


class Arguments(NamedTuple):
    shared: Shared  # whose bundles have one setting each
    cursor: Any
    runs: Any  # each one's bundle, seed and row of the outputs


class ActingPlan(CpuPlan):
    """No two runs share a trajectory, so it has only one batch."""

    def kernel_for(self, batch: Batch, seeds: int) -> Kernel | None:
        first = np.zeros(1, INT64)
        given = self._arguments(batch, first, first, first, NO_KEYS, self.recording.outputs(0))
        with batch.precision():
            shapes = given._replace(shared=given.shared.shapes(), runs=any_length(given.runs))
            function = _compiled(shapes)
        return Kernel(function, batch, Layout()) if function else None

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        most = _LIMIT.runs(self.batches[0], self.recording.run_bytes, steps)
        return map(Tile.unpadded, whole.split(most, most, workers))

    def run(
        self, tile: Tile, rows: np.ndarray, keys: np.ndarray, outputs: Outputs, monitor: Monitor
    ) -> None:
        function, batch, *_ = self._kernels[0]
        settings = batch.settings_at(tile.places)
        arguments = self._arguments(batch, settings, rows, tile.seeds, keys, outputs)
        cursor, code = arguments.cursor, function.code
        cursor.slots[...] = np.clip(_SLOTS_BYTES // code.slot_bytes, 1, _MOST_SLOTS)
        bound = function.bound_to(arguments, int(cursor.slots))

        def advance(memory: PyTree, chunks: int) -> tuple[PyTree, int]:
            native.run([bound], chunks)
            return memory, int(cursor.recorded)

        records = int(cursor.runs) * self.recording.budget.records
        monitor.run(Job(code.source, (cursor, outputs, bound.lasting), advance, records, in_place))

    def _arguments(
        self,
        batch: Batch,
        settings: np.ndarray,
        rows: np.ndarray,
        seeds: np.ndarray,
        keys: np.ndarray,
        outputs: Outputs,
    ) -> Arguments:
        bundle, seed = np.indices((len(settings), len(seeds)), INT64).reshape(2, -1)
        seed = seeds[seed]
        given = self.sampler.in_precision(batch.dtype), self.recording.budget.limits
        return Arguments(
            Shared(*given, batch.start, Bundles.of(batch.task, settings[:, None]), keys, outputs),
            Cursor(*(np.array(x, INT64) for x in (0, len(seed), 0, 0))),
            np.column_stack([bundle, seed, rows[bundle] + seed]),
        )


def plan_for(sampler: Sampler, recording: Recording, batches: Sequence[Batch]) -> CpuPlan:
    """An empty plan with the schedule that these batches need."""
    if batches[0].task.shares_trajectory:
        return SharingPlan(sampler, recording, max(batch.dtype for batch in batches))
    return ActingPlan(sampler, recording)


def plans_for(
    sampler: Sampler, recording: Recording, batches: Sequence[Batch], seeds: int
) -> list[CpuPlan]:
    """Plans of those batches whose kernels compile and pass their trials."""
    groups = [batches] if batches[0].task.shares_trajectory else [[batch] for batch in batches]
    plans = {plan_for(sampler, recording, group): group for group in groups}
    # Each kernel compiles while the next is traced, so none is waited for until all are.
    kernels = [(plan, plan.kernel_for(x, seeds)) for plan, group in plans.items() for x in group]
    for plan, kernel in kernels:
        if kernel:
            with kernel.batch.precision():
                if kernel.passes_trial(sampler, kernel.batch.task, kernel.batch.start):
                    plan.add(kernel)
    return [plan for plan in plans if plan.batches]


class _Slot(NamedTuple):
    busy: Any
    clock: Any  # steps before this chunk
    run: Any  # its row of `Arguments.runs`
    bits: Any


@once_per_structure
def _compiled(shapes: Arguments) -> native.Function:
    """The function that takes a chunk of steps in each slot, and gives idle slots new runs."""
    code = Assembly(native.vector_bytes())
    arguments = code.parameters(shapes)
    kinds = (BOOL, ()), (INT64, ()), (INT64, (3,)), (np.dtype(np.uint32), (4, _CHUNK))
    first, zero = code.constant(0), code.constant(0, INT64)
    slots = _Slot(*(code.lasting(first, dtype, (_MOST_SLOTS, *shape), 1) for dtype, shape in kinds))
    count = code.load(arguments.cursor.slots)

    with code.loop(zero, count) as number:
        _prepare(code, arguments, _Slot(*(field.at(number) for field in slots)))
    with code.loop(zero, code.constant(_CHUNK, INT64)) as turn, code.loop(zero, count) as number:
        slot = _Slot(*(field.at(number) for field in slots))
        with code.when(code.load(slot.busy)):
            _take_turn(code, arguments, slot, number, turn)
    return native.Function(code, arguments)


def _prepare(code: Assembly, arguments: Arguments, slot: _Slot) -> None:
    begun = code.load(arguments.cursor.begun)
    assign(code, slot.clock, code.load(slot.clock) + _CHUNK)
    with code.when(~code.load(slot.busy) & (begun < code.load(arguments.cursor.runs))):
        fresh = [code.constant(True, bool), 0, arguments.runs.at(begun), begun + 1]
        assign(code, [slot[:3], arguments.cursor.begun], fresh)
    with code.when(code.load(slot.busy)):
        key = arguments.shared.keys.at(code.load(slot.run, (1,)))
        bits = call(code, _bits, key, *halves(code.load(slot.clock)))
        used = range(2 * arguments.shared.sampler.is_deterministic, len(bits))
        assign(code, [slot.bits.at(i) for i in used], [bits[i] for i in used])


def _take_turn(
    code: Assembly, arguments: Arguments, slot: _Slot, number: Value, turn: Value
) -> None:
    def row() -> Value:
        return code.load(slot.run, (2,))

    def after_record(last: Value) -> None:
        assign(code, arguments.cursor.recorded, code.load(arguments.cursor.recorded) + 1)
        with code.when(last, rare=True):
            assign(code, slot.busy, code.constant(False, bool))

    shared, time = arguments.shared, code.load(slot.clock) + turn
    task = shared.bundles.task_at(code.load(slot.run, (0,)), 0)
    key = shared.keys.at(code.load(slot.run, (1,)))
    walker = Walker(code, shared, task, key, row, number, in_registers=False)
    with code.when(time <= 0, rare=True):
        walker.begin()
    walker.step(time, [code.load(slot.bits, (i, turn)) for i in range(4)], after_record)


def _bits(key: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, ...]:
    lows = low + jnp.arange(_CHUNK, dtype=jnp.uint32)
    return walk.step_bits((key[0], key[1]), (high, lows), acts=True)
