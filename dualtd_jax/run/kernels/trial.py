"""Checking a user's step on first use: a few steps as a CPU kernel, beside the same in `scan`.

The package's own steps are checked by its tests. Inside `jit` there are no numbers yet, so the
trial makes up those that it lacks, and it always makes up its transitions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import Array, PyTree, Scalar
from dualtd_jax.core.vectors import row
from dualtd_jax.run.kernels.bundles import Bundles, first_lanes
from dualtd_jax.run.kernels.cache import fall_back, have_compiled, once_per_structure
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.run import Run
from dualtd_jax.run.outputs import Ending, Outputs
from dualtd_jax.run.task import Step, Task
from dualtd_jax.translator import native
from dualtd_jax.translator.code import INT64
from dualtd_jax.translator.llvm import Assembly

_STEPS = 16
_VARIANTS = 3  # of the settings or trajectories, which the lanes repeat
_NUDGES = 4  # reruns with other roundings, which show how far rounding alone moves a result


class _Arguments(NamedTuple):
    bundles: Any
    start: Any
    steps: Any  # (seeds, _STEPS)
    results: Any  # the last state and one record, with a row for each lane


@dataclass
class Trial:
    """A compiled trial and, once it has run, its verdict."""

    function: native.Function
    passed: bool | None = None


def passes(
    functions: Sequence[native.Function], task: Task, start: PyTree, step: Step, layout: Layout
) -> bool:
    """Whether a kernel's functions may run a batch's task. `step` is like those it will take."""
    is_ours = not (task.has_own_metric or task.learner.user_code())
    return (is_ours or _tried(task, start, step, layout)) and have_compiled(task, *functions)


def _tried(task: Task, start: PyTree, step: Step, layout: Layout) -> bool:
    # A finite problem's built-in metrics could not use numbers that are made up.
    if task.reference is not None and task.reference.probe is None:
        own = {name: x for name, x in task.reference.metrics.items() if x and x.is_own}
        task = task._replace(reference=task.reference._replace(metrics={"error": None} | own))
    draw, lanes = np.random.default_rng(0), np.arange(layout.settings * layout.seeds)
    task, start = jax.tree.map(partial(_known_or_made_up, draw), (task, start))
    task, variants = with_gentle_step(task), lanes % _VARIANTS
    settings = variants[: layout.settings] * (task.settings - 1) // (_VARIANTS - 1)
    trajectories = _made_up_steps(draw, step, task.learner.state_count() or 2)
    steps = jax.tree.map(lambda x: x[variants[: layout.seeds]], trajectories)

    def of_lane(lane: int) -> tuple[Task, PyTree, Step]:
        own = task.map_settings(lambda x: x.take(settings[lane % layout.settings], -1, mode="clip"))
        return own, start, jax.tree.map(lambda x: x[lane % layout.seeds], steps)

    shapes = jax.eval_shape(_by_scan, *of_lane(0))
    results = jax.tree.map(lambda x: np.zeros((len(lanes), *x.shape), x.dtype), shapes)
    arguments = _Arguments(Bundles.of(task, settings[None]), start, steps, results)
    if (trial := _compiled(arguments, layout.settings, layout.seeds)) is None:
        return False
    if trial.passed is None:
        scan = jax.jit(_by_scan).lower(*of_lane(0)).compile()  # which runs at once, even under jit
        if not have_compiled(task, trial.function):
            return False
        native.run([trial.function.bound_to(arguments, slots=1)])
        trial.passed = all(
            _agrees(jax.tree.map(lambda x, i=i: x[i::_VARIANTS], results), scan, draw, *of_lane(i))
            for i in lanes[:_VARIANTS].tolist()
        )
        if not trial.passed:
            fall_back(task, "its kernel gave other numbers than scan did. Please report this")
    return trial.passed


def with_gentle_step(task: Task) -> Task:
    """The task with a step size that moves the weights and is stable, so that a difference is
    no amplified rounding."""
    learner, hyper, _ = task
    if hyper.step_size is None:
        return task
    features = learner.feature_table()
    largest = 1 if features is None else np.square(features).sum(1).max() or 1
    gentle = np.full_like(hyper.step_size, 0.05 / largest)
    return task._replace(hyper=hyper.unchecked(**vars(hyper) | {"step_size": gentle}))


def _known_or_made_up(draw: np.random.Generator, leaf: Array) -> np.ndarray:
    if not isinstance(leaf, jax.core.Tracer):
        return np.asarray(leaf)
    if leaf.dtype.kind == "f":  # which suits a discount, a probability and a mean square alike
        return draw.uniform(0.1, 0.9, leaf.shape).astype(leaf.dtype)
    return np.full(leaf.shape, leaf.dtype == bool, leaf.dtype)


def _made_up_steps(draw: np.random.Generator, example: Step, states: int) -> Step:
    """Trajectories with both kinds of ending and with padding, over (variants, steps)."""

    def like(leaf: Scalar, count: int = 2) -> np.ndarray:
        shape, dtype = (_VARIANTS, _STEPS, *np.shape(leaf)), jax.dtypes.result_type(leaf)
        if dtype == np.uint32:  # random bits
            return draw.integers(2**32, size=shape, dtype=dtype)
        return (draw.random(shape) * count).astype(dtype)

    step = example.transition
    steps, bits = jax.tree.map(like, (step, example.bits))
    if isinstance(steps.state, np.ndarray) and steps.state.dtype.kind == "i":
        now, then = (like(step.state, min(states, _STEPS // 2)) for _ in range(2))
        steps = steps._replace(state=now, next_state=then)
    kind = draw.permuted(np.tile(np.arange(_STEPS), (_VARIANTS, 1)), axis=1)
    flags = {"terminated": kind == 0, "truncated": kind == 1, "valid": kind != 2}
    due = np.tile(np.arange(_STEPS) == _STEPS - 1, (_VARIANTS, 1))
    return Step(steps._replace(reward=steps.reward - 1, **flags), due, (kind < 3) | due, bits)


def _by_scan(task: Task, start: PyTree, steps: Step) -> tuple[PyTree, dict[str, jax.Array]]:
    state = jax.lax.scan(lambda *given: (task.step(*given), None), task.begin(start), steps)[0]
    return state.learned, {} if task.reference is None else task.record(state)[1]


def _step_at(steps: Step, time: jax.Array) -> Step:
    return jax.tree.map(lambda field: row(field, time), steps)


@once_per_structure
def _compiled(shapes: _Arguments, settings: int, seeds: int) -> Trial:
    code = Assembly(native.vector_bytes(), settings * seeds)
    bundles, start, steps, (learned, series) = arguments = code.parameters(shapes)
    task = bundles.task_at(0, first_lanes(settings))
    steps = jax.tree.map(lambda x: x.at(first_lanes(seeds)), steps)
    outputs = Outputs(series, Ending(learned=learned))
    run = Run(code, code.constant(0), task, start, None, steps, _step_at, outputs)
    lane = code.convert(code.value(first_lanes(code.lanes)), INT64)
    run.begin(lane)
    run.advance(code.constant(_STEPS))
    if series:
        run.record(code.constant(_STEPS - 1), lane, code.constant(1))
    run.end(lane)
    return Trial(native.Function(code, arguments))


def _agrees(
    found: PyTree,
    scan: Callable[..., PyTree],
    draw: np.random.Generator,
    task: Task,
    start: PyTree,
    steps: Step,
) -> bool:
    """Whether each row of `found` is what `scan` gives, within a thousandth of what it changed."""

    def nudged(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype.kind != "f":
            return leaf
        return (leaf * (1 + np.finfo(leaf.dtype).eps * draw.integers(-8, 9))).astype(leaf.dtype)

    def scanned(*args: PyTree) -> list[np.ndarray]:
        return [np.asarray(leaf, np.float64) for leaf in _compared(scan(task, *args))]

    with np.errstate(all="ignore"):
        expected = scanned(start, steps)
        # A record has no start.
        pairs = zip_longest(expected, _compared(start), fillvalue=np.zeros(()))
        slack = [1e-3 * largest_finite(after - before) for after, before in pairs]
        for _ in range(_NUDGES):
            others = scanned(*jax.tree.map(nudged, (start, steps)))
            slack = [
                max(s, 30 * largest_finite(x - y))
                for s, x, y in zip(slack, expected, others, strict=True)
            ]
        return all(
            ((np.abs(ours - theirs) <= most) | ~(np.isfinite(ours) | np.isfinite(theirs))).all()
            for ours, theirs, most in zip(_compared(found), expected, slack, strict=True)
        )


def _compared(state: PyTree) -> list[np.ndarray]:
    """The residue of Kahan summation is only rounding, which a deferred trace does otherwise."""
    residue = jax.tree_util.GetAttrKey("residue")
    return [leaf for path, leaf in jax.tree.leaves_with_path(state) if residue not in path]


def largest_finite(gaps: np.ndarray) -> float:
    return np.abs(gaps).max(initial=0, where=np.isfinite(gaps))
