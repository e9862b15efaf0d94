"""Writes the code of one run, or of a run in each vector lane, for every kernel."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners import deferred
from dualtd_jax.run.kernels.cache import Shape
from dualtd_jax.run.outputs import Outputs
from dualtd_jax.run.task import RunState, Step, Task
from dualtd_jax.translator.arrays import positions, read
from dualtd_jax.translator.code import INT32, INT64, Buffer, Code, Value
from dualtd_jax.translator.program import Program, assign, call

_TIME, _WORD = Shape((), INT32), Shape((), np.dtype(np.uint32))

StepAt = Callable[[PyTree, jax.Array], Step]


def logged_step(steps: Transition, time: jax.Array) -> Step:
    step = steps.at(time)
    return Step(step, eventful=step.terminated | step.truncated | ~step.valid)


class Run:
    """The functions of a `Task`, translated, and the memory that holds their `RunState`.

    Only the parts of the state that some output depends on are computed. The arguments are pytrees
    of buffers, apart from these:

    Args:
      slot: which of the kernel's lasting memories keeps the state between calls.
      step_at: the JAX function that gives the `source`'s step at a time.
      in_registers: whether short arrays stay in fast memory from `resume` to `pause`.
    """

    def __init__(
        self,
        code: Code,
        slot: Value,
        task: Task,
        start: PyTree,
        key: Buffer | None,
        source: PyTree,
        step_at: StepAt,
        outputs: Outputs,
        in_registers: bool = True,
    ) -> None:
        self._code, self._outputs, self._step_at = code, outputs, step_at
        # Every program takes these, then a time and the state, and so numbers its inputs alike.
        # The reference stays in memory until a record needs it, to leave the step its registers.
        learner, hyper = jax.tree.map(partial(_loaded, code), task[:2])
        self._given = start, Task(learner, hyper, task.reference), key, source
        begin = partial(_begin, outputs.initial_error is not None, code.lanes == 1)
        self._begin = Program.trace(begin, self._given)
        shapes = self._begin.results[0]

        def traced(function: Callable[..., PyTree], *more: PyTree) -> Program:
            def on_given(given: PyTree, time: jax.Array, state: RunState, *more: PyTree) -> PyTree:
                return function(given[1], step_at(given[3], time), state, *more)

            return Program.trace(on_given, self._given, _TIME, shapes, *more)

        self._flags = traced(lambda task, step, state: (step.eventful, step.due))
        self._steps = [
            traced(_plain_step),
            traced(lambda task, step, state: task.step(state, step)),
        ]
        self._end = traced(lambda task, step, state: task.end(_caught_up(state), outputs.ending))
        self._chores = [
            (traced(partial(_chore, work)), is_due and traced(partial(_is_due, is_due)))
            for work, is_due in deferred.chores(shapes.learned)
        ]
        changes = self._steps + [work for work, _ in self._chores]
        leaves = jax.tree.leaves(shapes)
        offset = len(jax.tree.leaves(self._given)) + 1
        self._state_inputs = range(offset, offset + len(leaves))
        wanted = self._sources(self._end, range(len(jax.tree.leaves(self._end.results))))
        if task.reference is not None:
            changes.append(traced(_record))
            self._record = changes[-1]
            entries = range(len(leaves), len(jax.tree.leaves(self._record.results)))
            wanted |= self._sources(self._record, entries)
        if task.acts:
            observation = traced(lambda task, step, state: step.transition.state).results
            changes.append(traced(_begin_episode, observation, (_WORD, _WORD)))
            self._begin_episode = changes[-1]
            wanted |= self._sources(traced(lambda task, step, state: state.choice.action), [0])
        while more := set().union(*(self._sources(x, wanted) for x in changes)) - wanted:
            wanted |= more

        # A part of the learner's state that never changes is read from where it started.
        first = jax.tree.leaves(start)
        constant = {
            i
            for i in range(len(first))
            if self._begin.passes_on(i, i)
            and all(x.passes_on(self._state_inputs[i], i) for x in changes)
        }
        self._held = sorted(wanted - constant)
        widths = self._widths(changes, jax.tree.leaves((start, task, key, source)))
        self._homes = [
            code.lasting(slot, leaves[i].dtype, leaves[i].shape, widths[i]) for i in self._held
        ]
        self._places = list(map(code.working_copy, self._homes)) if in_registers else self._homes
        memory = {i: first[i] for i in constant} | dict(zip(self._held, self._places, strict=True))
        parts = (memory.get(i, shape) for i, shape in enumerate(leaves))
        self.state = jax.tree.unflatten(jax.tree.structure(shapes), parts)

    def begin(self, row: Value) -> None:
        """Set the first state, and store its error in the run's row of the outputs."""
        errors, last = self._outputs.initial_error, len(self._state_inputs)
        only = self._held if errors is None else [*self._held, last]
        state, error = self._begin(self._code, self._given, only=only)
        if errors is not None:
            self._code.store(errors, (row,), error[()])
        assign(self._code, self._places, state)

    def begin_episode(self, observation: PyTree, bits: PyTree) -> None:
        self._change(self._begin_episode, self._code.constant(0), observation, bits)

    def is_eventful(self, time: Value) -> Value:
        return self._flags(self._code, self._given, time, self.state, only=[0])[0][()]

    def is_due(self, time: Value) -> Value:
        return self._flags(self._code, self._given, time, self.state, only=[1])[1][()]

    def step(self, time: Value, eventful: bool) -> None:
        if (td_errors := self._outputs.td_errors) is not None:
            given = self._given[1], self.state.learned, self._given[3], time
            assign(self._code, td_errors.at(time), call(self._code, self._td_error, *given))
        self._change(self._steps[eventful], time)
        for work, is_due in self._chores:
            if is_due is None:
                self._change(work, time)
                continue
            with self._code.forever() as leave_if:
                leave_if(~is_due(self._code, self._given, time, self.state)[()])
                self._change(work, time)

    def record(self, time: Value, row: Value, records: Value) -> None:
        """Store an entry of each series, if one is due. Each run has so many `records` in all."""
        code, due = self._code, self.is_due(time)
        with code.when(due):
            entries = range(len(self._state_inputs), len(jax.tree.leaves(self._record.results)))
            state, number, found = self._record(
                code, self._given, time, self.state, only=[*self._held, *entries]
            )
            place = row * code.convert(records, INT64) + code.convert(number[()], INT64)
            for name, entry in found.items():
                for index in positions(entry, by_strips=False):
                    code.store(self._outputs.series[name], (place, *index), entry[index], due)
            assign(code, self._places, state)

    def end(self, row: Value) -> None:
        """Store the run's `Ending` in its row of the outputs."""
        ending = self._end(self._code, self._given, self._code.constant(0), self.state)
        assign(self._code, jax.tree.map(lambda x: x.at(row), self._outputs.ending), ending)

    def resume(self) -> None:
        assign(self._code, self._places, self._homes)

    def pause(self) -> None:
        assign(self._code, self._homes, self._places)

    def take(self, time: Value, after_event: Callable[[], None]) -> None:
        """Take the source's step at this time, whether it is plain or not."""

        def eventful() -> None:
            self.step(time, eventful=True)
            after_event()

        self._code.either(self.is_eventful(time), eventful, partial(self.step, time, False))

    def advance(self, length: Value, after_event: Callable[[Value], None] = lambda _: None) -> None:
        """Take the source's first `length` steps, with the plain ones in a tight inner loop."""
        code = self._code
        clock = code.variable(code.constant(0))
        with code.forever() as finish_if:
            with code.forever() as leave_if:
                time = code.load(clock)
                leave_if(time >= length)
                leave_if(self.is_eventful(time))
                self.step(time, eventful=False)
                code.store(clock, (), time + 1)
            time = code.load(clock)
            finish_if(~code.any(time < length))
            self.step(time, eventful=True)
            after_event(time)
            code.store(clock, (), time + 1)

    def _td_error(self, task: Task, learned: PyTree, source: PyTree, time: jax.Array) -> jax.Array:
        return task.td_error(learned, self._step_at(source, time).transition)

    def _change(self, program: Program, time: Value, *more: PyTree) -> None:
        state = program(self._code, self._given, time, self.state, *more, only=self._held)
        assign(self._code, self._places, state)

    def _sources(self, program: Program, outputs: Iterable[int]) -> set[int]:
        """The parts of the state that some of a program's outputs depend on."""
        inputs = program.sources(outputs)
        return {part for part, place in enumerate(self._state_inputs) if place in inputs}

    def _widths(self, changes: list[Program], given: list[Buffer]) -> dict[int, int]:
        """How many lanes each held part needs: the most that anything it depends on has."""
        widths = dict(enumerate(leaf.width for leaf in given))
        # The constant parts of the state are as wide as where they started.
        widths |= {place: widths.get(i, 1) for i, place in enumerate(self._state_inputs)}
        widths |= {self._state_inputs[i]: 1 for i in self._held}
        sources = {
            self._state_inputs[i]: set().union(*(x.sources([i]) for x in (self._begin, *changes)))
            for i in self._held
        }
        for _ in sources:
            for part, inputs in sources.items():
                widths[part] = max(widths.get(place, 1) for place in {part, *inputs})
        return {i: widths[self._state_inputs[i]] for i in self._held}


