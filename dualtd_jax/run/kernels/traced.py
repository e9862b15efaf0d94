"""The CPU's kernels as operations inside a JAX program, for `simulate` and `learn`."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import interrupts
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import can_fill_on_host, fill_on_host
from dualtd_jax.run import threads
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels import cpu_acting, cpu_log
from dualtd_jax.run.kernels.cache import fall_back, stand_ins
from dualtd_jax.run.kernels.cpu import CpuPlan
from dualtd_jax.run.outputs import Ending, Outputs, Recording
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.samplers import Sampler

_FEWEST_STEPS_FOR_THREADS = 10**5


def simulator(
    recording: Recording, sampler: Sampler, task: Task, state: PyTree, keys: jax.Array
) -> Callable[..., PyTree] | None:
    """A function of arguments like the last four, or None. The task is like a batch's.

    The function gives each series by name, and the `Ending`, all over (settings, keys).
    """
    if not _can_call_kernels(task, (sampler, task, state)):
        return None
    runs, budget = (task.settings, len(keys)), recording.budget
    long = math.prod(runs) * budget.most_steps >= _FEWEST_STEPS_FOR_THREADS
    workers = threads.cores() if long else 1
    # The callback must not hold on to tracers.
    recording = recording._replace(continued=stand_ins(state))

    def planned(sampler: Sampler, task: Task, state: PyTree) -> tuple[CpuPlan, Batch]:
        batch = Batch(task, state, np.arange(runs[0]), recording.dtype)
        return cpu_acting.plan_for(sampler, recording, [batch]), batch

    plan, batch = planned(*stand_ins((sampler, task, state)))
    kernel = plan.kernel_for(batch, math.ceil(runs[1] / workers))
    if not (kernel and kernel.passes_trial(sampler, task, state)):
        return None

    def run(results: PyTree, sampler: Sampler, task: Task, state: PyTree, keys: np.ndarray) -> None:
        series = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), results[0])
        ending = jax.tree.map(lambda x: x.reshape(math.prod(runs), *x.shape[2:]), results[1])
        outputs = Outputs(series, ending, updates=np.zeros(math.prod(runs), np.int64))
        (plan, batch), seen = planned(sampler, task, state), interrupts.count()
        plan.add(kernel._replace(batch=batch))
        whole, team = Tile(*map(np.arange, runs)), threads.here(workers)
        plan.fill(whole, keys, outputs, team, lambda _: interrupts.check(seen))

    series = {
        name: jax.ShapeDtypeStruct((budget.records, *shape), recording.dtype)
        for name, shape in recording.series.items()
    }
    one_run = series, Ending(np.int32(0), learned=state)
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), one_run)
    return partial(fill_on_host, run, results)


def learner_of_logs(
    task: Task, state: PyTree, steps: Transition, td_errors: bool
) -> Callable[..., PyTree] | None:
    """A function like `scan.over_log`, for arguments like these, or None."""
    if not _can_call_kernels(task, (task, state, steps)):
        return None
    if not (kernel := cpu_log.Kernel.of(task.as_batch(), state, steps, td_errors=td_errors)):
        return None

    def run(
        results: PyTree, task: Task, state: PyTree, steps: Transition, stop: np.ndarray
    ) -> None:
        learned, errors = results
        jax.tree.map(np.copyto, learned, state)
        if td_errors:
            errors[stop:] = 0
        kernel.fold(
            task.as_batch(),
            np.zeros(1, int),
            jax.tree.map(lambda x: x[None], learned),
            steps,
            0,
            int(stop),
            errors,
        )

    errors = jax.ShapeDtypeStruct(steps.reward.shape, jnp.result_type(float)) if td_errors else None
    return partial(fill_on_host, run, (jax.eval_shape(lambda: state), errors))


def _can_call_kernels(task: Task, arguments: PyTree) -> bool:
    if not can_fill_on_host():
        fall_back(task, "this version of JAX has no buffer_callback")
        return False
    for leaf in jax.tree.leaves(arguments):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):  # NumPy has no such type.
            fall_back(task, f"it uses the type {leaf.dtype}")
            return False
    return True
