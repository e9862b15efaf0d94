"""The arrays that the runs of one tile fill."""

from typing import Any

import numpy as np

from dualtd_jax.sampling.budget import Budget


class Collector:
    """A row for each setting and each seed."""

    def __init__(self, settings: int, keys: np.ndarray, budget: Budget, dtype: Any) -> None:
        self.keys, self.budget = keys, budget
        self.errors = np.zeros((settings * len(keys), budget.records), dtype)
        self.initial_error = np.zeros(settings * len(keys), dtype)
        self.updates = np.zeros(len(keys), np.int64)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.errors, self.initial_error, self.updates

    def rows(self, settings: np.ndarray) -> np.ndarray:
        """The row of each setting's first seed."""
        return settings.astype(np.int64) * len(self.keys)
