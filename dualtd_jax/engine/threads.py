"""Running jobs side by side, with progress, so that an error or Ctrl-C stops them all."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from functools import cache

import jax

Report = Callable[[int], None]  # is told how many more errors have been recorded
Job = Callable[[Report], None]

_SECONDS_BETWEEN_REPORTS = 0.05


@cache
def cores() -> int:
    from joblib import cpu_count  # slow to import

    return cpu_count()


def run_all(jobs: Sequence[Job], workers: int, report: Report = lambda _: None) -> None:
    if len(jobs) == 1:
        return jobs[0](report)
    device, stop = jax.default_device.value, threading.Event()  # the device is per thread

    def report_unless_stopped(records: int) -> None:
        if stop.is_set():
            raise CancelledError
        report(records)

    def do(job: Job) -> None:
        with jax.default_device(device):
            job(report_unless_stopped)

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in as_completed([pool.submit(do, job) for job in jobs]):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def paced(first: int) -> Iterator[int]:
    """Amounts of work, doubled until the caller comes back for more only now and then."""
    amount = first
    while True:
        started = time.perf_counter()
        yield amount
        if time.perf_counter() - started < _SECONDS_BETWEEN_REPORTS / 2:
            amount *= 2
