"""The one definition of divergence, which does not depend on what is recorded.

A run has diverged if its last state is too large. That state also remembers the largest TD error of
any step, so a blow-up between two records counts. The run's errors are then +inf from the first
record at which it was too large.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.checks import LARGEST_COUNT
from dualtd_jax.core.types import Array, Flag, Scalar
from dualtd_jax.learners.contract import DIVERGENCE_FACTOR

NEVER = LARGEST_COUNT  # in place of the record from which a run has diverged


class Watch(NamedTuple):
    """What a run keeps from record to record in order to tell whether it has diverged."""

    scale: jax.Array  # the size that its estimates should have
    records: jax.Array  # made so far
    too_large: jax.Array  # at the latest record
    first_too_large: jax.Array  # the number of that record

    @classmethod
    def begin(cls, true_scale: Scalar, first_size: Scalar = 0.0) -> "Watch":
        """The scale is that of the true values, or of the untrained estimates if that is more."""
        scale = jnp.maximum(true_scale, first_size)
        scale = jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
        return cls(scale, jnp.int32(0), jnp.bool_(False), jnp.int32(NEVER))

    def after(self, size: jax.Array, due: Flag = True) -> "Watch":
        """The watch after seeing the learner's size, if a record is due."""
        too_large = jnp.where(due, ~(size / self.scale <= DIVERGENCE_FACTOR), self.too_large)
        first = jnp.where(due & too_large, self.records, NEVER)
        records = self.records + jnp.asarray(due, jnp.int32)
        return Watch(self.scale, records, too_large, jnp.minimum(first, self.first_too_large))

    @property
    def diverged_from(self) -> jax.Array:
        """The first record that counts as diverged if the run ends now, or `NEVER`."""
        return jnp.where(self.too_large, self.first_too_large, NEVER)


def with_divergence(series: Array, diverged_from: Array) -> Array:
    """Records of some runs, (*runs, records, ...), with +inf from where each run diverged."""
    module = np if isinstance(series, np.ndarray) else jnp
    if module is np and (diverged_from == NEVER).all():  # This saves a copy of large results.
        return series
    lost = np.arange(series.shape[diverged_from.ndim]) >= diverged_from[..., None]
    return module.where(lost[(..., *[None] * (series.ndim - lost.ndim))], np.inf, series)
