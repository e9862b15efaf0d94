"""What we need of JAX and XLA beyond their defaults."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.scheduling_groups import xla_metadata_call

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


def fill_on_host(function: Callable[..., None], results: Any, *args: Any) -> Any:
    """Have `function(results, *args)` fill the results in, on NumPy views of a CPU's buffers.

    `pure_callback` can deadlock there: it copies on the threads that are waiting for it.
    """

    def callback(context: Any, *buffers: Any) -> None:
        function(*jax.tree.map(np.asarray, buffers))

    return buffer_callback(callback, results, vmap_method="sequential")(*args)


@jax.custom_jvp
def materialize(arrays: Any) -> Any:
    """Have XLA store `arrays`, all before any is used, where it would compute them for every use.

    JAX 0.10 drops `lax.optimization_barrier` before it decides that, but keeps a call.
    """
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
