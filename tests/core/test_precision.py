"""One problem or learner in both precisions. JAX remembers how it last converted an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd

pytestmark = pytest.mark.optimized
HYPER, BUDGET = dtd.Hyper(0.9, 0.0, 0.1), {"episodes": 5, "max_steps": 7}
GAINS = [0.1, 0.7, 0.3]


class Scaled(dtd.TD):
    def __init__(self):
        self.gains = np.array(GAINS)

    def increment(self, memory, weights, sample, hyper):
        (direction, error), memory = super().increment(memory, weights, sample, hyper)
        return dtd.Increment(self.gains * direction, error), memory


class Wrapped:
    """No pytree, so its array is a constant of every trace."""

    def __init__(self, features):
        self.inner, self.gains = dtd.td(features), np.array(GAINS)

    def init(self):
        return self.inner.init()

    def update(self, state, step, hyper):
        state = self.inner.update(state, step, hyper)
        return state._replace(weights=self.gains * state.weights)

    def values(self, state, hyper):
        return self.inner.values(state, hyper)


LEARNERS = {
    "features": lambda problem, features: dtd.td(features),
    "dual table": lambda problem, features: dtd.dual_tabular_td(problem),
    "own rule": lambda problem, features: dtd.td(features, rule=Scaled()),
    "own learner": lambda problem, features: Wrapped(features),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LEARNERS)
def test_float64_after_a_float32_closure(arrays, features, kind):
    def build():
        problem = dtd.Problem.from_arrays(**arrays)
        return problem, LEARNERS[kind](problem, features)

    def errors(problem, learner, key):
        return dtd.simulate(problem, learner, HYPER, key, **BUDGET).error

    used = build()
    closure = jax.jit(lambda key: errors(*used, key))
    single = closure(jax.random.key(0))
    results = dtd.sweep(*used, gamma=0.9, step_size=0.1, seeds=1, dtype="float64", **BUDGET)
    with jax.enable_x64(True):
        double, expected = (np.array(errors(*x, jax.random.key(0))) for x in (used, build()))
    np.testing.assert_allclose(double, expected, rtol=1e-12)
    np.testing.assert_allclose(results["error"].squeeze(), expected, rtol=1e-12)
    np.testing.assert_allclose(single, expected, rtol=1e-5)


def test_exact_values_and_bases_after_a_float32_closure(arrays):
    problem = dtd.Problem.from_arrays(**arrays)
    bases = dtd.bases.from_matrices(arrays["transitions"].swapaxes(0, 1))
    closure = jax.jit(lambda gamma: bases.apply(dtd.exact.values(problem, gamma)))
    assert closure(0.0).dtype == jnp.float32
    with jax.enable_x64(True):
        expected = arrays["transitions"] @ problem.expected_reward
        np.testing.assert_allclose(closure(0.0), expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("build", [dtd.tabular_td, dtd.dual_tabular_td])
def test_compensated_tables_have_the_float64_gradient(problem, build):
    def loss(step_size):
        hyper = HYPER.replace(step_size=step_size)
        return dtd.simulate(problem, build(6), hyper, jax.random.key(0), **BUDGET).error.sum()

    with jax.enable_x64(True):
        expected = float(loss(0.1 + 1e-6) - loss(0.1 - 1e-6)) / 2e-6
    assert jax.grad(loss)(0.1) == pytest.approx(expected, rel=1e-4)


def test_a_state_moves_between_precisions():
    learner, log, hyper = dtd.tabular_td(1), dtd.Transition([0], [1], [0]), dtd.Hyper(0.5, 0.5)
    state = None
    for double in False, True, False:
        with jax.enable_x64(double):
            state = dtd.learn(learner, log, hyper, state)
        assert state.weights.dtype == (np.float64 if double else np.float32)
    whole = dtd.learn(learner, dtd.Transition([0] * 3, 1, 0), hyper)
    np.testing.assert_allclose(state.weights, whole.weights, rtol=1e-6)
