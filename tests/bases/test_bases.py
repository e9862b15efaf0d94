import jax
import numpy as np
import pytest

import dualtd_jax as dtd
import oracle


def test_random_bases_are_normalised_uniform_draws():
    problem = dtd.problems.mountain_car()
    matrices = np.asarray(jax.vmap(dtd.bases.random(problem, k=3).apply)(np.eye(222))).T
    np.testing.assert_allclose(matrices.sum(2), 1, rtol=1e-5)
    np.testing.assert_array_equal(matrices[:, 221], np.eye(222)[[221] * 3])
    draws = 111 * matrices[:, :221]
    assert draws.min() > 0
    assert draws.std() == pytest.approx(12**-0.5, rel=0.01)
    assert np.abs(np.corrcoef(draws.reshape(3, -1)) - np.eye(3)).max() < 0.02
    assert np.linalg.matrix_rank(draws[0]) == 221


def test_random_bases_depend_on_the_seed_and_not_on_precision(problem):
    def draw(seed):
        return np.asarray(dtd.dual_features(dtd.bases.random(problem, seed=seed), problem))

    with jax.enable_x64(True):
        double = draw(2**32 - 1)
    np.testing.assert_allclose(draw(2**32 - 1), double, atol=1e-6)
    assert np.abs(draw(1) - double).max() > 0.01


def test_bases_with_a_support_are_distributions_over_that_many_states():
    problem = dtd.problems.garnet(states=200, termination=0.1)
    bases = dtd.bases.random(problem, k=10, support=3)
    matrices = np.asarray(jax.vmap(bases.apply)(np.eye(201))).T
    np.testing.assert_allclose(matrices.sum(2), 1, rtol=1e-6)
    np.testing.assert_array_equal(matrices[:, 200], np.eye(201)[[200] * 10])
    drawn = matrices[:, :200] > 0
    assert drawn.sum(2).max() == 3
    assert drawn.sum(2).mean() == pytest.approx(3 - 3 / 201, abs=0.01)
    assert drawn.sum((0, 1)).std() == pytest.approx(30**0.5, rel=0.15)  # as Poisson counts are


def test_too_many_draws_are_refused_with_the_cure():
    problem = dtd.problems.garnet(states=100_000, actions=1, branching=2)
    with pytest.raises(ValueError, match="200,000,000,000 draws; pass support="):
        dtd.bases.random(problem, k=20)
    assert dtd.dual_features(dtd.bases.random(problem, k=20, support=2), problem).std() > 0.5


def test_dual_features_of_given_matrices(arrays, problem, x64):
    matrices = np.random.default_rng(0).dirichlet(np.ones(6), (4, 6))
    found = jax.jit(dtd.dual_features)(dtd.bases.from_matrices(matrices), problem)
    np.testing.assert_allclose(found, (matrices @ oracle.model(arrays)[1]).T, atol=1e-14)


