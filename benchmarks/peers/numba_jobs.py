"""What the numba peers share: their compiler options, their inputs and their threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import joblib
import numba
import numpy as np

from peers.workload import Workload

compiled = numba.njit(nogil=True, fastmath=True, error_model="numpy")
LEAST_TRACE = 1e-30  # a table's trace is flushed to zero here, as subnormal numbers are slow


def settings(work: Workload) -> tuple[np.ndarray, ...]:
    """For each setting in turn: the index of its γ, and its γ, γλ and α."""
    g, i, a = np.indices(work.grid).reshape(3, -1)
    gammas, lams, alphas = map(work.real, (work.gammas, work.lams, work.step_sizes))
    return g, gammas[g], gammas[g] * lams[i], alphas[a]


def linear_reference(work: Workload) -> tuple[np.ndarray, ...]:
    """R, b and c such that the squared error at the gth γ is |Rw − b[g]|² + c[g], whatever S is."""
    root = np.sqrt(work.distribution)
    q, r = np.linalg.qr(root[:, None] * work.features)
    inside = root * work.values @ q
    outside = ((root * work.values - inside @ q.T) ** 2).sum(1)
    return tuple(np.ascontiguousarray(x, work.real) for x in (r, inside, outside))


def on_all_cores(kernel, jobs: int, shape: tuple[int, ...], real: type, *inputs):
    """Compile `kernel(first, last, out, *inputs)`, which does those jobs and counts its steps.

    The function that is returned does all jobs, and gives `out` and the sum of the counts.
    """
    kernel(0, 0, np.empty((1,) * len(shape), real), *inputs)
    cores = joblib.cpu_count()
    shares = list(pairwise(jobs * core // cores for core in range(cores + 1)))

    def run() -> tuple[np.ndarray, int]:
        out = np.empty(shape, real)
        with ThreadPoolExecutor(cores) as pool:
            return out, sum(pool.map(lambda share: kernel(*share, out, *inputs), shares))

    return run
