"""Batches: the settings of one learner that one program can run together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.grid import Grid
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.truth import Truth, Yardstick
from dualtd_jax.hyper import Hyper, TracelessHyper
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.pytrees import in_current_precision
from dualtd_jax.sampling.budget import Budget


class Batch(NamedTuple):
    task: Task  # the arrays of its hyper and reference end in an axis of settings, or of size 1
    start: Any  # the learner's first state
    places: np.ndarray  # of the settings, in the flattened grid
    dtype: np.dtype

    def precision(self) -> Any:
        """The context in which to trace and run the batch."""
        return jax.enable_x64(self.dtype == np.float64)

    def part(self, chosen: np.ndarray) -> "Batch":
        task = self.task.map_settings(lambda x: x if x.shape[-1] == 1 else x[..., chosen])
        return self._replace(task=task, places=self.places[chosen])


def batches(problem: Problem, grid: Grid, budget: Budget, dtype: Any) -> Iterator[Batch]:
    """A sweep's batches, in this precision or, for None, in the one that each setting needs."""
    truth = Truth(problem, grid.coordinates["gamma"], budget.max_steps)
    for name, entry in grid.entries.items():
        learner, (settings, places) = entry.learner, grid.settings(name)
        yardstick = Yardstick(truth, learner.feature_table())
        double = np.full(len(places), dtype == np.float64)
        if dtype is None:
            least = learner.least_step_size(settings, budget.most_steps, truth.distribution)
            double = yardstick.stalls_in_float32(settings.gamma, least, budget.most_steps)
        # For a table, λ=0 is a different and far cheaper step.
        traceless = (settings.lam == 0) & (
            learner.feature_table() is None or not settings.lam.any()
        )

        for is_double, is_traceless in np.ndindex(2, 2):
            chosen = (double == is_double) & (traceless == is_traceless)
            if chosen.any():
                own = {axis: x if x is None else x[chosen] for axis, x in vars(settings).items()}
                hyper = (TracelessHyper if is_traceless else Hyper).unchecked(**own)
                gamma = hyper.gamma if np.ptp(hyper.gamma) else hyper.gamma[:1]
                task = Task(learner, hyper, yardstick.reference(gamma))
                yield _batch(task, places[chosen], np.dtype("float64" if is_double else "float32"))


def _batch(task: Task, places: np.ndarray, dtype: np.dtype) -> Batch:
    def cast(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        leaf = np.asarray(leaf)
        return leaf.astype(dtype, order="C") if leaf.dtype.kind == "f" else leaf

    batch = Batch(jax.tree.map(cast, task), None, places, dtype)
    with batch.precision():
        return batch._replace(start=_first_state(batch.task.learner))


@jax.jit
def _first_state(learner: Learner) -> Any:
    return jax.tree.map(in_current_precision, learner.uncompensated(learner.init()))
