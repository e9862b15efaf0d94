"""Copies of users' objects as they are now, and comparing them by their contents.

Both use pickle's view of an object, which covers attributes, slots and containers alike. The bytes
never leave this module. Code, JAX's arrays and whatever cannot be copied are kept by reference.
"""

import copy
import io
import pickle
from types import ModuleType
from typing import Any

import jax
import numpy as np

_ATOMS = type(None), bool, int, float, str, bytes
_BY_VALUE = *_ATOMS, tuple, list, dict, np.ndarray


def snapshot(thing: Any) -> Any:
    """A deep copy, which later changes to `thing` do not reach."""
    if type(thing) in _ATOMS or callable(thing):
        return thing
    content, references = _pickled(thing)
    reader = _Reader(io.BytesIO(content))
    reader.references = references
    return reader.load()


def fingerprint(thing: Any) -> object:
    """Equal only for equal contents. Keep `thing` alive, as its references are known by `id`."""
    content, references = _pickled(thing)
    return content, *map(id, references)


def _pickled(thing: Any) -> tuple[bytes, list[Any]]:
    writer = _Writer(content := io.BytesIO())
    writer.references = []
    writer.dump(thing)
    return content.getvalue(), writer.references


class _Writer(pickle.Pickler):
    references: list[Any]

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) in _BY_VALUE or _can_copy(thing):
            return None
        self.references.append(thing)
        return len(self.references) - 1


class _Reader(pickle.Unpickler):
    references: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.references[place]


def _can_copy(thing: Any) -> bool:
    if callable(thing) or isinstance(thing, jax.Array | ModuleType) or type(thing) is object:
        return False
    try:
        thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return copy.copy(thing) is not thing
    except Exception:  # from a lock, a file or the user's own methods
        return False
