"""A batch: the settings of one learner that one program can run together."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.run.task import Task


class Batch(NamedTuple):
    task: Task  # the arrays of its hyper and reference end in an axis of settings, or of size 1
    start: Any  # the learner's first state
    places: np.ndarray  # of the settings, in the flattened grid
    dtype: np.dtype

    @property
    def touched(self) -> int:
        """How many weights a step changes."""
        shape = np.shape(self.start.weights)
        one_row = self.task.hyper.traceless and self.task.learner.feature_table() is None
        return math.prod(shape[one_row:])

    def precision(self) -> Any:
        """The context in which to trace and run the batch."""
        return jax.enable_x64(self.dtype == np.float64)

    def find(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The batch's settings that are among `places`, and where each is among them."""
        index = np.full(max(self.places.max(), places.max()) + 1, -1)
        index[places] = np.arange(len(places))
        settings = np.flatnonzero(index[self.places] >= 0)
        return settings, index[self.places[settings]]

    def part(self, chosen: np.ndarray) -> "Batch":
        task = self.task.map_settings(lambda x: x if x.shape[-1] == 1 else x[..., chosen])
        return self._replace(task=task, places=self.places[chosen])
