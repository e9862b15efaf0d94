"""Which runs share a vector on the CPU. The constants come from timing every layout."""

from typing import NamedTuple

import numpy as np

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.learners.contract import weight_shape
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels.bundles import in_order
from dualtd_jax.translator import native


class Layout(NamedTuple):
    """With one setting and one seed, vectors lie along the weights."""

    settings: int = 1
    seeds: int = 1
    repeats: int = 1  # of γ and λ among the settings, whose step sizes then share a trace
    turns: int = 1  # seeds that alternate step by step, each filling the others' waits

    @classmethod
    def best_for(cls, batch: Batch, seeds: int, on_grid: bool) -> "Layout":
        """For groups of this many seeds. Only `on_grid` do the settings' values count."""
        shape, settings = weight_shape(batch.start), len(batch.places)
        learner = batch.task.learner
        vector = native.vector_bytes() // batch.dtype.itemsize
        linear = learner.feature_table() is not None
        touched = batch.touched
        if len(shape) > 1 or touched > 384:  # lanes of that many weights would not stay in cache
            return cls()
        if learner.defers_trace(batch.start, batch.task.hyper):  # Runs settle at their own times.
            return cls()
        if linear and settings <= 3 and touched <= 16 and seeds >= 4:
            return cls(seeds=min(_power_of_two(seeds), vector))

        # With few weights, two vectors fit in registers, and each fills the other's waits.
        lanes = min(_power_of_two(settings), vector * (2 if touched <= 8 else 1))
        alone = cls(turns=8 if seeds > 1 and 1 < touched <= 16 * vector else 1)
        costs = {alone: 9 + 1.35 * touched / vector}  # of a bundle's step
        costs.setdefault(cls(lanes), 6 + 1.25 * touched)
        if on_grid and learner.shares_trace() and lanes >= vector and not 5 < touched <= 8:
            costs[cls(2 * lanes, repeats=2 * lanes // vector)] = 1.7 * costs[cls(lanes)]
            if lanes > vector:
                costs[cls(lanes, repeats=2)] = 0.86 * costs[cls(lanes)]
        every = batch.task.hyper, np.arange(settings)
        return min(costs, key=lambda layout: costs[layout] * len(layout.arrange(*every)))

    def arrange(self, hyper: Hyper, settings: np.ndarray) -> np.ndarray:
        """Which of these settings is in each lane of each bundle. Spare lanes repeat one."""
        if self.repeats == 1:
            return in_order(len(settings), self.settings)
        order = np.arange(len(settings))
        gamma, lam = (np.take(x, settings, mode="clip") for x in (hyper.gamma, hyper.lam))
        is_new = np.r_[True, (np.diff(gamma) != 0) | (np.diff(lam) != 0)]
        among_its_like = order - np.maximum.accumulate(order * is_new)
        firsts = np.flatnonzero(among_its_like % self.repeats == 0)
        lasts = np.r_[firsts[1:], len(order)] - 1
        columns = in_order(len(firsts), self.settings // self.repeats)[:, None]
        chosen = np.minimum(firsts[columns] + np.arange(self.repeats)[:, None], lasts[columns])
        return chosen.reshape(-1, self.settings)


def _power_of_two(least: int) -> int:
    return 2 ** (least - 1).bit_length()
