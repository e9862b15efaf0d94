import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cases
import devices
import dualtd_jax as dtd

KEY = jax.random.key(5)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_errors_match_the_oracle_across_blocks(arrays, problem, features, kind, x64):
    learner, loop = cases.pair(kind, arrays, problem, features)
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.6, 0.05), KEY, 1500, max_steps=5)
    steps = dtd.sample(problem, KEY, 1500, max_steps=5)
    assert steps.valid.sum() > 4096
    history = list(loop(steps, gamma=0.9, lam=0.6, alpha=lambda t: 0.05))
    expected = cases.errors(history, arrays, 0.9, 5)[cases.episode_ends(steps)]
    np.testing.assert_allclose(run.error, expected, rtol=1e-9)
    np.testing.assert_allclose(learner.values(run.state, dtd.Hyper(0.9)), history[-1][1], atol=1e-9)
    assert not run.diverged


def test_a_budget_of_steps(arrays, problem, features, x64):
    learner, loop = cases.pair("dual, episode", arrays, problem, features)
    budget = {"total_steps": 5003, "max_steps": 5}
    history = loop(dtd.sample(problem, KEY, **budget), gamma=0.9, lam=0.6, alpha=None)
    recorded = np.r_[6:5003:6, 5003]
    expected = cases.errors(history, arrays, 0.9, 5)[recorded - 1]
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.6), KEY, **budget)
    np.testing.assert_allclose(run.error, expected, rtol=1e-9)
    results = dtd.sweep(problem, learner, gamma=0.9, lam=0.6, seeds=[5], **budget)
    np.testing.assert_allclose(results["error"].squeeze(), expected, rtol=1e-9)
    np.testing.assert_array_equal(results["step"], recorded)
    assert results["updates"].item() == 5003


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dual table", "linear", "dual, step", "dual, episode"])
def test_grad_matches_finite_differences(arrays, problem, features, kind, x64):
    def loss(numbers):
        learner = cases.pair(kind, arrays, problem, features * numbers[3])[0]
        return dtd.simulate(problem, learner, dtd.Hyper(*numbers[:3]), KEY, 1500, 5).error.mean()

    at = np.array([0.8, 0.5, 0.05, 0.3])
    differences = [(loss(at + h) - loss(at - h)) / 2e-7 for h in 1e-7 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(at), differences, rtol=1e-5, atol=1e-8)


def test_grad_through_a_schedules_closure(problem, features, x64):
    def loss(rate):
        learner = dtd.td(features, schedule=lambda t: 1 / (1 + rate * t))
        return dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.5, 0.1), KEY, 20, 5).error[-1]

    low, high = jax.vmap(loss)(np.array([0.1 - 1e-6, 0.1 + 1e-6])).tolist()
    assert jax.grad(loss)(0.1) == pytest.approx((high - low) / 2e-6, rel=1e-6)


def test_grad_is_finite_at_zero_error():
    still = dtd.Problem.from_arrays([[[1]]], [0])

    def loss(size):
        return dtd.simulate(
            still, dtd.tabular_td(1), dtd.Hyper(0.5, 0, size), KEY, 2, 2
        ).error.sum()

    assert jax.grad(loss)(0.1) == 0


def test_vmap_over_keys_settings_and_problems():
    problems = [dtd.problems.random_mdp(seed, states=4, actions=2) for seed in range(2)]
    keys, sizes = jax.random.split(KEY, 70), np.array([0.1, 0.3])

    def error(problem, size, key):
        learner = dtd.dual_tabular_td(problem)
        return dtd.simulate(problem, learner, dtd.Hyper(0.9, 0, size), key, 3, 6).error

    mapped = error
    for axes in (None, None, 0), (None, 0, None), (0, None, None):
        mapped = jax.vmap(mapped, axes)
    together = jax.jit(mapped)(jax.tree.map(lambda *x: jnp.stack(x), *problems), sizes, keys)
    for p, s, k in (0, 0, 0), (1, 0, 69), (0, 1, 33):
        np.testing.assert_allclose(together[p, s, k], error(problems[p], sizes[s], keys[k]), 1e-5)


