"""What the engine asks of a learner that chooses its own actions."""

from abc import abstractmethod
from typing import NamedTuple

import jax

from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.policies import first_greedy


class Choice(NamedTuple):
    """An action that has been chosen, and is yet to be taken."""

    action: jax.Array
    probability: jax.Array | None = None  # with which it was chosen, if that is known
    is_valid: jax.Array | None = None  # whether its state offers it; None if that is certain


class Agent(Learner):
    """A control learner. The engine compares its action values with q*."""

    acts = True

    @abstractmethod
    def action_values(self, state: PyTree, hyper: Hyper) -> jax.Array:
        """The estimate of q, (S, A), with −inf for an action that a state does not offer."""

    @abstractmethod
    def choose(self, state: PyTree, observation: PyTree, bits: Words, hyper: Hyper) -> Choice:
        """`act` without its checks, from two random words."""

    @abstractmethod
    def with_actions(self, actions: int) -> "Agent":
        """The learner, ready for a source that always offers this many actions."""

    def policy(self, state: PyTree, hyper: Hyper) -> jax.Array:
        """Each state's greedy action, (S,). Of several, it is the first."""
        return first_greedy(self.action_values(state, hyper))

    def first_cache(self, state: PyTree) -> PyTree:
        """Whatever `choose_and_update` carries through a run to save work."""
        return None

    def choose_and_update(
        self, state: PyTree, cache: PyTree, step: Transition, bits: Words, hyper: Hyper
    ) -> tuple[PyTree, PyTree, Choice]:
        """Choose the next action and then learn from the step, in the order that Sarsa needs."""
        choice = self.choose(state, step.next_state, bits, hyper)
        step = step._replace(next_action=choice.action)
        return self.update_unchecked(state, step, hyper), cache, choice
