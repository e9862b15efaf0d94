"""The base class of bases, which needs only their product with a reward vector."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import check_dual_discount, check_unit_interval
from dualtd_jax.core.labelled import labelled
from dualtd_jax.core.types import Array, Scalar

MOST_MATRIX_STATES = 10_000


class Bases(ABC):
    """k stochastic matrices Υ⁽ⁱ⁾, (S, S), that are represented by their products with rewards."""

    @property
    @abstractmethod
    def states(self) -> int: ...

    @property
    def state_labels(self) -> np.ndarray | None:
        return None

    def apply(self, reward: ArrayLike) -> jax.Array:
        """The product Υ⁽ⁱ⁾·reward for each basis, (S, k), given a reward per state, (S,)."""
        return labelled(_apply(self, self._checked(reward)), self.state_labels)

    def revalue(self, weights: ArrayLike, reward: ArrayLike, gamma: Scalar) -> jax.Array:
        """The values Σᵢ wᵢΥ⁽ⁱ⁾·reward/(1−γ), (S,), that learned weights give another reward."""
        check_unit_interval("gamma", gamma)
        check_dual_discount(gamma)
        features = _apply(self, self._without_terminal(self._checked(reward)))
        weights = checks.finite_array("weights", weights)
        checks.require_shape("weights", weights, features.shape[1:], "a weight per basis")
        return jnp.matmul(features, jnp.asarray(weights), precision="highest") / (1 - gamma)

    def matrices(self) -> jax.Array:
        """The bases as dense matrices, (k, S, S). Learning never needs them."""
        if self.states > MOST_MATRIX_STATES:
            raise ValueError(
                f"the bases have {self.states:,} states; above {MOST_MATRIX_STATES:,}, use apply"
            )
        return _matrices(self)

    def _checked(self, reward: ArrayLike) -> Array:
        array = checks.finite_array("reward", reward)
        checks.require_shape("reward", array, (self.states,), "a reward per state of the bases")
        return array

    def _without_terminal(self, reward: Array) -> Array:
        """The reward with 0 in terminal states, if the bases know which those are."""
        return reward

    @abstractmethod
    def _apply(self, reward: jax.Array) -> jax.Array: ...


@jax.jit
def _apply(bases: Bases, reward: jax.Array) -> jax.Array:
    return bases._apply(reward)


@jax.jit
def _matrices(bases: Bases) -> jax.Array:
    return jax.lax.map(bases._apply, jnp.eye(bases.states), batch_size=256).T
