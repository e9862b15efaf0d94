"""The code of one run, or of a run in each lane, that every kernel shares."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.checks import LARGEST_COUNT
from dualtd_jax.core.transition import Transition
from dualtd_jax.run.divergence import Reading
from dualtd_jax.run.kernels.cache import ScanIsFasterError, Shape
from dualtd_jax.run.task import Task
from dualtd_jax.translator.arrays import read
from dualtd_jax.translator.code import INT32, INT64, Buffer, Code, Value
from dualtd_jax.translator.program import Program, assign, call

_MOST_LIBRARY_CALLS = 32


class Step(NamedTuple):
    transition: Transition
    eventful: Any  # whether it may end an episode, be invalid, or be followed by a record
    due: Any = False


def logged_step(steps: Transition, time: jax.Array) -> Step:
    step = steps.at(time)
    return Step(step, step.terminated | step.truncated | ~step.valid)


class Tally(NamedTuple):
    """What a run keeps in order to record its errors."""

    scale: Any
    records: Any
    first_too_large: Any  # the number of that record, or the largest int32


class Run:
    """Writes the parts of a run. `task`, `start` and `source` are pytrees of buffers.

    `step_at(source, time)` is a JAX function that gives a `Step`. Unless the `whole` state is
    wanted, the parts that no error depends on are left out. A run that takes `many_steps` at a
    time keeps its short arrays in registers, from `resume` to `pause`.
    """

    def __init__(
        self,
        code: Code,
        slot: Value,
        task: Task,
        start: Any,
        source: Any,
        step_at: Callable[[Any, jax.Array], Step],
        whole: bool,
        many_steps: bool = True,
    ) -> None:
        self._code, self._source, self._start = code, source, start
        self._task = jax.tree.map(partial(_in_registers, code), task)

        def any_step(state: Any, task: Task, source: Any, time: jax.Array) -> Any:
            return task.update(state, step_at(source, time).transition)

        def plain_step(state: Any, task: Task, source: Any, time: jax.Array) -> Any:
            # With constant flags, restarts and most projections leave the inner loop.
            step = step_at(source, time).transition
            return task.update(state, step._replace(terminated=False, truncated=False, valid=True))

        time, arguments = Shape((), INT32), (start, task, source)
        self._steps = [Program.trace(step, *arguments, time) for step in (plain_step, any_step)]
        self._flags = Program.trace(lambda *args: step_at(*args)[1:], source, time)

        first = jax.tree.leaves(start)
        wanted, tally = set(range(len(first))), []
        if task.reference is not None:
            tally = [Shape((), np.dtype(x)) for x in (jnp.result_type(float), INT32, INT32)]
            self._record = Program.trace(
                _record, start, task, Tally(*tally), Shape((), np.dtype(bool))
            )
            if not whole:
                wanted = self._with_sources(self._record.sources([0, 1]), wanted)
        self._held = [i for i in sorted(wanted) if not all(x.passes_on(i, i) for x in self._steps)]

        widths = self._widths([leaf.width for leaf in jax.tree.leaves(arguments)])
        kept = [(first[i], widths[i]) for i in self._held]
        kept += [(shape, code.lanes) for shape in tally]
        self._homes = [code.lasting(slot, x.dtype, x.shape, width) for x, width in kept]
        self._places = [
            code.temporary(x.dtype, x.shape, x.width) if many_steps and read(code, x).short else x
            for x in self._homes
        ]
        self._changing, self._tally = (
            self._places[: len(self._held)],
            self._places[len(self._held) :],
        )

    @property
    def state(self) -> Any:
        leaves, structure = jax.tree.flatten(self._start)
        for place, buffer in zip(self._held, self._changing, strict=True):
            leaves[place] = buffer
        return jax.tree.unflatten(structure, leaves)

    def require_few_library_calls(self) -> None:
        """For function features, as XLA computes `exp` and the like for a vector at a time."""
        if (calls := self._steps[0].library_calls()) > _MOST_LIBRARY_CALLS * self._code.lanes:
            raise ScanIsFasterError(f"its step takes functions such as exp of {calls} numbers")

    def begin(self, measure: bool) -> Value | None:
        """Start from the first state. If asked, `measure` its scale and return its error."""
        code, first, error = self._code, jax.tree.leaves(self._start), None
        assign(code, self._changing, [first[i] for i in self._held])
        if self._tally:
            scale = self._task.reference.scale
            if measure:
                scale, error = call(code, Task.begin, self._task, self._start)
            assign(code, self._tally, [scale, code.constant(0), code.constant(LARGEST_COUNT)])
        return error and error[()]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Write `function(task, state, *args)`."""
        return call(self._code, function, self._task, self.state, *args)

    def keep(self, states: Any, weights: Buffer | None, row: Value) -> None:
        """Store the state and the final weights in a row of those buffers that are not None."""
        if states is not None:
            assign(self._code, jax.tree.map(lambda x: x.at(row), states), self.state)
        if weights is not None:
            assign(self._code, weights.at(row), self.call(Task.final_weights))

    def resume(self) -> None:
        assign(self._code, self._places, self._homes)

    def pause(self) -> None:
        assign(self._code, self._homes, self._places)

    def is_eventful(self, time: Value) -> Value:
        return self._flags(self._code, self._source, time, only=[0])[0][()]

    def step(self, time: Value, eventful: bool) -> None:
        arguments = self.state, self._task, self._source, time
        moved = self._steps[eventful](self._code, *arguments, only=self._held)
        assign(self._code, self._changing, moved)

    def record(self, time: Value, errors: Buffer, row: Value, records: Value) -> None:
        """Store the error if one is due, in the run's row of the flat `errors`.

        After the last of so many `records`, the row is as `Reading.marked` gives it.
        """
        code, tally = self._code, Tally(*self._tally)
        due = self._flags(code, self._source, time, only=[1])[1][()]

        def store(record: Value, error: Value, where: Value) -> None:
            place = row * code.convert(records, INT64) + code.convert(record, INT64)
            code.store(errors, (place,), error, where)

        with code.when(due):
            record = code.load(tally.records)
            reading, counted = self._record(code, self.state, self._task, tally, due)
            store(record, reading.error[()], due)
            diverged = due & reading.too_large[()] & (record + 1 >= records)
            assign(code, tally, counted)
            with code.when(diverged, rare=True), code.loop(0, records) as each:
                lost = diverged & (each >= code.load(tally.first_too_large))
                with code.when(lost):
                    store(each, code.constant(np.inf, errors.dtype), lost)

    def advance(self, length: Value, after_event: Callable[[Value], None]) -> None:
        """Take the source's first `length` steps."""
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

    def _with_sources(self, inputs: set[int], state: set[int]) -> set[int]:
        """The parts of the state among `inputs`, and those that they come to depend on."""
        found = inputs & state
        more = found.union(*(step.sources(found) for step in self._steps)) & state
        return found if more == found else self._with_sources(more, state)

    def _widths(self, inputs: list[int]) -> list[int]:
        """How many lanes each input comes to need, given those that it has at first."""
        sources = {i: set().union(*(step.sources([i]) for step in self._steps)) for i in self._held}
        widths = [*inputs, 1]  # the time
        for _ in self._held:
            for part in self._held:
                widths[part] = max(widths[source] for source in {part, *sources[part]})
        return widths


def _in_registers(code: Code, buffer: Buffer) -> Any:
    array = read(code, buffer, jax.dtypes.canonicalize_dtype(buffer.dtype))
    return array.computed() if array.short else array


def _record(state: Any, task: Task, tally: Tally, due: jax.Array) -> tuple[Reading, Tally]:
    (scale, records, first), reading = tally, task.with_scale(tally.scale).reading(state)
    first = jnp.where(due & reading.too_large, jnp.minimum(first, records), first)
    return reading, Tally(scale, records + due.astype(jnp.int32), first)
