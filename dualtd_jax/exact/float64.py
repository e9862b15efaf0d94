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

from dualtd_jax.core import checks

T = TypeVar("T")
Flat = Callable[..., list[jax.Array]]

_call = core.Primitive("call_with_x64")
_call.multiple_results = True


def call_with_x64(function: Callable[[], T]) -> T:
    """`function()`, which may close over traced numbers. It must return no 64-bit arrays."""
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        traced = list(map(checks.is_traced, closed.consts))
        operands = _only(closed.consts, traced)

        def run(*operands: jax.Array) -> list[jax.Array]:
            consts = _filled(_without(closed.consts, traced), operands)
            return jax.core.eval_jaxpr(closed.jaxpr, consts)

        program = jax.make_jaxpr(run)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), _call.bind(*operands, program=program))


def _only(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, is_chosen in zip(items, chosen, strict=True) if is_chosen]


def _without(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The items, with None in the chosen places."""
    return [None if is_chosen else item for item, is_chosen in zip(items, chosen, strict=True)]


def _filled(items: Sequence[Any], missing: Sequence[Any]) -> list[Any]:
    """The items, with the next of `missing` in place of each None."""
    rest = iter(missing)
    return [next(rest) if item is None else item for item in items]


def _arrays(numbers: Sequence[Any]) -> list[jax.Array]:
    """A Python number must get its type before float64 is the default."""
    return list(map(jnp.asarray, numbers))


@_call.def_abstract_eval
def _shapes(*operands: Any, program: core.ClosedJaxpr) -> Any:
    return program.out_avals


@_call.def_impl
def _evaluate(*operands: Any, program: core.ClosedJaxpr) -> list[jax.Array]:
    arrays = _arrays(operands)
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(program)(*arrays)


@partial(mlir.register_lowering, _call)
def _lower(context: Any, *operands: Any, program: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(core.jaxpr_as_fun(program), multiple_results=True)(context, *operands)


def _batch(operands: Any, axes: Any, *, program: core.ClosedJaxpr) -> tuple[Any, list[int]]:
    mapped = partial(jax.vmap(core.jaxpr_as_fun(program), tuple(axes)), *_arrays(operands))
    return call_with_x64(mapped), [0] * len(program.out_avals)


def _of_some(program: core.ClosedJaxpr, operands: Any, chosen: Sequence[bool]) -> Flat:
    """The program as a function of the chosen operands."""
    others = [x if x is None else jnp.asarray(x) for x in _without(operands, chosen)]
    return lambda *given: core.jaxpr_as_fun(program)(*_filled(others, given))


def _jvp(operands: Any, tangents: Any, *, program: core.ClosedJaxpr) -> tuple[Any, Any]:
    varies = [type(tangent) is not ad.Zero for tangent in tangents]
    real = [jnp.issubdtype(aval.dtype, jnp.floating) for aval in program.out_avals]
    function = _of_some(program, operands, varies)
    point, direction = (_arrays(_only(x, varies)) for x in (operands, tangents))
    slopes = call_with_x64(lambda: _only(jax.jvp(function, point, direction)[1], real))
    zeros = _without([ad.Zero(aval.to_tangent_aval()) for aval in program.out_avals], real)
    return _call.bind(*operands, program=program), _filled(zeros, slopes)


def _transpose(cotangents: Any, *operands: Any, program: core.ClosedJaxpr) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    function = _of_some(program, operands, linear)
    zeros = [ad.zeros_like_aval(operand.aval) for operand in _only(operands, linear)]
    given = _arrays(list(map(ad.instantiate_zeros, cotangents)))
    found = iter(call_with_x64(lambda: jax.vjp(function, *zeros)[1](given)))
    return [next(found) if is_linear else None for is_linear in linear]


batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
