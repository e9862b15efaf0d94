import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle

pytestmark = pytest.mark.optimized
GRID = {"gamma": [0.9, 0.5], "lam": [0, 0.4, 0.8], "step_size": np.linspace(0.01, 0.1, 13)}
BUDGET = {"episodes": 40, "max_steps": 5}


@pytest.mark.parametrize("project", ["step", "episode", "end"])
def test_divergence_is_marked_and_kept_whatever_the_projection(problem, features, project):
    learner, sizes = dtd.dual_td(features, project), [0.05, 1e12]
    results = dtd.sweep(problem, learner, gamma=0.9, step_size=sizes, seeds=3, **BUDGET).squeeze()
    assert results["diverged"].values.tolist() == [[False] * 3, [True] * 3]
    mean = results["error"].mean("seed")
    assert np.isfinite(mean[0]).all()
    assert np.isposinf(mean[1]).all()
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0, 1e12), jax.random.key(0), **BUDGET)
    assert run.diverged
    assert np.isposinf(run.error).all()


def test_divergence_starts_at_a_million_times_the_scale_and_is_for_good():
    """v′ − 2 = (1 − α/2)(v − 2). The error triples for 15 steps, and then α=2 removes it."""
    problem = dtd.Problem.from_arrays([[[1]]], [1])
    learner = dtd.tabular_td(1, schedule=lambda t: jnp.where(t < 15, 8, 2))
    budget = {"episodes": 20, "max_steps": 1}
    run = dtd.simulate(problem, learner, dtd.Hyper(0.5, 0, 1), jax.random.key(0), **budget)
    results = dtd.sweep(problem, learner, gamma=0.5, step_size=1, seeds=1, **budget)
    assert run.state.weights[0] == pytest.approx(2)
    for errors in run.error, results["error"].squeeze():
        np.testing.assert_allclose(errors, [*(2 * 3 ** np.arange(1, 13)), *[np.inf] * 8], 1e-6)


def test_tiny_features_are_not_mistaken_for_divergence(problem, features):
    learners = {"usual": dtd.td(features), "tiny": dtd.td(features * 1e-9)}
    errors = dtd.sweep(problem, learners, gamma=0.9, seeds=2, **BUDGET)["error"]
    np.testing.assert_allclose(errors[0], errors[1], rtol=1e-4)


def test_a_dual_table_diverges_where_its_rewards_do_not_show_it():
    flat = dtd.Problem.from_arrays(np.full((3, 1, 3), 1 / 3), rewards=[0, 0, 0])
    grid = {"gamma": 0.9, "step_size": [0.5, 2.5], "seeds": 1, "episodes": 3, "max_steps": 25}
    results = dtd.sweep(flat, dtd.dual_tabular_td(flat), **grid)
    assert results["diverged"].values.ravel().tolist() == [False, True]


@pytest.mark.parametrize(
    "build", [dtd.tabular_td, dtd.td, lambda x, **k: dtd.dual_td(x, None, **k)]
)
def test_a_blow_up_between_two_records_is_not_forgotten(build):
    """With α = 20 at first, the weight passes 1e16 and is back at the truth within an episode."""
    still = dtd.Problem.from_arrays([[[1]]], rewards=[2])
    learner = build(1 if build is dtd.tabular_td else [[1]], schedule=lambda t: 1 / (1 + t / 10))
    results = dtd.sweep(still, learner, gamma=0.5, step_size=[2, 20], seeds=1, episodes=2)
    assert results["diverged"].values.ravel().tolist() == [False, True]


def test_a_diverged_run_stays_so_when_resumed(problem):
    table, key = dtd.tabular_td(problem), jax.random.key(0)
    blown = table.init(weights=np.full(6, 1e9))
    run = dtd.simulate(problem, table, dtd.Hyper(0.5, 0, 0.5), key, 2, state=blown)
    assert run.diverged
    assert np.isinf(run.error).all()


def test_divergence_does_not_depend_on_what_is_recorded():
    """At λ = 1 and α = 0.4, some runs on the random walk blow up and then recover."""
    walk, steps = dtd.problems.random_walk(), 2000
    table, grid = dtd.tabular_td(walk), {"gamma": 1, "lam": 1, "step_size": 0.4}
    expected, recovered = [], []
    for seed in range(12):
        run = dtd.sample(walk, jax.random.key(seed), total_steps=steps)
        history = oracle.table(run, walk.states, 1, 1, lambda t: 0.4)
        values = np.array([np.zeros(walk.states), *(x for _, x in history)])
        now, then = (values[np.arange(steps), x[:steps]] for x in (run.state, run.next_state))
        errors = run.reward[:steps] + then * ~run.terminated[:steps] - now
        recovered.append(np.abs(values[-1]).max() <= 1e6)
        expected.append(bool(np.abs(errors).max() > 2e6 or not recovered[-1]))
    assert 0 < sum(np.logical_and(expected, recovered)) < 12

    for recording in {"record_every": 1}, {"record_every": steps}, {"error": "max"}:
        results = dtd.sweep(walk, table, **grid, seeds=12, total_steps=steps, **recording).squeeze()
        assert results["diverged"].values.tolist() == expected
        lost = np.isinf(results["error"].values.reshape(12, -1))
        assert lost.any(1).tolist() == expected
        assert (lost[:, 1:] >= lost[:, :-1]).all()

    seed = np.argmax(np.logical_and(expected, recovered))
    log = dtd.Log.from_steps(dtd.sample(walk, jax.random.key(seed), total_steps=steps), walk)
    assert dtd.sweep_log(log, table, **grid, held_out=log, records=1)["diverged"].all()


def test_an_error_that_is_not_finite_is_no_divergence(problem):
    def error(learner, state, hyper, values):
        return jnp.sqrt(jnp.where(state.steps % 2 == 0, -1.0, 4.0))

    table, budget = dtd.tabular_td(problem), {"total_steps": 4, "error": error}
    run = dtd.simulate(problem, table, dtd.Hyper(0.9), jax.random.key(0), **budget)
    results = dtd.sweep(problem, table, gamma=0.9, seeds=1, **budget).squeeze()
    for errors, diverged in (run.error, run.diverged), (results["error"], results["diverged"]):
        np.testing.assert_array_equal(errors, [2, np.inf, 2, np.inf])
        assert not diverged


def test_a_projection_hides_no_blow_up_on_observations():
    points = np.random.default_rng(0).normal(size=(200, 2))
    log, learner = dtd.Log.from_arrays(points, 1), dtd.dual_td(lambda x: x)
    results = dtd.sweep_log(log, learner, gamma=0.5, step_size=[0.1, 1e12], held_out=log)
    assert results["diverged"].values.ravel().tolist() == [False, True]
