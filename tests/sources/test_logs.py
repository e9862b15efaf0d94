"""Logged data: its gaps, TD errors, saved states and sweeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import cases
import devices
import dualtd_jax as dtd
from dualtd_jax.run.task import Task
from dualtd_jax.sweeps import held_out, sweep_log
from dualtd_jax.translator.native import aligned_copy

pytestmark = pytest.mark.usefixtures("x64")
HYPER = dtd.Hyper(0.5, 0.6, 0.05)
NAN = np.nan


def sampled(problem, seed, episodes):
    steps = jax.device_get(dtd.sample(problem, jax.random.key(seed), episodes, max_steps=12))
    steps = jax.tree.map(lambda x: x[steps.valid], steps)
    return dtd.Log.from_arrays(*steps[:5], ratio=steps.ratio, states=6)


@pytest.fixture(scope="module")
def log(problem):
    return sampled(problem, 0, 300)


def stretches(log):
    """Each stretch as the states that it goes through."""
    ends = np.flatnonzero(log.ended) + 1
    parts = zip(np.split(log.steps.state, ends), log.steps.next_state[ends - 1], strict=False)
    return [[*states, last] for states, last in parts]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"state": [0, 1, 3], "next_state": [1, 2, 4]}, [[0, 1, 2], [3, 4]]),
        (
            {"state": [0, 1, 1, 1], "next_state": [1, 1, 1, 2], "reward": [1, NAN, 1, 1]},
            [[0, 1], [1, 1, 2]],
        ),
        ({"state": [0, 1, NAN, 3, 4]}, [[0, 1], [3, 4]]),
        ({"state": np.ma.masked_equal([0, 1, 9, 3, 4], 9)}, [[0, 1], [3, 4]]),
        ({"state": [2, 1, 0], "step": [7, 6, 5]}, [[0, 1, 2]]),
        ({"state": [0, 1], "next_state": [1, -1], "terminated": [0, 1]}, [[0, 1, 1]]),
        ({"state": [0, 1, 2, 3], "step": [0, 1, 5, 6]}, [[0, 1], [2, 3]]),
        ({"state": [0, 1], "next_state": [1, 2], "episode": ["a", "b"]}, [[0, 1], [1, 2]]),
        ({"state": [0, 1, 2, 3], "terminated": [0, 1, 0, 0]}, [[0, 1, 1], [2, 3]]),
        ({"state": [0, 1, 2, 3], "truncated": [0, 1, 0, 0]}, [[0, 1], [2, 3]]),
        (
            {"state": [0, 5, 1, 6], "next_state": [1, 6, 2, 7], "episode": [8, 3, 8, 3]},
            [[0, 1, 2], [5, 6, 7]],
        ),
    ],
)
def test_every_kind_of_gap(columns, expected):
    assert stretches(dtd.Log.from_arrays(**{"reward": 1} | columns)) == expected


def test_no_credit_crosses_a_gap():
    log = dtd.Log.from_arrays(state=[0, 2], reward=[0, 8], next_state=[1, 3])
    state = dtd.learn(dtd.tabular_td(log), log, dtd.Hyper(1, 1, 0.5))
    assert state.weights.tolist() == [0, 0, 4, 0]


def test_a_log_from_a_spreadsheet(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(
        "Monday\nEpisode;State;Reward;Terminated\n1;b;0,5;\n;Z;n/a;\n;a;1;\n;b;2;WAHR\n\n2;a;3;\n;b;;\n",
        "utf-8-sig",
    )
    log = dtd.load_log(path)
    assert list(log.state_labels) == ["Z", "a", "b"]
    assert stretches(log) == [[2, 0], [1, 2, 2], [1, 2]]
    assert (log.rows.tolist(), log.steps.reward.tolist()) == ([3, 5, 6, 8], [0.5, 1, 2, 3])
    assert stretches(dtd.load_log(path, ["b", "z", "a", "Z"]))[0] == [0, 3]
    with pytest.raises(ValueError, match="row 4, state is 'Z'"):
        dtd.load_log(path, ["a", "b"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("state,reward/0,1/1,1/NaN,1/2.0,1/10,1/2,1", [[0, 1], [2, 10, 2]]),
        ("state,reward,next_state,terminated/0,1,1,0/,NA,NA,NA//1,1,NA,1", [[0, 1], [1, 1]]),
        ("state,reward/home,1/Home,2", "may be one"),
        ("state,reward/home,1/NA,2", "may be a state or a gap"),
        ("state,reward/0.5,1/-1.25,2", "may be observations"),
        ("state,reward/0,1/,/1,1/1,1", "row 3 is empty, and may be a gap"),
        ("episode,state,reward/1,0,0/1,1,5", "last reward would be lost"),
        ('state,reward,note/0,1,"big/1,2,ok/3,4,5" pipe/4,1,', "takes in the rows below"),
        ("state,reward,has_terminated/0,1,0", "call it 'terminated'"),
        ("state,reward,episode_done/0,1,0", "call it 'terminated'"),
        ("state,reward,hit_timeout/0,1,0", "call it 'truncated'"),
    ],
)
def test_what_may_be_a_gap_or_an_ending_is_never_guessed(content, expected, tmp_path):
    (path := tmp_path / "log.csv").write_text(content.replace("/", "\n"))
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            dtd.load_log(path)
    else:
        assert stretches(dtd.load_log(path)) == expected


def test_labels_in_arrays_and_a_last_row_that_only_names_the_end():
    log = dtd.Log.from_arrays(["b", "a", "end"], [0, 1, NAN], terminated=[0, 0, 1])
    assert (stretches(log), log.steps.terminated.tolist()) == ([[1, 0, 2]], [False, True])
    assert stretches(dtd.Log.from_arrays([1, 3], 0, states=[1, 2, 3])) == [[0, 2]]
    other = dtd.Log.from_arrays(["b", "end"], 1)
    with pytest.raises(ValueError, match="in another way than the learner"):
        dtd.learn(dtd.tabular_td(log), other, HYPER)


@pytest.mark.parametrize("form", ["%d", "%.1f", "%.18e"])
def test_whole_numbers_stand_for_themselves(form, tmp_path):
    np.savetxt(tmp_path / "log.csv", [[10, 1], [2, 1], [7, 1]], form, ",", header="state,reward")
    assert stretches(dtd.load_log(tmp_path / "log.csv")) == [[10, 2, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("lam", [0, 0.6])
@pytest.mark.parametrize("kind", ["table", "dual table", "linear", "dual, step"])
def test_td_errors_are_those_before_each_update(arrays, problem, features, log, kind, lam):
    learner, loop = cases.pair(kind, arrays, problem, features)
    steps, hyper = (
        jax.tree.map(lambda x: np.broadcast_to(x, len(log)), log.steps),
        HYPER.replace(lam=lam),
    )
    history = list(loop(steps, gamma=0.5, lam=lam, alpha=lambda t: 0.05))
    before = np.array([learner.values(learner.init(), hyper), *(v for _, v in history[:-1])])
    now, then = (before[np.arange(len(log)), x] for x in (steps.state, steps.next_state))
    expected = steps.reward + 0.5 * ~steps.terminated * then - now
    for count in len(log), 50:  # by kernel, and by scan
        part = jax.tree.map(lambda x, count=count: x[:count], steps)
        state, errors = dtd.learn(learner, part, hyper, td_errors=True)
        np.testing.assert_allclose(errors, expected[:count], atol=1e-10)
        np.testing.assert_allclose(state.weights, history[count - 1][0], atol=1e-10)


@pytest.mark.parametrize("double", [False, True])
def test_learning_goes_on_from_a_saved_state(features, log, tmp_path, double):
    learner, hyper = dtd.dual_td(features, project=7), dtd.Hyper(0.9, 0.5)
    first, second = (
        jax.tree.map(lambda x, s=s: x[s] if np.ndim(x) else x, log.steps)
        for s in (slice(33), slice(33, 80))
    )
    with jax.enable_x64(double):
        state = dtd.learn(learner, first, hyper)
        dtd.save_state(tmp_path / "state.npz", state)
        loaded = dtd.load_state(tmp_path / "state.npz", learner)
        jax.tree.map(
            np.testing.assert_array_equal,
            *(dtd.learn(learner, second, hyper, x) for x in (state, loaded)),
        )
    with jax.enable_x64(not double):
        np.testing.assert_allclose(
            dtd.load_state(tmp_path / "state.npz", learner).weights, state.weights, 1e-6
        )
    with pytest.raises(ValueError, match=r"state.weights has shape \(3,\)"):
        dtd.load_state(tmp_path / "state.npz", dtd.tabular_td(6))


def test_a_saved_state_keeps_its_states_apart(tmp_path):
    for name, states in ("monday", "abc"), ("tuesday", "cb"):
        (tmp_path / f"{name}.csv").write_text(
            "state,reward\n" + "".join(f"{x},1\n" for x in states)
        )
    monday, path = dtd.load_log(tmp_path / "monday.csv"), tmp_path / "state.npz"
    table = dtd.tabular_td(monday)
    dtd.save_state(path, table.init(), monday)
    with pytest.raises(ValueError, match="numbers its states in another way"):
        dtd.load_state(path, table, dtd.load_log(tmp_path / "tuesday.csv"))
    assert stretches(dtd.load_log(tmp_path / "tuesday.csv", path)) == [[2, 1]]


def held_out_error(values, steps, gamma):
    """Off-policy, a cut is worth its state's value in the model that the steps estimate."""
    moves, rewards = np.zeros((6, 6)), np.zeros(6)
    chances = steps.ratio / np.bincount(steps.state, steps.ratio)[steps.state]
    np.add.at(moves, (steps.state, steps.next_state), chances * ~steps.terminated)
    np.add.at(rewards, steps.state, chances * steps.reward)
    at_cut = np.linalg.solve(np.eye(6) - gamma * moves, rewards)
    squares, following = [], 0
    for time in reversed(range(len(steps.reward))):
        if steps.terminated[time] or steps.truncated[time]:
            following = 0 if steps.terminated[time] else at_cut[steps.next_state[time]]
        following = steps.ratio[time] * (steps.reward[time] + gamma * following)
        squares.append((values[steps.state[time]] - following) ** 2)
    return np.sqrt(np.mean(squares))


