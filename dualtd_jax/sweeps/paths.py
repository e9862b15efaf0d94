"""From the plans of a sweep's problems to jobs, each of which gives the results of a tile."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.bits import seed_words
from dualtd_jax.results.frame import Runs
from dualtd_jax.run.divergence import NEVER
from dualtd_jax.run.kernels import gpu
from dualtd_jax.run.kernels.cache import structure_of
from dualtd_jax.run.machine import Machine
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.outputs import Outputs, as_reported, require_good_steps
from dualtd_jax.run.plan import Plan
from dualtd_jax.run.routing import plans_for
from dualtd_jax.run.tiling import Tile, covering
from dualtd_jax.sweeps.grid import Grid
from dualtd_jax.sweeps.truth import Truth, Unsolved
from dualtd_jax.sweeps.work import TileJob, size_in_bytes

_BYTES_SIDE_BY_SIDE = 2**29  # of the problems and learners that wait for one launch


class Path(NamedTuple):
    """One plan for the problem of the seeds at some positions."""

    plan: Plan
    truth: Truth | Unsolved
    seeds: np.ndarray


def side_by_side(paths: Iterable[Path]) -> Iterator[list[Path]]:
    """Fresh draws' paths, with those on a GPU in groups, as one seed alone would not fill it."""
    waiting: dict[Hashable, list[Path]] = {}
    held = 0
    for path in paths:
        plan = path.plan
        if not (plan.on_accelerator and plan.is_kernel):
            yield [path]
            continue
        waiting.setdefault((plan.places.tobytes(), structure_of(plan.sampler)), []).append(path)
        if (held := held + size_in_bytes((plan.sampler, plan.batches))) > _BYTES_SIDE_BY_SIDE:
            yield from waiting.values()
            waiting, held = {}, 0
    yield from waiting.values()


class Runner(NamedTuple):
    machine: Machine
    grid: Grid
    seeds: np.ndarray  # all of the sweep's

    def jobs(
        self,
        paths: list[Path],
        pending: np.ndarray,
        begun: Sequence[Tile],
        workers: int,
        steps: float,
    ) -> Iterator[TileJob]:
        """Jobs for the pending runs of one path, or of a group from `side_by_side`."""
        plan, seeds = paths[0].plan, np.concatenate([path.seeds for path in paths])
        places, team = plan.places, self.machine.team(plan.on_accelerator)
        workers = team.size if plan.on_accelerator else workers
        left = pending[np.ix_(places, seeds)]
        tiles = [x for x in begun if np.isin(x.seeds, seeds).all() and plan.can_run(x, steps)]
        for tile in tiles:
            left[np.ix_(*map(np.searchsorted, (places, seeds), tile))] = False
        for part in covering(left):
            tiles += plan.cut(Tile(places[part.places], seeds[part.seeds]), workers, steps)
        for tile in tiles:
            own = [paths[i] for i in np.searchsorted(seeds, tile.seeds)] if paths[1:] else paths
            yield team, (tile, partial(self.run, own, tile))

    def run(self, paths: list[Path], tile: Tile, monitor: Monitor) -> Runs:
        """There is one path for all of the tile's seeds, or one for each."""
        plans: list[Any] = [path.plan for path in paths]
        plan = gpu.Plan.side_by_side(plans) if plans[1:] else plans[0]
        shape, seeds = (len(tile.places), len(tile.seeds)), self.seeds[tile.seeds]
        with self.machine.placed(on_accelerator=False):
            keys = seed_words(seeds)
        outputs, whole = plan.recording.outputs(math.prod(shape)), np.arange(len(seeds))
        columns = np.split(whole, len(paths))
        made = list(zip(plans, columns, strict=True))
        try:
            rows = np.arange(len(tile.places)) * len(seeds)
            plan.run(Tile(tile.places, whole), rows, keys, outputs, monitor)
        except gpu.GpuError:
            made = [(other, own) for x, own in made for other in self._on_cpu(x, len(own))]
            for other, own in made:
                team = self.machine.team(on_accelerator=False)
                other.fill(Tile(tile.places, own), keys, outputs, team, lambda _: monitor.report(0))

        runs = _as_runs(outputs, seeds, tile.places, made)
        if outputs.ending.greedy_actions is None:
            return runs
        gamma = self.grid.coordinates["gamma"][np.unravel_index(tile.places, self.grid.shape)[1]]
        actions = outputs.ending.greedy_actions.reshape(*shape, -1)
        greedy, optimal = np.zeros((2, *shape))
        for (_, truth, _), own in zip(paths, columns, strict=True):
            with self.machine.placed(on_accelerator=False):
                greedy[:, own], optimal[:, own] = truth.values_of_start(gamma, actions[:, own])  # type: ignore[union-attr]
        greedy[runs.diverged] = -np.inf
        return runs._replace(greedy_value=greedy, optimal_value=optimal)

    def _on_cpu(self, plan: Plan, seeds: int) -> list[Plan]:
        machine = Machine(self.machine.hosts)
        with machine.in_use():
            return plans_for(machine, plan.sampler, plan.recording, plan.batches, seeds)


def _as_runs(
    outputs: Outputs, seeds: np.ndarray, places: np.ndarray, made: list[tuple[Plan, np.ndarray]]
) -> Runs:
    """`made` has each plan that filled some of the outputs, and the columns of its seeds."""
    shape = len(places), len(seeds)
    ending, initial_error, updates = jax.tree.map(
        lambda x: x.reshape(*shape, *x.shape[1:]), outputs[1:4]
    )
    require_good_steps(ending.diverged_from, seeds)
    series = {x: y.reshape(*shape, -1, *y.shape[1:]) for x, y in outputs.series.items()}
    series, diverged = as_reported(series, ending.diverged_from), ending.diverged_from != NEVER
    bits, (kernel, on_gpu) = np.zeros(shape, np.int8), np.zeros((2, *shape), bool)
    for plan, columns in made:
        for batch in plan.batches:
            own = np.ix_(np.isin(places, batch.places), columns)
            bits[own], kernel[own] = 8 * batch.dtype.itemsize, plan.is_kernel
            on_gpu[own] = plan.on_accelerator
    per_run = initial_error, updates, bits, kernel, ending.weights
    error = series.pop("error")
    return Runs(error, *per_run, diverged=diverged, metrics=series or None, on_gpu=on_gpu)
