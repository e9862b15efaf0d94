"""The code of a run that draws its own steps: any run on a GPU, and one that acts on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.run import scan
from dualtd_jax.run.kernels.cache import any_length
from dualtd_jax.run.kernels.run import Run
from dualtd_jax.run.outputs import Outputs
from dualtd_jax.run.task import Step, Task
from dualtd_jax.sources import walk
from dualtd_jax.translator.code import INT32, Buffer, Code, Value
from dualtd_jax.translator.program import Program, assign, call


class Shared(NamedTuple):
    """The arguments of every kernel that runs on a problem."""

    problem: Any
    limits: Any
    start: PyTree  # the learner's first state
    bundles: Any
    keys: Any  # (seeds, 2)
    outputs: Outputs

    def shapes(self) -> "Shared":
        """Those that a kernel is compiled for, which then serves any number of runs."""
        keys, outputs = any_length((self.keys, self.outputs))
        return self._replace(bundles=self.bundles.shapes(), keys=keys, outputs=outputs)


class Walker:
    """`row()` is the run's row of the outputs. The last two arguments are those of `Run`."""

    def __init__(
        self,
        code: Code,
        shared: Shared,
        task: Task,
        key: Buffer,
        row: Callable[[], Value],
        slot: Value,
        in_registers: bool,
    ) -> None:
        self._code, self._shared, self._key, self._row = code, shared, key, row
        self._given, self._acts = (shared.problem, shared.limits), task.acts
        self._start = Program.trace(walk.start, *self._given, key)
        self._saved = jax.tree.map(
            lambda x: code.lasting(slot, x.dtype, (), 1), self._start.results
        )
        self.position = self._saved
        if in_registers:
            self.position = jax.tree.map(lambda x: code.temporary(x.dtype, ()), self._saved)
        self._taken = [code.temporary(INT32, ()) for _ in range(3)]  # its code and two states
        self._bits = tuple(code.temporary(np.dtype(np.uint32), ()) for _ in range(2 * self._acts))
        source = shared.problem, *self._taken, self._bits
        self.run = Run(
            code, slot, task, shared.start, key, source, _step_at, shared.outputs, in_registers
        )

    def begin(self) -> None:
        assign(self._code, self.position, self._start(self._code, *self._given, self._key))
        self.run.begin(self._row())
        self._begin_episode(None)

    def resume(self) -> None:
        assign(self._code, self.position, self._saved)
        self.run.resume()

    def pause(self) -> None:
        self.run.pause()
        assign(self._code, self._saved, self.position)

    def step(
        self,
        time: Value,
        bits: Sequence[Value],
        after_record: Callable[[Value], None] = lambda _: None,
    ) -> None:
        """One step, given its `walk.step_bits`. `after_record` is told if the run has ended."""
        code, position, problem, run = self._code, self.position, self._given[0], self.run
        clock, action = halves(time), run.state.choice.action if self._acts else None
        outcome = call(code, walk.draw, problem, position, bits[:2], action)
        move = call(code, walk.move, problem, position, clock[1], outcome)
        places = [self._taken, position.state, self._bits]
        assign(
            code, places, [(outcome, position.state, move.next_state), move.next_state, bits[2:]]
        )

        now, eventful = code.constant(0), move.eventful[()]  # The source holds only this step.
        with code.when(~eventful):
            run.step(now, eventful=False)
        with code.when(eventful):
            after, flagged, last = call(code, walk.settle, *self._given, position, move, clock)
            assign(code, [position, self._taken[0]], [after, flagged])
            run.step(now, eventful=True)
            with code.when(move.ended[()]):
                self._begin_episode(clock)
            with code.when(run.is_due(now)):
                run.record(now, self._row(), code.load(self._shared.limits.records))
                with code.when(last[()], rare=True):
                    assign(code, self._shared.outputs.updates.at(self._row()), time + 1)
                    run.end(self._row())
                after_record(last[()])

    def _begin_episode(self, clock: walk.Clock | None) -> None:
        if self._acts:
            bits = call(self._code, walk.first_action_bits, self.position, clock)
            self.run.begin_episode(self.position.state, bits)


def halves(time: Value) -> walk.Clock:
    return time.code.convert(time // 2**32, np.uint32), time.code.convert(time, np.uint32)


def _step_at(source: PyTree, time: jax.Array) -> Step:
    problem, code, state, next_state, bits = source
    step = scan.decoded(problem, code)
    transition = step.transition._replace(state=state, next_state=next_state)
    return step._replace(transition=transition, bits=bits or None)
