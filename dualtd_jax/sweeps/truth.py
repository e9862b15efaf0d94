"""A sweep's exact references, in float64 on the host, and what they say about precision."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import Array, Scalar
from dualtd_jax.exact import moves, sums, visits
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.run.metrics import Metric, Prepared, Solved
from dualtd_jax.run.reference import largest_sampled_reward, unsolved_reference
from dualtd_jax.run.task import Reference
from dualtd_jax.sources.monte_carlo import Rollouts, estimates
from dualtd_jax.sources.samplers import Sampler, sampler_of
from dualtd_jax.sources.source import Simulator

_ROUNDING = 2.0**-24
_SHARE_OF_VALUES = 1e-4
_SHARE_OF_ERROR = 1e-2
_EXTREME = 1e12
_ENTRIES_AT_ONCE = 2**22

_prepared = jax.jit(Metric.prepared, static_argnums=(1, 3))


class Truth:
    """A problem's exact solution at each of some discounts, along the last axis."""

    def __init__(self, problem: Problem, gammas: np.ndarray, max_steps: int) -> None:
        self.problem, self.gammas, self.max_steps = problem, np.sort(gammas), max_steps
        rewards = np.stack([problem.expected_reward, np.ones(problem.states)]) * ~problem.terminal
        with ThreadPoolExecutor(1) as pool:  # SciPy's products release the interpreter
            shares = pool.submit(visits.shares, problem, max_steps)
            found = sums.discounted_sums(problem, self.gammas, rewards)
        self.distribution = visits.require_settled(shares.result(), max_steps)
        found = sums.require_found(found, self.gammas)
        self.values, horizons = np.where(problem.reachable[:, None], found, 0)
        self.horizon = horizons.max(0)  # 1/(1−γ), or less where episodes terminate
        self.scale = np.maximum(np.abs(self.values).max(0), largest_sampled_reward(problem))

    @cached_property
    def sampler(self) -> Sampler:
        return sampler_of(self.problem)

    def in_span(self, features: Array | None) -> "TruthInSpan":
        return TruthInSpan(self, features)

    def distribution_at(self, place: int) -> np.ndarray:
        """The weights of the error at a place in `gammas`. Only γ=1 may have its own."""
        return self.distribution

    def prepared(
        self, name: str, metric: Metric, learner: Learner, setting: dict[str, float]
    ) -> Prepared:
        """A metric's exact numbers for one setting, in float64."""
        at = int(np.searchsorted(self.gammas, setting["gamma"]))
        hyper = Hyper.unchecked(**{"lam": 0.0, "step_size": None} | setting)
        with jax.enable_x64(True):
            solved = Solved.of(
                self.problem, learner, hyper, self.values[:, at], self.distribution_at(at)
            )
            if metric.kind not in ("limit", "occupancy"):  # so that learners share one compilation
                solved = solved._replace(learner=None)
            prepared = jax.device_get(
                _prepared(metric.sized(self.problem), name, solved, self.max_steps)
            )
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(prepared)):
            named = " and ".join(f"{axis}={value:g}" for axis, value in setting.items())
            raise ValueError(
                f"at {named} its weights never settle, or do so in states beyond max_steps, "
                "so it has no known limit; "
                "choose another error, or leave that setting out"
            )
        return prepared

    def slowness(self, features: Array, sizes: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """`TruthInSpan._slowness` of features with these singular values and directions."""
        if not len(sizes):
            return np.zeros(len(self.gammas))
        basis = np.asarray(features) @ (directions.T / sizes)  # orthonormal in D
        following = moves.continuing(self.problem) @ basis
        following *= self.distribution[:, None]
        overlap, identity = basis.T @ following, np.eye(len(sizes))
        parts = 1 + len(self.gammas) * overlap.size // _ENTRIES_AT_ONCE
        least = [
            np.linalg.svdvals(sizes[:, None] * (identity - gammas[:, None, None] * overlap))[:, -1]
            for gammas in np.array_split(self.gammas, parts)
        ]
        with np.errstate(divide="ignore"):
            return 1 / (np.concatenate(least) * sizes[-1])

    def steps_to_terminate(self, guess: float) -> float:
        """The mean number of steps between terminations, or the guess where that is unknown."""
        state, *_, terminated = self.problem.outcomes
        chances = moves.chances(self.problem, sampled=True)[terminated]
        rate = self.distribution[state[terminated]] @ chances
        return 1 / float(rate) if rate else np.inf


class TruthInSpan:
    """The exact values, split into their projection onto a learner's features and the rest.

    With features, the error splits into a floor that no weights get below and a distance within
    the features' span, which takes k² operations to measure where the plain sum takes S·k.
    """

    def __init__(self, truth: Truth, features: Array | None) -> None:
        self._truth, self._features = truth, features
        self._reference, self._sizes, self._directions = self._weighted(truth.distribution)
        last = truth.distribution_at(-1)
        self._undiscounted = (
            None if np.array_equal(last, truth.distribution) else self._weighted(last)[0]
        )

    def _weighted(self, distribution: np.ndarray) -> tuple[Reference, np.ndarray, np.ndarray]:
        """The reference, and the singular values and directions of the weighted features."""
        truth = self._truth
        if self._features is None:
            floor, none = np.zeros(len(truth.gammas)), np.zeros(0)
            return Reference(truth.values, distribution, truth.scale, floor), none, none
        root = np.sqrt(distribution)[:, None]
        basis, sizes, directions = _decompose(root * np.asarray(self._features, np.float64))
        inside = basis.T @ (root * truth.values)
        floor = np.linalg.norm(root * truth.values - basis @ inside, axis=0)
        condensed = sizes[:, None] * directions
        reference = Reference(inside, np.ones(len(sizes)), truth.scale, floor, condensed)
        used = sizes > sizes[0] * 1e-7  # weights do not move along the rest
        return reference, sizes[used], directions[used]

    def reference(self, gamma: np.ndarray) -> Reference:
        """The reference for runs at these discounts, whose axes it gets as lanes."""
        at, lanes = np.searchsorted(self._truth.gammas, gamma), (..., *[None] * np.ndim(gamma))

        def in_lanes(reference: Reference) -> Reference:
            values, weights, scale, floor, features, *_ = reference
            features = None if features is None else features[lanes]
            return Reference(values[:, at], weights[lanes], scale[at], floor[at], features)

        usual = in_lanes(self._reference)
        if self._undiscounted is None:
            return usual
        return jax.tree.map(partial(np.where, gamma == 1), in_lanes(self._undiscounted), usual)

    def needs_float64(
        self, learner: Learner, settings: Hyper, steps: int, floored: bool
    ) -> np.ndarray:
        least = learner.least_step_size(settings, steps, self._truth.distribution)
        return (
            self.stalls_in_float32(settings.gamma, least, steps, floored)
            | learner.prefers_float64()
        )

    def stalls_in_float32(
        self, gamma: np.ndarray, step_size: Scalar, steps: int, floored: bool
    ) -> np.ndarray:
        """Whether float32 rounding could show in the errors of these settings.

        Each update may lose a rounding's worth of the values, and a run remembers the losses for
        slowness/α updates. They must stay a small share of the values or, if the error is
        `floored`, of its floor.
        """
        truth, at = self._truth, np.searchsorted(self._truth.gammas, gamma)
        size = np.sqrt(truth.distribution @ truth.values**2)[at]
        with np.errstate(divide="ignore", invalid="ignore"):
            remembered = np.fmin(steps, self._slowness[at] / step_size)
            # γ is rounded too, which moves 1/(1−γ) by that many roundings.
            remembered = np.fmax(remembered, np.where(gamma < 1, 1 / (1 - gamma), 0))
        floor = self._reference.floor[at] * floored
        allowed = np.maximum(_SHARE_OF_VALUES * size, _SHARE_OF_ERROR * floor)
        # The default step size squares differences of values, which must stay in float32's range.
        extreme = (size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME))
        return extreme | (_ROUNDING * remembered * size > allowed)

    @cached_property
    def _slowness(self) -> np.ndarray:
        """The time constant of TD(0)'s slowest direction at α=1."""
        if self._features is None:
            return self._truth.horizon
        return self._truth.slowness(self._features, self._sizes, self._directions)


