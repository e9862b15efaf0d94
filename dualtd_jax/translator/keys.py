"""JAX's random keys of the default kind, threefry2x32, which give the same bits as in JAX.

A key is held as one uint64, so that slicing, selecting and branching treat it as any number. Draws
are JAX's own functions of the key's two words, inlined.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl as generator

from dualtd_jax.core.bits import threefry
from dualtd_jax.translator.arrays import Array, Position
from dualtd_jax.translator.code import UntranslatableError, Value
from dualtd_jax.translator.primitives import elementwise

if TYPE_CHECKING:
    from jax.core import ShapedArray

_PACKED, _WORD = np.dtype(np.uint64), np.dtype(np.uint32)


def is_key(array: object) -> bool:
    return str(getattr(array, "dtype", None)) == f"key<{generator.tag}>"


def as_held(aval: Any) -> Any:
    """The type that a kernel holds for an array of this type."""
    return aval.update(dtype=_PACKED) if is_key(aval) else aval


def packed(keys: jax.Array) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        words = np.asarray(jax.random.key_data(keys), _PACKED)
    return words[..., 0] | words[..., 1] << 32


def _wrap(out: ShapedArray, words: Array, **_: object) -> Array:
    def element(index: Position) -> Value:
        first, second = (words.code.convert(words[(*index, i)], _PACKED) for i in range(2))
        return first | second << 32

    return Array(words.code, out.shape, _PACKED, element, words.depth + 1)


def _unwrap(out: ShapedArray, keys: Array) -> Array:
    code, keys = keys.code, keys.for_reuse()

    def element(index: Position) -> Value:
        shift = code.convert(code.value(index[-1]), _PACKED) * 32
        return code.convert(keys[index[:-1]] >> shift, _WORD)

    return Array(code, out.shape, _WORD, element, 1)


def _hash(outs: list[ShapedArray], *operands: Array) -> list[Array]:
    def word(which: int, *words: Any) -> Any:
        return threefry(words[:2], words[2:])[which]

    return [elementwise(partial(word, i), out, *operands) for i, out in enumerate(outs)]


def _for_each(function: Callable[..., jax.Array], axes: int) -> Callable[..., jax.Array]:
    return jax.vmap(_for_each(function, axes - 1)) if axes else function


def _as_keys(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=generator.name)


def _seed(seeds: jax.Array, **_: object) -> jax.Array:
    return _as_keys(_for_each(generator.seed, seeds.ndim)(seeds))


def _split(keys: jax.Array, shape: tuple[int, ...], **_: object) -> jax.Array:
    split = _for_each(lambda words: generator.split(words, shape), keys.ndim)
    return _as_keys(split(jax.random.key_data(keys)))


def _fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    shape = np.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    fold_in = _for_each(generator.fold_in, len(shape))
    return _as_keys(fold_in(words, jnp.broadcast_to(numbers, shape)))


def _bits(
    keys: jax.Array, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **_: object
) -> jax.Array:
    if num_streams != 1:
        raise UntranslatableError("it uses random_bits with num_streams")
    draw = _for_each(lambda words: generator.random_bits(words, bit_width, shape), keys.ndim)
    return draw(jax.random.key_data(keys))


def _counters(shape: tuple[int, ...], **_: object) -> tuple[jax.Array, jax.Array]:
    """The high and low words of each entry's flat index. No kernel draws 2³² numbers at once."""
    high = low = jnp.zeros(shape, _WORD)
    for axis, size in enumerate(shape):
        low = low * size + lax.broadcasted_iota(_WORD, shape, axis)
    return high, low


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
    "threefry2x32": _hash,
}
EXPANSIONS: dict[str, Callable[..., Any]] = {
    "iota_2x32_shape": _counters,
    "random_bits": _bits,
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_split": _split,
}
