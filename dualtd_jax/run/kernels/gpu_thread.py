"""The GPU's kernel: each thread samples and learns one run, with the time loop inside."""

from functools import partial
from typing import Any, NamedTuple

from dualtd_jax.run.acting import acts
from dualtd_jax.run.kernels.walker import Walker, halves
from dualtd_jax.sources import walk
from dualtd_jax.translator.code import INT64
from dualtd_jax.translator.cuda import WARP, Source
from dualtd_jax.translator.program import assign, call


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
    actions: Any = None  # the last greedy ones, of a learner that acts


def write(code: Source, arguments: Arguments) -> None:
    thread = code.convert(code.thread, INT64)
    count, settings, clock, stop = (code.load(arguments.numbers, (i,)) for i in range(4))
    with code.when(thread < count):
        seed, setting = thread // settings, thread % settings
        task = arguments.bundles.task_at(setting // WARP, setting % WARP)
        key = arguments.keys.at(seed)
        walker = Walker(code, arguments, task, key, lambda: thread, code.thread, False, True)
        with code.when(clock <= 0):
            walker.begin(arguments.initial_error)
        with code.when(clock > 0):
            walker.resume()

        position, all_words = walker.position, partial(walk.all_words, acts(task.learner))
        records, now = code.load(arguments.limits.records), code.variable(clock)
        ahead = [code.variable(x[()]) for x in call(code, all_words, position.key, halves(clock))]
        with code.forever() as leave_if:
            time, words = code.load(now), [code.load(word) for word in ahead]
            leave_if((time >= stop) | (code.load(position.records) >= records))
            code.store(now, (), time + 1)
            # Made a step ahead, the words fill the time that the thread waits on memory.
            assign(code, ahead, call(code, all_words, position.key, halves(time + 1)))
            walker.step(time, words, lambda last: None)

        walker.pause()
        assign(code, arguments.records.at(thread), position.records)
