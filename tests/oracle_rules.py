"""The other rules and control as float64 NumPy loops, from their sources' equations.

Each rule is a generator over `samples`, which yields w after every step and is sent it back, so
that the caller can project it.
"""

import numpy as np

import oracle


def samples(steps, features, signal):
    """(x, x′, signal, ρ, whether the episode ends), with x′ = 0 on termination."""
    for s, r, s2, terminated, ended, rho in oracle.rows(steps):
        yield features[s], features[s2] * (not terminated), signal(s, r, s2, terminated), rho, ended


def outer(vector, error):
    return np.multiply.outer(vector, error)


def accumulating(samples, w, gamma, lam, alpha):
    z = np.zeros(len(w))
    for t, (x, x2, r, rho, ended) in enumerate(samples):
        z = rho * (gamma * lam * z + x)
        w = yield w + alpha(t) * outer(z, r + gamma * x2 @ w - x @ w)
        z = z * (not ended)


def replacing(samples, w, gamma, lam, alpha):
    z = np.zeros(len(w))
    for t, (x, x2, r, rho, ended) in enumerate(samples):
        z = rho * np.array([xi if xi else gamma * lam * zi for xi, zi in zip(x, z, strict=True)])
        w = yield w + alpha(t) * outer(z, r + gamma * x2 @ w - x @ w)
        z = z * (not ended)


def true_online(samples, w, gamma, lam, alpha):
    e, earlier = np.zeros(len(w)), w
    for t, (x, x2, r, rho, ended) in enumerate(samples):
        e = rho * (gamma * lam * e + alpha(t) * (1 - rho * gamma * lam * x @ e) * x)
        change = outer(e, r + gamma * x2 @ w - x @ w)
        change += outer(e - alpha(t) * rho * x, x @ (w - earlier))
        earlier, e = w, e * (not ended)
        w = yield w + change


def emphatic(samples, w, gamma, lam, alpha):
    z, follow_on, last_rho = np.zeros(len(w)), 0, 0
    for t, (x, x2, r, rho, ended) in enumerate(samples):
        follow_on = last_rho * gamma * follow_on + 1
        z = rho * (gamma * lam * z + (lam + (1 - lam) * follow_on) * x)
        w = yield w + alpha(t) * outer(z, r + gamma * x2 @ w - x @ w)
        z, last_rho = z * (not ended), rho * (not ended)


def gradient(samples, w, gamma, lam, alpha, eta, beta=0, gtd2=False):
    z, h = np.zeros(len(w)), np.zeros_like(w)
    for t, (x, x2, r, rho, ended) in enumerate(samples):
        z, next_lam = rho * (gamma * lam * z + x), lam * (not ended)
        sampled, expected = outer(z, r + gamma * x2 @ w - x @ w), outer(x, x @ h)
        change = (expected if gtd2 else sampled) - gamma * (1 - next_lam) * outer(x2, z @ h)
        h, z = h + eta * alpha(t) * (sampled - expected - beta * h), z * (not ended)
        w = yield w + alpha(t) * change


def lstd(samples, w, gamma, lam, alpha, ridge):
    """Boyan's sums, solved afresh at each step."""
    z, a, b = np.zeros(len(w)), ridge * np.eye(len(w)), ridge * w
    for x, x2, r, rho, ended in samples:
        z = rho * (gamma * lam * z + x)
        a, b, z = a + outer(z, x - gamma * x2), b + outer(z, r), z * (not ended)
        yield np.linalg.solve(a, b)


def last(loop, project=lambda w: w):
    w = project(next(loop))
    try:
        while True:
            w = project(loop.send(w))
    except StopIteration:
        return w


def online_lambda_return(episode, w, gamma, lam, alpha):
    """Sutton and Barto's section 12.4: at each horizon, every update of the episode is redone."""
    known = [w]
    for horizon in range(1, len(episode) + 1):
        w = known[0]
        for t in range(horizon):
            returns, paid = [], 0
            for n, (_, x2, r, _, _) in enumerate(episode[t:horizon], 1):
                paid += gamma ** (n - 1) * r
                returns.append(paid + gamma**n * x2 @ known[t + n - 1])
            shares = [(1 - lam) * lam**n for n in range(len(returns) - 1)]
            target = np.dot([*shares, lam ** (len(returns) - 1)], returns)
            w = w + alpha * (target - episode[t][0] @ w) * episode[t][0]
        known.append(w)
    return w


def optimal_action_values(arrays, gamma):
    live = ~arrays["terminal"]
    q = np.zeros(arrays["policy"].shape)
    for _ in range(2000):
        q = (arrays["transitions"] * (arrays["rewards"] + gamma * q.max(1))).sum(2) * live[:, None]
    return q


def control(steps, features, w, gamma, lam, alpha, greedy, dual=False):
    """Sarsa(λ) or Watkins's Q(λ) on (S, A, k) features. In dual form w stays on the simplex."""
    z, scale = np.zeros(len(w)), 1 - gamma if dual else 1
    actions = zip(steps.action.tolist(), steps.next_action.tolist(), strict=True)
    for (s, r, s2, terminated, ended, _), (a, a2) in zip(oracle.rows(steps), actions, strict=False):
        q, q2 = features[s] @ w, features[s2] @ w
        z = gamma * lam * z * (not greedy or q[a] == q.max()) + features[s, a]
        ahead = 0 if terminated else q2.max() if greedy else q2[a2]
        w = w + alpha * (scale * r + gamma * ahead - q[a]) * z
        w, z = oracle.simplex(w) if dual else w, z * (not ended)
    return w
