"""Arrays with a row per state that remember the states' labels, and so the order of their rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dualtd_jax.core import checks


def labels_of(thing: object) -> np.ndarray | None:
    """The states' labels in a problem, a log, bases or features. None if they are just numbered."""
    labels = getattr(thing, "state_labels", None)
    return None if labels is None or labels.dtype.kind == "i" else labels


def labelled(rows: Any, labels: np.ndarray | None) -> Any:
    """A NumPy or JAX array with its states' labels, if there are any, as `state_labels`."""
    if labels is not None and not checks.is_traced(rows):
        rows = rows.view(LabelledArray) if isinstance(rows, np.ndarray) else rows
        with suppress(AttributeError):  # JAX does not promise that its arrays take attributes
            rows.state_labels = labels
    return rows


def in_other_order(ours: Any, theirs: Any) -> bool:
    """Whether two lists of labels give a number to different states. None agrees with any."""
    if ours is None or theirs is None:
        return False
    common = min(len(ours), len(theirs))
    ours, theirs = (np.asarray(labels[:common]).astype(str) for labels in (ours, theirs))
    return bool((ours != theirs).any())


def require_same_order(name: str, made: object, source: object) -> None:
    """Refuse features or bases that were made for another order of the `source`'s states."""
    if in_other_order(labels_of(made), labels_of(source)):
        raise ValueError(
            f"{name} were made for the states in another order; make them from this problem or "
            "log, or load the log with states=problem"
        )


class LabelledArray(np.ndarray):
    """Keeps its labels through arithmetic, copies, and choosing or adding columns.

    Any other operation may move the rows, so its result has no labels.
    """

    state_labels: np.ndarray | None = None

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        first = key[0] if isinstance(key, tuple) and key else key
        every_row = isinstance(first, slice) and first == slice(None)
        return self._like(np.asarray(self)[key], every_row)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        by_entry = context is not None and context[0].signature is None
        return array[()] if return_scalar else self._like(array, by_entry)

    def __matmul__(self, other: Any) -> Any:
        return self._like(np.asarray(self) @ other, True)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        joins = function in (np.append, np.column_stack, np.concatenate, np.hstack)
        return self._like(result, True) if joins else result

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(np.asarray(self).astype(*args, **kwargs), True)

    def copy(self, order: Any = "C") -> Any:
        return self._like(np.asarray(self).copy(order), True)

    def _like(self, result: Any, keeps_rows: bool) -> Any:
        if keeps_rows and np.ndim(result) == 2 and result.shape[:1] == self.shape[:1]:
            return labelled(result, self.state_labels)
        return result
