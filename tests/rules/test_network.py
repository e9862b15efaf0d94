"""A network's weights are a pytree. The oracle differentiates it by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dualtd_jax as dtd
import oracle

pytestmark = pytest.mark.usefixtures("x64")
HYPER = dtd.Hyper(0.8, 0.6, 0.05)


def init(key):
    first, second = jax.random.split(key)
    return {"hidden": jax.random.normal(first, (6, 2)), "out": [jax.random.normal(second, (2,))]}


def apply(parameters, state):
    return jnp.tanh(parameters["hidden"][state]) @ parameters["out"][0]


NETWORK = dtd.Network(init, apply)


def semi_gradient_td(steps, start):
    hidden, out = np.array(start["hidden"]), np.array(start["out"][0])
    hidden_trace, out_trace, decay = 0 * hidden, 0 * out, HYPER.gamma * HYPER.lam
    for s, r, s2, terminated, truncated, rho in oracle.rows(steps):
        v = np.tanh(hidden) @ out
        error = r + HYPER.gamma * v[s2] * (not terminated) - v[s]
        gradient = np.outer(np.eye(6)[s], out / np.cosh(hidden[s]) ** 2)
        hidden_trace = rho * (decay * hidden_trace + gradient)
        out_trace = rho * (decay * out_trace + np.tanh(hidden[s]))
        hidden = hidden + HYPER.step_size * error * hidden_trace
        out = out + HYPER.step_size * error * out_trace
        if terminated or truncated:
            hidden_trace, out_trace = 0 * hidden, 0 * out
    return {"hidden": hidden, "out": [out]}


def assert_close(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-10), found, expected)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1.0)], ids=["plain", "optax"])
def test_learning_from_steps_is_semi_gradient_td(problem, optimizer, tmp_path):
    learner = dtd.td(NETWORK, optimizer=optimizer)
    steps, start = (
        dtd.sample(problem, jax.random.key(0), 30, 5),
        learner.init(key=jax.random.key(3)),
    )
    dtd.save_state(tmp_path / "state.npz", dtd.learn(learner, steps, HYPER, start))
    found = dtd.load_state(tmp_path / "state.npz", learner)
    assert_close(found.weights, semi_gradient_td(steps, start.weights))
    assert not np.allclose(start.weights["hidden"], learner.init().weights["hidden"])


@pytest.mark.slow
@pytest.mark.parametrize("rule", [dtd.TD(), dtd.EmphaticTD(), dtd.TDRC()], ids=repr)
def test_a_linear_network_is_linear_td_with_its_default_step(problem, features, rule):
    network = dtd.Network(
        lambda key: (jnp.zeros((1, 2)), 0.0),
        lambda w, s: jnp.asarray(features)[s] @ jnp.append(*w),
    )
    steps, hyper = dtd.sample(problem, jax.random.key(0), 30, 5), dtd.Hyper(0.8, 0.6)
    found, expected = (dtd.learn(dtd.td(x, rule=rule), steps, hyper) for x in (network, features))
    assert_close(jnp.append(*found.weights), expected.weights)


def test_mistakes_are_named():
    class AssumesLinear(dtd.Rule):
        def increment(self, memory, weights, sample, hyper):
            error = sample.signal - dtd.dot(sample.features, weights)
            return dtd.Increment(sample.features, error), memory

    log = dtd.Transition([0], [1], [1])
    for rule, message in (dtd.LSTD(), "needs linear features"), (AssumesLinear(), "sample.value"):
        with pytest.raises(ValueError, match=message):
            dtd.learn(dtd.td(NETWORK, rule=rule), log, HYPER)
    with pytest.raises(ValueError, match="weights has another structure"):
        dtd.td(NETWORK, weights=np.zeros(14))
    with pytest.raises(ValueError, match="has no dual form"):
        dtd.dual_td(NETWORK)


@pytest.mark.slow
def test_each_seed_of_a_sweep_learns_from_its_own_parameters(problem):
    learner, budget = dtd.td(NETWORK), {"episodes": 30, "max_steps": 5}
    grid = {"gamma": HYPER.gamma, "lam": HYPER.lam, "step_size": [0, HYPER.step_size]}
    results = dtd.sweep(problem, learner, **grid, **budget, seeds=2, keep_weights=True).squeeze()
    starts, ends = results["weights"].transpose("step_size", "seed", ...).values
    assert results["kernel"].all()
    assert not np.allclose(*starts)

    key, start = (
        jax.random.key(1),
        {"hidden": starts[1, :12].reshape(6, 2), "out": [starts[1, 12:]]},
    )
    expected = semi_gradient_td(dtd.sample(problem, key, **budget), start)
    assert_close(ends[1], np.append(expected["hidden"], expected["out"]))
    assert_close(dtd.simulate(problem, learner, HYPER, key, **budget).state.weights, expected)
    gaps = np.tanh(expected["hidden"]) @ expected["out"][0] - dtd.exact.values(problem, HYPER.gamma)
    error = np.sqrt(dtd.exact.state_distribution(problem, 5) @ gaps**2)
    np.testing.assert_allclose(results["error"].sel(step_size=0.05, seed=1)[-1], error, rtol=1e-6)


def test_a_seeds_parameters_do_not_depend_on_the_step_size(problem):
    with jax.enable_x64(False):
        learner = dtd.td(dtd.Network(lambda key: jax.random.normal(key, (6,)), lambda w, s: w[s]))
        grid = {"gamma": 0.9, "step_size": [1e-7, 0.1], "seeds": [3]}
        results = dtd.sweep(problem, learner, **grid, total_steps=20_000)
        run = dtd.simulate(problem, learner, dtd.Hyper(0.9), jax.random.key(3), 1)
    np.testing.assert_allclose(results["initial_error"], run.initial_error, 1e-5)


@pytest.mark.parametrize("kind", [dtd.sarsa, pytest.param(dtd.q_learning, marks=pytest.mark.slow)])
def test_control_with_a_network_that_is_a_table_is_tabular_control(problem, kind):
    network = dtd.Network(lambda key: {"q": jnp.zeros((6, 2))}, lambda own, state: own["q"][state])
    found, expected = (
        dtd.simulate(problem, learner, HYPER, jax.random.key(0), 100)
        for learner in (kind(problem, network), kind(problem))
    )
    assert_close(found.state.weights["q"].ravel(), expected.state.weights)
    assert_close(found.error, expected.error)


def test_obgd_on_the_built_in_network_follows_its_equation():
    draw, network = np.random.default_rng(0), dtd.mlp([2, 3, 1])
    points, rewards = draw.normal(size=(41, 2)), draw.normal(size=40) * np.geomspace(9, 0.1, 40)
    learner, hyper = dtd.td(network, rule=dtd.ObGD()), dtd.Hyper(0.8, 0.6, 0.1, kappa=1.5)
    start = learner.init(key=jax.random.key(0))
    found = dtd.learn(learner, dtd.Transition(points[:-1], rewards, points[1:]), hyper, start)

    def flat(layers):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(layers)])

    w, z, divisors = flat(start.weights), 0, []
    for x, reward, x2 in zip(points, rewards, points[1:], strict=False):
        units, following = (np.tanh(y @ w[:6].reshape(2, 3) + w[6:9]) for y in (x, x2))
        error = reward + 0.8 * (w[9:12] @ following + w[12]) - (w[9:12] @ units + w[12])
        back = w[9:12] * (1 - units**2)
        z = 0.8 * 0.6 * z + np.r_[np.outer(x, back).ravel(), back, units, 1]
        divisors.append(max(1, 0.1 * 1.5 * max(abs(error), 1) * np.abs(z).sum()))
        w = w + 0.1 * error * z / divisors[-1]
    assert min(divisors) == 1 < max(divisors)
    assert_close(flat(found.weights), w)
