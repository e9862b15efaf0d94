"""Hashes that change when a problem or a learner would give other results.

Numbers are hashed to 32 bits of precision, so that two machines' last digits do not matter. A
built-in learner is known by the name, version and attributes that it declares, so that its results
survive an upgrade. Users' code is known by the JAX program that it traces to, with every constant
that it has captured.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from dualtd_jax.core.bits import NO_BITS
from dualtd_jax.core.hyper import Hyper, TracelessHyper
from dualtd_jax.core.programs import afresh, callbacks, digest, trace
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.run.metrics import Metric
from dualtd_jax.run.task import Task
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.samplers import SourceSampler
from dualtd_jax.sources.source import Simulator
from dualtd_jax.sweeps.grid import Entry

# This number begins the names of hashes. Raise it when the package traces users' code to other
# programs. A folder's older runs are then computed again and compared before it grows.
_REVISION = 3
_LOGGED_FIELDS = (
    *("state", "reward", "next_state", "terminated", "truncated"),
    *("action", "next_action", "ratio", "valid"),
)


def of_problem(problem: Problem | Simulator, acts: bool = False) -> str:
    if isinstance(problem, Simulator):
        is_named = problem.is_built_in()
        return digest(repr(problem) if is_named else SourceSampler.of(problem, acts).program(acts))
    given = problem.policy, problem.behavior, problem.initial, problem.terminal
    return digest(*problem.outcomes, *given)


def of_log(log: Log | None) -> str:
    return digest(log and [getattr(log.steps, name) for name in _LOGGED_FIELDS])


class Keys(NamedTuple):
    """The names of a learner's hashes, as a message would use them."""

    kind: str  # a built-in learner's hash, or any learner's before there were revisions
    code: str  # any learner has this one, in this revision
    callback: str  # present if some of the learner's numbers come from a callback

    def older_than_ours(self, stored: Collection[str]) -> set[str]:
        """The names of the learner's stored hashes, unless they include this revision's."""
        return set() if self.code in stored else {x for x in stored if x.endswith(self.kind)}


def keys_of(name: str) -> Keys:
    kind = f"learner {name!r}"
    return Keys(kind, f"{_REVISION}: {kind}", f"the use of callbacks by {kind}")


def of_learner(name: str, entry: Entry, step: Transition, has_states: bool) -> dict[str, str]:
    """`step` is any that the learner takes. With `has_states`, it can list its values."""
    learner = entry.learner
    if hashes := _of_built_in(keys_of(name), learner):
        return hashes

    defaults = dict(learner.setting_defaults())
    everything = _with_values if has_states or learner.state_count() else _a_step

    def traced(step_size: float | None) -> list[ClosedJaxpr]:
        settings = {"gamma": 0.5, "lam": 0.5, "step_size": step_size, **defaults}
        hypers = (kind.unchecked(**settings) for kind in (Hyper, TracelessHyper))
        return [trace(everything, learner, hyper, step) for hyper in hypers]

    programs = {"": traced(0.5)}
    if np.isnan(entry.axes["step_size"][0]):
        programs["the default step size of "] = traced(None)
    # Results list each run under the defaults of those settings that can be axes.
    unlisted = {x: defaults[x] for x in defaults.keys() - entry.defaults().keys()}
    return of_programs(name, programs, jax.tree.leaves(learner), unlisted)


def _of_built_in(keys: Keys, learner: Any) -> dict[str, str] | None:
    if learner.user_code().keys() - {"schedule"} or not (identity := learner.stored_identity()):
        return None
    kind, attributes = identity
    if learner.schedule is None:
        return {keys.code: "built in", keys.kind: digest(kind, attributes | {"schedule": None})}
    # A schedule is known by its program, so like any users' code it belongs to a revision.
    with afresh():
        schedule = trace(learner.schedule, np.int32(0))
    opaque = {keys.callback: "yes"} if callbacks(schedule) else {}
    return {keys.code: digest(kind, attributes, schedule)} | opaque


def of_metric(metric: Metric) -> str:
    """A user's function is told apart by its program, which is hashed with each learner."""
    if metric.bases is not None:
        return digest(jax.tree.leaves(metric.bases))
    if metric.plan:
        return ", ".join(f"{name}={x}" for name, x in metric.plan._asdict().items())
    return "a function" if metric.is_own else metric.kind


def of_programs(
    name: str, programs: Mapping[str, list[ClosedJaxpr]], *data: PyTree
) -> dict[str, str]:
    """The hashes of a learner's programs, named by role, together with `data` that they read."""
    keys = keys_of(name)
    hashes = {f"{_REVISION}: {role}{keys.kind}": digest(data, x) for role, x in programs.items()}
    opaque = any(callbacks(program) for some in programs.values() for program in some)
    return hashes | ({keys.callback: "yes"} if opaque else {})


def _a_step(learner: Any, hyper: Hyper, step: Transition) -> Any:
    state = jax.tree.map(jax.numpy.asarray, learner.init_for(step.state))
    state = learner.seeded(state, NO_BITS)
    if learner.acts:
        step = step._replace(next_action=0)
    state = Task(learner, hyper).update(state, step)
    choice = learner.acts and learner.choose(state, step.state, NO_BITS, hyper)
    return state, learner.value(learner.finalize(state), step.state, hyper), choice


def _with_values(learner: Learner, hyper: Hyper, step: Transition) -> Any:
    state, *rest = _a_step(learner, hyper, step)
    estimates = learner.estimates(learner.finalize(state), hyper)
    return state, rest, estimates, learner.magnitude(state, hyper)
