"""Running a user's own learner or function, which may be no pytree or hold more than arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import Partial

from dualtd_jax.core import pytrees
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.labelled import require_same_order
from dualtd_jax.core.programs import is_ours
from dualtd_jax.core.snapshots import fingerprint, snapshot
from dualtd_jax.learners.contract import Learner, as_users_learner
from dualtd_jax.problems import Problem


def as_learner(learner: Any) -> Learner:
    """`learner` with every method of `Learner`, as a pytree of arrays."""
    leaves, structure = jax.tree.flatten(learner)
    # Python ints are sizes far more often than numbers to trace.
    traced = [isinstance(leaf, jax.Array | np.ndarray | np.number | float) for leaf in leaves]
    can_be_signed = getattr(type(learner), "with_signature", None) not in (
        None,
        Learner.with_signature,
    )
    if can_be_signed and all(traced):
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
    if isinstance(function, Partial) and is_ours(function):
        return function
    holder = function
    if type(function) is partial:
        holder = Partial(function.func, *function.args, **function.keywords)
    leaves, structure = jax.tree.flatten(holder)
    # A `Partial` is the user's word that all of its arguments are data.
    is_data = isinstance(function, Partial) and not any(map(callable, leaves))
    traced = [is_data or isinstance(leaf, jax.Array) for leaf in leaves]
    return _Function(*_parted(structure, leaves, traced))


def _parted(structure: Any, leaves: list[Any], traced: list[bool]) -> tuple[list[Any], "_Static"]:
    numbers = [leaf if keep else None for leaf, keep in zip(leaves, traced, strict=True)]
    others = [None if keep else leaf for leaf, keep in zip(leaves, traced, strict=True)]
    return numbers, _Static(structure, others)


def for_problem(learner: Any, problem: Problem) -> Learner:
    """`as_learner`, ready for the problem's states. Features may leave out a hidden one."""
    learner = as_learner(learner)
    require_same_order("the features", learner, problem)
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

    def __copy__(self) -> "_Static":
        return self  # it never changes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def _forwarded(name: str, computes: bool = False) -> Callable[..., Any]:
    """The user's method of this name, or the default if the name is not theirs to define.

    One that `computes` returns JAX's arrays.
    """

    def method(self: "_Adapted", *args: Any) -> Any:
        original = self.original
        essential = name in ("init", "update", "values", "finalize") and hasattr(original, name)
        if not essential and not isinstance(original, Learner):
            return getattr(Learner, name)(self, *args)
        own = getattr(original, name)
        with as_users_learner():
            return isolated(own, *args) if computes else own(*args)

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
        return isolated(self.original, observation)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Adapted(_Parted, Learner):
    signature: str | None = field(default=None, metadata=pytrees.STATIC)

    init = _forwarded("init", computes=True)
    init_for = _forwarded("init_for", computes=True)
    update = _forwarded("update", computes=True)
    values = _forwarded("values", computes=True)
    value = _forwarded("value", computes=True)
    finalize = _forwarded("finalize", computes=True)
    restarted = _forwarded("restarted", computes=True)
    magnitude = _forwarded("magnitude", computes=True)
    magnitude_at = _forwarded("magnitude_at", computes=True)
    state_count = _forwarded("state_count")
    setting_defaults = _forwarded("setting_defaults")
    takes_step_size = _forwarded("takes_step_size")
    checked_actions = _forwarded("checked_actions")
    prefers_float64 = _forwarded("prefers_float64")
    check = _forwarded("check")
    check_log = _forwarded("check_log")
    checked_state = _forwarded("checked_state")
    least_step_size = _forwarded("least_step_size")
    shares_trace = _forwarded("shares_trace")
    feature_table = _forwarded("feature_table")

    def on_states(self, states: int) -> Learner:
        original = self.original
        return as_learner(original.on_states(states)) if isinstance(original, Learner) else self

    def with_feature_table(self, features: Any) -> Learner:
        return as_learner(self.original.with_feature_table(features))

    def user_code(self) -> dict[str, Any]:
        return {"learner": self.original}

    def with_signature(self, signature: str) -> Self:
        return replace(self, signature=signature)
