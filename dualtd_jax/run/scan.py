"""Runs as plain `lax.scan`, which works on any device and under any transformation.

The functions here are for one run, and `vmap` makes them many.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag, Index, PyTree
from dualtd_jax.core.xla import any_in_batch
from dualtd_jax.run.task import RunState, Step, Task
from dualtd_jax.sources import stream, walk
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Sampler

Scan = Callable[..., tuple[PyTree, PyTree]]


class Progress(NamedTuple):
    """Where a run stands between two blocks of steps."""

    position: walk.Position
    block_length: jax.Array  # the steps that it took in the last block
    state: RunState
    series: dict[str, jax.Array]  # by name, (records, ...)


def begin(
    sampler: Sampler, budget: Budget, task: Task, state: RunState, key: jax.Array
) -> Progress:
    position = walk.start(sampler, budget.limits, key)
    if task.acts:
        state = task.begin_episode(
            state, sampler.observe(position.world), walk.first_action_bits(position, None)
        )
    entries = jax.eval_shape(task.record, state)[1]
    series = jax.tree.map(lambda x: jnp.zeros((budget.records, *x.shape)), entries)
    return Progress(position, jnp.int32(0), state, series)


def advance(
    sampler: Sampler,
    budget: Budget,
    task: Task,
    block: jax.Array,
    progress: Progress,
    scan: Scan = lax.scan,
) -> Progress:
    """The run after the block of steps that has this number."""
    position, _, state, series = progress
    clock, first = stream.block_clock(block, budget), state.watch.records
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape[1:]), series)

    def take(state: RunState, step: Step) -> tuple[RunState, PyTree]:
        state = task.step(state, step)
        # Only the small parts pass through the `cond`, or XLA would copy the weights at each step.
        small = state._replace(learned=None, cache=None)

        def record() -> tuple[RunState, PyTree]:
            after, entries = task.record(state, step.due)
            return after._replace(learned=None, cache=None), entries

        small, entries = lax.cond(any_in_batch(step.due), record, lambda: (small, blank))
        return small._replace(learned=state.learned, cache=state.cache), entries

    def follow(state: RunState, given: tuple[walk.Drawn, jax.Array]) -> tuple[RunState, PyTree]:
        return take(state, as_step(sampler, *given))

    def act(carry: tuple[walk.Position, RunState], given: PyTree) -> PyTree:
        (position, state), (low, bits) = carry, given
        valid, now = position.records < budget.records, (clock[0], low)
        after, drawn = walk.advance(
            sampler, budget.limits, position, now, bits[:2], state.choice.action
        )
        state, entries = take(state, as_step(sampler, drawn, valid)._replace(bits=bits[2:]))

        def first_choice() -> PyTree:
            arrival = sampler.observe(after.world), walk.first_action_bits(after, now)
            first = task.begin_episode(state, *arrival).choice
            return jax.tree.map(partial(jnp.where, drawn.ended), first, state.choice)

        choice = lax.cond(any_in_batch(drawn.ended), first_choice, lambda: state.choice)
        return (after, state._replace(choice=choice)), (drawn.due, valid, entries)

    if task.acts:
        given = clock[1], walk.step_bits(position.key, clock, acts=True)
        (position, state), (due, valid, entries) = scan(act, (position, state), given)
    else:  # The trajectory does not depend on the learner, so under `vmap` settings share it.
        position, drawn, valid = stream.next_block(sampler, budget, position, block)
        (state, entries), due = scan(follow, state, (drawn, valid)), drawn.due

    slots = jnp.where(due, first + jnp.cumsum(due, dtype=jnp.int32) - 1, budget.records)
    series = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), series, entries)
    return Progress(position, valid.sum(dtype=jnp.int32), state, series)


def as_step(sampler: Sampler, drawn: walk.Drawn, valid: Flag = True) -> Step:
    return Step(drawn.transition(sampler, valid), drawn.due & valid, drawn.ended | drawn.due)


def over_log(
    task: Task, learned: PyTree, steps: Transition, stop: Index, td_errors: bool = False
) -> tuple[PyTree, jax.Array | None]:
    """The learner's state after a log's steps before `stop` and, if asked, their TD errors."""
    leaves, structure = jax.tree.flatten(steps)

    def take(carry: tuple[PyTree, jax.Array], own: list[jax.Array | None]) -> PyTree:
        (learned, time), both = carry, zip(leaves, own, strict=True)
        step = jax.tree.unflatten(structure, (a if b is None else b for a, b in both))
        step = step._replace(valid=step.valid & (time < stop))
        error = task.td_error(learned, step) if td_errors else None
        return (task.update(learned, step), time + 1), error

    per_step = [leaf if leaf.ndim else None for leaf in leaves]
    (learned, _), errors = checkpointed_scan(take, (learned, jnp.int32(0)), per_step)
    return learned, errors


def checkpointed_scan(step: Scan, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan` over n steps, whose gradient keeps about 2√n states in place of n."""
    count = len(jax.tree.leaves(inputs)[0])
    size = 2 ** (count.bit_length() // 2)
    whole, kept = count - count % size, partial(jax.checkpoint, prevent_cse=False)
    stretch = partial(lax.scan, kept(step))
    parts = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), inputs)
    carry, found = lax.scan(kept(stretch), carry, parts)
    found = jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), found)
    if whole < count:
        carry, rest = stretch(carry, jax.tree.map(lambda x: x[whole:], inputs))
        found = jax.tree.map(partial(jnp.append, axis=0), found, rest)
    return carry, found


def over_settings(
    function: Callable[..., PyTree], task: Task, *args: PyTree, axes: PyTree = 0
) -> PyTree:
    """`function(task, *args)` for each of a batch's settings.

    `axes` says where the settings lie in the result and in each argument, as for `jax.vmap`.
    """
    task_axes = task.map_settings(lambda x: -1 if x.shape[-1] > 1 else None)._replace(learner=None)
    squeezed = task.map_settings(lambda x: x if x.shape[-1] > 1 else x[..., 0])
    in_axes = task_axes, *[axes] * len(args)
    return jax.vmap(function, in_axes, axes, axis_size=task.settings)(squeezed, *args)
