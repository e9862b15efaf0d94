"""The CPU's sampler: it draws a block of a problem's steps for a group of seeds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.problems.alias import AliasTable
from dualtd_jax.run.kernels.cache import once_per_structure
from dualtd_jax.sources import walk
from dualtd_jax.sources.samplers import ProblemSampler
from dualtd_jax.translator import native
from dualtd_jax.translator.arithmetic import smaller
from dualtd_jax.translator.code import INT32, INT64, Buffer, Value
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import Program, assign, call

MOST_SEEDS = 16  # in a group. One chain alone would wait on memory at every step
_CHUNK = 32  # steps whose random bits are made together
BLOCK = 2048 + _CHUNK  # with a power of two, the seeds' rows would compete for the same cache sets


class Cursor(NamedTuple):
    """Where a job stands among its seeds. Each field is one number."""

    first: Any  # the group's first seed
    count: Any  # its seeds; 0 once the job is done
    width: Any  # the most seeds that a group may have
    stop: Any  # the seed after the job's last
    unfinished: Any  # runs of the group
    clock: Any  # steps before this block
    recorded: Any  # by the whole job

    @classmethod
    def over(cls, seeds: range, width: int) -> "Cursor":
        return cls(*(np.array(x, INT64) for x in (seeds.start, 0, width, seeds.stop, 0, 0, 0)))


class Arguments(NamedTuple):
    sampler: Any
    limits: Any
    cursor: Any
    block: Any
    keys: Any  # (seeds, 2)
    updates: Any  # (seeds,)


@once_per_structure
def compiled(shapes: Arguments) -> native.Function:
    """The function that draws the next block, and moves on to the next group when one is done."""
    code = Assembly(native.vector_bytes())
    arguments = code.parameters(shapes)
    _Writer(code, arguments).write()
    return native.Function(code, arguments)


class _Writer:
    def __init__(self, code: Assembly, arguments: Arguments) -> None:
        self.code, self.arguments, self.cursor = code, arguments, arguments.cursor
        self.given = arguments.sampler, arguments.limits
        self.start = Program.trace(walk.start, *self.given, arguments.keys.at(0))
        self.positions = jax.tree.map(
            lambda x: code.lasting(code.constant(0), x.dtype, (MOST_SEEDS,), 1), self.start.results
        )
        self.bits = [code.temporary(np.dtype(np.uint32), (MOST_SEEDS, _CHUNK)) for _ in range(2)]
        self.drawn = code.temporary(INT32, (MOST_SEEDS,))

    def write(self) -> None:
        code, cursor = self.code, self.cursor
        self.add(cursor.clock, BLOCK)
        with code.when(code.load(cursor.unfinished) <= 0):
            self.next_group()
        count = code.convert(code.load(cursor.count), INT32)
        with code.loop(0, count) as seed:
            going = code.load(self.positions.records, (seed,)) < code.load(self.given[1].records)
            code.store(self.arguments.block.length, (seed,), code.convert(going, INT32) * BLOCK)

        with code.loop(0, BLOCK, _CHUNK) as first, code.when(code.load(cursor.unfinished) > 0):
            clock = code.load(cursor.clock) + code.convert(first, INT64)
            high, low = (code.convert(x, np.uint32) for x in (clock // 2**32, clock))
            with code.loop(0, count) as seed:
                bits = call(code, _bits, self.position(seed), high, low)
                assign(code, [buffer.at(seed) for buffer in self.bits], bits)
            with code.loop(0, _CHUNK) as turn:
                self.draw(count, turn)
                with code.loop(0, count) as seed:
                    self.step(seed, first + turn, (high, low + code.convert(turn, np.uint32)))

    def draw(self, count: Value, turn: Value) -> None:
        """Each seed's outcome, in stages, so that all their reads of memory wait together."""
        code, sampler = self.code, self.arguments.sampler
        problem, table = sampler.problem, sampler.problem.outcome_sampler
        with code.loop(0, count) as seed:
            given = self.position(seed).world, self.bits[0].at(seed).at(turn)
            cell = call(code, ProblemSampler.cell, sampler, *given)[()]
            code.store(self.drawn, (seed,), cell)
            code.prefetch(table.cells, cell)
        with code.loop(0, count) as seed:
            word = self.bits[1].at(seed).at(turn)
            outcome = call(code, AliasTable.item, table, self.drawn.at(seed), word)[()]
            code.store(self.drawn, (seed,), outcome)
            code.prefetch(problem.outcomes.next_state, outcome)
            code.prefetch(problem.outcomes.reward, outcome)

    def next_group(self) -> None:
        code, cursor = self.code, self.cursor
        first = code.load(cursor.first) + code.load(cursor.count)
        count = smaller(code.load(cursor.width), code.load(cursor.stop) - first)
        fresh = [cursor.first, cursor.count, cursor.unfinished, cursor.clock]
        assign(code, fresh, [first, count, count, 0])
        with code.loop(code.constant(0, INT64), count) as seed:
            key = self.arguments.keys.at(first + seed)
            assign(code, self.position(seed), self.start(code, *self.given, key))

    def step(self, seed: Value, time: Value, clock: walk.Clock) -> None:
        code, cursor, block = self.code, self.cursor, self.arguments.block
        sampler, position = self.arguments.sampler, self.position(seed)
        outcome = call(code, ProblemSampler.outcome, sampler, position.world, self.drawn.at(seed))
        move = call(code, walk.move, sampler, position, clock[1], outcome)
        transition = call(code, ProblemSampler.transition, sampler, outcome)
        integers, reals = (field.at(seed).at(time) for field in (block.integers, block.reals))
        numbers = block.reals_of(transition)
        places = [*map(integers.at, range(3)), *map(reals.at, range(len(numbers))), position.world]
        assign(code, places, [outcome, numbers, move.world])

        with code.when(move.eventful[()], rare=True):
            after, due, last = call(code, walk.settle, *self.given, position, move, clock)
            self.add(cursor.recorded, code.convert(due[()], INT64))
            flagged = call(code, walk.packed, outcome.number, move.ended, due)
            assign(code, [position, integers.at(0)], [after, flagged])
            with code.when(last[()], rare=True):
                code.store(block.length, (seed,), time + 1)
                steps = code.load(cursor.clock) + code.convert(time + 1, INT64)
                among_all = code.load(cursor.first) + code.convert(seed, INT64)
                code.store(self.arguments.updates, (among_all,), steps)
                self.add(cursor.unfinished, -1)

    def position(self, seed: Value) -> Any:
        return jax.tree.map(lambda field: field.at(seed), self.positions)

    def add(self, counter: Buffer, amount: Value | int) -> None:
        self.code.store(counter, (), self.code.load(counter) + amount)


def _bits(position: walk.Position, high: jax.Array, low: jax.Array) -> Any:
    return walk.step_bits(position.key, (high, low + jnp.arange(_CHUNK, dtype=jnp.uint32)))
