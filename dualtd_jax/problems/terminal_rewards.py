"""A terminal state pays nothing, so a reward that is meant for reaching it would vanish."""

from collections.abc import Sequence

import numpy as np

from dualtd_jax.problems.labels import label_of


def refuse_lost_rewards(
    columns: Sequence[np.ndarray], terminal: np.ndarray, labels: np.ndarray | None = None
) -> None:
    """Refuse a marked terminal state whose own outcomes pay something for being there.

    They do not if they only repeat the usual reward of a step, or what a step into the state pays,
    or if they are ordinary outcomes that the mark cuts off.

    Args:
      columns: the state, action, next state, probability and reward of each outcome, as given.
    """
    state, _, _, probability, reward = columns[:5]
    known = (probability > 0) & np.isfinite(reward)
    if not (known & terminal[state] & (reward != 0)).any():
        return
    state, action, next_state, probability, reward = (x[known] for x in columns[:5])
    own, states = terminal[state], len(terminal)
    if own.all():
        return

    def among(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(chosen, minlength=states) > 0

    amount = np.zeros(states)
    amount[state[own]] = reward[own]
    varies = among(state[own & (reward != amount[state])])
    pairs = np.unique(state * (action.max() + np.int64(1)) + action, return_inverse=True)[1]
    amounts, which = np.unique(reward[~own], return_inverse=True)
    frequency = np.bincount(which, probability[~own]).round(6)
    usual = amounts[frequency == frequency.max()]

    # Rewards by state and action hold the mean of those that are paid on entering.
    on_entering = np.where(terminal[next_state], amount[next_state], usual[0])
    given, implied = (np.bincount(pairs, probability * x)[pairs] for x in (reward, on_entering))
    paid = (reward == amount[next_state]) | np.isclose(given, implied, rtol=1e-6, atol=0)
    is_ordinary = np.abs(reward - amounts.mean()) <= 2 * np.ptp(amounts)
    harmless = np.where(
        varies[state],
        (among(state[own & ~terminal[next_state]])[state] & is_ordinary) | np.isin(reward, amounts),
        among(next_state[~own & paid])[state] | np.isin(reward, usual),
    )
    entered = among(next_state[~own])[state]
    for at in np.flatnonzero(own & entered & (reward != 0) & ~harmless)[:1]:
        raise ValueError(
            f"state {label_of(labels, state[at])} is terminal, so its reward {reward[at]:g} would "
            "never be paid; give it to the steps that enter the state, as rewards of shape "
            "(1, 1, S) do, or set it to 0"
        )
