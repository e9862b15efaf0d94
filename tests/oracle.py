"""The paper's equations as plain float64 NumPy loops, sharing no code with the library."""

import numpy as np
from scipy.optimize import brentq


def model(arrays, policy="policy"):
    """ΠP and Πr, with terminal states absorbing and paying nothing."""
    chance = arrays[policy][:, :, None] * arrays["transitions"]
    chain, reward = chance.sum(1), (chance * arrays["rewards"]).sum((1, 2))
    terminal = arrays["terminal"]
    chain[terminal], reward[terminal] = np.eye(len(chain))[terminal], 0
    return chain, reward


def values(arrays, gamma):
    chain, reward = model(arrays)
    estimate = np.zeros(len(chain))
    for _ in range(5000):
        estimate = reward + gamma * chain @ estimate
    return estimate


def distribution(arrays, max_steps):
    chain, _ = model(arrays, "behavior")
    visits = sum(arrays["initial"] @ np.linalg.matrix_power(chain, t) for t in range(max_steps))
    visits[arrays["terminal"]] = 0
    return visits / visits.sum()


def simplex(w):
    shift = brentq(lambda x: np.maximum(w - x, 0).sum() - 1, w.min() - 2, w.max(), xtol=1e-15)
    return np.maximum(w - shift, 0)


def rows(steps):
    """The valid steps, as (s, r, s′, terminated, ended, ρ)."""
    ended = np.asarray(steps.terminated) | np.asarray(steps.truncated)
    columns = steps.state, steps.reward, steps.next_state, steps.terminated, ended, steps.ratio
    return zip(*(np.asarray(x)[np.asarray(steps.valid)].tolist() for x in columns), strict=True)


class VisitSizes:
    """The tables' default α, times the trace."""

    def __init__(self, states, gamma, lam):
        self.visits, self.gamma, self.lam, self.ends = np.zeros(states), gamma, lam, np.ones(2)

    def __call__(self, t, s, z, terminated, ended):
        goes_on = 1 - self.ends / (t + 2)
        h = (1 - self.gamma * self.lam * goes_on[1]) / (1 - self.gamma * goes_on[0])
        c = max(6, h, min(h * h / 10, 3 * h))
        sized = np.minimum(c / (c + self.visits) * z, 1)
        self.visits[s] += 1
        self.ends += terminated, ended
        return sized


class DriftSizes:
    """The linear learners' default α. Its running means weigh step t by t + 1."""

    def __init__(self):
        self.sums, self.total, self.reaches = [0, 0, 0], 0, 0

    def __call__(self, t, w, z, f, slope):
        earlier, restoring, square = (x / self.total for x in self.sums) if t else (w, 0, 0)
        reach, drift = np.linalg.norm(z) * max(map(np.linalg.norm, (f, slope))), w - earlier
        terms = w, (z @ drift) * (slope @ drift), drift @ drift
        self.sums = [old + (t + 1) * new for old, new in zip(self.sums, terms, strict=True)]
        self.total, self.reaches = self.total + t + 1, self.reaches + reach
        curvature = max(restoring, 0) / square if square else 0
        return 1 / (max(curvature * t / 3 + 4 * self.reaches / (t + 1), reach) or 1)


def table(steps, states, gamma, lam, alpha):
    """Equation 1 with traces. Yields v and its values after each step."""
    (v, z), default = np.zeros((2, states)), VisitSizes(states, gamma, lam)
    for t, (s, r, s2, terminated, ended, rho) in enumerate(rows(steps)):
        delta = r + (0 if terminated else gamma * v[s2]) - v[s]
        z = gamma * lam * z
        z[s] += 1
        z *= rho
        v = v + delta * (default(t, s, z, terminated, ended) if alpha is None else alpha(t) * z)
        z = z * (not ended)
        yield v, v


def dual_table(steps, reward, terminal, gamma, lam, alpha):
    """Equation 3 with traces. Yields M and its values after each step."""
    states = len(reward)
    unit, z, default = np.eye(states), np.zeros(states), VisitSizes(states, gamma, lam)
    m = np.full((states, states), 1 / states)
    m[terminal] = unit[terminal]
    for t, (s, _, s2, terminated, ended, rho) in enumerate(rows(steps)):
        delta = (1 - gamma) * unit[s] + gamma * m[s2] - m[s]
        z = rho * (gamma * lam * z + unit[s])
        m = m + np.outer(
            default(t, s, z, terminated, ended) if alpha is None else alpha(t) * z, delta
        )
        z = z * (not ended)
        yield m, m @ reward / (1 - gamma)


def linear(steps, features, gamma, lam, alpha, dual=False, project=None):
    """Equations 2 and 5, or 4 and 6. Yields w and the values that finishing there would give."""
    k, scale, default = features.shape[1], 1 - gamma if dual else 1, DriftSizes()
    w, z = np.full(k, dual / k), np.zeros(k)
    for t, (s, r, s2, terminated, ended, rho) in enumerate(rows(steps)):
        delta = scale * r + (0 if terminated else gamma * features[s2] @ w) - features[s] @ w
        z = rho * (gamma * lam * z + features[s])
        if alpha is None:
            keep = np.eye(k) - (project not in (None, "end")) / k
            slope = features[s] - (not terminated) * gamma * features[s2]
            w = w + default(t, w, keep @ z, keep @ features[s], keep @ slope) * delta * keep @ z
        else:
            w = w + alpha(t) * delta * z
        z = z * (not ended)
        every_n = isinstance(project, int) and (t + 1) % project == 0
        if project == "step" or (project == "episode" and ended) or every_n:
            w = simplex(w)
        yield w, features @ (simplex(w) if project == "end" else w) / scale
