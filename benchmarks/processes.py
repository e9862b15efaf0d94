"""Fresh processes, in which nothing is compiled yet and the peak of memory is one job's."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from product import peak_bytes

# A child's peak starts at its parent's size, so children come from a server that has only imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["dualtd_jax", "xarray", "joblib", "click"])


@contextmanager
def fresh():
    """Yields `call(function, *arguments)`, whose calls all run in one new process."""
    with ProcessPoolExecutor(1, _context) as pool:
        yield lambda *job: pool.submit(*job).result()


def time_python(*arguments: str, **environment: str) -> tuple[float, int]:
    """The seconds and peak bytes of a Python command, from its start."""
    with fresh() as call:
        return call(_time_python, arguments, environment)


def _time_python(arguments: tuple[str, ...], environment: dict[str, str]) -> tuple[float, int]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, peak_bytes(resource.RUSAGE_CHILDREN)
