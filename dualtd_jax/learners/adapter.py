"""Running a user's own learner or function, which may be no pytree or hold more than arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words, as_key
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.programs import is_ours
from dualtd_jax.core.snapshots import fingerprint, snapshot
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.vectors import largest_size
from dualtd_jax.learners.agent import Agent, Choice
from dualtd_jax.learners.contract import Learner, as_users_learner
from dualtd_jax.problems import Problem
from dualtd_jax.problems.pairs import offers

# A `Learner`, or any object with `init`, `update` and `values`. `as_learner` checks it.
LearnerLike: TypeAlias = object


def as_learner(learner: Any) -> Learner:
    """`learner` with every method of `Learner`, as a pytree of arrays."""
    leaves, structure = jax.tree.flatten(learner)
    # Python ints are sizes far more often than numbers to trace.
    traced = [isinstance(leaf, jax.Array | np.ndarray | np.number | float) for leaf in leaves]
    signs = getattr(type(learner), "with_signature", Learner.with_signature)
    has_own_act = callable(act := getattr(learner, "act", None)) and not is_ours(act)
    if signs is not Learner.with_signature and all(traced) and not has_own_act:
        return learner
    for method in ("init", "update", "values"):
        if not callable(getattr(learner, method, None)):
            raise ValueError(
                f"learner is a {type(learner).__name__}, which has no method {method}; "
                "pass a learner, such as dtd.td(features)"
            )
    return (_AdaptedAgent if callable(act) else _Adapted)(*_split(structure, leaves, traced))


def as_given(learner: object) -> Any:
    """The object that the user passed, which is what the user's own functions get."""
    return getattr(learner, "original", learner)


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function whose JAX arrays are data, so that new ones do not recompile what calls it."""
    if isinstance(function, Partial) and is_ours(function):
        return function
    holder = function
    if type(function) is partial:
        holder = Partial(function.func, *function.args, **function.keywords)
    leaves, structure = jax.tree.flatten(holder)
    # By passing a `Partial`, the user declares that all of its arguments are data.
    is_data = isinstance(function, Partial) and not any(map(callable, leaves))
    traced = [is_data or isinstance(leaf, jax.Array) for leaf in leaves]
    return _Function(*_split(structure, leaves, traced))


def _split(
    structure: PyTreeDef, leaves: list[object], traced: list[bool]
) -> tuple[list[Any], "_Static"]:
    numbers = [leaf if keep else None for leaf, keep in zip(leaves, traced, strict=True)]
    others = [None if keep else leaf for leaf, keep in zip(leaves, traced, strict=True)]
    return numbers, _Static(structure, others)


def for_problem(learner: LearnerLike, problem: Problem) -> Learner:
    return as_learner(learner).on_problem(problem)


class _Static:
    """The parts of a learner that are not arrays, as they are now. They need not be hashable."""

    __slots__ = ("_key", "leaves", "structure")

    def __init__(self, structure: PyTreeDef, leaves: list[object]) -> None:
        self.structure, self.leaves = structure, snapshot(leaves)
        self._key = structure, fingerprint(self.leaves)

    def __copy__(self) -> "_Static":
        return self  # it never changes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def _forwarded(name: str, computes: bool = False) -> Callable[..., Any]:
    """A method that calls the user's own, or the default if the user's learner lacks it.

    A method that `computes` returns JAX arrays, and so is traced in isolation.
    """

    def method(self: "_Adapted", *args: object) -> Any:
        original = self.original
        essential = name in ("init", "update", "values", "finalize") and hasattr(original, name)
        if not essential and not isinstance(original, Learner):
            return getattr(Learner, name)(self, *args)
        own = getattr(original, name)
        with as_users_learner():
            return isolated(own, *args) if computes else own(*args)

    return method


@dataclass(frozen=True, eq=False)
class _Split:
    """A user's object, split into the arrays that JAX traces and the rest."""

    numbers: list[Any]
    static: _Static = field(metadata=pytrees.STATIC)

    @property
    def original(self) -> Any:
        pairs = zip(self.numbers, snapshot(self.static.leaves), strict=True)
        return self.static.structure.unflatten(b if a is None else a for a, b in pairs)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Function(_Split):
    def __call__(self, observation: PyTree) -> Any:
        return isolated(self.original, observation)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Adapted(_Split, Learner):
    signature: str | None = field(default=None, metadata=pytrees.STATIC)

    init = _forwarded("init", computes=True)
    init_for = _forwarded("init_for", computes=True)
    update = _forwarded("update", computes=True)
    values = _forwarded("values", computes=True)
    value = _forwarded("value", computes=True)
    seeded = _forwarded("seeded", computes=True)
    finalize = _forwarded("finalize", computes=True)
    restarted = _forwarded("restarted", computes=True)
    magnitude = _forwarded("magnitude", computes=True)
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

    def magnitude_at(self, state: PyTree, observations: PyTree, hyper: Hyper) -> jax.Array:
        """If only `values` reads the learner, and these are no indices, its weights stand in."""
        original = self.original
        has_value = isinstance(original, Learner) and type(original).value is not Learner.value
        if has_value or all(
            x.dtype.kind in "iu" and x.ndim == 1 for x in jax.tree.leaves(observations)
        ):
            return _forwarded("magnitude_at", computes=True)(self, state, observations, hyper)
        return largest_size(*(x.astype(float) for x in jax.tree.leaves(state.weights)))

    def on_states(self, states: int) -> Learner:
        original = self.original
        return as_learner(original.on_states(states)) if isinstance(original, Learner) else self

    def with_feature_table(self, features: Array) -> Learner:
        return as_learner(self.original.with_feature_table(features))

    def user_code(self) -> dict[str, Any]:
        return {"learner": self.original}

    def with_signature(self, signature: str) -> Self:
        return replace(self, signature=signature)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _AdaptedAgent(_Adapted, Agent):
    """A user's learner that has `act` and `action_values`."""

    offered: Any = None  # (S, A) on a problem, and (A,) on a source

    def on_problem(self, problem: Problem) -> Learner:
        if not callable(getattr(self.original, "action_values", None)):
            raise ValueError(
                "learner has an act method, and no action_values(state, hyper) to measure it by; "
                "add that or, to evaluate the problem's own policy, remove act"
            )
        agent: Any = Learner.on_problem(self, problem)
        return replace(agent, offered=offers(problem))

    def with_actions(self, actions: int) -> Agent:
        return replace(self, offered=np.ones(actions, bool))

    @property
    def actions(self) -> int:
        return self.offered.shape[-1]

    def feature_table(self) -> None:
        return None  # Its errors are measured on `action_values`, whatever those come from.

    def action_values(self, state: PyTree, hyper: Hyper) -> jax.Array:
        with as_users_learner():
            values = isolated(self.original.action_values, state, hyper)
        checks.require_shape("action_values", values, self.offered.shape, "states by actions")
        return jnp.where(self.offered, values, -jnp.inf)

    def estimates(self, state: PyTree, hyper: Hyper) -> jax.Array:
        return jnp.where(self.offered, self.action_values(state, hyper), 0).ravel()

    def choose(self, state: PyTree, observation: PyTree, bits: Words, hyper: Hyper) -> Choice:
        with as_users_learner():
            given = jnp.asarray(
                isolated(self.original.act, state, observation, as_key(bits), hyper)
            )
        checks.require_shape("the action that act returns", given, (), "one number")
        action = jnp.clip(given, 0, self.actions - 1).astype(jnp.int32)
        is_valid = action == given
        if self.offered.ndim > 1:
            is_valid &= jnp.asarray(self.offered)[observation, action]
        return Choice(action, is_valid=is_valid)
