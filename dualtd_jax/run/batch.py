"""A batch: the settings of one learner that one program can run together."""

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.learners.contract import weight_shape
from dualtd_jax.run.task import Task


class Batch(NamedTuple):
    task: Task  # the arrays of its hyper and reference end in an axis of settings, or of size 1
    start: Any  # the learner's first state
    places: np.ndarray  # of the settings, in the flattened grid
    dtype: np.dtype

    @property
    def touched(self) -> int:
        """How many weights a step changes."""
        return self.task.learner.touched_weights(self.start, self.task.hyper)

    @property
    def step_width(self) -> int:
        """The size of the largest array that a step changes, such as LSTD's matrix."""
        if (touched := self.touched) < math.prod(weight_shape(self.start)):
            return touched
        return max(touched, *(leaf.size for leaf in jax.tree.leaves(self.start)))

    def precision(self) -> AbstractContextManager[object]:
        """The context in which to trace and run the batch."""
        return jax.enable_x64(self.dtype == np.float64)

    def find(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The batch's settings that are among `places`, and where each is among them."""
        index = np.full(max(self.places.max(), places.max()) + 1, -1)
        index[places] = np.arange(len(places))
        settings = np.flatnonzero(index[self.places] >= 0)
        return settings, index[self.places[settings]]

    def settings_at(self, places: np.ndarray) -> np.ndarray:
        """The setting at each of these, which must be among the batch's places."""
        order = np.argsort(self.places)
        return order[np.searchsorted(self.places, places, sorter=order)]

    def part(self, chosen: np.ndarray) -> "Batch":
        task = self.task.map_settings(lambda x: x if x.shape[-1] == 1 else x[..., chosen])
        return self._replace(task=task, places=self.places[chosen])
