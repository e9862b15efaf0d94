"""One step of experience."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.types import Array, Index
from dualtd_jax.core.vectors import row


class Transition(NamedTuple):
    """A transition (s, a, r, s′), or many of them stacked along a leading axis.

    Attributes:
      state: a state's index, or an observation if the features are a function.
      reward: the reward of the step.
      next_state: the state that the step led to, before any reset.
      terminated: the next state is terminal, so the update does not bootstrap.
      truncated: the episode was cut off. The update bootstraps, and then the trace is cleared.
      action: the action taken, for rules that use it.
      next_action: the action taken next, for rules that use it.
      ratio: the importance ratio π(a|s) / μ(a|s).
      valid: False marks padding, which learners ignore.
      target_probability: π(a|s), for rules that need more than the ratio. None if it is unknown.
      behavior_probability: μ(a|s), likewise.
    """

    state: Any
    reward: Any
    next_state: Any
    terminated: Any = False
    truncated: Any = False
    action: Any = None
    next_action: Any = None
    ratio: Any = 1.0
    valid: Any = True
    target_probability: Any = None
    behavior_probability: Any = None

    def at(self, time: Index) -> "Transition":
        """Select one step from many. The index must be in range, as it is not checked."""
        return jax.tree.map(lambda field: row(field, time) if field.ndim else field, self)

    def first(self) -> "Transition":
        """Select the first of many steps. NumPy arrays stay NumPy arrays."""
        return jax.tree.map(lambda field: field[0] if np.ndim(field) else field, self)

    def broadcast(self) -> "Transition":
        """Give every field one entry per step, as `lax.scan` and `vmap` need."""

        def spread(field: Array) -> jax.Array:
            return jnp.asarray(field) if np.ndim(field) else jnp.full(len(self.reward), field)

        return jax.tree.map(spread, self)
