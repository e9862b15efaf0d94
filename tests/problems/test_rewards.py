"""Rewards in all their forms: of −inf, for terminal states, sparse, and on entering a state."""

import jax
import numpy as np
import pytest
from scipy import sparse

import dualtd_jax as dtd

pytestmark = pytest.mark.usefixtures("x64")
INF = np.inf


def per_action(array):
    return [sparse.csr_array(np.asarray(array, float)[:, a]) for a in range(np.shape(array)[1])]


def from_sparse(transitions, rewards, **options):
    return dtd.Problem.from_arrays(per_action(transitions), rewards, **options)


def from_rows(transitions, rewards, **options):
    rewards, where = np.array(rewards, float), np.nonzero(transitions)
    paid = np.broadcast_to(rewards.T[(None,) * (3 - rewards.ndim)].T, np.shape(transitions))
    return dtd.Problem.from_outcomes(*where, np.array(transitions)[where], paid[where], **options)


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-13), first, second)


every_reader = pytest.mark.parametrize("build", [dtd.Problem.from_arrays, from_sparse, from_rows])
MOVES = np.array([[[0, 1], [0.5, 0.5]], [[1, 0], [0, 1]]])


@every_reader
def test_minus_infinity_marks_an_action_that_is_not_available(build):
    available = [[True, False], [True, False]]
    expected = dtd.Problem.from_arrays(MOVES, [1, 5], available=available)
    assert_same(build(MOVES, [[1, -INF], [5, -INF]]), expected)
    # One possible outcome is enough, and an impossible one says nothing.
    by_outcome = np.array([[[-INF, 1], [2, -INF]], [[5, -INF], [0, -INF]]])
    assert_same(
        build(MOVES, per_action(by_outcome) if build is from_sparse else by_outcome), expected
    )
    if build is not from_rows:
        assert_same(build(MOVES * [[1], [0]], [[1, -INF], [5, -INF]]), expected)

    with pytest.raises(ValueError, match=r"takes action 1 in state 0, .* reward -inf"):
        build(MOVES, [[1, -INF], [5, 0]], policy=[1, 0])
    with pytest.raises(ValueError, match="every action of state 1 has the reward -inf"):
        build(MOVES, [[1, 0], [-INF, -INF]])
    for wrong in INF, np.nan:
        with pytest.raises(ValueError, match=f"{wrong}; .* finite number"):
            build(MOVES, [[1, wrong], [5, -INF]])


def test_a_state_without_actions_is_terminal_only_if_episodes_end_there():
    ending = dtd.Problem.from_outcomes([0, 1], 0, 1, 1, [3, -INF], terminated=[True, False])
    assert dtd.exact.values(ending, 1).tolist() == [3, 0]
    with pytest.raises(ValueError, match="every action of state 1"):
        dtd.Problem.from_outcomes([0, 1], 0, 0, 1, [3, -INF])


# State 0 leads to 1, which ends in 2 or 3. Those stay where they are.
FORK = np.array([[0, 1, 0, 0], [0, 0, 0.8, 0.2], [0, 0, 1, 0], [0, 0, 0, 1]])[:, None].repeat(2, 1)
ENDS = [False, False, True, True]


@every_reader
@pytest.mark.parametrize(
    "rewards",
    [
        [0, 0, 1, 0],
        [-0.04, -0.04, 1, -1],
        [[-1, -2], [-1, -2], [10, 10], [0, 0]],
        [[0, 0], [0, 0], [0, 1], [0, 0]],
        np.broadcast_to(np.array([0, 0, 1, 0])[:, None, None], FORK.shape),
    ],
)
def test_a_reward_for_being_in_a_terminal_state_is_refused(build, rewards):
    with pytest.raises(ValueError, match=r"state 2 is terminal, .* steps that enter"):
        build(FORK, rewards, terminal=ENDS)


def test_it_is_refused_beside_the_costs_of_actions_and_after_a_flagged_step():
    corridor = np.stack([np.eye(4)[[1, 2, 3, 3]], np.eye(4)[[0, 0, 1, 2]]], 1)
    rewards = np.array([[0], [0], [0], [10]]) - [0.1, 0.2]
    with pytest.raises(ValueError, match="state 3 is terminal"):
        dtd.Problem.from_arrays(corridor, rewards, terminal=np.arange(4) == 3)
    with pytest.raises(ValueError, match="state 1 is terminal"):
        dtd.Problem.from_outcomes([0, 1], 0, 1, 1, [0, 10], True, initial=[1, 0])


@pytest.mark.parametrize("build", [dtd.Problem.from_arrays, from_sparse])
@pytest.mark.parametrize("row", [0, [1, 0, 0, 0]])
def test_that_is_so_whatever_the_terminal_states_rows_say(build, row):
    with pytest.raises(ValueError, match="state 2 is terminal"):
        build(np.where(np.array(ENDS)[:, None, None], row, FORK), [0, 0, 1, 0], terminal=ENDS)


@every_reader
@pytest.mark.parametrize(
    ("rewards", "value"),
    [
        ([-1, -1, -1, -1], -2),
        ([[-1, -2]] * 4, -3),
        ([[[0, 0, 1, 0]]], 0.8),
        ([[[-1, -3, 10, -10]]], 3),
        ([[0, 0], [0.8, 0.8], [1, 1], [0, 0]], 0.8),  # the means of what entering pays
    ],
)
def test_rewards_that_a_terminal_state_only_repeats_are_harmless(build, rewards, value):
    assert dtd.exact.values(build(FORK, rewards, terminal=ENDS), 1)[0] == pytest.approx(value)


@pytest.mark.parametrize("layout", ["SAN", "ASN", "ANS"])
def test_dense_and_sparse_go_together_in_any_mix(layout):
    rng, axes = np.random.default_rng(0), ["SAN".index(x) for x in layout]
    moves = rng.dirichlet(np.ones(3), (3, 2))

    def forms(array):
        if array.ndim == 2:
            return [array, sparse.csr_array(array), sparse.coo_matrix(array)]
        if array.shape != moves.shape:
            return [array.transpose(axes)]
        listed = [x.T if layout == "ANS" else x for x in per_action(array)]
        return [array.transpose(axes), listed, [listed[0], listed[1].toarray()]]

    for shape in (3, 2), (3, 2, 3), (1, 1, 3), (3, 1, 3), (1, 2, 1):
        rewards = rng.normal(size=shape)
        expected = (moves * np.atleast_3d(rewards)).sum(2).mean(1)
        for transitions in forms(moves):
            for given in forms(rewards):
                problem = dtd.Problem.from_arrays(transitions, given, layout=layout)
                np.testing.assert_allclose(problem.expected_reward, expected)
