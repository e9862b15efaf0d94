"""The arrays that the runs of one tile fill."""

from typing import Any

import numpy as np

from dualtd_jax.sources.budget import Budget


class Collector:
    """A row for each setting and each seed."""

    def __init__(
        self,
        settings: int,
        keys: np.ndarray,
        budget: Budget,
        dtype: Any,
        width: int = 0,
        states: int = 0,
    ) -> None:
        """With a `width`, each run's final weights are kept too, flat and padded with NaN.

        Runs that act in so many `states` each have their own updates and greedy actions.
        """
        self.keys, self.budget = keys, budget
        self.errors = np.zeros((settings * len(keys), budget.records), dtype)
        self.initial_error = np.zeros(settings * len(keys), dtype)
        self.updates = np.zeros(len(keys) * (settings if states else 1), np.int64)
        self.actions = np.zeros((settings * len(keys), states), np.int32)
        self.weights = np.full((settings * len(keys), width), np.nan, dtype)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.errors, self.initial_error, self.updates

    @property
    def by_rows(self) -> tuple[np.ndarray, ...]:
        return self.errors, self.weights, self.actions

    def count_updates(self, rows: np.ndarray, updates: Any) -> None:
        self.updates[rows % len(self.updates)] = updates

    def rows(self, settings: np.ndarray) -> np.ndarray:
        """The row of each setting's first seed."""
        return settings.astype(np.int64) * len(self.keys)

    def keep_weights(self, rows: np.ndarray, weights: Any) -> None:
        flat = np.reshape(weights, (*rows.shape, -1))
        self.weights[rows, : flat.shape[-1]] = flat
