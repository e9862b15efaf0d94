"""Problems from sparse matrices, lists of outcomes and Gymnasium, and the published ones."""

import gymnasium
import jax
import numpy as np
import pytest
from scipy import sparse

import dualtd_jax as dtd

pytestmark = pytest.mark.usefixtures("x64")


def by_iteration(rows, policy, gamma):
    """The values of (state, action, next state, probability, reward, terminated), as given."""
    state, action, next_state, probability, reward, ends = np.array(rows, float).T
    state, action, next_state = (x.astype(int) for x in (state, action, next_state))
    values = np.zeros(len(policy))
    for _ in range(400):
        target = reward + gamma * (1 - ends) * values[next_state]
        values = np.bincount(state, policy[state, action] * probability * target, len(policy))
    return values


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-13), first, second)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.lil_matrix])
@pytest.mark.parametrize("layout", ["SAN", "ASN", "ANS"])
def test_sparse_matrices_give_the_dense_problem(arrays, problem, kind, layout):
    def per_action(name):
        return [kind(x.T if layout == "ANS" else x) for x in arrays[name].transpose(1, 0, 2)]

    given = {name: per_action(name) for name in ("transitions", "rewards")}
    assert_same(dtd.Problem.from_arrays(**arrays | given, layout=layout), problem)


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_sparse_transitions_with_plain_rewards(arrays, shape):
    rewards, listed = np.random.default_rng(0).normal(size=shape), np.empty(2, object)
    rewards[5] = 0
    listed[:] = [sparse.csr_array(arrays["transitions"][:, action]) for action in range(2)]
    dense = arrays | {"rewards": rewards}
    assert_same(*(dtd.Problem.from_arrays(**x) for x in (dense, dense | {"transitions": listed})))


def test_sparse_matrices_stay_sparse():
    states = 200_000
    ring = sparse.eye_array(states, k=1) + sparse.eye_array(states, k=1 - states)
    problem = dtd.Problem.from_arrays([ring, ring.T], np.ones(states))
    assert len(problem.outcomes.state) == 2 * states


@pytest.mark.parametrize(
    "as_given", [np.array, lambda x: [sparse.csr_array(x[:, a]) for a in (0, 1)]]
)
def test_states_that_offer_different_actions(as_given):
    transitions = as_given(np.array([[[0, 1], [1, 0]], [[1, 0], [0, 0]]], float))
    rewards, available = [[1, 3], [5, np.nan]], [[True, True], [True, False]]
    with pytest.raises(ValueError, match=r"sums to 0 for state 1 and action 1.*available"):
        dtd.Problem.from_arrays(transitions, rewards)
    problem = dtd.Problem.from_arrays(transitions, rewards, available=available)
    np.testing.assert_allclose(dtd.exact.values(problem, 0.5), [5.2, 7.6])
    with pytest.raises(ValueError, match="takes action 1 in state 1, which does not offer it"):
        problem.with_policy([0, 1])
    np.testing.assert_allclose(dtd.exact.values(problem.with_policy([1, 0]), 0.5), [6, 8])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_terminations_anywhere_keep_their_meaning(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (state, action, rng.integers(5), probability, rng.normal(), rng.random() < 0.4)
        for state in range(5)
        for action in range(2)
        for probability in rng.dirichlet(np.ones(1 + seed % 2))
    ]
    problem = dtd.Problem.from_outcomes(*np.transpose(rng.permutation(rows)), initial=np.eye(5)[0])
    live = (problem.reachable & ~problem.terminal)[:5]
    expected = by_iteration(rows, np.full((5, 2), 0.5), 0.9)
    np.testing.assert_allclose(dtd.exact.values(problem, 0.9)[:5][live], expected[live])
    np.testing.assert_allclose(dtd.exact.occupancy(problem, 0.9).sum(1), 1)
    assert live[0]


@pytest.mark.parametrize(
    ("rows", "terminal", "values"),
    [
        ([(0, 0, 0, 1, 5, True)], [False, True], [5, 0]),  # a bandit
        ([(0, 0, 1, 1, 2, True), (1, 0, 1, 1, 9, False)], [False, True], [2, 0]),
        # The goal's own row resets to the start.
        ([(0, 0, 1, 1, 1, 0), (1, 0, 2, 1, 2, 1), (2, 0, 0, 1, 9, 1)], [0, 0, 1], [3, 2, 0]),
    ],
)
def test_which_states_are_terminal(rows, terminal, values):
    problem = dtd.Problem.from_outcomes(*np.transpose(rows))
    np.testing.assert_array_equal(problem.terminal, terminal)
    np.testing.assert_allclose(dtd.exact.values(problem, 1), values)


