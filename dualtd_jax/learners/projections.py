"""The projections that keep dual weights a distribution. Both act on the last axis."""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dualtd_jax.core.vectors import larger, largest_size
from dualtd_jax.core.xla import translating

_LARGEST_NETWORK = 16  # the most weights that are sorted by a sorting network
_SMALL = 2  # weights up to this magnitude can be summed without centring


def project_hyperplane(weights: ArrayLike) -> jax.Array:
    """The paper's 𝒫₁w = w + (1 − Σw)/k, the nearest point whose entries sum to 1.

    >>> project_hyperplane([2.0, 0.0]).tolist()
    [1.5, -0.5]
    """
    return _onto_hyperplane(_as_weights(weights))


def project_simplex(weights: ArrayLike) -> jax.Array:
    """The paper's 𝒫₊w = max(w − θ, 0), the nearest distribution. It includes 𝒫₁.

    With the entries sorted downwards, θ is the largest (w₁ + … + wⱼ − 1)/j. NaN stays NaN.

    >>> project_simplex([1.0, 0.5, -1.0]).tolist()
    [0.75, 0.25, 0.0]
    """
    return onto_simplex(_as_weights(weights))[0]


def _as_weights(weights: ArrayLike) -> jax.Array:
    weights = jnp.asarray(weights)
    if weights.ndim == 0 or weights.shape[-1] == 0:
        raise ValueError(
            f"weights has shape {weights.shape}; pass at least one weight, as (..., k)"
        )
    return weights if jnp.issubdtype(weights.dtype, jnp.floating) else weights.astype(float)


@jax.jit
def _onto_hyperplane(weights: jax.Array) -> jax.Array:
    centred = weights - weights[..., :1]  # exact for large, close entries
    return centred + (1 - centred.sum(-1, keepdims=True)) / weights.shape[-1]


@jax.jit
def onto_simplex(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The projection, and the largest |weight|, which the sort gives almost for free."""
    # The largest entry is subtracted first, as sums of large entries would lose their differences.
    size = weights.shape[-1]
    if size <= _LARGEST_NETWORK:
        top, *rest = entries = _sort_by_network([weights[..., i : i + 1] for i in range(size)])
        sums = accumulate((entry - top for entry in rest), initial=jnp.full_like(top, -1))
        shift = reduce(larger, (total * (1 / j) for j, total in enumerate(sums, 1)))
        largest = larger(top, -entries[-1])[..., 0]
    elif translating.value and weights.ndim == 1:
        largest = largest_size(weights)
        # A branch, unlike a select, lets the search start before the maximum is known.
        top = jax.lax.cond(largest <= _SMALL, lambda: jnp.zeros_like(largest), weights.max)
        shift = _shift_by_elimination(weights - top)
    else:
        ordered = jnp.sort(weights, descending=True)
        top, largest = ordered[..., :1], larger(ordered[..., 0], -ordered[..., -1])
        counts = jax.lax.broadcasted_iota(weights.dtype, weights.shape, weights.ndim - 1) + 1
        shift = ((jnp.cumsum(ordered - top, -1) - 1) / counts).max(-1, keepdims=True)
    return larger(jnp.zeros_like(weights), weights - top - shift), largest


def _shift_by_elimination(centred: jax.Array) -> jax.Array:
    """The same θ by Michelot's method, for kernels: near the simplex it takes a few passes.

    It starts from a lower bound on θ, and the entries above one bound give a better bound.
    """
    zero = jnp.zeros((), centred.dtype)

    def improved(guess: jax.Array) -> jax.Array:
        kept = centred > guess
        count = kept.sum(dtype=f"int{8 * zero.dtype.itemsize}").astype(zero.dtype)
        return (jnp.where(kept, centred, 0).sum() - 1) / count

    guesses = zero - jnp.inf, larger(zero - _SMALL - 1, (centred.sum() - 1) * (1 / len(centred)))
    return jax.lax.while_loop(lambda x: x[1] > x[0], lambda x: (x[1], improved(x[1])), guesses)[1]


def _sort_by_network(entries: list[jax.Array]) -> list[jax.Array]:
    """Sort downwards with a fixed sequence of exchanges, which vectorises across runs."""
    for i, j in _merge_exchange(len(entries)):
        ordered, pair = entries[i] > entries[j], (entries[i], entries[j])
        entries[i], entries[j] = (
            jax.lax.select(ordered, *pair),
            jax.lax.select(ordered, *pair[::-1]),
        )
    return entries


def _merge_exchange(size: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's merge-exchange sort."""
    powers = [2**n for n in reversed(range((size - 1).bit_length()))]
    for bit in powers:
        passes = [(bit, 0)] + [(power - bit, bit) for power in powers if power > bit]
        for distance, wanted in passes:
            yield from ((i, i + distance) for i in range(size - distance) if i & bit == wanted)
