"""A compiled loop for each of the other linear rules, and for TD(λ) under Adam."""

from functools import cache

import numpy as np

from peers.numba_jobs import compiled, linear_reference, on_all_cores, settings
from peers.numba_loops import project
from peers.numba_sampling import alias_tables, start, step
from peers.workload import Outcome, Workload


def applies(work: Workload) -> bool:
    return work.rule != "td"


def prepare(work: Workload):
    real, runs = work.real, work.seeds * work.settings
    kernel = _kernel(real, work.rule, work.dual, work.project == "step")
    inputs = alias_tables(work.model, real), settings(work), work.steps, work.initial_weights
    known = real(work.features), linear_reference(work)
    run_all = on_all_cores(kernel, runs, (runs, work.episodes), real, *inputs, *known)

    def run() -> Outcome:
        errors, updates = run_all()
        return Outcome(errors.reshape(work.seeds, *work.grid, -1), updates)

    return run


@cache
def _kernel(real, rule, dual, projected):
    replacing, true_online, emphatic = (rule == x for x in ("replacing", "true_online", "emphatic"))
    gtd2, tdrc, lstd, adam = (rule == x for x in ("gtd2", "tdrc", "lstd", "adam"))
    gradient = gtd2 or tdrc or rule == "tdc"

    @compiled
    def kernel(first, last, out, tables, grid, steps, initial, features, reference):
        threshold, state, paid, rewards, starts, _ = tables
        gamma_index, gammas, decays, alphas = grid
        readout, truth, floor = reference
        k, zero, one = len(initial), real(0), real(1)
        z, left = np.empty(k, real), np.empty(k, real)
        for run in range(first, last):
            seed, c = divmod(run, len(alphas))
            g, gamma, decay, alpha = gamma_index[c], gammas[c], decays[c], alphas[c]
            scale, lam = one - gamma if dual else one, decay / gamma
            w, h, second = initial.copy(), np.zeros(k, real), np.zeros(k, real)
            inverse = (np.eye(k) / (1e-3 * np.abs(features).max() ** 2)).astype(real)
            fading, slowly_fading = 1.0, 1.0
            for episode in range(out.shape[1]):
                s, old_value, follow_on = start(starts, seed, episode), zero, zero
                z[:] = 0
                for t in range(steps):
                    r, s2 = step(threshold, state, paid, rewards, seed, episode * steps + t, s)
                    value, ahead, overlap, expected = zero, zero, zero, zero
                    for j in range(k):
                        value += features[s, j] * w[j]
                        ahead += features[s2, j] * w[j]
                        if true_online:
                            overlap += features[s, j] * z[j]
                        if gradient:
                            expected += features[s, j] * h[j]
                    delta, emphasis = scale * r + gamma * ahead - value, one
                    if emphatic:
                        follow_on = one + gamma * follow_on
                        emphasis = lam + (one - lam) * follow_on
                    if true_online:
                        emphasis = one - alpha * decay * overlap
                    for j in range(k):
                        kept = zero if replacing and features[s, j] != 0 else z[j]
                        z[j] = decay * kept + emphasis * features[s, j]
                        if gradient:
                            overlap += z[j] * h[j]

                    if true_online:
                        shift, old_value = value - old_value, ahead
                        for j in range(k):
                            w[j] += alpha * ((delta + shift) * z[j] - shift * features[s, j])
                    elif gradient:
                        correction = overlap * (gamma - decay if t + 1 < steps else gamma)
                        for j in range(k):
                            sampled, guessed = delta * z[j], expected * features[s, j]
                            leading = guessed if gtd2 else sampled
                            w[j] += alpha * (leading - correction * features[s2, j])
                            h[j] += alpha * (sampled - guessed - (h[j] if tdrc else zero))
                    elif lstd:
                        divisor = one
                        left[:] = 0
                        for i in range(k):
                            slope, gain = features[s, i] - gamma * features[s2, i], zero
                            for j in range(k):
                                gain += inverse[i, j] * z[j]
                                left[j] += slope * inverse[i, j]
                            h[i], divisor = gain, divisor + slope * gain
                        for i in range(k):
                            gain = h[i] / divisor
                            w[i] += gain * delta
                            for j in range(k):
                                inverse[i, j] -= gain * left[j]
                    elif adam:
                        fading = fading * 0.9 if fading > 1e-20 else 0.0
                        slowly_fading = slowly_fading * 0.999 if slowly_fading > 1e-20 else 0.0
                        rate, unbias = alpha / real(1 - fading), one / real(1 - slowly_fading)
                        for j in range(k):
                            h[j] += real(0.1) * (delta * z[j] - h[j])
                            second[j] += real(0.001) * ((delta * z[j]) ** 2 - second[j])
                            w[j] += rate * h[j] / (np.sqrt(second[j] * unbias) + real(1e-8))
                    else:
                        for j in range(k):
                            w[j] += alpha * delta * z[j]
                    if projected:
                        project(w)
                    s = s2
                total = floor[g]
                for i in range(len(readout)):
                    total += ((readout[i] * w).sum() / scale - truth[g, i]) ** 2
                out[run, episode] = np.sqrt(total)
        return (last - first) * out.shape[1] * steps

    return kernel
