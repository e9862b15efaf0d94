"""Runs whose learner chooses the actions, so that each has a trajectory of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import dot, row, with_row
from dualtd_jax.exact.control import check_optimal_discount
from dualtd_jax.learners.adapter import for_problem
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.controller import Controller, is_controller
from dualtd_jax.problems import Problem
from dualtd_jax.problems.pairs import offered_actions


class Acting(NamedTuple):
    learned: Any
    action: jax.Array  # to be taken next
    paid: Any  # Hr for a dual table, which saves a product with a row of H for each action
    changed: jax.Array  # the pair whose row has changed since

    @property
    def weights(self) -> jax.Array:
        return self.learned.weights


@pytrees.register
@dataclass(frozen=True, eq=False)
class Actor(Learner):
    """A controller as the engine runs it. Its values are those of the pairs, and each step's
    `next_action` holds two random words, from which it chooses that action before it learns."""

    original: Controller

    def init(self) -> Acting:
        return self.resumed(self.original.init())

    def resumed(self, learned: Any) -> Acting:
        reward = self._reward
        paid = None if reward is None else (learned.weights * reward).sum(1)
        return Acting(learned, jnp.zeros((), jnp.int32), paid, jnp.zeros((), jnp.int32))

    def update(self, state: Acting, step: Transition, hyper: Hyper) -> Acting:
        own, (learned, action, paid, changed), known = self.original, state, None
        if paid is not None and hyper.traceless:
            # A step late, as the new row would otherwise be computed twice.
            paid = known = with_row(paid, changed, dot(self._reward, row(learned.weights, changed)))
            changed = step.state * own.actions + action
        following = own.choose(learned, step.next_state, step.next_action, hyper, known)
        step = step._replace(action=action, next_action=following)
        return Acting(own.update_unchecked(learned, step, hyper, known), following, paid, changed)

    update_unchecked = update

    def arrived(self, state: Acting, at: jax.Array, words: Words, hyper: Hyper) -> Acting:
        """The state with an episode's first action."""
        return state._replace(action=self.original.choose(state.learned, at, words, hyper))

    def policy(self, state: Acting, hyper: Hyper) -> jax.Array:
        """The greedy actions if the experiment ended now."""
        return self.original.policy(self.finalize(state).learned, hyper)

    def values(self, state: Acting, hyper: Hyper) -> jax.Array:
        return self.original.pairs.values(state.learned, hyper)

    def finalize(self, state: Acting) -> Acting:
        return state._replace(learned=self.original.finalize(state.learned))

    def uncompensated(self, state: Acting) -> Acting:
        return state._replace(learned=self.original.uncompensated(state.learned))

    def magnitude(self, state: Acting, hyper: Hyper) -> jax.Array:
        return self.original.magnitude(state.learned, hyper)

    def setting_defaults(self) -> Mapping[str, float]:
        return self.original.setting_defaults()

    def takes_step_size(self) -> bool:
        return self.original.takes_step_size()

    def prefers_float64(self) -> bool:
        return self.original.prefers_float64()

    def check(self, hyper: Hyper) -> None:
        self.original.check(hyper)

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        return self.original.least_step_size(hyper, steps, distribution)

    def user_code(self) -> dict[str, Any]:
        return self.original.user_code()

    def with_signature(self, signature: str) -> Self:
        return replace(self, original=self.original.with_signature(signature))

    def feature_table(self) -> Any:
        return self.original.pairs.feature_table()

    def with_feature_table(self, features: Any) -> "Actor":
        return Actor(replace(self.original, pairs=self.original.pairs.with_feature_table(features)))

    @property
    def _reward(self) -> Any:
        """r, if the weights are H and a step without a trace changes only its own row."""
        pairs = self.original.pairs
        by_rows = pairs.changes_only_visited_row
        return getattr(pairs, "expected_reward", None) if by_rows else None


def acts(learner: Any) -> bool:
    return isinstance(learner, Actor)


def ready_to_run(learner: Any, problem: Problem) -> Learner:
    """`for_problem`, and a controller becomes an actor that keeps to the problem's actions."""
    learner = for_problem(learner, problem)
    if not is_controller(learner):
        return learner
    if getattr(type(learner), "act", None) is not Controller.act or not isinstance(
        learner, Controller
    ):
        raise ValueError(
            "learner has an act method of its own, and only sarsa, q_learning and their dual forms "
            "can choose a run's actions; give one of those your rule=, or call act in your own "
            "loop. To evaluate the problem's policy, remove act"
        )
    if learner.actions != problem.actions:
        raise ValueError(
            f"learner was built for {learner.actions} actions and the problem has "
            f"{problem.actions}; build it from this problem"
        )
    return Actor(replace(learner, offered=offered_actions(problem)))


def check_discount(problem: Problem, learner: Learner, gamma: Any) -> None:
    (check_optimal_discount if acts(learner) else Problem.check_discount)(problem, gamma)


def example_step(learner: Learner) -> Transition:
    """A step with the fields that a run on a problem gives this learner, for tracing it."""
    step = Transition(0, 0.0, 0, action=0, target_probability=1.0, behavior_probability=1.0)
    return step._replace(next_action=(np.uint32(0),) * 2) if acts(learner) else step
