"""Reading the rewards that go with a problem's arrays, dense or sparse."""

from typing import Any

import numpy as np

from dualtd_jax.core import checks


def is_sparse_list(matrices: Any) -> bool:
    """Whether this is a list with a sparse matrix in it. SciPy is too slow to import for that."""
    listed = isinstance(matrices, list | tuple) or getattr(matrices, "dtype", None) == "O"
    return listed and any(hasattr(matrix, "tocoo") for matrix in matrices)


def as_array(matrix: Any) -> Any:
    return matrix.toarray() if hasattr(matrix, "tocoo") else matrix


def by_outcome(rewards: np.ndarray, states: int, actions: int, axes: list[int]) -> np.ndarray:
    """A view of `rewards` that broadcasts to (S, A, S). Three axes lie as `axes` says."""
    shape = tuple(np.array([states, actions, states])[np.argsort(axes)].tolist())
    if rewards.shape in [(states,), (states, actions)]:
        return rewards.reshape(states, -1, 1)
    if rewards.ndim == 3 and all(x in (1, y) for x, y in zip(rewards.shape, shape, strict=True)):
        return rewards.transpose(axes)
    raise ValueError(
        f"rewards has shape {rewards.shape}; pass {(states,)} for states, "
        f"{(states, actions)} for states and actions, or {shape} like transitions, "
        "with 1 for any axis that they do not depend on"
    )


def require_allowed(rewards: np.ndarray, view: np.ndarray, ignored: np.ndarray) -> None:
    """Refuse NaN and +inf in `rewards`, whose view is `by_outcome`, but for `ignored` pairs."""
    shared = tuple(axis for axis in (0, 1) if view.shape[axis] == 1)
    view[ignored[..., None].all(shared, keepdims=True) & ~np.isfinite(view)] = 0
    cure = "replace it with a finite number, or with -inf for an action that is not available"
    checks.require(rewards < np.inf, "rewards", rewards, cure)
