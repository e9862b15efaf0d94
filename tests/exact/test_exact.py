import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle
from dualtd_jax.core import xla
from dualtd_jax.exact import linear, moves, visits
from dualtd_jax.sweeps.truth import Truth, TruthInSpan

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


def sparse_chain(successors, chances, rewards, terminal=(), start=0):
    """One action, which leads from state s to `successors[s]` with these `chances`."""
    states, width = successors.shape
    ends = np.isin(np.arange(states), terminal)
    state = np.repeat(np.arange(states, dtype=np.int32), width)
    following = np.where(ends[state], state, successors.ravel()).astype(np.int32)
    chances, rewards = np.tile(chances, states), (rewards * ~ends)[state]
    outcomes = dtd.problems.Outcomes(state, 0 * state, following, chances, rewards, ends[following])
    initial = 1.0 * (np.arange(states) == start)
    return dtd.Problem._assemble(outcomes, ends, 1, initial=initial)


def shaped(kind, states=576):
    rng, at = np.random.default_rng(0), np.arange(states)[:, None]
    rewards, half, side = rng.normal(size=states), states // 2, int(states**0.5)
    jumps, quarters = rng.integers(half, size=(states, 4)), [0.25] * 4
    match kind:
        case "garnet":
            return dtd.problems.garnet(states=states, termination=0.001)
        case "corridor":
            return sparse_chain(at + 1, [1.0], rewards, [states - 1])
        case "ring":
            return sparse_chain((at + 1) % states, [1.0], rewards)
        case "walk":
            return sparse_chain(at + np.array([-1, 1]), [0.5, 0.5], 1.0, [0, states - 1], half)
        case "grid":
            row, column = (at // side + [0, 0, 1, -1]) % side, (at + np.array([1, -1, 0, 0])) % side
            return sparse_chain(side * row + column, quarters, 1.0 * (at[:, 0] == 1), [half])
        case "bipartite":
            return sparse_chain(jumps + half * (at < half), quarters, rewards)
        case "two scales":
            rewards[:half] *= 1e25
            return sparse_chain(jumps + half * (at >= half), quarters, rewards)
        case "jumps and a corridor":
            successors = np.where(at < half, jumps + 1, at + np.array([1, 1, 1, -1]))
            return sparse_chain(successors, quarters, rewards, [states - 1])


def dense_chain(problem):
    return np.asarray(dtd.exact.chain(problem)) * ~problem.terminal


def dense_values(problem, gamma):
    system = np.eye(problem.states) - gamma * dense_chain(problem)
    return np.linalg.solve(system, problem.expected_reward)


KINDS = ["garnet", "corridor", "ring", "walk", "grid", "bipartite", "two scales"]


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_values_match_a_dense_solve(kind):
    problem = shaped(kind)
    assert not moves.is_dense(problem)
    for gamma in [0, 0.9, 0.999, 1][: 3 + problem.terminal.any()]:
        found = dtd.exact.values(problem, gamma)
        np.testing.assert_allclose(found, dense_values(problem, gamma), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_state_distributions_match_dense_powers(kind):
    problem = shaped(kind)
    power, total, expected = dense_chain(problem), problem.initial, {}
    for doublings in range(17):
        expected[2**doublings] = total / total.sum()
        total, power = total + total @ power, power @ power
    for steps in 1, 64, 1024, 65536:
        found = dtd.exact.state_distribution(problem, steps)
        np.testing.assert_allclose(found, expected[steps], atol=1e-13)


def test_a_long_random_walk_has_its_closed_forms():
    problem, at = shaped("walk", 2001), np.arange(2001)
    np.testing.assert_allclose(dtd.exact.values(problem, 1), at * (2000 - at), rtol=1e-10)
    tent = np.minimum(at, 2000 - at) / 1000**2
    np.testing.assert_allclose(dtd.exact.state_distribution(problem, 2e9), tent, rtol=1e-10)


def test_a_corridor_behind_random_jumps_is_solved_without_filling_in(monkeypatch):
    monkeypatch.setattr(linear, "_QUICK_BAND", 0)
    monkeypatch.setattr(linear, "_WIDEST_BAND", 0)
    problem = shaped("jumps and a corridor", 4000)
    values, outcomes = np.asarray(dtd.exact.values(problem, 1)), problem.outcomes
    backed_up = outcomes.probability * (outcomes.reward + values[outcomes.next_state])
    np.testing.assert_allclose(np.bincount(outcomes.state, backed_up), values, rtol=1e-13)


def test_periodic_chains_with_a_huge_limit():
    laps, rest = divmod(2 * 10**9 + 77, 30_000)
    found = dtd.exact.state_distribution(shaped("ring", 30_000), 2 * 10**9 + 77)
    np.testing.assert_allclose(found * (2e9 + 77), laps + (np.arange(30_000) < rest), rtol=1e-12)
    found = dtd.exact.state_distribution(shaped("bipartite", 30_000), 2e9)
    assert found[:15_000].sum() == pytest.approx(0.5, abs=1e-12)


@pytest.mark.parametrize("size", [0, 1e25])
def test_traced_sparse_values_in_float32(size):
    problem = shaped("garnet")
    problem = replace(
        problem, outcomes=problem.outcomes._replace(reward=size + 0 * problem.outcomes.reward)
    )
    with jax.enable_x64(False):
        found = jax.jit(dtd.exact.values)(problem, 1.0)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found[:-1], 1000 * size, rtol=1e-6)


def test_sparse_values_are_undefined_only_where_episodes_are_endless():
    problem = sparse_chain(np.minimum(np.arange(600) + 1, 599)[:, None], [1.0], 1.0, [300])
    expected = np.r_[300 - np.arange(301), [np.nan] * 299]
    for values in dtd.exact.values, jax.jit(dtd.exact.values):
        np.testing.assert_allclose(values(problem, 1.0), expected, rtol=1e-14)


def test_values_beyond_float64_are_refused():
    uphill = np.maximum(np.arange(600)[:, None] + [-1, 1], 0)  # it ends after about 2⁶⁰⁰ steps
    problem = sparse_chain(uphill, [2 / 3, 1 / 3], 1.0, [599])
    for solve in dtd.exact.values, lambda problem, gamma: Truth(problem, [gamma], 10):
        with pytest.raises(ValueError, match=r"gamma is 1; .* use a lower gamma"):
            solve(problem, 1.0)
    assert np.isnan(jax.jit(dtd.exact.values)(problem, 1.0)).all()


def test_a_distribution_that_does_not_settle_is_refused(monkeypatch):
    monkeypatch.setattr(visits, "_MOST_WORK_TO_SETTLE", 1e6)
    monkeypatch.setattr(visits, "MOST_SQUARED_STATES", 0)
    problem = sparse_chain((np.arange(600)[:, None] + [-1, 1]) % 600, [0.5, 0.5], 1.0)
    with pytest.raises(ValueError, match=r"max_steps is 2000000000; .* lower max_steps"):
        dtd.exact.state_distribution(problem, 2e9)
    assert np.isnan(jax.jit(lambda p: dtd.exact.state_distribution(p, 2e9))(problem)).all()


def test_sparse_derivatives_match_finite_differences():
    problem, rng = shaped("garnet"), np.random.default_rng(0)
    weights, turn = (
        rng.normal(size=problem.states),
        np.array([1, -1, 0, 0]) * problem.policy.min(1)[:, None],
    )

    def measure(x):
        moved = replace(problem, policy=problem.policy + x * turn)
        both = dtd.exact.values(moved, 0.9 + x / 10), dtd.exact.state_distribution(moved, 50)
        return jax.numpy.stack(both) @ weights

    at, batched = np.array([0, 0.5]), jax.jit(jax.vmap(measure))
    expected = (batched(at + 1e-5) - batched(at - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacrev(measure)))(at), expected, rtol=1e-6)


