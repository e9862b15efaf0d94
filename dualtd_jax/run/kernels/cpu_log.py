"""The CPU's kernel for sweeping a log: it folds some of its steps into many settings' states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels import trial
from dualtd_jax.run.kernels.bundles import Bundles, first_lanes, in_order
from dualtd_jax.run.kernels.cache import any_length, once_per_structure
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.run import Run, Step, logged_step
from dualtd_jax.translator import native
from dualtd_jax.translator.code import INT32
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign


class Arguments(NamedTuple):
    bundles: Any
    rows: Any  # (bundles, lanes): each lane's place among the states
    states: Any  # read, and then overwritten
    steps: Any
    numbers: Any  # the count of bundles, the first step, and the step to stop at


def folder(
    batch: Batch, settings: np.ndarray, states: Any, steps: Transition
) -> Callable[[int, int], None] | None:
    """A function that takes the steps from `first` to `stop` in these settings' `states`."""
    lanes = Layout.best_for(batch, 1, on_grid=False).settings
    rows = in_order(len(settings), lanes)
    bundles, numbers = Bundles.of(batch.task, settings[rows]), np.array([len(rows), 0, 0], INT32)
    with batch.precision():
        shapes = Arguments(bundles.shapes(), *any_length((rows, states)), steps, numbers)  # type: ignore[call-arg]
        function = _compiled(shapes, lanes)
        if not (
            function
            and trial.passes([function], batch.task, batch.start, steps.first(), Layout(lanes))
        ):
            return None
    call = function.bound_to(Arguments(bundles, rows, states, steps, numbers), slots=1)

    def fold(first: int, stop: int) -> None:
        numbers[1:] = first, stop
        native.run([call])

    return fold


@once_per_structure
def _compiled(shapes: Arguments, lanes: int) -> native.Function:
    def step_at(source: Any, time: jax.Array) -> Step:
        steps, numbers = source
        return logged_step(steps, numbers[1] + time)

    code = Assembly(native.vector_bytes(), lanes)
    bundles, rows, states, steps, numbers = arguments = code.parameters(shapes)
    count, first, stop = (code.load(numbers, (i,)) for i in range(3))
    with code.loop(0, count) as bundle:
        lane = first_lanes(lanes)
        place = code.load(rows, (bundle, lane))
        own, task = jax.tree.map(lambda x: x.at(place), states), bundles.task_at(bundle, lane)
        run = Run(code, code.constant(0), task, own, (steps, numbers), step_at, whole=True)
        run.require_few_library_calls()
        run.begin(measure=False)
        run.advance(stop - first, lambda time: None)
        assign(code, own, run.state)
    return native.Function(code, arguments)
