"""Reading a problem's dense arrays. Errors give places in the user's own axis order."""

from typing import Any

import numpy as np

from dualtd_jax import checks


def read_model(
    transitions: Any, rewards: Any, layout: str, terminal: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transitions and rewards as (S, A, S), with terminal states absorbing, and the mask."""
    if not isinstance(layout, str) or sorted(layout.upper()) != ["A", "N", "S"]:
        raise ValueError(
            f"layout is {layout!r}; name the axes of transitions with S (state), A (action) "
            "and N (next state), once each, such as 'SAN'"
        )
    axes = [layout.upper().index(letter) for letter in "SAN"]
    transitions = checks.real_array("transitions", transitions)
    shape = transitions.shape
    if len(shape) != 3 or shape[axes[0]] != shape[axes[2]] or 0 in shape:
        raise ValueError(
            f"transitions has shape {shape}; layout={layout!r} needs three non-empty axes, with "
            "as many next states (N) as states (S): reshape it or change layout"
        )
    model = transitions.transpose(axes)  # a view, so writing to it changes `transitions`
    terminal = _read_terminal(terminal, len(model))
    model[terminal] = 0
    model[terminal, :, terminal] = 1
    model = checks.distributions("transitions", transitions, axes[2]).transpose(axes)
    return model, _read_rewards(rewards, shape, axes, terminal), terminal


def read_policy(name: str, policy: Any, terminal: np.ndarray, actions: int) -> np.ndarray:
    shape = (len(terminal), actions)
    if policy is None:
        return np.full(shape, 1 / actions)
    policy = checks.real_array(name, policy)
    checks.require_shape(name, policy, shape, "a row of action probabilities per state")
    policy[terminal] = 1 / actions
    return checks.distributions(name, policy)


def read_initial(initial: Any, terminal: np.ndarray) -> np.ndarray:
    if initial is None:
        return ~terminal / np.sum(~terminal)
    initial = checks.real_array("initial", initial)
    checks.require_shape("initial", initial, terminal.shape, "a probability per state")
    initial = checks.distributions("initial", initial)
    cure = "that state is terminal, so move its probability to a state where an episode can start"
    checks.require(~terminal | (initial == 0), "initial", initial, cure)
    return initial


def _read_terminal(terminal: Any, states: int) -> np.ndarray:
    if terminal is None:
        return np.zeros(states, bool)
    mask = checks.real_array("terminal", terminal)
    checks.require_shape("terminal", mask, (states,), "a boolean mask over states")
    checks.require((mask == 0) | (mask == 1), "terminal", mask, "pass True or False for each state")
    if mask.all():
        raise ValueError("terminal marks every state; leave at least one for episodes to start in")
    return mask.astype(bool)


def _read_rewards(
    rewards: Any, shape: tuple[int, ...], axes: list[int], terminal: np.ndarray
) -> np.ndarray:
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
    by_outcome[terminal] = 0  # a view again
    checks.require_finite("rewards", rewards)
    return np.broadcast_to(by_outcome, (states, actions, states))
