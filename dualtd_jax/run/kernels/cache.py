"""Compiling a kernel once for each structure of its arguments, as `jax.jit` does."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TypeVar

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.tree_util import PyTreeDef

from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.adapter import as_given
from dualtd_jax.run.task import Task
from dualtd_jax.sources.samplers import SourceSampler
from dualtd_jax.translator.code import UntranslatableError
from dualtd_jax.translator.native import Function

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    shape: tuple[int, ...]
    dtype: np.dtype


def any_length(arrays: PyTree) -> PyTree:
    """Shapes without the length of the first axis, which a kernel then need not know."""
    return jax.tree.map(lambda array: Shape((1, *array.shape[1:]), array.dtype), arrays)


def stand_ins(arrays: PyTree) -> PyTree:
    """For arrays that may be traced, NumPy arrays of the same shapes that take no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(), x.shape), arrays)


def structure_of(arrays: PyTree) -> tuple[PyTreeDef, tuple[Shape, ...]]:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, tuple(Shape(leaf.shape, leaf.dtype) for leaf in leaves)


def once_per_structure(build: Callable[..., T]) -> Callable[..., T | None]:
    """`build(shapes, *options)` for a pytree of arrays, or None and a warning if that fails."""

    @lru_cache(256)
    def built(
        structure: PyTreeDef, shapes: tuple[Shape, ...], flags: Hashable, *options: Hashable
    ) -> T | None:
        arguments = structure.unflatten(shapes)
        try:
            return build(arguments, *options)
        except Exception as error:  # a fault in the step itself will be raised by the scan
            fall_back(arguments, _reason(error))
        return None

    def for_arrays(arrays: PyTree, *options: Hashable) -> T | None:
        flags = jax.enable_x64.value, jax.threefry_partitionable.value
        return built(*structure_of(arrays), flags, *options)

    register_backend_cache(built, build.__name__)  # for jax.clear_caches
    return for_arrays


def have_compiled(task: Task, *functions: Function) -> bool:
    """Wait for the compiler. If it failed, say so."""
    for error in filter(None, (function.failure() for function in functions)):
        fall_back(task, _reason(error))
        return False
    return True


def fall_back(arguments: PyTree, reason: str) -> None:
    """Say that the learner of the task among `arguments` gets no kernel."""
    parts = jax.tree.leaves(arguments, lambda x: isinstance(x, Task | SourceSampler))
    code = [x.source for x in parts if isinstance(x, SourceSampler)]
    for task in [x for x in parts if isinstance(x, Task)][:1]:  # Later ones have no learner.
        code += task.learner.user_code().values()
    names = (getattr(x, "__name__", type(x).__name__) for x in map(as_given, code))
    who = f"A learner with {' and '.join(names)}" if code else "A learner"
    warn_once(f"{who} runs as a scan, which is slower than a kernel, as {reason}.")


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


register_backend_cache(warn_once, "warn_once")


def _reason(error: BaseException) -> str:
    """The translator notes in each error the operation that it was writing. JAX adds notes too."""
    operation = next(filter(str.isidentifier, getattr(error, "__notes__", ())), "it")
    if not isinstance(error, UntranslatableError):
        return f"compiling {operation} failed with {error!r}"
    return str(error) if operation in str(error) else f"{error}, in {operation}"
