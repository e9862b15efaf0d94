"""One problem's batches, each on the fastest path that it can take."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.engine import scan
from dualtd_jax.engine.batches import batches
from dualtd_jax.engine.collector import Collector
from dualtd_jax.engine.grid import Grid
from dualtd_jax.engine.kernels import cpu, gpu
from dualtd_jax.engine.measures import Measure
from dualtd_jax.engine.monitor import Monitor
from dualtd_jax.engine.tiling import Tile
from dualtd_jax.engine.truth import Truth
from dualtd_jax.results.frame import Runs
from dualtd_jax.sampling.bits import seed_words
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.xla import on_cpu


class Recording(NamedTuple):
    budget: Budget
    dtype: Any  # or None, to choose one for each setting
    measure: Measure
    width: int  # of the final weights that are kept, or 0


class Paths:
    def __init__(
        self, truth: Truth, grid: Grid, recording: Recording, seeds: int, workers: int
    ) -> None:
        budget, dtype, measure, self._width = recording
        self._truth, self._budget, self._workers = truth, budget, workers
        self._stored_as = dtype or np.dtype(np.float32)
        self._batches, problem = list(batches(truth, grid, budget, dtype, measure)), truth.problem
        self._owner, self._setting = np.zeros((2, math.prod(grid.shape)), np.int32)
        for number, batch in enumerate(self._batches):
            self._owner[batch.places] = number
            self._setting[batch.places] = np.arange(len(batch.places))

        self._plan: cpu.Plan | None = None
        self._kernels: list[Any]
        if on_cpu():
            highest = max(batch.dtype for batch in self._batches)
            self._plan = cpu.Plan(problem, budget, highest, self._stored_as, self._width)
            self._kernels = [self._plan.add(x, math.ceil(seeds / workers)) for x in self._batches]
        elif self._width:  # the GPU's kernel does not return them
            self._kernels = [None] * len(self._batches)
        else:
            self._kernels = [gpu.kernel_for(problem, batch, budget) for batch in self._batches]

    def cut(self, whole: Tile, briefly: bool) -> Iterator[Tile]:
        """Tiles that fit the device and, if `briefly`, take some seconds each."""
        budget, steps = self._budget, 0.0
        if briefly:
            steps = budget.total_steps or (budget.episodes or 0) * self._truth.steps_to_terminate()
            steps = min(steps, budget.most_steps)
        if self._plan:
            yield from self._plan.cut(whole, self._workers, steps)
        for number, (batch, kernel) in enumerate(zip(self._batches, self._kernels, strict=True)):
            part = whole._replace(places=whole.places[self._owner[whole.places] == number])
            if len(part.places) and not kernel:
                yield from scan.cut(batch, part, budget.records, self._workers, steps)
            elif len(part.places) and not self._plan:
                yield from gpu.cut(kernel, batch, part, budget.records, self._workers, steps)

    def can_run(self, tile: Tile) -> bool:
        """Whether a tile that was cut earlier, perhaps for another device, is on one path here."""
        owners = np.unique(self._owner[tile.places])
        if self._plan and any(self._kernels[owner] for owner in owners):
            distinct = all(len(np.unique(x)) == len(x) for x in tile)
            return distinct and all(self._kernels[owner] for owner in owners)
        return len(owners) == 1

    def run(self, places: np.ndarray, seeds: np.ndarray, monitor: Monitor) -> Runs:
        collector = Collector(
            len(places), seed_words(seeds), self._budget, self._stored_as, self._width
        )
        owners, settings, local = self._owner[places], self._setting[places], np.arange(len(places))
        problem, batch = self._truth.problem, self._batches[owners[0]]
        kernel = self._kernels[owners[0]]
        if not kernel:
            part = batch.part(settings)._replace(places=local)
            scan.run(problem, part, np.arange(len(seeds)), collector, monitor)
        elif self._plan:
            self._plan.run(places, collector.rows(local), range(len(seeds)), collector, monitor)
        elif not gpu.run(kernel, problem, batch, settings, collector, monitor):
            kernel = None
            scan.fill(problem, batch.part(settings)._replace(places=local), collector)

        bits = np.array([8 * batch.dtype.itemsize for batch in self._batches], np.int8)
        shape = len(places), len(seeds)
        errors = collector.errors.reshape(*shape, -1), collector.initial_error.reshape(shape)
        weights = collector.weights.reshape(*shape, -1) if self._width else None
        return Runs(*errors, collector.updates, bits[owners, None], np.bool_(bool(kernel)), weights)
