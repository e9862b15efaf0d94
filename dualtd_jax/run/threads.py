"""Running jobs side by side, with progress, so that an error or Ctrl-C stops them all."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, cycle, islice

import jax

from dualtd_jax.core.xla import local_devices

Report = Callable[[int], None]  # is told how many more errors have been recorded
Job = Callable[[Report], None]


@cache
def cores() -> int:
    from joblib import cpu_count  # slow to import

    return cpu_count()


def run_all(jobs: Iterable[Job], workers: int, report: Report = lambda _: None) -> None:
    """Each worker has one of the local devices. Jobs are asked for only shortly before they run."""
    jobs = iter(jobs)
    first = list(islice(jobs, 2))
    if len(first) == 1:
        return first[0](report)
    devices, stop = cycle(local_devices()), threading.Event()
    own = threading.local()

    def report_unless_stopped(records: int) -> None:
        if stop.is_set():
            raise CancelledError
        report(records)

    def do(job: Job) -> None:
        with jax.default_device(own.device):
            job(report_unless_stopped)

    def leave_at_most(count: int) -> None:
        while len(running) > count:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(future)
                future.result()

    running: set[Future[None]] = set()
    with ThreadPoolExecutor(workers, "", lambda: setattr(own, "device", next(devices))) as pool:
        try:
            for job in chain(first, jobs):
                running.add(pool.submit(do, job))
                leave_at_most(2 * workers)
            leave_at_most(0)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
