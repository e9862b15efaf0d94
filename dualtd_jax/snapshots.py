"""Users' own objects as they are now, so that compiled code is reused only while they stay so.

JAX would know a plain object by its identity, and go on using its old numbers after a change.
"""

import copy
from types import ModuleType
from typing import Any

import jax
import numpy as np

_DEPTH = 4  # of objects within objects, which may refer to each other


def snapshot(tree: Any, depth: int = _DEPTH) -> Any:
    """A copy whose containers, plain objects and NumPy arrays are its own."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        if not depth or not _is_plain(leaf) or (clone := copy.copy(leaf)) is leaf:
            return leaf
        vars(clone).update(snapshot(vars(leaf), depth - 1))
        return clone

    return jax.tree.map(copied, tree)


def fingerprint(tree: Any, depth: int = _DEPTH) -> object:
    """Equal for trees with equal contents. Keep the tree alive: functions are known by `id`."""

    def known_by(leaf: Any) -> object:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.shape, leaf.dtype, leaf.tobytes()
        if isinstance(leaf, int | float | str):
            return type(leaf), leaf
        if depth and _is_plain(leaf):
            return type(leaf), fingerprint(vars(leaf), depth - 1)
        return id(leaf)

    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(known_by, leaves)


def _is_plain(leaf: Any) -> bool:
    opaque = callable(leaf) or isinstance(leaf, jax.Array | ModuleType)
    return hasattr(leaf, "__dict__") and not opaque
