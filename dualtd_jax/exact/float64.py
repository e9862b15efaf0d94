"""Computing in float64 inside a float32 trace.

`jax.enable_x64` alone is not enough there, because JAX differentiates, batches and lowers a
computation after the `with` block has ended. We define a primitive whose rules re-enter the block.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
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
    """Call `function()` in x64 mode. It may close over tracers, but must return 32-bit arrays."""
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        traced = list(map(checks.is_traced, closed.consts))
        operands = list(compress(closed.consts, traced))

        def run(*operands: jax.Array) -> list[jax.Array]:
            consts = _filled(_without(closed.consts, traced), operands)
            return jax.core.eval_jaxpr(closed.jaxpr, consts)

        program = jax.make_jaxpr(run)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), _call.bind(*operands, program=program))


def _without(items: Sequence[T], chosen: Sequence[bool]) -> list[T | None]:
    """The items, with None in the chosen places."""
    return [None if is_chosen else item for item, is_chosen in zip(items, chosen, strict=True)]


def _filled(items: Iterable[object], missing: Iterable[object]) -> list[Any]:
    """The items, with the next of `missing` in place of each None."""
    rest = iter(missing)
    return [next(rest) if item is None else item for item in items]


def _arrays(numbers: Iterable[object]) -> list[jax.Array]:
    """Convert to arrays now, so that Python numbers get their dtype before x64 is enabled."""
    return list(map(jnp.asarray, numbers))


@_call.def_abstract_eval
def _shapes(*operands: object, program: core.ClosedJaxpr) -> Any:
    return program.out_avals


@_call.def_impl
def _evaluate(*operands: jax.Array, program: core.ClosedJaxpr) -> list[jax.Array]:
    arrays = _arrays(operands)
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(program)(*arrays)


@partial(mlir.register_lowering, _call)
def _lower(
    context: "mlir.LoweringRuleContext", *operands: object, program: core.ClosedJaxpr
) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(core.jaxpr_as_fun(program), multiple_results=True)(context, *operands)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, program: core.ClosedJaxpr
) -> tuple[list[jax.Array], list[int]]:
    mapped = partial(jax.vmap(core.jaxpr_as_fun(program), tuple(axes)), *_arrays(operands))
    return call_with_x64(mapped), [0] * len(program.out_avals)


def _partially_applied(
    program: core.ClosedJaxpr, operands: Sequence[object], chosen: Sequence[bool]
) -> Flat:
    """The program as a function of the `chosen` operands, with the others held fixed."""
    others = [x if x is None else jnp.asarray(x) for x in _without(operands, chosen)]
    return lambda *given: core.jaxpr_as_fun(program)(*_filled(others, given))


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], *, program: core.ClosedJaxpr
) -> tuple[Any, Any]:
    varies = [type(tangent) is not ad.Zero for tangent in tangents]
    real = [jnp.issubdtype(aval.dtype, jnp.floating) for aval in program.out_avals]
    function = _partially_applied(program, operands, varies)
    point, direction = (_arrays(compress(x, varies)) for x in (operands, tangents))
    output_tangents = call_with_x64(
        lambda: [*compress(jax.jvp(function, point, direction)[1], real)]
    )
    zeros = _without([ad.Zero(aval.to_tangent_aval()) for aval in program.out_avals], real)
    return _call.bind(*operands, program=program), _filled(zeros, output_tangents)


def _transpose(
    cotangents: Sequence[jax.Array], *operands: "ad.UndefinedPrimal", program: core.ClosedJaxpr
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    function = _partially_applied(program, operands, linear)
    zeros = [ad.zeros_like_aval(operand.aval) for operand in compress(operands, linear)]
    given = _arrays(map(ad.instantiate_zeros, cotangents))
    found = iter(call_with_x64(lambda: jax.vjp(function, *zeros)[1](given)))
    return [next(found) if is_linear else None for is_linear in linear]


batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
