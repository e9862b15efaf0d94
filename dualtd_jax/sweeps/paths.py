"""One problem's batches, each on the fastest path that it can take."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.core.bits import seed_words
from dualtd_jax.core.xla import on_cpu
from dualtd_jax.results.frame import Runs
from dualtd_jax.run import scan
from dualtd_jax.run.acting import example_step
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.divergence import as_reported
from dualtd_jax.run.kernels import cpu, cpu_acting, gpu, trial
from dualtd_jax.run.metrics import Measure
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps.batches import batches
from dualtd_jax.sweeps.grid import Grid
from dualtd_jax.sweeps.optimal_truth import OptimalTruth
from dualtd_jax.sweeps.truth import Truth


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
        self._batches, problem = list(batches(truth, grid, budget, dtype, measure)), truth.sampled
        self._acts, self._grid = isinstance(truth, OptimalTruth), grid
        self._owner, self._setting = np.zeros((2, math.prod(grid.shape)), np.int32)
        for number, batch in enumerate(self._batches):
            self._owner[batch.places] = number
            self._setting[batch.places] = np.arange(len(batch.places))

        self._plan: Any = None
        self._kernels: list[Any]
        if on_cpu():
            highest = max(batch.dtype for batch in self._batches)
            kind: Any = cpu_acting.Plan if self._acts else cpu.Plan
            self._plan = kind(problem, budget, highest, self._stored_as, self._width)
            # Each kernel compiles while the next is traced, so none is waited for until all are.
            folds = [self._plan.kernel_for(x, math.ceil(seeds / workers)) for x in self._batches]
            self._kernels = [fold and self._planned(fold) for fold in folds]
        elif self._width:  # the GPU's kernel does not return them
            self._kernels = [None] * len(self._batches)
        else:
            self._kernels = [gpu.kernel_for(problem, batch, budget) for batch in self._batches]

    def _planned(self, fold: cpu.Fold) -> bool:
        """Give a kernel to the CPU's plan, if it passes its trial."""
        task, start, *_ = fold.batch
        with fold.batch.precision():
            passed = trial.passes(
                fold.functions, task, start, example_step(task.learner), fold.layout
            )
        if passed:
            self._plan.add(fold)
        return passed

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
        problem, keys = self._truth.sampled, seed_words(seeds)
        kept = self._stored_as, self._width, problem.states * self._acts
        collector = Collector(len(places), keys, self._budget, *kept)
        owners, settings, local = self._owner[places], self._setting[places], np.arange(len(places))
        batch, kernel = self._batches[owners[0]], self._kernels[owners[0]]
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
        errors, diverged = as_reported(collector.errors.reshape(*shape, -1))
        weights = collector.weights.reshape(*shape, -1) if self._width else None
        updates = collector.updates.reshape(-1, len(seeds))
        per_run = collector.initial_error.reshape(shape), updates, bits[owners, None]
        runs = Runs(errors, *per_run, np.bool_(bool(kernel)), weights, diverged=diverged)
        if not isinstance(self._truth, OptimalTruth):
            return runs
        gamma = self._grid.coordinates["gamma"][np.unravel_index(places, self._grid.shape)[1]]
        found = self._truth.greedy_values(gamma.repeat(len(seeds)), collector.actions)
        return runs._replace(
            greedy_value=np.where(diverged, -np.inf, found.reshape(shape)),
            optimal_value=self._truth.optimal_values(gamma)[:, None],
        )
