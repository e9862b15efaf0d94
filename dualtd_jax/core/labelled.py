"""Arrays with one row per state that carry the states' labels, to catch rows out of order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from dualtd_jax.core import checks


def labels_of(thing: object) -> np.ndarray | None:
    """The state labels of a problem, log, bases or features, or None if states are numbered."""
    labels = getattr(thing, "state_labels", None)
    return None if labels is None or labels.dtype.kind == "i" else labels


def labelled(rows: Any, labels: np.ndarray | None) -> Any:
    """Attach `labels`, if not None, to a NumPy or JAX array as its attribute `state_labels`."""
    if labels is not None and not checks.is_traced(rows):
        rows = rows.view(LabelledArray) if isinstance(rows, np.ndarray) else rows
        with suppress(AttributeError):  # JAX does not promise that its arrays take attributes
            rows.state_labels = labels
    return rows


def in_other_order(
    ours: Sequence[object] | np.ndarray | None, theirs: Sequence[object] | np.ndarray | None
) -> bool:
    """Whether two lists of labels disagree at some index. None agrees with every list."""
    if ours is None or theirs is None:
        return False
    common = min(len(ours), len(theirs))
    ours, theirs = (np.asarray(labels[:common]).astype(str) for labels in (ours, theirs))
    return bool((ours != theirs).any())


def require_same_order(name: str, made: object, source: object) -> None:
    """Raise a ValueError if features or bases order the states differently from `source`."""
    if in_other_order(labels_of(made), labels_of(source)):
        raise ValueError(
            f"{name} were made for the states in another order; make them from this problem or "
            "log, or load the log with states=problem"
        )


class LabelledArray(np.ndarray):
    """An array that keeps its labels through arithmetic, copies, and selecting or adding columns.

    Any other operation may move the rows, so its result has no labels.
    """

    state_labels: np.ndarray | None = None

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        first = key[0] if isinstance(key, tuple) and key else key
        every_row = isinstance(first, slice) and first == slice(None)
        return self._like(np.asarray(self)[key], every_row)

    def __array_wrap__(
        self,
        array: np.ndarray,
        context: tuple[np.ufunc, object, int] | None = None,
        return_scalar: bool = False,
    ) -> Any:
        elementwise = context is not None and context[0].signature is None
        return array[()] if return_scalar else self._like(array, elementwise)

    def __matmul__(self, other: Any) -> Any:
        return self._like(np.asarray(self) @ other, True)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        joins = function in (np.append, np.column_stack, np.concatenate, np.hstack)
        return self._like(result, True) if joins else result

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(np.asarray(self).astype(*args, **kwargs), True)

    def copy(self, order: Literal["K", "A", "C", "F"] | None = "C") -> Any:
        return self._like(np.asarray(self).copy(order), True)

    def _like(self, result: np.ndarray, keeps_rows: bool) -> Any:
        if keeps_rows and np.ndim(result) == 2 and result.shape[:1] == self.shape[:1]:
            return labelled(result, self.state_labels)
        return result
