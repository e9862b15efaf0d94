"""A compiled loop over a log, for dual TD(λ) with a projection at every step, and for Ov."""

import numpy as np

from peers.numba_jobs import compiled
from peers.numba_loops import project
from peers.workload import Outcome, Workload


def applies(work: Workload) -> bool:
    return work.call == "learn"


def prepare(work: Workload):
    log, initial = work.log, work.initial_weights
    (gamma,), (lam,), (alpha,) = map(work.real, (work.gammas, work.lams, work.step_sizes))
    if work.linear:
        kernel, inputs = _dual_td, (work.real(work.features), gamma, gamma * lam, alpha)
    else:
        kernel, inputs = _tabular_td, (gamma, alpha)
    kernel(*(field[:0] for field in log), initial, *inputs)
    return lambda: Outcome(kernel(*log, initial, *inputs), len(log[0]))


@compiled
def _dual_td(state, reward, next_state, truncated, initial, features, gamma, decay, alpha):
    w, z, scale = initial.copy(), np.zeros_like(initial), initial.dtype.type(1 - gamma)
    for t in range(len(state)):
        s, s2, delta = state[t], next_state[t], scale * reward[t]
        for j in range(len(w)):
            delta += (gamma * features[s2, j] - features[s, j]) * w[j]
        for j in range(len(w)):
            z[j] = decay * z[j] + features[s, j]
            w[j] += alpha * delta * z[j]
        project(w)
        if truncated[t]:
            z[:] = 0
    return w


@compiled
def _tabular_td(state, reward, next_state, _, initial, gamma, alpha):
    v = initial.copy()
    for t in range(len(state)):
        v[state[t]] += alpha * (reward[t] + gamma * v[next_state[t]] - v[state[t]])
    return v
