"""What a sweep has to compute, whether from a problem or from a log."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dualtd_jax.core.types import PyTree
from dualtd_jax.problems import Problem
from dualtd_jax.results.frame import Frame, Runs, require_within_limits
from dualtd_jax.run import threads
from dualtd_jax.run.machine import Machine
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sweeps.grid import Grid

TileJob = tuple[threads.Team, tuple[Tile, Callable[[Monitor], Runs]]]


class Work(ABC):
    has_folds = False  # whether its seeds are the folds of one log

    def __init__(
        self,
        grid: Grid,
        seeds: np.ndarray,
        records: int,
        attrs: dict[str, Any],
        dtype: np.dtype | None,
    ) -> None:
        require_within_limits(math.prod(grid.shape) * len(seeds), records)
        self.grid, self.seeds, self.attrs, self.dtype = grid, seeds, attrs, dtype
        self.width = 0  # of the final weights that are kept
        self.series: dict[str, tuple[int, ...]] = {}  # beside the error, with one record's shape
        self.machine = Machine.of()

    def frame(self) -> Frame:
        wanted = np.zeros(math.prod(self.grid.shape), bool)
        for name in self.grid.entries:
            wanted[self.grid.settings(name)[1]] = True
        settings = {"learner": np.array(list(self.grid.entries)), **self.grid.coordinates}
        return Frame(
            settings,
            self.seeds,
            *self.time(),
            np.dtype(self.dtype or np.float32),
            wanted,
            self.width,
            {name: entry.defaults() for name, entry in self.grid.entries.items()},
            folds=self.has_folds,
            metrics=self.series,
        )

    def description(self) -> dict[str, Any]:
        """The request, for people to read."""
        learners = {
            name: {axis: x.tolist() for axis, x in entry.axes.items() if not np.isnan(x[0])}
            for name, entry in self.grid.entries.items()
        }
        counted = np.array_equal(self.seeds, np.arange(len(self.seeds)))
        seeds = len(self.seeds) if counted else self.seeds.tolist()
        return {
            "learners": learners,
            "seeds": seeds,
            "dtype": None if self.dtype is None else self.dtype.name,
        }

    def problem(self) -> Problem | None:
        """The first seed's finite problem, if it has one."""
        return None

    @abstractmethod
    def for_learner(
        self, name: str, axes: Mapping[str, ArrayLike | None], seeds: np.ndarray
    ) -> "Work":
        """The same experiment for one of its learners, on other axes and for these seeds."""

    @abstractmethod
    def time(self) -> tuple[str, np.ndarray]:
        """The name and the coordinates of the records."""

    @abstractmethod
    def hashes(self, seeds: Sequence[int], stored: Collection[str] = ()) -> dict[str, str]:
        """What these seeds' results depend on, apart from their settings, by name.

        `stored` are the names that the folder has hashes for.
        """

    @abstractmethod
    def held_bytes(self) -> tuple[int, int]:
        """The size of the inputs, and of the largest state of one run."""

    @abstractmethod
    def jobs(
        self, pending: np.ndarray, begun: Sequence[Tile] | None, shards: int
    ) -> Iterable[TileJob]:
        """Jobs for the mask `pending`, (places, seeds).

        `begun` is None unless the results are stored. Its tiles have checkpoints, and stay whole.
        Devices are chosen for one of so many `shards` of the whole work, whatever is pending.
        """


def read_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """The precision to run in, or None to choose one for each setting."""
    if dtype is None:
        return np.dtype(np.float64) if jax.enable_x64.value else None
    for known in map(np.dtype, ("float32", "float64")):
        if dtype == known.name if isinstance(dtype, str) else known == dtype:
            return known
    raise ValueError(f"dtype is {dtype!r}; pass 'float32', 'float64', or None to have it chosen")


def size_in_bytes(tree: PyTree) -> int:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
