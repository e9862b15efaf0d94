"""Exact control, the learners' equations, their choices, and the policies that they find."""

from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from scipy import stats

import dualtd_jax as dtd
import oracle
import oracle_rules as loops
from dualtd_jax import exact
from dualtd_jax.run.kernels import cpu_acting

pytestmark = pytest.mark.usefixtures("x64")
GAMMA = 0.8
CLIFF = dtd.problems.cliff_walking()
MACHINE = dtd.load_problem(Path(__file__).parents[2] / "examples" / "machine.csv")


@pytest.fixture(scope="module")
def steps(problem):
    """A behaviour's steps, each with some next action."""
    sampled = jax.tree.map(np.asarray, dtd.sample(problem, jax.random.key(0), 40, 5))
    return sampled._replace(next_action=np.random.default_rng(0).integers(2, size=200))


def test_h_and_q_meet_their_identities(arrays, problem):
    h, q = exact.pair_occupancy(problem, GAMMA), exact.action_values(problem, GAMMA)
    live, v = ~arrays["terminal"][:, None], oracle.values(arrays, GAMMA)
    rewards = (arrays["transitions"] * arrays["rewards"]).sum(2) * live
    np.testing.assert_allclose(q, rewards + GAMMA * arrays["transitions"] @ v * live, atol=1e-12)
    np.testing.assert_allclose(h @ rewards.ravel(), (1 - GAMMA) * q.ravel(), atol=1e-12)
    policy = (np.eye(6)[:, :, None] * problem.policy).reshape(6, 12)
    np.testing.assert_allclose(exact.occupancy(problem, GAMMA) @ policy, policy @ h, atol=1e-12)
    pairs = problem.over_pairs()
    np.testing.assert_allclose(exact.values(pairs, GAMMA), q.ravel(), atol=1e-12)
    np.testing.assert_allclose(exact.occupancy(pairs, GAMMA)[:10], h[:10], atol=1e-12)


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("solve", [exact.policy_iteration, exact.value_iteration])
def test_each_iteration_finds_the_optimum(arrays, problem, solve, dual):
    found, expected = solve(problem, GAMMA, dual=dual), loops.optimal_action_values(arrays, GAMMA)
    np.testing.assert_allclose(found.action_values, expected, atol=1e-12)
    best = problem.with_policy(found.policy)
    np.testing.assert_allclose(exact.values(best, GAMMA), found.values, atol=1e-12)
    if dual:  # apart from which of its equal actions the terminal state takes
        h = exact.pair_occupancy(best, GAMMA)
        np.testing.assert_allclose(found.occupancy[:, :10], h[:, :10], atol=1e-12)


def test_published_optimal_values():
    top_row = exact.policy_iteration(dtd.problems.gridworld(), 0.9).values[:5]
    assert top_row.round(1).tolist() == pytest.approx([22.0, 24.4, 22.0, 19.4, 17.5])  # figure 3.5
    pytest.importorskip("gymnasium", "1.3")
    theirs = dtd.Problem.from_gymnasium(gymnasium.make("CliffWalking-v1"))
    for ours, gymnasiums in zip(CLIFF.outcomes, theirs.outcomes, strict=True):
        np.testing.assert_array_equal(ours, gymnasiums)
    assert exact.value_iteration(CLIFF, 1).values[36] == -13


@pytest.mark.slow
def test_undiscounted_optima_terminate_or_are_refused():
    lake = dtd.Problem.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    best = exact.policy_iteration(lake, 1)
    assert exact.start_value(lake, 1, best.policy) == pytest.approx(14 / 17)
    assert exact.start_value(CLIFF, 1, np.zeros(48)) == -np.inf
    paid_loop = dtd.Problem.from_outcomes(0, [0, 1], [0, 1], 1, 1, [False, True])
    with pytest.raises(ValueError, match="can gain without terminating"):
        exact.policy_iteration(paid_loop, 1)
    with pytest.raises(ValueError, match="can gain without terminating"):
        dtd.simulate(paid_loop, dtd.sarsa(paid_loop), dtd.Hyper(1), jax.random.key(0), 1)
    with pytest.raises(ValueError, match="can gain without terminating"):
        dtd.sweep(paid_loop, dtd.sarsa(paid_loop), gamma=1, episodes=1)


