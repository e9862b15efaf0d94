"""What it means for a run to have diverged, which must not depend on what is recorded.

A run has diverged if its last state is too large. That state also remembers the largest TD error of
any step, so a blow-up between two records counts. Its errors are then +inf from the first record
at which it was too large.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.learners.contract import DIVERGENCE_FACTOR


class Reading(NamedTuple):
    """One record, or a run's records along the last axis."""

    error: Any  # NaN where it is not finite, as +inf is kept for divergence
    too_large: Any

    @classmethod
    def of(cls, error: jax.Array, size: jax.Array, scale: jax.Array) -> "Reading":
        bounded = size / scale <= DIVERGENCE_FACTOR
        return cls(jnp.where(jnp.isfinite(error), error, jnp.nan), ~bounded)

    def alone(self) -> jax.Array:
        """The error to report for a state that belongs to no run."""
        return jnp.where(self.too_large | jnp.isnan(self.error), jnp.inf, self.error)

    def marked(self) -> Any:
        """The errors, with +inf from where each run diverged."""
        module: Any = np if isinstance(self.error, np.ndarray) else jnp
        lost = (self.too_large.cumsum(-1) > 0) & self.too_large[..., -1:]
        return module.where(lost, np.inf, self.error)


def as_reported(marked: Any) -> tuple[Any, Any]:
    """The errors, and whether each run diverged. Users get +inf for NaN, which means "not run"."""
    diverged = marked[..., -1] == np.inf
    if isinstance(marked, np.ndarray):
        return np.fmin(marked, np.inf, out=marked), diverged
    return jnp.where(jnp.isnan(marked), jnp.inf, marked), diverged
