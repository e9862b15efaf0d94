"""Reading a problem's dense arrays. Errors give places in the user's own axis order."""

from typing import Any

import numpy as np

from dualtd_jax import checks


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
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transitions and rewards as (S, A, S), with terminal states absorbing, and the mask."""
    axes, transitions = read_layout(layout), checks.real_array("transitions", transitions)
    shape = transitions.shape
    if len(shape) != 3 or shape[axes[0]] != shape[axes[2]] or 0 in shape:
        raise ValueError(
            f"transitions has shape {shape}; layout={layout!r} needs three non-empty axes, with "
            "as many next states (N) as states (S): reshape it or change layout"
        )
    model = transitions.transpose(axes)  # a view, so writing to it changes `transitions`
    terminal = read_terminal(terminal, len(model))
    ignored = ~used_rows(available, terminal, model.any(2))
    model[ignored] = np.arange(len(model)) == 0  # any distribution, to pass the check
    model = checks.distributions("transitions", transitions, axes[2]).transpose(axes)
    model[ignored] = 0
    model[terminal, :, terminal] = 1
    return model, _read_rewards(rewards, shape, axes, ignored), terminal


def used_rows(available: Any, terminal: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """The states and actions whose rows are read, (S, A). None may be empty."""
    used = np.broadcast_to(~terminal[:, None], filled.shape)
    if available is not None:
        used = used & checks.mask("available", available, used.shape, "a flag per state and action")
    for state, action in np.argwhere(used & ~filled)[:1]:
        raise ValueError(
            f"transitions sums to 0 for state {state} and action {action}; fill that row in, or "
            "mark the action False in available, (S, A), or the state True in terminal"
        )
    return used


def read_terminal(terminal: Any, states: int) -> np.ndarray:
    if terminal is None:
        return np.zeros(states, bool)
    mask = checks.mask("terminal", terminal, (states,), "a boolean mask over states")
    if mask.all():
        raise ValueError("terminal marks every state; leave at least one for episodes to start in")
    return mask


def _read_rewards(
    rewards: Any, shape: tuple[int, ...], axes: list[int], ignored: np.ndarray
) -> np.ndarray:
    if isinstance(rewards, list | tuple) and all(hasattr(x, "toarray") for x in rewards):
        rewards = np.moveaxis(np.array([x.toarray() for x in rewards]), 0, axes[1])
    rewards = checks.real_array("rewards", rewards)
    states, actions = shape[axes[0]], shape[axes[1]]
    if rewards.shape == shape:
        by_outcome = rewards.transpose(axes)
    elif rewards.shape in [(states,), (states, actions)]:
        by_outcome = rewards.reshape(states, -1, 1)
    else:
        raise ValueError(
            f"rewards has shape {rewards.shape}; pass {(states,)} for states, "
            f"{(states, actions)} for states and actions, or {shape} like transitions"
        )
    by_outcome[ignored if rewards.ndim > 1 else ignored.all(1)] = 0  # a view again
    checks.require_finite("rewards", rewards)
    return np.broadcast_to(by_outcome, (states, actions, states))