GRID = {"gamma": [0.9, 0.5], "lam": [0, 0.6], "step_size": [0.05, 0.01, 0.02, 0.03, 0.04]}


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("kind", ["table", "dual table", "dual, episode"])
def test_a_sweep_against_held_out_returns(
    arrays, problem, features, log, kind, kernel, monkeypatch
):
    if not kernel:
        devices.without_kernels(monkeypatch)
    (learner, loop), held_out = cases.pair(kind, arrays, problem, features), sampled(problem, 1, 50)
    results = dtd.sweep_log(log, learner, **GRID, held_out=held_out, records=4).squeeze()
    assert (results["kernel"] == kernel).all()
    steps = jax.tree.map(lambda x: np.broadcast_to(x, len(log)), log.steps)
    for gamma, lam, size in (0.5, 0.6, 0.04), (0.9, 0, 0.05):
        history = list(loop(steps, gamma=gamma, lam=lam, alpha=lambda t, size=size: size))
        expected = [
            held_out_error(history[t - 1][1], held_out.steps, gamma) for t in results["step"].values
        ]
        np.testing.assert_allclose(
            results["error"].sel(gamma=gamma, lam=lam, step_size=size), expected
        )


def test_no_fold_learns_from_what_judges_it():
    # Each third visits a state of its own, so a fold that kept to its side learns nothing of it.
    log = dtd.Log.from_arrays(np.arange(30) // 10, np.arange(30) // 10 + 1, terminated=True)
    results = dtd.sweep_log(log, dtd.tabular_td(log), gamma=1, step_size=1, folds=3).squeeze()
    np.testing.assert_allclose(results["error"].isel(step=-1), [1, 2, 3])
    assert results["updates"].values.tolist() == [20] * 3


def test_a_score_of_ones_own_on_observations(tmp_path):
    points = np.random.default_rng(0).normal(size=(2000, 2))
    log, learner = dtd.Log.from_arrays(points, points @ [1, -2]), dtd.td(lambda x: x)

    def sweep(target):
        def score(learner, state, hyper):
            return jnp.abs(state.weights - jnp.array(target)).max()

        return dtd.sweep_log(log, learner, gamma=0, step_size=[0.05, 9], score=score, out=tmp_path)

    results = sweep([1, -2])
    xarray.testing.assert_identical(results, xarray.load_dataset(tmp_path / "results.nc"))
    np.testing.assert_allclose(results["error"].squeeze()[:, -1], [0, np.inf], atol=1e-12)
    np.testing.assert_allclose(results["initial_error"], 2)
    with pytest.raises(ValueError, match="the score of learner 'learner' has changed"):
        sweep([1, 2])
    by_returns = dtd.sweep_log(log, learner, gamma=0, step_size=0.05)
    np.testing.assert_allclose(by_returns["error"][..., -1], 0, atol=1e-12)


def test_the_initial_error_is_taken_before_a_kernel_overwrites_the_weights():
    def slow_score(learner, state, hyper):
        zero = jnp.sin(hyper.gamma * jnp.arange(10**6)).max() > 2
        return state.weights[zero.astype(int)]

    log = dtd.Log.from_arrays([0, 0], 1, [0, 0])
    task = jax.tree.map(np.asarray, Task(dtd.tabular_td(2), HYPER)).as_batch()
    (split,) = held_out.splits(log, np.array([0.5]), None, None, slow_score)
    # JAX reads aligned memory in place, and may do so after the call has returned.
    states = jax.tree.map(lambda x: aligned_copy(x[None], x.dtype), task.learner.init())
    scorer = held_out.Scorer(task, split, slow_score)
    for weight in range(3):  # The first call waits for the compiler.
        _, errors = scorer.begin(states)
        states.weights[:] += 1
        assert errors.tolist() == [weight]


def test_scores_that_left_out_cut_off_returns_are_not_mixed_with_new_ones():
    def kind_of_error(terminated):
        log = dtd.Log.from_arrays([0] * 1000, 1, [0] * 1000, terminated)
        work = sweep_log.Replays(log, dtd.tabular_td(log), GRID)
        return work.hashes([0])["the kind of error"]

    assert kind_of_error(True) == "Held-out RMS error" != kind_of_error(False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 0.999}, "no other held-out steps show"),
        ({"folds": 1}, "folds is 1"),
        ({"folds": 2, "score": max}, "pass one of them"),
        ({"learners": dtd.tabular_td(2)}, "reaches state 2"),
        ({"score": lambda learner, state, hyper: state.weights}, "the score has shape"),
        ({"score": lambda learner, state, hyper: np.asarray(state.weights)[0]}, "jax.numpy"),
        ({"log": dtd.Transition(0, 1, 1)}, "log is a Transition"),
    ],
)
def test_mistakes_are_named(change, message):
    log = dtd.Log.from_arrays([0, 1, 2] * 30, 1)
    with pytest.raises(ValueError, match=message):
        dtd.sweep_log(**{"log": log, "learners": dtd.tabular_td(3), "gamma": 0.5} | change)