ENVIRONMENTS = [
    ("FrozenLake-v1", {"success_rate": 1}),
    ("FrozenLake8x8-v1", {}),
    ("CliffWalking-v1", {}),
    ("CliffWalking-v1", {"is_slippery": True}),
    ("Taxi-v4", {"is_rainy": True}),
]


@pytest.mark.parametrize(("name", "options"), ENVIRONMENTS)
def test_gymnasium(name, options):
    if name != "FrozenLake8x8-v1":  # The others' versions or options are newer.
        pytest.importorskip("gymnasium", "1.3")
    env = gymnasium.make(name, **options)
    table, states = env.unwrapped.P, env.observation_space.n
    policy = np.random.default_rng(0).dirichlet(np.ones(env.action_space.n), states)
    rows = [(s, a, n, p, r, t) for s in table for a in table[s] for p, n, r, t in table[s][a]]
    problem = dtd.Problem.from_gymnasium(env, policy)
    values, live = dtd.exact.values(problem, 0.9)[:states], ~problem.terminal[:states]
    np.testing.assert_allclose(values[live], by_iteration(rows, policy, 0.9)[live], atol=1e-12)
    assert not values[~live].any()
    np.testing.assert_allclose(problem.initial[:states], env.unwrapped.initial_state_distrib)
    assert len(problem.state_labels) == states
    assert problem.hidden == name.startswith("Taxi") == (problem.positions is None)
    assert name != "CliffWalking-v1" or np.flatnonzero(problem.terminal).tolist() == [47]


def test_features_need_not_know_of_a_hidden_state():
    problem = dtd.Problem.from_outcomes([0, 0], 0, 0, 0.5, reward=1, terminated=[False, True])
    learners = {"w": dtd.td([[1]]), "v": dtd.tabular_td(problem)}
    results = dtd.sweep(problem, learners, gamma=1, step_size=0.1, seeds=2, episodes=20)
    np.testing.assert_allclose(*results["error"])
    np.testing.assert_allclose(results["initial_error"], 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gymnasium.make("Blackjack-v1"), "no table"),
        (lambda: gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), -1, 1), "ClipReward"),
    ],
)
def test_environments_whose_table_is_not_the_truth(make, message):
    pytest.importorskip("gymnasium", "1.3")
    with pytest.raises(ValueError, match=message):
        dtd.Problem.from_gymnasium(make())


class Steps(gymnasium.Env):
    P = {s: {0: [(1.0, min(s + 1, 3), -1, s >= 2)]} for s in range(4)}


def start_value(env, **options):
    return dtd.exact.start_value(dtd.Problem.from_gymnasium(env, **options), 1)


def test_an_environments_start_is_read_or_asked_for():
    env = Steps()
    with pytest.raises(ValueError, match="start distribution is not known; pass initial="):
        start_value(env)
    assert start_value(env, initial=[0, 0, 1, 0]) == -1
    env.isd = [1, 0, 0, 0]
    wrapped = gymnasium.Wrapper(env)
    assert start_value(wrapped) == -3
    wrapped.initial_state_distrib = [0, 1, 0, 0]
    assert start_value(gymnasium.wrappers.TimeLimit(wrapped, 5)) == -2
    env.initial_state_distrib = [0, 1, 0, 0]
    with pytest.raises(ValueError, match="that differ"):
        start_value(env)


def test_a_wrappers_own_table_is_read():
    doubled = gymnasium.wrappers.TransformReward(Steps(), lambda reward: 2 * reward)
    doubled.isd, doubled.P = [1, 0, 0, 0], dict(Steps.P)
    with pytest.raises(ValueError, match="TransformReward, whose changes are not in its table"):
        start_value(doubled)
    doubled.P = {s: {0: [(1.0, min(s + 1, 3), -2, s >= 2)]} for s in range(4)}
    assert start_value(gymnasium.wrappers.TimeLimit(doubled, 5)) == -6
    with pytest.raises(ValueError, match="ClipReward"):
        start_value(gymnasium.wrappers.ClipReward(doubled, -1, 1))


def test_labels_do_not_recompile(compilations):
    total = jax.jit(lambda problem: problem.initial.sum())
    total(dtd.problems.baird_star())
    compilations.clear()
    total(dtd.problems.baird_star().with_labels("a b c d e f g".split()))  # noqa: SIM905
    assert compilations == []


