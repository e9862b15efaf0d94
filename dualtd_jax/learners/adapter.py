"""Running a user's own learner or function, which may be no pytree or hold more than arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from dualtd_jax import pytrees
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.snapshots import fingerprint, snapshot


def as_learner(learner: Any) -> Learner:
    """`learner` with every method of `Learner`, as a pytree of arrays."""
    leaves, structure = jax.tree.flatten(learner)
    # Python ints are sizes far more often than numbers to trace.
    traced = [isinstance(leaf, jax.Array | np.ndarray | np.number | float) for leaf in leaves]
    if isinstance(learner, Learner) and all(traced):
        return learner
    for method in ("init", "update", "values"):
        if not callable(getattr(learner, method, None)):
            raise ValueError(
                f"learner is a {type(learner).__name__}, which has no method {method}; "
                "pass a learner, such as dtd.td(features)"
            )
    return _Adapted(*_parted(structure, leaves, traced))


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function whose JAX arrays are data, so that new ones do not recompile what calls it."""
    if isinstance(function, Partial) and not any(map(callable, jax.tree.leaves(function))):
        return function
    holder = function
    if type(function) is partial:
        holder = Partial(function.func, *function.args, **function.keywords)
    leaves, structure = jax.tree.flatten(holder)
    traced = [isinstance(leaf, jax.Array) for leaf in leaves]
    return (
        _Function(*_parted(structure, leaves, traced))
        if any(traced) or isinstance(function, Partial)
        else Partial(function)
    )


def _parted(structure: Any, leaves: list[Any], traced: list[bool]) -> tuple[list[Any], "_Static"]:
    numbers = [leaf if keep else None for leaf, keep in zip(leaves, traced, strict=True)]
    others = [None if keep else leaf for leaf, keep in zip(leaves, traced, strict=True)]
    return numbers, _Static(structure, others)


def for_problem(learner: Any, problem: Problem) -> Learner:
    """`as_learner`, ready for the problem's states. Features may leave out a hidden one."""
    learner = as_learner(learner)
    features = learner.feature_table()
    if features is not None and (padded := problem.padded(features)) is not features:
        learner = learner.with_feature_table(padded)
    return learner.on_states(problem.states)


class _Static:
    """The parts of a learner that are not arrays, as they are now. They need not be hashable."""

    __slots__ = ("_key", "leaves", "structure")

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self.structure, self.leaves = structure, snapshot(leaves)
        self._key = structure, fingerprint(self.leaves)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def _forwarded(name: str) -> Callable[..., Any]:
    """The user's method of this name, or the default if the name is not theirs to define."""

    def method(self: "_Adapted", *args: Any) -> Any:
        original = self.original
        essential = name in ("init", "update", "values", "finalize") and hasattr(original, name)
        if essential or isinstance(original, Learner):
            return getattr(original, name)(*args)
        return getattr(Learner, name)(self, *args)

    return method


@dataclass(frozen=True, eq=False)
class _Parted:
    numbers: list[Any]
    static: _Static = field(metadata=pytrees.STATIC)

    @property
    def original(self) -> Any:
        pairs = zip(self.numbers, snapshot(self.static.leaves), strict=True)
        return self.static.structure.unflatten(b if a is None else a for a, b in pairs)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Function(_Parted):
    def __call__(self, observation: Any) -> Any:
        return self.original(observation)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Adapted(_Parted, Learner):
    init = _forwarded("init")
    init_for = _forwarded("init_for")
    update = _forwarded("update")
    values = _forwarded("values")
    finalize = _forwarded("finalize")
    state_count = _forwarded("state_count")
    setting_defaults = _forwarded("setting_defaults")
    takes_step_size = _forwarded("takes_step_size")
    checked_actions = _forwarded("checked_actions")
    prefers_float64 = _forwarded("prefers_float64")
    check = _forwarded("check")
    checked_state = _forwarded("checked_state")
    restarted = _forwarded("restarted")
    magnitude = _forwarded("magnitude")
    least_step_size = _forwarded("least_step_size")

    def on_states(self, states: int) -> Learner:
        original = self.original
        return as_learner(original.on_states(states)) if isinstance(original, Learner) else self
