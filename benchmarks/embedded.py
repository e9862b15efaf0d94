"""Time use inside other JAX code, beside the same thing written out in plain JAX."""

import time

import click
import jax
import jax.numpy as jnp
import numpy as np

import dualtd_jax as dtd
import tables

GAMMA, LAM, ALPHA = 0.9, 0.5, 1e-3
PROBLEM = dtd.problems.random_mdp()
FEATURES = jnp.asarray(dtd.features.random(PROBLEM))


def plain_td(features, lam, steps):
    """The last weights, for steps whose fields are (time, streams)."""

    def step(carry, taken):
        w, z = carry
        now, then = jax.vmap(features)(taken.state), jax.vmap(features)(taken.next_state)
        z = GAMMA * lam * z + now
        w += ALPHA * (taken.reward + (GAMMA * then - now) @ w) @ z / len(z)
        return (w, z * ~taken.truncated[:, None]), None

    first = jnp.zeros_like(jax.vmap(features)(steps.state[0]))
    return jax.lax.scan(step, (first[0], first), steps)[0][0]


def continuous(streams: int, order: int):
    """Fourier features of two numbers, for 2²⁰ updates."""
    points = jax.random.uniform(jax.random.key(0), (2**20 // streams + 1, streams, 2))
    ends = points[1:, :, 1] < 0.01
    steps = dtd.Transition(points[:-1], points[:-1, :, 0], points[1:], truncated=ends).broadcast()
    features, hyper = dtd.features.fourier([0, 0], [1, 1], order), dtd.Hyper(GAMMA, LAM, ALPHA)
    learner = dtd.td(features)

    def ours(steps):
        def step(state, taken):
            return learner.update(state, taken, hyper), None

        start = learner.init(observation=points[0, 0], streams=streams)
        return jax.lax.scan(step, start, steps)[0].weights

    return ours, lambda steps: plain_td(features, LAM, steps), steps


def slope(whole_run: bool):
    """The derivative by λ of the last error, after 10⁶ steps."""
    key, learner = jax.random.key(0), dtd.td(FEATURES)
    truth, shares = dtd.exact.values(PROBLEM, GAMMA), dtd.exact.state_distribution(PROBLEM)

    def error(weights):
        return jnp.sqrt(shares @ (FEATURES @ weights - truth) ** 2)

    def ours(lam, steps):
        hyper = dtd.Hyper(GAMMA, lam, ALPHA)
        if whole_run:
            return dtd.simulate(PROBLEM, learner, hyper, key, total_steps=10**6).error[-1]
        return error(dtd.learn(learner, steps, hyper).weights)

    def plain(lam, steps):
        steps = jax.tree.map(lambda field: field[:, None], steps)
        return error(plain_td(lambda state: FEATURES[state], lam, steps))

    steps = dtd.sample(PROBLEM, key, total_steps=10**6).broadcast()
    return *(lambda x, f=f: jax.grad(f)(LAM, x) for f in (ours, plain)), steps


CASES = {
    "`update` in a scan, 1 stream, k=16": lambda: continuous(1, 3),
    "64 streams, k=16": lambda: continuous(64, 3),
    "1024 streams, k=256": lambda: continuous(1024, 15),
    "`grad` of `learn`, 10⁶ steps": lambda: slope(False),
    "`grad` of `simulate`, 10⁶ steps": lambda: slope(True),
}


def seconds(function, steps) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(steps))
    return time.perf_counter() - start


@click.command(help=__doc__)
def main() -> None:
    columns = "Million updates/s", "Speed ÷ plain", "Working memory", "Plain's"
    click.echo(tables.heading("Case", *columns))
    for name, build in CASES.items():
        *sides, steps = build()
        sides = [jax.jit(side).lower(steps).compile() for side in sides]
        found, expected = (side(steps) for side in sides)
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
        ours, plain = np.median([[seconds(x, steps) for x in sides] for _ in range(3)], 0).tolist()
        sizes = (f"{x.memory_analysis().temp_size_in_bytes / 1e6:.2g} MB" for x in sides)
        rate = tables.figure(steps.reward.size / ours / 1e6)
        click.echo(tables.line(name, rate, f"{tables.figure(plain / ours)}×", *sizes))


if __name__ == "__main__":
    main()
