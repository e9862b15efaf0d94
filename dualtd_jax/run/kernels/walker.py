"""The code of a run that draws its own steps: any run on a GPU, and one that acts on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dualtd_jax.run.acting import acts
from dualtd_jax.run.kernels.run import Run, Step
from dualtd_jax.run.task import Task
from dualtd_jax.sources import walk
from dualtd_jax.translator.code import INT32, Buffer, Code, Value
from dualtd_jax.translator.program import Program, assign, call


class Walker:
    """`arguments` has the buffers `problem`, `limits`, `start`, `errors`, `updates` and `actions`.

    The run's results are in their `row`. The last three arguments are those of `Run`.
    """

    def __init__(
        self,
        code: Code,
        arguments: Any,
        task: Task,
        key: Buffer,
        row: Callable[[], Value],
        slot: Value,
        whole: bool,
        many_steps: bool,
    ) -> None:
        self._code, self._arguments, self._key, self._row = code, arguments, key, row
        self._given, self._acts = (arguments.problem, arguments.limits), acts(task.learner)
        self._start = Program.trace(walk.start, *self._given, key)
        self._saved = jax.tree.map(
            lambda x: code.lasting(slot, x.dtype, (), 1), self._start.results
        )
        self.position = self._saved
        if many_steps:
            self.position = jax.tree.map(lambda x: code.temporary(x.dtype, ()), self._saved)
        self._taken = [code.temporary(INT32, ()) for _ in range(3)]  # its code and two states
        self._choice = tuple(code.temporary(np.dtype(np.uint32), ()) for _ in range(2 * self._acts))
        source = arguments.problem, *self._taken, self._choice
        self.run = Run(code, slot, task, arguments.start, source, _step_at, whole, many_steps)

    def begin(self, initial_error: Buffer | None) -> None:
        code = self._code
        assign(code, self.position, self._start(code, *self._given, self._key))
        if error := self.run.begin(measure=initial_error is not None):
            code.store(initial_error, (self._row(),), error)  # type: ignore[arg-type]
        self._choose_first_action(None)

    def resume(self) -> None:
        assign(self._code, self.position, self._saved)
        self.run.resume()

    def pause(self) -> None:
        self.run.pause()
        assign(self._code, self._saved, self.position)

    def step(self, time: Value, words: Any, after_record: Callable[[Value], None]) -> None:
        """One step, given its `walk.all_words`. `after_record` is told if the run has ended."""
        code, position, problem, run = self._code, self.position, self._given[0], self.run
        clock, action = halves(time), run.state.action if self._acts else None
        outcome = call(code, walk.draw, problem, position, words[:2], action)
        move = call(code, walk.move, problem, position, clock[1], outcome)
        places = [self._taken, position.state, self._choice]
        assign(
            code, places, [(outcome, position.state, move.next_state), move.next_state, words[2:]]
        )

        unused, eventful = code.constant(0), move.eventful[()]
        with code.when(~eventful):
            run.step(unused, eventful=False)
        with code.when(eventful):
            after, flagged, last = call(code, walk.settle, *self._given, position, move, clock)
            assign(code, [position, self._taken[0]], [after, flagged])
            run.step(unused, eventful=True)
            with code.when(move.ended[()]):
                self._choose_first_action(clock)
            with code.when(call(code, walk.is_due, flagged)[()]):
                records = code.load(self._given[1].records)
                run.record(unused, self._arguments.errors, self._row(), records)
                with code.when(last[()], rare=True):
                    self._finish(time)
                after_record(last[()])

    def _finish(self, time: Value) -> None:
        code, arguments, row = self._code, self._arguments, self._row()
        assign(code, arguments.updates.at(row), time + 1)
        if self._acts:
            assign(code, arguments.actions.at(row), self.run.call(Task.greedy_actions))

    def _choose_first_action(self, clock: walk.Clock | None) -> None:
        if self._acts:
            action = self.run.call(_first_action, self.position, clock)
            assign(self._code, self.run.state.action, action)


def halves(time: Value) -> walk.Clock:
    return time.code.convert(time // 2**32, np.uint32), time.code.convert(time, np.uint32)


def _first_action(task: Task, state: Any, position: walk.Position, clock: Any) -> jax.Array:
    return task.arrived(state, position, clock).action


def _step_at(source: Any, time: jax.Array) -> Step:
    problem, code, state, next_state, choice = source
    step = walk.decode(problem, code)._replace(state=state, next_state=next_state)
    step = step._replace(next_action=choice or None)
    return Step(step, walk.is_eventful(code), walk.is_due(code))
