"""What we need of JAX and XLA beyond their defaults."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _experimental(name: str, *modules: str) -> Any:
    """A name from the first of these modules of `jax.experimental` that has it, or else None."""
    for module in modules:
        with suppress(ImportError, AttributeError):
            return getattr(import_module(f"jax.experimental.{module}"), name)
    return None


# JAX may move or remove either. Each only makes something faster.
buffer_callback = _experimental("buffer_callback", "buffer_callback")
xla_metadata_call = _experimental("xla_metadata_call", "xla_metadata", "scheduling_groups")

# Whether the function being traced is for the translator. It is part of the key of JAX's caches.
translating = jax.make_user_context(False)


def default_device() -> Any:
    """Where JAX puts new computations."""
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


def fill_on_host(function: Callable[..., None], results: Any, *args: Any) -> Any:
    """Have `function(results, *args)` fill the results in, on NumPy views of a CPU's buffers.

    `pure_callback` can deadlock there: it copies on the threads that are waiting for it.
    """

    def callback(context: Any, *buffers: Any) -> None:
        function(*jax.tree.map(np.asarray, buffers))

    return buffer_callback(callback, results, vmap_method="sequential")(*args)


def on_host(function: Callable[..., np.ndarray], like: jax.Array, *args: Any) -> jax.Array:
    """`function(*args)`, with the shape and dtype of `like`. Under `vmap`, calls run in turn."""
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)

    def fill(out: np.ndarray, *args: Any) -> None:
        out[...] = function(*args)

    if buffer_callback is None:
        return _by_copying(function, result, args)
    return lax.platform_dependent(
        *args,
        cpu=partial(fill_on_host, fill, result),
        default=lambda *args: _by_copying(function, result, args),
    )


def _by_copying(function: Callable[..., np.ndarray], result: Any, args: Any) -> jax.Array:
    """Floats travel as words, since the callback's thread does not see a scoped `enable_x64`."""
    leaves, structure = jax.tree.flatten(args)
    dtypes = [leaf.dtype for leaf in leaves]

    def pack(array: Any) -> Any:
        return array[..., None].view(np.uint32) if array.dtype.kind == "f" else array

    def unpack(words: Any, dtype: Any) -> Any:
        return words.view(dtype)[..., 0] if dtype.kind == "f" else words

    def call(*words: Any) -> np.ndarray:
        args = jax.tree.unflatten(structure, map(unpack, map(np.asarray, words), dtypes))
        return pack(np.ascontiguousarray(function(*args), result.dtype))

    packed = [pack(jnp.asarray(leaf)) for leaf in leaves]
    words = jax.pure_callback(call, jax.eval_shape(pack, result), *packed, vmap_method="sequential")
    return unpack(words, result.dtype)


@jax.custom_jvp
def materialize(arrays: Any) -> Any:
    """Have XLA store `arrays`, all before any is used, where it would compute them for every use.

    JAX 0.10 drops `lax.optimization_barrier` before it decides that, but keeps a call.
    """
    if xla_metadata_call is None:
        return lax.optimization_barrier(arrays)
    return xla_metadata_call(_identity, inlineable="false")(arrays)


@materialize.defjvp
def _materialize_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return materialize(*primals), tangents[0]  # JAX cannot always transpose the call


def _identity(arrays: Any) -> Any:
    return arrays


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, across `vmap` too, so that a `cond` on it still skips work."""
    return flags.any()


@any_in_batch.def_vmap
def _any_in_whole_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False
