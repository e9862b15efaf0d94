"""The CPU's kernels, in every layout and through every call, beside the oracle's loops."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cases
import dualtd_jax as dtd
from dualtd_jax.run import learn
from dualtd_jax.run.kernels import cpu, cpu_walk
from dualtd_jax.run.kernels.cpu_layout import Layout
from dualtd_jax.translator import native
from learners.test_extending import Awkward, PlainTable

LAYOUTS = {
    "alone": Layout(),
    "in turns": Layout(turns=4),
    "settings": Layout(settings=4),
    "shared traces": Layout(settings=8, repeats=2),
    "seeds": Layout(seeds=4),
}
BUDGET = {"episodes": 700, "max_steps": 5}  # more than a block, and episodes end unevenly


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def assert_sweep_follows(loop, learner, arrays, problem):
    """Neither five step sizes nor eleven seeds fill their vectors."""
    sizes = np.linspace(0.01, 0.05, 5)
    grid = {"gamma": [0.5, 0.9], "lam": [0.2, 0.6, 0.8], "step_size": sizes}
    results = dtd.sweep(problem, learner, **grid, seeds=11, **BUDGET)
    assert results["kernel"].all()
    for seed, size in (0, 0.05), (5, 0.01), (10, 0.04):
        steps = dtd.sample(problem, jax.random.key(seed), **BUDGET)
        history = loop(steps, gamma=0.9, lam=0.6, alpha=lambda t, size=size: size)
        run = results.sel(gamma=0.9, lam=0.6, seed=seed, step_size=size).squeeze()
        assert run["updates"] == steps.valid.sum() > cpu_walk.BLOCK
        expected = cases.errors(history, arrays, 0.9, 5)[cases.episode_ends(steps)]
        np.testing.assert_allclose(run["error"], expected, rtol=1e-9)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["linear", "dual, step", "dual, every 3", "dual, episode"])
def test_every_layout(arrays, problem, features, kind, layout, monkeypatch, x64):
    monkeypatch.setattr(Layout, "best_for", lambda *args, **kwargs: LAYOUTS[layout])
    learner, loop = cases.pair(kind, arrays, problem, features)
    assert_sweep_follows(loop, learner, arrays, problem)


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("layout", ["in turns", "shared traces"])
def test_weights_that_fill_no_vector(arrays, problem, layout, vector_bytes, monkeypatch, x64):
    monkeypatch.setattr(Layout, "best_for", lambda *args, **kwargs: LAYOUTS[layout])
    monkeypatch.setattr(native, "vector_bytes", lambda: vector_bytes)
    features = np.random.default_rng(0).normal(size=(6, 75 + vector_bytes // 32)) / 9
    learner, loop = cases.pair("dual, step", arrays, problem, features)
    assert_sweep_follows(loop, learner, arrays, problem)


@pytest.mark.parametrize("k", [2, 7, 16])
@pytest.mark.parametrize("seeds", [4, 16])
def test_rows_of_features_are_turned_into_lanes(arrays, problem, k, seeds, monkeypatch, x64):
    monkeypatch.setattr(Layout, "best_for", lambda *args, **kwargs: Layout(seeds=seeds))
    features = np.random.default_rng(0).normal(size=(6, k)) / 4
    learner, loop = cases.pair("linear", arrays, problem, features)
    assert_sweep_follows(loop, learner, arrays, problem)


@pytest.mark.parametrize("layout", ["alone", "in turns", "seeds"])
def test_each_run_keeps_its_own_last_state(arrays, problem, features, layout, monkeypatch, x64):
    monkeypatch.setattr(Layout, "best_for", lambda *args, **kwargs: LAYOUTS[layout])
    learner, loop = cases.pair("dual, episode", arrays, problem, features)
    keys, hyper = jax.random.split(jax.random.key(0), 7), dtd.Hyper(0.9, 0.6, 0.05)
    budget = BUDGET | {"episodes": 520}  # some runs end in the first block, and some after it
    states = jax.vmap(lambda key: dtd.simulate(problem, learner, hyper, key, **budget).state)(keys)
    assert states.steps.min() < cpu_walk.BLOCK < states.steps.max()
    for key, weights in zip(keys, states.weights, strict=True):
        steps = dtd.sample(problem, key, **budget)
        *_, (expected, _) = loop(steps, gamma=0.9, lam=0.6, alpha=lambda t: 0.05)
        np.testing.assert_allclose(weights, expected, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("lam", [0, 0.7])
@pytest.mark.parametrize("kind", ["table", "dual table", "linear", "dual, episode"])
def test_a_long_log_with_gaps(arrays, problem, features, kind, lam, monkeypatch, x64):
    monkeypatch.setattr(learn, "_STEPS_AT_ONCE", 1200)
    learner, loop = cases.pair(kind, arrays, problem, features)
    steps = jax.tree.map(np.asarray, dtd.sample(problem, jax.random.key(0), 400, 5))
    steps = steps._replace(valid=steps.valid & (np.arange(len(steps.valid)) % 97 > 0))
    *_, (expected, _) = loop(steps, gamma=0.9, lam=lam, alpha=None)
    state = dtd.learn(learner, steps, dtd.Hyper(0.9, lam))
    np.testing.assert_allclose(state.weights, expected, rtol=0, atol=1e-11)
    assert state.steps == steps.valid.sum() > learn._FEWEST_STEPS_FOR_A_KERNEL


def test_a_log_may_be_overwritten_once_learn_returns():
    log = dtd.Transition(np.zeros(10**6, np.int32), native._aligned(10**6, np.dtype("f4")), 0)
    log.reward[:] = 1
    state = dtd.learn(dtd.tabular_td(1), log, dtd.Hyper(0.5, step_size=0.5))
    log.reward[:] = 0
    assert state.weights[0] == pytest.approx(2)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_simulate(arrays, problem, features, axes, monkeypatch, x64):
    """Over settings or keys it is one call of the kernel, and over both a call for each pair."""
    plans, plan = [], cpu.SharingPlan.cut
    monkeypatch.setattr(cpu.SharingPlan, "cut", lambda *args: plans.append(args) or plan(*args))
    gammas, keys = np.array([0.5, 0.9, 0.7]), jax.random.split(jax.random.key(0), 3)
    learner, loop = cases.pair("dual, step", arrays, problem, features)

    def errors(gamma, key):
        return dtd.simulate(problem, learner, dtd.Hyper(gamma, 0.6, 0.05), key, 20, 1000).error

    arguments = [x if axis == 0 else x[1] for x, axis in zip((gammas, keys), axes, strict=True)]
    found = jax.vmap(errors, axes)(*arguments)
    steps = dtd.sample(problem, keys[1], 20, 1000)
    history = loop(steps, gamma=0.9, lam=0.6, alpha=lambda t: 0.05)
    expected = cases.errors(history, arrays, 0.9, 1000)[cases.episode_ends(steps)]
    np.testing.assert_allclose(found[1], expected, rtol=1e-9)
    assert len(plans) == (3 if axes == (0, 0) else 1)


def test_the_path_is_recorded_and_a_fallback_explained(problem, features):
    jax.clear_caches()
    learners = {
        "M": (dtd.dual_tabular_td(problem), {"lam": 0}),
        "odd": Awkward(features, 3, "explained"),
    }
    with pytest.warns(RuntimeWarning, match="Awkward runs as a scan.* uses the type key"):
        results = dtd.sweep(problem, learners, gamma=0.9, lam=0.5, step_size=0.1, episodes=2)
    assert results["kernel"].all("seed").squeeze().values.tolist() == [
        [True, False],
        [False, False],
    ]
    assert results.attrs["device"] == "cpu"


def test_first_use_from_several_threads(problem, features):
    jax.clear_caches()
    run = partial(dtd.sweep, problem, dtd.td(features), gamma=0.9, lam=0.5, seeds=5, episodes=50)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: run()["error"], range(4)))
    for errors in found:
        np.testing.assert_allclose(errors, run()["error"], rtol=1e-4)


def test_a_step_too_deep_to_translate_takes_the_scan():
    def features(observation):
        return reduce(lambda x, _: x[::-1], range(1000), observation * jnp.arange(20) / 20)

    log, hyper = dtd.Transition(np.ones(1024), 1, np.ones(1024)), dtd.Hyper(0.5, 0, 0.1)
    learner = dtd.td(features)
    with pytest.warns(RuntimeWarning, match="compiling .* failed with RecursionError"):
        state = dtd.learn(learner, log, hyper)
    assert learner.value(state, 1.0, hyper) == pytest.approx(2, 1e-4)


def test_empty_arrays_and_batches(problem):
    class WithBuffer(PlainTable):
        def init(self):
            return super().init()._replace(other=jnp.zeros(0))

        def update(self, state, step, hyper):
            return super().update(state, step, hyper)._replace(other=state.other)

    def errors(learner, size):
        return dtd.simulate(problem, learner, dtd.Hyper(0.9, 0, size), jax.random.key(0), 20).error

    np.testing.assert_allclose(errors(WithBuffer(), 0.1), errors(PlainTable(), 0.1))
    assert jax.vmap(partial(errors, PlainTable()))(jnp.zeros(0)).shape == (0, 20)
