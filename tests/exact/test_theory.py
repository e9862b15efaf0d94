"""The paper's lemmas and theorem, over seeded random problems, and where they stop holding."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualtd_jax as dtd
from dualtd_jax import exact

STATES, K, SLACK = 7, 3, 1 + 1e-9


class Draw:
    """A problem with skewed, partly absent transitions, its bases, and two arbitrary matrices."""

    def __init__(self, seed, gamma, lam):
        rng, self.gamma, self.lam = np.random.default_rng(seed), gamma, lam
        transitions = rng.dirichlet(np.full(STATES, 0.4), (STATES, 2)) + 1e-4
        transitions /= transitions.sum(-1, keepdims=True)
        rewards, policy = rng.normal(size=(STATES, 2)), rng.dirichlet([1, 1], STATES)
        self.problem = dtd.Problem.from_arrays(transitions, rewards, policy)
        self.chain, self.reward = (
            np.einsum("sa,san->sn", policy, transitions),
            (policy * rewards).sum(1),
        )
        self.steady = np.linalg.matrix_power(self.chain, 2**20)[0]
        self.steady /= self.steady.sum()
        self.features = (rng.dirichlet(np.full(STATES, 0.3), (K, STATES)) @ self.reward).T
        self.first, self.second = rng.normal(size=(2, STATES, STATES))
        self.weights, self.hyper = rng.normal(size=K), dtd.Hyper(gamma, lam)
        self.truth = (1 - gamma) * np.linalg.inv(np.eye(STATES) - gamma * self.chain)

    def norm(self, matrix):
        return float(exact.pseudo_norm(self.problem, matrix))

    def operator(self, matrix):
        return np.asarray(exact.td_operator(self.problem, matrix, self.gamma, self.lam))

    def on_values(self, estimate):
        """T on a vector, through a matrix that gives that vector."""
        return (
            self.operator(np.outer(estimate, self.reward) / (self.reward @ self.reward))
            @ self.reward
        )

    def error(self, weights):
        gap = self.features @ weights - self.truth @ self.reward
        return np.sqrt(self.steady @ gap**2) / (1 - self.gamma)

    def limit(self, project):
        return np.asarray(
            exact.fixed_point(self.problem, dtd.dual_td(self.features, project), self.hyper)
        )


def for_any_draw(test):
    lams = st.sampled_from([0.0, 1.0]) | st.floats(0.01, 0.95)

    @settings(max_examples=15)
    @given(st.builds(Draw, st.integers(0, 10**6), st.floats(0.1, 0.95), lams))
    def in_float64(draw):
        with jax.enable_x64(True):
            test(draw)

    return in_float64


@for_any_draw
def test_the_operator_is_equation_7_or_8(d):
    total, returns, power = 0, 0, np.eye(STATES)
    for m in range(800):
        returns, power = returns + (1 - d.gamma) * power, d.gamma * d.chain @ power
        total = total + (1 - d.lam) * d.lam**m * (returns + power @ d.first)
    np.testing.assert_allclose(d.operator(d.first), returns if d.lam == 1 else total, atol=1e-10)


@for_any_draw
def test_lemmas_1_to_3_bound_the_norms(d):
    assert d.norm(d.first) == pytest.approx(np.sqrt(d.steady @ (d.first @ d.reward) ** 2))
    assert d.norm(d.chain @ d.first) <= SLACK * d.norm(d.first)
    one = d.norm(np.eye(STATES))
    assert d.norm(exact.occupancy(d.problem, d.gamma)) <= SLACK * one
    factor = exact.contraction(d.gamma, d.lam)
    assert d.norm(d.operator(d.first)) <= SLACK * ((1 - factor) * one + factor * d.norm(d.first))


@for_any_draw
def test_lemmas_4_and_5_a_tight_contraction_towards_the_truth(d):
    factor = float(exact.contraction(d.gamma, d.lam))
    assert (
        d.norm(d.operator(d.first) - d.operator(d.second))
        <= factor * d.norm(d.first - d.second) + 1e-12
    )
    level = np.ones((STATES, STATES))  # constant values shrink by exactly the factor
    assert d.norm(d.operator(d.first + level) - d.operator(d.first)) == pytest.approx(
        factor * d.norm(level), abs=1e-12
    )
    assert factor <= d.gamma
    np.testing.assert_allclose(d.operator(d.truth), d.truth, atol=1e-12)


@for_any_draw
def test_lemma_6_and_theorem_1(d):
    projection, limit = np.asarray(exact.projection(d.problem, d.features)), d.limit(None)
    weighted = d.features.T * d.steady
    np.testing.assert_allclose(
        projection, d.features @ np.linalg.solve(weighted @ d.features, weighted), atol=1e-8
    )
    np.testing.assert_allclose(
        projection @ d.on_values(d.features @ limit), d.features @ limit, atol=1e-9
    )
    least = d.norm(projection @ d.truth - d.truth) / (1 - d.gamma)
    bound = exact.error_bound(d.problem, dtd.dual_td(d.features, None), d.hyper)
    assert bound == pytest.approx((1 - d.gamma * d.lam) / (1 - d.gamma) * least)
    assert least / SLACK <= d.error(limit) <= SLACK * bound


@for_any_draw
def test_lemmas_7_to_9_the_mean_update(d):
    matrix, offset = map(
        np.asarray, exact.expected_update(d.problem, dtd.dual_td(d.features), d.hyper)
    )
    trace, term = 0, d.features.T * d.steady
    for _ in range(800):
        trace, term = trace + term, d.gamma * d.lam * term @ d.chain
    np.testing.assert_allclose(
        matrix, trace @ (d.gamma * d.chain @ d.features - d.features), atol=1e-10
    )
    np.testing.assert_allclose(offset, (1 - d.gamma) * trace @ d.reward, atol=1e-10)
    update, estimate = matrix @ d.weights + offset, d.features @ d.weights
    np.testing.assert_allclose(
        update, d.features.T * d.steady @ (d.on_values(estimate) - estimate), atol=1e-10
    )
    gap = d.weights - d.limit(None)
    assert gap @ update <= (d.gamma - 1) * d.steady @ (d.features @ gap) ** 2 / SLACK < 0


@pytest.mark.slow
@for_any_draw
def test_the_bound_that_holds_on_the_simplex(d):
    bound = exact.simplex_error_bound(d.problem, dtd.dual_td(d.features), d.hyper)
    least = bound * (1 - d.gamma) / (1 - d.gamma * d.lam)
    assert least <= SLACK * min(map(d.error, np.random.default_rng(0).dirichlet(np.ones(K), 200)))
    assert least / SLACK <= d.error(d.limit("step")) <= SLACK * bound


def test_theorem_1_fails_after_projection(x64):
    problem, hyper = dtd.Problem.from_arrays(np.full((2, 1, 2), 0.5), [1, 0]), dtd.Hyper(0.9)
    features = dtd.dual_features(dtd.bases.from_matrices([np.eye(2), [[1, 0], [1, 0]]]), problem)

    def error(project):
        weights = exact.fixed_point(problem, dtd.dual_td(features, project), hyper)
        return np.sqrt(np.mean((features @ weights - np.array([0.55, 0.45])) ** 2))

    assert exact.error_bound(problem, dtd.dual_td(features), hyper) == pytest.approx(0, abs=1e-12)
    assert [error(None), error("end"), error("step")] == pytest.approx([0, 0.356, 0.411], abs=5e-4)
    on_simplex = exact.simplex_error_bound(problem, dtd.dual_td(features), hyper)
    assert on_simplex * (1 - 0.9) ** 2 == pytest.approx(0.318, abs=5e-4)
