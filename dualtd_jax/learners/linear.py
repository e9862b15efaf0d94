"""The primal form with a weight per feature, the paper's GT(λ)v."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.core.types import Array, Index, PyTree
from dualtd_jax.core.vectors import dot, row, rows
from dualtd_jax.core.xla import full_precision
from dualtd_jax.learners.adapter import as_pytree
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental, Optimizer, Schedule
from dualtd_jax.learners.network import Network, Nonlinear
from dualtd_jax.learners.options import as_built, shared_options
from dualtd_jax.learners.sparse import SparseLinear
from dualtd_jax.learners.sparse_features import SparseFeatures
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.rules.rule import Rule
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_entry

Features: TypeAlias = ArrayLike | Callable[[Any], ArrayLike]


def td(
    features: Features | SparseFeatures | Network,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Optimizer | None = None,
    weights: PyTree = None,
) -> Incremental:
    """Learn w so that φw approximates v (equations 2 and 5).

    Args:
      features: φ, as (S, k) or as a JAX function from one observation to (k,); or sparse
        features, such as `tile_coding` gives. A `Network` gives semi-gradient TD on its parameters.
      schedule: an optax schedule, which multiplies the step size. It counts updates from 0.
      rule: the update rule. Default: TD(λ).
      optimizer: an optax optimiser in place of the plain step. A step size multiplies its updates.
      weights: where to start, (k,) or a network's parameters. Default: 0, or those of its `init`.

    >>> import dualtd_jax as dtd
    >>> learner, hyper = td([[1.0], [2.0]]), Hyper(gamma=0.9, lam=0.5, step_size=0.5)
    >>> state = learner.update(learner.init(), dtd.Transition(0, reward=1, next_state=1), hyper)
    >>> learner.values(state, hyper).tolist()
    [0.5, 1.0]
    """
    if isinstance(features, Network):
        return Nonlinear(*shared_options(None, rule, schedule, optimizer), features).starting_at(
            weights
        )
    options = shared_options(weights, rule, schedule, optimizer)
    if isinstance(features, SparseFeatures):
        return as_built(SparseLinear(*options, features))
    return as_built(Linear(*options, *read_features(features), state_labels=labels_of(features)))


def read_features(features: Features) -> tuple[Any, Array | None]:
    """The features as a learner holds them, and each one's largest magnitude if it is known."""
    if isinstance(features, Network):
        raise ValueError("features is a Network, which has no dual form; pass Γ, from bases")
    if isinstance(features, SparseFeatures):
        raise ValueError("features are sparse, and the dual form's are not; pass Γ, from bases")
    if callable(features):
        return as_pytree(features), None
    table = checks.finite_array("features", features)
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(
            f"features has shape {table.shape}; pass (S, k), a row of features per state"
        )
    return table, abs(table).max(0)


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Linear(Incremental):
    features: Any  # an array (S, k), or a function of one observation
    extent: Any  # each feature's largest magnitude, or None for a function
    state_labels: Any = field(default=None, kw_only=True, metadata=pytrees.UNSEEN)

    has_exact_limit = True
    stored_name = "Linear"

    def initial_weights(self, observation: PyTree, bits: Words) -> jax.Array:
        if not callable(self.features):
            return jnp.zeros(self.features.shape[-1])
        if observation is None:
            raise ValueError("features is a function; pass an example as init(observation=...)")
        return jnp.zeros(jax.eval_shape(self._features, observation).shape)

    def linearize(self, weights: jax.Array, observation: PyTree) -> tuple[jax.Array, jax.Array]:
        features = self._features(observation)
        checks.require_shape("state.weights", weights, features.shape, "one per feature")
        return dot(features, weights), features

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        if callable(self.features):
            raise ValueError(
                "features is a function, so the learner has no list of states; "
                "use learner.value(state, observation, hyper), with jax.vmap for many"
            )
        return self._values_at(self.features, state, hyper)

    def value(self, state: LearnerState, observation: PyTree, hyper: Hyper) -> jax.Array:
        if callable(self.features):
            return self._values_at(self._features(observation), state, hyper)
        return self._values_at(checked_entry(self.features, observation), state, hyper)

    def block_values(
        self, state: LearnerState, first: Index, count: int, hyper: Hyper
    ) -> jax.Array:
        return self._values_at(rows(self.features, first, count), state, hyper)

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        largest = state._replace(weights=self._largest_weights(state))
        bound = self._values_at(self.extent, largest, hyper)
        return jnp.maximum(bound, self.read_out(state.peak_error / 2, state, hyper))

    def magnitude_at(self, state: LearnerState, observations: PyTree, hyper: Hyper) -> jax.Array:
        listed = self.tabulated(observations) if callable(self.features) else self
        return listed.magnitude(state, hyper)

    def state_count(self) -> int | None:
        return None if callable(self.features) else self.features.shape[-2]

    def check_log(self, log: Log) -> None:
        log.require_labels(self.state_labels)

    def on_states(self, states: int) -> Learner:
        if not callable(self.features):
            return super().on_states(states)
        return self.tabulated(jnp.arange(states))

    def tabulated(self, observations: PyTree) -> Self:
        """The learner with its function features evaluated, so that state i is observation i."""
        with full_precision():
            table, extent = read_features(jax.vmap(self._features)(observations))
        return replace(self, features=table, extent=extent)

    def feature_table(self) -> Any:
        return None if callable(self.features) else self.features

    def with_feature_table(self, features: Array) -> Self:
        return replace(self, features=features)

    def feature_extent(self) -> Array | None:
        return self.extent

    def stored_attributes(self) -> dict[str, object] | None:
        if callable(self.features):
            return None
        return {"features": self.features, "extent": self.extent}

    def _features(self, observation: PyTree) -> jax.Array:
        if not callable(self.features):
            return row(jnp.asarray(self.features, float), observation)
        features = jnp.asarray(self.features(observation), float)
        if features.ndim != 1:
            raise ValueError(f"features returned shape {features.shape}; return a vector, (k,)")
        return features

    def _values_at(self, features: Array, state: LearnerState, hyper: Hyper) -> jax.Array:
        features = jnp.asarray(features, state.weights.dtype)
        return self.read_out(jnp.matmul(features, state.weights, precision="highest"), state, hyper)

    def _largest_weights(self, state: LearnerState) -> jax.Array:
        return jnp.abs(state.weights)

    def _weights_like(self) -> jax.ShapeDtypeStruct | None:
        if callable(self.features):
            return None
        return jax.ShapeDtypeStruct(self.features.shape[-1:], float)
