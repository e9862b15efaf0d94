"""What a log says that values are: its discounted returns."""

import numpy as np

from dualtd_jax.core.transition import Transition


def discounted_returns(steps: Transition, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Each step's return G = ρ(r + γG′) to the end of its stretch, and the weight of the rest.

    The rest is the value of the state at which the stretch is cut off. Its weight is the product
    of γρ over the steps until then, and 0 if the stretch terminates.
    """
    ended, count = steps.terminated | steps.truncated, len(steps.reward)
    sums = steps.ratio * np.stack([steps.reward, gamma * cut_off(steps)])
    carried = steps.ratio * gamma * ~ended
    with np.errstate(over="ignore", invalid="ignore"):
        for span in 2 ** np.arange(count.bit_length()):  # each round doubles the steps summed
            if not carried.any():
                break
            sums[:, :-span] += carried[:-span] * sums[:, span:]
            carried[:-span] *= carried[span:].copy()
    return sums[0], sums[1]


def cut_off(steps: Transition) -> np.ndarray:
    """A mask of the steps after which an episode goes on unrecorded."""
    return steps.truncated & ~steps.terminated


def stretch_bounds(steps: Transition) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the first and the last step of its stretch."""
    lasts = np.flatnonzero(steps.terminated | steps.truncated)
    lengths = np.diff(lasts, prepend=-1)
    return (lasts + 1 - lengths).repeat(lengths), lasts.repeat(lengths)
