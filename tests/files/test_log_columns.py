"""A log's columns: their other names, `columns=`, and what the cells of unknown ones show."""

import numpy as np
import pandas
import pytest

import dualtd_jax as dtd

OWN = "episode,step,state,action,reward,next_state,terminated,truncated,ratio"
ROWS = "1,0,0,0,0,1,0,0,2\n1,1,1,1,5,2,1,0,0.5\n2,0,0,0,0,1,0,1,2\n3,0,1,1,5,2,1,0,0.5\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "log.csv"
        text = (
            content if isinstance(content, str) else pandas.DataFrame(content).to_csv(index=False)
        )
        path.write_text(text.replace("/", "\n"), "utf-8")
        return dtd.load_log(path, **options)

    return load


def fields(log):
    return [np.asarray(field).tolist() for field in log.steps[:6]] + [
        np.ravel(log.steps.ratio).tolist()
    ]


EXPECTED = [
    *([0, 1, 0, 1], [0, 5, 0, 5], [1, 2, 1, 2]),
    *([False, True, False, True], [False, False, True, False], [0, 1, 0, 1], [2, 0.5, 2, 0.5]),
]


@pytest.mark.parametrize(
    "header",
    [
        OWN,
        "ep,timestep,s,a,r,s′,terminal,timeout,rho",
        "trajectory_id,step,obs,act,rew,next_obs,done,TimeLimit.truncated,importance_ratio",
        "episode_id,step,observations,actions,rewards,next_observations,terminals,timeouts,ratios",
        "episode,step,S_t,A_t,R_{t+1},S_{t+1},is_terminated,truncation,ratio",
        "episode,step,state,a,reward,sp,terminated,truncated,ratio",
    ],
)
def test_the_usual_other_names(header, load):
    assert fields(load(f"{header}\n{ROWS}")) == EXPECTED


@pytest.mark.parametrize(
    "columns",
    [
        {"before": "state", "state": "next_state", "Paid Out": "reward", "reward": None},
        {"before": "state", "state": "next_state", "paid_out": "reward"},
        {
            "state": "before",
            "next_state": "state",
            "reward": "Paid Out",
            "terminated": "terminated",
        },
    ],
)
def test_columns_maps_the_rest_and_may_be_turned_round(columns, load):
    header = "episode,step,before,action,Paid Out,state,terminated,truncated,ratio,reward\n"
    assert fields(load(header + ROWS.replace("\n", ",9\n"), columns=columns)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("x,reward/0,1/1,1", None, "no column 'state'.*columns="),
        ("x,reward/0,1/1,1", {"y": "state"}, "columns names 'y'.*'x', 'reward'"),
        ("x,reward/0,1/1,1", {"x": "stat"}, "did you mean 'state'"),
        ("x,reward/0,1/1,1", ["state"], "map the file's names"),
        ("state,reward/0,1/1,1", {"x": "ignore"}, "columns names 'x'"),
        ("s,obs,r/0,5,1/1,6,1", None, "'s' and 'obs' may both be state"),
        ("x,y,r/0,5,1/1,6,1", {"x": "state", "y": "state"}, "may both be state"),
        ("state,obs,r,next_obs/0,1,1,1/1,1,1,0/2,0,1,1", None, "'next_obs' may hold"),
        ("state,reward,sp/0,1,1/0,1,2", None, "'sp' may hold the next states"),
        ("state,reward,done/0,1,0/1,1,1", None, "'done' may mark terminations, time limits"),
        ("s,r,sp,done/0,1,1,0/1,1,0,1", None, "'done' may mark"),
        ("obs,r/0,1/1,much", None, "row 3, r is 'much'"),
    ],
)
def test_a_doubtful_column_is_refused_by_name(content, columns, message, load):
    with pytest.raises(ValueError, match=message):
        load(content, columns=columns)


@pytest.mark.parametrize(
    ("flags", "terminated", "truncated"),
    [
        ({"done": [1, 1, 0, 1], "timeout": [0, 1, 0, 0]}, [1, 0, 0, 1], [0, 1, 0, 0]),
        ({"done": [1, 1, 0, 1], "terminated": [1, 0, 0, 1]}, [1, 0, 0, 1], [0, 1, 0, 0]),
        ({"done": [1, 0, 0, 1], "truncated": [1, 1, 0, 0]}, [1, 0, 0, 1], [0, 1, 0, 0]),
        ({"done": [1, 0, 0, 1]}, [1, 0, 0, 1], [0, 0, 0, 0]),
    ],
)
def test_done_is_read_where_its_meaning_shows(flags, terminated, truncated, load):
    steps = load({"s": [0, 0, 1, 1], "r": 1, "sp": [2, 1, 1, 2]} | flags).steps
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == (terminated, truncated)


