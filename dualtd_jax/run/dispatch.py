"""Making a kernel behave under `grad` and `vmap`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from dualtd_jax.core import checks
from dualtd_jax.core.programs import trace
from dualtd_jax.core.types import PyTree
from dualtd_jax.run.task import Step, Task
from dualtd_jax.sources.samplers import Sampler, SourceSampler


def with_derivative_of(
    plain: Callable[..., PyTree], fast: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """`fast`, except under `grad`: JAX cannot reverse a kernel or a loop of unknown length."""

    @jax.custom_jvp
    def both(*args: PyTree) -> PyTree:
        return _batch_first(fast(*args), args)

    @both.defjvp
    def derivative(args: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        results, tangents = jax.jvp(plain, args, tangents)
        return _batch_first(results, args), tangents

    return both


@jax.custom_jvp
def _batch_first(results: PyTree, args: PyTree) -> PyTree:
    """`results`, which a `vmap` over any of `args` batches along their first axis.

    JAX assumes that `vmap` puts the same axes on a function's results and on its JVP rule's.
    """
    return _broadcast(results, args)


_batch_first.defjvp(lambda primals, tangents: (_batch_first(*primals), tangents[0]))


@jax.custom_batching.custom_vmap
def _broadcast(results: PyTree, args: PyTree) -> PyTree:
    return results


@_broadcast.def_vmap
def _broadcast_over_batch(
    size: int, mapped: PyTree, results: PyTree, args: PyTree
) -> tuple[PyTree, PyTree]:
    def spread(leaf: jax.Array, is_mapped: bool) -> jax.Array:
        return leaf if is_mapped else jax.lax.broadcast(leaf, (size,))

    results = _broadcast(jax.tree.map(spread, results, mapped[0]), args)
    return results, jax.tree.map(lambda _: True, results)


def over_settings_and_keys(
    run: Callable[..., PyTree], otherwise: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """`run(sampler, task, state, keys)`, whose results are over (settings, keys).

    A `vmap` over either lengthens that axis. Any other maps `otherwise`, which does the same.
    """
    batched = jax.custom_batching.custom_vmap(run)

    @batched.def_vmap
    def rule(size: int, mapped: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        sampler, task, state, keys = args
        parts = (mapped[0], mapped[1].learner, mapped[2]), mapped[1][1:], mapped[3]
        over = [size > 0 and any(jax.tree.leaves(part)) for part in parts]
        if over == [False, False, True]:
            results = batched(sampler, task, state, keys.reshape(-1, 2))
            results = jax.tree.map(lambda x: _split_off(x, 1, size), results)
        elif over == [False, True, False]:
            settings = jax.tree.map(partial(_joined, size, task.settings), task[1:], mapped[1][1:])
            results = batched(sampler, Task(task.learner, *settings), state, keys)
            results = jax.tree.map(lambda x: _split_off(x, 0, size), results)
        else:
            results = jax.vmap(otherwise, _axes(mapped))(*args)
        return results, jax.tree.map(lambda _: True, results)

    return batched


def _joined(size: int, settings: int, leaf: jax.Array, is_mapped: bool) -> jax.Array:
    """The leaf for `size` times as many settings."""
    if not is_mapped and leaf.shape[-1] == 1:
        return leaf
    leaf = jnp.moveaxis(leaf, 0, -2) if is_mapped else leaf[..., None, :]
    return jnp.broadcast_to(leaf, (*leaf.shape[:-2], size, settings)).reshape(*leaf.shape[:-2], -1)


def _split_off(leaf: jax.Array, axis: int, size: int) -> jax.Array:
    parts = leaf.reshape(
        *leaf.shape[:axis], size, leaf.shape[axis] // size, *leaf.shape[axis + 1 :]
    )
    return jnp.moveaxis(parts, axis, 0)


def where_cheapest(
    kernel: Callable[..., PyTree],
    scan: Callable[..., PyTree],
    prefers_scan: Callable[[int], bool],
    runs: int = 1,
) -> Callable[..., PyTree]:
    """`kernel`, except on an accelerator that `prefers_scan` for as many runs as `vmap` makes."""

    @jax.custom_batching.custom_vmap
    def either(*args: PyTree) -> PyTree:
        if prefers_scan(runs):
            return jax.lax.platform_dependent(*args, cpu=kernel, default=scan)
        return kernel(*args)

    @either.def_vmap
    def rule(size: int, mapped: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        kernels, scans = (jax.vmap(function, _axes(mapped)) for function in (kernel, scan))
        results = where_cheapest(kernels, scans, prefers_scan, runs * size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return either


def _axes(mapped: PyTree) -> PyTree:
    return jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))


def closes_over_tracers(
    task: Task, state: PyTree, step: Step, sampler: Sampler | None = None
) -> bool:
    """Whether users' code holds traced numbers, which a custom derivative cannot see."""
    programs = [trace(Task.everything, task, state, step)]
    if isinstance(sampler, SourceSampler):
        programs.append(sampler.program(task.acts))
    return checks.is_traced([program.consts for program in programs])