def test_sutton_and_bartos_gridworld():
    values = dtd.exact.values(dtd.problems.gridworld(), 0.9).reshape(5, 5)
    published = [[3.3, 8.8, 4.4, 5.3, 1.5], [-1.9, -1.3, -1.2, -1.4, -2.0]]
    np.testing.assert_allclose(values[::4], published, atol=0.05)


def test_a_plan_with_a_wall_and_a_slip():
    corridor = dtd.problems.gridworld("S.G\n###", goal_reward=10, slip=0.3, policy=[1, 1, 1])
    # Right with 0.7, left with 0.1, and otherwise into a wall.
    expected = np.linalg.solve([[0.7, -0.7], [-0.1, 0.8]], [-1, 7 - 0.3])
    np.testing.assert_allclose(dtd.exact.values(corridor, 1), [*expected, 0])
    assert corridor.initial.tolist() == [1, 0, 0]


def test_four_rooms_are_joined_only_by_their_hallways():
    problem = dtd.problems.four_rooms()
    moves = np.array(dtd.exact.chain(problem))
    halls = [problem.positions.tolist().index(cell) for cell in ([2, 5], [5, 1], [6, 8], [9, 5])]
    moves[halls], moves[:, halls] = 0, 0
    sizes = np.bincount(sparse.csgraph.connected_components(moves)[1])
    assert sorted(sizes) == [1, 1, 1, 1, 20, 25, 25, 30]
    np.testing.assert_allclose(dtd.exact.values(problem, 1), ~problem.terminal)


def test_the_random_walks_values_and_learning_curves():
    problem = dtd.problems.random_walk()
    np.testing.assert_allclose(dtd.exact.values(problem, 1)[1:6], np.arange(1, 6) / 6)
    learner = dtd.tabular_td(problem, weights=np.full(7, 0.5))

    def error(step_size, key):
        run = dtd.simulate(problem, learner, dtd.Hyper(1, 0, step_size), key, episodes=100)
        return ((run.state.weights[1:6] - np.arange(1, 6) / 6) ** 2).mean() ** 0.5

    keys = jax.random.split(jax.random.key(0), 1000)
    found = jax.vmap(jax.vmap(error, (None, 0)), (0, None))(np.array([0.05, 0.1, 0.15]), keys)
    np.testing.assert_allclose(found.mean(1), [0.037, 0.05, 0.068], atol=0.008)  # read off a plot


def test_boyans_chain():
    problem = dtd.problems.boyan_chain()
    exact = dtd.features.boyan(problem) @ [-24, -16, -8, 0]
    np.testing.assert_allclose(dtd.exact.values(problem, 1), exact, atol=1e-12)


def test_collision():
    problem = dtd.problems.collision()
    np.testing.assert_allclose(dtd.exact.values(problem, 0.9)[:8], 0.9 ** (8 - np.arange(1, 9)))
    np.testing.assert_allclose(
        35 * dtd.exact.state_distribution(problem)[:8], [2, 4, 6, 8, 8, 4, 2, 1]
    )
    assert dtd.features.binary(problem).sum(1).tolist() == [3] * 8 + [0]


def test_td_diverges_on_bairds_star_only_off_policy():
    star = dtd.problems.baird_star()
    learner = dtd.td(dtd.features.baird(star), weights=[1, 1, 1, 1, 1, 1, 10, 1])
    assert learner.values(learner.init(), dtd.Hyper(0.99)).tolist() == [3] * 6 + [12]
    for problem, diverges in (star, True), (star.with_policy(star.behavior), False):
        results = dtd.sweep(problem, learner, gamma=0.99, step_size=0.01, seeds=3, episodes=20)
        assert (results["diverged"] == diverges).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dtd.problems.gridworld(["S.", "x."]), "row 2 of plan"),
        (lambda: dtd.problems.gridworld(["S.", "."]), "row 2 of plan"),
        (lambda: dtd.problems.gridworld(slip=0.1), "plan is missing"),
        (lambda: dtd.Problem.from_outcomes(0, 0, 1, 1, 0), "state 1 has no outcomes"),
        (lambda: dtd.Problem.from_outcomes([0, 0], 0, 0, 0.4, 0), "sum to 0.8"),
        (lambda: dtd.Problem.from_outcomes(0, 0, -1, 1, 0), r"next_state\[0\] is -1"),
        (lambda: dtd.Problem.from_outcomes(10**6, 10**6, 0, 1, 0), "pairs"),
        (lambda: dtd.Problem.from_arrays(sparse.eye(2), [0, 0]), "one sparse matrix"),
        (lambda: dtd.problems.baird_star().with_labels(["a"] * 7), "'a' twice"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
