"""The GPU's kernel: each thread samples and learns one run, with the time loop inside."""

from functools import partial
from typing import Any, NamedTuple

from dualtd_jax.run.kernels.walker import Shared, Walker, halves
from dualtd_jax.sources import walk
from dualtd_jax.translator.code import INT64
from dualtd_jax.translator.cuda import WARP, Source
from dualtd_jax.translator.program import assign, call


class Arguments(NamedTuple):
    shared: Shared
    numbers: Any  # the counts of seeds and of settings, the first step, and the step to stop at
    records: Any  # how many each thread has made


def write(code: Source, arguments: Arguments) -> None:
    thread, shared = code.convert(code.thread, INT64), arguments.shared
    seeds, settings, clock, stop = (code.load(arguments.numbers, (i,)) for i in range(4))
    with code.when(thread < seeds * settings):
        # Threads are numbered seed by seed, so that those of a warp mostly share a trajectory.
        seed, setting = thread // settings, thread % settings
        task, key = shared.bundles.task_at(setting // WARP, setting % WARP), shared.keys.at(seed)
        walker = Walker(code, shared, task, key, lambda: setting * seeds + seed, code.thread, True)
        with code.when(clock <= 0):
            walker.begin()
        with code.when(clock > 0):
            walker.resume()

        position, bits_at = walker.position, partial(walk.step_bits, acts=task.acts)
        records, now = code.load(shared.limits.records), code.variable(clock)
        ahead = [code.variable(x[()]) for x in call(code, bits_at, position.key, halves(clock))]
        with code.forever() as leave_if:
            time, bits = code.load(now), [code.load(word) for word in ahead]
            leave_if((time >= stop) | (code.load(position.records) >= records))
            code.store(now, (), time + 1)
            # Making the bits a step ahead fills the time that the thread waits on memory.
            assign(code, ahead, call(code, bits_at, position.key, halves(time + 1)))
            walker.step(time, bits)

        walker.pause()
        assign(code, arguments.records.at(thread), position.records)
