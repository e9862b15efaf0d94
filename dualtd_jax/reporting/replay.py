"""What the best settings learned. Results hold only errors, so one run of each is made again."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.experiments import Experiment
from dualtd_jax.learners.tables import OccupancyTable
from dualtd_jax.reporting.comparison import Comparison
from dualtd_jax.results import layout
from dualtd_jax.run.acting import Actor
from dualtd_jax.run.simulate import simulate
from dualtd_jax.sweeps.sweep import Simulations

MOST_WORK = 2e9  # updates × weights that each one changes


class Learned(NamedTuple):
    values: np.ndarray
    occupancy: np.ndarray | None


def recorded_work(attrs: Any, folder: Path) -> Simulations:
    """The experiment that made a folder's results. Raises ValueError if it cannot be rebuilt."""
    if not {"experiment_toml", "experiment_path", "hashes"} <= attrs.keys():
        raise ValueError("the sweep was not run from an experiment file")
    work, stored = Experiment.recorded(attrs, folder).work(), json.loads(attrs["hashes"])
    assert isinstance(work, Simulations)
    for key, found in work.hashes([int(work.seeds[0])]).items():
        if stored.get(key) != found:
            raise ValueError(f"{key} has changed since the sweep")
    return work


def replay(work: Simulations, comparison: Comparison, row: Any) -> Learned:
    """The end of the first seed's run at one row of `comparison.best`, or ValueError."""
    (problem, grid), budget = work.drawn(seed := int(work.seeds[0])), work.budget
    if row.learner not in grid.entries:
        raise ValueError("it is no longer in the experiment")
    results = comparison.results
    for name in layout.lost_axes(results) + ["updates"] * ("updates" not in results):
        raise ValueError(f"the results were saved again without {name!r}")
    learner = grid.entries[row.learner].learner
    shape = jax.eval_shape(learner.init).weights.shape
    one_row = row.lam == 0 and learner.feature_table() is None
    if (
        int(comparison.runs(row, "updates").max()) * np.prod(shape[one_row:], dtype=float)
        > MOST_WORK
    ):
        raise ValueError("its run is too long to make again")
    setting = {axis: getattr(row, axis) for axis in comparison.axes[1:]}
    hyper = Hyper(**{axis: x for axis, x in setting.items() if not np.isnan(x)})
    learner = learner.original if isinstance(learner, Actor) else learner
    length = {"episodes": budget.episodes, "total_steps": budget.total_steps}
    with jax.enable_x64(True):
        run = simulate(
            problem, learner, hyper, jax.random.key(seed), max_steps=budget.max_steps, **length
        )
        if run.diverged:
            raise ValueError(f"it diverged on seed {seed}")
        occupancy = np.asarray(run.state.weights) if type(learner) is OccupancyTable else None
        return Learned(np.asarray(learner.values(run.state, hyper)), occupancy)
