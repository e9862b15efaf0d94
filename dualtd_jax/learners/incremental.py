"""The step that joins a rule to a representation: sample, increment, step size, new weights."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, programs, pytrees
from dualtd_jax.core.bits import NO_BITS, Words, one_key
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.pytrees import in_current_precision
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag, Index, PyTree, Scalar
from dualtd_jax.core.vectors import Sparse, when
from dualtd_jax.core.xla import materialize
from dualtd_jax.learners import deferred, randomness
from dualtd_jax.learners import streams as parallel
from dualtd_jax.learners.contract import Learner, weight_shape
from dualtd_jax.learners.representation import Representation
from dualtd_jax.learners.state import LearnerState, Streams, step_shape
from dualtd_jax.learners.user_code import checked_hyper, jit_signed
from dualtd_jax.rules.increments import Increment, Sums, accumulated, added, as_list
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample, td_error
from dualtd_jax.rules.step_sizes import DefaultStep
from dualtd_jax.sources.validation import checked_steps

Schedule = Callable[[Any], Any]
MOST_STREAMS = 2**24
# With fewer weights, or fewer rows for each active feature, a plain trace is as fast.
_FEWEST_DEFERRED_WEIGHTS, _FEWEST_DEFERRED_ROWS = 385, 16


class Optimizer(Protocol):
    """An optax optimiser."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Incremental(Representation, Learner):
    """What `td`, `dual_td` and the tables return: a rule on a representation.

    A subclass supplies the methods of `Representation`, and the values.
    """

    start: PyTree  # the first weights, or None for the representation's own
    rule: Rule = field(metadata=pytrees.STATIC)
    schedule: Schedule | None = field(metadata=pytrees.STATIC)
    optimizer: Optimizer | None = field(metadata=pytrees.STATIC)
    signature: str | None = field(default=None, kw_only=True, metadata=pytrees.STATIC)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(states={self.state_count()}, rule={self.rule})"

    def init(
        self,
        weights: PyTree = None,
        observation: PyTree = None,
        streams: int | None = None,
        key: jax.Array | None = None,
    ) -> LearnerState:
        """The state before any learning.

        Args:
          weights: where to start. Default: 0 in primal form, uniform in dual form.
          observation: any one observation, which function features need to show their size.
          streams: how many parallel environments share the weights. `update` then takes a step
            from each, along the first axis.
          key: a JAX key for a network's parameters and a rule's random bits. Default: a fixed one.
        """
        seed: Any = NO_BITS if key is None else tuple(one_key(key))
        default = self.initial_weights(observation, seed)
        weights = self.start if weights is None else weights
        weights = default if weights is None else checked_weights(weights, default)
        state = self._state_at(jax.tree.map(partial(jnp.asarray, dtype=float), weights))
        if streams is not None:
            streams = checks.whole_number("streams", streams, most=MOST_STREAMS)
            state = parallel.spread(self.rule, state, streams)
        return self._with_random_bits(state, seed)

    def init_for(self, observation: PyTree) -> LearnerState:
        return self.init(observation=observation)

    def seeded(self, state: LearnerState, bits: Words) -> LearnerState:
        return self._with_random_bits(state, bits)

    def _state_at(self, weights: PyTree) -> LearnerState:
        vector, _ = self.as_vector(weights)
        return LearnerState(
            weights,
            memory=self.rule.first_memory(vector, self.feature_extent()),
            steps=jnp.zeros((), jnp.int32),
            residue=_no_residue(vector),
            statistics=self._default_step.init(vector),
            peak_error=jnp.zeros(vector.shape[1:], vector.dtype),
            extra=self.initial_extra(vector),
            optimizer_state=self.optimizer and isolated(self.optimizer.init, vector),
        )

    def _with_random_bits(self, state: LearnerState, seed: Words) -> LearnerState:
        if not self.rule.uses_random_bits:
            return state
        return state._replace(random_bits=randomness.first_counter(seed, step_shape(state)))

    # The step.

    def update(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        """The state after one transition. A traced index out of range makes the weights NaN."""
        return checked_update(self, state, step, hyper)

    def update_unchecked(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        if isinstance(state, Streams):
            return parallel.update(self, state, step, hyper)
        if isinstance(state, deferred.Deferring):
            return deferred.update(self, state, step, hyper)
        terms, after = self.propose(state, step, hyper)
        after = self.moved(after, partial(added, terms=terms, valid=step.valid), hyper, step.valid)
        after = after._replace(memory=self.remembered(state, after.memory, step, hyper))
        return self.constrain(after.counted(step.valid), step)

    def propose(
        self, state: LearnerState, step: Transition, hyper: Hyper, among_many: bool = False
    ) -> tuple[list[Increment], LearnerState]:
        """What to add to the weights or give to the optimiser, and the rest of the next state."""
        rule, statistics, default = self.rule, state.statistics, self._default_step
        hyper, size = hyper.with_defaults(rule.extra_settings), hyper.step_size
        sample = self._sample(state, step, hyper, among_many)
        flat = state._replace(weights=self.as_vector(state.weights)[0])
        if rule.reads_step_size:
            if size is None:
                size, statistics = default.size(flat, sample, step, hyper)
            sample = sample._replace(step_size=self._scheduled(size, state))
        own, at_the_end, memory = self._increments(state.memory, flat.weights, sample, hyper)
        terms = own + at_the_end

        peak = state.peak_error
        if self._may_overshoot(hyper):
            largest = jnp.abs(jax.lax.stop_gradient(td_error(flat.weights, sample, hyper)))
            if self.has_sparse_features:  # Its records do not read every weight.
                largest = jnp.where(jnp.isnan(largest), jnp.inf, largest)
            peak = jnp.where(step.valid & (largest > peak), largest, peak)
            if terms and isinstance(terms[0].direction, Sparse):  # as in `added`, read then write
                error, peak = materialize((terms[0].error, peak))
                terms = [terms[0]._replace(error=error), *terms[1:]]

        if terms and not rule.applies_step_size and self.optimizer is None:
            if size is None:
                scaled = [default.scale(term, flat, sample, step, hyper) for term in terms]
                terms, statistics = [term for term, _ in scaled], scaled[0][1]
            factor = self._scheduled(size, state)
            terms = [term.times(factor) for term in terms]
        if at_the_end:
            terms = terms[: len(own)] + _only_if(
                step.terminated | step.truncated, terms[len(own) :]
            )
        counter = state.random_bits and when(step.valid, randomness.next_counter, state.random_bits)
        return terms, state._replace(
            memory=memory, statistics=statistics, peak_error=peak, random_bits=counter
        )

    def _sample(
        self, state: LearnerState, step: Transition, hyper: Hyper, among_many: bool
    ) -> Sample:
        value, features = self.linearize(state.weights, step.state)
        next_value, next_features = self.linearize(state.weights, step.next_state)
        if isinstance(next_features, Sparse):
            next_features = next_features * when(step.terminated, lambda _: 0.0, 1.0)
        else:
            next_features = when(step.terminated, jnp.zeros_like, next_features)
        if among_many and self.state_count() is None:  # or XLA calls the function for every use
            features, next_features = materialize((features, next_features))
        return Sample(
            features,
            next_features,
            self.signal(state, step, hyper),
            step.ratio,
            jnp.asarray(step.truncated),  # a kernel may pass False, and `~False` is −1
            value=value,
            next_value=when(step.terminated, jnp.zeros_like, next_value),
            discount=when(step.terminated, jnp.zeros_like, hyper.gamma),
            action=step.action,
            target_probability=step.target_probability,
            behavior_probability=step.behavior_probability,
            random_bits=state.random_bits and randomness.bits_at(state.random_bits),
            is_linear=self.is_linear,
        )

    def _increments(
        self, memory: PyTree, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[list[Increment], list[Increment], Any]:
        """The rule's increments, those that it adds if the episode ends here, and its memory."""
        own, memory = isolated(self.rule.increment, memory, weights, sample, hyper)
        own, last = as_list(own), as_list(isolated(self.rule.flush, memory, weights, sample, hyper))
        for term in own + last:
            checks.require_shape(
                "an increment's error", term.error, np.shape(sample.signal), "like the signal"
            )
        return own, last, memory

    def moved(
        self, state: LearnerState, add: Callable[[Sums], Sums], hyper: Hyper, valid: Flag
    ) -> LearnerState:
        """The state with new weights, given the function that adds what was proposed."""
        (vector, from_vector), inner = self.as_vector(state.weights), state.optimizer_state
        sums = vector, state.residue
        if self.optimizer is None:
            vector, residue = add(sums)
        else:
            increment, _ = add((jnp.zeros_like(vector), None))
            change, stepped = isolated(self.optimizer.update, -increment, inner, vector)
            change = self._scheduled(hyper.step_size, state) * change
            vector, residue = accumulated(sums, change.astype(increment.dtype), valid)
            inner = when(valid, lambda _: stepped, inner)
        return state._replace(weights=from_vector(vector), residue=residue, optimizer_state=inner)

    def remembered(
        self, before: LearnerState, memory: PyTree, step: Transition, hyper: Hyper
    ) -> Any:
        """The memory that a step leaves, given the one that the rule returned."""
        ended = step.terminated | step.truncated
        memory = when(ended, partial(self.cleared, hyper=hyper), memory)
        return when(step.valid, lambda _: memory, before.memory)

    def cleared(self, memory: PyTree, hyper: Hyper) -> Any:
        """The rule's memory as an episode's end leaves it."""
        return isolated(self.rule.restart, memory, hyper.with_defaults(self.rule.extra_settings))

    def constrain_streams(self, state: LearnerState, steps: Transition) -> LearnerState:
        """`constrain`, after a step of every parallel stream."""
        if state.extra is None:
            return state
        return jax.lax.scan(lambda state, step: (self.constrain(state, step), None), state, steps)[
            0
        ]

    @property
    def _default_step(self) -> DefaultStep:
        return self.rule.default_step(self.is_tabular, self.stays_on_simplex)

    def _scheduled(self, size: Scalar | None, state: LearnerState) -> Any:
        factor = 1.0 if size is None else size
        if self.schedule is None:
            return factor
        return factor * jnp.asarray(isolated(self.schedule, state.steps), state.peak_error.dtype)

    def _may_overshoot(self, hyper: Hyper) -> bool:
        """Whether a run could blow up and recover, so that its TD errors must be watched."""
        plain = self.is_tabular and hyper.traceless and self.schedule is self.optimizer is None
        if hyper.step_size is None:  # The default step only averages a value with its target.
            averages = self.rule.claim("direction_is_trace")
        else:
            is_td = programs.is_ours(self.rule) and self.changes_only_visited_row
            averages = hyper._is_gentle and is_td
        return self.takes_step_size() and not (plain and averages)

    # What the engine asks of a learner.

    @abstractmethod
    def block_values(
        self, state: LearnerState, first: Index, count: int, hyper: Hyper
    ) -> jax.Array:
        """The values of `count` consecutive states, whose indices are known to be in range."""

    @abstractmethod
    def _weights_like(self) -> Any:
        """A pytree with the weights' shapes, or None if those depend on the observations."""

    def setting_defaults(self) -> Mapping[str, float]:
        return self.rule.extra_settings

    def takes_step_size(self) -> bool:
        return self.rule.reads_step_size or not self.rule.applies_step_size

    def check(self, hyper: Hyper) -> None:
        self.rule.check_settings(hyper.with_defaults(self.rule.extra_settings))
        self.check_discount(hyper)

    def checked_state(self, state: LearnerState) -> LearnerState:
        if not isinstance(state, LearnerState):
            raise ValueError(f"state is a {type(state).__name__}; pass one from learner.init()")
        if (like := self._weights_like()) is not None:
            _require_like("state.weights", state.weights, like, "from this learner's init")
        state = jax.tree.map(in_current_precision, state)
        weights = jax.tree.map(lambda leaf: leaf.astype(float), state.weights)
        vector, _ = self.as_vector(weights)
        if not self._has_own_parts(state, vector):
            raise ValueError(
                "state is from another kind of learner; pass learner.init(weights=state.weights)"
            )
        residue = _no_residue(vector) if state.residue is None else state.residue
        return state._replace(weights=weights, residue=residue)

    def _has_own_parts(self, state: LearnerState, vector: jax.Array) -> bool:
        """Whether the state has the parts that this representation, rule and optimiser keep."""
        is_ours = programs.is_ours(self.rule)  # a user's rule may be given any memory
        memory = jax.eval_shape(self.rule.init, vector) if is_ours else state.memory
        inner = self.optimizer and jax.eval_shape(self.optimizer.init, vector)
        structures = map(
            jax.tree.structure, [(memory, inner), (state.memory, state.optimizer_state)]
        )
        return (
            len(set(structures)) == 1
            and type(state.extra) is type(self.initial_extra(vector))
            and (state.random_bits is not None) == bool(self.rule.uses_random_bits)
        )

    def restarted(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        return state._replace(memory=self.cleared(state.memory, hyper.with_traces()))

    def on_states(self, states: int) -> Learner:
        self._require_states(states)
        return self

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return state._replace(residue=None)

    def touched_weights(self, state: LearnerState, hyper: Hyper) -> int:
        shape, active = weight_shape(state), self.active_features()
        if active and (hyper.traceless or self.defers_trace(state, hyper)):
            return len(active.entries) * math.prod(shape[1:])
        return math.prod(shape)

    def defers_trace(self, state: LearnerState, hyper: Hyper) -> bool:
        shape, active = weight_shape(state), self.active_features()
        if not active or hyper.traceless or not self.rule.claim("_defers_trace"):
            return False
        # A table's default step size differs from row to row.
        has_one_size = hyper.step_size is not None or not self.is_tabular
        is_plain = self.optimizer is None and state.extra is None and not step_shape(state)
        is_large = shape[0] >= _FEWEST_DEFERRED_ROWS * len(active.entries)
        return (
            has_one_size and is_plain and is_large and math.prod(shape) >= _FEWEST_DEFERRED_WEIGHTS
        )

    def deferring(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        active = self.active_features()
        return (
            deferred.deferring(state, active)
            if active and self.defers_trace(state, hyper)
            else state
        )

    def prefers_float64(self) -> bool:
        return not self.takes_step_size()  # solving squares the features' condition number

    def shares_trace(self) -> bool:
        return self.is_linear and bool(self.rule.claim("shares_trace"))

    @property
    def changes_only_visited_row(self) -> bool:
        """Whether a step at λ = 0 changes no row of a table but that of the visited state."""
        plain_table = self.is_tabular and self.optimizer is None
        return plain_table and bool(self.rule.claim("changes_only_visited_row"))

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
        attributes = self.stored_attributes()
        if self.user_code().keys() - {"schedule"} or not (name and rule and attributes):
            return None
        version = {} if self.version == 1 else {"version": self.version}
        return name, {"start": self.start, "rule": rule, **version, **attributes}


@on_any_mesh
def checked_update(learner: Learner, state: PyTree, step: Transition, hyper: Hyper) -> Any:
    hyper, shape = checked_hyper(learner, hyper), step_shape(state)
    step = learner.checked_actions(checked_steps(step, learner.state_count(), shape), shape)
    # Outside a compiled loop the state is copied anyway, so the trace may as well be kept.
    return _update(learner, hyper if checks.is_traced(state) else hyper.with_traces(), state, step)


@jit_signed
def _update(learner: Learner, hyper: Hyper, state: PyTree, step: Transition) -> Any:
    return learner.update_unchecked(learner.checked_state(state), step, hyper)


def _only_if(condition: Flag, terms: list[Increment]) -> list[Increment]:
    """The increments where the condition holds. Elsewhere they are zeros, even in place of NaN."""
    if isinstance(condition, bool):
        return terms if condition else []
    return jax.tree.map(lambda x: jnp.where(condition, x, jnp.zeros_like(x)), terms)


def checked_weights(weights: PyTree, like: PyTree) -> Any:
    _require_like("weights", weights, like, "like the learner's own")
    return jax.tree.map(lambda _, leaf: checks.finite_array("weights", leaf), like, weights)


def _require_like(name: str, weights: PyTree, like: PyTree, cure: str) -> None:
    leaves, structure = jax.tree.flatten(like)
    try:
        given = structure.flatten_up_to(weights)  # type: ignore[attr-defined]
    except ValueError:
        raise ValueError(f"{name} has another structure; pass {structure}, {cure}") from None
    for leaf, own in zip(given, leaves, strict=True):
        array = leaf if hasattr(leaf, "shape") else checks.finite_array(name, leaf)
        checks.require_shape(name, array, own.shape, cure)


def _no_residue(weights: jax.Array) -> jax.Array | None:
    return None if weights.dtype == jnp.float64 else jnp.zeros_like(weights)
