"""Sampling one step of a problem. When an episode ends, the next begins within the same stream.

A step's random bits depend only on the key and the step's number, so a trajectory is the same
whatever the block size, the precision, the device and the other streams drawn beside it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words, threefry
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.xla import any_in_batch
from dualtd_jax.problems.alias import lookup
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.budget import Limits

Clock = tuple[Any, Any]  # the high and low words of a step's number

# The clock's top bits say what the random bits are for, so that no two uses share any.
_RESTART, _FIRST_START, _CHOICE = np.uint32(1 << 31), np.uint32(1 << 30), np.uint32(1 << 29)
# A step's code is its outcome, plus these flags.
_ENDED, _DUE = np.int32(-(1 << 31)), np.int32(1 << 30)


class Position(NamedTuple):
    """Where a run stands."""

    key: Words
    state: jax.Array
    deadline: jax.Array  # the low word of the step that truncates this episode
    next_record: Any  # likewise, or None to record after each episode
    records: jax.Array  # that have come due so far
    episodes: Any  # that have ended, or None unless only some are followed by a record


class Move(NamedTuple):
    outcome: jax.Array
    next_state: jax.Array
    ended: jax.Array
    eventful: (
        jax.Array
    )  # whether an episode ends or a record is due; if not, only the state changes


def start(problem: Problem, limits: Limits, words: jax.Array) -> Position:
    """The position of the run with these key words, (2,)."""
    key = words[0], words[1]
    state = _draw_start(problem, threefry(key, (_FIRST_START, np.uint32(0))))
    next_record = None if limits.spacing is None else limits.spacing - 1
    episodes = None if limits.every is None else jnp.zeros((), jnp.uint32)
    records = jnp.zeros((), jnp.int32)
    return Position(key, state, limits.max_steps - 1, next_record, records, episodes)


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


def example_bits() -> Any:
    return np.uint32(0), np.uint32(0)


def advance(
    problem: Problem,
    limits: Limits,
    position: Position,
    clock: Clock,
    bits: Words,
    action: jax.Array | None = None,
) -> tuple[Position, jax.Array]:
    """The next position, and the step's code. Kernels schedule the same three stages themselves."""
    moved = move(problem, position, clock[1], draw(problem, position, bits, action))
    return jax.lax.cond(
        any_in_batch(moved.eventful),
        lambda: settle(problem, limits, position, moved, clock)[:2],
        lambda: (position._replace(state=moved.next_state), moved.outcome),
    )


def cell(problem: Problem, position: Position, word: jax.Array) -> jax.Array:
    """The sampler's cell for a step's first word. Its second word picks the outcome."""
    sampler = problem.outcome_sampler
    return sampler.cell(lookup(sampler.handles, position.state), word)


def draw(
    problem: Problem, position: Position, bits: Words, action: jax.Array | None = None
) -> jax.Array:
    """An outcome. With an action, the problem is one from `sampled_by_pair`."""
    if action is not None:
        position = position._replace(state=position.state * problem.actions + action)
        if problem.outcome_sampler.cells is None:
            return position.state
    return problem.outcome_sampler.item(cell(problem, position, bits[0]), bits[1])


def move(problem: Problem, position: Position, low: jax.Array, outcome: jax.Array) -> Move:
    next_state = lookup(problem.outcomes.next_state, outcome)
    if len(handles := problem.outcome_sampler.handles) == problem.states:
        terminated = lookup(handles, next_state) == 0  # which the next step reads anyway
    else:
        terminated = lookup(problem.outcomes.terminated, outcome)
    ended = terminated | (position.deadline == low)
    return Move(outcome, next_state, ended, ended | _is_due(position, ended, low))


def settle(
    problem: Problem, limits: Limits, position: Position, move: Move, clock: Clock
) -> tuple[Position, jax.Array, jax.Array]:
    """The position after any move, the step's code, and whether it is the run's last."""
    (key, _, deadline, next_record, records, episodes), (high, low) = position, clock
    due = _is_due(position, move.ended, low) & (records < limits.records)
    if episodes is not None:
        episodes += move.ended.astype(jnp.uint32)
        due &= episodes == jnp.minimum(
            (records + 1).astype(jnp.uint32) * limits.every, limits.episodes
        )
    fresh = _draw_start(problem, threefry(key, (high | _RESTART, low)))
    if next_record is not None:
        following = jnp.minimum(low + limits.spacing, limits.final_step)
        next_record = jnp.where(due, following, next_record)
    after = Position(
        key,
        jnp.where(move.ended, fresh, move.next_state),
        jnp.where(move.ended, low + limits.max_steps, deadline),
        next_record,
        records + due.astype(jnp.int32),
        episodes,
    )
    code = move.outcome | move.ended.astype(jnp.int32) * _ENDED | due.astype(jnp.int32) * _DUE
    return after, code, due & (after.records == limits.records)


def is_due(codes: jax.Array) -> jax.Array:
    """Whether an error is recorded after the step."""
    return codes & _DUE != 0


def has_ended(codes: jax.Array) -> jax.Array:
    return codes < 0


def is_eventful(codes: jax.Array) -> jax.Array:
    return codes & (_ENDED | _DUE) != 0


def decode(problem: Problem, codes: jax.Array) -> Transition:
    """The transitions that codes stand for."""
    state, action, next_state, _, reward, terminated = (
        lookup(field, codes & (_DUE - 1)) for field in problem.outcomes
    )
    ratio: Any = 1.0
    target = behavior = lookup(problem.policy, state, action)
    if problem.behavior is not None:
        behavior = lookup(problem.behavior, state, action)
        ratio = target / behavior
    truncated = has_ended(codes) & ~terminated
    step = Transition(state, reward, next_state, terminated, truncated, action, None, ratio)
    return step._replace(target_probability=target, behavior_probability=behavior)


def _is_due(position: Position, ended: jax.Array, low: jax.Array) -> jax.Array:
    return ended if position.next_record is None else position.next_record == low


def _draw_start(problem: Problem, bits: Words) -> jax.Array:
    return problem.start_sampler.draw(problem.start_sampler.handles[0], bits)
