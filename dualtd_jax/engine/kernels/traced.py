"""The CPU's kernels as operations inside a JAX program, for `simulate` and `learn`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.engine import threads
from dualtd_jax.engine.acting import acts
from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.collector import Collector
from dualtd_jax.engine.kernels import cpu, cpu_acting
from dualtd_jax.engine.kernels.cache import any_length, once_per_structure
from dualtd_jax.engine.kernels.run import Run, logged_step
from dualtd_jax.engine.monitor import Monitor
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.tiling import Tile
from dualtd_jax.problems import Problem
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.sampling.transition import Transition
from dualtd_jax.translator import native
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign
from dualtd_jax.xla import fill_on_host

_FEWEST_STEPS_FOR_THREADS = 10**5


def can_simulate(budget: Budget, *args: Any) -> bool:
    """Whether `simulate` below can translate these arguments."""
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in jax.tree.leaves(args)):
        return False
    stand_ins = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), args)
    states = any_length(jax.tree.map(lambda x: x[None], stand_ins[2]))
    return _plan(budget, jnp.result_type(float), states, *stand_ins)[0] is not None


def simulate(budget: Budget, problem: Problem, task: Task, state: Any, keys: jax.Array) -> Any:
    """The last state and the errors, over (settings, keys), for a task like a batch's."""
    runs, dtype = (task.settings, len(keys)), jnp.result_type(float)
    choices = problem.states * acts(task.learner)  # the callback must not hold on to tracers
    can_simulate(budget, problem, task, state, keys)  # translates now, while JAX is tracing anyway

    def run(results: Any, *args: Any) -> None:
        states, errors = jax.tree.map(lambda x: x.reshape(math.prod(runs), *x.shape[2:]), results)
        plan, workers = _plan(budget, dtype, states, *args)
        collector = Collector(runs[0], args[-1], budget, dtype, 0, choices)

        def job(tile: Tile, report: threads.Report) -> None:
            rows, seeds = collector.rows(tile.places), range(tile.seeds[0], tile.seeds[-1] + 1)
            plan.run(tile.places, rows, seeds, collector, Monitor(report), states)

        tiles = plan.cut(Tile(*map(np.arange, runs)), workers)
        threads.run_all((partial(job, tile) for tile in tiles), workers)
        errors[:] = collector.errors

    one_run = state, jax.ShapeDtypeStruct((budget.records,), dtype)
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), one_run)
    return fill_on_host(run, results, problem, task, state, keys)


def _plan(
    budget: Budget, dtype: Any, states: Any, problem: Problem, task: Task, state: Any, keys: Any
) -> tuple[Any, int]:
    """The plan, or None, and how many workers it is for."""
    long = task.settings * len(keys) * budget.most_steps >= _FEWEST_STEPS_FOR_THREADS
    kind: Any = cpu_acting.Plan if acts(task.learner) else cpu.Plan
    plan, workers = kind(problem, budget, dtype, dtype), threads.cores() if long else 1
    batch = Batch(task, state, np.arange(task.settings), dtype)
    return plan if plan.add(batch, math.ceil(len(keys) / workers), states) else None, workers


def learner_of_logs(
    task: Task, state: Any, steps: Transition, stop: jax.Array
) -> Callable[..., Any] | None:
    """A function of arguments like these that gives the state at `stop`, or None."""
    function = _log_kernel((task, state, steps, stop))

    def run(results: Any, *args: Any) -> None:
        native.run([function.bound_to((*args, results), slots=1)])  # type: ignore[union-attr]

    return None if function is None else partial(fill_on_host, run, jax.eval_shape(lambda: state))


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
