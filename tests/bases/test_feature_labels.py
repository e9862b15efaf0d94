"""Features know the order of their states, and are arrays all the same."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.sweeps import identity

HYPER = dtd.Hyper(0.5, step_size=0.2)
# A cycle that pays 7 on leaving "c", so v = 8, 2 and 4 at γ = 0.5.
CYCLE = dtd.Problem.from_outcomes([0, 1, 2], 0, [1, 2, 0], 1, [7, 0, 0], state_labels=list("cab"))


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "state,action,reward\n" + "c,0,7\na,0,0\nb,0,0\n" * 200
    )
    return lambda states=None: dtd.load_log(path, states)


def test_features_from_a_file_are_right_or_refused(log, tmp_path):
    (path := tmp_path / "features.csv").write_text("state,x,y,z\na,1,0,0\nb,0,1,0\nc,0,0,1")
    for source, steps in (CYCLE, log(CYCLE)), (log(), log()):
        state = dtd.learn(dtd.td(dtd.load_features(path, source)), steps, HYPER)
        np.testing.assert_allclose(state.weights, [2, 4, 8], atol=1e-4)
    learner = dtd.td(dtd.load_features(path, CYCLE))
    with pytest.raises(ValueError, match="states="):
        dtd.sweep_log(log(), learner, gamma=0.5)
    with pytest.raises(ValueError, match="states="):
        dtd.q_learning(CYCLE, dtd.load_features(path, log()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: dtd.td(dtd.features.random(CYCLE)),
        lambda: dtd.td(dtd.features.binary(CYCLE)),
        lambda: dtd.td(dtd.features.tile_coding(CYCLE)),
        lambda: dtd.td(dtd.features.boyan(CYCLE, 2)),
        lambda: dtd.td(np.c_[dtd.features.baird(CYCLE)[:, :2] / 2, np.ones(3)].astype("float32")),
        lambda: dtd.dual_td(dtd.dual_features(dtd.bases.random(CYCLE), CYCLE)),
        lambda: dtd.dual_td(dtd.bases.powers(CYCLE).apply([1, 2, 3])),
        lambda: dtd.q_learning((3, 1), dtd.features.aggregation(CYCLE, 2)),
    ],
)
def test_learners_refuse_a_log_in_another_order(build, log):
    learner = build()
    learner.check_log(log(CYCLE))
    with pytest.raises(ValueError, match="states="):
        dtd.learn(learner, log(), HYPER)


def test_bases_refuse_rewards_in_another_order(log):
    for bases, source in (dtd.bases.random(CYCLE), log()), (dtd.bases.powers(log()), CYCLE):
        with pytest.raises(ValueError, match="states="):
            dtd.dual_features(bases, source)


def test_numbers_in_a_file_that_are_a_problems_labels(tmp_path):
    (path := tmp_path / "log.csv").write_text("state,reward\n1,7\n2,0\n1,7")
    learner = dtd.td(dtd.features.random(CYCLE.with_labels([1, 2, 3])))
    with pytest.raises(ValueError, match="states="):
        learner.check_log(dtd.load_log(path))
    learner.check_log(dtd.load_log(path, 3))  # these are indices
    dtd.td(dtd.features.random(CYCLE)).check_log(dtd.load_log(path))


def test_labelled_features_are_ordinary_arrays():
    features = dtd.features.random(CYCLE, 3)
    plain = np.asarray(features)
    for moved in features[::-1], features[[1, 0, 2]], features.T, np.eye(3) @ features:
        assert labels_of(moved) is None
    assert labels_of(np.cumsum(features, 0)) is labels_of(np.roll(features, 1, 0)) is None
    assert (type(features.sum()), repr(features)) == (np.float64, repr(plain))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(features)), plain)
    np.testing.assert_allclose(
        jax.jit(lambda x: jnp.dot(x, features))(features), plain @ plain, 1e-5
    )
    dual = dtd.dual_features(dtd.bases.powers(CYCLE, [0]), CYCLE)
    assert jax.jit(lambda state: dual[state, 0])(0) == 7
    assert identity.digest(dtd.td(features)) == identity.digest(dtd.td(plain))
