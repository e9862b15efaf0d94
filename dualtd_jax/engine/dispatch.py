"""Giving a fast loop the derivative of a plain one."""

from collections.abc import Callable
from typing import Any

import jax

from dualtd_jax import checks
from dualtd_jax.engine.task import Task
from dualtd_jax.sampling.transition import Transition


def with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under `grad`: JAX cannot reverse a loop whose length depends on the data."""

    @jax.custom_jvp
    def both(*args: Any) -> Any:
        return _batch_first(fast(*args), args)

    @both.defjvp
    def derivative(args: Any, tangents: Any) -> tuple[Any, Any]:
        results, tangents = jax.jvp(plain, args, tangents)
        return _batch_first(results, args), tangents

    return both


@jax.custom_jvp
def _batch_first(results: Any, args: Any) -> Any:
    """`results`, which a `vmap` over any of `args` batches along their first axis.

    JAX assumes that `vmap` puts the same axes on a function's results and on its JVP rule's.
    """
    return _broadcast(results, args)


_batch_first.defjvp(lambda primals, tangents: (_batch_first(*primals), tangents[0]))


@jax.custom_batching.custom_vmap
def _broadcast(results: Any, args: Any) -> Any:
    return results


@_broadcast.def_vmap
def _broadcast_over_batch(size: int, mapped: Any, results: Any, args: Any) -> tuple[Any, Any]:
    def spread(leaf: jax.Array, is_mapped: bool) -> jax.Array:
        return leaf if is_mapped else jax.lax.broadcast(leaf, (size,))

    results = _broadcast(jax.tree.map(spread, results, mapped[0]), args)
    return results, jax.tree.map(lambda _: True, results)


def closes_over_tracers(task: Task, state: Any, step: Transition) -> bool:
    """Whether a rule or schedule holds traced numbers, which a custom derivative cannot see."""

    def everything(task: Task, state: Any, step: Transition) -> Any:
        return task.update(state, step), task.reference is not None and task.error(state)

    return checks.is_traced(jax.make_jaxpr(everything)(task, state, step).consts)
