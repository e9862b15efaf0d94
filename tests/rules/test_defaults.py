"""The default step sizes, where fixed ones stall or blow up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import defaults
import dualtd_jax as dtd

REWARDS = np.where(np.random.default_rng(0).random(100_000) < 0.1, 1e4, 0)
ONE_STATE = dtd.Transition(np.zeros(len(REWARDS), int), REWARDS, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "gamma", "lam"),
    [
        ("table", 0.99, 0),
        ("table", 0.99, 1),
        ("dual, random", 0.9, 0.5),
        ("primal, with a constant", 0.99, 0),
    ],
)
def test_shifted_and_scaled_rewards(kind, gamma, lam):
    problem = defaults.with_rewards(dtd.problems.random_mdp(3, 40), shift=1000, scale=1000)
    case = problem, defaults.learners(problem)[kind], gamma, lam
    assert defaults.left(*case) < (2 * defaults.tuned(*case) if kind == "table" else 0.1)


@pytest.mark.parametrize("scale", [1, 1000])
def test_features_that_hardly_change_do_not_blow_up_without_a_discount(scale):
    car = dtd.problems.mountain_car()
    features = scale * np.c_[np.ones(222), np.linspace(0, 1e-3, 222)]
    results = dtd.sweep(car, dtd.td(features), gamma=1, lam=[0, 0.9], seeds=4, total_steps=10**5)
    assert (results["error"].max("step") < 3 * results["initial_error"]).all()
    assert (results["error"][..., -1] < results["initial_error"]).all()


class Whole(dtd.Rule):
    """TD(0), with all of its update in the direction."""

    def increment(self, memory, weights, sample, hyper):
        error = sample.signal + dtd.dot(
            hyper.gamma * sample.next_features - sample.features, weights
        )
        return dtd.Increment(error * sample.features, jnp.ones_like(error)), memory


@pytest.mark.parametrize(
    "learner", [dtd.td([[1]], rule=Whole()), dtd.tabular_td(1, rule=Whole())], ids=repr
)
def test_a_rule_whose_direction_is_no_trace(learner):
    state = dtd.learn(learner, ONE_STATE, dtd.Hyper(0.5))
    assert state.weights[0] == pytest.approx(2 * REWARDS.mean(), rel=0.1)


def test_the_default_takes_over_from_a_given_step_size():
    learner = dtd.td([[1]])
    state = dtd.learn(learner, ONE_STATE, dtd.Hyper(0.5, 0, 0.001))
    found, fresh = (
        dtd.learn(learner, ONE_STATE, dtd.Hyper(0.5), x)
        for x in (state, learner.init(state.weights))
    )
    np.testing.assert_allclose(found.weights, fresh.weights, rtol=1e-5)


def test_gradients_with_tiny_rewards():
    states = np.random.default_rng(0).integers(3, size=201)

    def total(lam, scale):
        log = dtd.Transition(states[:-1], scale * np.cos(np.arange(200)), states[1:])
        return dtd.learn(dtd.td(np.eye(3)), log, dtd.Hyper(0.9, lam)).weights.sum() / scale

    np.testing.assert_allclose(jax.grad(total)(0.5, 1e-10), jax.grad(total)(0.5, 1.0), rtol=1e-2)
