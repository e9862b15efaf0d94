"""Learning from transitions that already exist."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import on_cpu
from dualtd_jax.learners.adapter import LearnerLike, as_learner
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.state import step_shape
from dualtd_jax.learners.user_code import checked_hyper, signed
from dualtd_jax.run import scan
from dualtd_jax.run.costs import SECONDS_TO_CALL_BACK, Load
from dualtd_jax.run.dispatch import closes_over_tracers, where_cheapest, with_derivative_of
from dualtd_jax.run.kernels import traced
from dualtd_jax.run.machine import Device, Machine
from dualtd_jax.run.task import Step, Task
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_log

# Calling a kernel costs about as much as scanning these steps.
_FEWEST_STEPS_FOR_A_KERNEL, _FEWEST_BESIDE_AN_ACCELERATOR = 1024, 8
_STEPS_AT_ONCE = 2**20  # JAX copies what it is given, and a part stays in cache


@on_any_mesh
def learn(
    learner: LearnerLike,
    steps: Transition | Log,
    hyper: Hyper,
    state: PyTree = None,
    *,
    td_errors: bool = False,
    device: Device = None,
) -> Any:
    """The learner's state after `steps`, from `sample` or from a log.

    Each field of `steps` has an entry per step, or is one number for all. The result is not
    finalized, so learning in parts gives the same state as learning all at once. With a `state`
    from `init(streams=n)`, the fields have a second axis of n streams.

    With `td_errors`, the result is the state and each step's r + γv(s′) − v(s), from just before
    its update and on the scale of v. An invalid step's is 0. `device` is as in `simulate`.

    >>> import dualtd_jax as dtd
    >>> log = Transition(state=[0, 1], reward=[1, 2], next_state=[1, 0], terminated=[0, 1])
    >>> learn(dtd.tabular_td(2), log, Hyper(gamma=0.9, step_size=0.5)).weights.tolist()
    [0.5, 1.0]
    """
    learner = as_learner(learner)
    hyper, streams = checked_hyper(learner, hyper), step_shape(state)
    if isinstance(steps, Log):
        learner.check_log(steps)
        steps = steps.steps
    steps, count = checked_log(steps, learner.state_count(), streams)
    steps = learner.checked_actions(steps, (count, *streams))
    if td_errors and (streams or learner.acts):
        raise ValueError("td_errors needs one stream and a learner of state values; remove it")
    if state is None:
        example = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), steps.state)
        state = learner.init_for(example)
    if not count:
        state = learner.checked_state(state)
        return (state, jnp.zeros(0)) if td_errors else state
    keep_trace = hyper.traceless and not checks.is_traced((state, steps))
    if learner.user_code():
        one_step = partial(_one_step, keep_trace, td_errors)
        learner = signed(one_step, learner, hyper, state, steps.first())
    task, errors, machine = Task(learner, hyper), [], Machine.of(device)
    given, options = (task, state, steps), (keep_trace, td_errors, machine)

    def load() -> Load:
        one = Load.of_run(task, learner.checked_state(state), count)
        return one._replace(seeds=math.prod(streams))

    with machine.placing(load, given):
        for part in [steps] if checks.is_traced(given) else _parts(steps, count):
            state, found = _learn(task, state, jax.tree.map(jnp.asarray, part), *options)
            errors.append(found)
            # JAX may read NumPy's arrays in place, and the caller may go on to overwrite them.
            jax.block_until_ready(state)
        return (state, jnp.concatenate(errors)) if td_errors else state


def _one_step(
    keep_trace: bool,
    td_errors: bool,
    learner: Learner,
    hyper: Hyper,
    state: PyTree,
    step: Transition,
) -> PyTree:
    """All the users' code that `_learn` reaches."""
    state = learner.checked_state(state)
    hypers = [hyper, hyper.with_traces()] if keep_trace else [hyper]
    moved = [Task(learner, kind).update(state, step) for kind in hypers]
    return moved, learner.value(state, step.state, hyper) if td_errors else None


def _prefers_scan(machine: Machine, one: Load, logs: int) -> bool:
    """Under `vmap`, the kernel is called for one log after another."""
    by_kernel = logs * (one.by_cpu_kernel(1) + SECONDS_TO_CALL_BACK)
    return machine.prefers_scan(one._replace(seeds=logs), by_kernel)


def _parts(steps: Transition, count: int) -> Iterator[Transition]:
    for first in range(0, count, _STEPS_AT_ONCE):
        span = slice(first, first + _STEPS_AT_ONCE)
        yield jax.tree.map(lambda x, span=span: x[span] if x.ndim else x, steps)


@partial(jax.jit, static_argnames=("keep_trace", "td_errors", "machine"))
def _learn(
    task: Task,
    state: PyTree,
    steps: Transition,
    keep_trace: bool,
    td_errors: bool,
    machine: Machine,
) -> tuple[PyTree, Any]:
    state, count = task.learner.checked_state(state), len(steps.reward)
    fold: Callable[..., PyTree] = partial(scan.over_log, td_errors=td_errors)
    fewest = _FEWEST_STEPS_FOR_A_KERNEL if on_cpu() else _FEWEST_BESIDE_AN_ACCELERATOR
    suits = not machine.insists and count >= fewest and steps.reward.ndim == 1
    suits = suits and not closes_over_tracers(task, state, Step(steps.at(0)))
    if suits and (kernel := traced.learner_of_logs(task, state, steps, td_errors)):
        if machine.accelerators:
            load = Load.of_run(task, state, count)
            kernel = where_cheapest(kernel, fold, partial(_prefers_scan, machine, load))
        fold = with_derivative_of(fold, kernel)
    if not keep_trace:
        return fold(task, state, steps, jnp.int32(count))

    # At λ=0 only the last step leaves a trace, which matters if learning goes on at another λ.
    last = jnp.int32(count - 1)
    if steps.valid.ndim:
        valid = steps.valid.reshape(count, -1).any(1)
        last = jnp.where(valid, jnp.arange(count, dtype=jnp.int32), 0).max()
    state, errors = fold(task, state, steps, last)
    if td_errors:
        errors = errors.at[last].set(task.td_error(state, steps.at(last)))
    return task._replace(hyper=task.hyper.with_traces()).update(state, steps.at(last)), errors
