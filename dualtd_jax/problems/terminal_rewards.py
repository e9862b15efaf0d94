"""Catching rewards that are put on a terminal state, where they would never be received."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dualtd_jax.problems.labels import label_of
from dualtd_jax.problems.reachability import mask_of


def refuse_lost_rewards(
    columns: Sequence[np.ndarray], terminal: np.ndarray, labels: np.ndarray | None = None
) -> None:
    """Raise a ValueError if a terminal state's own outcomes hold a reward for reaching it.

    A reward there is harmless if it only repeats the usual reward per step or the reward for
    entering the state, or if it belongs to ordinary outcomes that marking the state has cut off.

    Args:
      columns: the state, action, next state, probability and reward of each outcome, as given.
    """
    state, _, _, probability, reward = columns[:5]
    known = (probability > 0) & np.isfinite(reward)
    if not (known & terminal[state] & (reward != 0)).any():
        return
    state, action, next_state, probability, reward = (x[known] for x in columns[:5])
    from_terminal, states = terminal[state], len(terminal)
    if from_terminal.all():
        return

    among = partial(mask_of, size=states)
    terminal_reward = np.zeros(states)
    terminal_reward[state[from_terminal]] = reward[from_terminal]
    varies = among(state[from_terminal & (reward != terminal_reward[state])])
    pairs = np.unique(state * (action.max() + np.int64(1)) + action, return_inverse=True)[1]
    other_rewards, which = np.unique(reward[~from_terminal], return_inverse=True)
    frequency = np.bincount(which, probability[~from_terminal]).round(6)
    usual = other_rewards[frequency == frequency.max()]

    # Rewards given as r(s, a) are averages of the rewards for entering each next state.
    on_entering = np.where(terminal[next_state], terminal_reward[next_state], usual[0])
    given, implied = (np.bincount(pairs, probability * x)[pairs] for x in (reward, on_entering))
    received = (reward == terminal_reward[next_state]) | np.isclose(
        given, implied, rtol=1e-6, atol=0
    )
    is_ordinary = np.abs(reward - other_rewards.mean()) <= 2 * np.ptp(other_rewards)
    harmless = np.where(
        varies[state],
        (among(state[from_terminal & ~terminal[next_state]])[state] & is_ordinary)
        | np.isin(reward, other_rewards),
        among(next_state[~from_terminal & received])[state] | np.isin(reward, usual),
    )
    entered = among(next_state[~from_terminal])[state]
    for at in np.flatnonzero(from_terminal & entered & (reward != 0) & ~harmless)[:1]:
        raise ValueError(
            f"state {label_of(labels, state[at])} is terminal, so its reward {reward[at]:g} would "
            "never be paid; give it to the steps that enter the state, as rewards of shape "
            "(1, 1, S) do, or set it to 0"
        )
