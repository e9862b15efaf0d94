"""Tune λ and α on the 19-state random walk by the gradient of the error of whole runs."""

import jax
import jax.numpy as jnp
import optax

import dualtd_jax as dtd

problem = dtd.problems.random_walk(19, left=-1)
learner = dtd.tabular_td(problem, rule=dtd.TrueOnlineTD())
keys = jax.random.split(jax.random.key(0), 16)


def mean_error(logits):
    lam, step_size = jax.nn.sigmoid(logits)  # both stay between 0 and 1

    def run(key):
        hyper = dtd.Hyper(gamma=1, lam=lam, step_size=step_size)
        return dtd.simulate(problem, learner, hyper, key, total_steps=1000, record_every=100).error

    return jax.vmap(run)(keys).mean()


logits, optimizer, errors = jnp.array([-1.0, -3.0]), optax.adam(0.2), []
optimizer_state, slope = optimizer.init(logits), jax.jit(jax.value_and_grad(mean_error))
for _ in range(60):
    error, gradient = slope(logits)
    change, optimizer_state = optimizer.update(gradient, optimizer_state)
    logits, errors = logits + change, [*errors, error]

lam, step_size = jax.nn.sigmoid(logits)
print(f"The error fell from {errors[0]:.3f} to {errors[-1]:.3f}, at λ={lam:.2f}, α={step_size:.2f}")
