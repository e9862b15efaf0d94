"""Sarsa(0) and Q-learning as a compiled loop for each run."""

from functools import cache

import numpy as np

from peers.control_model import EPSILON, MAX_STEPS, TIES, initial_weights, tables
from peers.numba_jobs import compiled, on_all_cores
from peers.numba_loops import project
from peers.numba_sampling import bits, inline, u64
from peers.workload import Outcome, Workload


def applies(work: Workload) -> bool:
    return work.acts


def prepare(work: Workload):
    real, (gamma,), (start,) = work.real, work.gammas, work.model.starts
    known, (states, actions) = tables(work.model, gamma), work.model.policy.shape
    edges = np.round(known.probability.cumsum(2) * 2**32).astype(np.uint64)
    fields = edges, real(known.reward), known.successor.astype(np.uint32)
    outcomes = tuple(x.reshape(states * actions, -1) for x in fields)
    features = real(work.features if work.linear else known.mean_reward[None])
    kernel = _kernel(real, actions, edges.shape[2], work.linear, work.dual, work.greedy)
    given = real(gamma), real(*work.step_sizes), start, work.model.terminal, work.steps
    inputs = outcomes, initial_weights(work), features, real(known.optimal), real(known.weights)
    run_all = on_all_cores(kernel, work.seeds, (work.seeds, work.episodes), real, *given, *inputs)

    def run() -> Outcome:
        errors, updates = run_all()
        return Outcome(errors.reshape(work.seeds, *work.grid, -1), updates)

    return run


@cache
def _kernel(real, actions, width, linear, dual, greedy):
    margin, exploring, matrix = real(TIES * np.finfo(real).eps), u64(EPSILON * 2**16), dual > linear

    @inline
    def q(w, features, pair):
        """On the scale of (1−γ)q in dual form. For H, `features` has the rewards."""
        if not (linear or dual):
            return w[pair]
        total = real(0)
        for j in range(features.shape[1]):
            total += w[pair, j] * features[0, j] if matrix else w[j] * features[pair, j]
        return total

    @inline
    def choose(w, features, s, word, values):
        """An ε-greedy action, and a greedy one."""
        best, top = u64(0), real(-1e30)
        for a in range(actions):
            values[a] = q(w, features, s * u64(actions) + u64(a))
            best, top = (u64(a), values[a]) if values[a] > top else (best, top)
        if word & u64(0xFFFF) < exploring:
            return (word >> u64(16)) * u64(actions) >> u64(16), best
        least, ties = top - margin * abs(top), 0
        for a in range(actions):
            ties += values[a] >= least
        if ties > 1:
            left = np.int64((word >> u64(16)) * u64(ties) >> u64(16))
            for a in range(actions):
                left -= values[a] >= least
                if left < 0:
                    return u64(a), best
        return best, best

    @compiled
    def kernel(
        first, last, out, gamma, alpha, start, terminal, steps,
        outcomes, initial, features, optimal, weights,
    ):  # fmt: skip
        edges, rewards, successors = outcomes
        values, scale = np.empty(actions, real), real(1) - gamma if dual else real(1)
        for seed in range(first, last):
            w, s, a, time = initial.copy(), u64(start), u64(0), 0
            for record in range(out.shape[1]):
                for t in range(record * steps, (record + 1) * steps):
                    if time == 0:
                        s = u64(start)
                        a, _ = choose(w, features, s, bits(seed + 2**20, t) >> u64(32), values)
                    word, pair, i = bits(seed, t), s * u64(actions) + a, u64(0)
                    for j in range(width - 1):
                        i += u64(word & u64(2**32 - 1) >= edges[pair, j])
                    s = u64(successors[pair, i])
                    a, best = choose(w, features, s, word >> u64(32), values)
                    target = best if greedy else a
                    if matrix:
                        following = s * u64(actions) + target
                        for j in range(features.shape[1]):
                            w[pair, j] += alpha * (gamma * w[following, j] - w[pair, j])
                        w[pair, pair] += alpha * scale
                    else:
                        ahead = real(0) if terminal[s] else gamma * values[target]
                        change = alpha * (scale * rewards[pair, i] + ahead - q(w, features, pair))
                        if linear:
                            for j in range(features.shape[1]):
                                w[j] += change * features[pair, j]
                            if dual:
                                project(w)
                        else:
                            w[pair] += change
                    time = 0 if terminal[s] or time + 1 == MAX_STEPS else time + 1
                total = real(0)
                for pair in range(len(optimal)):
                    total += (
                        weights[pair] * (q(w, features, u64(pair)) / scale - optimal[pair]) ** 2
                    )
                out[seed, record] = np.sqrt(total)
        return (last - first) * out.shape[1] * steps

    return kernel
