"""Finite problems and simulators behind the one interface that runs draw their steps from.

A sampler draws an *event*, a small pytree from which the step's transition and the next world
follow. For a problem that is three integers, so that a block of steps takes little memory.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from string import digits
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from dualtd_jax.core import checks, programs, pytrees
from dualtd_jax.core.bits import NO_BITS, Words
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.pytrees import in_current_precision
from dualtd_jax.core.snapshots import snapshot
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.problems.alias import lookup
from dualtd_jax.problems.pairs import sampled_by_pair
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources.source import Random, Simulator

_NUMERIC = jax.Array, np.ndarray, np.generic, int, float


class Outcome(NamedTuple):
    """A problem's event. Its states are looked up early, as the rest of the step waits for them."""

    number: jax.Array  # among the problem's outcomes
    state: jax.Array
    next_state: jax.Array


class ProblemSampler(NamedTuple):
    """Its world is the index of a state."""

    problem: Problem  # from `sampled_by_pair`, if it is given actions

    @property
    def is_deterministic(self) -> bool:
        return self.problem.outcome_sampler.cells is None

    def in_precision(self, dtype: np.dtype) -> "ProblemSampler":
        """The less a kernel has to read, the more of it stays in cache."""
        outcomes = self.problem.outcomes
        outcomes = outcomes._replace(reward=np.asarray(outcomes.reward, dtype))
        return ProblemSampler(replace(self.problem, outcomes=outcomes))

    def init(self, bits: Words) -> jax.Array:
        starts = self.problem.start_sampler
        return starts.draw(starts.handles[0], bits)

    def observe(self, state: jax.Array) -> jax.Array:
        return state

    def draw(self, state: jax.Array, action: jax.Array | None, bits: Words) -> Outcome:
        row = state if action is None else state * self.problem.actions + action
        if self.is_deterministic:
            return self.outcome(state, row)
        return self.outcome(
            state, self.problem.outcome_sampler.item(self.cell(row, bits[0]), bits[1])
        )

    def cell(self, row: jax.Array, word: jax.Array) -> jax.Array:
        """The alias table's cell for a step's first random word. The second picks the outcome."""
        table = self.problem.outcome_sampler
        return table.cell(lookup(table.handles, row), word)

    def outcome(self, state: jax.Array, number: jax.Array) -> Outcome:
        return Outcome(number, state, lookup(self.problem.outcomes.next_state, number))

    def arrival(self, outcome: Outcome) -> tuple[jax.Array, jax.Array]:
        """The next world, and whether the episode ends there."""
        handles = self.problem.outcome_sampler.handles
        if len(handles) == self.problem.states:  # The next step reads this handle anyway.
            return outcome.next_state, lookup(handles, outcome.next_state) == 0
        return outcome.next_state, lookup(self.problem.outcomes.terminated, outcome.number)

    def transition(self, outcome: Outcome) -> Transition:
        problem, (number, state, next_state) = self.problem, outcome
        _, action, _, _, reward, terminated = (lookup(field, number) for field in problem.outcomes)
        ratio: Any = 1.0
        target = behavior = lookup(problem.policy, state, action)
        if problem.behavior is not None:
            behavior = lookup(problem.behavior, state, action)
            ratio = target / behavior
        step = Transition(state, reward, next_state, terminated, action=action, ratio=ratio)
        return step._replace(target_probability=target, behavior_probability=behavior)


@dataclass(frozen=True)
class _Signed:
    """A user's source, which caches tell from others by the program that it traces to."""

    source: Simulator = field(compare=False)
    signature: str

    def __copy__(self) -> "_Signed":
        return self


@pytrees.register
@dataclass(frozen=True)
class _KeyData:
    """Stands for a typed key in a world, since a kernel's memory holds only numbers."""

    words: jax.Array
    impl: Hashable = field(metadata=pytrees.STATIC)


