"""The GPU's kernel: each thread samples and learns one run, with the time loop inside."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.kernels.run import Run, Step
from dualtd_jax.problems import Problem
from dualtd_jax.sampling import walk
from dualtd_jax.translator.code import INT32, INT64, Value
from dualtd_jax.translator.cuda import WARP, Source
from dualtd_jax.translator.program import Program, assign, call


class Arguments(NamedTuple):
    """Runs are numbered seed by seed, so that a warp's threads mostly share a trajectory."""

    problem: Any
    limits: Any
    start: Any
    bundles: Any
    keys: Any
    numbers: Any  # count of runs, count of settings, first step, and step to stop at
    errors: Any  # flat. This and the rest are for each of those runs
    initial_error: Any
    updates: Any
    records: Any


def write(code: Source, arguments: Arguments) -> None:
    thread = code.convert(code.thread, INT64)
    count, settings, clock, stop = (code.load(arguments.numbers, (i,)) for i in range(4))
    with code.when(thread < count):
        seed, setting = thread // settings, thread % settings
        task = arguments.bundles.task_at(setting // WARP, setting % WARP)
        given, key = (arguments.problem, arguments.limits), arguments.keys.at(seed)
        start = Program.trace(walk.start, *given, key)
        position = jax.tree.map(lambda x: code.temporary(x.dtype, ()), start.results)
        saved = jax.tree.map(lambda x: code.lasting(code.thread, x.dtype, (), 1), start.results)
        taken = code.temporary(INT32, ()), code.temporary(INT32, ())  # a step's code and state
        run = Run(code, code.thread, task, arguments.start, (given[0], *taken), _step_at, False)

        with code.when(clock <= 0):
            assign(code, position, start(code, *given, key))
            assign(code, arguments.initial_error.at(thread), run.begin(measure=True))
        with code.when(clock > 0):
            assign(code, position, saved)
            run.resume()

        records, now = code.load(arguments.limits.records), code.variable(clock)
        words = [code.variable(x[()]) for x in call(code, walk.words, position, _halves(clock))]
        with code.forever() as leave_if:
            time = code.load(now)
            leave_if((time >= stop) | (code.load(position.records) >= records))
            code.store(now, (), time + 1)
            outcome = call(code, walk.draw, given[0], position, words)
            move = call(code, walk.move, given[0], position, _halves(time)[1], outcome)
            # Made a step ahead, the words fill the time that the thread waits on memory.
            assign(code, words, call(code, walk.words, position, _halves(time + 1)))
            assign(code, [taken, position.state], [(outcome, position.state), move.next_state])

            unused, eventful = code.constant(0), move.eventful[()]
            with code.when(~eventful):
                run.step(unused, eventful=False)
            with code.when(eventful):
                settled = call(code, walk.settle, *given, position, move, _halves(time))
                assign(code, [position, taken[0]], settled[:2])
                run.step(unused, eventful=True)
                run.record(unused, arguments.errors, thread * code.convert(records, INT64))
                assign(code, arguments.updates.at(thread), time + 1)

        run.pause()
        assign(code, [saved, arguments.records.at(thread)], [position, position.records])


def _halves(time: Value) -> walk.Clock:
    return time.code.convert(time // 2**32, np.uint32), time.code.convert(time, np.uint32)


def _step_at(source: tuple[Problem, jax.Array, jax.Array], time: jax.Array) -> Step:
    problem, code, state = source
    step = walk.decode(problem, code)._replace(state=state)
    return Step(step, walk.is_eventful(code), walk.is_due(code))
