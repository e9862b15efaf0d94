"""The interface of a representation: how weights give values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.vectors import Sparse, Vector
from dualtd_jax.learners.state import LearnerState


class Representation(ABC):
    """A table, linear features or a network, whose weights may be any pytree.

    The first two methods are required. The dual form overrides the next three, which by default
    give the primal form. The rest describe the representation to the code around it.
    """

    is_linear: ClassVar[bool] = True  # whether an estimate is the gradient times the weights
    is_tabular: ClassVar[bool] = False  # whether each state has its own row of the weights
    has_exact_limit: ClassVar[bool] = False  # whether `exact.fixed_point` describes it

    # Stored results know a built-in representation by these two, and by `stored_attributes`.
    # Raise the version when its numbers change.
    stored_name: ClassVar[str | None] = None
    version: ClassVar[int] = 1

    @abstractmethod
    def initial_weights(self, observation: PyTree, bits: Words) -> Any:
        """The weights before any learning, given an example observation or None, and a seed."""

    @abstractmethod
    def linearize(self, weights: PyTree, observation: PyTree) -> tuple[jax.Array, Vector]:
        """An observation's estimate, and its gradient with respect to `as_vector(weights)`."""

    def signal(self, state: LearnerState, step: Transition, hyper: Hyper) -> jax.Array:
        """The quantity whose discounted sum the estimate predicts."""
        return step.reward

    def constrain(self, state: LearnerState, step: Transition) -> LearnerState:
        """The state with the representation's constraint restored, after a step has moved it."""
        return state

    def read_out(self, estimate: jax.Array, state: LearnerState, hyper: Hyper) -> jax.Array:
        """The values, on the scale of v, that correspond to one estimate or to many."""
        return estimate

    def as_vector(self, weights: PyTree) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
        """The weights as rules see them, with a row per feature, and the inverse function."""
        return weights, lambda vector: vector

    def initial_extra(self, weights: jax.Array) -> Any:
        """What the representation itself keeps between steps, in `state.extra`."""
        return None

    @property
    def stays_on_simplex(self) -> bool:
        """Whether `constrain` projects the weights onto the simplex during learning."""
        return False

    @property
    def learns_model(self) -> bool:
        """Whether it estimates each state's mean reward, and which states are terminal."""
        return False

    def active_features(self) -> Sparse | None:
        """A vector of zeros like an observation's features, if those are sparse."""
        return None

    def feature_extent(self) -> Array | None:
        """Each feature's largest magnitude, if the features are given as an array."""
        return None

    def check_discount(self, hyper: Hyper) -> None:  # noqa: B027
        """Raise ValueError for a discount at which the representation is undefined."""

    def stored_attributes(self) -> dict[str, object] | None:
        """What a built-in representation was built from. The keys are part of the file format."""
        return None
