"""What a user's rule is given, and what it inherits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle
from dualtd_jax.rules.rule import built_in_rules

pytestmark = pytest.mark.usefixtures("x64")
GAMMA = 0.8


@pytest.fixture(scope="module")
def steps(problem):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, dtd.sample(problem, jax.random.key(1), 30, 5))


@pytest.mark.parametrize(("name", "tabular"), [("td", False), ("emphatic", True), ("tdrc", True)])
def test_a_subclass_behaves_like_its_parent(problem, features, steps, name, tabular):
    parent, hyper = built_in_rules()[name], dtd.Hyper(GAMMA, 0.6)

    class Same(parent):
        pass

    def behaviour(rule):
        learner = dtd.tabular_td(6, rule=rule) if tabular else dtd.dual_td(features, rule=rule)
        limit = None if tabular else dtd.exact.fixed_point(problem, learner, hyper, 5)
        return dtd.learn(learner, steps, hyper), limit, learner.shares_trace()

    jax.tree.map(np.testing.assert_array_equal, behaviour(Same()), behaviour(parent()))


def test_a_state_saved_with_the_generic_default_step_loads(features, steps, tmp_path):
    class Generic(dtd.TD):
        direction_is_trace = False

    hyper, learner = dtd.Hyper(GAMMA, 0.6, 0.05), dtd.td(features)
    dtd.save_state(
        tmp_path / "state.npz", dtd.learn(dtd.td(features, rule=Generic()), steps, hyper)
    )
    loaded = dtd.load_state(tmp_path / "state.npz", learner)
    jax.tree.map(np.testing.assert_allclose, loaded, dtd.learn(learner, steps, hyper))


def test_claims_lapse_when_the_step_changes():
    class Flushing(dtd.Rule):
        def flush(self, memory, weights, sample, hyper):
            return dtd.Increment(memory, sample.signal)

    class Mixed(dtd.TD, Flushing):
        pass

    class Stated(Mixed):
        shares_trace, gain = True, 1

    class Renamed(Stated):
        name, extra_settings = "renamed", {"unused": 1.0}

    class Retuned(Stated):
        gain = 2

    patched = dtd.TD()
    patched.restart = lambda memory, hyper: memory
    rules = dtd.TD(), Mixed(), Stated(), Renamed(), Retuned(), patched
    learners = [dtd.tabular_td(2, rule=rule) for rule in rules]
    assert [x.shares_trace() for x in learners] == [True, False, True, True, False, False]
    assert [x.changes_only_visited_row for x in learners] == [True] + [False] * 5


class Watching(dtd.Rule):
    """It remembers the last sample, and changes nothing."""

    def init(self, weights):
        return jnp.zeros(6)

    def increment(self, memory, weights, sample, hyper):
        return [], jnp.array(sample[6:12])

    def restart(self, memory, hyper):
        return memory


@pytest.mark.parametrize(("terminated", "ahead"), [(False, [3.5, GAMMA]), (True, [0, 0])])
def test_a_sample_has_values_the_discount_and_the_policies(terminated, ahead):
    learner = dtd.dual_td([[1, 2], [3, 4]], rule=Watching())
    chances = {"target_probability": 0.25, "behavior_probability": 0.5}
    step = dtd.Transition(0, 1.0, 1, terminated, action=2, **chances)
    state = learner.update(learner.init(), step, dtd.Hyper(GAMMA))
    np.testing.assert_allclose(state.memory, [1.5, *ahead, 2, 0.25, 0.5])


class Pending(NamedTuple):
    trace: jax.Array
    total: jax.Array


class OfflineLambdaReturn(dtd.Rule):
    def init(self, weights):
        return Pending(jnp.zeros_like(weights), jnp.zeros_like(weights))

    def increment(self, memory, weights, sample, hyper):
        error = sample.signal + sample.discount * sample.next_value - sample.value
        trace = sample.ratio * (hyper.gamma * hyper.lam * memory.trace + sample.features)
        return [], Pending(trace, memory.total + error * trace)

    def flush(self, memory, weights, sample, hyper):
        return dtd.Increment(memory.total, jnp.ones_like(sample.signal))


def by_lambda_returns(steps, features, lam, alpha):
    """The forward view, with importance sampling per decision."""
    w, episode = np.zeros(features.shape[1]), []
    for row in oracle.rows(steps):
        episode.append(row)
        if row[3] or row[4]:
            v, change, excess = features @ w, 0, 0  # the λ-return less the value
            for s, r, s2, terminated, _, rho in reversed(episode):
                excess = rho * (r + GAMMA * v[s2] * (not terminated) - v[s] + GAMMA * lam * excess)
                change = change + excess * features[s]
            w, episode = w + alpha * change, []
    return w


def test_a_rule_can_update_at_an_episodes_end(problem, features, steps):
    learner = dtd.td(features, rule=OfflineLambdaReturn())
    expected = by_lambda_returns(steps, features, 0.7, 0.05)
    assert steps.terminated.any()
    assert steps.truncated.any()
    found = dtd.learn(learner, steps, dtd.Hyper(GAMMA, 0.7, 0.05)).weights
    np.testing.assert_allclose(found, expected, atol=1e-12)

    grid = {"gamma": GAMMA, "lam": 0.7, "step_size": 0.05, "seeds": [1]}
    results = dtd.sweep(problem, learner, **grid, episodes=30, max_steps=5, keep_weights=True)
    assert results["kernel"].all()
    np.testing.assert_allclose(results["weights"].squeeze(), expected, atol=1e-12)


class Moments(dtd.Rule):
    """Its weights sum u, u², and the products of u with the last step's and with a second draw."""

    uses_random_bits = applies_step_size = True

    def init(self, weights):
        return jnp.full((), 0.5)

    def increment(self, memory, weights, sample, hyper):
        u = sample.uniform()
        terms = jnp.stack([u, u * u, u * memory, u * sample.uniform(1)])
        return dtd.Increment(terms, jnp.ones_like(sample.signal)), u

    def restart(self, memory, hyper):
        return memory


