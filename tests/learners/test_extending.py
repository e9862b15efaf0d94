"""Rules and learners written here, as a user would write them."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cases
import dualtd_jax as dtd
import oracle
from dualtd_jax.run.kernels.cache import warn_once

GRID = {"gamma": [0.5, 0.9], "step_size": [0.02, 0.05, 0.1], "seeds": 2}
BUDGET = {"episodes": 30, "max_steps": 5}


def assert_sweep_matches(arrays, problem, learner, loop):
    results = dtd.sweep(problem, {"mine": learner}, **GRID, **BUDGET)
    steps = dtd.sample(problem, jax.random.key(1), **BUDGET)
    expected = cases.errors(loop(steps, 0.9, 0.05), arrays, 0.9, 5)[cases.episode_ends(steps)]
    found = results["error"].sel(gamma=0.9, step_size=0.05, seed=1).squeeze()
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0, 0.05), jax.random.key(1), **BUDGET)
    np.testing.assert_allclose(run.error, expected, rtol=1e-4)


class ResidualGradient(dtd.Rule):
    def increment(self, memory, weights, sample, hyper):
        slope = sample.features - hyper.gamma * sample.next_features
        return dtd.Increment(sample.ratio * slope, sample.signal - dtd.dot(slope, weights)), memory


@pytest.mark.slow
@pytest.mark.parametrize("tabular", [False, True])
def test_a_rule_runs_on_features_and_tables(arrays, problem, features, tabular):
    features = np.eye(6) if tabular else features

    def loop(steps, gamma, alpha):
        w = np.zeros(features.shape[1])
        for s, r, s2, terminated, _, rho in oracle.rows(steps):
            slope = features[s] - gamma * features[s2] * (not terminated)
            w = w + alpha * rho * (r - slope @ w) * slope
            yield w, features @ w

    rule = ResidualGradient()
    learner = dtd.tabular_td(6, rule=rule) if tabular else dtd.td(features, rule=rule)
    assert_sweep_matches(arrays, problem, learner, loop)


def test_a_rule_reads_its_own_setting():
    class Scaled(dtd.TD):
        def increment(self, memory, weights, sample, hyper):
            (direction, error), memory = super().increment(memory, weights, sample, hyper)
            return dtd.Increment(direction, hyper.beta * error), memory

    learner, log = dtd.tabular_td(1, rule=Scaled()), dtd.Transition([0], [1], [0])
    assert dtd.learn(learner, log, dtd.Hyper(0.5, 0, 0.5, beta=3)).weights[0] == 1.5
    with pytest.raises(AttributeError, match=r"Hyper\(..., beta="):
        dtd.learn(learner, log, dtd.Hyper(0.5))


class State(NamedTuple):
    weights: jax.Array
    other: object = None


class PlainTable:
    """No base class, no pytree, and everyday indexing."""

    def init(self):
        return State(jnp.zeros(6))

    def update(self, state, step, hyper):
        v = state.weights
        error = step.reward + hyper.gamma * ~step.terminated * v[step.next_state] - v[step.state]
        return State(v.at[step.state].add(step.valid * hyper.step_size * step.ratio * error))

    def values(self, state, hyper):
        return state.weights


def test_any_object_with_the_three_methods(arrays, problem):
    def loop(steps, gamma, alpha):
        return oracle.table(steps, 6, gamma, 0, lambda t: alpha)

    assert_sweep_matches(arrays, problem, PlainTable(), loop)


def test_a_changed_attribute_is_not_served_from_the_cache(compilations):
    class Constant(dtd.Learner):
        def __init__(self, guess):
            self.guess = guess

        def init(self):
            return State(jnp.zeros(1))

        def update(self, state, step, hyper):
            return State(jnp.full(1, self.guess))

        def values(self, state, hyper):
            return state.weights

    class Push(dtd.Rule):
        def increment(self, memory, weights, sample, hyper):
            return dtd.Increment(sample.features, jnp.asarray(self.guess)), memory

    log, hyper = dtd.Transition([0], [0], [0]), dtd.Hyper(0.5, 0, 1)
    learner, rule = Constant(0.0), Push()
    for guess in 1.0, 2.0:
        learner.guess = rule.guess = guess
        assert dtd.learn(learner, log, hyper).weights[0] == guess
        assert dtd.learn(dtd.tabular_td(1, rule=rule), log, hyper).weights[0] == guess
    compilations.clear()
    dtd.learn(Constant(2.0), log, hyper)
    dtd.learn(dtd.tabular_td(1, rule=rule), log, hyper)
    assert compilations == []


def test_a_change_deep_inside_a_rule_is_not_served_from_the_cache():
    class Push(dtd.Rule):
        def increment(self, memory, weights, sample, hyper):
            return dtd.Increment(sample.features, jnp.asarray(self.config["push"].size)), memory

    log, rule = dtd.Transition([0], [0], [0]), Push()
    rule.config = {"push": SimpleNamespace()}
    rule.config["push"].owner = rule
    for size in 1.0, 2.0:
        rule.config["push"].size = size
        assert dtd.learn(dtd.tabular_td(1, rule=rule), log, dtd.Hyper(0.5, 0, 1)).weights[0] == size


class Awkward(NamedTuple):
    """Linear TD(0) by way of operations that no kernel can hold, with a key and a counter."""

    features: np.ndarray
    size: int
    name: str

    def init(self):
        return State(jnp.zeros(self.size), {"key": jax.random.key(0), "count": 0})

    def update(self, state, step, hyper):
        f, f2 = jnp.take(self.features, jnp.stack([step.state, step.next_state]), axis=0)
        w = jnp.linalg.solve(jnp.eye(self.size), jax.checkpoint(lambda w: w)(state.weights))
        order = jnp.argsort(w)
        w = jnp.zeros_like(w).at[order].set(jax.nn.relu(w[order]) + jnp.minimum(w[order], 0))
        ahead = jax.lax.cond(step.terminated, lambda: 0 * w[0], lambda: hyper.gamma * f2 @ w)
        change = (
            hyper.step_size * step.ratio * (jnp.outer(f, step.reward + ahead - f @ w) @ jnp.eye(1))
        )
        other = {"key": jax.random.split(state.other["key"])[0], "count": state.other["count"] + 1}
        return State(w + step.valid * change[:, 0], other)

    def values(self, state, hyper):
        return self.features @ state.weights


@pytest.mark.slow
def test_a_learner_that_cannot_be_translated(arrays, problem, features):
    def loop(steps, gamma, alpha):
        return oracle.linear(steps, features, gamma, 0, lambda t: alpha)

    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="Awkward runs as a scan") as caught:
        assert_sweep_matches(arrays, problem, Awkward(features, 3, "awkward"), loop)
    assert len(caught) == 1


def test_values_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"values returned shape \(6,\); return \(4,\)"):
        dtd.sweep(dtd.problems.random_mdp(states=4), PlainTable(), **GRID, **BUDGET)
