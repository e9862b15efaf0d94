"""A problem as a flat list of outcomes, and its exact solution in NumPy and SciPy alone."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import sparse

_SETTLED = 1e-13


@dataclass(frozen=True, eq=False)
class Model:
    """The first five fields have an entry per outcome, ordered by state and then by action."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray  # given the state and the action
    reward: np.ndarray
    policy: np.ndarray  # (S, A)
    terminal: np.ndarray  # (S,); these states absorb and pay nothing
    starts: np.ndarray  # the states where an episode may begin, all equally likely

    @property
    def states(self) -> int:
        return len(self.policy)

    @cached_property
    def chance(self) -> np.ndarray:
        """Each outcome's probability, given only the state."""
        return self.policy[self.state, self.action] * self.probability

    @cached_property
    def chain(self) -> sparse.csr_array:
        return sparse.csr_array((self.chance, (self.state, self.next_state)), (self.states,) * 2)

    @cached_property
    def mean_rewards(self) -> np.ndarray:
        return np.bincount(self.state, self.chance * self.reward)


@cache
def values(model: Model, gamma: float) -> np.ndarray:
    """The true v, (S,), by value iteration: a direct solve fills in on a random graph."""
    v = model.mean_rewards
    for _ in range(int(np.log(_SETTLED) / np.log(gamma))):
        v = model.mean_rewards + gamma * (model.chain @ v)
    return v


@cache
def distribution(model: Model, steps: int) -> np.ndarray:
    """D, (S,): each non-terminal state's expected share of an episode's steps."""
    now = np.bincount(model.starts, minlength=model.states) / len(model.starts)
    visits = np.zeros(model.states)
    for left in range(steps, 0, -1):
        following = now @ model.chain
        if np.abs(following - now).sum() < _SETTLED:
            visits += left * now
            break
        visits, now = visits + now, following
    visits[model.terminal] = 0
    return visits / visits.sum()


def in_rows(row: np.ndarray, *fields: np.ndarray) -> list[np.ndarray]:
    """Each field as a table, given every entry's row in ascending order. Zeros pad short rows."""
    column = np.arange(len(row)) - np.searchsorted(row, row)
    return [sparse.coo_array((field, (row, column))).toarray() for field in fields]
