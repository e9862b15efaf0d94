"""Runs as plain `lax.scan`, which works on any device and under any transformation."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.threads import Job, Report
from dualtd_jax.problems import Problem
from dualtd_jax.results.collector import Collector
from dualtd_jax.sampling import stream, walk
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.xla import any_in_batch, on_cpu

_MOST_SEEDS = {"cpu": 32, "device": 1024}
_JOB_BYTES = {"cpu": 2**26, "device": 2**30}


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


def jobs(problem: Problem, batch: Batch, collector: Collector, workers: int) -> Iterator[Job]:
    """Jobs of one shape that fit in memory, enough to keep every worker busy."""
    kind, seeds, settings = "cpu" if on_cpu() else "device", len(collector.keys), len(batch.places)
    sizes = [leaf.size for leaf in jax.tree.leaves(batch.start)]
    fitting = max(
        _JOB_BYTES[kind] // (batch.dtype.itemsize * sum(sizes, collector.budget.records)), 1
    )
    depth = _even_share(settings, fitting, 1 if seeds >= workers else workers)
    width = _even_share(seeds, min(fitting // depth, _MOST_SEEDS[kind]), workers)
    with batch.precision():
        problem = jax.device_put(problem)
    for first_setting in range(0, settings, depth):
        part = batch.part(_padded(first_setting, depth, settings))
        for first_seed in range(0, seeds, width):
            new_runs = min(depth, settings - first_setting), min(width, seeds - first_seed)
            chosen = _padded(first_seed, width, seeds)
            yield partial(_run, problem, part, chosen, new_runs, collector)


def _even_share(total: int, most: int, parts: int) -> int:
    return math.ceil(total / (parts * math.ceil(total / (parts * most))))


def _padded(first: int, count: int, total: int) -> np.ndarray:
    """Padding repeats the last run, and so stores the same results again."""
    return np.minimum(np.arange(first, first + count), total - 1)


def _run(
    problem: Problem,
    batch: Batch,
    seeds: np.ndarray,
    unpadded: tuple[int, int],
    collector: Collector,
    report: Report,
) -> None:
    budget, updates, recorded = collector.budget, np.zeros(len(seeds), np.int64), 0
    with batch.precision():
        task = jax.device_put(batch.task)
        position, scale, initial_error, *carry = _start(
            problem, task, batch.start, collector.keys[seeds], budget
        )
        task = task.with_scale(scale)
        while recorded < unpadded[1] * budget.records:
            position, lengths, *carry = _advance(problem, task, position, *carry, budget)
            updates += np.asarray(lengths)
            total = int(np.asarray(position.position.records)[: unpadded[1]].sum())
            report(unpadded[0] * (total - recorded))
            recorded = total
        errors = _stay_diverged(carry[1])
    rows = collector.rows(batch.places)[:, None] + seeds
    collector.errors[rows], collector.initial_error[rows] = (
        errors,
        np.reshape(initial_error, (-1, 1)),
    )
    collector.updates[seeds] = updates


_stay_diverged = jax.jit(jax.vmap(jax.vmap(stay_diverged)))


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
