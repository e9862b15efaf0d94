import itertools

import jax
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle
from dualtd_jax.problems import alias
from dualtd_jax.problems.random_mdp import MOST_OUTCOMES


def changed(array, place, value):
    array = np.array(array, float)
    array[place] = value
    return array


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_every_layout_gives_the_same_problem(arrays, problem, axes):
    moved = {name: arrays[name].transpose(axes) for name in ("transitions", "rewards")}
    other = dtd.Problem.from_arrays(**arrays | moved, layout="".join("SAN"[i] for i in axes))
    for ours, theirs in zip(problem.outcomes, other.outcomes, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-14)


@pytest.mark.parametrize("shape", [(6,), (6, 2), (6, 2, 6)])
def test_rewards_of_each_shape(arrays, shape):
    rewards = changed(np.random.default_rng(0).normal(size=shape), 5, 0)
    problem = dtd.Problem.from_arrays(**arrays | {"rewards": rewards})
    spread = rewards.reshape(shape + (1,) * (3 - len(shape)))
    expected = oracle.model(arrays | {"rewards": spread})[1]
    np.testing.assert_allclose(problem.expected_reward, expected, atol=1e-14)


def test_terminal_rows_are_ignored_and_inputs_are_left_alone(arrays, problem):
    junk = {name: changed(arrays[name], 5, np.nan) for name in ("transitions", "rewards", "policy")}
    other = dtd.Problem.from_arrays(**arrays | junk)
    assert jax.tree.all(jax.tree.map(np.array_equal, problem, other))
    assert all(np.isnan(array[5]).all() for array in junk.values())


def test_defaults_are_uniform(arrays):
    problem = dtd.Problem.from_arrays(arrays["transitions"], np.ones(6), terminal=[0] * 5 + [1])
    np.testing.assert_array_equal(problem.policy, 0.5)
    np.testing.assert_array_equal(problem.initial, [0.2] * 5 + [0])


def test_float32_rounding_is_accepted_and_removed():
    rows = np.random.default_rng(0).random((300, 1, 300), np.float32)
    rows /= np.cumsum(rows, -1)[..., -1:]
    assert np.abs(rows.sum(-1, dtype=float) - 1).max() > 1e-7
    outcomes = dtd.Problem.from_arrays(rows, np.ones(300)).outcomes
    np.testing.assert_allclose(np.bincount(outcomes.state, outcomes.probability), 1, rtol=1e-14)


