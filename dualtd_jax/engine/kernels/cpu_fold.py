"""The CPU's learning kernel: it folds a block of steps into the runs of some settings."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.kernels import cpu_walk
from dualtd_jax.engine.kernels.cache import once_per_structure
from dualtd_jax.engine.kernels.run import Run
from dualtd_jax.engine.kernels.tiles import Tiles
from dualtd_jax.translator import native
from dualtd_jax.translator.arithmetic import smaller
from dualtd_jax.translator.code import INT32, INT64, Ramp
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign


class Layout(NamedTuple):
    """How many runs share a vector. With one, vectors lie along the weights."""

    settings: int = 1
    seeds: int = 1

    @classmethod
    def best_for(cls, batch: Batch, seeds: int) -> "Layout":
        """For groups of this many seeds. The constants come from timing every layout."""
        shape, settings = np.shape(batch.start.weights), len(batch.places)
        vector = native.vector_bytes() // batch.dtype.itemsize
        linear = batch.task.learner.feature_table() is not None
        touched = 1 if batch.task.hyper.traceless and not linear else math.prod(shape)
        if len(shape) > 1 or touched > 384:  # lanes of that many weights would not stay in cache
            return cls()
        if linear and settings <= 2 and touched <= 16 and seeds >= 4:
            return cls(seeds=min(_power_of_two(seeds), vector))
        # With few weights, two vectors fit in registers, and each fills the other's waits.
        lanes = min(_power_of_two(settings), vector * (2 if touched <= 8 else 1))
        in_lanes = math.ceil(settings / lanes) * (6 + 1.25 * touched)
        alone = settings * (9 + 1.35 * touched / vector)
        return cls(lanes) if in_lanes < alone else cls()


def _power_of_two(least: int) -> int:
    return 2 ** (least - 1).bit_length()


class Arguments(NamedTuple):
    problem: Any
    limits: Any
    cursor: Any
    block: Any
    start: Any
    tiles: Any
    tile_count: Any
    rows: Any  # (tiles, settings): where each setting's results begin
    errors: Any  # flat
    initial_error: Any  # or None, to take the task's scale as it is
    states: Any  # the last state of each run, or None


@once_per_structure
def compiled(shapes: Arguments, layout: Layout) -> native.Function:
    code = Assembly(native.vector_bytes(), math.prod(layout))
    arguments = code.parameters(shapes)
    cursor, tiles = arguments.cursor, code.load(arguments.tile_count)
    count = code.convert(code.load(cursor.count), INT32)
    fresh = code.load(cursor.clock) <= 0

    with code.loop(0, count, layout.seeds) as first, code.loop(0, tiles) as tile:
        # Spare lanes repeat the last run, and so store the same results again.
        seed = smaller(code.value(_lanes(layout.seeds) + first), count - 1)
        task = Tiles.task_at(arguments.tiles, tile, _lanes(layout.settings))
        block = jax.tree.map(lambda field: field.at(seed), arguments.block)
        source, slot = (arguments.problem, block), first // layout.seeds * tiles + tile
        whole = arguments.states is not None
        run = Run(code, slot, task, arguments.start, source, cpu_walk.step_at, whole)

        among_all = code.load(cursor.first) + code.convert(seed, INT64)
        row = code.load(arguments.rows, (tile, _lanes(layout.settings))) + among_all
        with code.when(fresh):
            if error := run.begin(measure=arguments.initial_error is not None):
                code.store(arguments.initial_error, (row,), error)
        with code.when(~fresh):
            run.resume()
        first_error = row * code.convert(code.load(arguments.limits.records), INT64)
        run.advance(
            code.load(block.length), lambda time: run.record(time, arguments.errors, first_error)
        )
        run.pause()
        if whole:
            with code.when(code.load(cursor.unfinished) <= 0):
                assign(code, jax.tree.map(lambda x: x.at(row), arguments.states), run.state)
    return native.Function(code, arguments)


def _lanes(count: int) -> Ramp | int:
    return Ramp(0, count) if count > 1 else 0
