"""Many learners, settings and seeds at once."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dualtd_jax.engine import jobs, tiles
from dualtd_jax.engine.grid import Grid, seed_list
from dualtd_jax.engine.truth import Truth, Yardstick
from dualtd_jax.fusion import on_cpu
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.results.collector import Collector
from dualtd_jax.sampling.budget import Budget

if TYPE_CHECKING:
    import xarray

MOST_ERRORS = 2**32


def sweep(
    problem: Problem,
    learners: Any,
    *,
    gamma: Any = None,
    lam: Any = 0.0,
    step_size: Any = None,
    seeds: Any = 30,
    episodes: int | None = None,
    max_steps: int = 1000,
    total_steps: int | None = None,
    dtype: Any = None,
    progress: bool | str = False,
) -> "xarray.Dataset":
    """Run every learner at every setting for every seed, on JAX's default device.

    Args:
      problem: what to learn.
      learners: a mapping from names to learners, or to pairs of a learner and a mapping that
        replaces some of the axes for it, such as `(table, {"lam": 0})`.
      gamma, lam, step_size: the grid's axes, each a number or a list. Without a step size, each
        learner uses its default.
      seeds: a count, or a list. Seed i is `simulate` with `jax.random.key(i)`.
      episodes, max_steps, total_steps: as in `simulate`.
      dtype: float32 or float64. Default: JAX's precision, but float64 where float32 could stall.
      progress: whether to show a progress bar, or its label.

    Returns:
      `error`, over learner, gamma, lam, step_size, seed and episode (or step); and without the
      last, `diverged`, `ran`, `updates`, `initial_error` and `precision`. An error is +inf once
      its run has diverged, and NaN where a learner's own grid left the run out.

    >>> import dualtd_jax as dtd
    >>> problem = dtd.problems.random_mdp(states=10)
    >>> table = dtd.tabular_td(problem)
    >>> results = sweep(problem, {"table": table}, gamma=[0.5, 0.9], seeds=3, episodes=20)
    >>> dict(results["error"].sizes)
    {'learner': 1, 'gamma': 2, 'lam': 1, 'seed': 3, 'episode': 20}
    """
    require_problem(problem)
    budget, seeds, dtype = (
        Budget.of(episodes, total_steps, max_steps),
        seed_list(seeds),
        _read(dtype),
    )
    grid = Grid.of(problem, learners, {"gamma": gamma, "lam": lam, "step_size": step_size})
    if (size := math.prod(grid.shape) * len(seeds) * budget.records) > MOST_ERRORS:
        raise ValueError(
            f"learners × settings × seeds × episodes is {size:,} errors; "
            f"split the sweep into parts of at most {MOST_ERRORS:,}"
        )
    budget = budget.in_long_blocks(may_terminate=bool(problem.terminal.any()))
    collector = Collector(grid, seeds, budget, dtype or np.dtype(np.float32))
    _run(problem, list(_tiles(problem, grid, budget, dtype)), collector, progress)
    return collector.dataset()


def _read(dtype: Any) -> Any:
    """The precision to run in, or None to choose one for each setting."""
    if dtype is None:
        return np.dtype(np.float64) if jax.enable_x64.value else None
    for known in map(np.dtype, ("float32", "float64")):
        if dtype == known.name if isinstance(dtype, str) else known == dtype:
            return known
    raise ValueError(f"dtype is {dtype!r}; pass 'float32', 'float64', or None to have it chosen")


def _tiles(problem: Problem, grid: Grid, budget: Budget, dtype: Any) -> Iterator[tiles.Tile]:
    truth = Truth(problem, grid.coordinates["gamma"], budget.max_steps)
    for name, entry in grid.entries.items():
        learner, (settings, places) = entry.learner, grid.settings(name)
        yardstick = Yardstick(truth, learner.feature_table())
        double = np.full(len(places), dtype == np.float64)
        if dtype is None:
            least = learner.least_step_size(settings, budget.most_steps, truth.distribution)
            double = yardstick.stalls_in_float32(settings.gamma, least, budget.most_steps)
        for chosen, precision in (~double, np.dtype(np.float32)), (double, np.dtype(np.float64)):
            if chosen.any():
                part = jax.tree.map(lambda axis, chosen=chosen: axis[chosen], settings)
                yield from tiles.cut(
                    learner, part, places[chosen], yardstick, precision, budget.records, on_cpu()
                )


def _run(problem: Problem, work: list[tiles.Tile], collector: Collector, progress: Any) -> None:
    from joblib import cpu_count  # slow to import

    seeds, budget, cpu = collector.seeds, collector.budget, on_cpu()
    workers = cpu_count() if cpu else 1
    problems = jobs.place(problem, {tile.dtype for tile in work})
    device, stop = jax.default_device.value, threading.Event()  # the device is per thread
    bar = tqdm(
        total=sum(int((tile.places >= 0).sum()) for tile in work) * len(seeds) * budget.records,
        desc=progress if isinstance(progress, str) else "sweep",
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
        disable=not progress,
    )

    def report(records: int) -> None:
        if stop.is_set():
            raise CancelledError
        with bar.get_lock():
            bar.update(records)

    def do(job: jobs.Job) -> None:
        with jax.default_device(device):
            for tile, *results in jobs.run(job, problems, seeds, budget, cpu, report):
                collector.add(tile.places, job.seeds, tile.dtype, *results)

    with bar, ThreadPoolExecutor(workers) as pool:
        try:
            planned = jobs.plan(work, len(seeds), workers, cpu)
            for future in as_completed([pool.submit(do, job) for job in planned]):
                future.result()
        finally:  # after an error or Ctrl-C, the other threads stop at their next block
            stop.set()
            pool.shutdown(cancel_futures=True)
