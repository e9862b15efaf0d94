"""Calling NumPy code from a JAX computation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.xla import fill_on_host


def on_host(function: Callable[..., np.ndarray], like: jax.Array, *args: Any) -> jax.Array:
    """`function(*args)`, with the shape and dtype of `like`. Under `vmap`, calls run in turn."""
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)

    def fill(out: np.ndarray, *args: Any) -> None:
        out[...] = function(*args)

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
