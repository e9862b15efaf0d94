"""The rows around the ends of a log's episodes, and where its episodes start."""

import gymnasium
import jax
import numpy as np
import pytest

import dualtd_jax as dtd

NAN = np.nan
LAKE = {"id": "FrozenLake-v1", "max_episode_steps": 9}
ENVIRONMENTS = [
    LAKE,
    {"id": "Taxi-v4", "max_episode_steps": 15},
    {"id": "CartPole-v1", "max_episode_steps": 20},
    {"id": "Pendulum-v1", "max_episode_steps": 20},
]


def recorded(options, mode, streams=3, steps=250):
    """The five columns of a vector environment's log, each (steps, streams, ...)."""
    pytest.importorskip("gymnasium", "1.3")
    envs = gymnasium.make_vec(
        **options,
        num_envs=streams,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": mode},
    )
    envs.action_space.seed(0)
    state, rows = envs.reset(seed=0)[0], []
    for _ in range(steps):
        next_state, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        rows.append((state, reward, next_state, terminated, truncated))
        state = next_state
    return [np.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("options", ENVIRONMENTS, ids=lambda options: options["id"])
def test_a_vector_environments_resets_are_left_out(options, mode):
    *_, terminated, truncated = columns = recorded(options, mode)
    no_step = truncated & ~terminated
    if mode == "NextStep":
        no_step = np.pad(terminated | truncated, ((1, 0), (0, 0)))[:-1]
    assert no_step.sum() > 10
    by_time, by_stream = np.concatenate, lambda x: np.concatenate(x.swapaxes(0, 1))
    for flat, named in (by_time, False), (by_time, True), (by_stream, False):
        episode = flat(np.indices(no_step.shape)[1]) if named else None
        log = dtd.Log.from_arrays(*map(flat, columns), episode=episode)
        at_limit = log.omitted.get("time limit", [])
        assert flat(terminated & truncated)[at_limit].all()
        assert bool(len(at_limit)) == (mode == "SameStep" and (terminated & truncated).any())
        assert sorted([*log.rows, *at_limit]) == np.flatnonzero(~flat(no_step)).tolist()
        assert log.left_out == no_step.sum() + len(at_limit)
    state, reward, _, *flags = (column[:, 0] for column in columns)
    if mode == "NextStep":  # even where nothing names the final state
        assert not no_step[dtd.Log.from_arrays(state, reward, None, *flags).rows, 0].any()


def test_a_log_with_resets_has_the_environments_values_and_start():
    columns = recorded(LAKE | {"desc": ["SFG"], "max_episode_steps": 4}, "NextStep", 4, 3000)
    model = dtd.estimate_model(dtd.Log.from_arrays(*map(np.concatenate, columns)))
    lake = dtd.Problem.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=["SFG"]))
    np.testing.assert_allclose(dtd.exact.values(model, 0.9), dtd.exact.values(lake, 0.9), atol=0.02)
    assert model.initial.tolist() == [1, 0, 0]


def test_where_the_rows_cannot_tell_the_user_does():
    pytest.importorskip("gymnasium", "1.1")
    columns = np.array([(0, 0, 1, 0), (1, 1, 2, 1), (2, 0, 0, 0)] * 2).T
    with pytest.raises(ValueError, match=r"reset .* pass autoreset='next_step'"):
        dtd.Log.from_arrays(*columns)
    for mode, rows in (
        (gymnasium.vector.AutoresetMode.NEXT_STEP, [0, 1, 3, 4]),
        ("disabled", range(6)),
    ):
        assert dtd.Log.from_arrays(*columns, autoreset=mode).rows.tolist() == list(rows)
    cut = dtd.Log.from_arrays([0, 1, 0], 1, [1, 0, 1], truncated=[0, 1, 0], autoreset="same_step")
    assert (cut.rows.tolist(), cut.steps.truncated.tolist()) == ([0, 2], [True, True])
    with pytest.raises(ValueError, match="do not go on from the final states"):
        dtd.Log.from_arrays([0, 0], 0, 2 * [1], [1, 0], autoreset="next_step")
    with pytest.raises(ValueError, match="did you mean 'next_step'"):
        dtd.Log.from_arrays(*columns, autoreset="NextStep")


@pytest.mark.parametrize("seed", range(30))
def test_ordinary_logs_keep_every_row(seed):
    """Few states and rare rewards, so that episodes often start, unpaid, where the last ended."""
    rng = np.random.default_rng(seed)
    states, limit, carries_on = rng.integers(1, 6), rng.integers(2, 12), seed % 2
    moves, starts = rng.dirichlet(np.ones(states) / 2, states), rng.integers(states, size=2)
    rows, state, step = [], starts[0], 0
    for _ in range(rng.integers(50, 500)):
        after, terminated, step = rng.choice(states, p=moves[state]), rng.random() < 0.05, step + 1
        rows.append((state, terminated, after, terminated, step % limit == 0))
        afresh = terminated or (step % limit == 0 and not carries_on)
        state = rng.choice(starts) if afresh else after
    state, reward, next_state, *flags = np.array(rows, float).T
    points = rng.normal(size=(states, 3))
    assert dtd.Log.from_arrays(state, reward, next_state, *flags).left_out == 0
    observed = points[state.astype(int)], reward, points[next_state.astype(int)]
    assert dtd.Log.from_arrays(*observed, *flags).left_out == 0
    assert "reset" not in dtd.Log.from_arrays(state, reward, None, *flags).omitted


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_long_log_whose_episodes_never_pay_at_once_has_no_resets(flag):
    states, last = np.random.default_rng(0).integers(100, size=100_001), np.arange(10**5) % 20 == 19
    for next_state in states[1:], None:
        log = dtd.Log.from_arrays(states[:-1], last, next_state, **{flag: last})
        assert not log.omitted.keys() & {"reset", "reset next state"}


