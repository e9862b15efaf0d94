"""Hashes that change when a problem or a learner would give other results.

Numbers are hashed to 32 bits of precision, so that two machines' last digits do not matter. The
package's own code is known by name, so that it survives an upgrade. Users' code is known by the
JAX program that it traces to, with every constant that it has captured.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dualtd_jax import pytrees
from dualtd_jax.engine.acting import Actor, acts, like_a_step
from dualtd_jax.engine.grid import Entry
from dualtd_jax.engine.measures import own_error
from dualtd_jax.engine.task import Task
from dualtd_jax.hyper import Hyper, TracelessHyper
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.problems import Problem
from dualtd_jax.sampling.transition import Transition

_programs_since_clearing: set[tuple[int, str]] = set()


def digest(*parts: Any) -> str:
    sha = hashlib.sha256()
    for chunk in _chunks(parts):
        sha.update(b"%d:" % len(chunk))
        sha.update(chunk)
    return sha.hexdigest()


def of_problem(problem: Problem) -> str:
    given = problem.policy, problem.behavior, problem.initial, problem.terminal
    return digest(*problem.outcomes, *given)


class Hasher:
    """Hashes learners and functions. Use it as a context, before the runs that they describe."""

    def __init__(self, step: Transition, has_states: bool) -> None:
        """`step` is any that the learners take. With `has_states`, they can list their values."""
        self._step, self._has_states = step, has_states
        self._programs: dict[Any, str] = {}
        self._judges: dict[Any, Callable[..., Any]] = {}
        self._functions: list[Callable[..., Any]] = []

    def __enter__(self) -> "Hasher":
        return self

    def __exit__(self, *_: Any) -> None:
        # JAX knows a function by its identity, so its compiled code may be from before a change to
        # a global that it reads. The runs would then not be those that the hashes describe.
        found = {(hash(key), program) for key, program in self._programs.items()}
        if not found <= _programs_since_clearing:
            jax.clear_caches()
            _programs_since_clearing.clear()
            _programs_since_clearing.update(found)

    def learner(self, name: str, entry: Entry) -> dict[str, str]:
        """Hashes under the names that a message would use."""
        key, learner = f"learner {name!r}", entry.learner
        own = learner.original.pairs if isinstance(learner, Actor) else learner
        if _is_built_in(own):
            names = [x.name for x in dataclasses.fields(own) if x.metadata != pytrees.UNSEEN]
            fields = {name: getattr(own, name) for name in names if name != "optimizer"}
            if fields["schedule"] is not None:
                fields["schedule"] = self.program(fields["schedule"], np.int32(0))
            if isinstance(learner, Actor):
                fields["greedy"] = learner.original.greedy
            return {key: digest(type(own).__name__, fields)}
        step = like_a_step(learner, self._step)

        def traced(step_size: Any) -> str:
            kinds = Hyper, TracelessHyper
            hypers = [kind.unchecked(gamma=0.5, lam=0.5, step_size=step_size) for kind in kinds]
            everything = _with_values if self._has_states or learner.state_count() else _a_step
            hypers = [hyper.with_defaults(learner.setting_defaults()) for hyper in hypers]
            return digest(learner, [self.program(everything, learner, x, step) for x in hypers])

        if np.isnan(entry.axes["step_size"][0]):
            return {key: traced(0.5), f"the default step size of {key}": traced(None)}
        return {key: traced(0.5)}

    def error(self, function: Callable[..., Any], learner: Learner, problem: Problem) -> str:
        judge = self._judges.setdefault(function, partial(own_error, function))
        hyper = Hyper(0.5, 0.5, 0.5).with_defaults(learner.setting_defaults())
        values = np.zeros(problem.policy.size if acts(learner) else problem.states)
        given = jax.eval_shape(learner.init), hyper, values
        return self.program(judge, learner, *given)

    def program(self, function: Callable[..., Any], *args: Any) -> str:
        leaves, structure = jax.tree.flatten(args)
        key = id(function), structure, *map(np.shape, leaves)
        if key not in self._programs:
            self._functions.append(function)  # so that no other takes its id
            # A new function, as JAX would remember what the old one read from its globals.
            self._programs[key] = digest(jax.make_jaxpr(lambda *args: function(*args))(*args))
        return self._programs[key]


def _is_built_in(learner: Learner) -> bool:
    if not isinstance(learner, Incremental) or callable(getattr(learner, "features", None)):
        return False
    parts = learner, learner.rule
    ours = all(type(part).__module__.startswith("dualtd_jax.") for part in parts)
    return ours and learner.optimizer is None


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
    flat = flat.view(flat.real.dtype)  # both parts of a complex number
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
