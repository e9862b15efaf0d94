"""What every path offers: cutting its batches into tiles, and running one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice

import numpy as np

from dualtd_jax.run import threads
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.samplers import Sampler

_MOST_PARTS = 8  # into which a plan would cut a tile that it still runs whole


class Plan(ABC):
    """Some batches on one path. A tile may have places of any of them."""

    is_kernel = True
    on_accelerator = False

    def __init__(self, sampler: Sampler, recording: Recording) -> None:
        self.sampler, self.recording = sampler, recording
        self.batches: list[Batch] = []

    @property
    def places(self) -> np.ndarray:
        return np.sort(np.concatenate([batch.places for batch in self.batches]))

    @abstractmethod
    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        """Tiles that fit the device, and enough to keep every worker busy.

        Given a run's `steps`, a plan may also keep its tiles to some seconds each.
        """

    @abstractmethod
    def run(
        self, tile: Tile, rows: np.ndarray, keys: np.ndarray, outputs: Outputs, monitor: Monitor
    ) -> None:
        """Run a tile whose seeds are consecutive positions among the keys.

        `rows` has each place's row of the outputs for the first of all the keys.
        """

    def can_run(self, tile: Tile, steps: float) -> bool:
        """Whether a tile that was cut earlier, perhaps for another device, suits this plan."""
        is_padded = any(len(np.unique(x)) < len(x) for x in tile)
        if (is_padded and self.is_kernel) or not np.isin(tile.places, self.places).all():
            return False
        return not any(True for _ in islice(self.cut(tile, 1, steps), _MOST_PARTS, None))

    def fill(
        self,
        whole: Tile,
        keys: np.ndarray,
        outputs: Outputs,
        team: threads.Team,
        report: threads.Report = lambda _: None,
    ) -> None:
        """Run this plan's part of any tile. The outputs have a row for each place and key."""
        order = np.argsort(whole.places)

        def job(tile: Tile, report: threads.Report) -> None:
            rows = order[np.searchsorted(whole.places, tile.places, sorter=order)] * len(keys)
            self.run(tile, rows, keys, outputs, Monitor(report))

        own = whole._replace(places=np.intersect1d(whole.places, self.places))
        tiles = self.cut(own, team.size) if len(own.places) else ()
        threads.run_all([(team, tile) for tile in tiles], job, report)
