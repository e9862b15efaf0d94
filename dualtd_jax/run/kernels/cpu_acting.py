"""The CPU's kernel for learners that act. A few runs take turns, each filling the others' waits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.problems import Problem
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.kernels.bundles import Bundles
from dualtd_jax.run.kernels.cache import any_length, once_per_structure
from dualtd_jax.run.kernels.cpu import Fold
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.walker import Walker, halves
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.threads import paced
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources import walk
from dualtd_jax.sources.budget import Budget
from dualtd_jax.translator import native
from dualtd_jax.translator.code import BOOL, INT64, Value
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign, call

_LIMIT = Limit(2**26, 5e8)
_CHUNK = 64  # steps whose random words are made together
_MOST_SLOTS = 8
_SLOTS_BYTES = 2**21  # of the runs that take turns, and so must share the cache
_BY_ROWS = "keys", "runs", "errors", "initial_error", "updates", "actions", "states", "weights"


class Cursor(NamedTuple):
    """Where a job stands. Each field is one number."""

    slots: Any  # runs that take turns
    runs: Any
    begun: Any
    recorded: Any


class Arguments(NamedTuple):
    problem: Any
    limits: Any
    start: Any
    bundles: Any  # of one setting each
    cursor: Any
    keys: Any
    runs: Any  # each one's bundle, seed and row of the results
    errors: Any  # flat
    initial_error: Any  # or None, to take the task's scale as it is
    updates: Any
    actions: Any
    states: Any  # the last state of each run, or None
    weights: Any  # likewise its final weights


class Plan:
    """Like `cpu.Plan`, but no two runs share a trajectory, so a tile has only one batch."""

    def __init__(
        self, problem: Problem, budget: Budget, dtype: Any, stored_as: Any, width: int = 0
    ) -> None:
        self._problem, self._budget = problem, budget
        keys = np.zeros((0, 2), np.uint32)
        self._empty = Collector(0, keys, budget, stored_as, width, problem.states)
        self._kernels: list[Fold] = []

    def kernel_for(self, batch: Batch, seeds: int, states: Any = None) -> Fold | None:
        first = np.zeros(1, INT64)
        arguments = self._arguments(batch, first, first, range(0), self._empty, states)
        by_rows = {name: any_length(getattr(arguments, name)) for name in _BY_ROWS}
        with batch.precision():
            function = _compiled(arguments._replace(bundles=arguments.bundles.shapes(), **by_rows))
        return Fold(function, batch, Layout()) if function else None

    def add(self, fold: Fold) -> None:
        self._kernels.append(fold)

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        run_bytes = sum(math.prod(x.shape[1:]) * x.itemsize for x in self._empty.by_rows)
        for _, batch, *_ in self._kernels:
            if len(places := whole.places[np.isin(whole.places, batch.places)]):
                most = _LIMIT.runs(batch, run_bytes, steps)
                for tile in whole._replace(places=places).split(most, most, workers):
                    yield Tile(*map(np.unique, tile))  # a kernel needs no padding

    def run(
        self,
        places: np.ndarray,
        rows: np.ndarray,
        seeds: range,
        collector: Collector,
        monitor: Monitor,
        states: Any = None,
    ) -> None:
        function, batch, *_ = next(x for x in self._kernels if places[0] in x.batch.places)
        settings, indices = batch.find(places)
        arguments = self._arguments(batch, settings, rows[indices], seeds, collector, states)
        cursor, code = arguments.cursor, function.code
        cursor.slots[...] = np.clip(_SLOTS_BYTES // code.slot_bytes, 1, _MOST_SLOTS)
        bound = function.bound_to(arguments, int(cursor.slots))

        memory = cursor, collector.arrays, collector.actions, bound.lasting, arguments.weights
        monitor.resume_in_place(code.source, memory)
        reported = 0
        for rounds in paced(1):
            native.run([bound], rounds)
            monitor.report(int(cursor.recorded) - reported)
            if (reported := int(cursor.recorded)) == cursor.runs * self._budget.records:
                break
            monitor.keep(memory)
        if arguments.weights is not None:
            own = arguments.runs[:, 2]
            collector.keep_weights(own, arguments.weights[own])

    def _arguments(
        self,
        batch: Batch,
        settings: np.ndarray,
        rows: np.ndarray,
        seeds: range,
        collector: Collector,
        states: Any,
    ) -> Arguments:
        outcomes = self._problem.outcomes
        outcomes = outcomes._replace(reward=np.asarray(outcomes.reward, batch.dtype))
        bundle, seed = np.indices((len(settings), len(seeds)), INT64).reshape(2, -1)
        seed += seeds.start
        shape = len(collector.errors), *np.shape(batch.start.weights)
        return Arguments(
            replace(self._problem, outcomes=outcomes),
            self._budget.limits,
            batch.start,
            Bundles.of(batch.task, settings[:, None]),
            Cursor(*(np.array(x, INT64) for x in (0, len(seed), 0, 0))),
            collector.keys,
            np.column_stack([bundle, seed, rows[bundle] + seed]),
            collector.errors.reshape(-1),
            collector.initial_error if states is None else None,
            collector.updates,
            collector.actions,
            states,
            np.zeros(shape, batch.dtype) if collector.weights.shape[1] else None,
        )


class _Slot(NamedTuple):
    busy: Any
    clock: Any  # steps before this chunk
    run: Any  # its row of `Arguments.runs`
    words: Any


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
        key = arguments.keys.at(code.load(slot.run, (1,)))
        words = call(code, _words, key, *halves(code.load(slot.clock)))
        used = range(2 * (arguments.problem.outcome_sampler.cells is None), len(words))
        assign(code, [slot.words.at(i) for i in used], [words[i] for i in used])


def _take_turn(
    code: Assembly, arguments: Arguments, slot: _Slot, number: Value, turn: Value
) -> None:
    def row() -> Value:
        return code.load(slot.run, (2,))

    def after_record(last: Value) -> None:
        assign(code, arguments.cursor.recorded, code.load(arguments.cursor.recorded) + 1)
        with code.when(last, rare=True):
            assign(code, slot.busy, code.constant(False, bool))
            walker.run.keep(arguments.states, arguments.weights, row())

    task = arguments.bundles.task_at(code.load(slot.run, (0,)), 0)
    key, time = arguments.keys.at(code.load(slot.run, (1,))), code.load(slot.clock) + turn
    whole = arguments.states is not None or arguments.weights is not None
    walker = Walker(code, arguments, task, key, row, number, whole, many_steps=False)
    with code.when(time <= 0, rare=True):
        walker.begin(arguments.initial_error)
    walker.step(time, [code.load(slot.words, (i, turn)) for i in range(4)], after_record)


def _words(key: jax.Array, high: jax.Array, low: jax.Array) -> Any:
    lows = low + jnp.arange(_CHUNK, dtype=jnp.uint32)
    return walk.all_words(True, (key[0], key[1]), (high, lows))
