"""A learner that chooses its actions: a prediction learner whose states are state-action pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words, one_key
from dualtd_jax.core.hyper import Hyper, check_unit_interval
from dualtd_jax.core.programs import is_ours
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import row, rows, when
from dualtd_jax.learners import streams as parallel
from dualtd_jax.learners.choices import are_greedy, epsilon_greedy, first_greedy
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import checked_update
from dualtd_jax.learners.state import LearnerState, Streams
from dualtd_jax.learners.tables import ValueTable
from dualtd_jax.learners.user_code import checked_hyper, jit_signed
from dualtd_jax.problems.labels import Labels
from dualtd_jax.sources.log import LIKE_THE_LEARNER
from dualtd_jax.sources.validation import checked_index, checked_indices


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Controller(Learner):
    """What `sarsa`, `q_learning` and their dual forms return.

    The pair of state s and action a has the number s·A + a in the weights of a table.
    """

    pairs: Any  # an Incremental. With function features, its observations are tuples (s, a)
    offered: Any  # (S, A), or None if every state offers every action
    actions: int = field(metadata=pytrees.STATIC)
    greedy: bool = field(metadata=pytrees.STATIC)  # whether it bootstraps from the best action
    labels: Labels = field(default=Labels(), metadata=pytrees.UNSEEN)

    def __repr__(self) -> str:
        kind = "QLearning" if self.greedy else "Sarsa"
        return f"{kind}(actions={self.actions}, pairs={self.pairs})"

    def init(
        self, weights: Any = None, observation: Any = None, streams: int | None = None
    ) -> LearnerState:
        """The state before any learning. The arguments are those of any learner's `init`."""
        if type(self.pairs) is ValueTable:
            weights = by_pair(weights, self.pairs.states // self.actions, self.actions)
        return self.pairs.init(weights, None if observation is None else (observation, 0), streams)

    def update(self, state: LearnerState, step: Transition, hyper: Hyper) -> LearnerState:
        """The state after a transition with its `action` and, for Sarsa, its `next_action`."""
        return checked_update(self, state, step, hyper)

    @on_any_mesh
    def act(self, state: LearnerState, observation: Any, key: Any, hyper: Hyper) -> jax.Array:
        """An ε-greedy action, with ties broken at random. A traced state out of range gets −1."""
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
    def action_value(self, state: LearnerState, observation: Any, hyper: Hyper) -> jax.Array:
        """One observation's action values, (A,)."""
        if (states := self.state_count()) is None:
            return self._row(state, observation, hyper)
        index, in_range = checked_index("observation", observation, states)
        found = jnp.vectorize(lambda at: self._row(state, at, hyper), signature="()->(a)")(index)
        return jnp.where(jnp.asarray(in_range)[..., None], found, jnp.nan)

    def policy(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        """Each state's greedy action, (S,). Of several, it is the first."""
        return first_greedy(self.action_values(state, hyper))

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        """Each state's largest action value, (S,)."""
        return self.action_values(state, hyper).max(-1)

    def value(self, state: LearnerState, observation: Any, hyper: Hyper) -> jax.Array:
        """One observation's largest action value."""
        return self.action_value(state, observation, hyper).max(-1)

    def choose(
        self, state: LearnerState, observation: Any, words: Words, hyper: Hyper, known: Any = None
    ) -> Any:
        """`act`, unchecked, from two random words. q, or a multiple, may be `known` by pair."""
        offered = None if self.offered is None else row(jnp.asarray(self.offered), observation)
        epsilon = hyper.with_defaults(self.setting_defaults()).epsilon
        return epsilon_greedy(self._row(state, observation, hyper, known), offered, epsilon, words)

    def update_unchecked(
        self, state: LearnerState, step: Transition, hyper: Hyper, known: Any = None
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
        return {"epsilon": 0.1, **self.pairs.setting_defaults()}

    def check(self, hyper: Hyper) -> None:
        check_unit_interval("epsilon", hyper.with_defaults(self.setting_defaults()).epsilon)
        self.pairs.check(hyper)

    def check_log(self, log: Any) -> None:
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

    def init_for(self, observation: Any) -> LearnerState:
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

    def magnitude_at(self, state: LearnerState, observations: Any, hyper: Hyper) -> jax.Array:
        pairs = jnp.divmod(jnp.arange(len(observations) * self.actions), self.actions)
        return self.pairs.magnitude_at(state, (observations[pairs[0]], pairs[1]), hyper)

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return self.pairs.uncompensated(state)

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        # Its own choices may put every visit on one pair.
        return self.pairs.least_step_size(hyper, steps, np.ceil(distribution))

    def user_code(self) -> dict[str, Any]:
        return self.pairs.user_code() | ({} if is_ours(self) else {"learner": self})

    def with_signature(self, signature: str) -> Self:
        return replace(self, pairs=self.pairs.with_signature(signature))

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
        self, hyper: Hyper, known: Any, state: LearnerState, step: Transition
    ) -> tuple[LearnerState, Transition]:
        following = step.next_action
        if self.greedy:
            following = first_greedy(self._row(state, step.next_state, hyper, known))
            # Watkins's Q(λ): what follows another action says nothing of the greedy policy.
            explored = ~row(are_greedy(self._row(state, step.state, hyper, known)), step.action)
            restart = partial(self.pairs.cleared, hyper=hyper)
            state = state._replace(memory=when(explored & step.valid, restart, state.memory))
        pairs = self._pair(step.state, step.action), self._pair(step.next_state, following)
        # q(s, a) takes the action as given, so its ratio does not apply. NaN marks a bad index.
        return state, step._replace(state=pairs[0], next_state=pairs[1], ratio=0 * step.ratio + 1)

    def _pair(self, observation: Any, action: Any) -> Any:
        if self.state_count() is None:
            return observation, action
        return observation * self.actions + action

    def _row(
        self, state: LearnerState, observation: Any, hyper: Hyper, known: Any = None
    ) -> jax.Array:
        if known is not None:
            values = rows(known, observation * self.actions, self.actions)
        elif self.state_count() is None:
            each = jax.vmap(lambda action: self.pairs.value(state, (observation, action), hyper))
            values = each(jnp.arange(self.actions))
        else:
            values = self.pairs.block_values(state, observation * self.actions, self.actions, hyper)
        if self.offered is None:
            return values
        return jnp.where(row(jnp.asarray(self.offered), observation), values, -jnp.inf)


def by_pair(weights: Any, states: int, actions: int) -> Any:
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


def is_controller(learner: Learner) -> bool:
    """Whether it has `act`, be it built in or a user's own."""
    return callable(getattr(getattr(learner, "original", learner), "act", None))


@jit_signed
def _act(learner: Controller, hyper: Hyper, state: Any, observation: Any, words: Words) -> Any:
    return learner.choose(learner.checked_state(state), observation, words, hyper)
