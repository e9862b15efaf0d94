"""Telling whether a user's own object still means what it meant when it was compiled."""

from typing import Any

import numpy as np


def fingerprint(value: Any) -> object:
    """Equal for objects of one class with equal attributes, or for the very same function.

    JAX would know a plain object by its identity, and go on using its old numbers after a change.
    The caller keeps the attributes alive, since some are known by their `id`.
    """
    if callable(value) or not hasattr(value, "__dict__"):
        return _attribute(value)
    return type(value), *((name, _attribute(x)) for name, x in vars(value).items())


def _attribute(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype, value.tobytes()
    return (type(value), value) if isinstance(value, int | float | str) else id(value)
