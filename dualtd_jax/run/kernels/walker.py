"""The code of a run that draws its own steps, because it acts or has a user's source."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.run import scan
from dualtd_jax.run.kernels.cache import Shape, any_length
from dualtd_jax.run.kernels.run import Run
from dualtd_jax.run.outputs import Outputs
from dualtd_jax.run.task import Step, Task
from dualtd_jax.sources import walk
from dualtd_jax.translator.code import BOOL, INT32, Buffer, Code, Value
from dualtd_jax.translator.program import Program, assign, call


class Shared(NamedTuple):
    """The arguments of every kernel that samples its steps."""

    sampler: Any
    limits: Any
    start: PyTree  # the learner's first state
    bundles: Any
    keys: Any  # (seeds, 2)
    outputs: Outputs

    def shapes(self) -> "Shared":
        """Those that a kernel is compiled for, which then serves any number of runs."""
        keys, outputs = any_length((self.keys, self.outputs))
        return self._replace(bundles=self.bundles.shapes(), keys=keys, outputs=outputs)


class Trajectory:
    """A run's `walk.Position`, and the memory that keeps it between calls."""

    def __init__(
        self,
        code: Code,
        sampler: Any,
        limits: Any,
        key: Buffer,
        slot: Value,
        in_registers: bool,
    ) -> None:
        self._code, self._given, self._key = code, (sampler, limits), key
        self._start = Program.trace(walk.start, *self._given, key)
        self._saved = jax.tree.map(
            lambda x: code.lasting(slot, x.dtype, x.shape, 1), self._start.results
        )
        self.position = self._saved
        if in_registers:
            self.position = jax.tree.map(lambda x: code.temporary(x.dtype, x.shape), self._saved)

    def begin(self) -> None:
        assign(self._code, self.position, self._start(self._code, *self._given, self._key))

    def resume(self) -> None:
        assign(self._code, self.position, self._saved)

    def pause(self) -> None:
        assign(self._code, self._saved, self.position)


class Walker(Trajectory):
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
        super().__init__(code, shared.sampler, shared.limits, key, slot, in_registers)
        self._shared, self._row, self._acts = shared, row, task.acts
        word, action = Shape((), np.dtype(np.uint32)), Shape((), INT32) if task.acts else None
        given = shared.sampler, self._saved.world, action, (word, word)
        self._draw = Program.trace(type(shared.sampler).draw, *given)
        drawn = walk.Drawn(self._draw.results, *[Shape((), BOOL)] * 2)  # type: ignore[arg-type]
        self._drawn = jax.tree.map(lambda x: code.temporary(x.dtype, x.shape), drawn)
        self._bits = tuple(code.temporary(np.dtype(np.uint32), ()) for _ in range(2 * self._acts))
        source = shared.sampler, self._drawn, self._bits
        self.run = Run(
            code, slot, task, shared.start, key, source, _step_at, shared.outputs, in_registers
        )

    def begin(self) -> None:
        super().begin()
        self.run.begin(self._row())
        self._begin_episode(None)

    def resume(self) -> None:
        super().resume()
        self.run.resume()

    def pause(self) -> None:
        self.run.pause()
        super().pause()

    def step(
        self,
        time: Value,
        bits: Sequence[Value],
        after_record: Callable[[Value], None] = lambda _: None,
    ) -> None:
        """One step, given its `walk.step_bits`. `after_record` is told if the run has ended."""
        code, position, sampler, run = self._code, self.position, self._given[0], self.run
        clock, drawn = halves(time), self._drawn
        action = run.state.choice.action if self._acts else None
        event = self._draw(code, sampler, position.world, action, bits[:2])
        assign(code, [drawn.event, self._bits], [event, bits[2 : 2 + len(self._bits)]])
        move = call(code, walk.move, sampler, position, clock[1], drawn.event)
        assign(code, position.world, move.world)

        now = code.constant(0)  # The source holds only this step.

        def eventful() -> None:
            after, due, last = call(code, walk.settle, *self._given, position, move, clock)
            assign(code, [position, drawn[1:]], [after, move.ended, due])
            run.step(now, eventful=True)
            with code.when(move.ended[()]):
                self._begin_episode(clock)
            with code.when(run.is_due(now)):
                run.record(now, self._row(), code.load(self._shared.limits.records))
                with code.when(last[()], rare=True):
                    assign(code, self._shared.outputs.updates.at(self._row()), time + 1)
                    run.end(self._row())
                after_record(last[()])

        code.either(move.eventful[()], eventful, lambda: run.step(now, eventful=False))

    def _begin_episode(self, clock: walk.Clock | None) -> None:
        if self._acts:
            bits = call(self._code, walk.first_action_bits, self.position, clock)
            sampler = self._shared.sampler
            observation = call(self._code, type(sampler).observe, sampler, self.position.world)
            self.run.begin_episode(observation, bits)


def halves(time: Value) -> walk.Clock:
    return time.code.convert(time // 2**32, np.uint32), time.code.convert(time, np.uint32)


def _step_at(source: PyTree, time: jax.Array) -> Step:
    sampler, drawn, bits = source
    return scan.as_step(sampler, drawn)._replace(bits=bits or None)
