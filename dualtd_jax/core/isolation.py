"""Calling users' code so that it means the same on every path and in both precisions."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dualtd_jax.core.programs import afresh, is_ours, is_tracing, trace

_KEEP_A_MASK = "broadcast_in_dim", "convert_element_type", "reshape", "squeeze"
_tracing = threading.RLock()


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, by way of its JAX program with two changes.

    The program holds copies of its NumPy arrays. While compiled code holds an array, JAX (0.10 to
    0.12) reuses its conversion even after `enable_x64` has changed, and sweeps use both precisions.

    A product with a boolean mask is 0 where the mask is false, even beside NaN. XLA makes it so at
    only some shapes, so that `vmap` or a kernel would change the result.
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
    """The new program, and which of its results are masks, given which of its inputs are."""
    steps, masks = [], set(map(id, compress(program.jaxpr.invars, are_masks)))

    def is_mask(atom: Any) -> bool:
        return id(atom) in masks or atom.aval.dtype == bool

    for step in program.jaxpr.eqns:
        name, operands = step.primitive.name, list(map(_copied, step.invars))
        if name in _KEEP_A_MASK and is_mask(operands[0]):
            masks.add(id(step.outvars[0]))
        elif name == "mul" and any(map(is_mask, operands)):
            operands.sort(key=is_mask)
            (call,) = trace(_masked, *(x.aval for x in operands)).jaxpr.eqns
            step = call.replace(outvars=step.outvars)
        elif name == "jit":
            inner, results = _rewritten(step.params["jaxpr"], list(map(is_mask, step.invars)))
            masks.update(map(id, compress(step.outvars, results)))
            step = step.replace(params=step.params | {"jaxpr": inner})
        else:
            step = step.replace(params={key: _copied(x) for key, x in step.params.items()})
        steps.append(step.replace(invars=operands))
    jaxpr, constants = program.jaxpr.replace(eqns=steps), list(map(_copied, program.consts))
    return core.ClosedJaxpr(jaxpr, constants), list(map(is_mask, jaxpr.outvars))


def _copied(part: Any) -> Any:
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
