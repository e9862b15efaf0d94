"""Repeating one run of each best setting to draw what it learned, as results hold no weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.experiments import Experiment
from dualtd_jax.reporting.comparison import Best, Comparison
from dualtd_jax.results import layout
from dualtd_jax.run.simulate import simulate
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.simulations import Simulations

MOST_WORK = 2e9  # updates × the number of weights that each update changes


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
    length: dict[str, Any] = {"episodes": budget.episodes, "total_steps": budget.total_steps}
    with jax.enable_x64(True):
        run = simulate(
            problem, learner, hyper, jax.random.key(seed), max_steps=budget.max_steps, **length
        )
        if run.diverged:
            raise ValueError(f"it diverged on seed {seed}")
        is_m = not layout.is_control(results) and learner.is_dual and learner.learns_matrix
        occupancy = np.asarray(run.state.weights) if is_m else None
        return Learned(np.asarray(learner.values(run.state, hyper)), occupancy)
