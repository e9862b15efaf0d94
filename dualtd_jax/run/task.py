"""What stays the same through a run: its learner, its setting, and the truth it is judged by."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.xla import full_precision
from dualtd_jax.run.acting import acts
from dualtd_jax.run.divergence import Reading
from dualtd_jax.run.metrics import Prepared, root_of_squares
from dualtd_jax.sources import walk


class Reference(NamedTuple):
    """What an estimate is compared with."""

    values: Any
    weights: Any  # D
    scale: Any  # the largest true value or reward; `Task.begin` adds the first estimate
    floor: Any = 0.0  # the part of the error that `values` leaves out
    features: Any = None  # in place of the learner's own, for reading its estimate
    other: Prepared | None = None  # an error to record in place of the weighted RMS


class Task(NamedTuple):
    learner: Any  # a Learner
    hyper: Hyper
    reference: Any = None  # a Reference, where errors are wanted

    @property
    def settings(self) -> int:
        """In a batch's task, how many settings there are."""
        return max(leaf.shape[-1] for leaf in jax.tree.leaves((self.hyper, self.reference)))

    @property
    def has_own_error(self) -> bool:
        other = self.reference and self.reference.other
        return other is not None and other.is_own

    def map_settings(self, function: Callable[[Any], Any]) -> "Task":
        """Apply a function to each array that, in a batch's task, ends in an axis of settings."""
        return Task(self.learner, *jax.tree.map(function, (self.hyper, self.reference)))

    def as_batch(self) -> "Task":
        """One run's task, as that of a batch with one setting."""
        return self.map_settings(lambda x: x[..., None])

    def update(self, state: Any, step: Transition) -> Any:
        with full_precision():
            moved = self.learner.update_unchecked(state, step, self.hyper)
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), moved, state)

    def everything(self, state: Any, step: Transition) -> Any:
        """A step and all that a run reads from the state after it, for tracing."""
        state = self.update(state, step)
        if self.reference is None:
            return state
        greedy = self.greedy_actions(state) if acts(self.learner) else None
        return state, self.learner.finalize(state), self.reading(state), greedy

    def begin(self, state: Any) -> tuple[jax.Array, jax.Array]:
        """The scale that a run from `state` is judged by, and its error before any learning."""
        scale = jnp.maximum(self.reference.scale, self.learner.magnitude(state, self.hyper))
        scale = jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
        return scale, self.with_scale(scale).reading(state).alone()

    def final_weights(self, state: Any) -> jax.Array:
        return self.learner.finalize(state).weights

    def arrived(self, state: Any, position: walk.Position, clock: walk.Clock | None) -> Any:
        """An actor's state at the start of the episode that follows this step, or of the run."""
        words = walk.first_words(position, clock)
        return self.learner.arrived(state, position.state, words, self.hyper)

    def greedy_actions(self, state: Any) -> jax.Array:
        return self.learner.policy(state, self.hyper)

    def with_scale(self, scale: jax.Array) -> "Task":
        return self._replace(reference=self.reference._replace(scale=scale))

    def reading(self, state: Any) -> Reading:
        """The error if the experiment ended now, and whether the run would have diverged."""
        learner, (values, weights, scale, floor, features, other) = self.learner, self.reference
        reader = learner if features is None else learner.with_feature_table(features)
        with full_precision():
            final = learner.finalize(state)
            estimate = reader.values(final, self.hyper)
            magnitude = learner.magnitude(state, self.hyper)
        if estimate.shape != values.shape:
            raise ValueError(
                f"learner.values returned shape {estimate.shape}; "
                f"return {values.shape}, a value for each of the problem's states"
            )
        error = root_of_squares(estimate - values, weights, scale, floor)
        if other is not None:
            with full_precision():
                error = other.judge(other.numbers, learner, final, self.hyper, scale)
        return Reading.of(error, magnitude, scale)
