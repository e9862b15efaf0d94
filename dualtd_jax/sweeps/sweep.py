"""Many learners, settings and seeds at once."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike, DTypeLike

from dualtd_jax.run.machine import Device, Machine
from dualtd_jax.run.metrics import Kind, Kinds
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps import execution
from dualtd_jax.sweeps.grid import Learners
from dualtd_jax.sweeps.simulations import Sampled, Simulations

if TYPE_CHECKING:
    import xarray


def sweep(
    problem: Sampled | Callable[[int], Sampled],
    learners: Learners,
    *,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.0,
    step_size: ArrayLike | None = None,
    seeds: ArrayLike = 30,
    episodes: int | None = None,
    max_steps: int = 1000,
    total_steps: int | None = None,
    error: Kind | None = None,
    metrics: Kinds | None = None,
    record_every: int | None = None,
    keep_weights: bool = False,
    dtype: DTypeLike | None = None,
    progress: bool | str = False,
    out: str | PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    device: Device = None,
    **settings: ArrayLike | None,
) -> "xarray.Dataset":
    """Run every learner at every setting for every seed, on all cores and GPUs that help.

    Args:
      problem: a problem, an `Environment` or a `Source`, or a function of the seed that draws one.
      learners: a mapping from names to learners, or to pairs of a learner and a mapping that
        replaces some of the axes for it, such as `(table, {"lam": 0})`. A function of
        `(problem, seed)` in place of a learner builds a fresh one for each seed.
      gamma, lam, step_size: the grid's axes, each a number or a list. Without a step size, each
        learner uses its default.
      seeds: a count, or a list. Seed i is `simulate` with `jax.random.key(i)`.
      episodes, max_steps, total_steps, error, metrics, record_every: as in `simulate`.
      keep_weights: whether to return each run's final `weights`, flat and padded with NaN.
      dtype: float32 or float64. Default: JAX's precision, but float64 where float32 could stall.
      progress: whether to show a progress bar, or its label.
      out: a folder for `results.nc`. Only the runs that it lacks are computed.
      shard: `(i, n)`, to store only the ith of n shares in `out`, for `merge` to join. The dataset
        that is returned then has only the coordinates.
      device: "cpu", "gpu" or one of JAX's devices, for all runs. Default: each learner's go where
        they are estimated to finish first.
      **settings: further axes, such as `eta` or `epsilon`, for the learners that take them. The
        other learners lie at the coordinate NaN.

    Returns:
      `error`, over learner, gamma, lam, step_size, seed and episode (or step); and without the
      last, `diverged`, `ran`, `updates`, `initial_error`, `precision`, `kernel` and `on_gpu`.
      An error is +inf once its run has diverged, and NaN where a learner's own grid left the run
      out. Each metric is a variable like `error`. Control adds `episode_return` and
      `episode_length`, and `greedy_value` and `optimal_value` as in `ControlRun`.

    >>> import dualtd_jax as dtd
    >>> problem = dtd.problems.random_mdp(states=10)
    >>> table = dtd.tabular_td(problem)
    >>> results = sweep(problem, {"table": table}, gamma=[0.5, 0.9], seeds=3, episodes=20)
    >>> dict(results["error"].sizes)
    {'learner': 1, 'gamma': 2, 'lam': 1, 'seed': 3, 'episode': 20}
    """
    budget = Budget.of(episodes, total_steps, max_steps, record_every)
    axes = {"gamma": gamma, "lam": lam, "step_size": step_size, **settings}
    with Machine.of(device).in_use():
        recorded = error, keep_weights, metrics
        work = Simulations(problem, learners, axes, seeds, budget, dtype, *recorded)
        return execution.results_of(work, progress, out, shard)
