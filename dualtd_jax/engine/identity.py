"""Hashes that change when a problem or a learner would give other results.

Numbers are hashed to 32 bits of precision, so that two machines' last digits do not matter. The
package's own code is known by name, so that it survives an upgrade. Users' code is known by the
JAX program that it traces to, with every constant that it has captured.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from dualtd_jax import pytrees
from dualtd_jax.engine.acting import Actor, acts
from dualtd_jax.engine.grid import Entry
from dualtd_jax.engine.measures import own_error
from dualtd_jax.engine.task import Task
from dualtd_jax.hyper import Hyper, TracelessHyper
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.programs import digest, trace
from dualtd_jax.sampling.transition import Transition


def of_problem(problem: Problem) -> str:
    given = problem.policy, problem.behavior, problem.initial, problem.terminal
    return digest(*problem.outcomes, *given)


def of_learner(name: str, entry: Entry, step: Transition, has_states: bool) -> dict[str, str]:
    """Hashes under the names that a message would use.

    `step` is any that the learner takes. With `has_states`, it can list its values.
    """
    key, learner = f"learner {name!r}", entry.learner
    own = learner.original.pairs if isinstance(learner, Actor) else learner
    if learner.user_code().keys() <= {"schedule"} and not callable(getattr(own, "features", None)):
        names = [x.name for x in dataclasses.fields(own) if x.metadata != pytrees.UNSEEN]
        fields = {x: getattr(own, x) for x in names if x not in ("optimizer", "signature")}
        if fields["schedule"] is not None:
            fields["schedule"] = of_program(fields["schedule"], np.int32(0))
        if isinstance(learner, Actor):
            fields["greedy"] = learner.original.greedy
        return {key: digest(type(own).__name__, fields)}

    def traced(step_size: float | None) -> str:
        kinds, defaults = (Hyper, TracelessHyper), dict(learner.setting_defaults())
        hypers = [x.unchecked(gamma=0.5, lam=0.5, step_size=step_size, **defaults) for x in kinds]
        everything = _with_values if has_states or learner.state_count() else _a_step
        programs = [of_program(everything, learner, hyper, step) for hyper in hypers]
        return digest(jax.tree.leaves(learner), defaults, programs)

    if np.isnan(entry.axes["step_size"][0]):
        return {key: traced(0.5), f"the default step size of {key}": traced(None)}
    return {key: traced(0.5)}


def of_error(function: Callable[..., Any], learner: Learner, problem: Problem) -> str:
    hyper = Hyper(0.5, 0.5, 0.5).with_defaults(learner.setting_defaults())
    values = np.zeros(problem.policy.size if acts(learner) else problem.states)
    given = learner, jax.eval_shape(learner.init), hyper, values
    return of_program(partial(own_error, function), *given)


def of_program(function: Callable[..., Any], *args: Any) -> str:
    return digest(trace(function, *args))


def _a_step(learner: Learner, hyper: Hyper, step: Transition) -> Any:
    state = jax.tree.map(jax.numpy.asarray, learner.init_for(step.state))
    state = Task(learner, hyper).update(state, step)
    return state, learner.value(learner.finalize(state), step.state, hyper)


def _with_values(learner: Learner, hyper: Hyper, step: Transition) -> Any:
    state, value = _a_step(learner, hyper, step)
    return (
        state,
        value,
        learner.values(learner.finalize(state), hyper),
        learner.magnitude(state, hyper),
    )
