"""One set of weights learned from parallel streams of experience, each with its own trace."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.state import LearnerState, Streams
from dualtd_jax.rules.increments import added_together
from dualtd_jax.rules.rule import Rule

if TYPE_CHECKING:
    from dualtd_jax.learners.incremental import Incremental

# Turns one stream's state and step into those that the rule is to see.
Prepare = Callable[[LearnerState, Transition], tuple[LearnerState, Transition]]
_Own: TypeAlias = tuple[PyTree, ...]  # the fields of a state that each stream has for itself


def spread(rule: Rule, state: LearnerState, streams: int) -> Streams:
    """The state of this many streams that all start from `state`."""
    own = jax.tree.map(lambda x: lax.broadcast(x, (streams,)), _own(rule, state))
    return Streams(*_with_own(rule, state, own))


def update(
    learner: "Incremental",
    streams: Streams,
    steps: Transition,
    hyper: Hyper,
    prepare: Prepare = lambda state, step: (state, step),
) -> Streams:
    """Every stream sees the same weights, which then move by the mean of the valid increments."""
    rule, state, count = learner.rule, LearnerState(*streams), len(streams.peak_error)
    steps = jax.tree.map(lambda x: jnp.asarray(x) if jnp.ndim(x) else jnp.full(count, x), steps)
    if not learner.takes_step_size():
        return _in_turn(learner, state, steps, hyper, prepare)
    share, moves = 1 / jnp.maximum(steps.valid.sum(dtype=float), 1), steps.valid.any()

    def propose(own: _Own, step: Transition) -> Any:
        before, step = prepare(_with_own(rule, state, own), step)
        terms, after = learner.propose(before, step, hyper, among_many=True)
        after = after._replace(memory=learner.remembered(before, after.memory, step, hyper))
        parts = [term.times(share) for term in terms], _shared_changes(rule, before, after)
        # Padding may hold NaN, which a factor of 0 would keep.
        parts = jax.tree.map(lambda x: jnp.where(step.valid, x, jnp.zeros_like(x)), parts)
        return *parts, _own(rule, after), step

    terms, changes, own, steps = jax.vmap(propose)(_own(rule, state), steps)
    moved = _with_own(
        rule, learner.moved(state, partial(added_together, terms=terms), hyper, moves), own
    )
    if rule.shared_memory:
        common = {x: getattr(state.memory, x) + share * changes[x].sum(0) for x in changes}
        moved = moved._replace(memory=moved.memory._replace(**common))
    return Streams(*learner.constrain_streams(moved.counted(moves), steps))


def _in_turn(
    learner: "Incremental", state: LearnerState, steps: Transition, hyper: Hyper, prepare: Prepare
) -> Streams:
    """Take the streams' steps one by one, for a rule like LSTD whose changes cannot be averaged."""
    rule, every = learner.rule, _own(learner.rule, state)

    def one(
        state: LearnerState, own_and_step: tuple[_Own, Transition]
    ) -> tuple[LearnerState, _Own]:
        own, step = own_and_step
        state = learner.update_unchecked(*prepare(_with_own(rule, state, own), step), hyper)
        return state, _own(rule, state)

    first = _with_own(rule, state, jax.tree.map(lambda x: x[0], every))
    return Streams(*_with_own(rule, *lax.scan(one, first, (every, steps))))


def _own(rule: Rule, state: LearnerState) -> _Own:
    memory = state.memory
    if rule.shared_memory:
        memory = memory._replace(**dict.fromkeys(rule.shared_memory))
    return memory, state.statistics, state.peak_error, state.random_bits


def _with_own(rule: Rule, state: LearnerState, own: _Own) -> LearnerState:
    memory, statistics, peak_error, random_bits = own
    if rule.shared_memory:
        memory = memory._replace(**{x: getattr(state.memory, x) for x in rule.shared_memory})
    return state._replace(
        memory=memory, statistics=statistics, peak_error=peak_error, random_bits=random_bits
    )


def _shared_changes(rule: Rule, before: LearnerState, after: LearnerState) -> dict[str, jax.Array]:
    return {x: getattr(after.memory, x) - getattr(before.memory, x) for x in rule.shared_memory}
