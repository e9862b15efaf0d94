"""The GPU's kernels. Each launch takes a block of steps, with the time loop inside.

Runs that share a trajectory take two: `sampling` fills a block for each seed, and `folding` learns
from it. Other runs take `acting`, which does both. No kernel's runs wait for each other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from dualtd_jax.core.types import PyTree
from dualtd_jax.run.kernels.block import Block, step_at
from dualtd_jax.run.kernels.cache import once_per_structure
from dualtd_jax.run.kernels.run import Run
from dualtd_jax.run.kernels.walker import Shared, Trajectory, Walker, halves
from dualtd_jax.run.task import Task
from dualtd_jax.sources import walk
from dualtd_jax.sources.budget import Limits
from dualtd_jax.sources.samplers import ProblemSampler
from dualtd_jax.translator.code import INT64, Buffer, Value
from dualtd_jax.translator.cuda import WARP, Source
from dualtd_jax.translator.cuda_warp import WarpSource
from dualtd_jax.translator.program import assign, call

BLOCK = 512


class Given(NamedTuple):
    """What a kernel only reads. Where seeds draw their own problems, several are side by side."""

    count: Any  # of the runs, or of the seeds that are sampled for
    limits: Any
    keys: Any
    samplers: Any  # along a first axis of draws
    draws: Any  # each seed's
    runs: Any = None  # each one's seed, batch, place among the bundles' lanes, and row
    starts: PyTree = None  # along a first axis of batches, like the bundles' shared arrays
    bundles: Any = None


class Progress(NamedTuple):
    """Of each trajectory."""

    steps: Any
    records: Any


class Arguments(NamedTuple):
    given: Given
    progress: Progress
    # By precision. Their steps are (warps of seeds, BLOCK, WARP), so that neighbours read together.
    blocks: Any = None
    outputs: Any = None


class Kernel:
    def __init__(
        self, code: Source, shapes: Arguments, write: Callable[[Source, Arguments], None]
    ) -> None:
        given, blocks = code.padded_parameters((shapes.given, shapes.blocks))
        progress, outputs = code.parameters((shapes.progress, shapes.outputs))
        self.code, self.parameters = code, Arguments(given, progress, blocks, outputs)
        with code.when(code.slot < code.load(given.count)):
            write(code, self.parameters)
        self.source = code.source()
        self.agrees: bool | None = None  # with the scan, once it has been tried


@once_per_structure
def sampling(shapes: Arguments) -> Kernel:
    return Kernel(Source(), shapes, _sample)


@once_per_structure
def learning(shapes: Arguments, by_warps: bool) -> Kernel:
    return Kernel(WarpSource() if by_warps else Source(), shapes, _fold if shapes.blocks else _act)


def _sample(code: Source, arguments: Arguments) -> None:
    given, seed = arguments.given, code.slot
    sampler, blocks = _sampler_of(code, given, seed), [_row(x, seed) for x in arguments.blocks]
    trajectory = Trajectory(code, sampler, given.limits, given.keys.at(seed), seed, True)

    def step(time: Value, bits: list[Value]) -> None:
        position, now = trajectory.position, code.convert(time % BLOCK, "int32")
        after, integers, transition = call(
            code, _sampled, sampler, given.limits, position, halves(time), tuple(bits)
        )
        places = [[*map(x.integers.at(now).at, range(3))] for x in blocks]
        for block, own in zip(blocks, places, strict=True):
            reals = block.reals_of(transition)
            own += map(block.reals.at(now).at, range(len(reals)))
        assign(code, [position, places], [after, [[integers, reals]] * len(blocks)])

    length = _walk(code, arguments, trajectory, step, acts=False)
    assign(code, [block.length for block in blocks], [length] * len(blocks))


def _sampled(
    sampler: ProblemSampler, limits: Limits, position: walk.Position, *when: PyTree
) -> PyTree:
    after, (outcome, *flags) = walk.advance(sampler, limits, position, *when)
    integers = walk.packed(outcome.number, *flags), *outcome[1:]
    return after, integers, sampler.transition(outcome)


def _fold(code: Source, arguments: Arguments) -> None:
    shared, task, seed, row = _run_of(code, arguments)
    block, records = _row(arguments.blocks[0], seed), code.load(shared.limits.records)
    length, steps = code.load(block.length), code.load(arguments.progress.steps, (seed,))
    with code.when(length > 0):
        steps_of_seed, learner = jax.tree.map(code.anchored, (block[1:], task.learner))
        task = task._replace(learner=learner)
        # The run's source is a block of one step, which is read whole before it is looked at.
        step = [code.temporary(x.dtype, (1, *x.shape[1:])) for x in block[1:]]
        source = shared.keys.at(seed), (shared.sampler, Block(length, *step)), step_at
        run = Run(code, code.slot, task, shared.start, *source, shared.outputs)
        now, is_first = code.constant(0), steps <= BLOCK
        with code.when(is_first):
            run.begin(row)
        with code.when(~is_first):
            run.resume()
        # A warp's runs may be of several seeds, and one loop keeps them at the same step.
        with code.loop(0, length) as time:
            assign(code, _at(step, now), _at(steps_of_seed, time))
            run.take(now, lambda: run.record(now, row, records))
        run.pause()
        with code.when(code.load(arguments.progress.records, (seed,)) >= records):
            assign(code, shared.outputs.updates.at(row), steps)
            run.end(row)


def _act(code: Source, arguments: Arguments) -> None:
    shared, task, seed, row = _run_of(code, arguments)
    walker = Walker(code, shared, task, shared.keys.at(seed), lambda: row, code.slot, True)
    _walk(code, arguments, walker, walker.step, task.acts)


def _walk(
    code: Source,
    arguments: Arguments,
    trajectory: Trajectory,
    step: Callable[[Value, list[Value]], None],
    acts: bool,
) -> Value:
    """Take a trajectory's next block of steps, and return how many it had."""
    progress, position = _at(arguments.progress, code.slot), trajectory.position
    first, records = code.load(progress.steps), code.load(arguments.given.limits.records)
    now, bits_at = code.variable(first), partial(walk.step_bits, acts=acts)
    with code.when(code.load(progress.records) < records):
        with code.when(first <= 0):
            trajectory.begin()
        with code.when(first > 0):
            trajectory.resume()
        ahead = [code.variable(x[()]) for x in call(code, bits_at, position.key, halves(first))]
        with code.forever() as leave_if:
            time, bits = code.load(now), [code.load(word) for word in ahead]
            leave_if((time >= first + BLOCK) | (code.load(position.records) >= records))
            code.store(now, (), time + 1)
            # Making the bits a step ahead fills the time that the thread waits on memory.
            assign(code, ahead, call(code, bits_at, position.key, halves(time + 1)))
            step(time, bits)
        trajectory.pause()
        assign(code, progress, [now, position.records])
    return code.load(now) - first


def _run_of(code: Source, arguments: Arguments) -> tuple[Shared, Task, Value, Value]:
    """What this slot's run reads, with its task, its seed and its row of the outputs."""
    given, lanes = arguments.given, code.slots_per_warp
    seed, batch, lane, row = (code.load(given.runs, (code.slot, i)) for i in range(4))
    bundles = given.bundles._replace(shared=_at(given.bundles.shared, batch))
    sampler, start = _sampler_of(code, given, seed), _at(given.starts, batch)
    shared = Shared(sampler, given.limits, start, bundles, given.keys, arguments.outputs)
    return shared, bundles.task_at(lane // lanes, lane % lanes), seed, code.convert(row, INT64)


def _sampler_of(code: Source, given: Given, seed: Value) -> Any:
    return _at(given.samplers, code.load(given.draws, (seed,)))


def _row(block: Block, seed: Value) -> Block:
    def of_seed(steps: Buffer) -> Buffer:
        return steps.at(seed // WARP).at(seed % WARP, 1)

    return Block(block.length.at(seed), of_seed(block.integers), of_seed(block.reals))


def _at(buffers: PyTree, index: Value) -> Any:
    return jax.tree.map(lambda buffer: buffer.at(index), buffers)
