"""Small chains from the literature on temporal-difference learning."""

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.problems.problem import Problem

MOST_STATES = 10**7


def random_walk(states: int = 5, left: float = 0.0, right: float = 1.0) -> Problem:
    """Sutton and Barto's random walk (example 6.2), which starts in the middle of the chain.

    States 1 to `states` step left or right with equal probability. The two ends are terminal, and
    reaching one gives the reward `left` or `right`. The book's 19-state walk has `left=-1`.

    >>> random_walk(19, left=-1)
    Problem(states=21, actions=1)
    """
    last = checks.whole_number("states", states, most=MOST_STATES) + 1
    left, right = checks.finite_number("left", left), checks.finite_number("right", right)
    state = np.arange(1, last).repeat(2)
    next_state = state + np.tile([-1, 1], last - 1)
    reward = left * (next_state == 0) + right * (next_state == last)
    every = np.arange(last + 1)
    return Problem.from_outcomes(
        state, 0, next_state, 0.5, reward, initial=every == last // 2, terminal=every % last == 0
    )


def boyan_chain(states: int = 13) -> Problem:
    """Boyan's (2002) chain, which runs from its last state down to the terminal state 0.

    Each step goes down by one or two states, with the reward −3, or −2 from state 1. At γ=1, the
    values are v(i) = −2i.
    """
    states = checks.whole_number("states", states, least=2, most=MOST_STATES)
    state = np.arange(1, states).repeat(2)
    next_state = np.maximum(state - np.tile([1, 2], states - 1), 0)
    reward, every = np.where(state == 1, -2, -3), np.arange(states)
    return Problem.from_outcomes(
        state, 0, next_state, 0.5, reward, initial=every == states - 1, terminal=every == 0
    )


def baird_star(reward: float = 0.0) -> Problem:
    """Baird's counterexample, as in Sutton and Barto's figure 11.1.

    "solid" leads to state 6 and "dashed" to any of the other six. The target policy always
    takes "solid", and the behaviour policy takes it with probability 1/7.

    Args:
      reward: the reward for leaving state 6. With 0, as published, every dual feature is 0.
    """
    transitions = np.broadcast_to([[1 / 6] * 6 + [0], [0] * 6 + [1]], (7, 2, 7))
    rewards = np.r_[np.zeros(6), checks.finite_number("reward", reward)]
    problem = Problem.from_arrays(
        transitions, rewards, policy=[[0, 1]] * 7, behavior=[[6 / 7, 1 / 7]] * 7
    )
    return problem.with_labels(actions=["dashed", "solid"])


def collision() -> Problem:
    """Ghiassian and Sutton's (2021) Collision task: eight states in a row, then a terminal one.

    Episodes start in the first four states. The target policy drives forward, and gets the reward 1
    on leaving the eighth. In the last four states, the behaviour policy turns away half the time,
    which ends the episode.
    """
    state, action = np.r_[0:8, 4:8], np.repeat([0, 1], [8, 4])
    next_state = np.where(action, 8, state + 1)
    return Problem.from_outcomes(
        *(state, action, next_state, 1, (state == 7) & (action == 0), next_state == 8),
        policy=np.zeros(9),
        behavior=[[1, 0]] * 4 + [[0.5, 0.5]] * 5,
        initial=[0.25] * 4 + [0] * 5,
        action_labels=["forward", "turn away"],
    )
