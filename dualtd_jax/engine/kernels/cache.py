"""Compiling a kernel once for each structure of its arguments, as `jax.jit` does."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jax.extend.backend import register_backend_cache

from dualtd_jax.translator.code import UntranslatableError

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    shape: tuple[int, ...]
    dtype: Any


def any_length(arrays: Any) -> Any:
    """Shapes without the length of the first axis, which a kernel then need not know."""
    return jax.tree.map(lambda array: Shape((1, *array.shape[1:]), array.dtype), arrays)


def once_per_structure(build: Callable[..., T]) -> Callable[..., T | None]:
    """`build(shapes, *options)` for a pytree of arrays, or None if it cannot be translated."""

    @lru_cache(256)
    def built(structure: Any, shapes: tuple[Shape, ...], x64: bool, *options: Hashable) -> T | None:
        try:
            return build(structure.unflatten(shapes), *options)
        except (UntranslatableError, RecursionError) as error:  # of hundreds of nested views
            logging.getLogger("dualtd_jax").info("A learner runs through scan, as %s.", error)
            return None

    def for_arrays(arrays: Any, *options: Hashable) -> T | None:
        leaves, structure = jax.tree.flatten(arrays)
        shapes = tuple(Shape(leaf.shape, leaf.dtype) for leaf in leaves)
        return built(structure, shapes, jax.enable_x64.value, *options)

    register_backend_cache(built, build.__name__)  # for jax.clear_caches
    return for_arrays
