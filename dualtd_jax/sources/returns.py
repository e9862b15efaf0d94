"""Monte Carlo returns from a log, with per-decision importance sampling."""

import numpy as np

from dualtd_jax.core.transition import Transition


def discounted_returns(steps: Transition, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Each step's return G = ρ(r + γG′) to the end of its stretch, and its bootstrap weight.

    The full return adds that weight times the value of the state at which the stretch is truncated.
    The weight is the product of γρ over the steps until then, or 0 if the stretch terminates.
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
    """The mask of steps that are truncated without terminating."""
    return steps.truncated & ~steps.terminated


def stretch_bounds(steps: Transition) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the first and the last step of its stretch."""
    lasts = np.flatnonzero(steps.terminated | steps.truncated)
    lengths = np.diff(lasts, prepend=-1)
    return (lasts + 1 - lengths).repeat(lengths), lasts.repeat(lengths)
