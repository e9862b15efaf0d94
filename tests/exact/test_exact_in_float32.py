"""Exact solutions under JAX's default precision, where float32's own arithmetic is far off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax import exact
from dualtd_jax.exact.precision import in_float64

pytestmark = pytest.mark.optimized
# Two states that swap, pay 1 a step and end once in a million steps.
SLOW = dtd.Problem.from_arrays(
    [[[0.3, 0.7 - 1e-6, 1e-6]], [[0.6, 0.4 - 1e-6, 1e-6]], [[0, 0, 1]]],
    [1, 1, 0],
    terminal=[0, 0, 1],
)


def test_float64_lasts_through_jit_vmap_and_derivatives():
    @in_float64
    def cubed(x, y):
        return ((x + 1e8) - 1e8) ** 3 * y, jnp.argmax(jnp.stack([x, y]))

    def first(x):
        return cubed(x, 2.0)[0]

    x = jnp.array([0.5, 3.0])
    slope = jax.grad(first)
    for function, expected in (first, 2 * x**3), (slope, 6 * x**2), (jax.grad(slope), 12 * x):
        for found in jax.vmap(function)(x), jax.vmap(jax.jit(function))(x):
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, expected, rtol=1e-6)
    total = jax.jit(jax.grad(lambda x: jax.lax.map(first, x).sum()))
    np.testing.assert_allclose(total(x), 6 * x**2, rtol=1e-6)
    assert jax.jit(cubed)(1.0, 2.0)[1].dtype == np.int32


def test_long_episodes_have_their_values_traced_or_not():
    def solutions(problem, gamma):
        visits = exact.successor_representation(problem, gamma)[0, :2].sum()
        best = exact.policy_iteration(problem, gamma).values[0]
        return exact.values(problem, gamma)[0], exact.start_value(problem, gamma), visits, best

    for found in solutions(SLOW, 1), jax.jit(solutions)(SLOW, 1.0):
        np.testing.assert_allclose(found, 1e6, rtol=1e-6)
    assert jax.grad(lambda x: exact.values(SLOW, x)[0])(1.0) == pytest.approx(1e12, rel=1e-5)
    assert exact.occupancy(SLOW, 1 - 1e-6)[0, 2] == pytest.approx(0.5, rel=1e-5)


def test_simulate_judges_long_episodes_by_their_values():
    hyper, key = dtd.Hyper(1), jax.random.key(0)
    run = dtd.simulate(SLOW, dtd.q_learning(SLOW), hyper, key, 1)
    np.testing.assert_allclose([run.initial_error, run.greedy_value, run.optimal_value], 1e6, 1e-6)


def test_episodes_too_long_for_float64_are_refused():
    uphill = np.eye(61)[np.minimum(np.arange(61) + 1, 60)] / 2 + np.eye(61)[0] / 2
    problem = dtd.Problem.from_arrays(uphill[:, None], np.ones(61), terminal=np.arange(61) == 60)
    with pytest.raises(ValueError, match="use a lower gamma"):
        exact.values(problem, 1)


def test_the_limit_of_nearly_dependent_features():
    """Their span has the exact values, which the limit then has too."""
    problem = dtd.Problem.from_arrays(np.full((2, 1, 2), 0.5), [1, 0])
    learner, hyper = dtd.td([[1, 1], [1, 1 + 2.0**-17]]), dtd.Hyper(0.9)
    weights = jax.jit(exact.fixed_point)(problem, learner, hyper)
    np.testing.assert_allclose(weights, [5.5 + 2**17, -(2**17)], rtol=1e-6)
    run = dtd.simulate(problem, learner, hyper, jax.random.key(0), 1, error="limit")
    assert run.initial_error == pytest.approx(np.sqrt((5.5**2 + 4.5**2) / 2), rel=1e-6)
