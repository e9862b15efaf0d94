"""The names of a problem's states and actions, and the states' positions on a map."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks

MOST_CELLS = 10**8


class Labels(NamedTuple):
    states: Any = None  # strings, or None if they are numbered from 0
    actions: Any = None
    positions: Any = None  # (S, 2): rows count down from the top, and columns from the left

    @classmethod
    def of(
        cls,
        states: Iterable[object] | None = None,
        actions: Iterable[object] | None = None,
        positions: ArrayLike | None = None,
    ) -> "Labels":
        return cls(
            None if states is None else distinct_texts("state labels", states),
            None if actions is None else distinct_texts("action labels", actions),
            None if positions is None else _positions(positions),
        )

    def require_sizes(self, states: int, actions: int) -> None:
        for name, given, size in zip(self._fields, self, (states, actions, states), strict=True):
            if given is not None and len(given) != size:
                raise ValueError(f"{name} has {len(given)} entries; pass {size}")


def label_of(labels: np.ndarray | None, index: int | np.integer) -> str:
    """How to name a state or an action in an error message."""
    return str(index) if labels is None else repr(labels[index])


def distinct_texts(name: str, labels: object) -> np.ndarray:
    """Convert labels to an array of strings, and require that they are distinct."""
    if isinstance(labels, str) or not np.iterable(labels):
        raise ValueError(f"{name} is {labels!r}; pass a list")
    texts = [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
    if len(set(texts)) < len(texts):
        repeated = Counter(texts).most_common(1)[0][0]
        raise ValueError(f"{name} has {repeated!r} twice; give each its own")
    return np.array(texts, object)


def _positions(positions: ArrayLike | None) -> np.ndarray:
    cells = checks.finite_array("positions", positions)
    if cells.shape[1:] != (2,):
        raise ValueError(f"positions has shape {cells.shape}; pass (S, 2), rows and columns")
    whole = (cells >= 0) & (cells == cells.round())
    checks.require(whole, "positions", cells, "pass whole numbers from 0")
    if np.prod(cells.max(0, initial=0) + 1) > MOST_CELLS:
        raise ValueError(f"positions spans over {MOST_CELLS:,} cells; number them more closely")
    cells = cells.astype(np.int64)
    if len(np.unique(cells @ [MOST_CELLS, 1])) < len(cells):
        raise ValueError("positions has two states in one cell; give each its own")
    return cells
