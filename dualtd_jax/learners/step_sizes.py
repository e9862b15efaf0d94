"""The step sizes that apply when none is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.checks import LARGEST_COUNT
from dualtd_jax.learners.rules import Increment
from dualtd_jax.learners.vectors import Sparse, row, when, with_row


def count_up(count: jax.Array) -> jax.Array:
    """`count + 1`, stopping at the largest int32: wrapping would make step sizes negative."""
    return jnp.minimum(count, LARGEST_COUNT - 1) + 1


class NormalizedStep:
    """For features: α = 0.1/E‖f‖² · 1000/(1000 + t), with a running mean for E‖f‖²."""

    def init(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((), jnp.int32), jnp.zeros((), weights.dtype)

    def scale(
        self, increment: Increment, statistics: Any, features: Any, valid: Any
    ) -> tuple[Increment, Any]:
        count, mean_square = statistics
        time = count.astype(mean_square.dtype)
        mean_square += ((features * features).sum() - mean_square) / (time + 1)
        # While every feature has been zero, so is the increment.
        size = self._size(time, jnp.where(mean_square > 0, mean_square, 1))
        statistics = when(valid, lambda _: (count_up(count), mean_square), statistics)
        return increment._replace(error=size * increment.error), statistics

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return self._size(steps, distribution @ np.square(features).sum(1) or 1)

    def _size(self, time: Any, mean_square: Any) -> Any:
        return 100 / (mean_square * (1000 + time))


class VisitStep:
    """For tables: each state's own α = 10/(10 + its earlier visits)."""

    def init(self, weights: jax.Array) -> jax.Array:
        return jnp.zeros(len(weights), jnp.int32)

    def scale(
        self, increment: Increment, visits: Any, features: Any, valid: Any
    ) -> tuple[Increment, Any]:
        # Counted first and discounted after: to read the old counts, XLA would copy them all.
        ((current, _),) = features.entries
        visits = with_row(visits, current, when(valid, count_up, row(visits, current)))

        def size(count: jax.Array, state: Any) -> jax.Array:
            earlier = jnp.where(state == current, count - 1, count)
            return self._size(earlier.astype(increment.error.dtype))

        direction = increment.direction
        if isinstance(direction, Sparse):
            entries = ((i, value * size(row(visits, i), i)) for i, value in direction.entries)
            direction = Sparse(direction.size, tuple(entries))
        else:
            direction = direction * size(visits, jnp.arange(len(visits), dtype=jnp.int32))
        return increment._replace(direction=direction), visits

    def least(self, steps: int, distribution: np.ndarray, features: Any) -> float:
        return self._size(steps * distribution.max())

    def _size(self, visits: Any) -> Any:
        return 10 / (10 + visits)