BAD = [
    ("transitions", lambda x: x[:, :, :5], r"transitions has shape \(6, 2, 5\).*layout"),
    ("transitions", lambda x: x[0], r"transitions has shape \(2, 6\)"),
    ("transitions", lambda x: [[[1], [1, 0]]], "transitions has rows of different lengths"),
    ("transitions", lambda x: x.astype(str), "transitions holds str"),
    ("transitions", lambda x: changed(x, (1, 0, 2), np.nan), r"transitions\[1, 0, 2\] is nan"),
    ("transitions", lambda x: changed(x, (1, 0, 2), -0.1), r"\[1, 0, 2\] is -0.1; .*negative"),
    ("transitions", lambda x: changed(x, (3, 1), 0.15), r"transitions\[3, 1, :\] sums to 0.9;"),
    ("transitions", lambda x: changed(x, (3, 1), 0.1667), r"\[3, 1, :\] sums to 1.0002;"),
    ("rewards", lambda x: x[0], r"rewards has shape \(2, 6\); pass \(6,\)"),
    ("rewards", lambda x: changed(x, (0, 1, 2), np.inf), r"rewards\[0, 1, 2\] is inf"),
    ("policy", lambda x: x.T, r"policy has shape \(2, 6\); pass \(6, 2\)"),
    ("policy", lambda x: changed(x, 2, 1), r"policy\[2, :\] sums to 2"),
    ("behavior", lambda x: changed(x, 4, [1, 0]), r"behavior\[4, 1\] is 0; policy takes"),
    ("initial", lambda x: x * 2, r"initial\[:\] sums to 2"),
    ("initial", lambda x: np.eye(6)[5], r"initial\[5\] is 1; that state is terminal"),
    ("terminal", lambda x: [5], r"terminal has shape \(1,\); .*mask"),
    ("terminal", lambda x: np.arange(6), r"terminal\[2\] is 2"),
    ("terminal", lambda x: np.ones(6, bool), "terminal marks every state"),
    ("layout", lambda x: "SAS", "layout is 'SAS'"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD)
def test_bad_arrays_are_named(arrays, name, spoil, message):
    with pytest.raises(ValueError, match=message):
        dtd.Problem.from_arrays(**arrays | {name: spoil(arrays.get(name))})


def test_places_are_in_the_users_layout(arrays):
    transitions = changed(arrays["transitions"], (3, 1), 0.1).transpose(2, 1, 0)
    with pytest.raises(ValueError, match=r"transitions\[:, 1, 3\] sums"):
        dtd.Problem.from_arrays(transitions, np.ones(6), layout="NAS")


def test_random_mdp_is_seeded_and_bounded():
    first, again, other = (dtd.problems.random_mdp(seed) for seed in (0, 0, 1))
    assert (first.states, first.actions, first.terminal.any()) == (100, 5, False)
    np.testing.assert_array_equal(first.outcomes.reward, again.outcomes.reward)
    assert not np.array_equal(first.outcomes.reward, other.outcomes.reward)
    with pytest.raises(ValueError, match="states=100000"):
        dtd.problems.random_mdp(states=100_000)


def test_mountain_car_reaches_its_goal_as_a_separate_implementation_did(x64):
    problem = dtd.problems.mountain_car(policy=np.full((222, 3), 1 / 3))
    chain, where, length = np.asarray(dtd.exact.chain(problem)), problem.initial, 0
    for _ in range(1000):
        where, length = where @ chain, length + 1 - where[221]
    assert where[221] == pytest.approx(0.971, abs=5e-4)
    assert length == pytest.approx(351, abs=0.5)
    outcomes = problem.outcomes
    moving = outcomes.state != 221
    expected = np.where(outcomes.terminated, 100, -1)
    np.testing.assert_array_equal(outcomes.reward[moving], expected[moving])


def test_mountain_car_with_a_restarting_goal():
    problem = dtd.problems.mountain_car(goal="restart")
    assert not problem.terminal.any()
    np.testing.assert_allclose(problem.expected_reward, [-1] * 221 + [100])
    np.testing.assert_allclose(dtd.exact.chain(problem)[221], problem.initial, atol=1e-6)


@pytest.mark.parametrize("states", [6, 20])
def test_garnet_rows_have_distinct_uniform_successors(states):
    problem = dtd.problems.garnet(states=states, actions=1000, branching=5)
    _, _, successors, chances, rewards, _ = (x.reshape(-1, 5) for x in problem.outcomes)
    assert (np.diff(successors) > 0).all()
    np.testing.assert_allclose(np.bincount(successors.ravel()), 5000, rtol=0.05)
    np.testing.assert_allclose(chances.sum(1), 1, rtol=1e-14)
    np.testing.assert_allclose(chances.var(0), 4 / 150, rtol=0.1)  # of a gap, which is Beta(1, 4)
    assert not np.ptp(rewards, axis=1).any()
    assert (rewards.mean(), rewards.std()) == pytest.approx((0, 1), abs=0.05)


def test_garnet_with_termination_is_what_its_dense_arrays_give():
    problem = dtd.problems.garnet(states=30, termination=0.1)
    state, action, next_state, probability, reward, _ = problem.outcomes
    transitions, rewards = np.zeros((31, 4, 31)), np.zeros((31, 4))
    transitions[state, action, next_state], rewards[state, action] = probability, reward
    np.testing.assert_array_equal(transitions[:30, :, 30], 0.1)
    dense = dtd.Problem.from_arrays(
        transitions, rewards, problem.policy, terminal=np.arange(31) == 30
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), problem, dense)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"states": 4}, "branching is 5; .* from 1 to 4"),
        ({"termination": 1.5}, "termination is 1.5; pass a probability"),
        ({"termination": np.nan}, "termination is nan"),
        ({"termination": [0.1]}, r"termination has shape \(1,\)"),
        ({"states": 10**7}, "200,000,000 outcomes"),
    ],
)
def test_bad_garnets(arguments, message):
    with pytest.raises(ValueError, match=message):
        dtd.problems.garnet(**arguments)


def test_alias_tables_stay_within_int32(monkeypatch):
    # Termination can double a Garnet's outcomes, and padding can double them again.
    assert 4 * MOST_OUTCOMES < alias.MOST_CELLS
    monkeypatch.setattr(alias, "MOST_CELLS", 100)
    with pytest.raises(ValueError, match="has 200 outcomes; lower them to at most 50"):
        dtd.problems.garnet(states=10)
