"""What the peers for control share: outcomes by state and action, and q* by value iteration."""

from functools import cache
from typing import NamedTuple

import numpy as np

from peers.model import Model, in_rows

EPSILON, MAX_STEPS = 0.1, 1000
TIES = 16  # roundings, within which two values are equally good


class Tables(NamedTuple):
    probability: np.ndarray  # (S, A, outcomes), as are the next two
    reward: np.ndarray
    successor: np.ndarray
    mean_reward: np.ndarray  # (S·A,)
    optimal: np.ndarray  # (S·A,)
    weights: np.ndarray  # of the error: alike for every pair that can be taken


@cache
def tables(model: Model, gamma: float) -> Tables:
    states, actions = model.policy.shape
    fields = model.probability, model.reward, model.next_state.astype(int)
    rows = in_rows(model.state * actions + model.action, *fields)
    probability, reward, successor = (x.reshape(states, actions, -1) for x in rows)
    optimal, seen = np.zeros((states, actions)), np.isin(np.arange(states), model.starts)
    for _ in range(int(np.log(1e-13) / np.log(gamma))):
        optimal = (probability * (reward + gamma * optimal.max(1)[successor])).sum(2)
        seen[model.next_state[seen[model.state]]] = True
    taken = (seen & ~model.terminal).repeat(actions)
    mean_reward = (probability * reward).sum(2).ravel()
    return Tables(probability, reward, successor, mean_reward, optimal.ravel(), taken / taken.sum())


def initial_weights(work) -> np.ndarray:
    """q or w at 0, dual weights uniform, or H with every row on a terminal pair."""
    if work.linear:
        return np.full(work.k, work.dual / work.k, work.real)
    ends = work.model.terminal.repeat(work.problem.actions)
    if not work.dual:
        return np.zeros(len(ends), work.real)
    identity = np.eye(len(ends), dtype=work.real)
    return np.where(ends[:, None], identity, identity[ends.argmax()])
