"""Feature vectors, dense or sparse, so that one rule serves features and tables alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.types import Array, Flag, Index, PyTree, Scalar

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """A vector with a few non-zero entries, such as the one-hot features of a table.

    It can be scaled, added and subtracted. Adding a dense array gives a dense array.
    """

    size: int = field(metadata={"static": True})
    entries: tuple[tuple[Index, Any], ...]  # (index, coefficient); equal indices add up
    distinct: bool = field(default=False, metadata={"static": True})  # whether none are equal

    __array_ufunc__ = None  # NumPy scalars then defer to the methods below

    @classmethod
    def unit(cls, size: int, index: Index) -> "Sparse":
        """The one-hot vector with a 1 at `index`."""
        return cls(size, ((index, 1.0),))

    def dense(self) -> jax.Array:
        places = jnp.arange(self.size, dtype=jnp.uint32)
        first, *rest = (
            value * (places == _unsigned(index)).astype(float) for index, value in self.entries
        )
        return sum(rest, first)

    def __mul__(self, factor: Scalar) -> "Sparse | jax.Array":
        if jnp.ndim(factor):
            return self.dense() * factor
        entries = tuple((index, value * factor) for index, value in self.entries)
        return Sparse(self.size, entries, self.distinct)

    def __add__(self, other: "Sparse | jax.Array") -> "Sparse | jax.Array":
        if isinstance(other, Sparse):
            return Sparse(self.size, self.entries + other.entries)
        return self.dense() + other

    def __neg__(self) -> "Sparse | jax.Array":
        return self * -1.0

    def __sub__(self, other: "Sparse | jax.Array") -> "Sparse | jax.Array":
        return self + -other

    def __rsub__(self, other: jax.Array) -> "Sparse | jax.Array":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Vector = Sparse | jax.Array


@dataclass(frozen=True)
class Scaled:
    """A trace that is `scale` times one that is stored elsewhere, plus a `recent` sparse vector.

    It can be scaled, and have that one vector added.
    """

    scale: Any
    recent: Any = None
    replaces: bool = False  # whether the stored trace counts as 0 where the recent vector is not

    __array_ufunc__ = None

    def __rmul__(self, factor: Scalar) -> "Scaled":
        return Scaled(factor * self.scale, self.recent and self.recent * factor, self.replaces)

    def __add__(self, recent: Sparse) -> "Scaled":
        return Scaled(self.scale, recent, self.replaces)


def without(trace: Any, features: Vector) -> Any:
    """The trace with zeros where the features, which are about to be added to it, are not 0."""
    if isinstance(trace, Scaled):
        return Scaled(trace.scale, replaces=True)
    return jnp.where(dense(features) == 0, trace, 0)


def dot(features: Vector, weights: jax.Array) -> jax.Array:
    """The inner product Σᵢ features[i] · weights[i], which is a row if the weights are a matrix."""
    if isinstance(features, Sparse):
        first, *rest = (value * row(weights, index) for index, value in features.entries)
        return sum(rest, first)
    # A GPU would round a batched matrix product to TF32.
    return (features.reshape(-1, *[1] * (weights.ndim - 1)) * weights).sum(0)


def dense(vector: Vector) -> jax.Array:
    return vector.dense() if isinstance(vector, Sparse) else vector


def length(vector: Vector) -> jax.Array:
    """The Euclidean norm, or an upper bound on it for a sparse vector with several entries."""
    if isinstance(vector, Sparse):
        return reduce(jnp.add, (jnp.abs(value) for _, value in vector.entries))
    return safe_root(dot(vector, vector))


def rows(table: Array, first: Index, count: int) -> jax.Array:
    """`table[first : first + count]`, for rows that are known to be in range."""
    return lax.dynamic_slice_in_dim(table, _unsigned(first), count)


def row(table: Array, index: Index) -> jax.Array:
    """`table[index]`, for an index that is known to be in range."""
    return lax.dynamic_index_in_dim(table, _unsigned(index), keepdims=False)


def with_row(table: jax.Array, index: Index, value: Scalar) -> jax.Array:
    """`table.at[index].set(value)`, for an index that is known to be in range."""
    return lax.dynamic_update_index_in_dim(table, value, _unsigned(index), 0)


def larger(first: jax.Array, second: jax.Array) -> jax.Array:
    """The maximum in one instruction, where `jnp.maximum` takes three. NaN in `second` is kept."""
    return lax.select(first > second, first, second)


def largest_size(*arrays: jax.Array) -> jax.Array:
    """The largest absolute entry of the arrays, or NaN if one is NaN. Gradients are stopped.

    Non-negative floats have the same order as their bit patterns, with NaN last, and integers
    compare in one instruction.
    """
    sizes = [jnp.abs(lax.stop_gradient(array)) for array in arrays]
    dtype = sizes[0].dtype
    bits = (lax.bitcast_convert_type(size, f"uint{8 * dtype.itemsize}").max() for size in sizes)
    return lax.bitcast_convert_type(reduce(jnp.maximum, bits), dtype)


def safe_root(square: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def when(condition: Flag, change: Callable[[T], T], value: T) -> T:
    """`change(value)` where `condition` holds, else `value`. A Python bool adds no operations."""
    if isinstance(condition, bool):
        return change(value) if condition else value
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(condition, new, old), change(value), value
    )


def flat_observation(observation: PyTree, size: int | None = None) -> jax.Array:
    """Flatten a pytree observation into one float vector, of length `size` if that is given."""
    point = jnp.concatenate([jnp.asarray(x, float).ravel() for x in jax.tree.leaves(observation)])
    if size is not None and len(point) != size:
        raise ValueError(f"the observation has {len(point)} numbers; pass one with {size}")
    return point


def _unsigned(index: Index) -> jax.Array:
    """Make an index unsigned, so that XLA clamps it at one end rather than at both."""
    return jnp.asarray(index).astype(jnp.uint32)
