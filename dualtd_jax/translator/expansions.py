"""Primitives that are written in JAX with simpler ones, and inlined. Every back end gets them."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # its subpackages load on first use
from jax import lax
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly, chebpts1

from dualtd_jax.translator.code import UntranslatableError

_MOST_UNROLLED = 16


def _cumulative(
    combine: Callable[..., jax.Array], x: jax.Array, axis: int, reverse: bool
) -> jax.Array:
    order = slice(None, None, -1 if reverse else 1)
    rows = jnp.moveaxis(x, axis, 0)[order]
    if len(rows) <= _MOST_UNROLLED:
        totals = jnp.stack(list(accumulate(rows, combine)))
    else:
        _, rest = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])
        totals = jnp.concatenate([rows[:1], rest])
    return jnp.moveaxis(totals[order], 0, axis)


def _pad(x: jax.Array, value: jax.Array, padding_config: Sequence[Sequence[int]]) -> jax.Array:
    for axis, (low, high, between) in enumerate(padding_config):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if between:
            x = jnp.stack([x, *[jnp.full_like(x, value)] * between], axis + 1)
            x, high = x.reshape(*before, -1, *after), high - between
        first, last = (jnp.full((*before, max(size, 0), *after), value) for size in (low, high))
        x = lax.concatenate([part for part in (first, x, last) if part.size], axis)
        x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis)
    return x


def _tile(x: jax.Array, reps: Sequence[int]) -> jax.Array:
    pairs = np.column_stack([reps, x.shape])
    copies = lax.broadcast_in_dim(x, pairs.ravel().tolist(), range(1, pairs.size, 2))
    return copies.reshape(pairs.prod(1))


def _as_integer(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def _in_total_order(compare: Callable[..., jax.Array], *pair: jax.Array) -> jax.Array:
    """Compare as sorting does, with −0 below 0 and NaN beyond infinity."""
    if pair[0].dtype.kind != "f":
        return compare(*pair)
    words = map(_as_integer, pair)
    return compare(*(jnp.where(x < 0, x ^ np.iinfo(x.dtype).max, x) for x in words))


def _next_after(x: jax.Array, target: jax.Array) -> jax.Array:
    outward = jnp.where((target > x) == (x > 0), 1, -1)
    word = jnp.where(x == 0, _as_integer(jnp.sign(target) * 0) + 1, _as_integer(x) + outward)
    moved = jnp.where(x == target, target, lax.bitcast_convert_type(word, x.dtype))
    return jnp.where(jnp.isnan(x) | jnp.isnan(target), np.nan, moved)


def _inverse_erf(x: jax.Array) -> jax.Array:
    series = _inverse_erf_series(x.dtype)
    offset, scale = map(float, series.mapparms())
    t = offset + scale * jnp.log(4 - jnp.log((1 - x) * (1 + x)))
    ratio = reduce(lambda total, c: total * t + c, cheb2poly(series.coef)[::-1].tolist())
    return x * jnp.where(abs(x) == 1, np.inf, ratio)


@cache
def _inverse_erf_series(dtype: np.dtype) -> Chebyshev:
    """erf⁻¹(x)/x as a polynomial in t = log(4 − log(1 − x²)), in which it is smooth for all x."""
    domain = np.log([4, 4 - np.log(float(np.finfo(dtype).eps))])
    t = domain.mean() + np.ptp(domain) / 2 * chebpts1(400)
    logarithm = 4 - np.exp(t)
    x = np.sqrt(-np.expm1(logarithm))
    tail = scipy.special.erfcinv(np.exp(logarithm) / (1 + x))  # from 1 − x, without cancellation
    ratio = np.where(x < 0.5, scipy.special.erfinv(x), tail) / x
    fit = partial(Chebyshev.fit, t, deg=12 if dtype == np.float32 else 40, domain=domain)
    return fit(ratio) + fit(ratio - fit(ratio)(t))  # The second fit removes the first's rounding.


def _default_platform(platforms: Sequence[Sequence[str] | None]) -> np.int32:
    if None not in platforms:
        raise UntranslatableError("it uses platform_dependent without a default")
    return np.int32(platforms.index(None))


# Each takes a primitive's operands and options.
EXPANSIONS: dict[str, Callable[..., Any]] = {
    "cumlogsumexp": partial(_cumulative, jnp.logaddexp),
    "cummax": partial(_cumulative, lax.max),
    "cummin": partial(_cumulative, lax.min),
    "cumprod": partial(_cumulative, lax.mul),
    "cumsum": partial(_cumulative, lax.add),
    "erf_inv": _inverse_erf,
    "le_to": partial(_in_total_order, lax.le),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "lt_to": partial(_in_total_order, lax.lt),
    "nextafter": _next_after,
    "pad": _pad,
    "platform_index": _default_platform,
    "tile": _tile,
}