@pytrees.register
@dataclass(frozen=True)
class SourceSampler:
    """Its event is the transition itself, and the next world."""

    signed: _Signed = field(metadata=pytrees.STATIC)
    is_deterministic: bool = field(default=False, metadata=pytrees.STATIC)  # apart from its starts

    problem = None

    @classmethod
    def of(cls, source: Simulator, acts: bool) -> "SourceSampler":
        unsigned = cls(_Signed(snapshot(source), ""))
        program = unsigned.program(acts)
        _, used = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
        signed = replace(unsigned.signed, signature=programs.signature(program))
        return cls(signed, is_deterministic=not any(used[-2:]))

    @property
    def source(self) -> Simulator:
        return self.signed.source

    def program(self, acts: bool) -> programs.Program:
        """All that the source computes. Its last two inputs are the step's random bits."""
        action = np.int32(0) if acts else None
        return programs.trace(lambda x, *y: self.draw(self.init(x), *y), NO_BITS, action, NO_BITS)

    def in_precision(self, dtype: np.dtype) -> "SourceSampler":
        return self

    def init(self, bits: Words) -> PyTree:
        random = Random(jax.tree.map(jnp.asarray, bits))
        return jax.tree.map(_as_carried, isolated(self.source.init, random))

    def observe(self, world: PyTree) -> jax.Array:
        observation = isolated(self.source.observe, _as_given(world))
        if not isinstance(observation, _NUMERIC):
            raise ValueError(
                f"the source's observation is a {type(observation).__name__}; "
                "make it one array or number"
            )
        observation = in_current_precision(observation)
        return observation.astype(jnp.int32) if observation.dtype.kind in "iu" else observation

    def draw(
        self, world: PyTree, action: jax.Array | None, bits: Words
    ) -> tuple[Transition, PyTree]:
        following, fields = self.source.advance(_as_given(world), action, Random(bits))
        following = jax.tree.map(_as_carried, following)
        if (theirs := _types(following)) != (ours := _types(world)):
            raise ValueError(
                f"the source's episodes start with {ours} and its step returns {theirs}; "
                "give both the same shapes and kinds of numbers"
            )
        following = jax.tree.map(lambda new, old: new.astype(old.dtype), following, world)
        for name, kind in ("reward", float), ("terminated", bool), ("truncated", bool):
            number = fields.get(name, False)
            if not isinstance(number, _NUMERIC):
                raise ValueError(
                    f"the source's {name} is a {type(number).__name__}; return a number"
                )
            checks.require_shape(f"the source's {name}", number, (), "one number")
            fields[name] = jnp.asarray(number, kind)
        states = {"state": self.observe(world), "next_state": self.observe(following)}
        return Transition(**states, **fields), following

    def arrival(self, event: tuple[Transition, PyTree]) -> tuple[PyTree, jax.Array]:
        return event[1], event[0].terminated | event[0].truncated

    def transition(self, event: tuple[Transition, PyTree]) -> Transition:
        return event[0]


Sampler: TypeAlias = ProblemSampler | SourceSampler


def sampler_of(source: Problem | Simulator, acts: bool = False) -> Sampler:
    """The sampler for runs that choose their own actions, or for runs that do not."""
    if isinstance(source, Simulator):
        return SourceSampler.of(source, acts)
    require_problem(source)
    return ProblemSampler(sampled_by_pair(source) if acts else source)


def first_observation(source: Simulator) -> jax.Array:
    """One of the observations with which its episodes start."""
    sampler = SourceSampler(_Signed(source, ""))
    return sampler.observe(sampler.init(NO_BITS))


def _as_carried(leaf: Any) -> jax.Array | _KeyData:
    """A part of a world as a strongly typed array of numbers."""
    if jax.dtypes.issubdtype(dtype := jnp.result_type(leaf), jax.dtypes.prng_key):
        return _KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf))
    return jnp.asarray(leaf, dtype)


def _as_given(world: PyTree) -> PyTree:
    def typed(part: Any) -> jax.Array:
        is_key = isinstance(part, _KeyData)
        return jax.random.wrap_key_data(part.words, impl=part.impl) if is_key else part

    return jax.tree.map(typed, world, is_leaf=lambda part: isinstance(part, _KeyData))


def _types(world: PyTree) -> str:
    """Each array's kind and shape, such as float[2]."""
    described = jax.tree.map(lambda x: f"{x.dtype.name.rstrip(digits)}{list(x.shape)}", world)
    return str(described).replace("'", "")
