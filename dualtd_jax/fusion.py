"""Making XLA compile a loop for the CPU as one kernel.

Left alone, XLA dispatches each operation of each step, which costs a hundred times the
arithmetic. A call marked as small becomes a single native function instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.extend import core

ELEMENTWISE = frozenset(
    """abs add add_any and ceil clamp convert_element_type copy cos div eq exp expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square
    stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
# With JAX 0.10, a sort, a scatter or a library call inside a kernel aborts the process.
_FUSABLE = ELEMENTWISE | frozenset(
    """broadcast_in_dim concatenate cond custom_jvp_call custom_vmap_call dot_general dynamic_slice
    dynamic_update_slice gather iota jit optimization_barrier pad reduce_and reduce_max reduce_min
    reduce_or reduce_sum reshape rev scan slice split squeeze stack transpose unstack while
    xla_metadata_call""".split()  # noqa: SIM905
)
_LARGEST_REDUCTION = 2048  # XLA hands much larger ones to a library


def on_cpu() -> bool:
    """Whether JAX puts new computations on the CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled as one CPU kernel if all its operations allow that.

    Wrap a loop's body as well as the loop: JAX 0.12 declines a body with many operations.
    """

    def call(*args: Any) -> Any:
        closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
        run = partial(jax.core.eval_jaxpr, closed.jaxpr)
        operands = list(closed.consts), *jax.tree.leaves(args)
        if _is_fusable(closed.jaxpr):
            # JAX 0.10 aborts on a kernel with an unused argument. The inner call uses them all,
            # and the barrier keeps XLA from replacing one with a constant.
            run = xla_metadata_call(run, inlineable="false")
            run = xla_metadata_call(run, xla_cpu_small_call="true", inlineable="false")
            operands = jax.lax.optimization_barrier(operands)
        return jax.tree.unflatten(jax.tree.structure(result), run(*operands))

    return call


@jax.custom_jvp
def materialize(arrays: Any) -> Any:
    """Have XLA store `arrays`, all before any is used, where it would compute them for every use.

    JAX 0.10 drops `lax.optimization_barrier` before it decides that, but keeps a call.
    """
    return xla_metadata_call(_identity, inlineable="false")(arrays)


@materialize.defjvp
def _materialize_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return materialize(*primals), tangents[0]  # JAX cannot always transpose the call


def _identity(arrays: Any) -> Any:
    return arrays


def _is_fusable(jaxpr: core.Jaxpr) -> bool:
    return all(
        equation.primitive.name in _FUSABLE
        and not _goes_to_library(equation)
        and all(map(_is_fusable, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _goes_to_library(equation: core.JaxprEqn) -> bool:
    operands: list[Any] = [atom.aval for atom in equation.invars]
    if equation.primitive.name == "dot_general":
        return min(operand.ndim for operand in operands) > 1
    return equation.primitive.name.startswith("reduce_") and operands[0].size > _LARGEST_REDUCTION


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, across `vmap` too, so that a `cond` on it still skips work."""
    return flags.any()


@any_in_batch.def_vmap
def _any_in_whole_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False
