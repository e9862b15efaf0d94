"""Hashes that change when a problem or a learner would give other results.

Numbers are hashed to 32 bits of precision, so that two machines' last digits do not matter. The
package's own code is known by name, so that it survives an upgrade. Users' code is known by the
JAX program that it traces to, with every constant that it has captured.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dualtd_jax.engine.grid import Entry
from dualtd_jax.engine.task import Task
from dualtd_jax.hyper import Hyper, TracelessHyper
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.learners.rules import TD
from dualtd_jax.problems import Problem
from dualtd_jax.sampling.transition import Transition


def digest(*parts: Any) -> str:
    sha = hashlib.sha256()
    for chunk in _chunks(parts):
        sha.update(b"%d:" % len(chunk))
        sha.update(chunk)
    return sha.hexdigest()


def of_problem(problem: Problem) -> str:
    given = problem.policy, problem.behavior, problem.initial, problem.terminal
    return digest(*problem.outcomes, *given)


def of_function(function: Callable[..., Any], *args: Any) -> str:
    # A new function, as JAX would remember what the old one read from its globals.
    return digest(jax.make_jaxpr(lambda *args: function(*args))(*args))


def of_learner(name: str, entry: Entry, step: Transition) -> dict[str, str]:
    """Hashes under the names that a message would use. `step` is any that the learner takes."""
    key, learner, default = f"learner {name!r}", entry.learner, np.isnan(entry.axes["step_size"][0])
    if _is_built_in(learner):
        own = {field.name: getattr(learner, field.name) for field in dataclasses.fields(learner)}
        if own["schedule"] is not None:
            own["schedule"] = of_function(own["schedule"], np.int32(0))
        return {key: digest(type(learner).__name__, own)}

    def traced(step_size: Any) -> str:
        kinds = Hyper, TracelessHyper
        hypers = [kind.unchecked(gamma=0.5, lam=0.5, step_size=step_size) for kind in kinds]
        return digest(learner, [of_function(_everything, learner, x, step) for x in hypers])

    return {key: traced(0.5)} | (
        {f"the default step size of {key}": traced(None)} if default else {}
    )


def _is_built_in(learner: Learner) -> bool:
    if not isinstance(learner, Incremental) or callable(getattr(learner, "features", None)):
        return False
    return type(learner).__module__.startswith("dualtd_jax.") and type(learner.rule) is TD


def _everything(learner: Learner, hyper: Hyper, step: Transition) -> Any:
    state = jax.tree.map(jax.numpy.asarray, learner.init_for(step.state))
    state = Task(learner, hyper).update(state, step)
    return state, learner.value(learner.finalize(state), step.state, hyper)


def _chunks(thing: Any) -> Iterator[bytes]:
    if isinstance(thing, np.ndarray | np.generic | jax.Array):
        yield from _array_chunks(thing)
    elif isinstance(thing, core.ClosedJaxpr | core.Jaxpr):
        yield from _program_chunks(thing)
    elif isinstance(thing, Learner):
        yield from _chunks(jax.tree.leaves(thing))
    elif isinstance(thing, dict):
        yield from _chunks(sorted(thing.items(), key=lambda item: str(item[0])))
    elif isinstance(thing, tuple | list):
        yield b"%d" % len(thing)
        for item in thing:
            yield from _chunks(item)
    elif isinstance(thing, str):
        yield thing.encode()
    elif callable(thing):  # inside a program: a derivative's rule, or a callback
        yield type(thing).__name__.encode()
    else:
        yield re.sub(" at 0x[0-9a-fA-F]+", "", repr(thing)).encode()


def _array_chunks(array: Any) -> Iterator[bytes]:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    yield repr(array.shape).encode()
    flat = np.ravel(array)
    for first in range(0, len(flat), 2**20):
        bits = (flat[first : first + 2**20].astype(np.float64) + 0.0).view(np.uint64)
        yield ((bits + 2**19) >> 20).tobytes()


def _program_chunks(program: Any) -> Iterator[bytes]:
    """Printing a jaxpr would leave out its arrays, and put in files' names and addresses."""
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[Any, int]()

    def named(variables: Any) -> list[Any]:
        return [
            np.asarray(x.val)
            if isinstance(x, core.Literal)
            else (numbers.setdefault(x, len(numbers)), x.aval.str_short())
            for x in variables
        ]

    constants = [
        x if isinstance(x, jax.Array) else np.asarray(x) for x in getattr(program, "consts", ())
    ]
    yield from _chunks((constants, named(jaxpr.constvars), named(jaxpr.invars)))
    for step in jaxpr.eqns:
        options = {key: value for key, value in step.params.items() if key != "name"}
        yield from _chunks((step.primitive.name, named(step.invars), named(step.outvars), options))
    yield from _chunks(named(jaxpr.outvars))
