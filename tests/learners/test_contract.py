"""What every learner promises, whatever its rule, form and task."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dualtd_jax as dtd

pytestmark = pytest.mark.usefixtures("x64")
BUDGET = {"total_steps": 1100, "max_steps": 5}  # enough for `learn` to take a kernel
PAIRS = np.random.default_rng(3).normal(size=(6, 2, 3))
LEARNERS = {
    "tabular_td": lambda problem, _: dtd.tabular_td(problem),
    "dual_tabular_td": lambda *_: dtd.dual_tabular_td(6),
    "successor_td": lambda problem, _: dtd.successor_td(problem),
    "td": lambda _, features: dtd.td(features),
    "dual_td": lambda _, features: dtd.dual_td(features, "episode"),
    "replacing": lambda problem, _: dtd.tabular_td(problem, rule=dtd.ReplacingTD()),
    "true online": lambda problem, _: dtd.dual_tabular_td(problem, rule=dtd.TrueOnlineTD()),
    "emphatic": lambda _, features: dtd.dual_td(features, rule=dtd.EmphaticTD()),
    "gtd2": lambda problem, _: dtd.tabular_td(problem, rule=dtd.GTD2()),
    "tdc": lambda _, features: dtd.dual_td(features, rule=dtd.TDC()),
    "tdrc": lambda _, features: dtd.td(features, rule=dtd.TDRC()),
    "lstd": lambda _, features: dtd.dual_td(features, "end", rule=dtd.LSTD()),
    "obgd": lambda _, features: dtd.td(features, rule=dtd.ObGD()),
    "adam": lambda _, features: dtd.td(features, optimizer=ADAM),
    "sarsa": lambda problem, _: dtd.sarsa(problem, PAIRS, rule=dtd.TrueOnlineTD()),
    "q_learning": lambda problem, _: dtd.q_learning(problem),
    "dual_sarsa": lambda problem, _: dtd.dual_sarsa(problem),
    "dual_q_learning": lambda problem, _: dtd.dual_q_learning(problem, PAIRS),
}
ADAM = optax.adam(0.05)


def assert_alike(found, expected):
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, 1e-8, 1e-10), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_the_contract(problem, features, name, compilations, tmp_path):
    learner, hyper = LEARNERS[name](problem, features), dtd.Hyper(0.8, 0.5)
    steps = dtd.sample(problem, jax.random.key(1), **BUDGET)
    steps = steps._replace(next_action=jnp.roll(steps.action, -1)).broadcast()

    # A user's own loop gives what `learn` gives. Padding does nothing, and one stream is no stream.
    @jax.jit
    def own_loop(learner, hyper, steps):
        def step(states, taken):
            alone = learner.update(states[0], taken, hyper)
            return (
                alone,
                learner.update(states[1], jax.tree.map(jnp.atleast_1d, taken), hyper),
            ), None

        (state, stream), _ = jax.lax.scan(step, (learner.init(), learner.init(streams=1)), steps)
        return state, stream.weights, learner.values(state, hyper), learner.value(state, 2, hyper)

    def padded(field, filler):
        return np.insert(np.asarray(field), [0, 7, 7], filler)

    fillers = dtd.Transition(-1, np.nan, 99, True, False, 9, 9, np.inf, False)
    state, stream, values, value = own_loop(learner, hyper, jax.tree.map(padded, steps, fillers))
    assert_alike(state, dtd.learn(learner, steps, hyper))
    assert_alike((stream, value), (state.weights, values[2]))
    assert not np.allclose(state.weights, learner.init().weights)
    dtd.save_state(tmp_path / "state.npz", state)
    assert_alike(dtd.load_state(tmp_path / "state.npz", learner), state)

    # A sweep takes a kernel, and its seed is `simulate`, whose derivative follows the same run.
    grid = {"gamma": 0.8, "lam": [0.3, 0.5], "seeds": 2, "keep_weights": True}
    results = dtd.sweep(problem, learner, **grid, **BUDGET)
    assert results["kernel"].all()

    def simulated(lam):
        run = dtd.simulate(problem, learner, hyper.replace(lam=lam), jax.random.key(1), **BUDGET)
        return run.error, run.state.weights.ravel()

    run, (slopes, _) = jax.jvp(simulated, (0.5,), (1.0,))
    one = results.sel(lam=0.5, seed=1).squeeze()
    assert_alike(run, (one["error"].values, one["weights"].values))
    assert np.isfinite(slopes).all()
    assert slopes.any()

    # Other numbers compile nothing.
    compilations.clear()
    other = LEARNERS[name](problem, 2 * features)
    own_loop(other, dtd.Hyper(0.7, 0.2), jax.tree.map(padded, steps, fillers))
    assert not compilations
