"""The CPU's kernels as operations inside a JAX program, for `simulate` and `learn`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import interrupts
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.xla import can_fill_on_host, fill_on_host
from dualtd_jax.problems import Problem
from dualtd_jax.run import threads
from dualtd_jax.run.acting import acts, example_step
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.kernels import cpu, cpu_acting, trial
from dualtd_jax.run.kernels.cache import any_length, fall_back, once_per_structure
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.run import Run, logged_step
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.translator import native
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign

_FEWEST_STEPS_FOR_THREADS = 10**5


def simulator(
    budget: Budget, problem: Problem, task: Task, state: Any, keys: jax.Array
) -> Callable[..., Any] | None:
    """A function of arguments like the last four, or None. The task is like a batch's.

    The function gives the last state and the errors, over (settings, keys).
    """
    if not _can_call_kernels(task):
        return None
    runs, dtype = (task.settings, len(keys)), jnp.result_type(float)
    kind: Any = cpu_acting.Plan if acts(task.learner) else cpu.Plan
    choices = problem.states * acts(task.learner)  # the callback must not hold on to tracers
    long = math.prod(runs) * budget.most_steps >= _FEWEST_STEPS_FOR_THREADS
    workers = threads.cores() if long else 1

    def planned(problem: Problem, task: Task, state: Any) -> tuple[Any, Batch]:
        return kind(problem, budget, dtype, dtype), Batch(task, state, np.arange(runs[0]), dtype)

    given = problem, task, state
    for leaf in jax.tree.leaves(given):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):  # NumPy has no stand-in for it
            fall_back(task, f"it uses the type {leaf.dtype}")
            return None
    plan, batch = planned(*jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(), x.shape), given))
    states = any_length(jax.tree.map(lambda x: x[None], batch.start))
    fold = plan.kernel_for(batch, math.ceil(runs[1] / workers), states)
    if not (
        fold and trial.passes(fold.functions, task, state, example_step(task.learner), fold.layout)
    ):
        return None

    def run(results: Any, problem: Problem, task: Task, state: Any, keys: np.ndarray) -> None:
        states, errors = jax.tree.map(lambda x: x.reshape(math.prod(runs), *x.shape[2:]), results)
        (plan, batch), seen = planned(problem, task, state), interrupts.count()
        plan.add(fold._replace(batch=batch))
        collector = Collector(runs[0], keys, budget, dtype, 0, choices)

        def job(tile: Tile, report: threads.Report) -> None:
            rows, seeds = collector.rows(tile.places), range(tile.seeds[0], tile.seeds[-1] + 1)
            plan.run(tile.places, rows, seeds, collector, Monitor(report), states)

        tiles = plan.cut(Tile(*map(np.arange, runs)), workers)
        threads.run_all((partial(job, x) for x in tiles), workers, lambda _: interrupts.check(seen))
        errors[:] = collector.errors

    one_run = state, jax.ShapeDtypeStruct((budget.records,), dtype)
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), one_run)
    return partial(fill_on_host, run, results)


def learner_of_logs(
    task: Task, state: Any, steps: Transition, stop: jax.Array
) -> Callable[..., Any] | None:
    """A function of arguments like these that gives the state at `stop`, or None."""
    if not _can_call_kernels(task):
        return None
    function, batch_task = _log_kernel((task, state, steps, stop)), task.as_batch()
    if not (function and trial.passes([function], batch_task, state, steps.first(), Layout())):
        return None

    def run(results: Any, *args: Any) -> None:
        native.run([function.bound_to((*args, results), slots=1)])

    return partial(fill_on_host, run, jax.eval_shape(lambda: state))


def _can_call_kernels(task: Task) -> bool:
    if not (can := can_fill_on_host()):
        fall_back(task, "this version of JAX has no buffer_callback")
    return can


@once_per_structure
def _log_kernel(shapes: Any) -> native.Function:
    code = Assembly(native.vector_bytes())
    task, state, steps, stop, last_state = arguments = code.parameters((*shapes, shapes[1]))
    run = Run(code, code.constant(0), task, state, steps, logged_step, whole=True)
    run.require_few_library_calls()
    run.begin(measure=False)
    run.advance(code.load(stop), lambda time: None)
    assign(code, last_state, run.state)
    return native.Function(code, arguments)
