"""exp, log, sin and their relatives on whole SIMD vectors, where C's library takes one number.

Each reduces its argument to a short interval, and sums a Taylor series there. The results are
within 3 ulp, and a lane's result does not depend on the other lanes.
"""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from dualtd_jax.translator.code import Number, Value

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")
_LOG_2 = Fraction("0.6931471805599453094172321214581765680755")
_LARGEST_ANGLE = 2.0**17  # beyond which three terms of π/2 leave too few digits


def _like(x: Value, number: Number) -> Value:
    return x.code.constant(number, x.dtype)


def _fma(x: Value, factor: Value | Number, addend: Value | Number) -> Value:
    return x.code.apply("fma", x, factor, addend)


def _bits(x: Value) -> Value:
    return x.code.apply("bitcast", x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def _float(bits: Value) -> Value:
    return bits.code.apply("bitcast", bits, dtype=np.dtype(f"f{bits.dtype.itemsize}"))


def _series(x: Value, term: Callable[[int], float], largest: float) -> Value:
    """Σ term(k)·xᵏ, with the terms that matter beside the first while |x| ≤ `largest`."""
    least = abs(term(0)) * float(np.finfo(x.dtype).eps) / 4
    count = next(k for k in itertools.count() if abs(term(k)) * largest**k < least)
    rest = map(term, reversed(range(count - 1)))
    return reduce(lambda total, c: _fma(x, total, c), rest, _like(x, term(count - 1)))


def _divided(x: Value, period: Fraction, terms: int) -> tuple[Value, Value]:
    """The nearest integer n to x/period, and x − n·period, with the period as a sum of floats."""
    # Adding this rounds a number to an integer, and leaves that in the last bits.
    shift = _like(x, 1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = _fma(x, float(1 / period), shift)
    for _ in range(terms):
        part = float(x.dtype.type(period))
        x, period = _fma(shifted - shift, -part, x), period - Fraction(part)
    return _bits(shifted) - _bits(shift), x


def _sine(name: str, x: Value) -> Value:
    code, (n, r) = x.code, _divided(x, _HALF_PI, 3)
    n, square, largest = n + int(name == "cos"), r * r, (math.pi / 4) ** 2
    sine = r * _series(square, lambda k: (-1) ** k / math.factorial(2 * k + 1), largest)
    cosine = _series(square, lambda k: (-1) ** k / math.factorial(2 * k), largest)
    size = code.select(code.convert(n & 1, bool), cosine, sine)
    found = _float(_bits(size) ^ (n & 2) << 8 * x.dtype.itemsize - 2)
    if name == "sin":  # The reduction loses the sign of −0.
        found = code.select(code.apply("eq", x, 0), x, found)
    result, huge = code.variable(found), code.apply("fabs", x) > _LARGEST_ANGLE
    with code.when(huge, rare=True):
        code.store(result, (), code.select(huge, code.apply(name, x), found))
    return code.load(result)


def _exponential(x: Value) -> tuple[Value, Value, Value]:
    """Two powers of two a and b, and a small p, such that exp(x) = a·b·(1 + p).

    One power alone would overflow for the largest results, and could not give subnormal ones.
    """
    code, kind = x.code, np.finfo(x.dtype)
    high, low = (_like(x, sign * 0.9 * kind.maxexp) for sign in (1, -1))
    n, r = _divided(code.select(x > high, high, code.select(x < low, low, x)), _LOG_2, 2)
    half = code.apply("ashr", n, 1)
    first, second = (_float((k + (kind.maxexp - 1)) << kind.nmant) for k in (half, n - half))
    return first, second, _fma(r * r, _series(r, lambda k: 1 / math.factorial(k + 2), 0.35), r)


def _exp(x: Value) -> Value:
    first, second, small = _exponential(x)
    return _fma(first, small, first) * second


def _expm1(x: Value) -> Value:
    code, (first, second, small) = x.code, _exponential(x)
    power = first * second
    found = code.select(x > 64, _exp(x), _fma(power, small, power - 1))
    return code.select(code.apply("eq", x, 0), x, found)


def _tanh(x: Value) -> Value:
    code, size = x.code, x.code.apply("fabs", x)
    first, second, small = _exponential(code.select(size > 20, _like(x, 20), size) * 2)
    growth = _fma(first * second, small, first * second - 1)
    return _float(_bits(growth // (growth + 2)) | _bits(x) ^ _bits(size))


def _log(x: Value) -> Value:
    """With x = 2ⁿ(1 + f) and s = f/(2 + f), log(1 + f) = 2·artanh(s) = f − s·(f − 2s²/3 − …)."""
    code, kind = x.code, np.finfo(x.dtype)
    subnormal = x < kind.tiny
    bits = _bits(code.select(subnormal, x * 2.0**64, x))
    n = code.apply("ashr", bits - _bits(_like(x, math.sqrt(0.5))), kind.nmant)
    f = _float(bits - (n << kind.nmant)) - 1
    s = f // (f + 2)
    rest = _fma(s * s, _series(s * s, lambda k: -2 / (2 * k + 3), 0.03), f)
    whole = code.convert(code.select(subnormal, n - 64, n), x.dtype)
    found = _fma(whole, float(_LOG_2), _fma(s * -1, rest, f))
    outside = code.select(code.apply("eq", x, 0), _like(x, -np.inf), _like(x, np.nan))
    return code.select(x > 0, code.select(x < np.inf, found, x), outside)


def _log1p(x: Value) -> Value:
    code, whole = x.code, x + 1
    lost = code.select((x > -1) & (x < np.inf), (x - (whole - 1)) // whole, _like(x, 0))
    return code.select(code.apply("eq", x, 0), x, _log(whole) + lost)


ELEMENTARY: dict[str, Callable[[Value], Value]] = {
    "cos": partial(_sine, "cos"),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": partial(_sine, "sin"),
    "tanh": _tanh,
}
