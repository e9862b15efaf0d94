"""The step that every representation shares: sample, rule, step size, new weights."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax import checks, pytrees
from dualtd_jax.hyper import Hyper, one_setting
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.rules import TD, Rule, Sample
from dualtd_jax.learners.step_sizes import DriftStep, NormalizedStep, VisitStep, count_up
from dualtd_jax.learners.vectors import Sparse, Vector, row, when, with_row
from dualtd_jax.pytrees import in_current_precision
from dualtd_jax.sampling.transition import Transition
from dualtd_jax.sampling.validation import checked_steps
from dualtd_jax.xla import materialize

Schedule = Callable[[Any], Any]


class LearnerState(NamedTuple):
    weights: jax.Array  # v, M or w
    memory: Any  # the rule's; for TD(λ), the trace
    steps: jax.Array  # updates so far, which stops at the largest int32
    residue: Any  # what float32 rounded away from the weights; None in float64
    statistics: Any  # what the default step size has seen
    peak_error: jax.Array  # the largest TD error, where the step size may start too large
    extra: Any = None  # the representation's own


@dataclass(frozen=True, eq=False, repr=False)
class Incremental(Learner):
    """A rule on a representation. Subclasses give the features, signal, constraint and read-out."""

    start: Any  # the first weights, or None for the representation's own
    rule: Rule = field(metadata=pytrees.STATIC)
    schedule: Schedule | None = field(metadata=pytrees.STATIC)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(states={self.state_count()}, rule={self.rule})"

    def init(self, weights: Any = None, observation: Any = None) -> LearnerState:
        """The state before any learning.

        Args:
          weights: where to start. Default: 0 in primal form, uniform in dual form.
          observation: any one observation, which function features need to show their size.
        """
        default = self._default_weights(observation)
        weights = self.start if weights is None else weights
        if weights is None:
            weights = default
        else:
            weights = jnp.asarray(checks.finite_array("weights", weights), float)
            checks.require_shape("weights", weights, default.shape, "like the learner's own")
        return LearnerState(
            weights,
            memory=self.rule.init(weights),
            steps=jnp.zeros((), jnp.int32),
            residue=_no_residue(weights),
            statistics=self._default_step.init(weights),
            peak_error=jnp.zeros(weights.shape[1:], weights.dtype),
            extra=self._init_extra(weights),
        )

    def init_for(self, observation: Any) -> LearnerState:
        return self.init(observation=observation)

    def update(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        """The state after one transition. A traced index out of range makes the weights NaN."""
        hyper = one_setting(hyper)
        self.check(hyper)
        step = checked_steps(step, self.state_count())
        # Outside a compiled loop the state is copied anyway, so the trace may as well be kept.
        return _update(self, state, step, hyper if checks.is_traced(state) else hyper.with_traces())

    def update_unchecked(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        features = self._features(step.state)
        next_features = self._next_features(step)
        sample = Sample(features, next_features, self._signal(state, step, hyper), step.ratio)
        increment, memory = self.rule.increment(state.memory, state.weights, sample, hyper)
        chex.assert_equal_shape([increment.error, sample.signal])

        peak = state.peak_error
        if self.schedule is not None or (hyper.step_size is None and not hyper.traceless):
            # A step size that starts too large lets a run blow up and recover between records.
            size = jnp.abs(jax.lax.stop_gradient(increment.error))
            peak = jnp.where(step.valid & (size > peak), size, peak)
            if isinstance(increment.direction, Sparse):  # as in `_add`, read before writing
                error, peak = materialize((increment.error, peak))
                increment = increment._replace(error=error)

        statistics = state.statistics
        if hyper.step_size is None:
            increment, statistics = self._default_step.scale(increment, state, sample, step, hyper)
        factor = 1.0 if hyper.step_size is None else hyper.step_size
        if self.schedule is not None:
            factor = factor * jnp.asarray(self.schedule(state.steps), state.weights.dtype)
        weights, residue = _add(state, increment.direction, factor * increment.error, step.valid)

        ended = step.terminated | step.truncated
        memory = when(ended, lambda memory: self.rule.restart(memory, hyper), memory)
        memory = when(step.valid, lambda _: memory, state.memory)
        steps = when(step.valid, count_up, state.steps)
        state = LearnerState(weights, memory, steps, residue, statistics, peak, state.extra)
        return self._after_step(state, step)

    def checked_state(self, state: LearnerState) -> LearnerState:
        if not isinstance(state, LearnerState):
            raise ValueError(f"state is a {type(state).__name__}; pass one from learner.init()")
        if shape := self._weights_shape():
            checks.require_shape("state.weights", state.weights, shape, "from this learner's init")
        state = jax.tree.map(in_current_precision, state)
        weights = state.weights.astype(float)
        if type(state.extra) is not type(self._init_extra(weights)):
            raise ValueError(
                "state is from another kind of learner; pass learner.init(weights=state.weights)"
            )
        residue = _no_residue(weights) if state.residue is None else state.residue
        return state._replace(weights=weights, residue=residue)

    def restarted(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        return state._replace(memory=self.rule.restart(state.memory, hyper.with_traces()))

    def on_states(self, states: int) -> Learner:
        if self.state_count() != states:
            raise ValueError(
                f"learner was built for {self.state_count()} states and the problem has {states}; "
                "build it from this problem, or from features with a row per state"
            )
        return self

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return state._replace(residue=None)

    def shares_trace(self) -> bool:
        return type(self.rule) is TD

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        size = hyper.step_size
        if size is None:
            size = self._default_step.least(steps, distribution, self.feature_table())
        if self.schedule is not None:
            times = np.geomspace(1, min(steps, checks.LARGEST_COUNT - 1), 64).astype(np.int32) - 1
            size = size * np.min(jax.vmap(self.schedule)(times))
        return size

    @property
    @abstractmethod
    def _default_step(self) -> DriftStep | NormalizedStep | VisitStep: ...

    @abstractmethod
    def _weights_shape(self) -> tuple[int, ...] | None: ...

    @abstractmethod
    def _default_weights(self, observation: Any) -> jax.Array: ...

    @abstractmethod
    def _features(self, observation: Any) -> Vector: ...

    def _next_features(self, step: Transition) -> Vector:
        features = self._features(step.next_state)
        if isinstance(features, Sparse):
            return features * when(step.terminated, lambda _: 0.0, 1.0)
        return when(step.terminated, jnp.zeros_like, features)

    def _signal(self, state: LearnerState, step: Transition, hyper: Hyper) -> jax.Array:
        return step.reward

    def _init_extra(self, weights: jax.Array) -> Any:
        return None

    def _after_step(self, state: LearnerState, step: Transition) -> LearnerState:
        return state


@jax.jit
def _update(learner: Learner, state: Any, step: Transition, hyper: Hyper) -> Any:
    return learner.update_unchecked(learner.checked_state(state), step, hyper)


def _no_residue(weights: jax.Array) -> jax.Array | None:
    return None if weights.dtype == jnp.float64 else jnp.zeros_like(weights)


def _add(state: LearnerState, direction: Vector, error: Any, valid: Any) -> tuple[jax.Array, Any]:
    """The weights and residue after adding direction ⊗ error, touching only the rows it names."""
    sums = (state.weights, state.residue)
    if not isinstance(direction, Sparse):
        change = direction.reshape(-1, *[1] * jnp.ndim(error)) * error
        return _accumulate(sums, change, valid)
    for index, coefficient in direction.entries:
        rows = jax.tree.map(lambda table, i=index: row(table, i), sums)
        rows = _accumulate(rows, coefficient * error, valid)
        if state.residue is not None:  # read both tables before writing one, or XLA copies them
            rows = materialize(rows)
        sums = jax.tree.map(lambda table, new, i=index: with_row(table, i, new), sums, rows)
    return sums


def _accumulate(sums: tuple[jax.Array, Any], change: jax.Array, valid: Any) -> Any:
    """Kahan's sum. Without it, float32 weights stop moving once a change is below their spacing."""
    weights, residue = sums
    if residue is not None:
        change = change + residue
    moved = weights + change
    lost = None if residue is None else change - (moved - weights)
    return when(valid, lambda _: (moved, lost), sums)
