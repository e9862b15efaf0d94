"""Helpers for JAX and XLA: devices, precision, host callbacks and control over fusion."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core.types import PyTree

A = TypeVar("A", np.ndarray, jax.Array)
T = TypeVar("T")


def _experimental(name: str, *modules: str) -> Any:
    """Import `name` from the first of these `jax.experimental` modules that has it, else None."""
    for module in modules:
        with suppress(ImportError, AttributeError):
            return getattr(import_module(f"jax.experimental.{module}"), name)
    return None


# JAX may move or remove these. Both are only optimisations, so we can do without them.
buffer_callback = _experimental("buffer_callback", "buffer_callback")
xla_metadata_call = _experimental("xla_metadata_call", "xla_metadata", "scheduling_groups")

# Whether the function being traced is for the translator. It is part of the key of JAX's caches.
translating = jax.make_user_context(False)


def default_device() -> Any:
    """The device on which JAX runs new computations."""
    return local_devices()[0]


def local_devices() -> list[Any]:
    """This process's devices of the default kind, or the one that the user has chosen."""
    chosen = jax.default_device.value  # a device, a platform's name or None
    return [chosen] if hasattr(chosen, "client") else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def full_precision() -> AbstractContextManager[Any]:
    """Keep a GPU from rounding matrix products to TF32, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def can_fill_on_host() -> bool:
    return buffer_callback is not None


def fill_on_host(function: Callable[..., None], results: PyTree, *args: object) -> PyTree:
    """Call `function(results, *args)` on NumPy views of CPU buffers, to fill in `results`.

    `pure_callback` can deadlock on a CPU, because it copies on the threads that wait for it.
    """

    def callback(context: object, *buffers: PyTree) -> None:
        function(*jax.tree.map(np.asarray, buffers))

    return buffer_callback(callback, results, vmap_method="sequential")(*args)


def on_host(function: Callable[..., np.ndarray], like: jax.Array, *args: object) -> jax.Array:
    """Call a NumPy function from JAX. The result has the shape and dtype of `like`.

    Under `vmap`, the calls run one after another.
    """
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)

    def fill(out: np.ndarray, *args: object) -> None:
        out[...] = function(*args)

    if buffer_callback is None:
        return _by_copying(function, result, args)
    return lax.platform_dependent(
        *args,
        cpu=partial(fill_on_host, fill, result),
        default=lambda *args: _by_copying(function, result, args),
    )


def _by_copying(
    function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, args: tuple[object, ...]
) -> jax.Array:
    """Call `function` through `pure_callback`, with floats passed as uint32 words.

    The callback's thread does not see a scoped `enable_x64`, so it would round float64 values.
    """
    leaves, structure = jax.tree.flatten(args)
    dtypes = [leaf.dtype for leaf in leaves]

    def pack(array: A) -> A:
        return array[..., None].view(np.uint32) if array.dtype.kind == "f" else array

    def unpack(words: A, dtype: np.dtype) -> A:
        return words.view(dtype)[..., 0] if dtype.kind == "f" else words

    def call(*words: jax.Array) -> np.ndarray:
        args = jax.tree.unflatten(structure, map(unpack, map(np.asarray, words), dtypes))
        return pack(np.ascontiguousarray(function(*args), result.dtype))

    packed = [pack(jnp.asarray(leaf)) for leaf in leaves]
    words = jax.pure_callback(call, jax.eval_shape(pack, result), *packed, vmap_method="sequential")
    return unpack(words, result.dtype)


@jax.custom_jvp
def materialize(arrays: T) -> T:
    """Make XLA store all of `arrays` before any is used, rather than recompute them at each use.

    JAX 0.10 drops `lax.optimization_barrier` before it decides what to fuse, but it keeps a call.
    """
    if xla_metadata_call is None:
        return lax.optimization_barrier(arrays)
    return xla_metadata_call(_identity, inlineable="false")(arrays)


@materialize.defjvp
def _materialize_jvp(primals: tuple[T], tangents: tuple[T]) -> tuple[T, T]:
    return materialize(*primals), tangents[0]  # JAX cannot always transpose the call


def _identity(arrays: T) -> T:
    return arrays


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, across `vmap` too, so that a `cond` on it still skips work."""
    return flags.any()


@any_in_batch.def_vmap
def _any_in_whole_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False
