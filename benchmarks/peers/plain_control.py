"""Sarsa(0) and Q-learning as one scan that restarts its episodes, vmapped over seeds."""

import jax
import jax.numpy as jnp
import numpy as np
from optax.projections import projection_simplex

from peers.control_model import EPSILON, MAX_STEPS, TIES, initial_weights, tables
from peers.workload import Outcome, Workload


def applies(work: Workload) -> bool:
    return work.acts


def prepare(work: Workload):
    keys = jax.random.split(jax.random.key(0), work.seeds)
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(jax.vmap(_run(work))).lower(keys).compile()

    def run() -> Outcome:
        errors = np.asarray(compiled(keys)).reshape(work.seeds, *work.grid, -1)
        return Outcome(errors, work.seeds * work.episodes * work.steps)

    return run


def _run(work: Workload):
    (gamma,), (alpha,), (start,) = work.gammas, work.step_sizes, work.model.starts
    known, terminal = jax.tree.map(jnp.asarray, (tables(work.model, gamma), work.model.terminal))
    states, actions = work.model.policy.shape
    scale = 1 - gamma if work.dual else 1
    features = jnp.asarray(work.features).reshape(states, actions, -1) if work.linear else None

    def q(w, s=...):
        if work.linear:
            return features[s] @ w / scale
        return w[s] @ known.mean_reward / scale if work.dual else w[s]

    def choose(key, values):
        best = values >= values.max() - TIES * jnp.finfo(values.dtype).eps * abs(values.max())
        return jax.random.choice(
            key, actions, p=EPSILON / actions + (1 - EPSILON) * best / best.sum()
        )

    def learn(w, s, a, r, s2, a2):
        if work.linear:
            slope = gamma * ~terminal[s2] * features[s2, a2] - features[s, a]
            w = w + alpha * (scale * r + slope @ w) * features[s, a]
            return projection_simplex(w) if work.dual else w
        signal = scale * jax.nn.one_hot(s * actions + a, states * actions) if work.dual else r
        return w.at[s, a].add(alpha * (signal + gamma * w[s2, a2] - w[s, a]))

    def step(carry, key):
        (w, s, a, time), keys = carry, jax.random.split(key, 3)
        i = jax.random.choice(keys[0], known.probability.shape[-1], p=known.probability[s, a])
        s2 = known.successor[s, a, i]
        a2 = choose(keys[1], ahead := q(w, s2))
        w = learn(w, s, a, known.reward[s, a, i], s2, ahead.argmax() if work.greedy else a2)
        ends = terminal[s2] | (time == MAX_STEPS)
        first = start, choose(keys[2], q(w, start)), 1
        return (
            w,
            *(jnp.where(ends, *x) for x in zip(first, (s2, a2, time + 1), strict=True)),
        ), None

    def stretch(carry, key):
        carry, _ = jax.lax.scan(step, carry, jax.random.split(key, work.steps))
        return carry, jnp.sqrt(known.weights @ (q(carry[0]).ravel() - known.optimal) ** 2)

    def run(key):
        w, keys = jnp.asarray(initial_weights(work)), jax.random.split(key, work.episodes + 1)
        w = w if work.linear else w.reshape(states, actions, *w.shape[1:])
        carry = w, jnp.int32(start), choose(keys[0], q(w, start)), jnp.int32(1)
        return jax.lax.scan(stretch, carry, keys[1:])[1]

    return run
