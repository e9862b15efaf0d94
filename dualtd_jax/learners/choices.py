"""Choosing an action from the action values of one state, in operations that kernels can hold."""

from functools import reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words
from dualtd_jax.core.vectors import larger

_FEW = 32  # actions, for which the code is unrolled
_ROUNDINGS = 16


def are_greedy(values: jax.Array) -> jax.Array:
    """A mask of the best actions, along the last axis. It is never empty, even beside NaN.

    Rounding alone does not break a tie.
    """
    if (actions := values.shape[-1]) <= _FEW:
        best = reduce(larger, (values[..., i : i + 1] for i in range(actions)))
    else:
        best = values.max(-1, keepdims=True)
    return ~(values < best - _ROUNDINGS * jnp.finfo(values.dtype).eps * jnp.abs(best))


def first_greedy(values: jax.Array) -> jax.Array:
    """The first of the best actions, along the last axis."""
    numbers = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return jnp.where(are_greedy(values), numbers, values.shape[-1] - 1).min(-1)


def epsilon_greedy(values: jax.Array, offered: Any, epsilon: Any, words: Words) -> jax.Array:
    """With probability ε any offered action, and else any best one. `offered` may be None."""
    # In float32, so that both precisions explore on the same steps.
    uniform = (words[0] >> 8).astype(jnp.int32).astype(jnp.float32)
    candidates = (uniform < jnp.asarray(epsilon, jnp.float32) * np.float32(2**24)) | are_greedy(
        values
    )
    if offered is not None:
        candidates &= offered
    if len(values) > _FEW:
        counts = jnp.cumsum(candidates, dtype=jnp.uint32)
        return (counts <= words[1] % counts[-1]).sum(dtype=jnp.int32)
    *earlier, total = accumulate(candidates.astype(jnp.uint32))
    chosen = (words[1] >> 6) * total >> 26
    return sum(((count <= chosen).astype(jnp.int32) for count in earlier), jnp.int32(0))