def test_the_path_for_other_devices_agrees(problem, features, monkeypatch):
    def errors(device):
        given = problem, dtd.dual_td(features, "episode"), dtd.Hyper(0.9, 0.5, 0.05)
        run = jax.vmap(lambda key: dtd.simulate(*given, key, 1200, 5, device=device).error)
        return run(jax.random.split(KEY, 3))

    devices.with_gpu(monkeypatch)
    np.testing.assert_allclose(errors("gpu"), errors("cpu"), rtol=1e-4)


def test_a_generous_step_limit_costs_nothing(problem):
    """The limit allows 2×10¹¹ steps."""
    run = dtd.simulate(problem, dtd.tabular_td(problem), dtd.Hyper(0.9), KEY, 100, 2 * 10**9)
    assert run.error[-1] < run.initial_error


def test_new_numbers_do_not_recompile(compilations):
    def run(seed, *numbers):
        problem = dtd.problems.random_mdp(seed, states=7, actions=2)
        learner = dtd.dual_td(dtd.dual_features(dtd.bases.random(problem, 3, seed), problem))
        hyper, key = dtd.Hyper(*numbers), jax.random.key(seed)
        dtd.learn(learner, dtd.sample(problem, key, 2, 5), hyper)
        learner.update(learner.init(), dtd.Transition(seed, seed, 0), hyper)
        return float(dtd.simulate(problem, learner, hyper, key, 2, 5).error[-1])

    first = run(0, 0.9, 0.5, 0.1)
    assert compilations
    compilations.clear()
    assert run(1, np.float32(0.5), 1, np.float64(0.3)) != first
    assert compilations == []


def test_float32_under_strict_promotion_with_huge_rewards(arrays):
    def errors(scale):
        problem = dtd.Problem.from_arrays(**arrays | {"rewards": arrays["rewards"] * scale})
        with jax.numpy_dtype_promotion("strict"):
            return dtd.simulate(problem, dtd.tabular_td(6), dtd.Hyper(0.9, 0.5), KEY, 9, 5).error

    np.testing.assert_allclose(errors(1e25) / 1e25, errors(1), rtol=1e-4)


def test_mistakes_are_named(problem):
    endless = dtd.problems.random_mdp(states=6)
    for arguments, message in [
        ((problem, dtd.tabular_td(5), dtd.Hyper(0.9)), "built for 5 states and the problem has 6"),
        ((endless, dtd.tabular_td(6), dtd.Hyper(1)), "gamma is 1, but an episode may never"),
        ((problem, dtd.dual_tabular_td(6), dtd.Hyper(1)), "gamma is 1; the dual form"),
        ((problem, dtd.tabular_td(6), 0.9), "hyper is a float"),
        ((np.eye(6), dtd.tabular_td(6), dtd.Hyper(0.9)), "problem is a ndarray"),
    ]:
        with pytest.raises(ValueError, match=message):
            dtd.simulate(*arguments, KEY, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dual, step"])
def test_grad_of_a_mean_over_keys_and_settings(arrays, problem, features, kind, x64):
    learner = cases.pair(kind, arrays, problem, features)[0]

    def error(size, key):
        return dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.5, size), key, 5, 6).error[-1]

    @jax.jit
    def loss(sizes):
        over_keys = jax.vmap(error, (None, 0))
        return jax.vmap(over_keys, (0, None))(sizes, jax.random.split(KEY, 3)).mean()

    at = np.array([0.05, 0.1])
    differences = [(loss(at + h) - loss(at - h)) / 2e-7 for h in 1e-7 * np.eye(2)]
    np.testing.assert_allclose(jax.grad(loss)(at), differences, rtol=1e-5)


def test_a_resumed_run_starts_a_new_episode(problem):
    table, hyper = dtd.tabular_td(problem), dtd.Hyper(0.9, 0.9, 0.1)
    traced = table.init()._replace(memory=jnp.ones(6))
    fresh, resumed = (
        dtd.simulate(problem, table, hyper, KEY, 2, 5, state=x) for x in (table.init(), traced)
    )
    np.testing.assert_array_equal(resumed.error, fresh.error)
