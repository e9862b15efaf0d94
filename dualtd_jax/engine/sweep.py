"""Many learners, settings and seeds at once."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dualtd_jax.engine import scan, threads
from dualtd_jax.engine.batches import Batch, batches
from dualtd_jax.engine.grid import Grid, seed_list
from dualtd_jax.engine.kernels import cpu, gpu
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.results.collector import Collector, dataset
from dualtd_jax.sampling.bits import seed_words
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.xla import default_device, on_cpu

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
      last, `diverged`, `ran`, `updates`, `initial_error`, `precision` and `kernel`. An error is
      +inf once its run has diverged, and NaN where a learner's own grid left the run out.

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
    work, places = list(batches(problem, grid, budget, dtype)), math.prod(grid.shape)
    collector = Collector(places, seed_words(seeds), budget, dtype or np.dtype(np.float32))
    precision, kernel = np.zeros(places, np.int8), np.zeros(places, bool)
    for batch, taken in zip(work, _run(problem, work, collector, progress), strict=True):
        precision[batch.places], kernel[batch.places] = 8 * batch.dtype.itemsize, taken
    results = dataset(collector, grid, seeds, precision, kernel)
    return results.assign_attrs(device=default_device().device_kind)


def _read(dtype: Any) -> Any:
    """The precision to run in, or None to choose one for each setting."""
    if dtype is None:
        return np.dtype(np.float64) if jax.enable_x64.value else None
    for known in map(np.dtype, ("float32", "float64")):
        if dtype == known.name if isinstance(dtype, str) else known == dtype:
            return known
    raise ValueError(f"dtype is {dtype!r}; pass 'float32', 'float64', or None to have it chosen")


def _run(problem: Problem, work: list[Batch], collector: Collector, progress: Any) -> list[bool]:
    """Fill the collector, and return whether each batch ran as a kernel."""
    runs = sum(len(batch.places) for batch in work) * len(collector.keys)
    bar = tqdm(
        total=runs * collector.budget.records,
        desc=progress if isinstance(progress, str) else "sweep",
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
        disable=not progress,
    )

    def report(records: int) -> None:
        with bar.get_lock():
            bar.update(records)

    with bar:
        if on_cpu():
            workers = threads.cores()
            plan = cpu.Plan(problem, collector, max(batch.dtype for batch in work), workers)
            kernels = [plan.add(batch) for batch in work]
            jobs = list(plan.jobs())
        else:
            workers, jobs = 1, []
            kernels = [gpu.run(problem, batch, collector, report) for batch in work]
        for batch, kernel in zip(work, kernels, strict=True):
            if not kernel:
                jobs += scan.jobs(problem, batch, collector, workers)
        threads.run_all(jobs, workers, report)
    return kernels
