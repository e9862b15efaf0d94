"""Choosing an action from the action values of one state, in operations that kernels can hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.sampling.bits import Words

_MOST_COMPARED = 32  # actions, for counting them by comparing every pair
_ROUNDINGS = 16


def are_greedy(values: jax.Array) -> jax.Array:
    """A mask of the best actions, along the last axis. Rounding alone does not break a tie."""
    best = values.max(-1, keepdims=True)
    return values >= best - _ROUNDINGS * jnp.finfo(values.dtype).eps * jnp.abs(best)


def first_greedy(values: jax.Array) -> jax.Array:
    """The first of the best actions, along the last axis."""
    actions = values.shape[-1]
    numbers = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return jnp.where(are_greedy(values), numbers, actions - 1).min(-1)


def epsilon_greedy(values: jax.Array, offered: Any, epsilon: Any, words: Words) -> jax.Array:
    """With probability ε any offered action, and else any best one. `offered` may be None."""
    explores, place = (_uniform(word) for word in words)
    # Values that are NaN have no best, and the run must still take an action that exists.
    candidates = (explores < epsilon) | are_greedy(values) | jnp.isnan(values.max())
    if offered is not None:
        candidates &= offered
    counts = _running_counts(candidates)
    chosen = (place * counts[-1].astype(place.dtype)).astype(jnp.int32)
    return jnp.minimum((counts <= chosen).sum(dtype=jnp.int32), len(values) - 1)


def _uniform(word: jax.Array) -> jax.Array:
    """A number in [0, 1) that is the same in both precisions."""
    return (word >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2**-24)


def _running_counts(flags: jax.Array) -> jax.Array:
    if len(flags) > _MOST_COMPARED:
        return jnp.cumsum(flags, dtype=jnp.int32)
    places = jnp.arange(len(flags), dtype=jnp.int32)
    return (flags & (places <= places[:, None])).sum(1, dtype=jnp.int32)
