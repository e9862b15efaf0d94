"""Pytrees that keep NumPy arrays on the host, for use in either precision.

While a traced function holds an array, JAX (0.10 to 0.12) remembers its conversion by the array's
identity, and reuses it after `enable_x64` has changed. So JAX is only shown new views and copies.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.snapshots import snapshot

STATIC = {"static": True}  # the metadata of a dataclass field that is structure, not numbers
# Of a field that only describes. Copies that JAX makes have its default, so it never recompiles.
UNSEEN = {"unseen": True}

T = TypeVar("T")


def register(cls: type[T]) -> type[T]:
    """`jax.tree_util.register_dataclass`, with new views of the arrays at every use."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata == STATIC]
    numeric = [field.name for field in fields if field.metadata not in (STATIC, UNSEEN)]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = jax.tree.map(_view, [getattr(node, name) for name in numeric])
        keys = map(jax.tree_util.GetAttrKey, numeric)
        structure = tuple(getattr(node, name) for name in static)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: Any, children: Any) -> T:
        values = *children, *map(snapshot, structure)
        return cls(**dict(zip(numeric + static, values, strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def in_current_precision(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _view(leaf: Any) -> Any:
    return leaf.view() if type(leaf) is np.ndarray else leaf
