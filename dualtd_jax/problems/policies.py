"""Validating a policy or a start distribution against the actions that each state offers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems.hidden import with_hidden_row
from dualtd_jax.problems.labels import Labels, label_of


class Choices(NamedTuple):
    """The available actions and terminal states, which policies and starts must respect."""

    offered: np.ndarray  # (S, A); a terminal state offers every action
    terminal: np.ndarray
    hidden: bool
    labels: Labels

    def policy(self, name: str, given: ArrayLike | None) -> np.ndarray:
        """Convert probabilities, one action per state, or None (uniform) to a policy, (S, A)."""
        offered, actions = self.offered, self.offered.shape[1]
        for state in np.flatnonzero(~offered.any(1))[:1]:
            raise ValueError(f"state {self._state(state)} offers no action; mark it as terminal")
        if given is None:
            return offered / offered.sum(1, keepdims=True)
        policy = self._with_hidden_state(name, given)
        if policy.shape == self.terminal.shape:
            known = np.isin(policy, np.arange(actions)) | self.terminal
            checks.require(known, name, policy, f"actions are whole numbers up to {actions - 1}")
            policy = (policy[:, None] == np.arange(actions)).astype(float)
        self._require_shape(name, policy, offered, "a row of action probabilities per state")
        policy[self.terminal] = 1 / actions
        policy = checks.distributions(name, policy)
        for state, action in np.argwhere((policy > 0) & ~offered)[:1]:
            raise ValueError(
                f"{name} takes action {label_of(self.labels.actions, action)} in state "
                f"{self._state(state)}, which does not offer it (it is not listed, is not "
                "available, or has the reward -inf); give it the probability 0"
            )
        return policy

    def initial(self, given: ArrayLike | None) -> np.ndarray:
        """Convert probabilities or None (uniform over non-terminal states) to a start, (S,)."""
        if given is None:
            return ~self.terminal / np.sum(~self.terminal)
        initial = self._with_hidden_state("initial", given)
        self._require_shape("initial", initial, self.terminal, "a probability per state")
        initial = checks.distributions("initial", initial)
        cure = "that state is terminal, so move its probability to one where an episode can start"
        checks.require(~self.terminal | (initial == 0), "initial", initial, cure)
        return initial

    def _state(self, index: int | np.integer) -> str:
        return label_of(self.labels.states, index)

    def _with_hidden_state(self, name: str, given: ArrayLike | None) -> np.ndarray:
        return with_hidden_row(checks.real_array(name, given), len(self.terminal), self.hidden)

    def _require_shape(self, name: str, array: np.ndarray, like: np.ndarray, meaning: str) -> None:
        if array.shape != like.shape:
            visible = slice(-1 if self.hidden else None)
            seen = array[visible] if array.shape[:1] == like.shape[:1] else array
            checks.require_shape(name, seen, like[visible].shape, meaning)