class Unsolved:
    """Stands in for a `Truth` and its `TruthInSpan` on a simulator, which has neither."""

    def __init__(
        self, source: Simulator, acts: bool, dtype: np.dtype | None, max_steps: int
    ) -> None:
        self._precision, self._max_steps = partial(jax.enable_x64, dtype == np.float64), max_steps
        with self._precision():
            self.problem, self.sampler = source, sampler_of(source, acts)
            self._reference = jax.device_get(unsolved_reference(source, {}))

    def in_span(self, features: Array | None) -> "Unsolved":
        return self

    def reference(self, gamma: np.ndarray) -> Reference:
        return jax.tree.map(lambda x: x[..., None], self._reference)

    def needs_float64(self, learner: Learner, settings: Hyper, steps: int, floored: bool) -> bool:
        """Never, as a source may draw other steps in float64. Kahan summation prevents stalls."""
        return False

    def prepared(
        self, name: str, metric: Metric, learner: Learner, setting: dict[str, float]
    ) -> Prepared:
        with self._precision():
            return metric.on_simulator(name, self.problem, setting["gamma"], self._max_steps)

    def standard_error(self, plan: Rollouts, gamma: float) -> float:
        """That of the Monte Carlo values."""
        with self._precision():
            return float(estimates(self.problem, gamma, self._max_steps, plan).standard_error)

    def steps_to_terminate(self, guess: float) -> float:
        return guess


def _decompose(matrix: np.ndarray) -> Any:
    """The thin SVD. For a tall matrix, AᵀA gives it ten times as fast, but squares the rounding."""
    with np.errstate(over="ignore", invalid="ignore"):
        gram = matrix.T @ matrix if len(matrix) >= matrix.shape[1] else None
    if gram is not None and np.isfinite(gram).all():
        _, squares, directions = np.linalg.svd(gram, hermitian=True)
        if squares[-1] > 1e-6 * squares[0]:
            sizes = np.sqrt(squares)
            return matrix @ (directions.T / sizes), sizes, directions
    return np.linalg.svd(matrix, full_matrices=False)
