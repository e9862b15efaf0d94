"""Sampling one step of a run. When an episode ends, the next begins within the same stream.

A step's random bits depend only on the key and the step's number, so a trajectory is the same
whatever the block size, the precision, the device and the other streams drawn beside it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words, threefry
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag, PyTree
from dualtd_jax.core.xla import any_in_batch
from dualtd_jax.sources.budget import Limits
from dualtd_jax.sources.samplers import Sampler

Clock = tuple[Any, Any]  # the high and low words of a step's number

# The clock's top bits say what the random bits are for, so that no two uses share any.
_RESTART, _FIRST_START, _CHOICE = np.uint32(1 << 31), np.uint32(1 << 30), np.uint32(1 << 29)
_ENDED, _DUE = np.int32(-(1 << 31)), np.int32(1 << 30)  # the flags in a step's code


class Position(NamedTuple):
    """Where a run stands."""

    key: Words
    world: PyTree
    deadline: jax.Array  # the low word of the step that truncates this episode
    next_record: Any  # likewise, or None to record after each episode
    records: jax.Array  # that have come due so far
    episodes: Any  # that have ended, or None unless only some are followed by a record


class Move(NamedTuple):
    """Where a step leads, before any restart."""

    world: PyTree
    ended: jax.Array
    eventful: jax.Array  # whether the episode ends or a record is due


class Drawn(NamedTuple):
    """A step as it was sampled."""

    event: PyTree
    ended: jax.Array
    due: jax.Array  # whether a record follows it

    def transition(self, sampler: Sampler, valid: Flag = True) -> Transition:
        step = sampler.transition(self.event)
        return step._replace(truncated=self.ended & ~step.terminated, valid=valid)


def start(sampler: Sampler, limits: Limits, key_words: jax.Array) -> Position:
    """The first position of the run with these key words, (2,)."""
    key = key_words[0], key_words[1]
    world = sampler.init(threefry(key, (_FIRST_START, np.uint32(0))))
    next_record = None if limits.spacing is None else limits.spacing - 1
    episodes = None if limits.every is None else jnp.zeros((), jnp.uint32)
    records = jnp.zeros((), jnp.int32)
    return Position(key, world, limits.max_steps - 1, next_record, records, episodes)


def step_bits(key: Words, clock: Clock, acts: bool = False) -> tuple[jax.Array, ...]:
    """Two random words for a step's outcome and, if the learner acts, two for its next action."""
    choice = threefry(key, (clock[0] | _CHOICE, clock[1])) if acts else ()
    return *threefry(key, clock), *choice


def first_action_bits(position: Position, clock: Clock | None) -> Words:
    """For choosing the first action of the episode that follows this step, or of the run."""
    high, low = (_FIRST_START, np.uint32(0)) if clock is None else (clock[0] | _RESTART, clock[1])
    return threefry(position.key, (high | _CHOICE, low))


def learner_bits(key: jax.Array) -> Words:
    """For the learner's own use, in the run with these key words."""
    return threefry((key[0], key[1]), (_FIRST_START, np.uint32(1)))


def advance(
    sampler: Sampler,
    limits: Limits,
    position: Position,
    clock: Clock,
    bits: Words,
    action: jax.Array | None = None,
) -> tuple[Position, Drawn]:
    """The next position, and the step to it. Kernels schedule the same three stages themselves."""
    event = sampler.draw(position.world, action, bits)
    moved = move(sampler, position, clock[1], event)
    position, due = jax.lax.cond(
        any_in_batch(moved.eventful),
        lambda: settle(sampler, limits, position, moved, clock)[:2],
        lambda: (position._replace(world=moved.world), jnp.bool_(False)),
    )
    return position, Drawn(event, moved.ended, due)


def move(sampler: Sampler, position: Position, low: jax.Array, event: PyTree) -> Move:
    world, ended = sampler.arrival(event)
    ended |= position.deadline == low
    return Move(world, ended, ended | _is_due(position, ended, low))


def settle(
    sampler: Sampler, limits: Limits, position: Position, move: Move, clock: Clock
) -> tuple[Position, jax.Array, jax.Array]:
    """The position after any move, whether a record is due, and whether it is the run's last."""
    (key, _, deadline, next_record, records, episodes), (high, low) = position, clock
    due = _is_due(position, move.ended, low) & (records < limits.records)
    if episodes is not None:
        episodes += move.ended.astype(jnp.uint32)
        due &= episodes == jnp.minimum(
            (records + 1).astype(jnp.uint32) * limits.every, limits.episodes
        )
    fresh = sampler.init(threefry(key, (high | _RESTART, low)))
    if next_record is not None:
        following = jnp.minimum(low + limits.spacing, limits.final_step)
        next_record = jnp.where(due, following, next_record)
    after = Position(
        key,
        jax.tree.map(partial(jnp.where, move.ended), fresh, move.world),
        jnp.where(move.ended, low + limits.max_steps, deadline),
        next_record,
        records + due.astype(jnp.int32),
        episodes,
    )
    return after, due, due & (after.records == limits.records)


def packed(outcome: jax.Array, ended: jax.Array, due: jax.Array) -> jax.Array:
    """A problem's step as one integer, its code."""
    return outcome | ended.astype(jnp.int32) * _ENDED | due.astype(jnp.int32) * _DUE


def unpacked(code: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return code & (_DUE - 1), code < 0, code & _DUE != 0


def is_eventful(code: jax.Array) -> jax.Array:
    return code & (_ENDED | _DUE) != 0


def _is_due(position: Position, ended: jax.Array, low: jax.Array) -> jax.Array:
    return ended if position.next_record is None else position.next_record == low
