"""Helpers for JAX and XLA: devices, precision, host callbacks and control over fusion."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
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


def cpu_devices() -> list[Any]:
    """This process's CPU devices or, if JAX has been started without them, its default one."""
    try:
        return local_devices() if on_cpu() else jax.local_devices(backend="cpu")
    except RuntimeError:
        return [default_device()]


def on_device(device: Any) -> AbstractContextManager[object]:
    """Like `jax.default_device`, which would compile everything again even for the default."""
    return nullcontext() if device == default_device() else jax.default_device(device)


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def full_precision() -> AbstractContextManager[Any]:
    """Keep a GPU from rounding matrix products to TF32, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def can_fill_on_host() -> bool:
    return buffer_callback is not None


def fill_on_host(function: Callable[..., None], results: PyTree, *args: object) -> PyTree:
    """Call `function(results, *args)` on NumPy arrays, to fill in `results`, given their shapes.

    Under `vmap`, the calls run one after another.
    """

    def callback(context: object, *buffers: PyTree) -> None:
        function(*jax.tree.map(np.asarray, buffers))

    def in_place(*args: object) -> PyTree:
        """`pure_callback` can deadlock on a CPU, as it copies on the threads that wait for it."""
        return buffer_callback(callback, results, vmap_method="sequential")(*args)

    by_copying = partial(_by_copying, function, results)
    if buffer_callback is None:
        return by_copying(*args)
    return lax.platform_dependent(*args, cpu=in_place, default=by_copying)


def on_host(function: Callable[..., np.ndarray], like: jax.Array, *args: object) -> jax.Array:
    """Call a NumPy function from JAX. The result has the shape and dtype of `like`."""

    def fill(out: np.ndarray, *args: object) -> None:
        out[...] = function(*args)

    return fill_on_host(fill, jax.ShapeDtypeStruct(like.shape, like.dtype), *args)


def _by_copying(function: Callable[..., None], results: PyTree, *args: object) -> PyTree:
    """Call `function` through `pure_callback`, with 64-bit numbers passed as pairs of words.

    The callback's thread does not see a scoped `enable_x64`, so it would round them.
    """

    def pack(array: A) -> A:
        return array[..., None].view(np.uint32) if array.dtype.itemsize == 8 else array

    def unpack(words: A, like: jax.ShapeDtypeStruct) -> A:
        return words.view(like.dtype)[..., 0] if like.dtype.itemsize == 8 else words

    def call(*words: PyTree) -> PyTree:
        filled = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), results)
        function(filled, *jax.tree.map(unpack, jax.tree.map(np.array, words), given))
        return jax.tree.map(pack, filled)

    args = jax.tree.map(jnp.asarray, args)
    given, results = jax.eval_shape(lambda *both: both, args, results)
    packed = jax.eval_shape(partial(jax.tree.map, pack), results)
    words = jax.pure_callback(call, packed, *jax.tree.map(pack, args), vmap_method="sequential")
    return jax.tree.map(unpack, words, results)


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
