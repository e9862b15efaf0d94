"""Calling users' code so that it gives the same result on every back end and precision."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dualtd_jax.core.programs import afresh, is_ours, is_tracing, trace

_MASK_PRESERVING = "broadcast_in_dim", "convert_element_type", "reshape", "squeeze"
_tracing = threading.RLock()

T = TypeVar("T")


def isolated(function: Callable[..., T], *args: object) -> T:
    """Call `function(*args)` by tracing it to a jaxpr and making two changes to that.

    First, its NumPy arrays are replaced by copies. While compiled code holds an array, JAX (0.10 to
    0.12) reuses its conversion even after `enable_x64` has changed, and sweeps use both precisions.

    Second, a product with a boolean mask is 0 where the mask is false, even if the other factor is
    NaN. XLA does this at only some shapes, so `vmap` or a kernel would otherwise change the result.
    """
    if is_ours(function) or not is_tracing():
        return function(*args)
    with _tracing, jax.disable_jit(False):
        with afresh():
            program, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        program, _ = _rewritten(program)
    results = map(jnp.asarray, core.jaxpr_as_fun(program)())
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(
    program: core.ClosedJaxpr, are_masks: Sequence[bool] = ()
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """The changed jaxpr, and which of its outputs are masks, given which of its inputs are."""
    equations, masks = [], set(map(id, compress(program.jaxpr.invars, are_masks)))

    def is_mask(atom: core.Var | core.Literal) -> bool:
        return id(atom) in masks or getattr(atom.aval, "dtype", None) == np.bool_

    for equation in program.jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(_copied, equation.invars))
        if name in _MASK_PRESERVING and is_mask(operands[0]):
            masks.add(id(equation.outvars[0]))
        elif name == "mul" and any(map(is_mask, operands)):
            operands.sort(key=is_mask)
            (call,) = trace(_masked, *(x.aval for x in operands)).jaxpr.eqns
            equation = call.replace(outvars=equation.outvars)
        elif name == "jit":
            inner, results = _rewritten(
                equation.params["jaxpr"], list(map(is_mask, equation.invars))
            )
            masks.update(map(id, compress(equation.outvars, results)))
            equation = equation.replace(params=equation.params | {"jaxpr": inner})
        else:
            equation = equation.replace(
                params={key: _copied(x) for key, x in equation.params.items()}
            )
        equations.append(equation.replace(invars=operands))
    jaxpr, constants = program.jaxpr.replace(eqns=equations), list(map(_copied, program.consts))
    return core.ClosedJaxpr(jaxpr, constants), list(map(is_mask, jaxpr.outvars))


def _copied(part: object) -> Any:
    if isinstance(part, core.ClosedJaxpr):
        return _rewritten(part)[0]
    if type(part) is tuple:  # such as the branches of a `cond`
        return tuple(map(_copied, part))
    if isinstance(part, core.Literal):
        return core.Literal(_copied(part.val), part.aval)
    return part.copy() if isinstance(part, np.ndarray) else part


@jax.jit
def _masked(numbers: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask != 0, numbers, 0)
