"""The held-out returns that learners' values are compared with."""

from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.sources.returns import cut_off, discounted_returns, stretch_bounds
from dualtd_jax.sweeps.continuation import Continuation

# Shares of the returns' weight.
_MOST_GUESSED = 0.05  # before steps are left out
_MOST_GUESSED_IN_KEPT = 0.01  # of the steps that then remain


class Targets(NamedTuple):
    """Held-out returns, by state if states are indices. The last axis is of discounts."""

    observations: Any
    means: Any
    weights: Any
    variance: Any  # around the means, which no values can explain

    @classmethod
    def of(cls, steps: Transition, gammas: np.ndarray) -> "Targets":
        observations, group = steps.state, np.arange(len(steps.reward))
        if observations.dtype.kind == "i":
            observations, group = np.unique(observations, return_inverse=True)
        continuation = Continuation(steps) if cut_off(steps).any() else None
        columns = [_by_group(*_completed(steps, x, continuation), group) for x in gammas]
        return cls(observations, *(np.stack(x, -1) for x in zip(*columns, strict=True)))


def _completed(
    steps: Transition, gamma: float, continuation: Continuation | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's whole return, and a mask of the steps to judge by.

    To leave out the returns that are cut off would select the episodes that terminate early.
    """
    returns, rest = discounted_returns(steps, gamma)
    values, guessed = (0.0, 0.0) if continuation is None else continuation.values(gamma)
    with np.errstate(over="ignore", invalid="ignore"):
        returns = returns + rest * values
    if not (np.abs(returns).max() < 1e150 and rest.max() < 1e150):
        raise ValueError(f"at gamma={gamma:g}, the held-out returns overflow; pass a score")
    kept = _kept(steps, gamma, rest, rest * guessed)
    if not kept.any():
        raise ValueError(
            f"at gamma={gamma:g}, the held-out episodes are cut off, and no other held-out steps "
            "show how they would go on; hold out more or longer episodes, lower gamma, or pass a "
            "score. If the time limit is part of the task, mark its last step as terminated"
        )
    return returns, kept


def _kept(steps: Transition, gamma: float, rest: np.ndarray, guessed: np.ndarray) -> np.ndarray:
    """All steps if the log mostly shows what follows its cuts, or else those far from any cut."""
    times = np.arange(len(rest))
    if guessed.mean() <= max(rest.mean() / 2, _MOST_GUESSED):
        return np.ones(len(times), bool)
    first, last = stretch_bounds(steps)
    if not (steps.terminated.any() and cut_off(steps)[:-1].any()):
        # No episode escaped a time limit or a gap by terminating first.
        return steps.terminated[last] | (gamma ** (last + 1 - times) <= _MOST_GUESSED_IN_KEPT)
    # The number of steps before a step says nothing of how its episode will end.
    age = times - first
    running_mean = np.bincount(age, guessed).cumsum() / np.bincount(age).cumsum()
    return age <= np.flatnonzero(running_mean <= _MOST_GUESSED_IN_KEPT).max(initial=-1)


def _by_group(returns: np.ndarray, kept: np.ndarray, group: np.ndarray) -> tuple[Any, ...]:
    counts = np.bincount(group, kept)
    means = np.bincount(group, returns * kept) / np.maximum(counts, 1)
    return means, counts / counts.sum(), np.mean((returns - means[group])[kept] ** 2)
