"""Experiment files, through the command."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax import cli
from experiments.test_examples import REPRODUCTIONS

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = """
seeds = 2
episodes = 5
max_steps = 20

[problem]
name = "random_mdp"
states = 8

[grid]
gamma = [0.9]
lam = { from = 0, to = 0.3, count = 4 }
step_size = { from = 0.001, to = 0.1, count = 3, scale = "log" }

[learners.dual]
kind = "dual_td"
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()

    def run(text, *options):
        Path("sub/e.toml").write_text(text, "utf-8-sig")
        return cli.main(["sweep", "sub/e.toml", "--out", "out", *options])

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.toml")} - REPRODUCTIONS - {"clipped_td"})
)
def test_in_every_example_some_learner_learns(name, tmp_path, capsys):
    assert cli.main(["sweep", str(EXAMPLES / f"{name}.toml"), "--out", str(tmp_path)]) == 0
    results = xarray.load_dataset(tmp_path / "results.nc")
    assert capsys.readouterr().out.startswith(f"{int(results['ran'].sum()):,} runs. They need")
    gain = results["error"][..., -1].mean("seed") / results["initial_error"].mean("seed")
    assert gain.min() < (1 if name == "fresh_draws" else 0.8)


@pytest.mark.slow
def test_a_file_is_the_same_sweep_as_in_python(sweep):
    more = """
    project = 3
    bases = { k = 2, fresh = true }
    [learners.table]
    kind = "tabular_td"
    weights = 0.5
    grid = { lam = 1, step_size = "default" }
    [learners.own]
    kind = "td"
    features = "features.npy"
    schedule = { name = "exponential_decay", transition_steps = 10, decay_rate = 0.5 }
    [learners.slowing]
    kind = "dual_td"
    features = { file = "features.npy" }
    project = "never"
    schedule = { name = "inverse_time", transition_steps = 10 }
    """
    features, problem = np.cos(np.arange(16)).reshape(8, 2), dtd.problems.random_mdp(states=8)
    np.save("sub/features.npy", features)
    assert sweep(SMALL + more) == 0
    learners = {
        "dual": lambda problem, seed: dtd.dual_td(
            dtd.dual_features(dtd.bases.random(problem, 2, seed), problem), 3
        ),
        "table": (dtd.tabular_td(8, weights=np.full(8, 0.5)), {"lam": 1, "step_size": None}),
        "own": dtd.td(features, schedule=optax.exponential_decay(1, 10, 0.5)),
        "slowing": dtd.dual_td(features, None, schedule=lambda t: 10 / (10 + t)),
    }
    grid = {"gamma": 0.9, "lam": [0, 0.1, 0.2, 0.3], "step_size": [0.001, 0.01, 0.1]}
    expected = dtd.sweep(problem, learners, **grid, seeds=2, episodes=5, max_steps=20)
    results = xarray.load_dataset("out/results.nc")
    xarray.testing.assert_allclose(results, expected)
    assert results.attrs["experiment_toml"] == SMALL + more


def test_a_changed_file_is_a_different_experiment_and_a_saved_again_one_is_not(sweep, capsys):
    text = SMALL.replace('name = "random_mdp"\nstates = 8', 'file = "mine.csv"')
    model = (EXAMPLES / "machine.csv").read_text()
    for content, status in (
        (model, 0),
        (model.replace(",", ";"), 0),
        (model.replace("-20", "-21"), 2),
    ):
        Path("sub/mine.csv").write_text(content)
        assert sweep(text) == status
    assert "the problem has changed" in capsys.readouterr().err


