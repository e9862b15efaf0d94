"""A learner's own randomness, derived from the two words of a run's seed.

A rule's generator is a 64-bit counter that starts at a random place, and each step's bits are a
hash of it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Word, Words, as_key, threefry

# These counters set each use of a run's seed apart from the others.
_FOR_RULES, _FOR_PARAMETERS = np.uint32(0xFFFFFFFE), np.uint32(0xFFFFFFFD)


def parameters_key(seed: Words) -> jax.Array:
    """The JAX key from which a network draws its first parameters."""
    return as_key(_hashed(seed, np.uint32(0), _FOR_PARAMETERS))


def first_counter(seed: Words, streams: tuple[int, ...]) -> Words:
    """The generator's first state for a run, or one for each of its parallel streams."""
    stream = jnp.arange(math.prod(streams), dtype=jnp.uint32).reshape(streams)
    return _hashed(seed, stream, _FOR_RULES)


def next_counter(counter: Words) -> Words:
    low = counter[1] + 1
    return counter[0] + (low == 0).astype(jnp.uint32), low


def bits_at(counter: Words) -> Words:
    return _hashed(counter, np.uint32(0), _FOR_RULES)


def _hashed(key: Words, index: Word, use: Word) -> Words:
    # NumPy's scalars would warn when they wrap around.
    return threefry((jnp.asarray(key[0]), jnp.asarray(key[1])), (index, use))
