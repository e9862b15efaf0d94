"""Reading a problem's dense arrays. Errors give places in the user's own axis order."""

from typing import Any

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.problems.labels import label_of
from dualtd_jax.problems.rewards import as_array, by_outcome, is_sparse_list, require_allowed
from dualtd_jax.problems.terminal_rewards import refuse_lost_rewards


def read_layout(layout: str) -> list[int]:
    """The axes of the state, the action and the next state."""
    if not isinstance(layout, str) or sorted(layout.upper()) != ["A", "N", "S"]:
        raise ValueError(
            f"layout is {layout!r}; name the axes of transitions with S (state), A (action) "
            "and N (next state), once each, such as 'SAN'"
        )
    return [layout.upper().index(letter) for letter in "SAN"]


def read_model(
    transitions: Any, rewards: Any, layout: str, terminal: Any, available: Any
) -> tuple[tuple[np.ndarray, ...], np.ndarray, int]:
    """The columns of `Outcomes`, with terminal states absorbing; their mask; and the actions."""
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
    table, filled = np.broadcast_to(view, model.shape), model.any(2)
    penalized = np.isneginf(view)
    barred = np.where(filled, (penalized & (model > 0)).any(2), penalized.any(2))
    used = used_rows(available, terminal, filled, barred)
    ending = _given_for_terminal_states(model, table, terminal)

    ignored = ~used | barred
    model[ignored] = np.arange(len(model)) == 0  # any distribution, to pass the check
    model = checks.distributions("transitions", transitions, axes[2]).transpose(axes)
    require_allowed(rewards, view, ~used)
    model[ignored] = 0
    if ending[-1].any():
        both = zip(_listed(model, table), ending, strict=True)
        refuse_lost_rewards(list(map(np.concatenate, both)), terminal)
    model[terminal, :, terminal] = 1
    state, action, next_state, probability, reward = _listed(model, table)
    reward[terminal[state]] = 0
    columns = state, action, next_state, probability, reward, terminal[next_state]
    return columns, terminal, model.shape[1]


def _listed(model: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, ...]:
    where = np.nonzero(model)
    return *(index.astype(np.int32) for index in where), model[where], rewards[where]


def _given_for_terminal_states(
    model: np.ndarray, rewards: np.ndarray, terminal: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Their outcomes. Rows that say nothing stay where they are."""
    states = np.flatnonzero(terminal)
    rows = np.nan_to_num(model[states]).clip(0, 1)
    rows[np.arange(len(states)), :, states] += ~rows.any(2)
    row, *rest = _listed(rows, rewards[states])
    return states[row], *rest


def used_rows(
    available: Any, terminal: np.ndarray, filled: np.ndarray, barred: np.ndarray
) -> np.ndarray:
    """The states and actions whose rows are read, (S, A). Only `barred` ones may be empty."""
    used = np.broadcast_to(~terminal[:, None], filled.shape)
    if available is not None:
        used = used & checks.mask("available", available, used.shape, "a flag per state and action")
    for state, action in np.argwhere(used & ~filled & ~barred)[:1]:
        raise ValueError(
            f"transitions sums to 0 for state {state} and action {action}; fill that row in, or "
            "mark the action False in available, (S, A), or the state True in terminal"
        )
    require_an_action(used.any(1) & ~(used & ~barred).any(1))
    return used


def require_an_action(all_barred: np.ndarray, labels: np.ndarray | None = None) -> None:
    for state in np.flatnonzero(all_barred)[:1]:
        raise ValueError(
            f"every action of state {label_of(labels, state)} has the reward -inf, so none is "
            "available; give one a finite reward, or mark the state as terminal"
        )


def read_terminal(terminal: Any, states: int) -> np.ndarray:
    if terminal is None:
        return np.zeros(states, bool)
    mask = checks.mask("terminal", terminal, (states,), "a boolean mask over states")
    if mask.all():
        raise ValueError("terminal marks every state; leave at least one for episodes to start in")
    return mask