@pytest.mark.parametrize("seed", range(10))
def test_flags_along_one_unbroken_walk_are_no_resets(seed):
    rng = np.random.default_rng(seed)
    states, (paid, *flags) = rng.integers(2 + seed, size=1001), rng.random((3, 1000)) < 0.05
    assert dtd.Log.from_arrays(states[:-1], paid, states[1:], *flags).left_out == 0


@pytest.mark.parametrize("after", [2, NAN, 0])
def test_a_reward_on_a_terminal_row_does_not_vanish(after):
    rows = [(0, 0, 1, 0), (1, 0, 2, 1), (2, 5, after, after != 0)] * 3
    with pytest.raises(ValueError, match=r"reward of 5 is logged in a terminal state.*move"):
        dtd.Log.from_arrays(*np.array(rows).T)


def test_unpaid_rows_in_a_terminal_state_are_left_out():
    log = dtd.Log.from_arrays(*np.array([(0, 1, 1, 1), (1, 0, 1, 1), (1, 0, 1, 1)] * 2).T)
    assert (log.rows.tolist(), log.terminal.tolist()) == ([0, 3], [False, True])


def test_rewards_that_are_logged_on_arrival_are_refused():
    with pytest.raises(ValueError, match="move each up a row"):
        dtd.Log.from_arrays([0, 1, 2] * 2, [NAN, 0, 1] * 2, terminated=[0, 0, 1] * 2)


def test_rows_that_are_left_out_are_counted_and_announced(tmp_path, caplog):
    path = tmp_path / "log.csv"
    for clean in "a,1,0\nb,1,0\na,1,0", "a,1,0\nend,,1\na,1,0\nend,,1", "a,1,0\nb,1,1":
        path.write_text("state,reward,terminated\n" + clean)
        dtd.load_log(path)
    dtd.Log.from_steps(dtd.Transition([0, 0], [1, 0], [1, 0], valid=[True, False]))
    assert not caplog.messages
    path.write_text("state,reward\na,1\nb,\na,1\n,1\nb,1\na,1")
    log = dtd.load_log(path)
    omitted = {reason: rows.tolist() for reason, rows in log.omitted.items()}
    assert omitted == {"last state": [7], "missing": [3, 5], "no next state": [4]}
    assert repr(log).endswith("left_out=4)")
    (message,) = caplog.messages
    assert message.startswith(f"{path}: left out 4 of 6 rows, from row 3 on")
    assert "2 with a missing value" in message


@pytest.mark.parametrize(
    ("columns", "starts"),
    [
        ({"terminated": [0, 1, 0, 0, 1, 0]}, [2, 1, 0]),
        ({"truncated": [0, 1, 0, 0, 1, 0]}, [2, 1, 0]),
        ({"episode": [5, 5, 3, 3, 3, 4]}, [2, 1, 0]),
        ({"episode": [5, 5, 3, 3, 3, 4], "step": [0, 1, 7, 8, 9, 0]}, [2, 0, 0]),
        ({"terminated": [0, 0, 0, 0, 1, 0], "reward": [1, NAN, 1, 1, 1, 1]}, [2, 0, 0]),
        ({"terminated": [0, 1, 0, 0, 0, 0], "reward": [1, NAN, 1, 1, 1, 1]}, [1, 1, 0]),
        ({"next_state": [1, 2, 2, 2, 1, 1]}, [2, 1, 0]),  # only jumps show the episodes
        ({}, [2, 2, 2]),  # it never starts again
        ({"reward": [1, NAN, 1, 1, 1, 1]}, [2, 1, 2]),
    ],
)
def test_a_model_starts_where_the_episodes_do(columns, starts):
    continuing = {"state": [0, 1, 1, 2, 2, 0], "reward": 1, "next_state": [1, 1, 2, 2, 0, 1]}
    model = dtd.estimate_model(dtd.Log.from_arrays(**continuing | columns))
    np.testing.assert_allclose(model.initial[:3], np.divide(starts, sum(starts)))


def test_a_sampled_logs_model_has_the_problems_start(arrays, problem):
    log = dtd.Log.from_steps(dtd.sample(problem, jax.random.key(0), 5000, 20), problem)
    np.testing.assert_allclose(dtd.estimate_model(log).initial, arrays["initial"], atol=0.02)
    assert (log.starts.sum(), log.left_out) == (5000, 0)
