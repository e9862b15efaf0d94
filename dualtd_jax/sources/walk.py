"""One step of a run, which is a stream of steps that restarts itself.

A step's random words depend only on the key and the step's number, so a trajectory is the same
whatever the block size, the precision, the device and the other streams drawn beside it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.bits import Words, threefry
from dualtd_jax.core.transition import Transition
from dualtd_jax.problems.alias import lookup
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.budget import Limits

Clock = tuple[Any, Any]  # the high and low words of a step's number

# The top bits of the clock say what its words are for, so that no two uses share any.
_RESTART, _FIRST_START, _CHOICE = np.uint32(1 << 31), np.uint32(1 << 30), np.uint32(1 << 29)
# A step's code is its outcome, plus these flags.
_ENDED, _DUE = np.int32(-(1 << 31)), np.int32(1 << 30)


class Position(NamedTuple):
    """Where a run stands."""

    key: Words
    state: jax.Array
    deadline: jax.Array  # the low word of the step that truncates this episode
    next_record: Any  # likewise, or None to record after each episode
    records: jax.Array  # errors that have come due
    episodes: Any  # that have ended, or None unless only some are followed by a record


class Move(NamedTuple):
    outcome: jax.Array
    next_state: jax.Array
    ended: jax.Array
    eventful: jax.Array  # if not, the outcome is the step's code and only the state changes


def start(problem: Problem, limits: Limits, words: jax.Array) -> Position:
    """The position of the run with these key words, (2,)."""
    key = words[0], words[1]
    state = _draw_start(problem, threefry(key, (_FIRST_START, np.uint32(0))))
    next_record = None if limits.spacing is None else limits.spacing - 1
    episodes = None if limits.every is None else jnp.zeros((), jnp.uint32)
    records = jnp.zeros((), jnp.int32)
    return Position(key, state, limits.max_steps - 1, next_record, records, episodes)


def words(position: Position, clock: Clock) -> Words:
    return threefry(position.key, clock)


def all_words(acts: bool, key: Words, clock: Clock) -> tuple[jax.Array, ...]:
    """A step's `words` and, if its learner `acts`, two more for choosing the next action."""
    choice = threefry(key, (clock[0] | _CHOICE, clock[1])) if acts else ()
    return *threefry(key, clock), *choice


def first_words(position: Position, clock: Clock | None) -> Words:
    """For choosing the first action of the episode that follows this step, or of the run."""
    high, low = (_FIRST_START, np.uint32(0)) if clock is None else (clock[0] | _RESTART, clock[1])
    return threefry(position.key, (high | _CHOICE, low))


def cell(problem: Problem, position: Position, word: jax.Array) -> jax.Array:
    """The sampler's cell for a step's first word. Its second word picks the outcome."""
    sampler = problem.outcome_sampler
    return sampler.cell(lookup(sampler.handles, position.state), word)


def draw(problem: Problem, position: Position, words: Words, action: Any = None) -> jax.Array:
    """An outcome. With an action, the problem is one from `sampled_by_pair`."""
    if action is not None:
        position = position._replace(state=position.state * problem.actions + action)
        if problem.outcome_sampler.cells is None:
            return position.state
    return problem.outcome_sampler.item(cell(problem, position, words[0]), words[1])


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
    truncated = (codes < 0) & ~terminated
    step = Transition(state, reward, next_state, terminated, truncated, action, None, ratio)
    return step._replace(target_probability=target, behavior_probability=behavior)


def _is_due(position: Position, ended: jax.Array, low: jax.Array) -> jax.Array:
    return ended if position.next_record is None else position.next_record == low


def _draw_start(problem: Problem, words: Words) -> jax.Array:
    return problem.start_sampler.draw(problem.start_sampler.handles[0], words)
