"""What every kind of bases can do, given its product with a reward."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import check_dual_discount, check_unit_interval
from dualtd_jax.core.labelled import labelled

MOST_MATRIX_STATES = 10_000


class Bases(ABC):
    """k matrices Υ⁽ⁱ⁾, known by their products with a reward."""

    @property
    @abstractmethod
    def states(self) -> int: ...

    @property
    def state_labels(self) -> np.ndarray | None:
        return None

    def apply(self, reward: Any) -> jax.Array:
        """Υ⁽ⁱ⁾·reward for each basis: (S,) → (S, k)."""
        return labelled(_apply(self, self._checked(reward)), self.state_labels)

    def revalue(self, weights: Any, reward: Any, gamma: Any) -> jax.Array:
        """The values, (S,), that a dual learner's weights give another reward per state."""
        check_unit_interval("gamma", gamma)
        check_dual_discount(gamma)
        features, weights = (
            _apply(self, self._paid(self._checked(reward))),
            checks.finite_array("weights", weights),
        )
        checks.require_shape("weights", weights, features.shape[1:], "a weight per basis")
        return jnp.matmul(features, weights, precision="highest") / (1 - gamma)

    def matrices(self) -> jax.Array:
        """The bases themselves, (k, S, S), which learning never needs."""
        if self.states > MOST_MATRIX_STATES:
            raise ValueError(
                f"the bases have {self.states:,} states; above {MOST_MATRIX_STATES:,}, use apply"
            )
        return _matrices(self)

    def _checked(self, reward: Any) -> Any:
        reward = checks.finite_array("reward", reward)
        checks.require_shape("reward", reward, (self.states,), "a reward per state of the bases")
        return reward

    def _paid(self, reward: Any) -> Any:
        """The reward without what it gives terminal states, where those are known."""
        return reward

    @abstractmethod
    def _apply(self, reward: jax.Array) -> jax.Array: ...


@jax.jit
def _apply(bases: Bases, reward: jax.Array) -> jax.Array:
    return bases._apply(reward)


@jax.jit
def _matrices(bases: Bases) -> jax.Array:
    return jax.lax.map(bases._apply, jnp.eye(bases.states), batch_size=256).T
