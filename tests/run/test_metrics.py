"""Each error on offer, beside its definition on the oracle's estimates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import cases
import devices
import dualtd_jax as dtd
import oracle
from dualtd_jax.sweeps import batches

pytestmark = pytest.mark.usefixtures("x64")
GRID = {"gamma": [0.5, 0.9], "lam": [0.3, 0.6], "step_size": 0.05, "seeds": 2}
BUDGET = {"episodes": 25, "max_steps": 4}
HYPER = dtd.Hyper(0.9, 0.6, 0.05)


def first_gap(learner, state, hyper, truth):
    return jnp.abs(learner.values(state, hyper)[0] - truth[0])


def by_definition(error, weights, values, arrays, problem, learner, features, matrices):
    (chain, reward), share = oracle.model(arrays), oracle.distribution(arrays, 4)
    gaps = values - oracle.values(arrays, 0.9)
    if error == "limit":
        limit = dtd.exact.fixed_point(problem, learner, HYPER, 4)
        gaps = values - learner.values(learner.init(limit), HYPER)
    elif error == "bellman":
        gaps = reward + 0.9 * chain[:, :5] @ values[:5] - values
        if weights.shape == (3,):
            root = np.sqrt(share)
            gaps = features @ np.linalg.lstsq(root[:, None] * features, root * gaps)[0]
    elif error == "occupancy":
        estimate = weights if weights.ndim == 2 else np.tensordot(weights, matrices, 1)
        gaps = np.linalg.norm(estimate - 0.1 * np.linalg.inv(np.eye(6) - 0.9 * chain), axis=1)
    special = {
        "unweighted": np.sqrt(np.mean(gaps[:5] ** 2)),
        "max": abs(gaps[:5]).max(),
        "own": abs(gaps[0]),
    }
    return special.get(error, np.sqrt(share @ gaps**2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("unweighted", "linear"),
        ("max", "table"),
        ("bellman", "table"),
        ("bellman", "dual, step"),
        ("limit", "dual, episode"),
        ("limit", "dual table"),
        ("occupancy", "dual table"),
        ("occupancy", "dual, step"),
        ("own", "linear"),
    ],
)
def test_errors_records_and_final_weights(arrays, problem, features, error, kind, monkeypatch):
    bases = dtd.bases.random(problem, k=3)
    given = {"own": first_gap, "occupancy": dtd.occupancy_error(bases, sampled=True)}.get(
        error, error
    )
    if kind == "dual table":
        monkeypatch.setattr(batches, "_NUMBERS_AT_ONCE", 1)
    learner, loop = cases.pair(kind, arrays, problem, features)
    steps = dtd.sample(problem, jax.random.key(1), **BUDGET)
    history = list(loop(steps, gamma=0.9, lam=0.6, alpha=lambda t: 0.05))
    known = arrays, problem, learner, features, np.asarray(bases.matrices())
    expected = [
        by_definition(error, *history[t], *known) for t in cases.episode_ends(steps)[[9, 19, 24]]
    ]

    options = BUDGET | {"error": given, "record_every": 10}
    results = dtd.sweep(problem, learner, **GRID, **options, keep_weights=True)
    run = results.sel(gamma=0.9, lam=0.6, seed=1).squeeze()
    assert (run["episode"].values.tolist(), run["kernel"].item()) == ([10, 20, 25], True)
    np.testing.assert_allclose(run["error"], expected, rtol=1e-9)
    np.testing.assert_allclose(run["weights"], history[-1][0].ravel(), atol=1e-12)
    alone = dtd.simulate(problem, learner, HYPER, jax.random.key(1), **options)
    np.testing.assert_allclose(alone.error, expected, rtol=1e-9)


def test_kept_weights_on_the_scan_and_in_a_folder(problem, features, tmp_path, monkeypatch):
    learners = {"w": dtd.dual_td(features, "end"), "v": dtd.tabular_td(6)}
    options = GRID | {"total_steps": 50, "record_every": 20, "keep_weights": True}
    dtd.sweep(problem, learners, **options | {"seeds": 1}, out=tmp_path)
    stored = dtd.sweep(problem, learners, **options, out=tmp_path)
    xarray.testing.assert_identical(stored, xarray.load_dataset(tmp_path / "results.nc"))
    assert stored["step"].values.tolist() == [20, 40, 50]
    np.testing.assert_allclose(stored["weights"].sel(learner="w").sum("weight"), 1)
    for change in (
        {"keep_weights": False},
        {"error": "max"},
        {"error": first_gap},
        {"record_every": 5},
    ):
        with pytest.raises(ValueError, match="different experiment"):
            dtd.sweep(problem, learners, **options | change, out=tmp_path)
    devices.without_kernels(monkeypatch)
    by_scan = dtd.sweep(problem, learners, **options)
    xarray.testing.assert_allclose(by_scan.drop_vars("kernel"), stored.drop_vars("kernel"))


def test_the_bellman_error_of_a_large_table():
    problem = dtd.problems.garnet(states=600, termination=0.1)
    values, hyper = np.cos(np.arange(601)), dtd.Hyper(0.9, 0, 0)
    table = dtd.tabular_td(601, weights=values)
    with pytest.warns(RuntimeWarning, match="scatter"):
        run = dtd.simulate(problem, table, hyper, jax.random.key(0), 1, error="bellman")
    gaps = problem.expected_reward + 0.9 * dtd.exact.chain(problem)[:, :600] @ values[:600] - values
    assert run.error[0] == pytest.approx(np.sqrt(dtd.exact.state_distribution(problem) @ gaps**2))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("maximum", "did you mean 'max'"),
        ("occupancy", "occupancy_error"),
        ("limit", "never settle"),
    ],
)
def test_errors_that_cannot_be_had(error, message):
    star = dtd.problems.baird_star()
    with pytest.raises(ValueError, match=message):
        dtd.sweep(star, dtd.td(dtd.features.baird(star)), gamma=0.99, episodes=1, error=error)


def test_the_error_of_m_needs_the_learners_own_bases(problem):
    own, other = (dtd.bases.random(problem, seed=seed) for seed in (0, 1))
    given = problem, dtd.dual_td(dtd.dual_features(own, problem)), HYPER, jax.random.key(0), 1
    assert dtd.simulate(*given, error=dtd.occupancy_error(own)).error < 1
    with pytest.raises(ValueError, match="not the Γ of these bases"):
        dtd.simulate(*given, error=dtd.occupancy_error(other))


def first_weights(learner, state, hyper, true_values):
    return state.weights[:2]


@pytest.mark.parametrize("path", ["kernel", "scan", "simulate"])
def test_several_metrics_at_once(problem, features, path, monkeypatch, x64):
    if path == "scan":
        devices.without_kernels(monkeypatch)
    learner, budget = dtd.td(features), {"episodes": 6, "max_steps": 4}
    metrics = {"w": first_weights, "worst": "max", "rms": "rms"}
    if path == "simulate":
        hyper, keys = dtd.Hyper(0.9, 0.5, 0.1), jax.vmap(jax.random.key)(np.arange(2))
        one = partial(dtd.simulate, problem, learner, hyper, **budget, metrics=metrics)
        _, errors, _, _ = runs = jax.vmap(one)(keys)
        found = {name: x[1] for name, x in (runs.metrics | {"error": errors}).items()}
    else:
        grid = {"gamma": [0.5, 0.9], "lam": 0.5, "step_size": [0.1, 1e30], "seeds": 2}
        results = dtd.sweep(problem, learner, **grid, **budget, metrics=metrics)
        assert results["w"].dims == (*results["error"].dims, "w_index")
        assert (
            results[list(metrics)].sel(step_size=1e30, episode=6).to_dataarray() == np.inf
        ).all()
        found = results.sel(gamma=0.9, step_size=0.1, seed=1).squeeze()

    steps = jax.device_get(dtd.sample(problem, jax.random.key(1), **budget))
    weights, trace, expected = np.zeros(3), np.zeros(3), []
    for step in map(steps.at, np.flatnonzero(steps.valid)):
        now, ahead = features[step.state], 0.9 * ~step.terminated * features[step.next_state]
        trace = step.ratio * (0.45 * trace + now)
        weights = weights + 0.1 * (step.reward + (ahead - now) @ weights) * trace
        if step.terminated or step.truncated:
            trace, expected = 0 * trace, [*expected, weights]
    gaps = np.array(expected) @ features.T - np.asarray(dtd.exact.values(problem, 0.9))
    np.testing.assert_allclose(found["w"], np.array(expected)[:, :2])
    np.testing.assert_allclose(found["worst"], np.abs(gaps[:, :5]).max(1))
    np.testing.assert_array_equal(found["rms"], found["error"])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["belman"], "bellman"),
        ([first_weights], "pass a mapping"),
        ({"error": "max"}, "cannot be named"),
        ({"gamma": "max"}, "gamma"),
        (["regret"], "for prediction"),
        ({"M": lambda learner, state, *_: state.weights[None]}, "a number or a vector"),
        ({"w": lambda learner, state, *_: state.weights}, "pad them"),
    ],
)
def test_bad_metrics_are_refused(problem, features, metrics, message):
    learners = {"linear": dtd.td(features), "table": dtd.tabular_td(problem)}
    with pytest.raises(ValueError, match=message):
        dtd.sweep(problem, learners, gamma=0.9, episodes=1, metrics=metrics)
