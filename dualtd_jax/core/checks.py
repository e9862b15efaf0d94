"""Checks on users' arguments. Each error names the argument, the bad entry and the cure."""

import difflib
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core.types import Flag

LARGEST_COUNT = 2**31 - 1
# Rounding each entry to float32 moves a row's sum by 1e-7, and normalising in float32 by more.
ROW_SUM_TOLERANCE = 1e-5


def is_traced(tree: object) -> bool:
    """Whether `tree` holds a JAX tracer, whose value is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(ok: Flag, name: str, values: object, cure: str) -> None:
    """Raise a ValueError about the first entry of `values` at which `ok` is false."""
    if not np.all(ok):
        place = np.unravel_index(np.argmin(ok), np.shape(ok))
        value = str(np.asarray(values)[place]).removesuffix(".0")
        raise ValueError(f"{_entry(name, place)} is {value}; {cure}")


@contextmanager
def naming(what: object) -> Iterator[None]:
    """Prefix errors raised in the block with the file, learner or other part that they concern."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise ValueError(f"{what}: {error.strerror}; check the path") from None


def real_array(name: str, value: object) -> np.ndarray:
    """A float64 copy of an array or of nested lists."""
    return real_view(name, value).astype(np.float64)


def real_view(name: str, value: object) -> np.ndarray:
    """Convert to an array of real numbers, keeping the dtype and avoiding a copy if possible."""
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise ValueError(f"{name} is traced; pass it outside jit, vmap and grad") from None
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; make it rectangular") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} holds {array.dtype.name} values; pass real numbers")
    return array


def require_finite(name: str, array: np.ndarray) -> None:
    require(np.isfinite(array), name, array, "replace it with a finite number")


def finite_array(name: str, value: object) -> Any:
    """Convert to float64 and require finite entries. Traced values pass unchecked."""
    if is_traced(value):
        return jax.numpy.asarray(value, float)
    array = real_array(name, value)
    require_finite(name, array)
    return array


def per_state(name: str, value: object, states: int) -> jax.Array:
    """Check for one finite number or row per state, and convert to JAX's default precision."""
    array = finite_array(name, value)
    require_shape(name, array, (states, *array.shape[1:2]), "a number or a row for each state")
    return jax.numpy.asarray(array, float)


def finite_number(name: str, value: object) -> float:
    number = finite_array(name, value)
    require_shape(name, number, (), "one number")
    return float(number)


def require_shape(name: str, array: ArrayLike, shape: Sequence[int], meaning: str) -> None:
    if np.shape(array) != tuple(shape):
        raise ValueError(f"{name} has shape {np.shape(array)}; pass {tuple(shape)}, {meaning}")


def distributions(name: str, array: np.ndarray, axis: int = -1) -> np.ndarray:
    """Check that `array` holds probabilities along `axis`, and normalise away their rounding."""
    require_finite(name, array)
    require(array >= 0, name, array, "probabilities must not be negative")
    sums = array.sum(axis, keepdims=True)
    wrong = np.abs(sums - 1) > ROW_SUM_TOLERANCE
    if wrong.any():
        place: list[int | str] = list(np.argwhere(wrong)[0])
        total = sums[wrong][0]
        place[axis] = ":"
        raise ValueError(
            f"{_entry(name, place)} sums to {total:.8g}; make these probabilities sum to 1"
        )
    return array / sums


def whole_number(name: str, value: object, least: int = 1, most: int = LARGEST_COUNT) -> int:
    """Check that `value` is a whole number in range, and return an int. A float like 1e6 passes."""
    if is_traced(value):
        raise ValueError(f"{name} is traced; pass a Python int, or mark it static")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item() if jax.dtypes.issubdtype(value.dtype, np.number) else value.dtype
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else np.nan
    if not (least <= number <= most and number.is_integer()):
        raise ValueError(f"{name} is {value!r}; pass a whole number from {least} to {most}")
    return int(number)


def seed_number(name: str, value: object) -> int:
    """Check that a seed fits in 32 bits, so that it gives the same key with and without x64."""
    return whole_number(name, value, least=0, most=2**32 - 1)


def mask(name: str, value: object, shape: Sequence[int], meaning: str) -> np.ndarray:
    """Check that `value` has the given shape and only 0s and 1s, and convert it to booleans."""
    flags = real_array(name, value)
    require_shape(name, flags, shape, meaning)
    require((flags == 0) | (flags == 1), name, flags, "pass True or False for each")
    return flags.astype(bool)


def require_known(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Raise a ValueError for the first name not in `known`, and suggest the closest match."""
    for name in names:
        if not (isinstance(name, str) and name in known):
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0)
            cure = f"did you mean {nearest[0]!r}?" if nearest else "remove it"
            raise ValueError(f"there is no {what} {name!r}; {cure}")


def writable_folder(name: str, path: Path) -> None:
    """Create a folder and test that it is writable, so that a run fails before doing its work."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(
            f"{name} is {str(path)!r}, which cannot be written ({error.strerror}); choose another"
        ) from None


def _entry(name: str, place: Sequence[object]) -> str:
    return f"{name}[{', '.join(map(str, place))}]" if len(place) else name
