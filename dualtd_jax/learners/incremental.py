"""The step that every representation shares: sample, rule, step size, new weights."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, programs, pytrees
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.pytrees import in_current_precision
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import Sparse, Vector, when
from dualtd_jax.core.xla import materialize
from dualtd_jax.learners import streams as parallel
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.state import LearnerState, Streams, step_shape
from dualtd_jax.learners.user_code import checked_hyper, jit_signed
from dualtd_jax.rules.increments import Increment, Sums, accumulated, added
from dualtd_jax.rules.rule import TD, Rule, Sample, td_error
from dualtd_jax.sources.validation import checked_steps

Schedule = Callable[[Any], Any]
MOST_STREAMS = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class Incremental(Learner):
    """What `td`, `dual_td` and the tables return: a rule on a representation.

    Subclasses give the features, signal, constraint and read-out.
    """

    start: Any  # the first weights, or None for the representation's own
    rule: Rule = field(metadata=pytrees.STATIC)
    schedule: Schedule | None = field(metadata=pytrees.STATIC)
    optimizer: Any = field(metadata=pytrees.STATIC)
    signature: str | None = field(default=None, kw_only=True, metadata=pytrees.STATIC)

    # Stored results know a built-in representation by these two, and by `_stored_attributes`.
    # Raise the version when its numbers change.
    stored_name: ClassVar[str | None] = None
    version = 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}(states={self.state_count()}, rule={self.rule})"

    def init(
        self, weights: Any = None, observation: Any = None, streams: int | None = None
    ) -> LearnerState:
        """The state before any learning.

        Args:
          weights: where to start. Default: 0 in primal form, uniform in dual form.
          observation: any one observation, which function features need to show their size.
          streams: how many parallel environments share the weights. `update` then takes a step
            from each, along the first axis.
        """
        default = self._default_weights(observation)
        weights = self.start if weights is None else weights
        if weights is None:
            weights = default
        else:
            weights = jnp.asarray(checks.finite_array("weights", weights), float)
            checks.require_shape("weights", weights, default.shape, "like the learner's own")
        state = LearnerState(
            weights,
            memory=self.rule._first_memory(weights, self._extent()),
            steps=jnp.zeros((), jnp.int32),
            residue=_no_residue(weights),
            statistics=self._default_step.init(weights),
            peak_error=jnp.zeros(weights.shape[1:], weights.dtype),
            extra=self._init_extra(weights),
            optimizer_state=self.optimizer and isolated(self.optimizer.init, weights),
        )
        if streams is None:
            return state
        streams = checks.whole_number("streams", streams, most=MOST_STREAMS)
        return parallel.spread(self.rule, state, streams)

    def init_for(self, observation: Any) -> LearnerState:
        return self.init(observation=observation)

    def update(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        """The state after one transition. A traced index out of range makes the weights NaN."""
        return checked_update(self, state, step, hyper)

    def update_unchecked(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        if isinstance(state, Streams):
            return parallel.update(self, state, step, hyper)
        terms, after = self.propose(state, step, hyper)
        after = self.moved(after, partial(added, terms=terms, valid=step.valid), hyper, step.valid)
        after = after._replace(memory=self.remembered(state, after.memory, step, hyper))
        return self._after_step(after.counted(step.valid), step)

    def propose(
        self, state: LearnerState, step: Transition, hyper: Hyper, among_many: bool = False
    ) -> tuple[list[Increment], LearnerState]:
        """What to add to the weights or give to the optimiser, and the rest of the next state."""
        rule, statistics = self.rule, state.statistics
        hyper, size = hyper.with_defaults(rule.extra_settings), hyper.step_size
        features = self._features(step.state)
        if not isinstance(features, Sparse):
            checks.require_shape("state.weights", state.weights, features.shape, "one per feature")
        next_features = self._next_features(step)
        if among_many and self.state_count() is None:  # or XLA calls the function for every use
            features, next_features = materialize((features, next_features))
        signal = self._signal(state, step, hyper)
        truncated = jnp.asarray(step.truncated)  # a kernel may pass False, and `~False` is −1
        sample = Sample(features, next_features, signal, step.ratio, truncated)
        if rule.reads_step_size:
            if size is None:
                size, statistics = self._default_step.size(rule, state, sample, step, hyper)
            sample = sample._replace(step_size=self._scheduled(size, state))
        increment, memory = isolated(rule.increment, state.memory, state.weights, sample, hyper)
        terms = increment if isinstance(increment, list) else [increment]
        for term in terms:
            checks.require_shape(
                "an increment's error", term.error, np.shape(signal), "like the signal"
            )

        peak = state.peak_error
        if self._may_overshoot(hyper):  # then a run can blow up and recover between two records
            largest = jnp.abs(jax.lax.stop_gradient(td_error(state.weights, sample, hyper)))
            peak = jnp.where(step.valid & (largest > peak), largest, peak)
            if isinstance(terms[0].direction, Sparse):  # as in `added`, read before writing
                error, peak = materialize((terms[0].error, peak))
                terms = [terms[0]._replace(error=error), *terms[1:]]

        if not rule.applies_step_size and self.optimizer is None:
            if size is None:
                scaled = [self._default_step.scale(x, state, sample, step, hyper) for x in terms]
                terms, statistics = [term for term, _ in scaled], scaled[0][1]
            factor = self._scheduled(size, state)
            terms = [term.times(factor) for term in terms]
        return terms, state._replace(memory=memory, statistics=statistics, peak_error=peak)

    def moved(
        self, state: LearnerState, add: Callable[[Sums], Sums], hyper: Hyper, valid: Any
    ) -> LearnerState:
        """The state with new weights, given the function that adds what was proposed."""
        sums, inner = (state.weights, state.residue), state.optimizer_state
        if self.optimizer is None:
            weights, residue = add(sums)
        else:
            increment, _ = add((jnp.zeros_like(state.weights), None))
            change, stepped = isolated(self.optimizer.update, -increment, inner, state.weights)
            change = self._scheduled(hyper.step_size, state) * change
            weights, residue = accumulated(sums, change.astype(increment.dtype), valid)
            inner = when(valid, lambda _: stepped, inner)
        return state._replace(weights=weights, residue=residue, optimizer_state=inner)

    def remembered(self, before: LearnerState, memory: Any, step: Transition, hyper: Hyper) -> Any:
        """The memory that a step leaves, given the one that the rule returned."""
        ended = step.terminated | step.truncated
        memory = when(ended, partial(self.cleared, hyper=hyper), memory)
        return when(step.valid, lambda _: memory, before.memory)

    def cleared(self, memory: Any, hyper: Hyper) -> Any:
        """The rule's memory as an episode's end leaves it."""
        return isolated(self.rule.restart, memory, hyper.with_defaults(self.rule.extra_settings))

    def after_steps(self, state: LearnerState, steps: Transition) -> LearnerState:
        """What the representation does after a step of every stream."""
        if state.extra is None:
            return state
        return jax.lax.scan(
            lambda state, step: (self._after_step(state, step), None), state, steps
        )[0]

    def setting_defaults(self) -> Mapping[str, float]:
        return self.rule.extra_settings

    def takes_step_size(self) -> bool:
        return self.rule.reads_step_size or not self.rule.applies_step_size

    def check(self, hyper: Hyper) -> None:
        self.rule.check_settings(hyper.with_defaults(self.rule.extra_settings))
        self._check_discount(hyper)

    def checked_state(self, state: LearnerState) -> LearnerState:
        if not isinstance(state, LearnerState):
            raise ValueError(f"state is a {type(state).__name__}; pass one from learner.init()")
        if shape := self._weights_shape():
            checks.require_shape("state.weights", state.weights, shape, "from this learner's init")
        state = jax.tree.map(in_current_precision, state)
        weights = state.weights.astype(float)
        same_extra = type(state.extra) is type(self._init_extra(weights))
        if not (same_extra and self._fits_rule_and_optimizer(state)):
            raise ValueError(
                "state is from another kind of learner; pass learner.init(weights=state.weights)"
            )
        residue = _no_residue(weights) if state.residue is None else state.residue
        return state._replace(weights=weights, residue=residue)

    def restarted(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        return state._replace(memory=self.cleared(state.memory, hyper.with_traces()))

    def on_states(self, states: int) -> Learner:
        self._require_states(states)
        return self

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return state._replace(residue=None)

    def prefers_float64(self) -> bool:
        return not self.takes_step_size()  # a solution squares the features' condition number

    def shares_trace(self) -> bool:
        return type(self.rule) is TD

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        if self.optimizer is not None or not self.takes_step_size():
            return 0.0
        size = hyper.step_size
        if size is None:
            size = self._default_step.least(steps, distribution, self.feature_table())
        if self.schedule is not None:
            times = np.geomspace(1, min(steps, checks.LARGEST_COUNT - 1), 64).astype(np.int32) - 1
            size = size * np.min(jax.vmap(self.schedule)(times))
        return size

    def user_code(self) -> dict[str, Any]:
        functions = {name: x for name, x in vars(self).items() if callable(x)}
        parts = {"learner": self, "rule": self.rule, "optimizer": self.optimizer} | functions
        code = {role: x for role, x in parts.items() if x is not None and not programs.is_ours(x)}
        # A built-in rule becomes the user's once they have set its attributes.
        return code | ({"rule": self.rule} if vars(self.rule) else {})

    def with_signature(self, signature: str) -> Self:
        return replace(self, signature=signature)

    def stored_identity(self) -> tuple[str, dict[str, object]] | None:
        """The name and the attributes by which stored results know the learner, schedule aside.

        It is None if other code than the package's has a part in the learner.
        """
        name, rule = vars(type(self)).get("stored_name"), self.rule.stored_identity()
        attributes = self._stored_attributes()
        if self.user_code().keys() - {"schedule"} or not (name and rule and attributes):
            return None
        version = {} if self.version == 1 else {"version": self.version}
        return name, {"start": self.start, "rule": rule, **version, **attributes}

    def _stored_attributes(self) -> dict[str, object] | None:
        """What the representation was built from. The keys are part of the storage format."""
        return None

    def _may_overshoot(self, hyper: Hyper) -> bool:
        """Without traces, a table's default step only averages a value with its target."""
        plain = hyper.step_size is None and self.schedule is None and self.optimizer is None
        averages = plain and hyper.traceless and getattr(self._default_step, "is_td", False)
        return self.takes_step_size() and not averages

    def _scheduled(self, size: Any, state: LearnerState) -> Any:
        factor = 1.0 if size is None else size
        if self.schedule is None:
            return factor
        return factor * jnp.asarray(isolated(self.schedule, state.steps), state.weights.dtype)

    def _fits_rule_and_optimizer(self, state: LearnerState) -> bool:
        is_ours = programs.is_ours(self.rule)
        own = (
            jax.eval_shape(self.rule.init, state.weights) if is_ours else state.memory,
            self.optimizer and jax.eval_shape(self.optimizer.init, state.weights),
        )
        return (
            len({jax.tree.structure(x) for x in (own, (state.memory, state.optimizer_state))}) == 1
        )

    def _check_discount(self, hyper: Hyper) -> None:
        pass

    def _extent(self) -> Any:
        """Each feature's largest size, or None."""
        return None

    @property
    @abstractmethod
    def _default_step(self) -> Any: ...

    @abstractmethod
    def block_values(self, state: LearnerState, first: Any, count: int, hyper: Hyper) -> jax.Array:
        """The values of `count` states in a row, which are known to be there."""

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


@on_any_mesh
def checked_update(learner: Learner, state: Any, step: Transition, hyper: Hyper) -> Any:
    hyper, shape = checked_hyper(learner, hyper), step_shape(state)
    step = learner.checked_actions(checked_steps(step, learner.state_count(), shape), shape)
    # Outside a compiled loop the state is copied anyway, so the trace may as well be kept.
    return _update(learner, hyper if checks.is_traced(state) else hyper.with_traces(), state, step)


@jit_signed
def _update(learner: Learner, hyper: Hyper, state: Any, step: Transition) -> Any:
    return learner.update_unchecked(learner.checked_state(state), step, hyper)


def _no_residue(weights: jax.Array) -> jax.Array | None:
    return None if weights.dtype == jnp.float64 else jnp.zeros_like(weights)
