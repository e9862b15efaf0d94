"""Dividing a sweep's settings into batches, by precision and by the program that they need."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, TracelessHyper
from dualtd_jax.core.pytrees import in_current_precision
from dualtd_jax.core.transition import Transition
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.user_code import signed
from dualtd_jax.run.acting import example_step
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.metrics import Measure
from dualtd_jax.run.task import Task
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps.grid import Grid
from dualtd_jax.sweeps.truth import Truth, Yardstick
from dualtd_jax.translator.native import aligned_copy

_NUMBERS_AT_ONCE = 2**24


def batches(
    truth: Truth, grid: Grid, budget: Budget, dtype: Any, measure: Measure
) -> Iterator[Batch]:
    """A sweep's batches, in this precision or, for None, in the one that each setting needs."""
    for name, entry in grid.entries.items():
        learner, (settings, places) = entry.learner, grid.settings(name)
        yardstick = Yardstick(truth, learner.feature_table())
        double = np.full(len(places), dtype == np.float64)
        if dtype is None:
            least = learner.least_step_size(settings, budget.most_steps, truth.distribution)
            double = yardstick.stalls_in_float32(
                settings.gamma, least, budget.most_steps, floored=measure.kind == "rms"
            )
            double |= learner.prefers_float64()
        for precision, among in ("float32", ~double), ("float64", double):
            for hyper, chosen in by_kind_of_step(learner, settings, among):
                gamma = hyper.gamma if np.ptp(hyper.gamma) else hyper.gamma[:1]
                task = Task(learner, hyper, yardstick.reference(gamma))
                batch = Batch(task, None, places[chosen], np.dtype(precision))
                with checks.naming(f"learner {name!r}"):
                    parts = [batch] if measure.kind == "rms" else _measured(batch, truth, measure)
                yield from (
                    batch_of(x.task, x.places, x.dtype, example_step(learner)) for x in parts
                )


def _measured(batch: Batch, truth: Truth, measure: Measure) -> list[Batch]:
    """The batch with another error's numbers, in parts if each setting's copy would be too much."""
    learner, hyper, _ = batch.task
    # Only a limit depends on more than γ.
    names = [x for x in vars(hyper) if x != "step_size"] if measure.kind == "limit" else ["gamma"]
    names.sort(key=lambda name: name not in ("gamma", "lam"))
    columns = [np.broadcast_to(getattr(hyper, name), len(batch.places)) for name in names]
    distinct, which = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    prepared = [
        truth.prepared(measure, learner, dict(zip(names, x, strict=True))) for x in distinct
    ]

    def with_numbers(batch: Batch, other: Any) -> Batch:
        reference = batch.task.reference._replace(other=other)
        return batch._replace(task=batch.task._replace(reference=reference))

    def by_setting(*copies: np.ndarray) -> np.ndarray:
        shared = all(np.array_equal(copy, copies[0]) for copy in copies)
        return copies[0][..., None] if shared else np.stack(copies, -1)[..., which]

    if sum(map(np.size, jax.tree.leaves(prepared[0]))) * len(which) <= _NUMBERS_AT_ONCE:
        return [with_numbers(batch, jax.tree.map(by_setting, *prepared))]
    return [
        with_numbers(batch.part(np.flatnonzero(which == number)), jax.tree.map(by_setting, one))
        for number, one in enumerate(prepared)
    ]


def by_kind_of_step(
    learner: Learner, settings: Hyper, among: Any = True
) -> Iterator[tuple[Hyper, np.ndarray]]:
    """The settings in groups, each with its mask. For a table, λ=0 is a far cheaper step."""
    traceless = (settings.lam == 0) & (learner.feature_table() is None or not settings.lam.any())
    for kind, chosen in (Hyper, among & ~traceless), (TracelessHyper, among & traceless):
        if chosen.any():
            own = {axis: x if x is None else x[chosen] for axis, x in vars(settings).items()}
            yield kind.unchecked(**own), chosen


def batch_of(task: Task, places: np.ndarray, dtype: np.dtype, step: Transition) -> Batch:
    """The task in this precision, with its first state. `step` is like those that it will take."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        leaf = np.asarray(leaf)
        return aligned_copy(leaf, dtype) if leaf.dtype.kind == "f" else leaf

    task = jax.tree.map(cast, task)
    learner, hyper, reference = task.map_settings(lambda x: x[..., 0])
    with jax.enable_x64(dtype == np.float64):
        learner = signed(_whole_run, learner, hyper, reference, step, own_error=task.has_own_error)
        start = jax.jit(_first_state)(learner, step.state)
    return Batch(task._replace(learner=learner), start, places, dtype)


def _whole_run(learner: Learner, hyper: Hyper, reference: Any, step: Transition) -> Any:
    state, task = _first_state(learner, step.state), Task(learner, hyper, reference)
    if reference is not None:
        return task.everything(state, step)
    # On a log, a judge reads the learner one observation at a time.
    final, observations = learner.finalize(state), jax.tree.map(lambda x: x[None], step.state)
    judged = (
        learner.value(final, step.state, hyper),
        learner.magnitude_at(state, observations, hyper),
    )
    return task.update(state, step), final, judged


def _first_state(learner: Learner, observation: Any) -> Any:
    state = learner.init_for(observation)
    return jax.tree.map(in_current_precision, learner.uncompensated(state))
