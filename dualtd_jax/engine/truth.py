"""A sweep's exact references, in float64 on the host, and what they say about precision."""

from typing import Any

import jax
import numpy as np

from dualtd_jax import exact
from dualtd_jax.engine.task import Reference
from dualtd_jax.problems import Problem

_ROUNDING = 2.0**-24
_SHARE_OF_VALUES = 1e-4
_SHARE_OF_ERROR = 1e-2


class Truth:
    """A problem's exact solution at each of some discounts, along the last axis."""

    def __init__(self, problem: Problem, gammas: np.ndarray, max_steps: int) -> None:
        self.problem, self.gammas = problem, np.sort(gammas)
        payments = np.stack([problem.expected_reward, np.ones(problem.states)], axis=1)
        with jax.enable_x64(True):
            self.distribution = np.asarray(exact.state_distribution(problem, max_steps))
            self.chain = np.asarray(exact.chain(problem))
            sums = [exact.discounted_sum(problem, gamma, payments) for gamma in self.gammas]
        self.values, horizons = np.where(problem.reachable[:, None], sums, 0).T
        self.horizon = horizons.max(0)  # 1/(1−γ), or less where episodes terminate
        self.scale = np.maximum(np.abs(self.values).max(0), np.abs(problem.outcomes.reward).max())


class Yardstick:
    """The truth as a learner with these features, or with none, can see it.

    With features, the error splits into a floor that no weights get below and a distance within
    the features' span, which takes k² operations to measure where the plain sum takes S·k.
    """

    def __init__(self, truth: Truth, features: Any) -> None:
        self._truth = truth
        if features is None:
            floor = np.zeros(len(truth.gammas))
            self._reference = Reference(truth.values, truth.distribution, truth.scale, floor)
            self._slowness = truth.horizon
            return
        features = np.asarray(features, np.float64)
        root = np.sqrt(truth.distribution)[:, None]
        basis, sizes, directions = np.linalg.svd(root * features, full_matrices=False)
        inside = basis.T @ (root * truth.values)
        floor = np.linalg.norm(root * truth.values - basis @ inside, axis=0)
        condensed = sizes[:, None] * directions
        self._reference = Reference(inside, np.ones(len(sizes)), truth.scale, floor, condensed)
        used = sizes > sizes[0] * 1e-7  # weights do not move along the rest
        self._slowness = _slowness(truth, features @ directions[used].T / sizes[used], sizes[used])

    def reference(self, gamma: np.ndarray) -> Reference:
        """The reference for runs at these discounts, whose axes it gets as lanes."""
        values, weights, scale, floor, features = self._reference
        at, lanes = np.searchsorted(self._truth.gammas, gamma), (..., *[None] * np.ndim(gamma))
        features = None if features is None else features[lanes]
        return Reference(values[:, at], weights[lanes], scale[at], floor[at], features)

    def stalls_in_float32(self, gamma: np.ndarray, step_size: Any, steps: int) -> np.ndarray:
        """Whether float32 rounding could show in the errors of these settings.

        Each update may lose a rounding's worth of the values, and a run remembers the losses for
        slowness/α updates. They must stay a small share of the values or of the error's floor.
        """
        truth, at = self._truth, np.searchsorted(self._truth.gammas, gamma)
        size = np.sqrt(truth.distribution @ truth.values**2)[at]
        with np.errstate(divide="ignore", invalid="ignore"):
            remembered = np.fmin(steps, self._slowness[at] / step_size)
            # γ is rounded too, which moves 1/(1−γ) by that many roundings.
            remembered = np.fmax(remembered, np.where(gamma < 1, 1 / (1 - gamma), 0))
        allowed = np.maximum(_SHARE_OF_VALUES * size, _SHARE_OF_ERROR * self._reference.floor[at])
        return _ROUNDING * remembered * size > allowed


def _slowness(truth: Truth, basis: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The time constant of TD(0)'s slowest direction at α=1. The `basis` is orthonormal in D."""
    if not len(sizes):
        return np.zeros(len(truth.gammas))
    problem = truth.problem
    following = truth.chain @ np.where(problem.terminal[:, None], 0, basis)
    overlap = (basis.T * truth.distribution) @ following
    drift = sizes[:, None] * (np.eye(len(sizes)) - truth.gammas[:, None, None] * overlap)
    with np.errstate(divide="ignore"):
        return 1 / (np.linalg.svd(drift, compute_uv=False)[:, -1] * sizes[-1])
