"""Runs as plain `lax.scan`, which works on any device and under any transformation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core.xla import any_in_batch, default_device, on_cpu
from dualtd_jax.problems import Problem
from dualtd_jax.run.acting import acts
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.divergence import Reading
from dualtd_jax.run.monitor import Monitor
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources import stream, walk
from dualtd_jax.sources.budget import Budget

_MOST_SEEDS = {"cpu": 32, "device": 1024}
_LIMITS = {"cpu": Limit(2**26, 1e9), "device": Limit(2**30, 1e11)}


def fold(
    problem: Problem,
    task: Task,
    state: Any,
    readings: Reading,
    block: stream.Block,
    scan: Callable[..., Any] = lax.scan,
) -> Any:
    """One run's state and readings, (records,), after its row of a block."""
    valid = jnp.arange(len(block.codes), dtype=jnp.int32) < block.length
    due = walk.is_due(block.codes)

    def step(state: Any, inputs: Any) -> tuple[Any, Reading]:
        code, valid, due = inputs
        state = task.update(state, walk.decode(problem, code)._replace(valid=valid))
        return state, _reading_if(due, task, state)

    state, found = scan(step, state, (block.codes, valid, due))
    return state, _recorded(readings, block.first_record, due, found)


def act(
    problem: Problem,
    task: Task,
    clock: walk.Clock,
    budget: Budget,
    position: walk.Position,
    state: Any,
    readings: Reading,
    scan: Callable[..., Any] = lax.scan,
) -> Any:
    """An actor's position, steps taken, state and readings after the block with this clock."""

    def step(carry: Any, drawn: Any) -> Any:
        (position, state), (low, words) = carry, drawn
        valid, now = position.records < budget.records, (clock[0], low)
        outcome = walk.draw(problem, position, words[:2], state.action)
        move = walk.move(problem, position, low, outcome)
        eventful = any_in_batch(move.eventful)
        position, code = lax.cond(
            eventful,
            lambda: walk.settle(problem, budget.limits, position, move, now)[:2],
            lambda: (position._replace(state=move.next_state), outcome),
        )
        taken = walk.decode(problem, code)._replace(next_action=words[2:], valid=valid)
        state = task.update(state, taken)
        first = lax.cond(
            eventful, lambda: task.arrived(state, position, now).action, lambda: state.action
        )
        state = state._replace(action=jnp.where(move.ended, first, state.action))
        due = walk.is_due(code)
        return (position, state), (valid, due, _reading_if(due, task, state))

    drawn = clock[1], walk.all_words(True, position.key, clock)
    (after, state), (valid, due, found) = scan(step, (position, state), drawn)
    return (
        after,
        valid.sum(dtype=jnp.int32),
        state,
        _recorded(readings, position.records, due, found),
    )


def in_stretches(step: Callable[..., Any], carry: Any, inputs: Any) -> Any:
    """`lax.scan` over n steps, for a gradient that keeps about 2√n states and not n."""
    count = len(jax.tree.leaves(inputs)[0])
    size = 2 ** (count.bit_length() // 2)
    whole, kept = count - count % size, partial(jax.checkpoint, prevent_cse=False)
    stretch = partial(lax.scan, kept(step))
    parts = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), inputs)
    carry, found = lax.scan(kept(stretch), carry, parts)
    found = jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), found)
    if whole < count:
        carry, rest = stretch(carry, jax.tree.map(lambda x: x[whole:], inputs))
        found = jax.tree.map(jnp.append, found, rest)
    return carry, found


def no_readings(shape: tuple[int, ...]) -> Reading:
    return Reading(jnp.zeros(shape), jnp.zeros(shape, bool))


def _reading_if(due: jax.Array, task: Task, state: Any) -> Reading:
    def measured() -> Reading:
        reading = task.reading(state)
        return reading._replace(error=reading.error.astype(float))

    return lax.cond(any_in_batch(due), measured, lambda: no_readings(()))


def _recorded(readings: Reading, first: jax.Array, due: jax.Array, found: Reading) -> Reading:
    slots = jnp.where(due, first + jnp.cumsum(due, dtype=jnp.int32) - 1, len(readings.error))
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), readings, found)


def cut(batch: Batch, whole: Tile, records: int, workers: int, steps: float = 0) -> Iterator[Tile]:
    """Tiles of one shape, so that one program runs them all."""
    kind = "cpu" if on_cpu() else "device"
    numbers = sum((leaf.size for leaf in jax.tree.leaves(batch.start)), records)
    fitting = _LIMITS[kind].runs(batch, batch.dtype.itemsize * numbers, steps)
    return whole.split(fitting, _MOST_SEEDS[kind], workers)


