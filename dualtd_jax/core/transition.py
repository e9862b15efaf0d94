"""One step of experience."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.vectors import row


class Transition(NamedTuple):
    """One step, or many along a leading axis.

    Attributes:
      state: a state's index, or any observation that function features take.
      reward: the reward of the step.
      next_state: where the step led, before any restart.
      terminated: the episode ended and nothing follows, so the step does not bootstrap.
      truncated: the episode was cut off. The step bootstraps, then the trace is cleared.
      action: the action taken, for rules that use it.
      next_action: the action taken next, for rules that use it.
      ratio: the importance ratio π(a|s) / μ(a|s).
      valid: a step that is not valid is padding and does nothing.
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

    def at(self, time: Any) -> "Transition":
        """One of many steps, at an index that is known to be in range."""
        return jax.tree.map(lambda field: row(field, time) if field.ndim else field, self)

    def first(self) -> "Transition":
        """The first of many steps. NumPy's arrays stay NumPy's."""
        return jax.tree.map(lambda field: field[0] if np.ndim(field) else field, self)

    def broadcast(self) -> "Transition":
        """Many steps with an entry per step in every field, as `lax.scan` and `vmap` need."""

        def spread(field: Any) -> jax.Array:
            return jnp.asarray(field) if np.ndim(field) else jnp.full(len(self.reward), field)

        return jax.tree.map(spread, self)
