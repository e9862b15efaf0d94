"""Tiles: the blocks of runs that are computed, and stored, together."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dualtd_jax.run.batch import Batch


class Limit(NamedTuple):
    """What a tile may take on some path."""

    bytes: int
    updates: float  # of a few weights: some seconds' worth, so that finished tiles come often

    def runs(self, batch: Batch, run_bytes: int, steps: float) -> int:
        """How many runs of so many steps fit. With 0 steps, time does not count."""
        effort = steps * max(batch.touched / 8, 1)
        return max(int(1 / max(run_bytes / self.bytes, effort / self.updates)), 1)


class Tile(NamedTuple):
    """Some places of the flattened grid, for the seeds at some positions. Padding repeats one."""

    places: np.ndarray
    seeds: np.ndarray

    def unpadded(self) -> "Tile":
        return Tile(*map(np.unique, self))

    def split(self, most_runs: int, most_seeds: int, workers: int) -> Iterator["Tile"]:
        """Tiles of one shape, enough to keep every worker busy."""
        settings, seeds = len(self.places), len(self.seeds)
        depth = _even_share(settings, most_runs, 1 if seeds >= workers else workers)
        width = _even_share(seeds, min(most_runs // depth, most_seeds), workers)
        for first_setting in range(0, settings, depth):
            places = self.places.take(first_setting + np.arange(depth), mode="clip")
            for first_seed in range(0, seeds, width):
                yield Tile(places, self.seeds.take(first_seed + np.arange(width), mode="clip"))


def covering(runs: np.ndarray) -> Iterator[Tile]:
    """Tiles that together are the mask `runs`, (places, seeds): one for each kind of column."""
    changes = np.flatnonzero((runs[:, 1:] != runs[:, :-1]).any(0)) + 1
    alike: dict[bytes, list[np.ndarray]] = {}
    for seeds in np.split(np.arange(runs.shape[1]), changes):
        alike.setdefault(np.packbits(runs[:, seeds[0]]).tobytes(), []).append(seeds)
    for seeds in map(np.concatenate, alike.values()):
        if len(places := np.flatnonzero(runs[:, seeds[0]])):
            yield Tile(places, seeds)


def _even_share(total: int, most: int, parts: int) -> int:
    return math.ceil(total / (parts * math.ceil(total / (parts * most))))
