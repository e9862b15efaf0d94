"""Giving a fast loop the derivative of a plain one."""

from collections.abc import Callable
from typing import Any

import jax

from dualtd_jax import checks
from dualtd_jax.engine.task import Task
from dualtd_jax.sampling.transition import Transition


def with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under `grad`: JAX cannot reverse a loop whose length depends on the data."""
    both = jax.custom_jvp(fast)
    both.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return both


def closes_over_tracers(task: Task, state: Any, step: Transition) -> bool:
    """Whether a rule or schedule holds traced numbers, which a custom derivative cannot see."""

    def everything(task: Task, state: Any, step: Transition) -> Any:
        return task.update(state, step), task.reference is not None and task.error(state)

    return checks.is_traced(jax.make_jaxpr(everything)(task, state, step).consts)
