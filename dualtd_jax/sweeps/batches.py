"""Dividing a sweep's settings into batches, by precision and by the program that they need."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.bits import NO_BITS
from dualtd_jax.core.hyper import GentleHyper, Hyper, TracelessHyper
from dualtd_jax.core.pytrees import in_current_precision
from dualtd_jax.core.types import Array, Flag, PyTree
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.user_code import signed
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.metrics import Metric, Prepared
from dualtd_jax.run.task import Reference, Step, Task
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps.grid import Grid
from dualtd_jax.sweeps.truth import Truth, Unsolved
from dualtd_jax.translator.native import aligned_copy

_NUMBERS_AT_ONCE = 2**24


def batches(
    truth: Truth | Unsolved,
    grid: Grid,
    budget: Budget,
    dtype: np.dtype | None,
    metrics: Mapping[str, Metric],
) -> Iterator[Batch]:
    """A sweep's batches, in this precision or, for None, in the one that each setting needs."""
    only_rms = all(metric.kind == "rms" for metric in metrics.values())
    on_policy = truth.sampler.problem is None or truth.sampler.problem.behavior is None
    for name, entry in grid.entries.items():
        learner, (settings, places) = entry.learner, grid.settings(name)
        in_span = truth.in_span(learner.feature_table())
        double = np.full(len(places), dtype == np.float64)
        if dtype is None:
            double |= in_span.needs_float64(learner, settings, budget.most_steps, only_rms)
        for precision, among in ("float32", ~double), ("float64", double):
            for hyper, chosen in by_kind_of_step(learner, settings, among):
                if on_policy and learner.feature_table() is None and _is_gentle(hyper):
                    hyper = GentleHyper.unchecked(**vars(hyper))
                gamma = hyper.gamma if np.ptp(hyper.gamma) else hyper.gamma[:1]
                task = Task(learner, hyper, in_span.reference(gamma))
                batch = Batch(task, None, places[chosen], np.dtype(precision))
                with checks.naming(f"learner {name!r}"):
                    parts = _with_metrics(batch, truth, metrics)
                step = task.map_settings(lambda x: x[..., 0]).example_step()
                yield from (batch_of(x.task, x.places, x.dtype, step) for x in parts)


def _is_gentle(hyper: Hyper) -> bool:
    return hyper.traceless and hyper.step_size is not None and bool(hyper.step_size.max() <= 1)


def _with_metrics(
    batch: Batch, truth: Truth | Unsolved, metrics: Mapping[str, Metric]
) -> list[Batch]:
    """The batch with its metrics' numbers, in parts if a copy for each setting is too much."""
    learner, hyper, _ = batch.task
    to_prepare = {name: metric for name, metric in metrics.items() if metric.kind != "rms"}

    def with_numbers(batch: Batch, prepared: Mapping[str, Prepared]) -> Batch:
        reference = batch.task.reference._replace(metrics={**dict.fromkeys(metrics), **prepared})
        return batch._replace(task=batch.task._replace(reference=reference))

    if not to_prepare:
        return [with_numbers(batch, {})]
    # Only a limit depends on more than γ.
    has_limit = any(metric.kind == "limit" for metric in metrics.values())
    axes = [x for x in vars(hyper) if x != "step_size"] if has_limit else ["gamma"]
    axes.sort(key=lambda axis: axis not in ("gamma", "lam"))
    columns = [np.broadcast_to(getattr(hyper, axis), len(batch.places)) for axis in axes]
    distinct, which = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    prepared = [
        {name: truth.prepared(name, x, learner, setting) for name, x in to_prepare.items()}
        for setting in (dict(zip(axes, values, strict=True)) for values in distinct)
    ]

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
    learner: Learner, settings: Hyper, among: Flag = True
) -> Iterator[tuple[Hyper, np.ndarray]]:
    """The settings in groups, each with its mask. For a table, λ=0 is a far cheaper step."""
    traceless = (settings.lam == 0) & (learner.feature_table() is None or not settings.lam.any())
    for kind, chosen in (Hyper, among & ~traceless), (TracelessHyper, among & traceless):
        if chosen.any():
            own = {axis: x if x is None else x[chosen] for axis, x in vars(settings).items()}
            yield kind.unchecked(**own), chosen


def batch_of(task: Task, places: np.ndarray, dtype: np.dtype, step: Step) -> Batch:
    """The task in this precision, with its first state. `step` is like those that it will take."""

    def cast(leaf: Array) -> Array:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        leaf = np.asarray(leaf)
        return aligned_copy(leaf, dtype) if leaf.dtype.kind == "f" else leaf

    task = jax.tree.map(cast, task)
    learner, hyper, reference = task.map_settings(lambda x: x[..., 0])
    with jax.enable_x64(dtype == np.float64):
        learner = signed(
            _short_run, learner, hyper, reference, step, own_metric=task.has_own_metric
        )
        start = jax.jit(_first_state, static_argnums=1)(
            learner, _on_source(reference), step.transition.state
        )
    return Batch(task._replace(learner=learner), start, places, dtype)


def _short_run(learner: Learner, hyper: Hyper, reference: Reference | None, step: Step) -> PyTree:
    """All the users' code that the batch's runs reach."""
    observation = step.transition.state
    state, task = (
        _first_state(learner, _on_source(reference), observation),
        Task(learner, hyper, reference),
    )
    if reference is not None:
        return task.everything(state, step)
    # On a log, the learner is scored one observation at a time.
    state = learner.seeded(state, NO_BITS)
    final, observations = learner.finalize(state), jax.tree.map(lambda x: x[None], observation)
    value, size = (
        learner.value(final, observation, hyper),
        learner.magnitude_at(state, observations, hyper),
    )
    return task.everything(state, step), final, value, size


def _on_source(reference: Reference | None) -> bool:
    """Such runs keep their Kahan summation. For the others, a sufficient precision is chosen."""
    return reference is not None and reference.probe is not None


def _first_state(learner: Learner, compensated: bool, observation: PyTree) -> PyTree:
    state = learner.init_for(observation)
    if not compensated:
        state = learner.uncompensated(state)
    return jax.tree.map(in_current_precision, state)
