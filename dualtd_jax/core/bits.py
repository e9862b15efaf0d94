"""Counter-based random bits, which are a pure function of a key and a counter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.types import Array, Index

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)

Word = jax.Array | np.uint32
Words = tuple[jax.Array, jax.Array]
NO_BITS: Any = np.uint32(0), np.uint32(0)  # for tracing, and where a run has no seed


def key_words(key: Array) -> jax.Array:
    """Hash a JAX key of any kind to two uint32 words, (2,).

    Hashing makes our random bits independent of any other use of the same key.
    """
    data = jax.random.key_data(key)
    return jnp.stack(threefry((data[0], data[1]), (~data[-2], ~data[-1])))


def one_key(key: Array) -> jax.Array:
    """Check that `key` is a single JAX key, and return its `key_words`, (2,)."""
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and len(shape) == 1):
        raise ValueError(
            f"key is a {type(key).__name__} of shape {shape}; pass one key, "
            "jax.random.key(seed), and use jax.vmap for more"
        )
    return key_words(key)


def seed_words(seeds: np.ndarray) -> np.ndarray:
    """The `key_words` of `jax.random.key(seed)` for each seed, (seeds, 2)."""
    return np.asarray(_seed_words(seeds.astype(np.uint32)))


_seed_words = jax.jit(jax.vmap(lambda seed: key_words(jax.random.key(seed))))


def uniform(bits: Words, index: Index) -> jax.Array:
    """A number in (0, 1) for each index, independent of those for other bits or other indices."""
    if isinstance(index, tuple) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise ValueError(
            f"uniform's index is {index!r}; pass a whole number, or jnp.arange(n) for n draws"
        )
    word, _ = threefry(bits, (jnp.asarray(index).astype(jnp.uint32), np.uint32(0)))
    # These midpoints are exact in both precisions, and their logarithms are finite.
    return ((word >> 9).astype(float) + 0.5) * 2.0**-23


def as_key(bits: Words) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack(bits), impl="threefry2x32")


def threefry(key: Words, counter: tuple[Word, Word]) -> Words:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), the generator behind `jax.random`.

    On the CPU, JAX's version loops over the rounds with its state in memory. Unrolling the rounds
    keeps the state in registers.
    """
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = counter[0] + schedule[0], counter[1] + schedule[1]
    for finished in range(1, 21):
        rotation = _ROTATIONS[(finished - 1) % 8]
        left = left + right
        right = (right << rotation | right >> (32 - rotation)) ^ left
        if finished % 4 == 0:
            injection = finished // 4
            left = left + schedule[injection % 3]
            right = right + schedule[(injection + 1) % 3] + injection
    return left, right