@pytest.mark.parametrize("form", ["table", "linear", "dual"])
@pytest.mark.parametrize("greedy", [False, True])
def test_a_learner_follows_its_equations(problem, steps, greedy, form):
    features = np.random.default_rng(3).normal(size=(6, 2, 4))
    if form == "dual":
        learner = (dtd.dual_q_learning if greedy else dtd.dual_sarsa)(problem, features)
    else:
        learner = (dtd.q_learning if greedy else dtd.sarsa)(
            problem, None if form == "table" else features
        )
    features = np.eye(12).reshape(6, 2, 12) if form == "table" else features
    start = np.asarray(learner.init().weights)
    expected = loops.control(steps, features, start, GAMMA, 0.6, 0.1, greedy, form == "dual")
    found = dtd.learn(learner, steps, dtd.Hyper(GAMMA, 0.6, 0.1)).weights
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("primal", "dual"), [(dtd.sarsa, dtd.dual_sarsa), (dtd.q_learning, dtd.dual_q_learning)]
)
@pytest.mark.parametrize("lam", [0, 0.3])
def test_a_dual_table_acts_as_its_primal_twin_where_rewards_are_certain(primal, dual, lam):
    hyper, key = dtd.Hyper(0.9, lam, 0.25), jax.random.key(0)
    runs = [dtd.simulate(CLIFF, kind(CLIFF), hyper, key, 20, 200) for kind in (primal, dual)]
    np.testing.assert_allclose(runs[1].error, runs[0].error, rtol=1e-10)
    np.testing.assert_allclose(runs[1].state.weights.sum(1), 1)


@pytest.mark.parametrize("actions", [5, 40])
def test_actions_are_epsilon_greedy_among_those_offered(actions):
    offered = np.arange(actions) != 1
    problem = dtd.Problem.from_arrays(np.ones((1, actions, 1)), [0], available=[offered])
    values = np.r_[3, 9, 3, np.zeros(actions - 3)]
    learner, keys = (
        dtd.sarsa(problem, weights=[values]),
        jax.random.split(jax.random.key(0), 20_000),
    )
    act = jax.vmap(lambda key: learner.act(learner.init(), 0, key, dtd.Hyper(0.9, epsilon=0.3)))
    counts = np.bincount(act(keys), minlength=actions)
    expected = 0.3 * offered / offered.sum() + 0.35 * (values == 3)
    assert counts[1] == 0
    assert stats.chisquare(counts[offered], len(keys) * expected[offered]).pvalue > 1e-3


def test_sarsa_learns_the_values_of_its_own_exploration_and_q_learning_the_optimal_ones(
    arrays, problem
):
    learners = {"sarsa": dtd.sarsa(problem), "q": dtd.q_learning(problem)}
    budget = {"total_steps": 10**6, "max_steps": 3, "seeds": 4, "keep_weights": True}
    results = dtd.sweep(problem, learners, gamma=GAMMA, epsilon=0.5, **budget)
    found, best = (
        results["weights"].mean("seed").squeeze().values,
        loops.optimal_action_values(arrays, GAMMA),
    )
    np.testing.assert_allclose(found[1], best.ravel(), atol=0.01)
    exploring = 0.25 + 0.5 * np.eye(2)[found[0].reshape(6, 2).argmax(1)]
    own = exact.action_values(problem.with_policy(exploring), GAMMA)
    np.testing.assert_allclose(found[0], own.ravel(), atol=0.01)
    assert np.abs(own - best).max() > 0.1

    gaps = results["weights"].squeeze().values[..., :10] - best.ravel()[:10]
    np.testing.assert_allclose(results["error"].squeeze()[..., -1], np.sqrt((gaps**2).mean(-1)))
    np.testing.assert_allclose(results["optimal_value"], arrays["initial"] @ best.max(1))


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [GAMMA, 1])
def test_the_regret_and_the_greedy_value_are_exact(arrays, problem, gamma):
    options = {"gamma": gamma, "step_size": 0.5, "seeds": 6, "episodes": 3, "keep_weights": True}
    results = dtd.sweep(problem, dtd.q_learning(problem), **options, error="regret").squeeze()
    policies = np.eye(2)[results["weights"].values.reshape(6, 6, 2).argmax(-1)]
    expected = [arrays["initial"] @ oracle.values(arrays | {"policy": x}, gamma) for x in policies]
    assert results["kernel"].all()
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(results["greedy_value"], expected)
    np.testing.assert_allclose(
        results["error"][:, -1], results["optimal_value"] - expected, atol=1e-12
    )


