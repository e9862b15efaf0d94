"""The CPU's kernel for logs: it folds some of the steps into the states of one or many settings."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.run.kernels import trial
from dualtd_jax.run.kernels.bundles import Bundles, first_lanes, in_order
from dualtd_jax.run.kernels.cache import any_length, once_per_structure, stand_ins
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.run import Run, logged_step
from dualtd_jax.run.outputs import Ending, Outputs
from dualtd_jax.run.task import Step, Task
from dualtd_jax.translator import native
from dualtd_jax.translator.code import INT32
from dualtd_jax.translator.llvm import Assembly


class _Arguments(NamedTuple):
    bundles: Any
    rows: Any  # (bundles, lanes): each lane's setting
    states: PyTree  # of each setting, which are read and then overwritten
    steps: Any
    numbers: Any  # the count of bundles, the first step, and the step to stop at
    td_errors: Any  # of one setting, from the first step on, or None


class Kernel(NamedTuple):
    function: native.Function
    lanes: int

    @classmethod
    def of(
        cls, task: Task, start: PyTree, steps: Transition, lanes: int = 1, td_errors: bool = False
    ) -> "Kernel | None":
        """The kernel for a batch's task, if it compiles and passes its trial."""
        like_task, like_start, like_steps = stand_ins((task, start, steps))
        states = jax.tree.map(lambda x: x[None], like_start)
        errors = like_steps.reward if td_errors else None
        given = _arguments(like_task, np.zeros(1, int), states, like_steps, lanes, 0, 0, errors)
        shapes = given._replace(
            bundles=given.bundles.shapes(), rows=any_length(given.rows), states=any_length(states)
        )
        function = _compiled(shapes, lanes)
        works = function and trial.passes(
            [function], task, start, Step(steps.first()), Layout(lanes)
        )
        return cls(function, lanes) if function and works else None

    def fold(
        self,
        task: Task,
        settings: np.ndarray,
        states: PyTree,
        steps: Transition,
        first: int,
        stop: int,
        td_errors: np.ndarray | None = None,
    ) -> None:
        """Take the steps from `first` to `stop` in the states of these of the task's settings."""
        arguments = _arguments(task, settings, states, steps, self.lanes, first, stop, td_errors)
        native.run([self.function.bound_to(arguments, slots=1)])


def _arguments(
    task: Task,
    settings: np.ndarray,
    states: PyTree,
    steps: Transition,
    lanes: int,
    first: int,
    stop: int,
    td_errors: np.ndarray | None,
) -> _Arguments:
    rows = in_order(len(settings), lanes)
    numbers = np.array([len(rows), first, stop], INT32)
    return _Arguments(Bundles.of(task, settings[rows]), rows, states, steps, numbers, td_errors)


@once_per_structure
def _compiled(shapes: _Arguments, lanes: int) -> native.Function:
    def step_at(source: PyTree, time: jax.Array) -> Step:
        steps, first = source
        return logged_step(steps, first + time)

    code = Assembly(native.vector_bytes(), lanes)
    bundles, rows, states, steps, numbers, td_errors = arguments = code.parameters(shapes)
    count, first, stop = (code.load(numbers, (i,)) for i in range(3))
    outputs = Outputs({}, Ending(learned=states), td_errors=td_errors)
    with code.loop(0, count) as bundle:
        lane = first_lanes(lanes)
        row = code.load(rows, (bundle, lane))
        start, task = jax.tree.map(lambda x: x.at(row), states), bundles.task_at(bundle, lane)
        run = Run(code, code.constant(0), task, start, None, (steps, first), step_at, outputs)
        run.begin(row)
        run.advance(stop - first)
        run.end(row)
    return native.Function(code, arguments)
