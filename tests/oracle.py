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


def table(steps, states, gamma, lam, alpha):
    """Equation 1 with traces. Yields v and its values after each step."""
    v, z, visits = np.zeros((3, states))
    for t, (s, r, s2, terminated, ended, rho) in enumerate(rows(steps)):
        delta = r + (0 if terminated else gamma * v[s2]) - v[s]
        z = gamma * lam * z
        z[s] += 1
        z *= rho
        v = v + (10 / (10 + visits) if alpha is None else alpha(t)) * delta * z
        visits[s] += 1
        z = z * (not ended)
        yield v, v


def dual_table(steps, reward, terminal, gamma, lam, alpha):
    """Equation 3 with traces. Yields M and its values after each step."""
    states = len(reward)
    unit, (z, visits) = np.eye(states), np.zeros((2, states))
    m = np.full((states, states), 1 / states)
    m[terminal] = unit[terminal]
    for t, (s, _, s2, _, ended, rho) in enumerate(rows(steps)):
        delta = (1 - gamma) * unit[s] + gamma * m[s2] - m[s]
        z = rho * (gamma * lam * z + unit[s])
        m = m + np.outer((10 / (10 + visits) if alpha is None else alpha(t)) * z, delta)
        visits[s] += 1
        z = z * (not ended)
        yield m, m @ reward / (1 - gamma)


def linear(steps, features, gamma, lam, alpha, dual=False, project=None):
    """Equations 2 and 5, or 4 and 6. Yields w and the values that finishing there would give."""
    k, scale, squares = features.shape[1], 1 - gamma if dual else 1, []
    w, z = np.full(k, dual / k), np.zeros(k)
    for t, (s, r, s2, terminated, ended, rho) in enumerate(rows(steps)):
        delta = scale * r + (0 if terminated else gamma * features[s2] @ w) - features[s] @ w
        z = rho * (gamma * lam * z + features[s])
        squares.append(features[s] @ features[s])
        size = 0.1 / np.mean(squares) * 1000 / (1000 + t) if alpha is None else alpha(t)
        w = w + size * delta * z
        z = z * (not ended)
        every_n = isinstance(project, int) and (t + 1) % project == 0
        if project == "step" or (project == "episode" and ended) or every_n:
            w = simplex(w)
        yield w, features @ (simplex(w) if project == "end" else w) / scale
