"""Running a sweep's tiles by `vmap` of the scan, where there is no kernel."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import default_device
from dualtd_jax.run import plan, scan
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.monitor import Job, Monitor
from dualtd_jax.run.outputs import Ending, Outputs, Recording
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Sampler

_MOST_SEEDS = {"cpu": 32, "device": 1024}
_LIMITS = {"cpu": Limit(2**26, 1e9), "device": Limit(2**30, 1e11)}


class Plan(plan.Plan):
    """It has one batch."""

    is_kernel = False

    def __init__(
        self, sampler: Sampler, recording: Recording, batch: Batch, on_accelerator: bool = False
    ) -> None:
        super().__init__(sampler, recording)
        self.batches, self.on_accelerator = [batch], on_accelerator

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        """Tiles of one shape, so that one program runs them all."""
        (batch,), recording = self.batches, self.recording
        kind = "device" if self.on_accelerator else "cpu"
        numbers = sum(leaf.size for leaf in jax.tree.leaves(batch.start))
        # Within a block, a vector metric has a place at every step.
        numbers += recording.budget.block_size * sum(map(sum, recording.series.values()))
        run_bytes = batch.dtype.itemsize * numbers + recording.run_bytes
        return whole.split(_LIMITS[kind].runs(batch, run_bytes, steps), _MOST_SEEDS[kind], workers)

    def run(
        self, tile: Tile, rows: np.ndarray, keys: np.ndarray, outputs: Outputs, monitor: Monitor
    ) -> None:
        batch = self.batches[0].part(self.batches[0].settings_at(tile.places))
        budget, rows = self.recording.budget, rows[:, None] + tile.seeds

        def advance(carry: PyTree, _: int) -> tuple[PyTree, int]:
            block, progress, updates = carry
            progress = _advance(sampler, budget, task, block, progress)
            updates = updates + np.asarray(progress.block_length)
            recorded = np.broadcast_to(progress.position.records, rows.shape).sum()
            return (block + np.uint32(1), progress, updates), int(recorded)

        with batch.precision():
            given = self.sampler, batch.task, batch.start
            sampler, task, start = jax.device_put(given, default_device())
            progress, initial_error = _begin(sampler, budget, task, start, keys[tile.seeds])
            first = np.uint32(0), progress, np.zeros(rows.shape, np.int64)
            job = Job(lambda: "scan", first, advance, rows.size * budget.records)
            _, progress, updates = monitor.run(job)
            ending = _end(task, progress.state, jax.tree.map(lambda x: x[:0], outputs.ending))
        outputs.put(rows.ravel(), Outputs(progress.series, ending, initial_error, updates))


def _axes(task: Task) -> scan.Progress:
    """Where the settings lie. Unless their learner acts, they share a trajectory."""
    trajectory = 0 if task.acts else None
    return scan.Progress._make((trajectory, trajectory, 0, 0))


@partial(jax.jit, static_argnames="budget")
def _begin(
    sampler: Sampler, budget: Budget, task: Task, start: PyTree, keys: jax.Array
) -> tuple[scan.Progress, jax.Array]:
    def one(task: Task, key: jax.Array) -> tuple[scan.Progress, jax.Array]:
        state = task.begin(start, key)
        return scan.begin(sampler, budget, task, state, key), task.error_alone(state)

    return scan.over_settings(
        lambda task: jax.vmap(partial(one, task))(keys), task, axes=(_axes(task), 0)
    )


@partial(jax.jit, static_argnames="budget", donate_argnames="progress")
def _advance(
    sampler: Sampler, budget: Budget, task: Task, block: jax.Array, progress: scan.Progress
) -> scan.Progress:
    def each_seed(task: Task, progress: scan.Progress) -> scan.Progress:
        return jax.vmap(partial(scan.advance, sampler, budget, task, block))(progress)

    return scan.over_settings(each_seed, task, progress, axes=_axes(task))


@jax.jit
def _end(task: Task, states: PyTree, wanted: Ending) -> Ending:
    return scan.over_settings(
        lambda task, x: jax.vmap(partial(task.end, wanted=wanted))(x), task, states
    )
