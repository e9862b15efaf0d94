"""JAX's elementwise operations on values, with XLA's answers for NaN and zero divisors."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from dualtd_jax.translator.code import COMPARISONS, Number, UntranslatableError, Value

LIBRARY = frozenset(
    """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p sin
    sinh tan tanh""".split()  # noqa: SIM905
)


def larger(first: Value, second: Value) -> Value:
    return _extreme(first > second, first, second)


def smaller(first: Value, second: Value) -> Value:
    return _extreme(first < second, first, second)


def _extreme(first_wins: Value, first: Value, second: Value) -> Value:
    """A maximum or minimum that keeps NaN. C's `fmax` would drop it, and so hide divergence."""
    code = first.code
    winner = code.select(first_wins, first, second)
    if first.dtype.kind != "f":
        return winner
    return code.select(code.apply("ne", first, first), first, winner)


def _plain(name: str, *operands: Value, **_: object) -> Value:
    return operands[0].code.apply(name, *operands)


def _like(value: Value, number: Number) -> Value:
    return value.code.constant(number, value.dtype)


def _negative(x: Value) -> Value:
    return x * -1 if x.dtype.kind == "f" else _like(x, 0) - x


def _absolute(x: Value) -> Value:
    return _plain("fabs", x) if x.dtype.kind == "f" else larger(x, _negative(x))


def _sign(x: Value) -> Value:
    return x.code.select(x > 0, _like(x, 1), x.code.select(x < 0, _like(x, -1), x))


def _divide(name: str, x: Value, y: Value) -> Value:
    code = x.code
    if x.dtype.kind == "f":
        return _plain("div" if name == "div" else "fmod", x, y)
    if (y.number or 0) > 0:
        return _plain(name, x, y)
    # Dividing by 0, or the most negative integer by −1, would crash the process.
    zero, flips = code.apply("eq", y, 0), code.apply("eq", y, -1 if x.dtype.kind == "i" else 1)
    result = _plain(name, x, code.select(zero | flips, _like(y, 1), y))
    if name == "rem":
        return code.select(zero, x, result)
    return code.select(zero, _like(x, -1), code.select(flips, x * y, result))


def _shift(name: str, x: Value, by: Value) -> Value:
    code, bits = x.code, 8 * x.dtype.itemsize
    if by.number is not None and 0 <= by.number < bits:
        return _plain(name, x, by)
    inside = (by >= 0) & (by < bits)
    shifted = _plain(name, x, code.select(inside, by, _like(by, bits - 1)))
    return shifted if name == "ashr" else code.select(inside, shifted, _like(x, 0))


def _integer_power(x: Value, y: int) -> Value:
    if y < 0:
        return _like(x, 1) // _integer_power(x, -y)
    if y < 2:
        return x if y else _like(x, 1)
    return _integer_power(x, y // 2) * _integer_power(x, y - y // 2)


def _select(which: Value, *cases: Value) -> Value:
    code = which.code
    if which.dtype == bool:
        return code.select(which, cases[-1], cases[0])
    return reduce(
        lambda rest, i: code.select(which >= i, cases[i], rest), range(len(cases)), cases[0]
    )


def _convert(x: Value, new_dtype: np.dtype, **_: object) -> Value:
    return x.code.convert(x, new_dtype)


def _reinterpret(x: Value, new_dtype: np.dtype) -> Value:
    if x.dtype.itemsize != new_dtype.itemsize:
        raise UntranslatableError("it reinterprets bits at another width")
    return x.code.apply("bitcast", x, dtype=new_dtype)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: partial(_plain, name) for name in COMPARISONS | LIBRARY},
    **{name: partial(_plain, name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{name: partial(_plain, name) for name in ("sqrt", "floor", "ceil")},
    "abs": _absolute,
    "add_any": partial(_plain, "add"),
    "bitcast_convert_type": _reinterpret,
    "clamp": lambda low, x, high: smaller(larger(low, x), high),
    "convert_element_type": _convert,
    "div": partial(_divide, "div"),
    "integer_pow": _integer_power,
    "is_finite": lambda x: _absolute(x) < np.inf,
    "max": larger,
    "min": smaller,
    "neg": _negative,
    "not": Value.__invert__,
    "pow": lambda x, y: _plain("pow", x, _convert(y, x.dtype)),
    "rem": partial(_divide, "rem"),
    "round": lambda x, rounding_method: _plain("rint" if rounding_method else "round", x),
    "rsqrt": lambda x, **_: _like(x, 1) // _plain("sqrt", x),
    "select_n": _select,
    "shift_left": partial(_shift, "shl"),
    "shift_right_arithmetic": partial(_shift, "ashr"),
    "shift_right_logical": partial(_shift, "lshr"),
    "sign": _sign,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x + 1) * (x.code.constant(1, x.dtype) - x),
}
