"""The CPU's learning kernel: it folds a block of steps into the runs of some settings."""

from typing import Any, NamedTuple

import jax

from dualtd_jax.run.kernels.block import step_at
from dualtd_jax.run.kernels.bundles import Bundles, first_lanes
from dualtd_jax.run.kernels.cache import once_per_structure
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.run.kernels.run import Run
from dualtd_jax.run.kernels.walker import Shared
from dualtd_jax.run.task import Task
from dualtd_jax.translator import native
from dualtd_jax.translator.arithmetic import larger, smaller
from dualtd_jax.translator.code import INT32, INT64, Value
from dualtd_jax.translator.llvm import Assembly


class Arguments(NamedTuple):
    shared: Shared
    cursor: Any  # the sampler's
    block: Any
    bundle_count: Any
    rows: Any  # (bundles, settings): each setting's first row of the outputs


@once_per_structure
def compiled(shapes: Arguments, layout: Layout) -> native.Function:
    code = Assembly(native.vector_bytes(), layout.settings * layout.seeds)
    arguments = code.parameters(shapes)
    count = code.convert(code.load(arguments.cursor.count), INT32)
    bundles = code.load(arguments.bundle_count)

    with code.loop(0, count, layout.seeds * layout.turns) as first, code.loop(0, bundles) as bundle:
        if layout.turns == 1:
            _Lanes(code, arguments, layout, bundle, first, count).take_block()
        else:
            stop, longest = smaller(first + layout.turns, count), code.variable(code.constant(0))
            with code.loop(first, stop) as seed:
                length = code.load(arguments.block.length, (seed,))
                code.store(longest, (), larger(code.load(longest), length))
            with code.loop(0, code.load(longest)) as time, code.loop(first, stop) as seed:
                _Lanes(code, arguments, layout, bundle, seed, count).take_step(time)
    return native.Function(code, arguments)


class _Lanes:
    """Writes the runs of one bundle, for the seeds from `first` on that share a vector."""

    def __init__(
        self,
        code: Assembly,
        arguments: Arguments,
        layout: Layout,
        bundle: Value,
        first: Value,
        count: Value,
    ) -> None:
        self.code, self.arguments, cursor = code, arguments, arguments.cursor
        # Spare lanes repeat the last run, and so store the same results again.
        seed = smaller(code.value(first_lanes(layout.seeds) + first), count - 1)
        block = jax.tree.map(lambda field: field.at(seed), arguments.block)
        shared, among_all = arguments.shared, code.load(cursor.first) + code.convert(seed, INT64)
        self.run = Run(
            code,
            first // layout.seeds * code.load(arguments.bundle_count) + bundle,
            _task(shared.bundles, layout, bundle),
            shared.start,
            shared.keys.at(among_all),
            (shared.sampler, block),
            step_at,
            shared.outputs,
            in_registers=layout.turns == 1,
        )
        self.row = code.load(arguments.rows, (bundle, first_lanes(layout.settings))) + among_all
        self.length = code.load(block.length)
        self.fresh, self.finished = code.load(cursor.clock) <= 0, code.load(cursor.unfinished) <= 0

    def take_block(self) -> None:
        self._begin_if(self.fresh)
        with self.code.when(~self.fresh):
            self.run.resume()
        self.run.advance(self.length, self._record)
        self.run.pause()
        self._end_if(self.finished)

    def take_step(self, time: Value) -> None:
        def after_event() -> None:
            self._record(time)
            self._end_if(time + 1 >= self.length)  # A run's last step has a record.

        self._begin_if(self.fresh & (time <= 0))
        with self.code.when(time < self.length):
            self.run.take(time, after_event)

    def _begin_if(self, condition: Value) -> None:
        with self.code.when(condition, rare=True):
            self.run.begin(self.row)

    def _record(self, time: Value) -> None:
        self.run.record(time, self.row, self.code.load(self.arguments.shared.limits.records))

    def _end_if(self, condition: Value) -> None:
        with self.code.when(condition, rare=True):
            self.run.end(self.row)


def _task(bundles: Bundles, layout: Layout, bundle: Value) -> Task:
    """γ and λ fill only the lanes that differ, and so does whatever follows from them alone."""
    task = bundles.task_at(bundle, first_lanes(layout.settings))
    hyper = bundles.task_at(bundle, first_lanes(layout.settings // layout.repeats)).hyper
    narrow = {"gamma": hyper.gamma, "lam": hyper.lam}
    return task._replace(hyper=hyper.unchecked(**vars(task.hyper) | narrow))
