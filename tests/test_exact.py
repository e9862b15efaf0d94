import jax
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_values_match_value_iteration(arrays, problem, gamma):
    expected = oracle.values(arrays, gamma)
    np.testing.assert_allclose(dtd.exact.values(problem, gamma), expected, atol=1e-12)


def test_the_five_state_random_walk_has_its_published_values():
    """Sutton and Barto, Reinforcement Learning, 2nd edition, example 6.2."""
    transitions = (np.eye(7, k=1) + np.eye(7, k=-1))[:, None] / 2
    rewards = np.broadcast_to(np.eye(7)[6], transitions.shape)
    walk = dtd.Problem.from_arrays(transitions, rewards, terminal=np.arange(7) % 6 == 0)
    np.testing.assert_allclose(dtd.exact.values(walk, 1), np.arange(7) % 6 / 6, atol=1e-14)


def test_occupancy_matches_its_series(arrays, problem):
    chain, reward = oracle.model(arrays)
    series = sum(0.2 * np.linalg.matrix_power(0.8 * chain, t) for t in range(200))
    occupancy = dtd.exact.occupancy(problem, 0.8)
    np.testing.assert_allclose(occupancy, series, atol=1e-13)
    np.testing.assert_allclose(occupancy @ reward, 0.2 * dtd.exact.values(problem, 0.8), atol=1e-13)


@pytest.mark.parametrize("max_steps", [1, 4, 2501])
def test_state_distribution_matches_its_sum(arrays, problem, max_steps):
    found = dtd.exact.state_distribution(problem, max_steps)
    np.testing.assert_allclose(found, oracle.distribution(arrays, max_steps), atol=1e-13)


def test_state_distribution_of_a_periodic_chain():
    cycle = dtd.Problem.from_arrays(np.eye(3)[[1, 2, 0], None], np.ones(3), initial=[1, 0, 0])
    expected = np.array([3335, 3334, 3334]) / 10_003
    np.testing.assert_allclose(dtd.exact.state_distribution(cycle, 10_003), expected, rtol=1e-12)


def test_state_distribution_survives_a_huge_limit_in_float32():
    problem = dtd.problems.random_mdp(states=10)
    stationary = np.linalg.matrix_power(np.asarray(dtd.exact.chain(problem)), 200)[0]
    with jax.enable_x64(False):
        found = dtd.exact.state_distribution(problem, 2 * 10**9)
    np.testing.assert_allclose(found, stationary, rtol=1e-4)


def test_gamma_one_needs_termination_only_where_sampling_goes():
    moves = np.eye(3)[[1, 1, 2], None]  # state 2 loops for ever
    ends = {"rewards": [5, 0, 1], "terminal": [False, True, False]}
    problem = dtd.Problem.from_arrays(moves, initial=[1, 0, 0], **ends)
    np.testing.assert_array_equal(dtd.exact.values(problem, 1), [5, 0, np.nan])
    results = dtd.sweep(problem, dtd.tabular_td(3), gamma=1, step_size=0.5, seeds=1, episodes=2)
    np.testing.assert_allclose(results["error"].squeeze(), [2.5, 1.25])
    with pytest.raises(ValueError, match=r"gamma is 1, .* never terminate from state 2"):
        dtd.exact.values(dtd.Problem.from_arrays(moves, **ends), 1)


@pytest.mark.parametrize(
    ("solve", "gamma"),
    [(dtd.exact.values, 1.1), (dtd.exact.values, np.nan), (dtd.exact.occupancy, 1)],
)
def test_bad_discounts(problem, solve, gamma):
    with pytest.raises(ValueError, match=f"gamma is {gamma};"):
        solve(problem, gamma)


def test_values_under_jit_vmap_and_grad(arrays, problem):
    slope = jax.grad(lambda problem, gamma: dtd.exact.values(problem, gamma)[0], 1)
    gammas = np.array([0.3, 0.9])
    expected = [
        (oracle.values(arrays, g + 1e-6) - oracle.values(arrays, g - 1e-6))[0] for g in gammas
    ]
    found = jax.jit(jax.vmap(slope, (None, 0)))(problem, gammas)
    np.testing.assert_allclose(found, np.array(expected) / 2e-6, rtol=1e-6)


def test_the_gradient_of_values_reaches_rewards_and_policy():
    stay = dtd.Problem.from_arrays([[[1]]], rewards=[3])  # v = πr / (1 − γπ)
    slopes = jax.grad(lambda p: dtd.exact.values(p, 0.5)[0], allow_int=True)(stay)
    assert slopes.outcomes.reward == pytest.approx(2)
    assert slopes.policy[0] == pytest.approx(12)