def fill(problem: Problem, batch: Batch, collector: Collector) -> None:
    """Run the whole batch for all of the collector's seeds, tile by tile."""
    whole = Tile(np.arange(len(batch.places)), np.arange(len(collector.keys)))
    for tile in cut(batch, whole, collector.budget.records, 1):
        run(problem, batch.part(tile.places), tile.seeds, collector, Monitor())


def run(
    problem: Problem, batch: Batch, seeds: np.ndarray, collector: Collector, monitor: Monitor
) -> None:
    budget, runs, recorded = collector.budget, (len(batch.places), len(seeds)), 0
    updates = np.zeros(runs, np.int64)
    with batch.precision():
        problem, task = jax.device_put((problem, batch.task))
        start = jax.device_put(batch.start, default_device())
        position, scale, initial_error, *carry = _start(
            problem, task, start, collector.keys[seeds], budget
        )
        task = task.with_scale(scale)
        position, carry, updates = monitor.resumed("scan", (position, carry, updates))
        while recorded < updates.size * budget.records:
            position, lengths, *carry = _advance(problem, task, position, *carry, budget)
            updates += np.asarray(lengths)
            total = int(np.broadcast_to(position.position.records, runs).sum())
            monitor.report(total - recorded)
            monitor.keep((position, carry, updates))
            recorded = total
        errors, rows = _marked(carry[1]), collector.rows(batch.places)[:, None] + seeds
        if collector.weights.shape[1]:
            collector.keep_weights(rows, _final_weights(task, carry[0]))
        if collector.actions.size:
            collector.actions[rows] = _greedy_actions(task, carry[0])
    collector.errors[rows] = errors
    collector.initial_error[rows] = np.reshape(initial_error, (-1, 1))
    collector.count_updates(rows, updates)


_marked = jax.jit(Reading.marked)
_final_weights = jax.jit(jax.vmap(jax.vmap(Task.final_weights, (None, 0)), (None, 0)))


@jax.jit
def _greedy_actions(task: Task, states: Any) -> jax.Array:
    return over_settings(lambda task, states: jax.vmap(task.greedy_actions)(states), task, states)


def over_settings(function: Any, task: Task, *args: Any) -> Any:
    """`function(task, *args)` for each setting, which is the first axis of `args` and results."""
    axes = task.map_settings(lambda x: -1 if x.shape[-1] > 1 else None)._replace(learner=None)
    squeezed = task.map_settings(lambda x: x if x.shape[-1] > 1 else x[..., 0])
    return jax.vmap(function, (axes, *[0] * len(args)), axis_size=task.settings)(squeezed, *args)


@partial(jax.jit, static_argnames="budget")
def _start(problem: Problem, task: Task, state: Any, keys: jax.Array, budget: Budget) -> Any:
    scale, initial_error = over_settings(lambda task: task.begin(state), task)
    runs = task.settings, len(keys)
    states = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*runs, *leaf.shape)), state)
    drawn = stream.start(problem, keys, budget)
    if acts(task.learner):
        positions = jax.tree.map(lambda x: jnp.broadcast_to(x, runs), drawn.position)
        arrive = jax.vmap(partial(Task.arrived, clock=None), (None, 0, 0))
        states = over_settings(arrive, task, states, positions)
        drawn = drawn._replace(position=positions)
    return drawn, scale, initial_error, states, no_readings((*runs, budget.records))


@partial(jax.jit, static_argnames="budget", donate_argnames=("states", "readings"))
def _advance(
    problem: Problem,
    task: Task,
    position: stream.Stream,
    states: Any,
    readings: Reading,
    budget: Budget,
) -> Any:
    if acts(task.learner):
        clock = stream.block_clock(position.blocks, budget)

        def each_seed(task: Task, *carry: Any) -> Any:
            return jax.vmap(partial(act, problem, task, clock, budget))(*carry)

        after, *rest = over_settings(each_seed, task, position.position, states, readings)
        return stream.Stream(after, position.blocks + 1), *rest
    position, block = stream.next_block(problem, position, budget)

    def over_seeds(task: Task, states: Any, readings: Reading) -> Any:
        return jax.vmap(partial(fold, problem, task))(states, readings, block)

    return position, block.length, *over_settings(over_seeds, task, states, readings)
