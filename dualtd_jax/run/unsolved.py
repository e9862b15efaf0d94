"""Runs on a simulator, which has no exact solution and whose steps nothing has validated."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core import checks
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array
from dualtd_jax.learners.contract import Learner
from dualtd_jax.run.metrics import Metric
from dualtd_jax.sources.source import Simulator


class Vetting(NamedTuple):
    """What a run has seen of its source's steps."""

    largest_reward: jax.Array  # which stands in for the scale of the true values
    is_sound: jax.Array  # whether the numbers were all finite, and the states all in range
    has_ratios: jax.Array  # whether its policies have always given proper probabilities

    @classmethod
    def begin(cls) -> "Vetting":
        return cls(jnp.zeros(()), jnp.bool_(True), jnp.bool_(True))

    def after(self, step: Transition, states: int | None) -> "Vetting":
        def is_usable(observation: jax.Array) -> jax.Array:
            if states is None:
                return jnp.isfinite(observation.astype(float)).all()
            return (observation >= 0) & (observation < states)

        is_sound = jnp.isfinite(step.reward) & is_usable(step.state)
        is_sound &= step.terminated | is_usable(step.next_state)
        reward = jnp.where(step.valid, jnp.abs(jax.lax.stop_gradient(step.reward)), 0)
        return Vetting(
            jnp.maximum(self.largest_reward, reward),
            self.is_sound & (is_sound >= step.valid),
            self.has_ratios & (jnp.isfinite(step.ratio) >= step.valid),
        )


def on_source(
    learner: Learner, source: Simulator, observation: Array, metrics: Mapping[str, Metric]
) -> Learner:
    """The learner, ready to run on a source with observations like this one."""
    allowed, default = ("negative_return",) * 2 if learner.acts else ("monte_carlo", "rms")
    for name, metric in metrics.items():
        if not metric.is_own and metric.kind != allowed:
            raise ValueError(
                f"an environment has no exact values, so {metric.kind!r} cannot be measured; let "
                f"{name} be {default!r}, or a function of (learner, state, hyper, true_values)"
            )
    if learner.state_count() is not None and (observation.shape or observation.dtype.kind != "i"):
        raise ValueError(
            "the learner has a row for each state, and the source's observation is not one "
            "integer; use features that are a function of the observation"
        )
    if not learner.acts:
        return learner
    if source.actions is None:
        raise ValueError(
            "the learner acts, and the source has no actions; set its attribute actions"
        )
    return learner.with_actions(checks.whole_number("actions", source.actions))  # type: ignore[attr-defined]
