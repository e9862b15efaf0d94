"""Pytrees that keep NumPy arrays on the host, for use in either precision.

While a traced function holds an array, JAX (0.10 to 0.12) remembers its conversion by the array's
identity, and reuses it after `enable_x64` has changed. So we give JAX only new views and copies.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core.snapshots import snapshot

STATIC = {"static": True}  # metadata for a dataclass field that is structure rather than data
# Metadata for a descriptive field that JAX does not see. Changing it never causes recompilation,
# and the copies that JAX makes have the field's default value.
UNSEEN = {"unseen": True}

T = TypeVar("T")


def register(cls: type[T]) -> type[T]:
    """Like `jax.tree_util.register_dataclass`, but each flattening makes new array views."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata == STATIC]
    numeric = [field.name for field in fields if field.metadata not in (STATIC, UNSEEN)]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = jax.tree.map(_view, [getattr(node, name) for name in numeric])
        keys = map(jax.tree_util.GetAttrKey, numeric)
        structure = tuple(getattr(node, name) for name in static)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: Iterable[object], children: Iterable[object]) -> T:
        values = *children, *map(snapshot, structure)
        return cls(**dict(zip(numeric + static, values, strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def in_current_precision(leaf: ArrayLike) -> jax.Array:
    """Convert to a JAX array whose floats follow the current `enable_x64` setting."""
    array = jnp.asarray(leaf)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _view(leaf: object) -> object:
    return leaf.view() if type(leaf) is np.ndarray else leaf
