"""An expert's compiled loop: one trajectory per seed, shared by settings in vector lanes.

Options that reach the inner loop are constants of a closure, so they cost nothing when off.
"""

import math
from functools import cache

import numpy as np

from peers.numba_jobs import LEAST_TRACE, compiled, linear_reference, on_all_cores, settings
from peers.numba_sampling import alias_tables, start, step
from peers.workload import Outcome, Workload

_MOST_LANES = 128  # of one job, so that its weights stay in the first cache
_VECTOR = 16  # lanes are padded to a multiple of this, or the last few would run one by one


def applies(work: Workload) -> bool:
    # A row of M fills the lanes already.
    return work.call == "sweep" and work.settings > 1 and work.learner != "dual_tabular_td"


def prepare(work: Workload):
    real, terminates = work.real, bool(work.termination)
    groups = math.ceil(work.settings / _MOST_LANES)
    lanes = _VECTOR * math.ceil(work.settings / groups / _VECTOR)
    g, *grid = (np.resize(x, (groups, lanes)) for x in settings(work))

    def by_lane(by_gamma: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(by_gamma[g].swapaxes(1, 2), real)

    if work.linear:
        kernel = _linear(real, terminates, bool(work.period), bool(np.ptp(g, 1).any()))
        readout, truth, floor = linear_reference(work)
        timing = work.period, work.project == "episode", work.project == "end"
        reference = readout, by_lane(truth), floor[g]
        inputs = real(work.features), reference, real(work.dual), *timing
    else:
        kernel = _values(real, terminates, any(work.lams))
        inputs = by_lane(work.values), real(work.distribution)
    initial = np.repeat(work.initial_weights[:, None], lanes, 1)
    shared = alias_tables(work.model, real), tuple(grid), work.steps, initial
    shape = work.seeds, work.episodes, groups, lanes
    run_all = on_all_cores(kernel, work.seeds * groups, shape, real, *shared, *inputs)

    def run() -> Outcome:
        errors, steps = run_all()
        errors = errors.reshape(*shape[:2], -1)[..., : work.settings].swapaxes(1, 2)
        return Outcome(errors.reshape(work.seeds, *work.grid, -1), steps // groups * work.settings)

    return run


@compiled
def _aligned(x):
    """A copy that begins on a cache line, so that no vector straddles two."""
    room = np.empty(x.size + 64, x.dtype)
    first = -np.int64(room.ctypes.data) % 64 // x.itemsize
    for i in range(x.size):
        room[first + i] = x.flat[i]
    return room[first : first + x.size].reshape(x.shape)


@compiled
def _project(w, shift, total, count):
    """Michelot's method on each column, without a branch in any lane. The rest is scratch."""
    real, (k, n) = w.dtype.type, w.shape
    for c in range(n):
        total[c] = 0
    for j in range(k):
        for c in range(n):
            total[c] += w[j, c]
    for c in range(n):
        shift[c] = (total[c] - real(1)) / real(k)
    kept = real(k * n)
    while True:
        for c in range(n):
            total[c], count[c] = 0, 0
        for j in range(k):
            for c in range(n):
                above = w[j, c] > shift[c]
                total[c] += w[j, c] if above else real(0)
                count[c] += real(1) if above else real(0)
        left = real(0)
        for c in range(n):
            left += count[c]
        if left >= kept:
            break
        kept = left
        for c in range(n):
            shift[c] = max(shift[c], (total[c] - real(1)) / count[c])
    for j in range(k):
        for c in range(n):
            w[j, c] = max(w[j, c] - shift[c], real(0))


@cache
def _linear(real, terminates, periodic, gamma_varies):
    @compiled
    def kernel(
        first, last, out, tables, grid, steps, initial,
        features, reference, dual, period, after_episode, at_end,
    ):  # fmt: skip
        threshold, state, paid, rewards, starts, terminal = tables
        readout, truth, floor = reference
        (k, n), sampled = initial.shape, 0
        for job in range(first, last):
            seed, group = divmod(job, out.shape[2])
            gamma, decay, alpha = [_aligned(axis[group]) for axis in grid]
            w, z, shown = _aligned(initial), _aligned(initial), _aligned(initial)
            delta, total, count = _aligned(alpha), _aligned(alpha), _aligned(alpha)
            common, since = gamma[0], 0
            for episode in range(out.shape[1]):
                s = start(starts, seed, episode)
                z[:] = 0
                for t in range(steps):
                    r, s2 = step(threshold, state, paid, rewards, seed, episode * steps + t, s)
                    for c in range(n):
                        delta[c] = (real(1) - (gamma[c] if gamma_varies else common) * dual) * r
                    for j in range(k):
                        x, x2 = features[s, j], features[s2, j]
                        for c in range(n):
                            delta[c] += ((gamma[c] if gamma_varies else common) * x2 - x) * w[j, c]
                    for j in range(k):
                        x = features[s, j]
                        for c in range(n):
                            trace = decay[c] * z[j, c] + x
                            z[j, c] = trace
                            w[j, c] += alpha[c] * delta[c] * trace
                    s = s2
                    if periodic:
                        since += 1
                        if since == period:
                            _project(w, delta, total, count)
                            since = 0
                    if terminates and terminal[s]:
                        break
                sampled += t + 1
                if after_episode:
                    _project(w, delta, total, count)
                for j in range(k):
                    for c in range(n):
                        shown[j, c] = w[j, c]
                if at_end:
                    _project(shown, delta, total, count)
                for c in range(n):
                    total[c] = floor[group, c]
                for i in range(len(readout)):
                    delta[:] = 0
                    for j in range(k):
                        x = readout[i, j]
                        for c in range(n):
                            delta[c] += x * shown[j, c]
                    for c in range(n):
                        total[c] += (
                            delta[c] / (real(1) - gamma[c] * dual) - truth[group, i, c]
                        ) ** 2
                for c in range(n):
                    out[seed, episode, group, c] = np.sqrt(total[c])
        return sampled

    return kernel


@cache
def _values(real, terminates, traces):
    @compiled
    def kernel(first, last, out, tables, grid, steps, initial, truth, distribution):
        threshold, state, paid, rewards, starts, terminal = tables
        (states, n), sampled = initial.shape, 0
        for job in range(first, last):
            seed, group = divmod(job, out.shape[2])
            gamma, decay, alpha = [_aligned(axis[group]) for axis in grid]
            v, z = _aligned(initial), _aligned(initial)
            change, total = _aligned(alpha), _aligned(alpha)
            for episode in range(out.shape[1]):
                s = start(starts, seed, episode)
                if traces:
                    z[:] = 0
                for t in range(steps):
                    r, s2 = step(threshold, state, paid, rewards, seed, episode * steps + t, s)
                    if traces:
                        for c in range(n):
                            change[c] = alpha[c] * (r + gamma[c] * v[s2, c] - v[s, c])
                            z[s, c] += real(1)
                        for i in range(states):
                            for c in range(n):
                                x = z[i, c]
                                v[i, c] += change[c] * x
                                z[i, c] = decay[c] * x if x > real(LEAST_TRACE) else real(0)
                    else:
                        for c in range(n):
                            v[s, c] += alpha[c] * (r + gamma[c] * v[s2, c] - v[s, c])
                    s = s2
                    if terminates and terminal[s]:
                        break
                sampled += t + 1
                total[:] = 0
                for i in range(states):
                    weight = distribution[i]
                    for c in range(n):
                        total[c] += weight * (v[i, c] - truth[group, i, c]) ** 2
                for c in range(n):
                    out[seed, episode, group, c] = np.sqrt(total[c])
        return sampled

    return kernel