def test_random_bits_are_uniform_and_fresh_and_follow_the_key(tmp_path):
    learner, hyper = dtd.td(np.ones((1, 4)), rule=Moments()), dtd.Hyper(GAMMA)
    log = dtd.Transition(np.zeros(20_000, int), np.zeros(20_000), 0)
    first, other = (
        dtd.learn(learner, log, hyper, learner.init(key=jax.random.key(seed))) for seed in (0, 1)
    )
    np.testing.assert_allclose(first.weights / 20_000, [1 / 2, 1 / 3, 1 / 4, 1 / 4], atol=0.01)
    assert (first.weights != other.weights).all()

    dtd.save_state(tmp_path / "state.npz", first)
    loaded, step = dtd.load_state(tmp_path / "state.npz", learner), dtd.Transition(0, 0, 0)
    assert learner.update(loaded, step, hyper).memory == learner.update(first, step, hyper).memory


@pytest.mark.slow
def test_each_seed_of_a_sweep_has_its_own_bits(problem):
    learner, budget = dtd.td(np.ones((6, 4)), rule=Moments()), {"total_steps": 2000}
    results = dtd.sweep(problem, learner, gamma=GAMMA, seeds=3, keep_weights=True, **budget)
    assert results["kernel"].all()
    sums = results["weights"].squeeze().values
    assert len(np.unique(sums)) == 12
    np.testing.assert_allclose(sums / 2000, [[1 / 2, 1 / 3, 1 / 4, 1 / 4]] * 3, atol=0.03)
    run = dtd.simulate(problem, learner, dtd.Hyper(GAMMA), jax.random.key(2), **budget)
    np.testing.assert_allclose(run.state.weights, sums[2], rtol=1e-12)


def test_parallel_streams_have_their_own_bits():
    class Drawing(Moments):
        applies_step_size = False

    learner, zeros = dtd.td(np.ones((1, 4)), rule=Drawing()), np.zeros(8, int)
    states = [learner.init(streams=8)]
    for _ in range(2):
        states.append(learner.update(states[-1], dtd.Transition(zeros, zeros, 0), dtd.Hyper(GAMMA)))
    assert len(np.unique([state.memory for state in states[1:]])) == 16
