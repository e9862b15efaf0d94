"""Which steps of a log are learned from, and how a learner is scored on the rest."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.xla import full_precision
from dualtd_jax.run import scan
from dualtd_jax.run.divergence import Watch
from dualtd_jax.run.metrics import own_number
from dualtd_jax.run.task import Task
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.returns import cut_off, discounted_returns
from dualtd_jax.sweeps.targets import Targets

MOST_FOLDS = 100
_WATCHED = 256  # observations whose values show a divergence, whatever is held out

Score: TypeAlias = Callable[..., Array]  # of a learner, its state and its settings


class Split(NamedTuple):
    log: Log
    hidden: range  # the steps that are not learned from
    gammas: np.ndarray  # in rising order
    targets: Targets
    scale: np.ndarray  # for each discount, the largest return or reward
    completed: bool = False  # whether some returns are cut off, and end in an estimate

    @property
    def size(self) -> int:
        return len(self.targets.observations) + _WATCHED

    def training_steps(self) -> Transition:
        steps, hidden, times = self.log.steps, self.hidden, np.arange(len(self.log))
        if not hidden:
            return steps
        cut = (times == hidden.start - 1) & ~steps.terminated
        valid = (times < hidden.start) | (times >= hidden.stop)
        return steps._replace(truncated=steps.truncated | cut, valid=valid)


def splits(
    log: Log, gammas: np.ndarray, held_out: Log | None, folds: int | None, score: Score | None
) -> list[Split]:
    for name, given in ("log", log), ("held_out", log if held_out is None else held_out):
        if not isinstance(given, Log):
            kind = type(given).__name__
            raise ValueError(f"{name} is a {kind}; pass one from load_log or Log.from_arrays")
    if sum(x is not None for x in (held_out, folds, score)) > 1:
        raise ValueError("held_out, folds and score are three ways to judge; pass one of them")
    on_policy, largest = log.steps._replace(ratio=1.0), np.abs(log.steps.reward).max()
    scale = np.maximum([np.abs(discounted_returns(on_policy, x)[0]).max() for x in gammas], largest)

    def scored_on(steps: Transition, hidden: range) -> Split:
        completed = bool(cut_off(steps).any())
        return Split(log, hidden, gammas, Targets.of(steps, gammas), scale, completed)

    if score is not None:
        if not callable(score):
            raise ValueError(f"score is {score!r}; pass a function of (learner, state, hyper)")
        return [Split(log, range(0), gammas, Targets((), None, None, None), scale)]
    if held_out is not None:
        if log.labels is not None or held_out.labels is not None:
            log.require_numbered_like(
                held_out.state_labels, "held_out", "load that with states=log"
            )
        shape = len(held_out), *log.steps.state.shape[1:]
        checks.require_shape("held_out's state", held_out.steps.state, shape, "like the log's")
        return [scored_on(held_out.steps, range(0))]
    folds = checks.whole_number(
        "folds", 5 if folds is None else folds, 2, min(MOST_FOLDS, len(log))
    )
    bounds = _bounds(log, folds)
    parts = map(range, bounds, bounds[1:])
    return [scored_on(_stretch(log, x), x) for x in parts]


def _bounds(log: Log, folds: int) -> list[int]:
    """Even cuts, each moved on to the start of an episode if one is near."""
    even, starts = np.arange(folds + 1) * len(log) // folds, np.flatnonzero(np.r_[True, log.ended])
    following = starts[np.searchsorted(starts, even)]
    return np.where(following - even < len(log) // folds / 2, following, even).tolist()


def _stretch(log: Log, part: range) -> Transition:
    steps = jax.tree.map(lambda x: x[part.start : part.stop] if np.ndim(x) else x, log.steps)
    return steps._replace(truncated=steps.truncated | (np.arange(len(part)) == len(part) - 1))


class Scorer:
    """Scores a batch's states, which have its settings as their first axis."""

    def __init__(self, task: Task, split: Split, score: Score | None) -> None:
        at = np.searchsorted(split.gammas, np.broadcast_to(task.hyper.gamma, task.settings))
        observations, *targets = split.targets
        targets = jax.tree.map(lambda x: x[..., at].T, targets)
        watched = split.log.steps.state[:: len(split.log) // _WATCHED + 1]
        self._scale = split.scale[at]
        self._scored = partial(
            _scored, score, *jax.device_put((task, watched, observations, targets))
        )

    def begin(self, states: PyTree) -> tuple[Watch, jax.Array]:
        """The watch for divergence, and the errors before any learning."""
        # JAX reads the states in the background, and learning will overwrite them.
        errors, sizes = jax.block_until_ready(self._scored(states))
        return _begin_watch(self._scale, sizes), errors

    def record(self, watch: Watch, states: PyTree) -> tuple[Watch, jax.Array]:
        errors, sizes = self._scored(states)
        return _watch_after(watch, sizes), errors


_begin_watch, _watch_after = jax.jit(jax.vmap(Watch.begin)), jax.jit(Watch.after)


def checked_score(score: Score) -> Callable[..., jax.Array]:
    """A new function for each sweep, so that JAX reads the score's globals afresh."""
    return partial(own_number, "score", score)


@partial(jax.jit, static_argnums=0)
def _scored(
    score: Score | None,
    task: Task,
    watched: Array,
    observations: Array,
    targets: list[Array],
    states: PyTree,
) -> tuple[jax.Array, jax.Array]:
    """Each state's error, and its size."""

    def one(task: Task, targets: list[Array], state: PyTree) -> tuple[jax.Array, jax.Array]:
        learner, hyper, (means, weights, variance) = task.learner, task.hyper, targets
        final, values = learner.finalize(state), jax.vmap(learner.value, (None, 0, None))
        if score is not None:
            error = score(learner, final, hyper)
        else:
            error = jnp.sqrt(weights @ (values(final, observations, hyper) - means) ** 2 + variance)
        size = learner.magnitude_at(state, watched, hyper)
        return jnp.where(jnp.isfinite(error), error, jnp.inf), size

    with full_precision():
        return scan.over_settings(one, task, targets, states)
