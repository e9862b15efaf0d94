"""Reading an MDP from dense arrays. Errors give indices in the user's own axis order."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np
import scipy  # its subpackages load on first use
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems.labels import label_of
from dualtd_jax.problems.terminal_rewards import refuse_lost_rewards

SparseList: TypeAlias = Sequence["scipy.sparse.sparray"]  # a sparse matrix per action
Matrices: TypeAlias = "ArrayLike | SparseList"


def read_layout(layout: str) -> list[int]:
    """The positions of the state, action and next-state axes in a layout such as "SAN"."""
    if not isinstance(layout, str) or sorted(layout.upper()) != ["A", "N", "S"]:
        raise ValueError(
            f"layout is {layout!r}; name the axes of transitions with S (state), A (action) "
            "and N (next state), once each, such as 'SAN'"
        )
    return [layout.upper().index(letter) for letter in "SAN"]


def read_model(
    transitions: Matrices,
    rewards: Matrices,
    layout: str,
    terminal: ArrayLike | None,
    available: ArrayLike | None,
) -> tuple[tuple[np.ndarray, ...], np.ndarray, int]:
    """Validate a dense model, and make its terminal states absorbing.

    Returns the columns of `Outcomes`, the mask of terminal states, and the number of actions.
    """
    axes, transitions = read_layout(layout), checks.real_array("transitions", transitions)
    shape = transitions.shape
    if len(shape) != 3 or shape[axes[0]] != shape[axes[2]] or 0 in shape:
        raise ValueError(
            f"transitions has shape {shape}; layout={layout!r} needs three non-empty axes, with "
            "as many next states (N) as states (S): reshape it or change layout"
        )
    model = transitions.transpose(axes)  # a view, so writing to it changes `transitions`
    terminal = read_terminal(terminal, len(model))
    if is_sparse_list(rewards):
        rewards = np.moveaxis(checks.real_view("rewards", list(map(as_array, rewards))), 0, axes[1])
    rewards = checks.real_array("rewards", as_array(rewards))
    view = by_outcome(rewards, len(model), model.shape[1], axes)
    table, filled = np.broadcast_to(view, model.shape), np.asarray(model.any(2))
    penalized = np.isneginf(view)
    unavailable = np.where(filled, (penalized & (model > 0)).any(2), penalized.any(2))
    used = used_rows(available, terminal, filled, unavailable)
    ending = _given_for_terminal_states(model, table, terminal)

    ignored = ~used | unavailable
    model[ignored] = np.arange(len(model)) == 0  # any distribution, to pass the check
    model = checks.distributions("transitions", transitions, axes[2]).transpose(axes)
    require_allowed(rewards, view, ~used)
    model[ignored] = 0
    if ending[-1].any():
        both = zip(_nonzero_outcomes(model, table), ending, strict=True)
        refuse_lost_rewards(list(map(np.concatenate, both)), terminal)
    model[terminal, :, terminal] = 1
    state, action, next_state, probability, reward = _nonzero_outcomes(model, table)
    reward[terminal[state]] = 0
    columns = state, action, next_state, probability, reward, terminal[next_state]
    return columns, terminal, model.shape[1]


def _nonzero_outcomes(model: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, ...]:
    where = np.nonzero(model)
    return *(index.astype(np.int32) for index in where), model[where], rewards[where]


def _given_for_terminal_states(
    model: np.ndarray, rewards: np.ndarray, terminal: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The outcomes that the user gave for terminal states. An empty row counts as a self-loop."""
    states = np.flatnonzero(terminal)
    rows = np.nan_to_num(model[states]).clip(0, 1)
    rows[np.arange(len(states)), :, states] += ~rows.any(2)
    row, *rest = _nonzero_outcomes(rows, rewards[states])
    return states[row], *rest


def used_rows(
    available: ArrayLike | None, terminal: np.ndarray, filled: np.ndarray, unavailable: np.ndarray
) -> np.ndarray:
    """The mask of state-action pairs to read, (S, A). Only `unavailable` ones may be empty."""
    used = np.broadcast_to(~terminal[:, None], filled.shape)
    if available is not None:
        used = used & checks.mask("available", available, used.shape, "a flag per state and action")
    for state, action in np.argwhere(used & ~filled & ~unavailable)[:1]:
        raise ValueError(
            f"transitions sums to 0 for state {state} and action {action}; fill that row in, or "
            "mark the action False in available, (S, A), or the state True in terminal"
        )
    require_an_action(used.any(1) & ~(used & ~unavailable).any(1))
    return used


def require_an_action(all_unavailable: np.ndarray, labels: np.ndarray | None = None) -> None:
    for state in np.flatnonzero(all_unavailable)[:1]:
        raise ValueError(
            f"every action of state {label_of(labels, state)} has the reward -inf, so none is "
            "available; give one a finite reward, or mark the state as terminal"
        )


def read_terminal(terminal: ArrayLike | None, states: int) -> np.ndarray:
    if terminal is None:
        return np.zeros(states, bool)
    mask = checks.mask("terminal", terminal, (states,), "a boolean mask over states")
    if mask.all():
        raise ValueError("terminal marks every state; leave at least one for episodes to start in")
    return mask


def is_sparse_list(matrices: object) -> TypeGuard[SparseList]:
    """Whether this is a list with a sparse matrix in it. It avoids SciPy's slow import."""
    listed = isinstance(matrices, list | tuple) or getattr(matrices, "dtype", None) == "O"
    return listed and any(hasattr(matrix, "tocoo") for matrix in cast(Sequence[object], matrices))


def as_array(matrix: object) -> Any:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def by_outcome(rewards: np.ndarray, states: int, actions: int, axes: list[int]) -> np.ndarray:
    """A view of `rewards` that broadcasts to (S, A, S). `axes` is the layout if it is 3-D."""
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
    """Reject NaN and +inf rewards, except in `ignored` pairs. `view` comes from `by_outcome`."""
    shared = tuple(axis for axis in (0, 1) if view.shape[axis] == 1)
    view[ignored[..., None].all(shared, keepdims=True) & ~np.isfinite(view)] = 0
    cure = "replace it with a finite number, or with -inf for an action that is not available"
    checks.require(rewards < np.inf, "rewards", rewards, cure)
