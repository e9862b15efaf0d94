"""Float64 within a float32 trace.

`jax.enable_x64` alone will not do there, because JAX differentiates, batches and lowers a
computation after the block has ended. A primitive enters the block again for each of these.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dualtd_jax import checks

T = TypeVar("T")
Flat = Callable[..., list[jax.Array]]

_call = core.Primitive("call_with_x64")
_call.multiple_results = True


def call_with_x64(function: Callable[[], T]) -> T:
    """`function()`, which may close over traced numbers. It must return no 64-bit arrays."""
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, traced = closed.jaxpr, list(map(checks.is_traced, closed.consts))
    fixed = _without(closed.consts, traced)

    def run(*operands: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, _filled(fixed, operands))

    results = _call.bind(*_only(closed.consts, traced), run=run, avals=tuple(closed.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _only(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, is_chosen in zip(items, chosen, strict=True) if is_chosen]


def _without(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The items, with None in the chosen places."""
    return [None if is_chosen else item for item, is_chosen in zip(items, chosen, strict=True)]


def _filled(items: Sequence[Any], missing: Sequence[Any]) -> list[Any]:
    """The items, with the next of `missing` in place of each None."""
    rest = iter(missing)
    return [next(rest) if item is None else item for item in items]


@_call.def_abstract_eval
def _shapes(*operands: Any, run: Flat, avals: Any) -> Any:
    return avals


@_call.def_impl
def _evaluate(*operands: jax.Array, run: Flat, avals: Any) -> list[jax.Array]:
    with jax.enable_x64(True):
        return run(*operands)


@partial(mlir.register_lowering, _call)
def _lower(context: Any, *operands: Any, run: Flat, avals: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _batch(operands: Any, axes: Any, *, run: Flat, avals: Any) -> tuple[Any, list[int]]:
    return call_with_x64(lambda: jax.vmap(run, tuple(axes))(*operands)), [0] * len(avals)


def _jvp(operands: Any, tangents: Any, *, run: Flat, avals: Any) -> tuple[Any, Any]:
    varies = [type(tangent) is not ad.Zero for tangent in tangents]
    real = [jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals]

    def of_varying(*varying: jax.Array) -> list[jax.Array]:
        return _only(run(*_filled(_without(operands, varies), varying)), real)

    given = _only(operands, varies), _only(tangents, varies)
    slopes = call_with_x64(lambda: jax.jvp(of_varying, *given)[1])
    zeros = _without([ad.Zero(aval.to_tangent_aval()) for aval in avals], real)
    return _call.bind(*operands, run=run, avals=avals), _filled(zeros, slopes)


def _transpose(cotangents: Any, *operands: Any, run: Flat, avals: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))

    def pull_back() -> Any:
        zeros = [ad.zeros_like_aval(operand.aval) for operand in _only(operands, linear)]
        _, backward = jax.vjp(lambda *x: run(*_filled(_without(operands, linear), x)), *zeros)
        return backward(list(map(ad.instantiate_zeros, cotangents)))

    found = iter(call_with_x64(pull_back))
    return [next(found) if is_linear else None for is_linear in linear]


batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
