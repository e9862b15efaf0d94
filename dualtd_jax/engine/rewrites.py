"""Operations restated in simpler ones, which XLA can vectorise over lanes and fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LARGEST_SPELLED_PRODUCT = 256


def rewrite(equation: Any, in_lanes: bool) -> Callable[..., jax.Array] | None:
    """A function that does what the jaxpr's `equation` does, or None if it is best left alone."""
    name, params = equation.primitive.name, equation.params
    shapes = [atom.aval.shape for atom in equation.invars]
    if name == "dot_general":
        contracted, batched = params["dimension_numbers"]
        small = all(atom.aval.size <= _LARGEST_SPELLED_PRODUCT for atom in equation.invars)
        by_vector = min(map(len, shapes)) == 1
        if len(contracted[0]) == 1 and not batched[0] and (in_lanes or small or by_vector):
            return partial(_product, contracted[0][0], contracted[1][0], equation.outvars[0].aval)
    if name in ("scatter", "scatter-add") and shapes[1] == (1,):
        numbers = params["dimension_numbers"]
        if numbers.scatter_dims_to_operand_dims == (0,) and shapes[2] == shapes[0][1:]:
            return partial(_write_row, name == "scatter-add", params["mode"])
    return None


def _product(
    left_axis: int, right_axis: int, result: Any, left: jax.Array, right: jax.Array
) -> jax.Array:
    # `left` keeps its order of axes, so that a matrix is read along its rows.
    right = jnp.moveaxis(right, right_axis, 0)
    shape = left.shape + right.shape[1:]
    right_axes = (left_axis, *range(left.ndim, len(shape)))
    left = lax.broadcast_in_dim(left.astype(result.dtype), shape, range(left.ndim))
    right = lax.broadcast_in_dim(right.astype(result.dtype), shape, right_axes)
    return (left * right).sum(left_axis, result.dtype)


def _write_row(
    add: bool, mode: Any, table: jax.Array, index: jax.Array, new: jax.Array
) -> jax.Array:
    """`table.at[index].set(new)` or `.add(new)`, for one index."""
    index = index[0]
    old = lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
    new = old + new if add else new
    if mode != lax.GatherScatterMode.CLIP:
        new = jnp.where((index >= 0) & (index < len(table)), new, old)
    return lax.dynamic_update_index_in_dim(table, new, index, 0, allow_negative_indices=False)
