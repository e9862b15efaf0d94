"""Sparse features and deferred traces, beside dense features and NumPy loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import devices
import dualtd_jax as dtd
import oracle
from dualtd_jax.learners import deferred

LOW, HIGH = np.array([-1.0, 2.0]), np.array([3.0, 2.5])
KEY = jax.random.key(0)


def indices_at(tiles, points):
    return np.stack(jax.vmap(lambda x: [i for i, _ in tiles.at(x).entries])(points), 1)


def test_two_points_share_a_feature_exactly_if_they_share_a_tile(x64):
    points = np.random.default_rng(0).uniform(LOW, HIGH, (300, 2))
    tiles = dtd.features.tile_coding((LOW, HIGH), tilings=6, tiles=[3, 5])
    found = indices_at(tiles, points)
    assert tiles.size == 6 * 4 * 6 > found.max()
    assert all(len(set(own)) == 6 for own in found)
    for tiling in range(6):
        shift = np.array([tiling, 3 * tiling % 6]) / 6
        cells = np.floor((points - LOW) / (HIGH - LOW) * [3, 5] + shift)
        in_one_tile = (cells[:, None] == cells).all(-1)
        np.testing.assert_array_equal(found[:, None, tiling] == found[:, tiling], in_one_tile)
    beyond = np.array([LOW - 9, HIGH + 9, [np.inf, -np.inf]])
    edges = np.array([LOW, HIGH, [HIGH[0], LOW[1]]])
    np.testing.assert_array_equal(indices_at(tiles, beyond), indices_at(tiles, edges))


def test_hashed_tiles_collide_as_random_ones_would():
    tiles = dtd.features.tile_coding((np.zeros(4), np.ones(4)), tilings=4, tiles=15, size=4 * 4096)
    centres = (np.indices((8, 8, 8, 8)).reshape(4, -1).T + 0.1) / 15  # each in a tile of its own
    found = indices_at(tiles, centres)
    assert tiles.size == 4 * 4096
    np.testing.assert_array_equal(found // 4096, np.broadcast_to(np.arange(4), found.shape))
    used = [len(set(column)) / 4096 for column in found.T]
    np.testing.assert_allclose(used, 1 - np.exp(-1), atol=0.02)


def hashed(state):
    """Some indices are equal, some values are 0, and some cancel."""
    indices = jnp.array([state * 97, state * 97 + (state % 2), 5, state // 2]) % 600
    return indices, jnp.array([0.5, -0.5, (state % 3) / 2, 1])


SPARSE = dtd.features.sparse(hashed, size=600, active=4)
POSITIVE = dtd.features.sparse(lambda state: (hashed(state)[0], abs(hashed(state)[1])), 600, 4)


@pytest.mark.parametrize(
    "rule",
    [dtd.TD(), dtd.ReplacingTD(), pytest.param(dtd.TDC(), marks=pytest.mark.slow)],
    ids=repr,
)
def test_a_log_gives_the_weights_and_the_trace_of_dense_features(problem, rule, x64):
    """The log is off-policy, with padding, and is learned in two parts."""
    steps = jax.device_get(dtd.sample(problem, KEY, total_steps=3000, max_steps=400).broadcast())
    steps = steps._replace(valid=np.arange(3000) % 7 > 0, terminated=np.arange(3000) % 450 == 3)
    # A dense feature whose parts cancel would replace nothing.
    features = POSITIVE if rule == dtd.ReplacingTD() else SPARSE
    dense = np.array([features.at(state).dense() for state in range(6)])
    for lam in 0.9, 1e-3:
        hyper, state = dtd.Hyper(0.95, lam, 0.01), None
        for part in slice(0, 1500), slice(1500, None):
            own = jax.tree.map(lambda x, part=part: x[part], steps)
            state = dtd.learn(dtd.td(features, rule=rule), own, hyper, state)
        expected = dtd.learn(dtd.td(dense, rule=rule), steps, hyper)
        jax.tree.map(
            lambda *x: np.testing.assert_allclose(*x, 1e-9, 1e-12), state[:3], expected[:3]
        )


@pytest.fixture
def deferrals(monkeypatch):
    """A list that grows when a kernel with a deferred trace is written."""
    seen, update = [], deferred.update
    monkeypatch.setattr(deferred, "update", lambda *x: seen.append(1) or update(*x))
    return seen


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-9), ("float32", 2e-5)])
def test_a_large_table_follows_the_plain_loop(dtype, rtol, deferrals, x64):
    problem = dtd.problems.garnet(states=520, termination=0.002)
    budget, lams = {"total_steps": 5000, "max_steps": 1500}, [0.3, 1]
    options = {"gamma": 0.95, "lam": lams, "step_size": 0.05, "seeds": 1, "keep_weights": True}
    results = dtd.sweep(problem, dtd.tabular_td(problem), **options, **budget, dtype=dtype)
    assert deferrals
    steps = dtd.sample(problem, KEY, **budget)
    for lam in lams:
        *_, (expected, _) = oracle.table(steps, 521, gamma=0.95, lam=lam, alpha=lambda t: 0.05)
        found = results["weights"].sel(lam=lam).squeeze()
        np.testing.assert_allclose(found, expected, atol=rtol * np.abs(expected).max())


def test_a_weight_that_no_error_has_reached_stays_exactly_zero(deferrals):
    """Otherwise rounding, and not chance, would choose among untried actions."""
    states = np.arange(2001) % 600
    log = dtd.Transition(states[:-1], 0.3 * (np.arange(2000) == 1901), states[1:])
    weights = dtd.learn(dtd.tabular_td(600), log, dtd.Hyper(0.9, 0.99, 0.1)).weights
    assert deferrals
    assert weights[:102].all()
    assert not weights[102:200].any()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", ["M", "Watkins", "sarsa"])
def test_kernels_defer_and_agree_with_the_scan(kind, device, deferrals, monkeypatch):
    problem = dtd.problems.garnet(states=131, actions=4, termination=0.01)
    learner = {
        "M": dtd.dual_tabular_td(problem),
        "Watkins": dtd.q_learning(problem, rule=dtd.ReplacingTD()),
        "sarsa": dtd.sarsa(problem, POSITIVE),
    }[kind]
    grid = {"gamma": 0.9, "lam": 0.8, "step_size": [0.02, 0.1], "seeds": 2, "total_steps": 700}
    grid |= {"record_every": 100, "dtype": "float64", "keep_weights": True}
    devices.with_gpu(monkeypatch)
    results = dtd.sweep(problem, learner, **grid, device=device)
    assert deferrals
    assert results["kernel"].all()
    devices.without_kernels(monkeypatch)
    expected = dtd.sweep(problem, learner, **grid, device="cpu")
    xarray.testing.assert_allclose(
        *(x.drop_vars(["kernel", "on_gpu"]) for x in (results, expected)), 1e-8, 1e-11
    )


@pytest.mark.slow
def test_each_action_has_a_copy_of_sparse_features(problem, x64):
    dense = np.array([SPARSE.at(state).dense() for state in range(6)])
    hyper = dtd.Hyper(0.9, 0.5, 0.05, epsilon=0.3)
    found, expected = (
        dtd.simulate(problem, dtd.q_learning(problem, x), hyper, KEY, 30) for x in (SPARSE, dense)
    )
    np.testing.assert_allclose(found.error, expected.error, rtol=1e-9)


def test_bad_sparse_features_are_refused(problem):
    def learn(function, active=1):
        learner = dtd.td(dtd.features.sparse(function, size=5, active=active))
        return dtd.simulate(problem, learner, dtd.Hyper(0.9), KEY, 1)

    with pytest.raises(ValueError, match="indices from 0 to 4"):
        learn(lambda state: jnp.array([state]))
    with pytest.raises(ValueError, match=r"indices has shape \(1,\)"):
        learn(lambda state: jnp.array([0]), active=2)
    with pytest.raises(ValueError, match="return whole numbers"):
        learn(lambda state: jnp.array([0.5]))
    with pytest.raises(ValueError, match="features are sparse"):
        dtd.dual_td(SPARSE)
    with pytest.raises(ValueError, match="cannot project"):
        dtd.simulate(problem, dtd.td(SPARSE), dtd.Hyper(0.9), KEY, 1, error="bellman")
