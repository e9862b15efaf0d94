import itertools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dualtd_jax as dtd
import oracle

entries = st.one_of(st.floats(-3, 3), st.floats(-1e6, 1e6), st.sampled_from([0.0, 0.5, 1.0]))
vectors = st.sampled_from([1, 2, 3, 5, 8, 13, 17, 40]).flatmap(
    lambda k: st.lists(entries, min_size=k, max_size=k).map(np.array)
)


@given(vectors)
def test_simplex_projection_is_optimal(w):
    with jax.enable_x64(True):
        point = np.asarray(dtd.project_simplex(w))
    assert point.min() >= 0
    assert point.sum() == pytest.approx(1, abs=1e-12)
    # No vertex lies at an acute angle to the way back to w.
    back = w - w.max() - point
    assert back.max() - back @ point <= 1e-12


@given(vectors)
def test_hyperplane_projection_is_optimal_and_changes_nothing_after_it(w):
    with jax.enable_x64(True):
        point = np.asarray(dtd.project_hyperplane(w))
        np.testing.assert_allclose(dtd.project_simplex(point), dtd.project_simplex(w), atol=1e-8)
    assert point.sum() == pytest.approx(1, abs=1e-7)
    assert np.ptp(w - point) < 1e-8


@pytest.mark.parametrize("k", range(1, 17))
def test_the_sorting_network_sorts(k, x64):
    """A network that sorts all vectors of two values sorts everything."""
    high = np.array(list(itertools.product([False, True], repeat=k)))
    by_count = np.array([oracle.simplex(0.1 * (np.arange(k) < n))[0] for n in range(k + 1)])
    largest = np.asarray(dtd.project_simplex(0.1 * high)).max(1)
    np.testing.assert_allclose(largest, by_count[high.sum(1)], atol=1e-13)


def test_large_entries_keep_their_differences_in_float32():
    w = np.float32(1e6) + np.float32([0.1, 0.2, 0.4])
    for project in dtd.project_simplex, dtd.project_hyperplane:
        np.testing.assert_allclose(project(w), oracle.simplex(w - np.float64(1e6)), atol=1e-7)


@pytest.mark.parametrize("k", [3, 20])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_divergence_is_not_projected_away(k, bad):
    w = np.where(np.eye(k, dtype=bool), bad, 0.3)
    assert np.isnan(dtd.project_simplex(w)).any(axis=1).all()


@pytest.mark.parametrize("k", [4, 20])
def test_derivative_matches_optax(k, x64):
    for w in np.random.default_rng(0).normal(size=k) / 3, np.full(k, 1 / k):
        expected = jax.jacobian(optax.projections.projection_simplex)(w)
        np.testing.assert_allclose(jax.jacobian(dtd.project_simplex)(w), expected, atol=1e-12)
