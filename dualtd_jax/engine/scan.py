"""Runs as plain `lax.scan`, which works on any device and under any transformation."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.collector import Collector
from dualtd_jax.engine.monitor import Monitor
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.tiling import Limit, Tile
from dualtd_jax.problems import Problem
from dualtd_jax.sampling import stream, walk
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.xla import any_in_batch, default_device, on_cpu

_MOST_SEEDS = {"cpu": 32, "device": 1024}
_LIMITS = {"cpu": Limit(2**26, 1e9), "device": Limit(2**30, 1e11)}


def fold(problem: Problem, task: Task, state: Any, errors: jax.Array, block: stream.Block) -> Any:
    """One run's state and errors, (records,), after its row of a block."""
    valid = jnp.arange(len(block.codes), dtype=jnp.int32) < block.length
    due = walk.is_due(block.codes)

    def step(state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        code, valid, due = inputs
        state = task.update(state, walk.decode(problem, code)._replace(valid=valid))
        measured = lambda: task.error(state).astype(errors.dtype)  # noqa: E731
        return state, lax.cond(any_in_batch(due), measured, lambda: jnp.zeros((), errors.dtype))

    state, found = lax.scan(step, state, (block.codes, valid, due))
    slots = jnp.where(due, block.first_record + jnp.cumsum(due, dtype=jnp.int32) - 1, len(errors))
    return state, errors.at[slots].set(found, mode="drop")


def stay_diverged(errors: jax.Array) -> jax.Array:
    """One run's errors, with +inf from the first one on."""
    return jnp.where(lax.cummax(jnp.isinf(errors).astype(jnp.int32)) > 0, jnp.inf, errors)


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
    budget, updates, recorded = collector.budget, np.zeros(len(seeds), np.int64), 0
    with batch.precision():
        problem, task = jax.device_put((problem, batch.task))
        start = jax.device_put(batch.start, default_device())
        position, scale, initial_error, *carry = _start(
            problem, task, start, collector.keys[seeds], budget
        )
        task = task.with_scale(scale)
        position, carry, updates = monitor.resumed("scan", (position, carry, updates))
        while recorded < len(seeds) * budget.records:
            position, lengths, *carry = _advance(problem, task, position, *carry, budget)
            updates += np.asarray(lengths)
            total = int(np.asarray(position.position.records).sum())
            monitor.report(len(batch.places) * (total - recorded))
            monitor.keep((position, carry, updates))
            recorded = total
        errors, rows = _stay_diverged(carry[1]), collector.rows(batch.places)[:, None] + seeds
        if collector.weights.shape[1]:
            collector.keep_weights(rows, _final_weights(task, carry[0]))
    collector.errors[rows] = errors
    collector.initial_error[rows] = np.reshape(initial_error, (-1, 1))
    collector.updates[seeds] = updates


_stay_diverged = jax.jit(jax.vmap(jax.vmap(stay_diverged)))
_final_weights = jax.jit(jax.vmap(jax.vmap(Task.final_weights, (None, 0)), (None, 0)))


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
    errors = jnp.zeros((*runs, budget.records))
    return stream.start(problem, keys, budget), scale, initial_error, states, errors


@partial(jax.jit, static_argnames="budget", donate_argnames=("states", "errors"))
def _advance(
    problem: Problem, task: Task, position: stream.Stream, states: Any, errors: Any, budget: Budget
) -> Any:
    position, block = stream.next_block(problem, position, budget)

    def over_seeds(task: Task, states: Any, errors: jax.Array) -> Any:
        return jax.vmap(partial(fold, problem, task))(states, errors, block)

    return position, block.length, *over_settings(over_seeds, task, states, errors)
