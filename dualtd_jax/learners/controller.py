"""A learner that chooses its actions: a prediction learner whose states are state-action pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words, one_key
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.labelled import require_same_order
from dualtd_jax.core.programs import is_ours
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, Index, PyTree
from dualtd_jax.core.vectors import dot, row, rows, when, with_row
from dualtd_jax.learners import streams as parallel
from dualtd_jax.learners.agent import Agent, Choice
from dualtd_jax.learners.incremental import Schedule, checked_update
from dualtd_jax.learners.policies import (
    EpsilonGreedy,
    Policy,
    are_greedy,
    first_greedy,
    greedy_probabilities,
)
from dualtd_jax.learners.state import LearnerState, Streams
from dualtd_jax.learners.user_code import checked_hyper, jit_signed
from dualtd_jax.problems import Problem
from dualtd_jax.problems.labels import Labels
from dualtd_jax.problems.pairs import offered_actions
from dualtd_jax.sources.log import LIKE_THE_LEARNER, Log
from dualtd_jax.sources.validation import checked_index, checked_indices


class _CachedValues(NamedTuple):
    """Hr for a dual table, which saves a product with a row of H for each action."""

    values: jax.Array
    stale_pair: jax.Array  # whose row of H has changed since


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Controller(Agent):
    """What `sarsa`, `q_learning` and their dual forms return.

    The pair of state s and action a has the number s·A + a in the weights of a table.
    """

    pairs: Any  # an Incremental. With function features, its observations are tuples (s, a)
    offered: Any  # (S, A), or None if every state offers every action
    actions: int = field(metadata=pytrees.STATIC)
    greedy: bool = field(metadata=pytrees.STATIC)  # whether it bootstraps from the best action
    behavior: Policy = field(metadata=pytrees.STATIC)
    labels: Labels = field(default=Labels(), metadata=pytrees.UNSEEN)

    def __repr__(self) -> str:
        kind = "QLearning" if self.greedy else "Sarsa"
        return f"{kind}(actions={self.actions}, pairs={self.pairs})"

    def init(
        self,
        weights: PyTree = None,
        observation: PyTree = None,
        streams: int | None = None,
        key: jax.Array | None = None,
    ) -> LearnerState:
        """The state before any learning. The arguments are those of any learner's `init`."""
        if (states := self.state_count()) and self._is_value_table:
            weights = by_pair(weights, states, self.actions)
        pair = None if observation is None else (observation, 0)
        return self.pairs.init(weights, pair, streams, key)

    def update(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        """The state after a transition with its `action` and, for Sarsa, its `next_action`."""
        return checked_update(self, state, step, hyper)

    @on_any_mesh
    def act(
        self, state: LearnerState, observation: PyTree, key: jax.Array, hyper: Hyper
    ) -> jax.Array:
        """An action drawn from its policy. A traced state that is out of range gets −1."""
        hyper, in_range = checked_hyper(self, hyper), True
        if (states := self.state_count()) is not None:
            checks.require_shape("observation", observation, (), "one state, and use jax.vmap")
            observation, in_range = checked_index("observation", observation, states)
        return jnp.where(in_range, _act(self, hyper, state, observation, tuple(one_key(key))), -1)

    def action_values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        """The estimate of q, (S, A), with −inf for an action that a state does not offer."""
        values = self.pairs.values(state, hyper).reshape(-1, self.actions)
        return values if self.offered is None else jnp.where(self.offered, values, -jnp.inf)

    @on_any_mesh
    def action_value(self, state: LearnerState, observation: PyTree, hyper: Hyper) -> jax.Array:
        """One observation's action values, (A,)."""
        if (states := self.state_count()) is None:
            return self._row(state, observation, hyper)
        index, in_range = checked_index("observation", observation, states)
        found = jnp.vectorize(lambda at: self._row(state, at, hyper), signature="()->(a)")(index)
        return jnp.where(jnp.asarray(in_range)[..., None], found, jnp.nan)

    def estimates(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return self.pairs.values(state, hyper)

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        """Each state's largest action value, (S,)."""
        return self.action_values(state, hyper).max(-1)

    def value(self, state: LearnerState, observation: PyTree, hyper: Hyper) -> jax.Array:
        """One observation's largest action value."""
        return self.action_value(state, observation, hyper).max(-1)

    def choose(
        self,
        state: LearnerState,
        observation: PyTree,
        bits: Words,
        hyper: Hyper,
        known: jax.Array | None = None,
    ) -> Choice:
        """`known` is Hr, if that has already been computed."""
        values, offered = self._row(state, observation, hyper, known), self._offers(observation)
        hyper = hyper.with_defaults(self.setting_defaults())
        action = self.behavior._sample(values, offered, hyper, bits)
        distribution = self.behavior._distribution(values, offered, hyper)
        is_valid = None if is_ours(self.behavior) else (distribution >= 0).all()
        return Choice(action, row(distribution, action), is_valid)

    def first_cache(self, state: LearnerState) -> _CachedValues | None:
        reward = getattr(self.pairs, "expected_reward", None)
        if reward is None or not self.pairs.changes_only_visited_row:
            return None
        return _CachedValues((state.weights * reward).sum(1), jnp.zeros((), jnp.int32))

    def choose_and_update(
        self,
        state: LearnerState,
        cache: _CachedValues | None,
        step: Transition,
        bits: Words,
        hyper: Hyper,
    ) -> tuple[LearnerState, _CachedValues | None, Choice]:
        known = None
        if cache is not None and hyper.traceless:
            # The cache catches up a step late, as the new row would otherwise be computed twice.
            fresh = dot(self.pairs.expected_reward, row(state.weights, cache.stale_pair))
            values = with_row(cache.values, cache.stale_pair, fresh)
            cache = _CachedValues(values, self._pair(step.state, step.action))
            known = values
        choice = self.choose(state, step.next_state, bits, hyper, known)
        step = step._replace(next_action=choice.action)
        return self.update_unchecked(state, step, hyper, known), cache, choice

    def update_unchecked(
        self, state: LearnerState, step: Transition, hyper: Hyper, known: jax.Array | None = None
    ) -> LearnerState:
        over_pairs = partial(self._over_pairs, hyper.with_defaults(self.setting_defaults()), known)
        if isinstance(state, Streams):
            return parallel.update(self.pairs, state, step, hyper, over_pairs)
        return self.pairs.update_unchecked(*over_pairs(state, step), hyper)

    def checked_actions(self, steps: Transition, shape: tuple[int, ...]) -> Transition:
        names = ["action"] if self.greedy else ["action", "next_action"]
        for name in names:
            if getattr(steps, name) is None:
                other = "" if name == "action" else ", or use Q-learning, as on a Log"
                raise ValueError(f"{name} is missing; give each step one{other}")
        steps = checked_indices(steps, names, self.actions, shape)
        return steps if self.offered is None else self._only_offered(steps, names)

    def setting_defaults(self) -> Mapping[str, float]:
        return {**self.behavior.extra_settings, **self.pairs.setting_defaults()}

    def check(self, hyper: Hyper) -> None:
        self.behavior.check_settings(hyper.with_defaults(self.setting_defaults()))
        self.pairs.check(hyper)

    def check_log(self, log: Log) -> None:
        log.require_labels(self.labels.states)
        log.require_action_labels(self.labels.actions, "the learner", LIKE_THE_LEARNER)

    def state_count(self) -> int | None:
        pairs = self.pairs.state_count()
        return pairs and pairs // self.actions

    def on_states(self, states: int) -> "Controller":
        if self.state_count() is not None:
            self._require_states(states)
            return self
        every = jnp.divmod(jnp.arange(states * self.actions), self.actions)
        return replace(self, pairs=self.pairs.tabulated(every))

    def on_problem(self, problem: Problem) -> "Controller":
        require_same_order("the features", self, problem)
        learner = self.on_states(problem.states).with_actions(problem.actions)
        return replace(learner, offered=offered_actions(problem))

    def with_actions(self, actions: int) -> "Controller":
        if self.actions != actions:
            raise ValueError(
                f"learner was built for {self.actions} actions and the problem has {actions}; "
                "build it from this problem"
            )
        return self

    def feature_table(self) -> Array | None:
        return self.pairs.feature_table()

    def with_feature_table(self, features: Array) -> "Controller":
        return replace(self, pairs=self.pairs.with_feature_table(features))

    def seeded(self, state: LearnerState, bits: Words) -> LearnerState:
        return self.pairs.seeded(state, bits)

    def init_for(self, observation: PyTree) -> LearnerState:
        return self.init(observation=observation)

    def finalize(self, state: LearnerState) -> LearnerState:
        return self.pairs.finalize(state)

    def takes_step_size(self) -> bool:
        return self.pairs.takes_step_size()

    def prefers_float64(self) -> bool:
        return self.pairs.prefers_float64()

    def checked_state(self, state: LearnerState) -> LearnerState:
        return self.pairs.checked_state(state)

    def restarted(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        return self.pairs.restarted(state, hyper)

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return self.pairs.magnitude(state, hyper)

    def magnitude_at(self, state: LearnerState, observations: PyTree, hyper: Hyper) -> jax.Array:
        pairs = jnp.divmod(jnp.arange(len(observations) * self.actions), self.actions)
        return self.pairs.magnitude_at(state, (observations[pairs[0]], pairs[1]), hyper)

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return self.pairs.uncompensated(state)

    def touched_weights(self, state: LearnerState, hyper: Hyper) -> int:
        return self.pairs.touched_weights(state, hyper)

    def defers_trace(self, state: LearnerState, hyper: Hyper) -> bool:
        return self.pairs.defers_trace(state, hyper)

    def deferring(self, state: LearnerState, hyper: Hyper) -> LearnerState:
        return self.pairs.deferring(state, hyper)

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        # The learner's own choices may put every visit on one pair.
        return self.pairs.least_step_size(hyper, steps, np.ceil(distribution))

    def user_code(self) -> dict[str, Any]:
        own = {"learner": self, "policy": self.behavior}
        return self.pairs.user_code() | {role: x for role, x in own.items() if not is_ours(x)}

    @property
    def schedule(self) -> Schedule | None:
        return self.pairs.schedule

    def stored_identity(self) -> tuple[str, dict[str, object]] | None:
        """That of the learner on pairs, if it explores in the default way."""
        identity = self.behavior == EpsilonGreedy() and self.pairs.stored_identity()
        return (identity[0], identity[1] | {"greedy": self.greedy}) if identity else None

    def with_signature(self, signature: str) -> Self:
        return replace(self, pairs=self.pairs.with_signature(signature))

    @property
    def _is_value_table(self) -> bool:
        return self.pairs.is_tabular and not self.pairs.learns_matrix

    def _only_offered(self, steps: Transition, names: list[str]) -> Transition:
        """Refuse an action that its state does not offer. Under `jit`, its ratio becomes NaN."""
        ends = [(steps.state, steps.valid), (steps.next_state, steps.valid > steps.terminated)]
        for name, (state, used) in zip(names, ends, strict=False):
            action = getattr(steps, name)
            if checks.is_traced((self.offered, state, action, used)):
                fits = jnp.asarray(self.offered)[state, action] >= used
                steps = steps._replace(ratio=jnp.where(fits, steps.ratio, jnp.nan))
            else:
                fits = np.asarray(self.offered)[np.int32(state), np.int32(action)] >= used
                actions = np.broadcast_to(action, fits.shape)
                checks.require(fits, name, actions, "its state does not offer that action")
        return steps

    def _over_pairs(
        self, hyper: Hyper, known: jax.Array | None, state: LearnerState, step: Transition
    ) -> tuple[LearnerState, Transition]:
        following = step.next_action
        if self.greedy:
            values = self._row(state, step.state, hyper, known)
            following = first_greedy(self._row(state, step.next_state, hyper, known))
            # Watkins's Q(λ) cuts the trace, as an exploring action leaves the greedy policy.
            explored = ~row(are_greedy(values), step.action)
            restart = partial(self.pairs.cleared, hyper=hyper)
            state = state._replace(memory=when(explored & step.valid, restart, state.memory))
            step = step._replace(target_probability=row(greedy_probabilities(values), step.action))
        else:  # Sarsa learns about the policy that it follows.
            step = step._replace(target_probability=step.behavior_probability)
        pairs = self._pair(step.state, step.action), self._pair(step.next_state, following)
        # q(s, a) takes the action as given, so its ratio does not apply. NaN marks a bad index.
        return state, step._replace(state=pairs[0], next_state=pairs[1], ratio=0 * step.ratio + 1)

    def _pair(self, observation: PyTree, action: Index) -> Any:
        if self.state_count() is None:
            return observation, action
        return observation * self.actions + action

    def _row(
        self, state: LearnerState, observation: PyTree, hyper: Hyper, known: jax.Array | None = None
    ) -> jax.Array:
        if known is not None:
            values = rows(known, observation * self.actions, self.actions)
            if not self.behavior._ignores_scale:
                values = values / (1 - hyper.gamma)
        elif self.state_count() is None:
            each = jax.vmap(lambda action: self.pairs.value(state, (observation, action), hyper))
            values = each(jnp.arange(self.actions))
        else:
            values = self.pairs.block_values(state, observation * self.actions, self.actions, hyper)
        offered = self._offers(observation)
        return values if offered is None else jnp.where(offered, values, -jnp.inf)

    def _offers(self, observation: PyTree) -> jax.Array | None:
        return None if self.offered is None else row(jnp.asarray(self.offered), observation)


def by_pair(weights: PyTree, states: int, actions: int) -> Any:
    """A table's weights as a vector, from (S, A) or from one number. −inf marks no action."""
    if weights is None:
        return None
    module: Any = jnp if checks.is_traced(weights) else np
    weights = (
        jnp.asarray(weights, float) if module is jnp else checks.real_array("weights", weights)
    )
    if weights.ndim > 1:
        checks.require_shape("weights", weights, (states, actions), "a value for each action")
        return module.where(weights == -np.inf, 0, weights).ravel()
    return weights if weights.ndim else module.full(states * actions, weights)


@jit_signed
def _act(
    learner: Controller, hyper: Hyper, state: LearnerState, observation: PyTree, bits: Words
) -> jax.Array:
    return learner.choose(learner.checked_state(state), observation, bits, hyper).action