def test_on_the_cliff_q_learning_takes_the_edge_and_sarsa_keeps_away():
    learners = {kind.__name__: kind(CLIFF) for kind in (dtd.q_learning, dtd.sarsa)}
    results = dtd.sweep(CLIFF, learners, gamma=1, step_size=0.05, seeds=10, episodes=5000)
    values = results["greedy_value"].squeeze()
    assert (values.sel(learner="q_learning") == -13).all()
    assert values.sel(learner="sarsa").isin([-15, -17]).all()  # Sutton and Barto's example 6.6
    assert len(np.unique(results["updates"])) > 15


@pytest.mark.slow
def test_a_run_does_not_depend_on_its_company_its_path_or_a_traced_problem(problem, monkeypatch):
    learner, hyper = dtd.sarsa(problem), dtd.Hyper(GAMMA, 0.5, 0.2, epsilon=0.3)
    grid = {"gamma": GAMMA, "lam": 0.5, "step_size": [0.1, 0.2], "epsilon": [0.3, 1]}
    budget = {"episodes": 300, "max_steps": 5}
    results = dtd.sweep(problem, learner, **grid, **budget, seeds=11)
    run = jax.jit(
        lambda problem: dtd.simulate(problem, learner, hyper, jax.random.key(9), **budget)
    )(problem)
    one = results.sel(step_size=0.2, epsilon=0.3, seed=9).squeeze()
    np.testing.assert_allclose(run.error, one["error"], rtol=1e-10)
    assert run.greedy_value == pytest.approx(one["greedy_value"].item())

    monkeypatch.setattr(cpu_acting, "_compiled", lambda shapes: None)
    by_scan = dtd.sweep(problem, learner, **grid, **budget, seeds=11)
    assert not by_scan["kernel"].any()
    xarray.testing.assert_allclose(by_scan.drop_vars("kernel"), results.drop_vars("kernel"), 1e-10)


def test_features_of_states_get_a_copy_for_each_action(problem, features, steps):
    copies = np.einsum("ab,sk->sabk", np.eye(2), features).reshape(6, 2, 6)
    hyper = dtd.Hyper(GAMMA, 0.5, 0.1)
    expected = loops.control(steps, copies, np.zeros(6), GAMMA, 0.5, 0.1, True)
    for given in features, lambda s: jnp.asarray(features)[s], lambda s: jnp.asarray(copies)[s]:
        learner = dtd.q_learning((None if callable(given) else 6, 2), given)
        state = dtd.learn(learner, steps, hyper)
        np.testing.assert_allclose(state.weights, expected, atol=1e-12)
        np.testing.assert_allclose(learner.action_value(state, 4, hyper), copies[4] @ expected)


def update(learner, hyper=None, **step):
    step = dtd.Transition(**{"state": 0, "reward": 0, "next_state": 1} | step)
    return learner.update(learner.init(), step, hyper or dtd.Hyper(0.9))


