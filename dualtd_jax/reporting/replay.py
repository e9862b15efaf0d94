"""Repeating one run of each best setting to draw what it learned, as results hold no weights."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import PyTree
from dualtd_jax.experiments import Experiment
from dualtd_jax.learners.contract import Learner
from dualtd_jax.reporting.comparison import Best, Comparison
from dualtd_jax.results import layout
from dualtd_jax.run.simulate import simulate
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.simulations import Simulations

MOST_WORK = 2e9  # updates × the number of weights that each update changes
_STEP_OF_A_SIMULATOR = 100  # counted as so many weights


class Learned(NamedTuple):
    values: np.ndarray
    occupancy: np.ndarray | None


def recorded_work(attrs: Mapping[str, str], folder: Path) -> Simulations:
    """The experiment that made a folder's results. Raises ValueError if it cannot be rebuilt."""
    if not {"experiment_toml", "experiment_path", "hashes"} <= attrs.keys():
        raise ValueError("the sweep was not run from an experiment file")
    work, stored = Experiment.recorded(attrs, folder).work(), json.loads(attrs["hashes"])
    assert isinstance(work, Simulations)
    hashes = work.hashes([int(work.seeds[0])])
    for keys in map(identity.keys_of, work.grid.entries):
        if keys.kind in hashes:  # a built-in learner's hash is the same in every revision
            del hashes[keys.code]
    for key, found in hashes.items():
        if stored.get(key) != found:
            raise ValueError(f"{key} has changed since the sweep")
    return work


def replay(work: Simulations, comparison: Comparison, row: Best) -> Learned:
    """What the first seed's run learned at a best setting. Raises ValueError if it cannot run."""
    with jax.enable_x64(True):
        learner, state, hyper = rerun(work, comparison, row)
        is_m = not learner.acts and learner.is_dual and learner.learns_matrix
        occupancy = np.asarray(state.weights) if is_m else None
        return Learned(np.asarray(learner.values(state, hyper)), occupancy)


def rerun(work: Simulations, comparison: Comparison, row: Best) -> tuple[Learner, PyTree, Hyper]:
    """The learner, last state and setting of that run."""
    (problem, grid), budget = work.drawn(seed := int(work.seeds[0])), work.budget
    if row.learner not in grid.entries:
        raise ValueError("it is no longer in the experiment")
    results = comparison.results
    for name in layout.lost_axes(results) + ["updates"] * ("updates" not in results):
        raise ValueError(f"the results were saved again without {name!r}")
    learner, width = grid.entries[row.learner].learner, _STEP_OF_A_SIMULATOR
    if work.problem():
        one_row = row.lam == 0 and learner.feature_table() is None
        width = math.prod(jax.eval_shape(learner.init).weights.shape[one_row:])
    if int(comparison.runs(row, "updates").max()) * width > MOST_WORK:
        raise ValueError("its run is too long to make again")
    setting = {axis: getattr(row, axis) for axis in comparison.axes[1:]}
    hyper = Hyper(**{axis: x for axis, x in setting.items() if not np.isnan(x)})
    given = problem, learner, hyper, jax.random.key(seed), budget.episodes, budget.max_steps
    error: Any = None if work.problem() else lambda *_: 0  # to skip the Monte Carlo values
    run = simulate(*given, total_steps=budget.total_steps, error=error)
    if run.diverged:
        raise ValueError(f"it diverged on seed {seed}")
    return learner, run.state, hyper
