"""Exact solutions where rewards differ by many orders of magnitude, beside rational arithmetic."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax import exact
from dualtd_jax.sweeps.optimal_truth import OptimalTruth
from dualtd_jax.sweeps.truth import Truth

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("x64")]
LIVE, ACTIONS = 5, 2  # one more state is terminal


def drawn(seed, gamma):
    """Rows of (state, action, next state, probability, reward). Most lead to a later state."""
    rng, rows = np.random.default_rng(seed), []
    sizes = rng.choice([1e-30, 1, 1, 1e10, 1e20], LIVE)
    order = [*rng.permutation(LIVE), LIVE]
    for place, action in itertools.product(range(LIVE), range(ACTIONS)):
        chance = rng.choice([0.5, 0.25, 2**-7])
        for probability in chance, 1 - chance:
            following = rng.choice([place, rng.integers(place, LIVE + 1), rng.integers(LIVE)])
            reward = rng.integers(-3, 4) * (1e20 if rng.random() < 0.05 else sizes[place])
            if gamma == 1 and following != LIVE:  # so that no loop gains
                reward = -abs(reward)
            rows.append((order[place], action, order[following], probability, reward))
    return rows


def rational_values(rows, policy, gamma):
    """Each state's value, or −inf if it may never end; and the same for the rewards' sizes."""
    rows = [row for row in rows if policy[row[0]] == row[1]]
    links = np.eye(LIVE + 1)
    for state, _, following, *_ in rows:
        links[state, following] = 1
    reaches = np.linalg.matrix_power(links, LIVE) > 0
    ends = ~(reaches & ~reaches[:, LIVE]).any(1) | (gamma < 1)
    system = np.eye(LIVE + 1, LIVE + 3, dtype=int).astype(object) * Fraction(1)
    for state, _, following, probability, reward in rows:
        if ends[state]:
            system[state, following] -= Fraction(gamma) * Fraction(probability)
            system[state, -2:] += [
                Fraction(probability) * Fraction(x) for x in (reward, abs(reward))
            ]
    for state in range(LIVE):
        pivot = system[state] / system[state, state]
        system -= np.outer(system[:, state], pivot)
        system[state] = pivot
    return np.where(ends, system[:, -2], -np.inf), system[:, -1]


def assert_close(found, expected, sizes):
    finite = expected > -np.inf
    np.testing.assert_array_equal(np.isneginf(found), ~finite)
    assert (np.abs(found[finite] - expected[finite]) <= 1e-8 * sizes[finite]).all()


def check_every_solver(seed, gamma):
    rows = drawn(seed, gamma)
    problem = dtd.Problem.from_outcomes(*np.transpose(rows), terminal=np.arange(LIVE + 1) == LIVE)
    policies = list(itertools.product(range(ACTIONS), repeat=LIVE))
    values, sizes = map(
        np.array, zip(*(rational_values(rows, x, gamma) for x in policies), strict=True)
    )
    best = values.max(0)
    best, sizes = best.astype(float), np.where(values == best, sizes, 0).max(0).astype(float)
    # Value iteration only tends to a value of 0.
    sizes += 1e-28 * min([1, *(abs(row[-1]) for row in rows if row[-1])])
    if np.isneginf(best[:LIVE]).all():
        with pytest.raises(ValueError, match="under every policy an episode may never terminate"):
            exact.policy_iteration(problem, gamma)
        return
    for solve, dual in itertools.product(
        [exact.policy_iteration, exact.value_iteration], [False, True][: 1 + (gamma < 1)]
    ):
        solution = jax.device_get(solve(problem, gamma, dual=dual))
        assert_close(solution.values, best, sizes)
        achieved = np.asarray(jax.jit(exact.values)(problem.with_policy(solution.policy), gamma))
        assert_close(np.nan_to_num(achieved, nan=-np.inf), best, sizes)
    truth = OptimalTruth(problem, np.array([float(gamma)]), 10)
    pairs = np.where(truth.distribution > 0, truth.values[:, 0], -np.inf).reshape(-1, ACTIONS)
    assert_close(pairs.max(1)[:LIVE], best[:LIVE], sizes[:LIVE])


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.9, 1])
def test_every_solver_matches_brute_force_on_each_states_own_scale(gamma):
    for seed in range(20):
        check_every_solver(seed, gamma)


@pytest.mark.parametrize("states", [40, 600])
def test_a_huge_reward_does_not_leak_into_the_states_that_follow_it(states):
    """A ring pays 1e-25 a step. The other states lead into it, and pay 1e25."""
    rng, half = np.random.default_rng(0), states // 2
    order, place = rng.permutation(states), np.arange(states)
    following = np.where(place < half, (place + 1) % half, rng.integers(half, size=states))
    reward = np.where(place < half, 1e-25 * (1 + place % 2), 1e25)
    problem = dtd.Problem.from_outcomes(order, 0, order[following], 1, reward)
    expected = (reward + 0.99 * reward[following])[:half] / (1 - 0.99**2)
    for found in exact.values(problem, 0.99), Truth(problem, [0.99], 1).values[:, 0]:
        np.testing.assert_allclose(np.asarray(found)[order[:half]], expected, rtol=1e-12)


@pytest.mark.parametrize("solve", [exact.policy_iteration, exact.value_iteration])
def test_a_reward_is_seen_from_so_far_away_that_it_has_faded_to_almost_nothing(solve):
    state, action = np.divmod(np.arange(200), 2)  # stay, or go on
    corridor = dtd.Problem.from_outcomes(
        state, action, state + action, 1, state + action == 100, state + action == 100
    )
    solution = solve(corridor, 0.25)
    np.testing.assert_allclose(solution.values[:100], 0.25 ** np.arange(100)[::-1], rtol=1e-12)
    assert (solution.policy[:100, 1] == 1).all()


def test_a_penalty_that_is_not_paid_does_not_hide_the_error_in_float32():
    problem = dtd.Problem.from_arrays([[[1], [1]]], [[1, -1e30]], policy=[0])
    options = {"gamma": 0.5, "step_size": 0.5, "seeds": 1, "episodes": 2, "max_steps": 1}
    results = dtd.sweep(problem, dtd.tabular_td(problem), **options, dtype="float32")
    np.testing.assert_allclose(results["error"].squeeze(), [1.5, 1.125], rtol=1e-6)
