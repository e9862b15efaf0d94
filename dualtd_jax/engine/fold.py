"""Folding a block of steps into a learner's state, in two ways that give the same result.

`by_scan` runs anywhere, under any transformation. `by_segments` is for speed on the CPU.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.engine.lanes import in_lanes, shared
from dualtd_jax.engine.task import Task
from dualtd_jax.fusion import any_in_batch, one_kernel
from dualtd_jax.learners.vectors import row, with_row
from dualtd_jax.problems import Problem
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.sampling.stream import Block, decode
from dualtd_jax.sampling.transition import Transition


def by_scan(
    problem: Problem, budget: Budget, task: Task, state: Any, errors: jax.Array, block: Block
) -> Any:
    """One run's state and errors, (records,), after its row of a block."""
    valid = jnp.arange(len(block.codes), dtype=jnp.int32) < block.length
    due = block.due(budget) & valid

    def step(state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        code, valid, due = inputs
        state = task.update(state, decode(problem, code)._replace(valid=valid))
        measured = lambda: task.error(state).astype(errors.dtype)  # noqa: E731
        return state, lax.cond(any_in_batch(due), measured, lambda: jnp.zeros((), errors.dtype))

    state, found = lax.scan(step, state, (block.codes, valid, due))
    slots = jnp.where(due, block.first_record + jnp.cumsum(due, dtype=jnp.int32) - 1, len(errors))
    return state, errors.at[slots].set(found, mode="drop")


def by_segments(
    problem: Problem, budget: Budget, task: Task, states: Any, errors: jax.Array, block: Block
) -> Any:
    """The states (runs, ..., *lanes) and errors (runs, records, *lanes) after a block."""
    rank = errors.ndim - 2

    def one_seed(seed: jax.Array, carry: Any) -> Any:
        states, errors = carry
        own = Block(*(row(field, seed) for field in block))
        codes, due = own.codes, own.due(budget)

        # Looked up in bulk, the fields that every rule reads miss the cache side by side.
        steps = decode(problem, codes)
        common = {name: getattr(steps, name) for name in ("state", "reward", "next_state")}

        def step_at(time: jax.Array) -> Transition:
            step = decode(problem, row(codes, time))
            return step._replace(**{name: row(field, time) for name, field in common.items()})

        def record(time: jax.Array, state: Any, carry: Any) -> Any:
            errors, slot = carry
            # A step that is not due writes the slot too, and the one that is due overwrites it.
            error = one_kernel(in_lanes(Task.error, rank))(task, state).astype(errors.dtype)
            error = jnp.broadcast_to(error, (1, 1, *errors.shape[2:]))
            place = (seed, slot, *[jnp.int32(0)] * rank)
            errors = lax.dynamic_update_slice(errors, error, place, allow_negative_indices=False)
            return errors, slot + row(due, time).astype(jnp.int32)

        state, (errors, _) = segments(
            task,
            jax.tree.map(lambda leaf: row(leaf, seed), states),
            step_at,
            (codes < 0) | due,
            own.length,
            record,
            (errors, own.first_record),
        )
        states = jax.tree.map(lambda leaf, new: with_row(leaf, seed, new), states, state)
        return states, errors

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(errors)), one_seed, (states, errors))


def segments(
    task: Task,
    state: Any,
    step_at: Callable[[jax.Array], Transition],
    stops: jax.Array,
    length: Any,
    at_stop: Callable[[jax.Array, Any, Any], Any] = lambda time, state, carry: carry,
    carry: Any = None,
) -> tuple[Any, Any]:
    """Learn from the first `length` steps, of which only `stops` may end an episode or be invalid.

    Between stops the flags are constants, so restarts and projections leave the inner loop.
    """
    rank = task.hyper.gamma.ndim
    stops = stops.at[length - 1].set(True)

    def update(state: Any, time: jax.Array, **flags: bool) -> Any:
        step = step_at(time)._replace(**flags)
        constants = {name: x for name, x in step._asdict().items() if isinstance(x, bool | float)}
        varying = step._replace(**dict.fromkeys(constants))
        moved = in_lanes(
            lambda task, state, step: task.update(state, step._replace(**constants)), rank
        )(task, state, shared(varying, rank))
        return jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), moved, state)

    @one_kernel
    def inner_step(position: Any) -> Any:
        time, state = position
        return time + 1, update(state, time, terminated=False, truncated=False, valid=True)

    @one_kernel
    def up_to_stop(position: Any) -> Any:
        return lax.while_loop(lambda position: ~row(stops, position[0]), inner_step, position)

    def segment(position: Any) -> Any:
        time, state = up_to_stop(position[:2])
        state = one_kernel(update)(state, time)
        return time + 1, state, at_stop(time, state, position[2])

    @one_kernel
    def all_segments(position: Any) -> Any:
        return lax.while_loop(lambda position: position[0] < length, segment, position)

    return all_segments((jnp.int32(0), state, carry))[1:]


def spread_state(task: Task, state: Any, step: Transition, lanes: Any = None) -> Any:
    """One run's `state` with lane axes: all of `lanes`, or only those where it comes to differ."""
    rank = task.hyper.gamma.ndim
    state, step = shared((state, step), rank)
    if lanes is not None:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, x.shape[: x.ndim - rank] + lanes), state)
    while rank:
        moved = jax.eval_shape(in_lanes(Task.update, rank), task, state, step)
        grown = jax.tree.map(
            lambda old, new: jnp.broadcast_to(old, jnp.broadcast_shapes(old.shape, new.shape)),
            state,
            moved,
        )
        if jax.tree.map(jnp.shape, grown) == jax.tree.map(jnp.shape, state):
            break
        state = grown
    return state
