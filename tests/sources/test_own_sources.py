"""A simulator that a user has written, in place of a finite problem, on every path."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import devices
import dualtd_jax as dtd
from dualtd_jax.core import bits
from dualtd_jax.core.xla import translating
from dualtd_jax.run.kernels import cpu_acting
from learners.test_extending import PlainTable, State

BUDGET = {"episodes": 30, "max_steps": 6}
KEY = jax.random.key(1)


class Drift(dtd.Source):
    """A point drifts right from 0, is paid its position, and stops beyond 1."""

    actions = 2

    def __init__(self, speed=0.4):
        self.speed = speed

    def init(self, random):
        return {"x": 0.1 * random.uniform(), "steps": 0}

    def step(self, world, action, random):
        x = world["x"] + self.speed * random.uniform() * (1 if action is None else 1 + action)
        return {"x": x, "steps": world["steps"] + 1}, x, x > 1

    def observe(self, world):
        return jnp.stack([world["x"], world["steps"] / 8])


class Countdown(dtd.Source):
    """From state 3, each step costs 1 and goes down with probability one half."""

    def init(self, random):
        return 3

    def step(self, state, action, random):
        state -= random.uniform() < 0.5
        return state, -1, state == 0


def features(observation):
    return jnp.append(observation, 1)


def first_weight(learner, state, hyper, true_values):
    assert true_values is None
    return state.weights[0]


def by_numpy(steps, step_size):
    weights, trace, firsts = np.zeros(3), np.zeros(3), []
    for step in map(steps.at, np.flatnonzero(steps.valid)):
        now, ahead = (
            np.append(step.state, 1),
            0.9 * ~step.terminated * np.append(step.next_state, 1),
        )
        trace = 0.45 * trace + now
        weights = weights + step_size * (step.reward + (ahead - now) @ weights) * trace
        if step.terminated or step.truncated:
            trace, firsts = 0 * trace, [*firsts, weights[0]]
    return np.array(firsts)


def take(path, monkeypatch):
    if path == "scan":
        monkeypatch.setattr(cpu_acting, "_compiled", lambda shapes: None)
    elif path == "gpu":
        devices.with_gpu(monkeypatch)
    return "gpu" if path == "gpu" else "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["kernel", "scan", "gpu"])
def test_a_sweep_learns_from_the_steps_that_sample_gives(path, monkeypatch, x64):
    grid = {"gamma": 0.9, "lam": 0.5, "step_size": [0.05, 0.1], "seeds": 2}
    grid["device"] = take(path, monkeypatch)
    results = dtd.sweep(Drift(), dtd.td(features), **grid, **BUDGET, error=first_weight)
    assert (results["kernel"] == (path != "scan")).all()
    steps = dtd.sample(Drift(), KEY, **BUDGET)
    assert steps.terminated.any()
    assert steps.truncated.any()
    one = results.sel(seed=1, step_size=0.1).squeeze()
    np.testing.assert_allclose(one["error"], by_numpy(steps, 0.1))
    assert one["updates"] == steps.valid.sum()


@pytest.mark.slow
def test_simulate_follows_a_changed_source_and_has_a_derivative(x64):
    source, hyper = Drift(), dtd.Hyper(0.9, 0.5, 0.1)
    run = partial(dtd.simulate, learner=dtd.td(features), hyper=hyper, key=KEY, error=first_weight)
    for source.speed in 0.4, 0.5:
        expected = by_numpy(dtd.sample(source, KEY, **BUDGET), 0.1)
        np.testing.assert_allclose(run(source, **BUDGET).error, expected)
    slope = jax.grad(lambda speed: run(Drift(speed), **BUDGET).error[-1])(0.5)
    nearby = by_numpy(dtd.sample(Drift(0.5 + 1e-7), KEY, **BUDGET), 0.1)
    assert slope == pytest.approx((nearby[-1] - expected[-1]) / 1e-7, rel=1e-4)


def test_a_table_finds_a_sources_values_and_a_folder_knows_the_source(tmp_path):
    def start_value(learner, state, hyper, true_values):
        return learner.value(state, 3, hyper)

    options = {"gamma": 1, "episodes": 20_000, "record_every": 20_000, "error": start_value}
    sweep = partial(dtd.sweep, learners=dtd.tabular_td(4), **options, out=tmp_path)
    sweep(Countdown(), seeds=1)
    np.testing.assert_allclose(sweep(Countdown(), seeds=3)["error"], -6, rtol=0.03)
    assert dtd.report(tmp_path).exists()
    with pytest.raises(ValueError, match="the problem has changed"):
        sweep(type("Longer", (Countdown,), {"init": lambda *_: 2})(), seeds=3)


def test_control_on_a_source(monkeypatch, tmp_path, x64):
    options = {"gamma": 0.9, "step_size": 0.1, "seeds": 3, "error": first_weight, **BUDGET}
    learner = dtd.q_learning((None, 2), features)
    results = dtd.sweep(Drift(), learner, **options, out=tmp_path)
    assert results["kernel"].all()
    assert (results["episode_length"].sum("episode") == results["updates"]).all()
    take("scan", monkeypatch)
    by_scan = dtd.sweep(Drift(), learner, **options)
    xarray.testing.assert_allclose(by_scan.drop_vars("kernel"), results.drop_vars("kernel"))


class Queue(dtd.Source):
    def init(self, random):
        return 0, random.key()

    def observe(self, world):
        return world[0]

    def step(self, world, action, random):
        length, (key, used) = world[0], jax.random.split(world[1])
        length = jax.lax.cond(random.uniform() < 0.7, lambda: jnp.minimum(length + 1, 3), lambda: 0)
        return (length, key), jax.random.normal(random.key()) + jax.random.uniform(used), False


@pytest.mark.parametrize(
    ("learner", "path"), [(dtd.tabular_td(4), "kernel"), (PlainTable(), "scan")]
)
def test_a_sweeps_seed_is_simulates_even_with_jax_keys(learner, path, monkeypatch):
    def last_weight(learner, state, hyper, true_values):
        return state.weights[3]

    options = {"gamma": 0.9, "step_size": 1e-3, "seeds": [1], "error": last_weight} | BUDGET
    run = dtd.simulate(Queue(), learner, dtd.Hyper(0.9, 0, 1e-3), KEY, **BUDGET, error=last_weight)
    results = dtd.sweep(Queue(), learner, **options, device=take(path, monkeypatch))
    assert results["kernel"].item() == (path == "kernel")
    assert run.error[-1] != 0
    np.testing.assert_allclose(results["error"].squeeze(), run.error, 1e-5)


def test_a_plain_agent_acts_on_observations():
    class Hasty:
        def init(self):
            return State(jnp.zeros(1))

        def update(self, state, step, hyper):
            return State(state.weights + step.valid * step.action)

        def act(self, state, observation, key, hyper):
            return 1

        def values(self, state, hyper):
            return state.weights

    results = dtd.sweep(Drift(), Hasty(), gamma=0.9, seeds=2, **BUDGET, error=first_weight)
    assert (results["error"] == results["episode_length"].cumsum("episode")).all()


def test_uniform_numbers_have_finite_logarithms(monkeypatch):
    for word in 0, 2**32 - 1:
        monkeypatch.setattr(bits, "threefry", lambda *_, x=word: (jnp.uint32(x), None))
        assert 0 < dtd.Random(bits.NO_BITS).uniform() < 1
    with pytest.raises(ValueError, match="whole number"):
        dtd.Random(bits.NO_BITS).uniform((4,))


class Mistranslated(Countdown):
    def step(self, state, action, random):
        return state - 1, -1.0 - translating.value, state == 1


def test_a_source_is_checked_against_jax_before_its_kernel_is_used():
    with pytest.warns(RuntimeWarning, match="its source gave other steps"):
        run = dtd.simulate(
            Mistranslated(), dtd.tabular_td(4), dtd.Hyper(1, 0, 1), KEY, 3, error=lambda *_: 0
        )
    assert run.state.weights.tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize(
    ("source", "learner", "error", "message"),
    [
        (Drift(), dtd.td(features), "bellman", "no exact values"),
        (Drift(), dtd.tabular_td(4), first_weight, "not one integer"),
        (Countdown(), dtd.sarsa((4, 2)), first_weight, "no actions"),
        (Countdown(), dtd.tabular_td(3), first_weight, "has no row for"),
        (Drift(np.nan), dtd.td(features), first_weight, "not finite"),
        (Drift(np.ones(2)), dtd.td(features), first_weight, "the same shapes"),
    ],
)
def test_what_does_not_fit_is_refused(source, learner, error, message):
    with pytest.raises(ValueError, match=message):
        dtd.sweep(source, learner, gamma=0.9, seeds=1, **BUDGET, error=error)
