"""The paper's dual TD(λ) in plain JAX: equation 6, which at λ = 0 is equation 4.

It uses nothing from the library. A test holds it equal to `dtd.dual_td` on the same transitions.
"""

import jax
import jax.numpy as jnp

STATES, STEPS, RUNS, GAMMA, STEP_SIZE = 10, 5000, 8, 0.9, 0.1

# The policy's Markov chain ΠP is a random walk on a ring, and Πr is the reward for leaving a state.
chain = (jnp.roll(jnp.eye(STATES), 1, axis=1) + jnp.roll(jnp.eye(STATES), -1, axis=1)) / 2
rewards = jnp.zeros(STATES).at[0].set(1.0).at[3].set(-2.0)

# Each basis Υ is a matrix whose rows are distributions: here, where the walk is after n steps.
bases = jnp.stack([jnp.linalg.matrix_power(chain, n) for n in (0, 1, 4, 5, 30)])
features = (bases @ rewards).T  # Γ, whose column i is Υ⁽ⁱ⁾Πr


def project(weights):
    """The nearest point of the simplex: subtract the threshold that leaves a sum of 1."""
    sums = jnp.cumsum(jnp.sort(weights, descending=True))
    threshold = jnp.max((sums - 1) / jnp.arange(1, len(weights) + 1))
    return jnp.maximum(weights - threshold, 0)


def run(lam, key):
    def step(carry, key):
        state, weights, trace = carry
        next_state = jax.random.choice(key, STATES, p=chain[state])
        target = (1 - GAMMA) * rewards[state] + GAMMA * features[next_state] @ weights
        td_error = target - features[state] @ weights
        trace = GAMMA * lam * trace + features[state]
        weights = project(weights + STEP_SIZE * td_error * trace)
        return (next_state, weights, trace), (state, next_state)

    start = 0, jnp.full(len(bases), 1 / len(bases)), jnp.zeros(len(bases))
    (_, weights, _), transitions = jax.lax.scan(step, start, jax.random.split(key, STEPS))
    return weights, transitions


lams, keys = jnp.array([0.0, 0.5]), jax.random.split(jax.random.key(0), RUNS)
weights, transitions = jax.vmap(jax.vmap(run, (None, 0)), (0, None))(lams, keys)

values = weights @ features.T / (1 - GAMMA)  # v = MΠr/(1−γ), where M = Σ wᵢΥ⁽ⁱ⁾
true_values = jnp.linalg.solve(jnp.eye(STATES) - GAMMA * chain, rewards)
errors = jnp.sqrt(jnp.mean((values - true_values) ** 2, axis=-1)).mean(axis=-1)
for lam, error in zip(lams, errors, strict=True):
    print(f"At λ = {lam}, the mean RMS error of {RUNS} runs is {error:.2f}")
print(f"Predicting zero has an RMS error of {jnp.sqrt(jnp.mean(true_values**2)):.2f}")
