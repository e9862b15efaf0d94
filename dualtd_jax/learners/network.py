"""A learner whose values come from any differentiable function of a pytree of parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from dualtd_jax.core import programs, pytrees
from dualtd_jax.core.bits import NO_BITS, Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.types import Index, PyTree
from dualtd_jax.core.vectors import largest_size
from dualtd_jax.learners import streams as parallel
from dualtd_jax.learners.incremental import Incremental, checked_weights
from dualtd_jax.learners.randomness import parameters_key
from dualtd_jax.learners.state import LearnerState, step_shape
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.sample import Sample


@dataclass(frozen=True)
class Network:
    """A differentiable value function, for `td`, `sarsa` or `q_learning` in place of features.

    Args:
      init: a function from a JAX key to the parameters, which may be any pytree of arrays. Each
        seed of a sweep draws its own.
      apply: a function from the parameters and one observation to one number or, for control,
        one for each action. On a finite problem, the observation is the state's index.
    """

    init: Callable[[jax.Array], Any]
    apply: Callable[[Any, Any], jax.Array]

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise ValueError(f"{name} is a {type(function).__name__}; pass a function")


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Nonlinear(Incremental):
    """Rules see the parameters as one flat vector, and the value's gradient as the features."""

    network: Network = field(metadata=pytrees.STATIC)
    states: int | None = field(default=None, metadata=pytrees.STATIC)
    # Given these, the network has an output for each, and the learner's states are pairs.
    actions: int | None = field(default=None, kw_only=True, metadata=pytrees.STATIC)

    is_linear = False

    def initial_weights(self, observation: PyTree, bits: Words) -> Any:
        drawn = isolated(self.network.init, parameters_key(bits))
        if not jax.tree.leaves(drawn):
            raise ValueError("the network's init returned no arrays; return its parameters")
        return jax.tree.map(partial(jnp.asarray, dtype=float), drawn)

    def linearize(self, weights: PyTree, observation: PyTree) -> tuple[jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(self._apply)(weights, observation)
        return value, ravel_pytree(gradient)[0]

    def as_vector(self, weights: PyTree) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
        return ravel_pytree(weights)

    def seeded(self, state: LearnerState, bits: Words) -> LearnerState:
        if self.start is None:
            fresh = self._state_at(self.initial_weights(None, bits))._replace(residue=state.residue)
            streams = step_shape(state)
            state = parallel.spread(self.rule, fresh, *streams) if streams else fresh
        return super().seeded(state, bits)

    def starting_at(self, weights: PyTree) -> "Nonlinear":
        """The learner that starts every run from these parameters, unless they are None."""
        if weights is None:
            return self
        return replace(self, start=checked_weights(weights, self._weights_like()))

    def state_count(self) -> int | None:
        return self.states

    def on_states(self, states: int) -> "Nonlinear":
        return replace(self, states=states)

    def tabulated(self, pairs: PyTree) -> "Nonlinear":
        """The learner on every pair of a finite problem, in order."""
        return self.on_states(len(pairs[0]))

    def value(self, state: LearnerState, observation: PyTree, hyper: Hyper) -> jax.Array:
        return self._apply(state.weights, observation)

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        if self.states is None:
            raise ValueError(
                "a network has no list of states; "
                "use learner.value(state, observation, hyper), with jax.vmap for many"
            )
        return self.block_values(state, 0, self.states, hyper)

    def block_values(
        self, state: LearnerState, first: Index, count: int, hyper: Hyper
    ) -> jax.Array:
        outputs = self.actions or 1  # A block of pairs has all the actions of its states.
        states = first // outputs + jnp.arange(count // outputs, dtype=jnp.int32)
        return jax.vmap(partial(self._outputs, state.weights))(states).ravel()

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return self._magnitude(state, self.values(state, hyper))

    def magnitude_at(self, state: LearnerState, observations: PyTree, hyper: Hyper) -> jax.Array:
        return self._magnitude(state, jax.vmap(partial(self._apply, state.weights))(observations))

    def least_step_size(self, hyper: Hyper, steps: int, distribution: np.ndarray) -> float:
        # In float64 a seed would draw other parameters, so Kahan summation guards it instead.
        return np.inf

    def uncompensated(self, state: LearnerState) -> LearnerState:
        return state

    def user_code(self) -> dict[str, Any]:
        return super().user_code() | {"network": self.network}

    def _apply(self, weights: PyTree, observation: PyTree) -> jax.Array:
        if self.actions is None:
            return self._outputs(weights, observation).reshape(())
        seen, action = observation if self.states is None else divmod(observation, self.actions)
        return jnp.where(jnp.arange(self.actions) == action, self._outputs(weights, seen), 0).sum()

    def _outputs(self, weights: PyTree, observation: PyTree) -> jax.Array:
        found = isolated(self.network.apply, weights, jax.tree.map(jnp.asarray, observation))
        if np.shape(found) not in ([(self.actions,)] if self.actions else [(), (1,)]):
            cure = f"a value for each of {self.actions} actions" if self.actions else "one number"
            raise ValueError(f"the network returned shape {np.shape(found)}; return {cure}")
        return jnp.asarray(found, float)

    def _magnitude(self, state: LearnerState, values: jax.Array) -> jax.Array:
        finite = jnp.isfinite(self.as_vector(state.weights)[0]).all()
        return jnp.where(finite, largest_size(values, state.peak_error / 2), jnp.inf)

    def _weights_like(self) -> Any:
        return jax.eval_shape(lambda: self.initial_weights(None, NO_BITS))

    def _increments(
        self, memory: PyTree, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[list[Increment], list[Increment], Any]:
        increments = partial(super()._increments, memory, sample=sample, hyper=hyper)
        if self.rule.needs_linear_values:
            raise ValueError(f"{self.rule} needs linear features; use another rule on a network")
        unknown = self.rule.needs_linear_values is None
        if unknown and programs.used_inputs(programs.trace(increments, weights))[0]:
            raise ValueError(
                f"{self.rule} reads the weights, and a network's value is not features·weights; "
                "use sample.value and sample.next_value, or set needs_linear_values = False"
            )
        return increments(weights)
