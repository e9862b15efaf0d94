"""Learning from transitions that already exist."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax import checks
from dualtd_jax.engine.dispatch import closes_over_tracers, with_derivative_of
from dualtd_jax.engine.fold import segments
from dualtd_jax.engine.task import Task
from dualtd_jax.fusion import on_cpu
from dualtd_jax.hyper import Hyper, one_setting
from dualtd_jax.learners.adapter import as_learner
from dualtd_jax.learners.vectors import row
from dualtd_jax.problems.alias import lookup
from dualtd_jax.sampling.transition import Transition
from dualtd_jax.sampling.validation import checked_log

_BLOCK_BYTES = 2**15  # JAX 0.12 does not make one kernel of a loop that reads large arrays


def learn(learner: Any, steps: Transition, hyper: Hyper, state: Any = None) -> Any:
    """The learner's state after `steps`, from `sample` or from a log.

    Each field of `steps` has an entry per step, or is one number for all. The result is not
    finalized, so learning in parts gives the same state as learning all at once.

    >>> import dualtd_jax as dtd
    >>> log = Transition(state=[0, 1], reward=[1, 2], next_state=[1, 0], terminated=[0, 1])
    >>> learn(dtd.tabular_td(2), log, Hyper(gamma=0.9, step_size=0.5)).weights.tolist()
    [0.5, 1.0]
    """
    learner, hyper = as_learner(learner), one_setting(hyper)
    learner.check(hyper)
    steps, count = checked_log(steps, learner.state_count())
    if state is None:
        example = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), steps.state)
        state = learner.init_for(example)
    if not count:
        return learner.checked_state(state)
    keep_trace = hyper.traceless and not checks.is_traced((state, steps))
    return _learn(Task(learner, hyper), state, steps, keep_trace)


@partial(jax.jit, static_argnames="keep_trace")
def _learn(task: Task, state: Any, steps: Transition, keep_trace: bool) -> Any:
    state = task.learner.checked_state(state)
    if not keep_trace:
        return _fold(task, state, steps)
    # At λ=0 only the last step leaves a trace, which matters if learning goes on at another λ.
    times = jnp.arange(len(steps.reward))
    last = jnp.where(steps.valid, times, 0).max()
    state = _fold(task, state, steps._replace(valid=steps.valid & (times < last)))
    return task._replace(hyper=task.hyper.with_traces()).update(state, _step_at(steps, last))


def _fold(task: Task, state: Any, steps: Transition) -> Any:
    if not on_cpu() or closes_over_tracers(task, state, _step_at(steps, 0)):
        return _by_scan(task, state, steps)
    fast = jax.custom_batching.sequential_vmap(_by_segments)
    return with_derivative_of(_by_scan, fast)(task, state, steps)


def _step_at(steps: Transition, time: Any) -> Transition:
    return jax.tree.map(lambda field: row(field, time) if field.ndim else field, steps)


def _by_scan(task: Task, state: Any, steps: Transition) -> Any:
    def step(state: Any, time: jax.Array) -> tuple[Any, None]:
        return task.update(state, _step_at(steps, time)), None

    return lax.scan(step, state, jnp.arange(len(steps.reward)))[0]


def _by_segments(task: Task, state: Any, steps: Transition) -> Any:
    count = len(steps.reward)
    step_bytes = sum(field.size * field.itemsize for field in jax.tree.leaves(steps)) // count
    size = min(max(_BLOCK_BYTES // step_bytes, 1), count)

    def block(state: Any, first: jax.Array) -> tuple[Any, None]:
        times = jnp.minimum(first + jnp.arange(size, dtype=jnp.uint32), np.uint32(count - 1))
        part = jax.tree.map(lambda field: lookup(field, times) if field.ndim else field, steps)
        stops = jnp.broadcast_to(part.terminated | part.truncated | ~part.valid, (size,))
        length = jnp.minimum(np.uint32(count) - first, size).astype(jnp.int32)
        return segments(task, state, partial(_step_at, part), stops, length)[0], None

    return lax.scan(block, state, jnp.arange(0, count, size, dtype=jnp.uint32))[0]
