"""The primal form on features of which only a few are active at a time, such as tile coding."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import Index, PyTree
from dualtd_jax.core.vectors import Sparse, dot, largest_size, row
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.learners.sparse_features import SparseFeatures
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.rules.step_sizes import DefaultStep, NormalizedStep
from dualtd_jax.sources.validation import checked_index


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class SparseLinear(Incremental):
    """It may stand for a list of states, or of pairs, whose observations are then `listed`."""

    features: SparseFeatures
    # Given these, an observation comes with an action, and each action has its own weights.
    actions: int | None = field(default=None, metadata=pytrees.STATIC)
    listed: PyTree = None

    stored_name = "SparseLinear"
    has_sparse_features = True

    @property
    def size(self) -> int:
        return self.features.size * (self.actions or 1)

    def initial_weights(self, observation: PyTree, bits: Words) -> jax.Array:
        return jnp.zeros(self.size)

    def linearize(self, weights: jax.Array, observation: PyTree) -> tuple[jax.Array, Sparse]:
        features = self._features(observation)
        return dot(features, weights), features

    def active_features(self) -> Sparse:
        return Sparse(self.size, ((0, 0.0),) * self.features.active, self.features.is_distinct)

    def value(self, state: LearnerState, observation: PyTree, hyper: Hyper) -> jax.Array:
        if (states := self.state_count()) is None:
            return self._value(state, observation)
        index, in_range = checked_index("observation", observation, states)
        return jnp.where(in_range, jnp.vectorize(partial(self._value, state))(index), jnp.nan)

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        if (states := self.state_count()) is None:
            raise ValueError(
                "sparse features have no list of states; "
                "use learner.value(state, observation, hyper), with jax.vmap for many"
            )
        return self.block_values(state, 0, states, hyper)

    def block_values(
        self, state: LearnerState, first: Index, count: int, hyper: Hyper
    ) -> jax.Array:
        return jax.vmap(partial(self._value, state))(first + jnp.arange(count, dtype=jnp.int32))

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return largest_size(self.values(state, hyper), state.peak_error / 2)

    def magnitude_at(self, state: LearnerState, observations: PyTree, hyper: Hyper) -> jax.Array:
        """The TD errors show what happens elsewhere, so a record need not read every weight."""
        values = jax.vmap(partial(self._value, state))(observations)
        return largest_size(values, state.peak_error / 2)

    def state_count(self) -> int | None:
        return None if self.listed is None else len(jax.tree.leaves(self.listed)[0])

    def on_states(self, states: int) -> Self:
        if self.listed is None:
            return self.tabulated(np.arange(states, dtype=np.int32))
        self._require_states(states)
        return self

    def tabulated(self, observations: PyTree) -> Self:
        """The learner for which state i is observation i."""
        sums = jax.vmap(lambda x: sum(x for _, x in self._features(x).entries))(observations)
        if not checks.is_traced(sums):
            cure = f"give each state finite values, and indices from 0 to {self.features.size - 1}"
            checks.require(np.isfinite(sums), "the sum of a state's features", sums, cure)
        return replace(self, listed=observations)

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        # Judging float32 would take the features' decomposition, so Kahan summation guards it.
        return np.inf

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return state

    def user_code(self) -> dict[str, Any]:
        return super().user_code() | self.features.user_code()

    def stored_attributes(self) -> dict[str, object] | None:
        attributes = self.features.stored_attributes()
        return attributes and attributes | {"actions": self.actions}

    @property
    def _default_step(self) -> DefaultStep:
        """Each weight is visited only now and then, so the decay waits that much longer."""
        if self.rule.direction_is_trace:
            return NormalizedStep(patience=1000 * self.size / self.features.active)
        return super()._default_step

    def _weights_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), float)

    def _value(self, state: LearnerState, observation: PyTree) -> jax.Array:
        return dot(self._features(observation), state.weights)

    def _features(self, observation: PyTree) -> Sparse:
        if self.listed is not None:
            observation = jax.tree.map(lambda x: row(jnp.asarray(x), observation), self.listed)
        if self.actions is None:
            return self.features.at(observation)
        # The actions' weights lie side by side, so that one read from memory brings them all.
        features, action = self.features.at(observation[0]), jnp.asarray(observation[1], jnp.int32)
        entries = tuple((index * self.actions + action, x) for index, x in features.entries)
        return Sparse(self.size, entries, features.distinct)