def test_a_dry_run_gives_the_size_of_a_million_runs(sweep, capsys):
    text = SMALL.replace("seeds = 2", "seeds = 1000").replace("count = 4", "count = 100")
    assert sweep(text.replace("count = 3", "count = 10").replace("= 5", "= 1000"), "--dry-run") == 0
    said = capsys.readouterr().out
    assert said.startswith("1,000,000 runs.")
    assert "8.04GB of disk" in said
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes", "epsiodes", "there is no key 'epsiodes'; did you mean 'episodes'?"),
        ("[learners.", "[learner.", "did you mean 'learners'?"),
        ("states", "sates", "[problem]: there is no key 'sates'; did you mean 'states'?"),
        ("name =", "nmae =", "did you mean 'name'?"),
        ("random_mdp", "random-mpd", "did you mean 'random_mdp'?"),
        ("lam =", "lambda =", "[grid]: there is no key 'lambda' here; did you mean 'lam'?"),
        ("step_size =", "alpha =", "did you mean 'step_size'?"),
        ("count = 4", "cuont = 4", "did you mean 'count'?"),
        ("kind", "knid", "learner 'dual': there is no key 'knid'; did you mean 'kind'?"),
        ('"dual_td"', '"dualtd"', "did you mean 'dual_td'?"),
        ('"dual_td"', '"dual_td"\nprojcet = 1', "did you mean 'project'?"),
        ('"dual_td"', '"dual_td"\nbases = { frseh = true }', "did you mean 'fresh'?"),
        ('"dual_td"', '"dual_td"\nlam = 0', "write grid.lam"),
        ('"dual_td"', '"dual_td"\nschedule.name = "eval"', "there is no name 'eval'"),
        ('"dual_td"', '"dual_td"\nschedule.name = "inverse_time"', "transition_steps is missing"),
        ("gamma = [0.9]", "gamma = [0.9]\nseeds = 3", "above the file's first table"),
        ("gamma = [0.9]", "", "gamma is missing"),
        ("[0.9]", '"0.9"', "write numbers without quotes"),
        ("[0.9]", "[0.9, true]", "write numbers without quotes"),
        ('"dual_td"', '"dual_td"\nweights = true', "weights is True"),
        ("count = 4", "step = 0.1", "step is not a key"),
        (
            'name = "random_mdp"\nstates = 8',
            'gymnasium = "FrozenLake-v1"\nis_slippery = "false"',
            "without quotes",
        ),
        ("[0.9]", "[0.9", "Unclosed array (at line"),
        ("from = 0.001", "from = 0", "log scale"),
        ("count = 4", "count = 10_000_000_000", "count is 10000000000"),
        ("seeds = 2", "seeds = 60_000_000", "split the sweep"),
        ("states = 8", "fresh = true\nseed = 1", "remove seed or fresh"),
        ('name = "random_mdp"\nstates = 8', 'gymnasium = "os:system"', "no toy-text environment"),
        ('name = "random_mdp"\nstates = 8', 'file = "absent.csv"', "absent.csv: No such file"),
    ],
)
def test_mistakes_are_refused_before_any_work(old, new, message, sweep, capsys):
    assert sweep(SMALL.replace(old, new)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_first_format_still_opens_and_grows(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format_1", tmp_path / "old")
    old, path = xarray.load_dataset(folder / "results.nc"), folder / "experiment.toml"
    assert dtd.compare(folder).best["grid_diverged"].tolist() == [2, 0]
    path.write_text(path.read_text().replace("seeds = 2", "seeds = 3"))
    assert cli.main(["sweep", str(path), "--out", str(folder)]) == 0
    assert capsys.readouterr().out.startswith("9 runs, of which 6 are stored")
    kept = xarray.load_dataset(folder / "results.nc").sel(seed=[0, 1])
    xarray.testing.assert_equal(kept.drop_vars("on_gpu"), old)


@pytest.mark.slow
def test_the_second_format_still_opens_and_grows(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format_2", tmp_path / "old")
    old, path = xarray.load_dataset(folder / "results.nc"), folder / "experiment.toml"
    assert dtd.compare(folder).best["optimal_value"].tolist() == pytest.approx([-1.9, -1.9])
    path.write_text(path.read_text().replace("seeds = 2", "seeds = 3"))
    assert cli.main(["sweep", str(path), "--out", str(folder)]) == 0
    assert capsys.readouterr().out.startswith("9 runs, of which 6 are stored")
    kept = xarray.load_dataset(folder / "results.nc").sel(seed=[0, 1])
    xarray.testing.assert_equal(kept.drop_vars(["episode_return", "episode_length", "on_gpu"]), old)


@pytest.mark.slow
def test_rules_optimizers_and_bases_of_pairs_are_those_of_python(tmp_path):
    (path := tmp_path / "control.toml").write_text("""
        seeds = 2
        total_steps = 300
        problem.name = "cliff_walking"
        grid = { gamma = 0.9, lam = 0.5, step_size = 0.01 }
        learners.a = { kind = "sarsa", features.name = "tile_coding", rule = "true_online" }
        [learners.b]
        kind = "dual_q_learning"
        bases = "powers"
        optimizer = { name = "adam", b1 = 0 }
    """)
    assert cli.main(["sweep", str(path), "--out", str(tmp_path)]) == 0
    cliff = dtd.problems.cliff_walking()
    with jax.enable_x64(True):
        features = dtd.dual_features(dtd.bases.powers(cliff.over_pairs()), cliff.over_pairs())
        learners = {
            "a": dtd.sarsa(cliff, dtd.features.tile_coding(cliff), rule=dtd.TrueOnlineTD()),
            "b": dtd.dual_q_learning(cliff, features, optimizer=optax.adam(1.0, b1=0)),
        }
    expected = dtd.sweep(
        cliff, learners, gamma=0.9, lam=0.5, step_size=0.01, seeds=2, total_steps=300
    )
    xarray.testing.assert_allclose(xarray.load_dataset(tmp_path / "results.nc"), expected)


def test_an_experiment_maps_its_files_columns(sweep, caplog):
    rows = "0,0,1,0\n1,1,2,1\n2,0,0,0\n" * 20
    Path("sub/log.csv").write_text("here,r,there,terminal\n" + rows)
    Path("sub/other.csv").write_text("s,paid,sp,terminal\n" + rows)
    Path("sub/features.csv").write_text("room,x,y,note\n0,1,0,a\n1,0,1,b")
    text = """
    grid = { gamma = 0.5, step_size = 1 }
    [log]
    file = "log.csv"
    columns = { here = "state", there = "next_state" }
    autoreset = "next_step"
    held_out = { file = "other.csv", columns = { paid = "reward" } }
    [learners.linear]
    kind = "td"
    features = { file = "features.csv", columns = { room = "state", note = "ignore" } }
    """
    assert sweep(text) == 0
    assert xarray.load_dataset("out/results.nc")["error"][..., -1].item() == pytest.approx(0)
    assert "log.csv: left out 20 of 60 rows" in caplog.messages[0]


def test_an_experiment_maps_a_problems_columns(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("s,a,sp,p,paid\nx,low,x,1,0\nx,high,x,1,1")
    (tmp_path / "policy.csv").write_text("s,do\nx,high")
    (path := tmp_path / "e.toml").write_text("""[problem]
        file = "p.csv"
        columns = { paid = "reward" }
        policy = { file = "policy.csv", columns = { do = "action" } }
    """)
    assert cli.main(["solve", str(path), "--gamma", "0.5"]) == 0
    assert capsys.readouterr().out.split()[1] == "x,2"


CAR = """
seeds = 2
episodes = 3
problem = { environment = "mountain_car", policy = [0.2, 0, 0.8] }
grid = { gamma = 0.9, step_size = 0.1 }
learners.tiles = { kind = "td", features = { name = "tile_coding", tiles = 3 }, weights = -1 }
"""


@pytest.mark.slow
def test_an_environment_is_pythons_and_its_report_draws_a_surface(sweep):
    assert sweep(CAR) == 0
    car = dtd.envs.mountain_car().with_policy([0.2, 0, 0.8])
    tiles = dtd.features.tile_coding(car, tiles=3)
    learner = dtd.td(tiles, weights=-np.ones(tiles.size))
    results = dtd.sweep(car, {"tiles": learner}, gamma=0.9, step_size=0.1, seeds=2, episodes=3)
    np.testing.assert_array_equal(xarray.load_dataset("out/results.nc")["error"], results["error"])
    page = dtd.report("out").read_text("utf-8")
    assert "values-gamma-0.9.pdf" in page
    assert f"standard error of {results.attrs['monte_carlo_error_at_gamma_0.9']:.3g}" in page


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"mountain_car"', '"mountaincar"', "did you mean 'mountain_car'"),
        ('"tile_coding", tiles = 3', '"random"', "an environment needs features"),
        ('"td"', '"dual_td"', "an environment needs a primal kind"),
    ],
)
def test_what_does_not_suit_an_environment_is_refused(old, new, message, sweep, capsys):
    assert sweep(CAR.replace(old, new)) != 0
    assert message in capsys.readouterr().err
