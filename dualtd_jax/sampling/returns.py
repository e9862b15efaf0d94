"""What a log says that values are: its discounted returns."""

from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.sampling.transition import Transition

MOST_UNSEEN = 0.01  # of a return's weight


def discounted_returns(steps: Transition, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Each step's return G = ρ(r + γG′) to the end of its stretch, and whether that is all of it.

    A stretch that is cut off hides the rest, which weighs γ to the power of the steps until then.
    """
    ended, count = steps.terminated | steps.truncated, len(steps.reward)
    returns, carried = steps.ratio * steps.reward, steps.ratio * gamma * ~ended
    with np.errstate(over="ignore", invalid="ignore"):
        for span in 2 ** np.arange(count.bit_length()):  # each round doubles the steps summed
            if not carried.any():
                break
            returns[:-span] += carried[:-span] * returns[span:]
            carried[:-span] *= carried[span:].copy()
    ends = np.flatnonzero(ended)
    end = ends.repeat(np.diff(ends, prepend=-1))
    return returns, steps.terminated[end] | (gamma ** (end + 1 - np.arange(count)) <= MOST_UNSEEN)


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
        columns = [_by_group(steps, gamma, group) for gamma in gammas]
        return cls(observations, *(np.stack(x, -1) for x in zip(*columns, strict=True)))


def _by_group(steps: Transition, gamma: float, group: np.ndarray) -> tuple[Any, ...]:
    returns, whole = discounted_returns(steps, gamma)
    if not whole.any():
        raise ValueError(
            f"at gamma={gamma:g}, no held-out episode terminates or lasts until its return is "
            f"{1 - MOST_UNSEEN:.0%} complete; hold out longer ones, lower gamma, or pass a score"
        )
    if not np.abs(returns).max() < 1e150:
        raise ValueError(f"at gamma={gamma:g}, the held-out returns overflow; pass a score")
    counts = np.bincount(group, whole)
    means = np.bincount(group, returns * whole) / np.maximum(counts, 1)
    return means, counts / counts.sum(), np.mean((returns - means[group])[whole] ** 2)
