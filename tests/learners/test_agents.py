"""Users' own control learners and policies, and the returns of their episodes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax.run.kernels import cpu_acting

KEY = jax.random.key(0)
# Action 0 stays and action 1 goes right. Leaving state s pays s + 1, and state 3 is terminal.
MOVES = np.stack([np.eye(4), np.eye(4)[[1, 2, 3, 3]]], 1)
CORRIDOR = dtd.Problem.from_arrays(
    MOVES, [[-1, 1], [-1, 2], [-1, 3], [0, 0]], terminal=np.arange(4) == 3, initial=np.eye(4)[0]
)
BANDIT = dtd.Problem.from_arrays(
    np.eye(2)[np.ones((2, 3), int)], [[0, 1, 2], [0, 0, 0]], terminal=[False, True]
)


class State(NamedTuple):
    weights: Any


class Hesitant:
    """It stays put for its first `waits` steps, and sums its rewards. Its weights are a mapping."""

    def __init__(self, waits=0, right=1):
        self.waits, self.right = waits, right

    def init(self):
        return State({"steps": jnp.zeros(()), "rewards": jnp.zeros((4, 2))})

    def update(self, state, step, hyper):
        rewards = state.weights["rewards"].at[step.state, step.action].add(step.valid * step.reward)
        return State({"steps": state.weights["steps"] + step.valid, "rewards": rewards})

    def act(self, state, observation, key, hyper):
        return jnp.where(state.weights["steps"] < self.waits, 0, self.right)

    def action_values(self, state, hyper):
        return state.weights["rewards"]

    def values(self, state, hyper):
        return self.action_values(state, hyper).max(1)


@pytest.mark.parametrize("kernel", [True, False])
def test_a_users_agent_and_the_returns_of_its_episodes(kernel, monkeypatch):
    if not kernel:
        monkeypatch.setattr(cpu_acting, "_compiled", lambda shapes: None)
    options = {"gamma": 0.5, "seeds": 2, "max_steps": 4, "keep_weights": True}
    results = dtd.sweep(CORRIDOR, Hesitant(waits=5), episodes=3, **options).isel(seed=1).squeeze()
    assert results["kernel"] == kernel
    # Each action is chosen before the update that precedes it, so the agent waits six times.
    assert results["episode_return"].values.tolist() == [-4, -2 + 1 + 2, 6]
    assert results["episode_length"].values.tolist() == [4, 4, 3]
    rewards = np.array([[-6, 2], [0, 4], [0, 3], [0, 0]])
    assert results["weights"].values.tolist() == [*rewards.ravel(), 11]
    best = dtd.exact.policy_iteration(CORRIDOR, 0.5).action_values
    assert results["error"][-1] == pytest.approx(np.sqrt(np.mean((rewards - best)[:3] ** 2)))
    assert results["greedy_value"] == pytest.approx(1 + 0.5 * 2 + 0.25 * 3)


@pytest.mark.slow
def test_a_record_has_the_mean_of_the_episodes_since_the_last():
    given = CORRIDOR, Hesitant(waits=5), dtd.Hyper(0.5), KEY
    run = dtd.simulate(*given, episodes=5, max_steps=4, record_every=2)
    assert run.metrics["episode_return"].tolist() == [-1.5, 6, 6]
    run = dtd.simulate(*given, total_steps=12, max_steps=4, record_every=3)
    np.testing.assert_array_equal(run.metrics["episode_length"], [np.nan, 4, 4, 3])


@pytest.mark.slow
def test_an_agent_that_draws_from_its_key_gets_a_kernel():
    class Coin(Hesitant):
        def act(self, state, observation, key, hyper):
            return jax.random.bernoulli(key, 0.25).astype(int)

    results = dtd.sweep(CORRIDOR, Coin(), gamma=0.5, seeds=4, episodes=500)
    assert results["kernel"].all()
    assert results["episode_length"].mean() == pytest.approx(3 / 0.25, rel=0.05)


def test_an_action_that_is_not_offered_is_refused():
    with pytest.raises(ValueError, match="does not offer"):
        dtd.sweep(CORRIDOR, Hesitant(waits=2, right=2), gamma=0.5, seeds=1, episodes=2, max_steps=4)


class Ranked(dtd.Policy):
    extra_settings = {"favour": 2.0}

    def probabilities(self, values, hyper):
        return hyper.favour ** (values[:, None] > values).sum(1).astype(float)


class Mixed(Ranked, dtd.EpsilonGreedy):
    def check_settings(self, hyper):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "policy", "setting", "weights"),
    [
        (dtd.sarsa, dtd.Softmax(), {"temperature": 2.0}, np.exp(np.arange(3) / 2)),
        (dtd.dual_q_learning, dtd.Softmax(), {"temperature": 2.0}, np.exp(np.arange(3) / 2)),
        (dtd.q_learning, Ranked(), {"favour": 3.0}, 3.0 ** np.arange(3)),
        (dtd.sarsa, Mixed(), {"favour": 3.0}, 3.0 ** np.arange(3)),
    ],
)
def test_a_policy_explores_with_its_own_probabilities(kind, policy, setting, weights):
    learner, grid = kind(BANDIT, policy=policy), {"gamma": 0.9, "step_size": 1, "seeds": 4}
    results = dtd.sweep(BANDIT, learner, episodes=5000, **grid, **setting)
    assert results["kernel"].all()
    assert "epsilon" not in results.dims
    taken = results["episode_return"].isel(episode=slice(200, None)).values.round().astype(int)
    shares = np.bincount(taken.ravel()) / taken.size
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.012)


def test_a_rule_sees_the_probabilities_with_which_actions_were_chosen():
    class Probabilities(dtd.Rule):
        """Each visit adds 1/μ to a weight, which thus tends to the number of episodes."""

        def increment(self, memory, weights, sample, hyper):
            return dtd.Increment(sample.features, 1 / sample.behavior_probability), memory

    learner = dtd.q_learning(BANDIT, rule=Probabilities())
    run = dtd.simulate(BANDIT, learner, dtd.Hyper(0.9, 0, 1, epsilon=0.6), KEY, 20_000)
    np.testing.assert_allclose(run.state.weights[:3], 20_000, rtol=0.04)


def test_a_folder_tells_policies_apart(tmp_path):
    options = {"gamma": 0.9, "seeds": 1, "episodes": 3, "out": tmp_path}
    first = dtd.sweep(BANDIT, dtd.sarsa(BANDIT, policy=dtd.Softmax()), **options)
    again = dtd.sweep(BANDIT, dtd.sarsa(BANDIT, policy=dtd.Softmax()), **options)
    xarray.testing.assert_identical(first, again)
    with pytest.raises(ValueError, match="has changed"):
        dtd.sweep(BANDIT, dtd.sarsa(BANDIT), **options)