def test_random_features_do_not_repeat_the_problems_draws():
    problem = dtd.problems.random_mdp(seed=0)
    features = dtd.features.random(problem, k=50, seed=0)
    assert (features.mean(), features.std()) == pytest.approx((0, 1), abs=0.05)
    assert not np.isin(features, np.random.default_rng(0).standard_normal(60_000)).any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: dtd.bases.from_matrices(np.eye(3)), r"matrices has shape \(3, 3\)"),
        (lambda p: dtd.bases.from_matrices(np.ones((1, 2, 2))), r"matrices\[0, 0, :\] sums to 2"),
        (lambda p: dtd.bases.random(p, k=0), "k is 0"),
        (lambda p: dtd.bases.random(p, support=7), "support is 7; .* from 1 to 6"),
        (lambda p: dtd.bases.random(p, seed=2**32), "seed is 4294967296"),
        (lambda p: dtd.bases.random(p).apply(np.ones(3)), r"reward has shape \(3,\)"),
        (
            lambda p: dtd.dual_features(dtd.bases.from_matrices([np.eye(2)]), p),
            "bases has 2 states",
        ),
    ],
)
def test_bad_bases(problem, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(problem)


@pytest.fixture(scope="module")
def log(problem):
    return dtd.Log.from_steps(dtd.sample(problem, jax.random.key(0), 30_000, 20), problem)


def of_the_chain(kind, arrays):
    """Arguments for a kind of bases, and the matrices that they should give."""
    chain = oracle.model(arrays)[0]

    def occupancy(moves, gamma):
        return (1 - gamma) * np.linalg.inv(np.eye(len(moves)) - gamma * moves)

    if kind == "discounts":
        return [[0, 0.8]], [occupancy(chain, gamma) for gamma in (0, 0.8)]
    if kind == "powers":
        return [[3, 0, 1]], [np.linalg.matrix_power(chain, n) for n in (3, 0, 1)]
    if kind == "policies":
        others = [np.tile(row, (6, 1)) for row in ([1, 0], [0.2, 0.8])]
        return [others, 0.7], [
            occupancy(oracle.model(arrays | {"policy": x})[0], 0.7) for x in others
        ]
    members = np.eye(3)[[0, 0, 0, 1, 1, 2]]  # the terminal state leaves its group
    shares = members.T * (oracle.distribution(arrays, 1000) + arrays["terminal"])
    shares /= shares.sum(1, keepdims=True)
    between = members @ occupancy(shares @ chain @ members, 0.7) @ shares
    return [[2, np.arange(6)], 0.7], [between, occupancy(chain, 0.7)]


@pytest.mark.parametrize("kind", ["discounts", "powers", "policies", "aggregation"])
def test_bases_of_the_chain_from_the_model_and_from_samples(kind, arrays, problem, log, x64):
    arguments, expected = of_the_chain(kind, arrays)
    for source, tolerance in (problem, 1e-12), (log, 0.015):
        found = getattr(dtd.bases, kind)(source, *arguments).matrices()
        np.testing.assert_allclose(found, expected, atol=tolerance)


def test_a_logs_model_has_the_values_of_the_policy_to_evaluate(arrays, log, x64):
    without_actions = dtd.Log.from_steps(log.steps._replace(action=None), 6)
    for each in log, without_actions:
        values = dtd.exact.values(dtd.estimate_model(each), 0.9)
        np.testing.assert_allclose(values, oracle.values(arrays, 0.9), atol=0.05)


def test_a_log_that_ends_in_an_ordinary_state():
    log = dtd.Log.from_arrays([0, 1, 0], [1, 2, 1], [1, 0, 1], terminated=[0, 1, 0])
    features = dtd.dual_features(dtd.bases.discounts(log, [0.5]), log)
    np.testing.assert_allclose(features[:, 0] / 0.5, [2, 2])
    sampled = dtd.dual_features(dtd.bases.powers(log, [1]), log, samples=9, key=jax.random.key(0))
    assert sampled[:, 0].tolist() == [2, 0]


def test_arrays_may_leave_out_a_hidden_state():
    problem = dtd.Problem.from_outcomes([0, 0], 0, 0, 0.5, reward=1, terminated=[False, True])
    own, table = dtd.bases.from_matrices([[[1]]]), dtd.successor_td(problem)
    assert dtd.dual_features(own, problem, samples=2, key=jax.random.key(0)).tolist() == [[1], [0]]
    assert dtd.features.aggregation(problem, [7]).tolist() == [[1], [0]]
    assert table.revalue(table.init(), [3], dtd.Hyper(1)).tolist() == [3, 0]
    np.testing.assert_allclose(
        dtd.bases.aggregation(problem, [[0]], 0.5).revalue([1], [3], 0.5), [4, 0]
    )


def test_sampled_features_are_unbiased_with_the_variance_of_their_draws(arrays, problem, log, x64):
    bases = dtd.bases.random(problem, k=2)
    rewards = (arrays["transitions"] * arrays["rewards"]).sum(2) * ~arrays["terminal"][:, None]
    mean, square = (bases.apply((arrays["policy"] * rewards**n).sum(1)) for n in (1, 2))
    keys = jax.random.split(jax.random.key(0), 3000)
    found = jax.vmap(lambda key: dtd.dual_features(bases, problem, samples=10, key=key))(keys)
    np.testing.assert_allclose(found.mean(0), mean, atol=0.012)
    np.testing.assert_allclose(found.var(0), (square - mean**2) / 10, rtol=0.12)
    learned = dtd.dual_features(bases, log, samples=10**5, key=keys[0])
    np.testing.assert_allclose(learned, mean, atol=0.015)


def test_new_rewards_need_no_new_learning(arrays, problem, log, x64):
    rewards, hyper = np.random.default_rng(0).normal(size=(6, 4)), dtd.Hyper(0.8)
    paid = rewards * ~arrays["terminal"][:, None]
    expected = np.linalg.solve(np.eye(6) - 0.8 * oracle.model(arrays)[0], paid)
    for learner in dtd.dual_tabular_td(log), dtd.successor_td(problem):
        found = learner.revalue(dtd.learn(learner, log, hyper), rewards, hyper)
        np.testing.assert_allclose(found, expected, atol=0.06)
    bases = dtd.bases.discounts(problem, [0.3, 0.8, 0.95])
    weights = dtd.exact.fixed_point(problem, dtd.dual_td(dtd.dual_features(bases, problem)), hyper)
    np.testing.assert_allclose(
        bases.revalue(weights, rewards[:, 0], 0.8), expected[:, 0], atol=1e-8
    )


def test_the_successor_representation_counts_visits_without_a_discount(x64):
    walk = dtd.problems.random_walk()
    np.testing.assert_allclose(
        dtd.exact.successor_representation(walk, 1)[3], [0.5, 1, 2, 3, 2, 1, 0.5]
    )
    results = dtd.sweep(walk, dtd.successor_td(walk), gamma=1, seeds=4, episodes=5000)
    assert results["error"][..., -1].mean() < 0.04


def test_five_sampled_bases_beat_the_papers_fivefold_on_mountain_car():
    car = dtd.problems.mountain_car()
    log = dtd.Log.from_steps(dtd.sample(car, jax.random.key(99), 100), car)
    learners = {
        "random": dtd.dual_td(dtd.dual_features(dtd.bases.random(car), car)),
        "sampled": dtd.dual_td(dtd.dual_features(dtd.bases.powers(log), log)),
    }
    results = dtd.sweep(car, learners, gamma=0.9, lam=0.5, seeds=8, episodes=1000)
    random, sampled = results["error"][..., -1].mean("seed").values.ravel()
    assert sampled < random / 5


def test_primal_features():
    problem = dtd.problems.gridworld(["....", "...G"])
    assert dtd.features.random(problem, 3, constant=True)[:, 0].tolist() == [1] * 7 + [0]
    assert dtd.features.aggregation(problem, list("aabbaabc")).sum(0).tolist() == [4, 3]
    halves = dtd.features.tile_coding(problem, tilings=1, tiles=[1, 2])
    np.testing.assert_array_equal(halves, dtd.features.aggregation(problem, list("aabbaabb")))
    # Along a line, the second grid's edges lie halfway between the first's.
    line = dtd.features.tile_coding(dtd.problems.random_mdp(states=9), tilings=2, tiles=2)
    assert line.sum(0).tolist() == [5, 4, 3, 4, 2]
    assert (line.sum(1) == 2).all()


@pytest.mark.parametrize("states", [8, 20, 100])
def test_groups_and_tiles_share_out_the_states_that_have_values(states):
    walk = dtd.problems.random_walk(states)
    quarters = np.pad(np.eye(4).repeat(states // 4, 0), ((1, 1), (0, 0)))
    np.testing.assert_array_equal(dtd.features.aggregation(walk, 4), quarters)
    np.testing.assert_array_equal(dtd.features.tile_coding(walk, tilings=1, tiles=4), quarters)
    (shares,) = dtd.bases.aggregation(walk, [4]).matrices()
    np.testing.assert_array_equal(shares[1:-1] > 0, (quarters @ quarters.T)[1:-1])
    assert dtd.features.aggregation(walk, walk.states).sum(0).tolist() == [1] * states