def test_the_callback_for_other_devices_keeps_float64():
    x = np.arange(3) + 2.0**-40

    def fill(out, *args):
        out[...] = np.where(*args)

    call = jax.jit(lambda *args: xla._by_copying(fill, x, *args))
    np.testing.assert_array_equal(call(x > 2, x, x[0]), x[[0, 0, 2]])


def test_simulate_and_sweep_agree_on_a_sparse_problem():
    problem, budget = shaped("garnet"), {"episodes": 3, "max_steps": 100}
    learner = dtd.td(dtd.features.random(problem))
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0, 0.01), jax.random.key(0), **budget)
    results = dtd.sweep(problem, learner, gamma=0.9, step_size=0.01, seeds=1, **budget)
    np.testing.assert_allclose(results["error"].squeeze(), run.error, rtol=1e-12)


@pytest.mark.parametrize("build", [dtd.problems.random_mdp, dtd.problems.mountain_car])
def test_a_sweeps_truth_compiles_nothing(build, compilations):
    problem, gammas = build(), np.linspace(0, 0.999, 4)
    truth = Truth(problem, gammas, 1000)
    assert compilations == []
    expected = np.transpose([dense_values(problem, gamma) for gamma in gammas])
    np.testing.assert_allclose(truth.values, expected, rtol=1e-11, atol=1e-13)
    expected = dtd.exact.state_distribution(problem)
    np.testing.assert_allclose(truth.distribution, expected, atol=1e-14)


def test_a_hundred_thousand_states_need_no_square_array():
    gammas = np.array([0.999])
    tracemalloc.start()
    problem = dtd.problems.garnet(states=100_000, actions=2, branching=3)
    in_span = TruthInSpan(Truth(problem, gammas, 2 * 10**9), dtd.features.random(problem))
    in_span.stalls_in_float32(gammas, 0.1, 1000, floored=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8

    def total(problem):
        return dtd.exact.values(problem, 0.9) @ dtd.exact.state_distribution(problem)

    assert "100000,100000" not in str(jax.make_jaxpr(jax.grad(total, allow_int=True))(problem))
    for square in dtd.exact.chain, lambda problem: dtd.exact.occupancy(problem, 0.9):
        with pytest.raises(ValueError, match=r"100,000 states, .* above 30,000"):
            square(problem)
