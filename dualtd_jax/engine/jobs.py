"""Jobs: some seeds and some tiles, advanced block by block on one thread."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.engine.fold import by_scan, by_segments, spread_state
from dualtd_jax.engine.lanes import in_lanes, vmap_lanes
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.tiles import Tile
from dualtd_jax.problems import Problem
from dualtd_jax.pytrees import in_current_precision
from dualtd_jax.sampling import stream
from dualtd_jax.sampling.bits import key_words
from dualtd_jax.sampling.budget import Budget

_MOST_SEEDS = {"cpu": 32, "device": 1024}
_JOB_BYTES = {"cpu": 2**26, "device": 2**30}


class Job(NamedTuple):
    tiles: list[Tile]
    seeds: slice
    width: int  # seeds with padding, so that all of a sweep's jobs share their compilations


class Finished(NamedTuple):
    """A tile's results for a job's seeds."""

    tile: Tile
    errors: np.ndarray  # (seeds, records, *lanes)
    initial_error: np.ndarray  # broadcasts to the lanes
    updates: np.ndarray  # (seeds,)


def plan(tiles: list[Tile], seeds: int, workers: int, cpu: bool) -> list[Job]:
    """Jobs of equal width that fit in memory, enough to keep every worker busy."""
    kind = "cpu" if cpu else "device"
    fitting = _JOB_BYTES[kind] // max(tile.bytes_per_seed for tile in tiles)
    rounds = math.ceil(seeds / np.clip(fitting, 1, _MOST_SEEDS[kind]) / workers)
    width = math.ceil(seeds / (rounds * workers))
    starts = range(0, seeds, width)

    most_tiles = math.ceil(len(tiles) / math.ceil(workers / len(starts)))
    groups: list[list[Tile]] = [[]]
    used = 0
    for tile in tiles:
        used += tile.bytes_per_seed * width
        if groups[-1] and (used > _JOB_BYTES[kind] or len(groups[-1]) == most_tiles):
            groups.append([])
            used = tile.bytes_per_seed * width
        groups[-1].append(tile)
    # Neighbouring jobs take their tiles in opposite orders, and so compile different ones first.
    return [
        Job(group[:: (-1) ** turn], slice(start, start + width), width)
        for group in groups
        for turn, start in enumerate(starts)
    ]


def run(
    job: Job,
    problems: dict[Any, Problem],
    seeds: np.ndarray,
    budget: Budget,
    cpu: bool,
    report: Callable[[int], None],
) -> Iterator[Finished]:
    """Run a job. `problems` has the problem in each precision; `report` is told of new records."""
    seeds = seeds[job.seeds]
    runs = sum(int((tile.places >= 0).sum()) for tile in job.tiles)
    walked = next(iter(problems.values()))  # the walk is in integers, so any precision will do
    chains = job.width + (-job.width % 8 if cpu and job.width > 4 else 0)  # whole vectors
    padded = np.resize(seeds, chains).astype(np.uint32)
    with _precision(walked.initial.dtype):
        position = _start_streams(walked, padded, len(seeds), budget)

    tasks, carries, initial_errors = [], [], []
    for tile in job.tiles:
        with _precision(tile.dtype):
            task = jax.device_put(tile.task)
            scale, initial_error, *carry = _start(
                problems[tile.dtype], task, job.width, budget, cpu
            )
        tasks.append(task.with_scale(scale))
        carries.append(carry)
        initial_errors.append(initial_error)

    updates, recorded = np.zeros(len(seeds), np.int64), 0
    while recorded < len(seeds) * budget.records:
        with _precision(walked.initial.dtype):
            position, block = _next_block(walked, position, budget, cpu)
        for i, tile in enumerate(job.tiles):
            with _precision(tile.dtype):
                carry = _advance(problems[tile.dtype], budget, tasks[i], *carries[i], block, cpu)
            carries[i] = jax.block_until_ready(carry)  # one core per job
        updates += np.asarray(block.length)[: len(seeds)]
        total = int(np.asarray(position.records)[: len(seeds)].sum())
        report(runs * (total - recorded))
        recorded = total

    for tile, (_, errors), initial_error in zip(job.tiles, carries, initial_errors, strict=True):
        yield Finished(tile, np.asarray(errors)[: len(seeds)], np.asarray(initial_error), updates)


def place(problem: Problem, dtypes: set[Any]) -> dict[Any, Problem]:
    """The problem on the device, in each of these precisions."""
    placed = {}
    for dtype in sorted(dtypes, key=str):
        with _precision(dtype):
            placed[dtype] = jax.device_put(problem)
    return placed


def _precision(dtype: Any) -> Any:
    return jax.enable_x64(dtype == np.float64)


_CPU_OPTIONS = {
    # The jobs already fill the cores, and a part of an operation would wait behind another's loop.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
}
_jit = partial(jax.jit, compiler_options=_CPU_OPTIONS)
_next_block = _jit(stream.next_block, static_argnums=(2, 3))


@partial(jax.jit, static_argnums=3)
def _start_streams(problem: Problem, seeds: jax.Array, used: int, budget: Budget) -> stream.Stream:
    keys = jax.vmap(lambda seed: key_words(jax.random.key(seed)))(seeds)
    position = stream.start(problem, keys, budget)
    padding = jnp.arange(len(seeds)) >= used
    return position._replace(records=jnp.where(padding, budget.records, position.records))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _start(problem: Problem, task: Task, width: int, budget: Budget, cpu: bool) -> tuple[Any, ...]:
    lanes = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(task.hyper)))
    learner = jax.tree.map(lambda x: x.reshape(x.shape[: x.ndim - len(lanes)]), task.learner)
    state = jax.tree.map(in_current_precision, learner.uncompensated(learner.init()))
    state = spread_state(task, state, stream.decode(problem, jnp.int32(0)), None if cpu else lanes)
    scale, initial_error = (in_lanes if cpu else vmap_lanes)(Task.begin, len(lanes))(task, state)
    states = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (width, *leaf.shape)), state)
    return scale, initial_error, states, jnp.zeros((width, budget.records, *lanes))


@partial(_jit, static_argnums=(1, 6), donate_argnums=(3, 4))
def _advance(
    problem: Problem,
    budget: Budget,
    task: Task,
    states: Any,
    errors: jax.Array,
    block: stream.Block,
    cpu: bool,
) -> tuple[Any, jax.Array]:
    if cpu:
        return by_segments(problem, budget, task, states, errors, block)

    def one_seed(state: Any, errors: jax.Array, block: stream.Block) -> Any:
        fold = vmap_lanes(partial(by_scan, problem, budget, block=block), task.hyper.gamma.ndim)
        return fold(task, state, errors)

    return jax.vmap(one_seed)(states, errors, block)
