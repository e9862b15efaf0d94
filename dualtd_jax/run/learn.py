"""Learning from transitions that already exist."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.xla import on_cpu
from dualtd_jax.learners.adapter import as_learner
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.controller import is_controller
from dualtd_jax.learners.state import step_shape
from dualtd_jax.learners.user_code import checked_hyper, signed
from dualtd_jax.run import scan
from dualtd_jax.run.dispatch import closes_over_tracers, with_derivative_of
from dualtd_jax.run.kernels import traced
from dualtd_jax.run.task import Task
from dualtd_jax.run.td_errors import Noted, Noting
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_log

_FEWEST_STEPS_FOR_A_KERNEL = 1024  # calling one costs about as much as scanning these
_STEPS_AT_ONCE = 2**20  # JAX copies what it is given, and a part stays in cache


@on_any_mesh
def learn(
    learner: Any,
    steps: Transition | Log,
    hyper: Hyper,
    state: Any = None,
    *,
    td_errors: bool = False,
) -> Any:
    """The learner's state after `steps`, from `sample` or from a log.

    Each field of `steps` has an entry per step, or is one number for all. The result is not
    finalized, so learning in parts gives the same state as learning all at once. With a `state`
    from `init(streams=n)`, the fields have a second axis of n streams.

    With `td_errors`, the result is the state and each step's r + γv(s′) − v(s), from just before
    its update and on the scale of v. An invalid step's is 0.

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
    if td_errors and (streams or is_controller(learner)):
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
    task, errors = Task(Noting(learner) if td_errors else learner, hyper), []
    for part in [steps] if checks.is_traced((task, state, steps)) else _parts(steps, count):
        part = jax.tree.map(jnp.asarray, part)
        if td_errors:
            noted = Noted(state, jnp.zeros(len(part.reward)))
            state, found = _learn(task, noted, Noting.timed(part), keep_trace)
            errors.append(found)
        else:
            state = _learn(task, state, part, keep_trace)
        # JAX may read NumPy's arrays in place, and the caller may go on to overwrite them.
        jax.block_until_ready(state)
    return (state, jnp.concatenate(errors)) if td_errors else state


def _one_step(
    keep_trace: bool, td_errors: bool, learner: Learner, hyper: Hyper, state: Any, step: Transition
) -> Any:
    """All the users' code that `_learn` reaches."""
    state = learner.checked_state(state)
    hypers = [hyper, hyper.with_traces()] if keep_trace else [hyper]
    moved = [Task(learner, kind).update(state, step) for kind in hypers]
    return moved, learner.value(state, step.state, hyper) if td_errors else None


def _parts(steps: Transition, count: int) -> Iterator[Transition]:
    for first in range(0, count, _STEPS_AT_ONCE):
        span = slice(first, first + _STEPS_AT_ONCE)
        yield jax.tree.map(lambda x, span=span: x[span] if x.ndim else x, steps)


@partial(jax.jit, static_argnames="keep_trace")
def _learn(task: Task, state: Any, steps: Transition, keep_trace: bool) -> Any:
    state, count = task.learner.checked_state(state), len(steps.reward)
    if not keep_trace:
        return _fold(task, state, steps, jnp.int32(count))
    # At λ=0 only the last step leaves a trace, which matters if learning goes on at another λ.
    last = jnp.int32(count - 1)
    if steps.valid.ndim:
        valid = steps.valid.reshape(count, -1).any(1)
        last = jnp.where(valid, jnp.arange(count, dtype=jnp.int32), 0).max()
    state = _fold(task, state, steps, last)
    return task._replace(hyper=task.hyper.with_traces()).update(state, steps.at(last))


def _fold(task: Task, state: Any, steps: Transition, stop: jax.Array) -> Any:
    """The state after the steps before `stop`."""
    suits = on_cpu() and len(steps.reward) >= _FEWEST_STEPS_FOR_A_KERNEL and steps.reward.ndim == 1
    suits = suits and not closes_over_tracers(task, state, steps.at(0))
    kernel = suits and traced.learner_of_logs(task, state, steps, stop)
    return (with_derivative_of(by_scan, kernel) if kernel else by_scan)(task, state, steps, stop)


def by_scan(task: Task, state: Any, steps: Transition, stop: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(steps)

    def step(carry: Any, own: list[Any]) -> tuple[Any, None]:
        (state, time), both = carry, zip(leaves, own, strict=True)
        taken = jax.tree.unflatten(structure, (a if b is None else b for a, b in both))
        return (
            task.update(state, taken._replace(valid=taken.valid & (time < stop))),
            time + 1,
        ), None

    per_step = [leaf if leaf.ndim else None for leaf in leaves]
    return scan.in_stretches(step, (state, jnp.int32(0)), per_step)[0][0]
