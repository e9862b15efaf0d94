"""A batch's numbers as kernels read them: neighbouring settings side by side in memory."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.kernels.cache import any_length
from dualtd_jax.engine.task import Task
from dualtd_jax.translator.code import Index


class Tiles(NamedTuple):
    """Each array of a task is in one of the two, and None in the other."""

    shared: Task
    own: Task  # of arrays (tiles, ..., lanes)

    @classmethod
    def of(cls, task: Task, chosen: np.ndarray) -> "Tiles":
        """`chosen` is the setting in each lane of each tile."""
        shared = task.map_settings(lambda x: x[..., 0] if x.shape[-1] == 1 else None)
        own = task.map_settings(lambda x: None if x.shape[-1] == 1 else tiled(x, chosen))
        return cls(shared, own._replace(learner=None))

    def shapes(self) -> "Tiles":
        return self._replace(own=any_length(self.own))

    def between(self, first: int, stop: int) -> "Tiles":
        return self._replace(own=jax.tree.map(lambda x: x[first:stop], self.own))

    def task_at(self, tile: Index, lane: Index) -> Task:
        """For tiles of buffers, the task of some lanes."""

        def either(shared: Any, own: Any) -> Any:
            return shared if own is None else own.at(tile).at(lane, -1)

        settings = jax.tree.map(either, self.shared[1:], self.own[1:], is_leaf=lambda x: x is None)
        return Task(self.shared.learner, *settings)


def in_order(settings: int, lanes: int) -> np.ndarray:
    """The setting in each lane of each tile. Spare lanes repeat the last."""
    return np.minimum(np.arange(settings + -settings % lanes), settings - 1).reshape(-1, lanes)


def tiled(array: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """(..., settings) as (tiles, ..., lanes)."""
    return np.ascontiguousarray(np.moveaxis(array[..., chosen], -2, 0))
