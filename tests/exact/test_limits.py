"""Computed limits beside sums over time, enumeration and sampled runs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import cases
import dualtd_jax as dtd
import oracle
from dualtd_jax import exact
from dualtd_jax.exact import limits, moves
from dualtd_jax.exact.simplex import rest_point

pytestmark = pytest.mark.usefixtures("x64")
HYPER = dtd.Hyper(0.9, 0.7)


def by_summing(problem, features, gamma, lam, steps):
    """A and b, step by step through an episode."""
    live = ~problem.terminal
    sampled, target = (np.array(exact.chain(problem, x)) * live for x in (True, False))
    where, trace, total, length = problem.initial, 0 * features.T, 0, 0
    for _ in range(steps):
        trace = gamma * lam * trace @ target + features.T * where
        where, total, length = where @ sampled, total + trace, length + where.sum()
    return total @ (
        gamma * target @ features - features
    ) / length, total @ problem.expected_reward / length


@pytest.mark.parametrize(
    ("kind", "steps"), [("ending", 1), ("ending", 4), ("ring", 2051), ("sparse", 6)]
)
def test_the_mean_update_of_short_and_long_episodes(problem, features, kind, steps):
    hyper = HYPER
    if kind == "ring":  # periodic, with traces that outlast the episode
        ring = np.roll(np.eye(6), 1, 1)[:, None]
        problem, hyper = (
            dtd.Problem.from_arrays(ring, np.arange(6), initial=np.eye(6)[0]),
            dtd.Hyper(0.9999, 1),
        )
    elif kind == "sparse":
        problem = dtd.problems.garnet(states=600, actions=2, branching=2, termination=0.1)
        problem, features = (
            problem.with_policy(behavior=np.full((601, 2), 0.5)),
            dtd.features.random(problem, 2),
        )
        assert not moves.is_dense(problem)
    found = exact.expected_update(problem, dtd.td(features), hyper, steps)
    for ours, theirs in zip(
        found, by_summing(problem, features, hyper.gamma, hyper.lam, steps), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8)


def test_long_runs_of_periodic_and_reducible_chains():
    # State 0 leads to a cycle of two or to a trap, and nothing leads to state 4.
    transitions = np.eye(5)[[1, 2, 1, 3, 0]]
    transitions[0] = 0, 0.25, 0, 0.75, 0
    problem = dtd.Problem.from_arrays(transitions[:, None], np.arange(5), initial=np.eye(5)[0])
    np.testing.assert_allclose(exact.state_distribution(problem, None), [0, 1 / 8, 1 / 8, 3 / 4, 0])
    truth, start = np.array(exact.values(problem, 0.9)), np.full(5, 7.0)
    for steps in None, 50:
        found = exact.fixed_point(problem, dtd.td(np.eye(5), weights=start), HYPER, steps)
        np.testing.assert_allclose(found, [*truth[:4], 7])
    # In two steps, state 2 is bootstrapped from and never learned.
    expected = [0.9 * (0.25 * 7.3 + 0.75 * 30), 7.3, 7, 30, 7]
    for learner in dtd.tabular_td(5, weights=start), dtd.td(np.eye(5), weights=start):
        np.testing.assert_allclose(exact.fixed_point(problem, learner, HYPER, 2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("max_steps", [2, 30])
@pytest.mark.parametrize("kind", [*cases.KINDS, "successor"])
def test_runs_approach_their_limits(arrays, problem, features, kind, max_steps):
    features, options = (
        np.c_[features, features[:, :2].sum(1)] / 3,
        {"schedule": lambda t: 1 / (1 + t / 3000)},
    )
    if kind == "successor":
        learner = dtd.successor_td(6, **options)
    else:
        learner = cases.pair(kind, arrays, problem, features, **options)[0]
    limit = exact.fixed_point(problem, learner, HYPER, max_steps)
    hyper = HYPER.replace(step_size=0.05)
    run = dtd.simulate(
        problem, learner, hyper, jax.random.key(0), None, max_steps, total_steps=3 * 10**6
    )
    np.testing.assert_allclose(run.state.weights, limit, atol=0.03 * np.abs(limit).max())
    assert np.abs(learner.init().weights - limit).max() > 0.2 * np.abs(limit).max()


def test_tables_tend_to_the_exact_solutions(problem):
    pairs = [
        (dtd.tabular_td, exact.values),
        (dtd.dual_tabular_td, exact.occupancy),
        (dtd.successor_td, exact.successor_representation),
    ]
    for build, solve in pairs:
        np.testing.assert_allclose(
            exact.fixed_point(problem, build(problem), HYPER), solve(problem, 0.9), atol=1e-14
        )


def test_the_limit_of_a_table_that_learns_its_rewards_has_the_true_values(problem):
    found = limits.limit_values(problem, dtd.dual_tabular_td(6), HYPER)
    np.testing.assert_allclose(found, exact.values(problem, 0.9), atol=1e-12)


@pytest.mark.slow
def test_a_constant_reward_gives_features_of_rank_one():
    problem = dtd.Problem.from_arrays(np.full((4, 1, 4), 0.25), np.full(4, 2))
    features = dtd.dual_features(dtd.bases.random(problem), problem)
    for project in None, "end", "step":
        learner = dtd.dual_td(features, project)
        np.testing.assert_allclose(features @ exact.fixed_point(problem, learner, HYPER), 2)


@pytest.mark.slow
def test_an_unstable_learner_has_no_limit_but_on_the_simplex():
    star, hyper = dtd.problems.baird_star(), dtd.Hyper(0.99)
    features = dtd.features.baird(star)
    assert np.isinf(exact.fixed_point(star, dtd.td(features), hyper)).all()
    learner = dtd.dual_td(features, schedule=lambda t: 1 / (1 + t / 3000))
    run = dtd.simulate(star, learner, hyper.replace(step_size=0.01), jax.random.key(0), 2000)
    np.testing.assert_allclose(
        run.state.weights, exact.fixed_point(star, learner, hyper), atol=0.02
    )


def by_enumeration(matrix, offset):
    for support in itertools.product([False, True], repeat=len(offset)):
        at = np.flatnonzero(support)
        if len(at):
            system = np.block(
                [[matrix[np.ix_(at, at)], -np.ones((len(at), 1))], [np.ones(len(at)), 0]]
            )
            *inside, level = np.linalg.solve(system, np.r_[-offset[at], 1])
            weights = np.bincount(at, inside, len(offset))
            if weights.min() >= 0 and (matrix @ weights + offset).max() <= level + 1e-12:
                return weights


@pytest.mark.parametrize(("k", "rank"), [(6, 6), (50, 50), (50, 8)])
def test_rest_points_of_stiff_and_turning_flows(k, rank):
    rng, solve = np.random.default_rng(k), jax.jit(rest_point)
    for spread in np.repeat([0, 3], 8):
        root = rng.normal(size=(k, rank)) * np.logspace(0, -spread, rank)
        turn = 3 * rng.normal(size=(rank, rank))
        matrix = root @ (turn - turn.T - np.eye(rank)) @ root.T
        offset = root @ rng.normal(size=rank) * rng.choice([0.1, 10])
        weights = np.asarray(solve(matrix, offset, np.full(k, 1 / k)))
        np.testing.assert_allclose(
            oracle.simplex(weights + matrix @ weights + offset), weights, atol=1e-10
        )
        if k == 6:
            np.testing.assert_allclose(weights, by_enumeration(matrix, offset), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("project", [None, "step"])
def test_limits_under_jit_vmap_and_grad(problem, features, project):
    def limit(gamma, lam, features):
        learner = dtd.dual_td(
            jnp.column_stack([features, features.sum(1)]) if project is None else features, project
        )
        return exact.fixed_point(problem, learner, dtd.Hyper(gamma, lam), 4)

    limit = jax.jit(limit)
    check_grads(limit, (0.9, 0.5, features), 1, ["rev"])
    both = jax.vmap(limit, (0, None, None))(np.array([0.5, 0.9]), 0.5, features)
    np.testing.assert_allclose(both[1], limit(0.9, 0.5, features))


@pytest.mark.parametrize("project", [None, "step"])
def test_float32_copes_with_the_papers_bases_and_shifted_rewards(project):
    drawn = dtd.problems.random_mdp()
    problem = dtd.Problem.from_outcomes(*drawn.outcomes._replace(reward=drawn.outcomes.reward + 1))
    features = np.asarray(dtd.dual_features(dtd.bases.random(problem, k=50), problem))
    learner = dtd.dual_td(features, project)
    double = exact.fixed_point(problem, learner, HYPER)
    with jax.enable_x64(False):
        single = np.asarray(jax.jit(exact.fixed_point)(problem, learner, HYPER))
    np.testing.assert_allclose(features @ single, features @ double, rtol=1e-4)


def test_ill_conditioned_features_in_float32():
    problem, hyper = dtd.problems.garnet(states=100), dtd.Hyper(0.99, 0.5)
    features = np.asarray(
        dtd.dual_features(dtd.bases.discounts(problem, [0, 0.9, 0.99, 0.999]), problem)
    )
    loop = dtd.Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    with jax.enable_x64(False):
        learner = dtd.dual_td(features)
        within_a_trace = jax.jit(lambda: exact.fixed_point(problem, learner, hyper))()
        scaled = jax.jit(exact.fixed_point)(loop, dtd.td(np.diag([1e8, 1])), dtd.Hyper(0.5))
    np.testing.assert_allclose(within_a_trace, [0, 0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(scaled, [4e-8, 2], rtol=1e-5)


def test_what_has_no_known_limit_is_refused(problem, features):
    class Other(dtd.TD):
        def increment(self, memory, weights, sample, hyper):
            return super().increment(memory, weights, sample, hyper.replace(gamma=0.5))

    with pytest.raises(ValueError, match=r"changes its parent's step.*declare standard_form"):
        exact.fixed_point(problem, dtd.td(features, rule=Other()), HYPER)
    with pytest.raises(ValueError, match="pass one from td or dual_td"):
        exact.expected_update(problem, dtd.tabular_td(6), HYPER)
    with pytest.raises(ValueError, match="off-policy"):
        exact.error_bound(problem, dtd.td(features), HYPER)