def _loaded(code: Code, buffer: Buffer) -> PyTree:
    array = read(code, buffer, jax.dtypes.canonicalize_dtype(buffer.dtype))
    return array.computed() if array.short else array


def _begin(measures: bool, is_alone: bool, given: PyTree) -> tuple[RunState, jax.Array | None]:
    start, task, key, _ = given
    state = task.begin(start, key if measures else None)
    error = task.error_alone(state) if measures else None
    if is_alone:
        state = state._replace(learned=task.learner.deferring(state.learned, task.hyper))
    return state, error


def _caught_up(state: RunState) -> RunState:
    return state._replace(learned=deferred.caught_up(state.learned))


def _chore(work: Callable[..., PyTree], task: Task, step: Step, state: RunState) -> RunState:
    return state._replace(learned=work(state.learned))


def _is_due(is_due: Callable[..., jax.Array], task: Task, step: Step, state: RunState) -> jax.Array:
    return is_due(state.learned)


def _plain_step(task: Task, step: Step, state: RunState) -> RunState:
    """With constant flags, restarts and most projections leave the inner loop."""
    plain = step.transition._replace(terminated=False, truncated=False, valid=True)
    return task.step(state, step._replace(transition=plain))


def _record(task: Task, step: Step, state: RunState) -> PyTree:
    after, entries = task.record(_caught_up(state), step.due)
    return after._replace(learned=state.learned), state.watch.records, entries


def _begin_episode(task: Task, step: Step, state: RunState, *arrival: PyTree) -> RunState:
    return task.begin_episode(state, *arrival)