def random_log(seed, rows=400, limit=9):
    """Episodes on a random graph with two moves from each state, where state 0 is terminal."""
    rng = np.random.default_rng(seed)
    states = rng.integers(8, 30)
    moves = [rng.choice(states, 2, replace=False) for _ in range(states)]
    moves[1][0], moves[2][:] = 2, (0, 3)
    table, state, episode, step = [], 1, 0, 0
    for action in rng.integers(2, size=rows):
        after = moves[state][action]
        ends = after == 0, after != 0 and step == limit - 1
        table.append((episode, step, state, action, rng.normal(), after, *ends, 0.5 + action))
        state, episode, step = (1, episode + 1, 0) if any(ends) else (after, episode, step + 1)
    return pandas.DataFrame(table, columns=OWN.split(","))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("role", "others"),
    [
        ("next_state", []),
        ("next_state", ["terminated", "truncated"]),
        ("episode", ["terminated"]),
        ("step", ["terminated"]),
        ("terminated", ["next_state", "episode"]),
        ("truncated", ["terminated"]),
        ("ratio", ["next_state", "action"]),
    ],
)
def test_a_column_is_known_by_its_cells(role, others, seed, load):
    table = random_log(seed, limit=4)[["state", "reward", role, *others]]
    hidden = table.rename(columns={role: "mine"})
    with pytest.raises(ValueError, match=f"'mine' seems .*columns={{'mine': '{role}'}}"):
        load(hidden)
    assert fields(load(hidden, columns={"mine": role})) == fields(load(table))
    without = load(table.drop(columns=role))
    assert (
        fields(load(hidden, columns={"mine": "ignore"})) == fields(without) != fields(load(table))
    )


def test_shuffled_rows_streams_masks_and_short_logs_are_known_too(load):
    table = random_log(0)
    shuffled = table[["state", "reward"]].assign(mine=table.next_state).sample(400, random_state=0)
    streams = pandas.concat([table[:200].assign(mine=0), table[200:].assign(mine=1).reset_index()])
    for content, finding in [
        (shuffled, "hold the next states"),
        (streams.sort_index(kind="stable")[["state", "reward", "mine"]], "take turns"),
        (table[["state", "reward", "next_state"]].assign(mine=~table.terminated), "be false"),
        ("state,reward,mine/a,0,b/b,1,end/a,0,b/b,1,end", "hold the next states"),
        ("mine,state,reward/7,0,0/7,1,1/7,2,0/8,0,0/8,1,1/8,2,0", "name the episodes"),
    ]:
        with pytest.raises(ValueError, match=f"'mine' seems to .*{finding}"):
            load(content)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("order", ["sorted", "newest first", "thinned"])
def test_next_states_are_known_in_any_order(order, seed, load):
    table = random_log(seed, 2000)[["state", "reward", "terminated", "next_state"]]
    rows = {"sorted": table.sort_values("state"), "newest first": table[::-1]}.get(
        order, table[::2]
    )
    with pytest.raises(ValueError, match="'mine' seems to hold the next states"):
        load(rows.rename(columns={"next_state": "mine"}))


def test_a_usual_name_does_not_outweigh_the_cells(load):
    table = random_log(0, limit=np.inf)[["state", "reward", "next_state", "terminated"]]
    rng = np.random.default_rng(0)
    for name, cells in {"timestep": 4 * np.arange(400), "rho": 5 * rng.random(400)}.items():
        with pytest.raises(ValueError, match=f"'{name}' may .*, but"):
            load(table.assign(**{name: cells}))
    directions = rng.choice(["up", "down"], 400)
    assert fields(load(table.assign(trajectory=directions))) == fields(load(table))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("read", [[], ["terminated"], ["next_state"], ["episode", "terminated"]])
def test_harmless_columns_are_ignored(read, seed, load):
    table = random_log(seed, rows=60 * (1 + seed), limit=np.inf)
    rng, rows = np.random.default_rng(seed), np.arange(len(table))
    harmless = {
        "row": rows + 1,
        "time": pandas.Timestamp("2024-01-01") + pandas.to_timedelta(rows // 7, "s"),
        "minute": rows % 60,
        "day": rows // 25,
        "seed": 1,
        "note": np.where(rng.random(len(rows)) < 0.05, "checked", ""),
        "coin": rng.integers(2, size=len(rows)),
        "die": rng.integers(table.state.max() + 1, size=len(rows)),
        "seconds": rng.exponential(size=len(rows)),
        "total": table.reward.cumsum(),
        "number": table.state + 1,
        "before": table.state.shift(fill_value=1),
        **{name: rng.normal(size=len(rows)) for name in ("s", "r", "a", "sp", "p", "t")},
    }
    table = table[["state", "reward", *read]]
    assert fields(load(table.assign(**harmless))) == fields(load(table))
