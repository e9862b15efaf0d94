import jax
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle


def test_random_bases_are_normalised_uniform_draws():
    problem = dtd.problems.mountain_car()
    matrices = np.asarray(jax.vmap(dtd.bases.random(problem, k=3).apply)(np.eye(222))).T
    np.testing.assert_allclose(matrices.sum(2), 1, rtol=1e-5)
    np.testing.assert_array_equal(matrices[:, 221], np.eye(222)[[221] * 3])
    draws = 111 * matrices[:, :221]
    assert draws.min() > 0
    assert draws.std() == pytest.approx(12**-0.5, rel=0.01)
    assert np.abs(np.corrcoef(draws.reshape(3, -1)) - np.eye(3)).max() < 0.02
    assert np.linalg.matrix_rank(draws[0]) == 221


def test_random_bases_depend_on_the_seed_and_not_on_precision(problem):
    def draw(seed):
        return np.asarray(dtd.dual_features(dtd.bases.random(problem, seed=seed), problem))

    with jax.enable_x64(True):
        double = draw(2**32 - 1)
    np.testing.assert_allclose(draw(2**32 - 1), double, atol=1e-6)
    assert np.abs(draw(1) - double).max() > 0.01


def test_bases_with_a_support_are_distributions_over_that_many_states():
    problem = dtd.problems.garnet(states=200, termination=0.1)
    bases = dtd.bases.random(problem, k=10, support=3)
    matrices = np.asarray(jax.vmap(bases.apply)(np.eye(201))).T
    np.testing.assert_allclose(matrices.sum(2), 1, rtol=1e-6)
    np.testing.assert_array_equal(matrices[:, 200], np.eye(201)[[200] * 10])
    drawn = matrices[:, :200] > 0
    assert drawn.sum(2).max() == 3
    assert drawn.sum(2).mean() == pytest.approx(3 - 3 / 201, abs=0.01)
    assert drawn.sum((0, 1)).std() == pytest.approx(30**0.5, rel=0.15)  # as Poisson counts are


def test_too_many_draws_are_refused_with_the_cure():
    problem = dtd.problems.garnet(states=100_000, actions=1, branching=2)
    with pytest.raises(ValueError, match="200,000,000,000 draws; pass support="):
        dtd.bases.random(problem, k=20)
    assert dtd.dual_features(dtd.bases.random(problem, k=20, support=2), problem).std() > 0.5


def test_dual_features_of_given_matrices(arrays, problem, x64):
    matrices = np.random.default_rng(0).dirichlet(np.ones(6), (4, 6))
    found = jax.jit(dtd.dual_features)(dtd.bases.from_matrices(matrices), problem)
    np.testing.assert_allclose(found, (matrices @ oracle.model(arrays)[1]).T, atol=1e-14)


def test_random_features_do_not_repeat_the_problems_draws():
    problem = dtd.problems.random_mdp(seed=0)
    features = dtd.features.random(problem, k=50, seed=0)
    assert (features.mean(), features.std()) == pytest.approx((0, 1), abs=0.05)
    assert not np.isin(features, np.random.default_rng(0).standard_normal(60_000)).any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: dtd.bases.from_matrices(np.eye(3)), r"matrices has shape \(3, 3\)"),
        (lambda p: dtd.bases.from_matrices(np.ones((1, 2, 2))), r"matrices\[0, 0, :\] sums to 2"),
        (lambda p: dtd.bases.random(p, k=0), "k is 0"),
        (lambda p: dtd.bases.random(p, support=7), "support is 7; .* from 1 to 6"),
        (lambda p: dtd.bases.random(p, seed=2**32), "seed is 4294967296"),
        (lambda p: dtd.bases.random(p).apply(np.ones(3)), r"reward has shape \(3,\)"),
        (
            lambda p: dtd.dual_features(dtd.bases.from_matrices([np.eye(2)]), p),
            "bases has 2 states",
        ),
    ],
)
def test_bad_bases(problem, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(problem)
