"""Taking snapshots of users' objects, and comparing objects by their contents.

Both use pickle, which covers attributes, slots and containers alike. The bytes never leave this
module. Functions, JAX arrays and objects that cannot be copied are kept by reference.
"""

import copy
import io
import pickle
from types import ModuleType
from typing import TypeVar

import jax
import numpy as np

_ATOMS = type(None), bool, int, float, str, bytes
_BY_VALUE = *_ATOMS, tuple, list, dict, np.ndarray

T = TypeVar("T")


def snapshot(thing: T) -> T:
    """A deep copy of `thing`, which later changes to the original do not affect."""
    if type(thing) in _ATOMS or callable(thing):
        return thing
    content, references = _pickled(thing)
    reader = _Reader(io.BytesIO(content))
    reader.references = references
    return reader.load()


def fingerprint(thing: object) -> object:
    """A key that is equal only for equal contents. It holds `id`s, so keep `thing` alive."""
    content, references = _pickled(thing)
    return content, *map(id, references)


class ComparedByContents:
    """A base for users' objects that become part of a pytree's structure, and so of cache keys."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _pickled(thing: object) -> tuple[bytes, list[object]]:
    writer = _Writer(content := io.BytesIO())
    writer.references = []
    writer.dump(thing)
    return content.getvalue(), writer.references


class _Writer(pickle.Pickler):
    references: list[object]

    def persistent_id(self, thing: object) -> int | None:
        if type(thing) in _BY_VALUE or _can_copy(thing):
            return None
        self.references.append(thing)
        return len(self.references) - 1


class _Reader(pickle.Unpickler):
    references: list[object]

    def persistent_load(self, place: int) -> object:
        return self.references[place]


def _can_copy(thing: object) -> bool:
    if callable(thing) or isinstance(thing, jax.Array | ModuleType) or type(thing) is object:
        return False
    try:
        thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return copy.copy(thing) is not thing
    except Exception:  # raised by a lock, a file or the user's own methods
        return False
