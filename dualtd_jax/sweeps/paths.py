"""One problem's batches, each on the fastest path that it can take."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dualtd_jax.core.bits import seed_words
from dualtd_jax.core.xla import default_device, on_cpu
from dualtd_jax.results.frame import Runs
from dualtd_jax.run import scan_tiles
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.divergence import NEVER
from dualtd_jax.run.kernels import cpu, cpu_acting, gpu
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.outputs import Recording, as_reported, require_good_steps
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sweeps.grid import Grid
from dualtd_jax.sweeps.truth import Truth, Unsolved


class Paths:
    def __init__(
        self,
        truth: Truth | Unsolved,
        grid: Grid,
        batches: list[Batch],
        recording: Recording,
        seeds: int,
        workers: int,
    ) -> None:
        self._truth, self._grid, self._batches = truth, grid, batches
        self._recording, self._workers, sampler = recording, workers, truth.sampler
        self._owner, self._setting = np.zeros((2, math.prod(grid.shape)), np.int32)
        for number, batch in enumerate(batches):
            self._owner[batch.places] = number
            self._setting[batch.places] = np.arange(len(batch.places))

        self._plan: Any = None
        self._kernels: list[Any]
        if on_cpu():
            highest, acts = max(batch.dtype for batch in batches), batches[0].task.acts
            self._plan = cpu_acting.plan_for(sampler, recording, highest, acts)
            # Each kernel compiles while the next is traced, so none is waited for until all are.
            kernels = [self._plan.kernel_for(x, math.ceil(seeds / workers)) for x in batches]
            self._kernels = [kernel and self._planned(kernel) for kernel in kernels]
        else:
            self._kernels = [gpu.kernel_for(sampler, recording, batch) for batch in batches]

    def _planned(self, kernel: cpu.Kernel) -> bool:
        """Give a kernel to the CPU's plan, if it passes its trial."""
        with kernel.batch.precision():
            if passed := kernel.passes_trial(self._truth.sampler, *kernel.batch[:2]):
                self._plan.add(kernel)
        return passed

    def cut(self, whole: Tile, briefly: bool) -> Iterator[Tile]:
        """Tiles that fit the device and, if `briefly`, take some seconds each."""
        budget, steps = self._recording.budget, 0.0
        if briefly:
            steps = budget.total_steps or (budget.episodes or 0) * self._truth.steps_to_terminate()
            steps = min(steps, budget.most_steps)
        if self._plan:
            yield from self._plan.cut(whole, self._workers, steps)
        for number, (batch, kernel) in enumerate(zip(self._batches, self._kernels, strict=True)):
            part = whole._replace(places=whole.places[self._owner[whole.places] == number])
            if len(part.places) and not kernel:
                yield from scan_tiles.cut(batch, part, self._recording, self._workers, steps)
            elif len(part.places) and not self._plan:
                yield from gpu.cut(kernel, batch, part, self._recording, self._workers, steps)

    def can_run(self, tile: Tile) -> bool:
        """Whether a tile that was cut earlier, perhaps for another device, is on one path here."""
        owners = np.unique(self._owner[tile.places])
        if self._plan and any(self._kernels[owner] for owner in owners):
            distinct = all(len(np.unique(x)) == len(x) for x in tile)
            return distinct and all(self._kernels[owner] for owner in owners)
        return len(owners) == 1

    def run(self, places: np.ndarray, seeds: np.ndarray, monitor: Monitor) -> Runs:
        sampler, recording, keys = self._truth.sampler, self._recording, seed_words(seeds)
        shape, budget = (len(places), len(seeds)), recording.budget
        outputs, rows = (
            recording.outputs(math.prod(shape)),
            np.arange(math.prod(shape)).reshape(shape),
        )
        owners, settings = self._owner[places], self._setting[places]
        batch, kernel = self._batches[owners[0]], self._kernels[owners[0]]
        if not kernel:
            scan_tiles.run(sampler, budget, batch.part(settings), keys, outputs, rows, monitor)
        elif self._plan:
            self._plan.run(places, rows[:, 0], range(len(seeds)), keys, outputs, monitor)
        elif not gpu.run(kernel, sampler, budget, batch, settings, keys, outputs, monitor):
            kernel = None
            scan_tiles.fill(sampler, recording, batch.part(settings), keys, outputs)

        ending, initial_error, updates = jax.tree.map(
            lambda x: x.reshape(*shape, *x.shape[1:]), outputs[1:4]
        )
        require_good_steps(ending.diverged_from, seeds)
        series = {x: y.reshape(*shape, -1, *y.shape[1:]) for x, y in outputs.series.items()}
        series, diverged = as_reported(series, ending.diverged_from), ending.diverged_from != NEVER
        bits = np.array([8 * batch.dtype.itemsize for batch in self._batches], np.int8)
        per_run = initial_error, updates, bits[owners, None], np.bool_(bool(kernel)), ending.weights
        runs = Runs(series.pop("error"), *per_run, diverged=diverged, metrics=series or None)
        runs = runs._replace(on_gpu=default_device().platform != "cpu")
        if ending.greedy_actions is None:
            return runs
        truth: Any = self._truth
        gamma = self._grid.coordinates["gamma"][np.unravel_index(places, self._grid.shape)[1]]
        found = truth.greedy_values(gamma.repeat(len(seeds)), outputs.ending.greedy_actions)
        return runs._replace(
            greedy_value=np.where(diverged, -np.inf, found.reshape(shape)),
            optimal_value=truth.optimal_values(gamma)[:, None],
        )
