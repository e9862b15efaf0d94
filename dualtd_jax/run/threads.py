"""Running jobs side by side, with progress, so that an error or Ctrl-C stops them all."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, cycle, islice
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from dualtd_jax.core.xla import default_device, on_device

Report = Callable[[int], None]  # is told how many more errors have been recorded
Job = TypeVar("Job")


class Team(NamedTuple):
    """So many threads, each of which has one of these devices."""

    devices: tuple[Any, ...]
    size: int
    name: str = "cores"


@cache
def cores() -> int:
    from joblib import cpu_count  # slow to import

    return cpu_count()


def here(size: int = 1) -> Team:
    return Team((default_device(),), size)


def run_all(
    jobs: Iterable[tuple[Team, Job]], run: Callable[[Job, Report], None], report: Report
) -> None:
    """Each team runs its own jobs. An iterator is asked for each only shortly before it runs."""
    are_made, jobs = isinstance(jobs, Sequence), iter(jobs)
    first = list(islice(jobs, 2))
    if len(first) == 1:
        team, job = first[0]
        with on_device(team.devices[0]):
            return run(job, report)
    stop, own = threading.Event(), threading.local()
    pools: dict[Team, ThreadPoolExecutor] = {}
    unfinished: Counter[Team] = Counter()
    finished: SimpleQueue[tuple[Team, Future[None]]] = SimpleQueue()

    def report_unless_stopped(records: int) -> None:
        if stop.is_set():
            raise CancelledError
        report(records)

    def do(job: Job) -> None:
        with on_device(own.device):
            run(job, report_unless_stopped)

    def submit(team: Team, job: Job) -> None:
        if team not in pools:
            devices = cycle(team.devices)
            pools[team] = ThreadPoolExecutor(
                team.size, team.name, lambda: setattr(own, "device", next(devices))
            )
        unfinished[team] += 1
        pools[team].submit(do, job).add_done_callback(lambda done: finished.put((team, done)))

    def wait_for_one() -> None:
        team, future = finished.get()
        unfinished[team] -= 1
        future.result()

    try:
        for team, job in chain(first, jobs):
            submit(team, job)
            while not are_made and unfinished[team] > 2 * team.size:
                wait_for_one()
        while unfinished.total():
            wait_for_one()
    finally:
        stop.set()
        for wait in False, True:  # No team may go on to new jobs while another is waited for.
            for pool in pools.values():
                pool.shutdown(wait, cancel_futures=True)
