"""Control at γ=1: traps, loops and very long episodes."""

import jax
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax import exact
from dualtd_jax.run import regret as control_measures

pytestmark = pytest.mark.usefixtures("x64")
SOLVERS = [exact.policy_iteration, exact.value_iteration]


def with_trap(rent=-1, initial=(1, 0, 0)):
    """State 0 can pay 2 to end, or gamble on ending with 5 or on the trap, state 1."""
    rows = (0, 0, 2, 1, -2), (0, 1, 2, 0.5, 5), (0, 1, 1, 0.5, 0), (1, 0, 1, 1, rent)
    return dtd.Problem.from_outcomes(*np.transpose(rows), terminal=[0, 0, 1], initial=initial)


@pytest.mark.parametrize("solve", SOLVERS)
def test_a_trap_is_avoided(solve):
    for problem in with_trap(), with_trap(rent=0), with_trap(initial=None):
        best = solve(problem, 1)
        assert best.values.tolist() == [-2, -np.inf, 0]
        assert best.action_values[0].tolist() == [-2, -np.inf]
        assert exact.start_value(with_trap(), 1, best.policy) == -2
    assert exact.start_value(with_trap(), 1) == -np.inf
    with pytest.raises(ValueError, match="can gain without terminating"):
        solve(with_trap(rent=1), 1)
    with pytest.raises(ValueError, match=r"under every policy .* never terminate from state 1"):
        solve(with_trap(initial=[0, 1, 0]), 1)


def test_a_trap_does_not_spoil_the_derivative():
    slopes = jax.grad(lambda x: exact.policy_iteration(x, 1).values[0], allow_int=True)(with_trap())
    assert slopes.outcomes.reward[:4].tolist() == [1, 0, 0, 0]
    assert np.isfinite(slopes.outcomes.probability).all()


@pytest.mark.parametrize("features", [None, np.eye(6)])
def test_errors_leave_out_a_trap_only_at_gamma_one(features):
    problem, options = with_trap(), {"step_size": 1, "epsilon": 1, "seeds": 1}
    learner = dtd.q_learning(problem, features)
    results = dtd.sweep(problem, learner, gamma=[0.5, 1], **options, episodes=20_000).squeeze()
    np.testing.assert_allclose(results["initial_error"], [2, 2])  # q* is −2, 2 and −2 at γ=0.5
    assert results["optimal_value"].values.tolist() == [2, -2]
    # The estimate in the trap has fallen to about −10⁷, and rightly.
    assert results["error"].sel(gamma=1)[-1] == pytest.approx(0, abs=1e-12)


def test_simulate_charges_a_greedy_policy_for_risking_a_trap():
    problem, hyper = with_trap(), dtd.Hyper(1, step_size=0)
    learner = dtd.q_learning(problem)
    for weights, regret, value in ([1, 0], 0, -2), ([0, 1], 2, -np.inf):
        state = learner.init([weights, [0, 0], [0, 0]])
        run = dtd.simulate(
            problem, learner, hyper, jax.random.key(0), 1, state=state, error="regret"
        )
        assert (run.error[0], run.greedy_value, run.optimal_value) == (regret, value, -2)


def test_a_lock_that_the_uniform_policy_takes_too_long_to_open():
    state, action = np.divmod(np.arange(160), 2)
    following = action * (state + 1)
    lock = dtd.Problem.from_outcomes(state, action, following, 1, -1, following == 80)
    np.testing.assert_array_equal(exact.policy_iteration(lock, 1).values, np.arange(-80, 1))


@pytest.mark.parametrize("solve", SOLVERS)
def test_ties_with_free_loops_give_a_policy_that_terminates(solve):
    rows = (0, 0, 0, 1, 0), (0, 1, 1, 0.3, 0.1), (0, 1, 1, 0.7, 0.1), (1, 0, 2, 1, -0.1)
    loop = dtd.Problem.from_outcomes(*np.transpose(rows), terminal=[0, 0, 1], initial=[1, 0, 0])
    assert exact.start_value(loop, 1, solve(loop, 1).policy) == pytest.approx(0)


def test_value_iteration_on_episodes_that_outlast_its_steps():
    rows = (0, 0, 0, 1 - 1e-6, 0), (0, 0, 1, 1e-6, 0), (0, 1, 2, 1, 0), (1, 0, 2, 1, 7)
    slow = dtd.Problem.from_outcomes(*np.transpose(rows), terminal=[0, 0, 1])
    assert exact.value_iteration(slow, 1).values[0] == pytest.approx(7, rel=1e-9)


@pytest.mark.parametrize(("band", "chance"), [(128, 1e-9), (0, 1e-3)])
def test_the_regret_of_slow_policies_is_exact(band, chance, monkeypatch):
    """Each state is left only by chance, forwards or back. Action 0 costs a little more."""
    monkeypatch.setattr(control_measures, "_WIDEST_BAND", band)
    state, action, move = (x.ravel() for x in np.mgrid[:7, :2, -1:2])
    following = np.maximum(state + move, 0)
    probability = np.array([chance / 2, 1 - 1.5 * chance, chance])[move + 1]
    slow = dtd.Problem.from_outcomes(
        state, action, following, probability, 0.25 * action - 1, following == 7
    )
    learners = {str(x): dtd.q_learning(slow, weights=np.eye(2)[[x] * 8]) for x in (0, 1)}
    options = {"gamma": 1, "step_size": 0, "seeds": 1, "episodes": 1}
    results = dtd.sweep(slow, learners, **options, error="regret").squeeze()
    steps_to_advance = (2 - 0.5 ** np.arange(7)) / chance
    expected = 0.25 * steps_to_advance[::-1].cumsum().mean()
    np.testing.assert_allclose(results["error"], [expected, 0], rtol=1e-9)
    assert results["kernel"].all()
