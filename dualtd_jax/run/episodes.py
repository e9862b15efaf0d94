"""The undiscounted returns and the lengths of a run's episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag
from dualtd_jax.core.vectors import when
from dualtd_jax.results.frame import EPISODE_METRICS


class Episodes(NamedTuple):
    """A record gives the means over the episodes that have ended since the record before.

    If none has, it repeats that record. Until the first episode ends, the means are NaN.
    """

    rewards: jax.Array  # the sum so far in this episode
    residue: jax.Array  # what rounding has kept from that sum (Kahan summation)
    steps: jax.Array  # so far in this episode
    ended: jax.Array  # episodes since the last record
    mean_return: jax.Array
    mean_length: jax.Array

    @classmethod
    def begin(cls) -> "Episodes":
        zero, none, unknown = jnp.zeros(()), jnp.int32(0), jnp.full((), jnp.nan, float)
        return cls(zero, zero, none, none, unknown, unknown)

    def after(self, step: Transition) -> "Episodes":
        change = step.reward + self.residue
        rewards = self.rewards + change
        residue = change - (rewards - self.rewards)
        going = self._replace(rewards=rewards, residue=residue, steps=self.steps + 1)
        return when(step.terminated | step.truncated, Episodes._closed, going)

    def recorded(self, due: Flag) -> tuple["Episodes", dict[str, jax.Array]]:
        means = dict(zip(EPISODE_METRICS, (self.mean_return, self.mean_length), strict=True))
        return self._replace(ended=jnp.where(due, 0, self.ended)), means

    def negative_return(self) -> jax.Array:
        """An error cannot be NaN, so until the first episode ends it has that episode so far."""
        return 0 - jnp.where(jnp.isnan(self.mean_return), self.rewards, self.mean_return)

    def _closed(self) -> "Episodes":
        ended = self.ended + 1

        def including(mean: jax.Array, latest: jax.Array) -> jax.Array:
            return jnp.where(ended == 1, latest, mean + (latest - mean) / ended.astype(float))

        return Episodes.begin()._replace(
            ended=ended,
            mean_return=including(self.mean_return, self.rewards),
            mean_length=including(self.mean_length, self.steps.astype(float)),
        )