def sweep(learners, problem=CLIFF, **options):
    return dtd.sweep(problem, learners, **{"gamma": 0.9, "episodes": 1} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: update(dtd.q_learning(CLIFF)), "action is missing"),
        (lambda: update(dtd.sarsa(CLIFF), action=0), "next_action is missing"),
        (lambda: update(dtd.q_learning(CLIFF), action=4), "actions are whole numbers from 0 to 3"),
        (lambda: update(dtd.sarsa(CLIFF), dtd.Hyper(0.9, epsilom=0)), "did you mean 'epsilon'"),
        (lambda: sweep(dtd.sarsa(CLIFF), epsilon=[0.1, 2]), r"epsilon\[1\] is 2"),
        (lambda: sweep(dtd.dual_sarsa(CLIFF), gamma=1), "dual form is undefined"),
        (lambda: sweep(dtd.sarsa((48, 3))), "built for 3 actions"),
        (lambda: sweep({"a": dtd.sarsa(CLIFF), "b": dtd.tabular_td(CLIFF)}), "do not compare"),
        (lambda: sweep(dtd.sarsa(CLIFF), error="bellman"), "for control, choose from"),
        (lambda: sweep(dtd.tabular_td(CLIFF), error="regret"), "for prediction, choose from"),
        (lambda: dtd.dual_sarsa(CLIFF, np.ones((48, 5))), r"pass \(192, k\)"),
        (lambda: update(dtd.q_learning(MACHINE), action=2), "its state does not offer"),
        (lambda: dtd.sarsa(48), r"or \(states, actions\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_traced_action_out_of_range_is_not_clamped():
    found = jax.jit(lambda action: update(dtd.q_learning(CLIFF), action=action))(7)
    assert np.isnan(found.weights).any()


@pytest.mark.slow
def test_a_free_loop_is_not_optimal_where_only_ending_counts():
    loop = dtd.Problem.from_outcomes(0, [0, 1], [0, 1], 1, [0, -1], [False, True])
    assert (
        exact.value_iteration(loop, 1).values[0] == exact.policy_iteration(loop, 1).values[0] == -1
    )
    results = sweep(dtd.q_learning(loop), loop, gamma=1, episodes=20, error="regret")
    assert (results["greedy_value"] == -np.inf).all()
    assert (results["error"][..., -1] == 1).all()


@pytest.mark.slow
def test_the_regret_looks_past_short_episodes_and_q_star_is_found_on_a_long_chain():
    state, action = np.divmod(np.arange(600), 2)
    following = np.maximum(state + 2 * action - 1, 0)
    reward = 0.001 * (following == 0) + 100 * (following == 300)
    chain = dtd.Problem.from_outcomes(state, action, following, 1, reward, following == 300)
    results = sweep(dtd.sarsa(chain), chain, gamma=0.999, max_steps=5, seeds=1, error="regret")
    best = 100 * (0.999 ** np.arange(300)).mean()
    assert results["optimal_value"].item() == pytest.approx(best)
    assert results["error"].item() == pytest.approx(best - results["greedy_value"].item())


def test_a_logs_actions_are_numbered_as_the_problems(tmp_path):
    rows = "failing,sell,5,scrap,true", "new,run,10,worn,false", "worn,service,-4,new,false"
    (path := tmp_path / "log.csv").write_text(
        "\n".join(["state,action,reward,next_state,terminated", *rows])
    )
    learner, hyper = dtd.q_learning(MACHINE), dtd.Hyper(0, step_size=1)
    q = learner.action_values(dtd.learn(learner, dtd.load_log(path, MACHINE), hyper), hyper)
    assert MACHINE.action_labels.tolist() == ["run", "service", "sell"]
    assert [q[0, 0], q[1, 1], q[2, 2]] == [10, -4, 5]
    np.testing.assert_array_equal(learner.action_values(learner.init(q), hyper), q)
    with pytest.raises(ValueError, match="numbers its actions in another way"):
        dtd.learn(learner, dtd.load_log(path, MACHINE.state_labels), hyper)


def test_action_labels_last_through_a_saved_state_and_may_be_numbers(tmp_path):
    def log(*actions, states=None):
        rows = ["state,action,reward,next_state", *(f"a,{action},1,a" for action in actions)]
        (tmp_path / "log.csv").write_text("\n".join(rows))
        return dtd.load_log(tmp_path / "log.csv", states)

    learner, first, saved = dtd.q_learning((1, 2)), log("rest", "walk"), tmp_path / "state.npz"
    dtd.save_state(saved, learner.init(), first)
    for source in saved, first, dtd.estimate_model(first):
        assert log("walk", states=source).steps.action.tolist() == [1]
    dtd.load_state(saved, learner, log("fly", states=saved))
    with pytest.raises(ValueError, match="its actions in another way than the saved state"):
        dtd.load_state(saved, learner, log("walk"))

    numbered = dtd.Problem.from_outcomes(
        0, [0, 1], 0, 1, 0, state_labels=["a"], action_labels=["1", "2"]
    )
    learner, hyper = dtd.q_learning(numbered), dtd.Hyper(0, step_size=1)
    assert dtd.learn(learner, log(2, states=numbered), hyper).weights.tolist() == [0, 1]
    with pytest.raises(ValueError, match="its actions in another way than the learner"):
        dtd.learn(learner, log(2), hyper)
    with pytest.raises(ValueError, match="there is no action '0'"):
        dtd.learn(learner, log(0, states=numbered), hyper)
