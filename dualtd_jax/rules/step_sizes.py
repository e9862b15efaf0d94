"""The step sizes that apply when none is given.

Most decay like c/t. Too small a c leaves slow directions unlearned, and too large a c adds noise,
so TD(λ) estimates c from how slowly it converges. `benchmarks/defaults.py` chose the constants. A
rule whose direction is not an eligibility trace gets a fixed c.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.checks import LARGEST_COUNT
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Index, Scalar
from dualtd_jax.core.vectors import Sparse, Vector, dot, length, row, safe_root, when, with_row
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.sample import Sample


class State(Protocol):
    """The parts of a learner's state that a default step size reads."""

    @property
    def weights(self) -> jax.Array: ...

    @property
    def memory(self) -> Any: ...

    @property
    def statistics(self) -> Any: ...


class DefaultStep(ABC):
    """A step size that adapts to running statistics of the steps."""

    def init(self, weights: jax.Array) -> Any:
        """The first statistics. Default: a count of steps, and a running mean."""
        return jnp.zeros((), jnp.int32), jnp.zeros((), weights.dtype)

    @abstractmethod
    def size(
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        """This step's α, chosen before the increment is known, and the new statistics."""

    def scale(
        self, increment: Increment, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[Increment, Any]:
        """The increment times its step size, and the new statistics."""
        size, statistics = self.size(state, sample, step, hyper)
        return increment.times(size), statistics

    def least(self, steps: int, distribution: np.ndarray, features: np.ndarray) -> float:
        """About the smallest α of a run of this many steps, or 0 if it is unknown."""
        return 0.0


def count_up(count: jax.Array) -> jax.Array:
    """`count + 1`, stopping at the largest int32: wrapping would make step sizes negative."""
    return jnp.minimum(count, LARGEST_COUNT - 1) + 1


class UnitStep(DefaultStep):
    """α = 1, for a rule that limits its own steps."""

    def size(
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        return jnp.ones((), state.weights.dtype), state.statistics


@dataclass(frozen=True)
class NormalizedStep(DefaultStep):
    """For features under any rule: α = 0.1/E‖f‖² · T/(T + t), with E a running mean."""

    patience: float = 1000  # T

    def size(
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        count, mean_square = state.statistics
        time = count.astype(mean_square.dtype)
        mean_square += (_square(sample.features) - mean_square) / (time + 1)
        size = self.patience / 10 / (_unless_zero(mean_square) * (self.patience + time))
        statistics = when(step.valid, lambda _: (count_up(count), mean_square), state.statistics)
        return size, statistics

    def least(self, steps: int, distribution: np.ndarray, features: np.ndarray) -> float:
        return (
            self.patience
            / 10
            / ((self.patience + steps) * (distribution @ np.square(features).sum(1) or 1))
        )


@dataclass(frozen=True)
class RootStep(DefaultStep):
    """For gradient rules. Their curvature is about the square of TD's, too small for a c/t decay.

    1/α = 4E[x]·√(1 + t/20k), and at least this step's x. The rule's reach x is how far a step of
    size 1 can move a value, per unit of error.
    """

    reach: Callable[[Any, Sample, Hyper], jax.Array]  # x, from the rule's memory

    def size(
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        (count, mean), reach = state.statistics, self.reach(state.memory, sample, hyper)
        time = count.astype(mean.dtype)
        mean += (reach - mean) / (time + 1)
        inverse = 4 * mean * jnp.sqrt(1 + time * (1 / (20 * len(state.weights))))
        statistics = when(step.valid, lambda _: (count_up(count), mean), state.statistics)
        return 1 / _unless_zero(jnp.maximum(inverse, reach)), statistics


class Drift(NamedTuple):
    """Running means, where d = w − `earlier` is the drift of the weights and g = f − γf′.

    `restoring` estimates −dᵀAd, where Aw + b is the expected update.
    """

    steps: jax.Array
    earlier: jax.Array  # of the weights
    restoring: jax.Array  # of (z·d)(g·d)
    square: jax.Array  # of d·d
    reach: jax.Array  # of ‖z‖·max(‖f‖, ‖g‖): how far a step of size 1 can move a value or δ


@dataclass(frozen=True)
class DriftStep(DefaultStep):
    """For TD(λ) on features: 1/α = μt/3 + 4E[reach], where μ = −dᵀAd/dᵀd along the drift d.

    So that no single step overshoots, 1/α is also at least that step's own reach.
    """

    # A projection would undo an equal change of all weights, so on the simplex that is left out.
    on_simplex: bool = False

    def init(self, weights: jax.Array) -> Drift:
        return Drift(jnp.zeros((), jnp.int32), weights, *[jnp.zeros((), weights.dtype)] * 3)

    def scale(
        self, increment: Increment, state: State, sample: Sample, step: Transition, hyper: Hyper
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
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        """The step size that TD(0) would take."""
        unit = Increment(sample.ratio * sample.features, jnp.ones((), state.weights.dtype))
        (_, size), statistics = self.scale(unit, state, sample, step, hyper)
        return size, statistics

    def least(self, steps: int, distribution: np.ndarray, features: np.ndarray) -> float:
        return 3 / (steps * (distribution @ np.square(features).sum(1) or 1))


class Visits(NamedTuple):
    counts: jax.Array  # of each state
    steps: jax.Array
    terminations: jax.Array
    endings: jax.Array  # terminations and truncations


@dataclass(frozen=True)
class VisitStep(DefaultStep):
    """For tables: each state's own α = c/(c + its earlier visits), and αz is at most 1.

    c is the horizon of the values divided by that of the traces, and at least 6. Between 10 and 30
    it is multiplied by up to 3, because with a long horizon the first values are also further off.
    """

    is_td: bool = True  # otherwise c is 10, and nothing is clipped
    emphatic: bool = False  # then the trace is divided by the mean emphasis

    def init(self, weights: jax.Array) -> Visits:
        return Visits(jnp.zeros(len(weights), jnp.int32), *[jnp.zeros((), jnp.int32)] * 3)

    def scale(
        self, increment: Increment, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[Increment, Any]:
        (counts, steps, terminations, endings), dtype = state.statistics, increment.error.dtype
        # The visit is counted first and subtracted later, or XLA would copy all the old counts.
        ((current, _),) = cast(Sparse, sample.features).entries
        counts = with_row(counts, current, when(step.valid, count_up, row(counts, current)))

        def decay_rate(discount: Scalar, stops: jax.Array) -> jax.Array:
            """1/horizon up to a common factor, with a stop's probability by Laplace's rule."""
            return (1 - discount) * (steps.astype(dtype) + 2) + discount * (stops.astype(dtype) + 1)

        ahead = decay_rate(hyper.gamma * hyper.lam, endings) / decay_rate(hyper.gamma, terminations)
        patience = jnp.maximum(ahead * jnp.clip(0.1 * ahead, 1, 3), 6) if self.is_td else 10

        def scaled(trace: jax.Array, count: jax.Array, state: Index) -> jax.Array:
            earlier = jnp.where(state == current, count - 1, count).astype(dtype)
            sized = trace * (patience / (patience + earlier))
            return jnp.minimum(sized, 1) if self.is_td else sized

        direction = increment.direction
        if self.emphatic:
            follow_on = (steps.astype(dtype) + 2) / decay_rate(hyper.gamma, endings)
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
        self, state: State, sample: Sample, step: Transition, hyper: Hyper
    ) -> tuple[jax.Array, Any]:
        """The step size of the visited state, with αρ at most 1."""
        unit = Increment(sample.features, jnp.ones((), state.weights.dtype))
        (direction, _), statistics = self.scale(unit, state, sample, step, hyper)
        return jnp.minimum(length(direction), 1 / jnp.maximum(sample.ratio, 1)), statistics

    def least(self, steps: int, distribution: np.ndarray, features: np.ndarray) -> float:
        return 6 / (6 + steps * distribution.max())


def _square(features: Vector) -> jax.Array:
    if isinstance(features, Sparse):
        return jnp.asarray(sum(value * value for _, value in features.entries))
    return dot(features, features)


def _unless_zero(divisor: jax.Array) -> jax.Array:
    """The divisor is 0 only while all features have been 0, and then any step size will do."""
    return jnp.where(divisor > 0, divisor, 1)
