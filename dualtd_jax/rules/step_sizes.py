"""The step sizes that apply when none is given.

Most fall like c/t. Too small a c leaves slow directions unlearned, and too large a c adds noise, so
TD(λ) sets c from how slowly it moves; `benchmarks/defaults.py` chose the constants. A user's
direction need not be a trace, so it gets a fixed c.

`scale` sizes an increment, and `size` gives α beforehand to a rule that reads it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.checks import LARGEST_COUNT
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import Sparse, dot, length, row, safe_root, when, with_row
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.rule import TD, Rule, Sample
from dualtd_jax.rules.traces import EmphaticTD, ReplacingTD, TrueOnlineTD

_ALONG_A_TRACE = TD, ReplacingTD, EmphaticTD, TrueOnlineTD


def for_features(rule: Rule, on_simplex: bool) -> Any:
    if type(rule) in _ALONG_A_TRACE:
        return DriftStep(on_simplex and not rule.reads_step_size)
    return RootStep() if rule.reads_step_size else NormalizedStep()


def for_table(rule: Rule) -> Any:
    if type(rule) in _ALONG_A_TRACE:
        return VisitStep(emphatic=type(rule) is EmphaticTD)
    return RootStep() if rule.reads_step_size else VisitStep(is_td=False)


def count_up(count: jax.Array) -> jax.Array:
    """`count + 1`, stopping at the largest int32: wrapping would make step sizes negative."""
    return jnp.minimum(count, LARGEST_COUNT - 1) + 1


class NormalizedStep:
    """For features under any rule: α = 0.1/E‖f‖² · 1000/(1000 + t), with E a running mean."""

    def init(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((), jnp.int32), jnp.zeros((), weights.dtype)

    def scale(
        self, increment: Increment, state: Any, sample: Any, step: Transition, hyper: Hyper
    ) -> tuple[Increment, Any]:
        count, mean_square = state.statistics
        time = count.astype(mean_square.dtype)
        mean_square += (dot(sample.features, sample.features) - mean_square) / (time + 1)
        size = 100 / (_unless_zero(mean_square) * (1000 + time))
        statistics = when(step.valid, lambda _: (count_up(count), mean_square), state.statistics)
        return increment._replace(error=size * increment.error), statistics

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return 100 / ((1000 + steps) * (distribution @ np.square(features).sum(1) or 1))


class RootStep:
    """For gradient rules, whose curvature is about the square of TD's, too small for c/t.

    1/α = 4E[x]·√(1 + t/20k), and at least this step's x, the rule's reach.
    """

    def init(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((), jnp.int32), jnp.zeros((), weights.dtype)

    def size(
        self, rule: Rule, state: Any, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        (count, mean), reach = state.statistics, rule._reach(state.memory, sample, hyper)
        time = count.astype(mean.dtype)
        mean += (reach - mean) / (time + 1)
        inverse = 4 * mean * jnp.sqrt(1 + time * (1 / (20 * len(state.weights))))
        statistics = when(step.valid, lambda _: (count_up(count), mean), state.statistics)
        return 1 / _unless_zero(jnp.maximum(inverse, reach)), statistics

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return 0.0


class Drift(NamedTuple):
    """Running means. With d = w − `earlier` and g = f − γf′, `restoring` estimates −dᵀAd."""

    steps: jax.Array
    earlier: jax.Array  # of the weights
    restoring: jax.Array  # of (z·d)(g·d)
    square: jax.Array  # of d·d
    reach: jax.Array  # of ‖z‖·max(‖f‖, ‖g‖): what a step of size 1 can do to a value or to δ


class DriftStep(NamedTuple):
    """For TD(λ) on features: 1/α = μt/3 + 4E[reach], where μ is A's curvature along the drift.

    No single step may overshoot either, so 1/α is at least its own reach.
    """

    on_simplex: bool = False  # then a change to all weights alike is undone, and is left out

    def init(self, weights: jax.Array) -> Drift:
        return Drift(jnp.zeros((), jnp.int32), weights, *[jnp.zeros((), weights.dtype)] * 3)

    def scale(
        self, increment: Increment, state: Any, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[Increment, Any]:
        before, time = state.statistics, state.statistics.steps.astype(state.weights.dtype)
        vectors: Any = (
            increment.direction,
            sample.features,
            sample.features - hyper.gamma * sample.next_features,
        )
        trace, features, slope = (x - x.mean() for x in vectors) if self.on_simplex else vectors
        longer = jnp.maximum(dot(features, features), dot(slope, slope))
        reach = safe_root(dot(trace, trace)) * safe_root(longer)
        earlier = jnp.where(before.steps == 0, state.weights, before.earlier)
        drift, rate = state.weights - earlier, 2 / (2 + time)
        after = Drift(
            count_up(before.steps),
            earlier + rate * drift,
            before.restoring + rate * (dot(trace, drift) * dot(slope, drift) - before.restoring),
            before.square + rate * (dot(drift, drift) - before.square),
            before.reach + (reach - before.reach) / (1 + time),
        )
        unit = jax.lax.stop_gradient(_unless_zero(before.square))  # or a derivative would square it
        curvature = jnp.maximum(before.restoring, 0) / unit / _unless_zero(before.square / unit)
        inverse = jnp.maximum(curvature * time * (1 / 3) + 4 * after.reach, reach)
        statistics = when(step.valid, lambda _: after, before)
        return Increment(trace, increment.error / _unless_zero(inverse)), statistics

    def size(
        self, rule: Rule, state: Any, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        """That of TD(0)."""
        unit = Increment(sample.ratio * sample.features, jnp.ones((), state.weights.dtype))
        (_, size), statistics = self.scale(unit, state, sample, step, hyper)
        return size, statistics

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return 3 / (steps * (distribution @ np.square(features).sum(1) or 1))


class Visits(NamedTuple):
    counts: jax.Array  # of each state
    steps: jax.Array
    terminations: jax.Array
    endings: jax.Array  # of either kind


class VisitStep(NamedTuple):
    """For tables: each state's own α = c/(c + its earlier visits), and αz is at most 1.

    c is the steps that values look ahead over those that traces look back, and at least 6. From 10
    to 30 it gains a factor of up to 3, as a long horizon also starts further from its values.
    """

    is_td: bool = True  # otherwise c is 10, and nothing is clipped
    emphatic: bool = False  # then the trace is divided by the mean emphasis

    def init(self, weights: jax.Array) -> Visits:
        return Visits(jnp.zeros(len(weights), jnp.int32), *[jnp.zeros((), jnp.int32)] * 3)

    def scale(
        self, increment: Increment, state: Any, sample: Any, step: Transition, hyper: Hyper
    ) -> tuple[Increment, Any]:
        (counts, steps, terminations, endings), dtype = state.statistics, increment.error.dtype
        # Counted first and discounted after: to read the old counts, XLA would copy them all.
        ((current, _),) = sample.features.entries
        counts = with_row(counts, current, when(step.valid, count_up, row(counts, current)))

        def lost(discount: Any, stops: jax.Array) -> jax.Array:
            """In proportion to the share that a step loses, by Laplace's chance of a stop."""
            return (1 - discount) * (steps.astype(dtype) + 2) + discount * (stops.astype(dtype) + 1)

        ahead = lost(hyper.gamma * hyper.lam, endings) / lost(hyper.gamma, terminations)
        patience = jnp.maximum(ahead * jnp.clip(0.1 * ahead, 1, 3), 6) if self.is_td else 10

        def scaled(trace: Any, count: jax.Array, state: Any) -> jax.Array:
            earlier = jnp.where(state == current, count - 1, count).astype(dtype)
            sized = trace * (patience / (patience + earlier))
            return jnp.minimum(sized, 1) if self.is_td else sized

        direction = increment.direction
        if self.emphatic:
            follow_on = (steps.astype(dtype) + 2) / lost(hyper.gamma, endings)
            direction = direction * (1 / (hyper.lam + (1 - hyper.lam) * follow_on))
        if isinstance(direction, Sparse):
            entries = ((i, scaled(value, row(counts, i), i)) for i, value in direction.entries)
            direction = Sparse(direction.size, tuple(entries))
        else:
            direction = scaled(direction, counts, jnp.arange(len(counts), dtype=jnp.int32))
        terminations = when(step.valid & step.terminated, count_up, terminations)
        endings = when(step.valid & (step.terminated | step.truncated), count_up, endings)
        visits = Visits(counts, when(step.valid, count_up, steps), terminations, endings)
        return increment._replace(direction=direction), visits

    def size(
        self, rule: Rule, state: Any, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        """That of the step's own state, with αρ at most 1."""
        unit = Increment(sample.features, jnp.ones((), state.weights.dtype))
        (direction, _), statistics = self.scale(unit, state, sample, step, hyper)
        return jnp.minimum(length(direction), 1 / jnp.maximum(sample.ratio, 1)), statistics

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return 6 / (6 + steps * distribution.max())


def _unless_zero(divisor: jax.Array) -> jax.Array:
    """While every feature has been zero, so is the increment, and any size will do."""
    return jnp.where(divisor > 0, divisor, 1)
