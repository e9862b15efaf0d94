"""What the engine asks of a learner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isfunction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.labelled import require_same_order
from dualtd_jax.core.programs import is_ours
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.problems import Problem
from dualtd_jax.sources.log import Log

DIVERGENCE_FACTOR = 1e6
# A user's learner may hand its own extra settings on to a built-in one, which must then allow them.
inside_users_learner = ContextVar("inside a user's learner", default=False)


@contextmanager
def as_users_learner() -> Iterator[None]:
    token = inside_users_learner.set(True)
    try:
        yield
    finally:
        inside_users_learner.reset(token)


class Learner(ABC):
    """Pure functions over an explicit state, whose field `weights` is an array or any pytree.

    `init`, `update` and `values` are all that is required, and any object that has them will do.
    The other methods let the engine check more and run faster.
    """

    acts = False  # whether it chooses its own actions, as an `Agent`
    is_dual = False  # whether it learns on the scale of (1−γ)v, as the dual form does
    learns_matrix = False  # whether its weights are M, Ψ or H themselves
    has_sparse_features = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if isfunction(update := vars(cls).get("update")) and not is_ours(update):
            cls.update = as_users_learner()(update)  # type: ignore[method-assign]

    @abstractmethod
    def init(self) -> PyTree:
        """The state before any learning."""

    @abstractmethod
    def update(self, state: PyTree, step: Transition, hyper: Hyper) -> Any:
        """The state after one transition."""

    @abstractmethod
    def values(self, state: PyTree, hyper: Hyper) -> jax.Array:
        """Every state's estimated value, (S,), on the scale of v."""

    def value(self, state: PyTree, observation: PyTree, hyper: Hyper) -> jax.Array:
        """One state's estimated value."""
        return self.values(state, hyper)[observation]

    def estimates(self, state: PyTree, hyper: Hyper) -> jax.Array:
        """What its errors are measured on: v or, if it acts, q as a flat and finite vector."""
        return self.values(state, hyper)

    def finalize(self, state: PyTree) -> Any:
        """The state as the end of the experiment leaves it."""
        return state

    def state_count(self) -> int | None:
        """How many states the learner can index, or None if it takes any observation."""
        return None

    def setting_defaults(self) -> Mapping[str, float]:
        """The extra settings that it reads from `hyper`, which `sweep` then takes as axes."""
        return {}

    def takes_step_size(self) -> bool:
        """If not, a sweep runs it once for all step sizes."""
        return True

    def checked_actions(self, steps: Transition, shape: tuple[int, ...]) -> Transition:
        """Steps whose other fields have been checked. Raise ValueError for unusable actions."""
        return steps

    def check_log(self, log: Log) -> None:  # noqa: B027
        """Raise ValueError for a `Log` whose states are not the learner's."""

    def check(self, hyper: Hyper) -> None:  # noqa: B027
        """Raise ValueError for settings that the learner cannot use."""

    def checked_state(self, state: PyTree) -> Any:
        """`state` in JAX's precision. Raise ValueError if it is not this learner's."""
        return state

    def restarted(self, state: PyTree, hyper: Hyper) -> Any:
        """`state` as a new episode finds it."""
        return state

    def on_states(self, states: int) -> "Learner":
        """The learner, ready for observations that are the indices of this many states."""
        return self

    def on_problem(self, problem: Problem) -> "Learner":
        """The learner, ready to run on a problem. Features may leave out its hidden state."""
        require_same_order("the features", self, problem)
        learner, features = self, self.feature_table()
        if features is not None and (padded := problem.padded(features)) is not features:
            learner = self.with_feature_table(padded)
        return learner.on_states(problem.states)

    def init_for(self, observation: PyTree) -> Any:
        """`init`, given an example of the observations to come."""
        return self.init()

    def seeded(self, state: PyTree, bits: Words) -> Any:
        """A run's first state, given two random words that belong to the run's seed alone."""
        return state

    def update_unchecked(self, state: PyTree, step: Transition, hyper: Hyper) -> Any:
        """`update` for arguments that were checked in bulk. Flags may be Python booleans."""
        return self.update(state, jax.tree.map(jnp.asarray, step), hyper)  # as `~False` is −1

    def magnitude(self, state: PyTree, hyper: Hyper) -> jax.Array:
        """How large the estimate has grown, on the scale of v; not finite if a weight is not."""
        largest = jnp.abs(self.values(state, hyper)).max()
        return jnp.where(_are_finite(state.weights), largest, jnp.inf)

    def magnitude_at(self, state: PyTree, observations: PyTree, hyper: Hyper) -> jax.Array:
        """`magnitude` on a log, where some of its observations stand in for a list of states."""
        if self.state_count() is not None:
            return self.magnitude(state, hyper)
        values = jax.vmap(lambda observation: self.value(state, observation, hyper))(observations)
        return jnp.where(_are_finite(state.weights), jnp.abs(values).max(), jnp.inf)

    def uncompensated(self, state: PyTree) -> Any:
        """`state` without the residue of Kahan summation, for runs that float32 cannot stall."""
        return state

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        """The smallest α of a run that visits states by `distribution`. Zero if it is unknown."""
        return 0.0

    def prefers_float64(self) -> bool:
        """Whether float32 rounding shows in its errors at any step size. Sweeps then avoid it."""
        return False

    def shares_trace(self) -> bool:
        """Whether runs that differ only in their step size have the same eligibility trace."""
        return False

    def touched_weights(self, state: PyTree, hyper: Hyper) -> int:
        """How many weights a step changes. Without features or a trace, that may be one row."""
        has_rows = self.feature_table() is None and hasattr(state.weights, "shape")
        return math.prod(weight_shape(state)[has_rows and hyper.traceless :])

    def defers_trace(self, state: PyTree, hyper: Hyper) -> bool:
        """Whether `deferring` changes the state."""
        return False

    def deferring(self, state: PyTree, hyper: Hyper) -> Any:
        """The state in the form that a kernel of one run keeps. See `learners/deferred.py`."""
        return state

    def feature_table(self) -> Any:
        """Features (S, k) in whose span the values lie, or None."""
        return None

    def with_feature_table(self, features: Array) -> "Learner":
        """The learner that reads the same weights out through other features."""
        raise NotImplementedError("a learner with a feature_table needs with_feature_table too")

    def user_code(self) -> dict[str, Any]:
        """The objects and functions in it that are not the package's own, by their roles."""
        return {"learner": self}

    def with_signature(self, signature: str) -> Self:
        """The learner with a hash of its users' code in its pytree structure, as a cache key."""
        raise NotImplementedError

    def _require_states(self, states: int) -> None:
        if self.state_count() != states:
            raise ValueError(
                f"learner was built for {self.state_count()} states and the problem has {states}; "
                "build it from this problem, or from features with a row per state"
            )


def weight_shape(state: PyTree) -> tuple[int, ...]:
    """The shape of a state's weights. Several arrays count as one vector."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(state.weights)]
    return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def _are_finite(weights: PyTree) -> jax.Array:
    return jax.tree.reduce(jnp.logical_and, jax.tree.map(lambda x: jnp.isfinite(x).all(), weights))
