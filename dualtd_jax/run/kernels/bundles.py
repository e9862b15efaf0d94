"""A batch's numbers as kernels read them: neighbouring settings side by side in memory."""

from typing import NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import Array
from dualtd_jax.run.kernels.cache import any_length
from dualtd_jax.run.task import Task
from dualtd_jax.translator.code import Buffer, Index, Ramp


class Bundles(NamedTuple):
    """Each array of a task is in one of the two, and None in the other."""

    shared: Task
    own: Task  # of arrays (bundles, ..., lanes)

    @classmethod
    def of(cls, task: Task, chosen: np.ndarray) -> "Bundles":
        """`chosen` is the setting in each lane of each bundle."""
        shared = task.map_settings(lambda x: x[..., 0] if x.shape[-1] == 1 else None)
        own = task.map_settings(lambda x: None if x.shape[-1] == 1 else bundled(x, chosen))
        return cls(shared, own._replace(learner=None))

    def shapes(self) -> "Bundles":
        return self._replace(own=any_length(self.own))

    def between(self, first: int, stop: int) -> "Bundles":
        return self._replace(own=jax.tree.map(lambda x: x[first:stop], self.own))

    def task_at(self, bundle: Index, lane: Index) -> Task:
        """For bundles of buffers, the task of some lanes."""

        def either(shared: Buffer, own: Buffer | None) -> Buffer:
            return shared if own is None else own.at(bundle).at(lane, -1)

        settings = jax.tree.map(either, self.shared[1:], self.own[1:], is_leaf=lambda x: x is None)
        return Task(self.shared.learner, *settings)


def first_lanes(count: int) -> Ramp | int:
    return Ramp(0, count) if count > 1 else 0


def in_order(settings: int, lanes: int) -> np.ndarray:
    """The setting in each lane of each bundle. Spare lanes repeat the last."""
    return np.minimum(np.arange(settings + -settings % lanes), settings - 1).reshape(-1, lanes)


def bundled(array: Array, chosen: np.ndarray) -> np.ndarray:
    """(..., settings) as (bundles, ..., lanes)."""
    return np.ascontiguousarray(np.moveaxis(np.asarray(array)[..., chosen], -2, 0))
