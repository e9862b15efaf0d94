"""Environments: the built-in ones against Gymnasium, policies, gymnax, and the default errors."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax.core.programs import digest
from dualtd_jax.run.kernels import source_trial
from dualtd_jax.run.task import Task
from dualtd_jax.sources.samplers import sampler_of
from dualtd_jax.sweeps import identity
from sources.test_own_sources import take

KEY = jax.random.key(1)


def reset(key):
    return 0, jnp.zeros(1)


def step(key, cell, action):
    """A corridor of three cells. Action 1 moves on, and each step costs 1."""
    cell += action
    return cell, jnp.array([cell], float), -1, cell == 3


def one_hot(observation):
    return 1.0 * (jnp.arange(3) == observation[0])


CORRIDOR = dtd.Environment(reset, step, actions=2, low=0, high=3)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("mountain_car", "MountainCar-v0"), ("cart_pole", "CartPole-v1"), ("acrobot", "Acrobot-v1")],
)
def test_steps_equal_gymnasiums(name, theirs, x64):
    env, theirs = getattr(dtd.envs, name)(), gymnasium.make(theirs).unwrapped
    box = dtd.envs.acrobot(angles=True) if name == "acrobot" else env
    rng = np.random.default_rng(0)
    states = rng.uniform(box.low, box.high, (500, len(box.low)))
    actions = rng.integers(env.actions, size=500)
    _, seen, rewards, ended = jax.device_get(
        jax.jit(jax.vmap(partial(env.step, KEY)))(states, actions)
    )
    assert 0 < ended.sum() < 500
    for at, (state, action) in enumerate(zip(states, actions, strict=True)):
        theirs.reset()
        theirs.state = state
        observation, reward, terminated, *_ = theirs.step(action)
        if name == "mountain_car":  # The book's track ends at the goal.
            observation[0] = min(observation[0], 0.5)
        np.testing.assert_allclose(seen[at], observation, 1e-6, 1e-7)
        assert (rewards[at], ended[at]) == (reward, terminated)
    starts = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 500))[1]
    others = [theirs.reset(seed=seed)[0] for seed in range(500)]
    np.testing.assert_allclose(*(np.quantile(x, [0, 1], 0) for x in (starts, others)), atol=0.003)


def test_puddle_world_has_its_noise_puddles_and_goal():
    still = jax.jit(partial(dtd.envs.puddle_world(noise=0).step, KEY))
    for start, action, end, reward in [
        ((0.02, 0.1), 0, (0, 0.1), -1),
        ((0.15, 0.7), 1, (0.2, 0.7), -21),
        ((0.48, 0.41), 2, (0.48, 0.36), -21),
        ((0.45, 0.7), 3, (0.45, 0.75), -81),
        ((0.95, 0.92), 3, (0.95, 0.97), -1),
    ]:
        found = still(jnp.array(start), action)
        np.testing.assert_allclose([*found[1], *found[2:]], [*end, reward, end[0] > 0.9], 1e-5)
    env, keys = dtd.envs.puddle_world(), jax.random.split(KEY, 10_000)
    moved = jax.jit(jax.vmap(lambda key: env.step(key, jnp.full(2, 0.5), 1)[1]))(keys)
    np.testing.assert_allclose(np.cov(moved.T), 1e-4 * np.eye(2), atol=5e-6)
    assert 1.85 < jax.jit(jax.vmap(env.reset))(keys)[1].sum(1).max() < 1.9


def test_steps_carry_the_behaviors_action_and_the_ratio():
    def policy(observation):
        return jnp.where(observation[0] == 0, jnp.array([0, 1]), jnp.array([0.4, 0.6]))

    steps = dtd.sample(CORRIDOR.with_policy(policy, [0.75, 0.25]), KEY, total_steps=4000)
    action, at_start = np.asarray(steps.action), steps.state[:, 0] == 0
    assert action.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(steps.next_state - steps.state, action[:, None])
    target = np.where(at_start, action, 0.4 + 0.2 * action)
    np.testing.assert_allclose(steps.target_probability, target, 1e-6)
    np.testing.assert_allclose(steps.behavior_probability, 0.75 - 0.5 * action)
    np.testing.assert_allclose(steps.ratio, target / (0.75 - 0.5 * action), 1e-6)


def test_only_a_step_that_draws_needs_random_bits():
    car = dtd.envs.mountain_car()
    cases = (car, True), (car, False), (dtd.envs.puddle_world(), True)
    assert [sampler_of(*case).is_deterministic for case in cases] == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", dtd.envs.__all__)
def test_a_kernel_takes_the_same_steps_as_jax(name, monkeypatch):
    sampler = sampler_of(getattr(dtd.envs, name)())
    monkeypatch.setattr(dtd.Environment, "is_built_in", lambda _: False)  # or it would be trusted
    assert source_trial.passes(sampler, Task(dtd.td(one_hot), None))


def test_a_built_in_environment_is_stored_by_its_name_and_policy():
    car, puddles = dtd.envs.mountain_car(), dtd.envs.puddle_world
    assert identity.of_problem(car) == digest("mountain_car()")
    policies = [0, 0, 1], lambda x: jnp.eye(3)[2 * (x[1] > 0)], lambda x: jnp.eye(3)[2 * (x[1] < 0)]
    envs = car, *map(car.with_policy, policies), puddles(), puddles(0.1), CORRIDOR
    assert len(set(map(identity.of_problem, envs))) == len(envs)


def test_gymnaxs_time_limit_truncates_where_the_step_led():
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    env = dtd.Environment.from_gymnax(env, params.replace(max_steps_in_episode=15))
    steps = jax.device_get(dtd.sample(env, KEY, total_steps=300))
    ends = np.flatnonzero(steps.terminated | steps.truncated)
    lengths, cut = np.diff(ends, prepend=-1), steps.truncated[ends]
    assert set(lengths[cut]) == {15}
    assert lengths[~cut].min() < 15
    ours = jax.vmap(partial(dtd.envs.cart_pole().step, KEY))(steps.state, steps.action)
    np.testing.assert_allclose(steps.next_state, ours[1], atol=1e-6)
    np.testing.assert_array_equal(steps.terminated, ours[3])
    learner = dtd.sarsa((None, 2), lambda x: x)
    results = dtd.sweep(env, learner, gamma=0.9, epsilon=1, seeds=2, episodes=20)
    assert results["kernel"].all()
    assert results["episode_length"].max() == 15


@pytest.mark.parametrize("path", ["kernel", pytest.param("gpu", marks=pytest.mark.slow)])
def test_control_is_scored_by_its_return(path, monkeypatch):
    learner, device = dtd.sarsa((None, 2), one_hot), take(path, monkeypatch)
    grid = {"gamma": 1, "step_size": [0.5, 50], "epsilon": [0, 1], "seeds": 2, "device": device}
    results = dtd.sweep(CORRIDOR, learner, **grid, episodes=40, max_steps=20).squeeze()
    good, bad = results.sel(step_size=0.5, epsilon=0), results.sel(step_size=50, epsilon=1)
    assert results.attrs["error_name"] == "Negative return"
    assert results["kernel"].all()
    np.testing.assert_array_equal(good["error"], good["episode_length"])
    assert good["error"].values[:, -1].tolist() == [3, 3]
    assert bad["diverged"].all()
    assert np.isposinf(bad["error"][:, -1]).all()


def test_the_error_before_an_episode_ends_is_that_episodes_so_far():
    hyper, learner = dtd.Hyper(1, step_size=0.1), dtd.sarsa((None, 3), lambda x: x)
    run = dtd.simulate(dtd.envs.mountain_car(), learner, hyper, KEY, max_steps=3, total_steps=5)
    assert run.error.tolist() == [1, 2, 3, 3, 3]


def test_prediction_is_scored_against_the_targets_values_where_the_behavior_goes(tmp_path):
    # The target takes 1.25 steps a cell, with variance 0.3125, however episodes are cut off.
    # In its 3 steps, the behaviour visits the cells 1.75, 1 and 0.25 times.
    env, shares = CORRIDOR.with_policy([0.2, 0.8], [0.5, 0.5]), np.array([1.75, 1, 0.25]) / 3
    cells, error = np.array([3, 2, 1]), dtd.monte_carlo_error(states=4000, rollouts=16)
    options = {"step_size": 0.001, "seeds": 1, "max_steps": 3, "error": error, "out": tmp_path}
    sweep = partial(dtd.sweep, env, dtd.td(one_hot), episodes=10**5, record_every=10**5, **options)
    results = sweep(gamma=1)
    noise = np.sqrt(shares @ (0.3125 * cells) / 16)
    assert results["kernel"].all()
    assert results["initial_error"].item() == pytest.approx(
        np.sqrt(shares @ (1.25 * cells) ** 2 + noise**2), rel=0.01
    )
    assert results["error"].item() == pytest.approx(noise, rel=0.1)
    grown = sweep(gamma=0)
    assert grown["initial_error"].item() == pytest.approx(1)
    assert grown.attrs["monte_carlo_error_at_gamma_1"] == pytest.approx(noise, rel=0.03)


def test_a_surface_has_the_first_observation_along_its_x_axis():
    learner = dtd.td(lambda x: x, weights=np.array([1.0, 100.0]))
    state = learner.init(observation=np.zeros(2))
    ax = dtd.plots.value_surface(dtd.envs.mountain_car(), learner, state, dtd.Hyper(1))
    corners = ax.collections[0].get_coordinates()
    centres = (corners[1:, 1:] + corners[:-1, :-1]) / 2
    np.testing.assert_allclose(ax.collections[0].get_array(), centres @ [1, 100], atol=1e-5)
    assert ax.get_xlim() == (-1.2, 0.5)


def run(env, gamma=0.9):
    error = dtd.monte_carlo_error(states=2, rollouts=2)
    dtd.simulate(env, dtd.td(one_hot), dtd.Hyper(gamma), KEY, 5, error=error)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dtd.Environment(reset, step, 2, [0, 0], [1, 1]), "low has shape"),
        (lambda: dtd.Environment(lambda key: 0, step, 2, 0, 1), "reset must return"),
        (lambda: run(dtd.Environment(reset, lambda *x: step(*x)[1:], 2)), "step must return"),
        (lambda: run(dtd.Environment(reset, lambda *x: x[2] and x, 2)), "step cannot be traced"),
        (lambda: CORRIDOR.with_policy([1, 0, 0]), "a probability for each action"),
        (lambda: CORRIDOR.with_policy(lambda x: [0.5, 0.6]), "sums to 1.1"),
        (lambda: CORRIDOR.with_policy(None, [1, 0]), r"behavior\[1\] is 0"),
        (lambda: run(CORRIDOR.with_policy(lambda x: jnp.append(x, 1))), "did not sum to 1"),
        (lambda: run(CORRIDOR.with_policy([1, 0]), gamma=1), "not terminated keep 100.0%"),
        (lambda: run(dtd.Environment(reset, lambda *x: (*reset(0), np.nan, 1), 2)), "not finite"),
        (lambda: dtd.Environment.from_gymnax(gymnasium.make("CartPole-v1")), "gymnax 1.0"),
    ],
)
def test_what_is_malformed_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
