import json
import subprocess
import sys

import jax
import matplotlib.image
import numpy as np
import pandas
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax import bench, cli, paper
from dualtd_jax.paper import claims
from dualtd_jax.paper.figure import figure1


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    arguments = ["paper", "--out", "new/out", "--seeds", "3", "--episodes", "20"]
    finished = subprocess.run(
        [sys.executable, "-m", "dualtd_jax", *arguments],
        cwd=folder,
        capture_output=True,
        check=True,
    )
    out = folder / "new" / "out"
    return finished, out, xarray.load_dataset(out / "figure1.nc")


@pytest.mark.slow
def test_paper_writes_its_figure_data_and_table(command):
    finished, out, results = command
    assert {path.stem for path in out.iterdir()} == {"figure1", "report", "claims", "errors"}
    assert matplotlib.image.imread(out / "figure1.png").std() > 0.05
    assert dict(results["error"].sizes) == {"problem": 2, "learner": 6, "seed": 3, "episode": 20}
    assert np.isfinite(results["error"]).all()
    assert (results["updates"].sel(problem="random_mdp") == 20_000).all()
    assert (results["updates"].sel(problem="mountain_car") < 20_000).all()
    assert b"left" in finished.stderr
    final = results["error"].sel(problem="mountain_car", learner="OM", episode=20).values
    half_width = 4.302653 * final.std(ddof=1) / np.sqrt(3)  # Student's t, 2 degrees of freedom
    row = [line.split() for line in finished.stdout.decode().splitlines() if " OM " in line][1]
    expected = final.mean() + np.array([0, -half_width, half_width])
    np.testing.assert_allclose(np.array(row[1:4], float), expected, rtol=1e-3)


@pytest.mark.parametrize(("curve", "lam"), [("GT(0)M", 0), ("GT(λ)M", 0.5)])
def test_curves_are_the_runs_that_they_are_named_for(command, curve, lam):
    problem = dtd.problems.random_mdp()
    learner = dtd.dual_td(dtd.dual_features(dtd.bases.random(problem), problem), "episode")
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, lam), jax.random.key(2), 20)
    stored = command[2]["error"].sel(problem="random_mdp", learner=curve, seed=2)
    np.testing.assert_allclose(stored, run.error, rtol=2e-5)


def test_the_figure_and_table_show_divergence(command):
    results = command[2].copy(deep=True)
    results["error"][1, 2, 0, 10:], results["diverged"][1, 2, 0] = np.inf, True
    panels = figure1(results).axes
    assert [(len(axes.lines), len(axes.collections)) for axes in panels] == [(6, 6)] * 2
    labels = [text.get_text() for text in panels[1].get_legend().get_texts()]
    assert [label.split(":")[0] for label in labels] == list(paper.CURVES)
    assert labels[2].endswith("(1 diverged)")
    row = paper.summary(results).splitlines()[-4].split()
    assert (row[0], row[1], row[-1]) == ("GT(0)v", "inf", "1")


def test_verdicts_follow_the_data(command):
    results = (
        command[2].isel(problem=[1], episode=[0] * 200).assign_coords(episode=np.arange(1, 201))
    )
    time, noise = np.arange(1, 201), np.array([[0.99], [1], [1.01]])
    curves = {
        "Ov": 2 + 0.5 * (-1) ** time * noise,  # ends at 2.5, and is choppy
        "OM": (1 + 9 / time) * noise,
        "GT(0)v": noise * np.ones(200),
        "GT(λ)v": 1.2 * noise * np.ones(200),
        "GT(0)M": noise[::-1] * np.ones(200),
        "GT(λ)M": np.where([[0], [0], [1]], np.inf, noise * np.ones(200)),
    }
    results["error"].values = np.array([list(curves.values())])
    table = claims.verdicts(results, results).set_index(["claim", "about"])
    assert table.loc[("Lower error", "OM − Ov"), "figure"] == pytest.approx(1.045 - 2.5)
    assert table["verdict"].groupby("claim").agg(list).to_dict() == {
        "Lower error": ["holds", "undecided", "fails"],
        "Lower error, unscaled": ["holds", "holds", "fails"],
        "Steadier": ["holds", "undecided", "fails"],
        "Overlap": ["fails", "fails"],
        "Within 100 episodes": ["holds", "holds", "fails"],
    }
    assert table.loc["Lower error", "draws_held"].tolist() == [3, 1, 2]


@pytest.mark.slow
def test_the_full_report_has_every_control(tmp_path):
    arguments = ["paper", "--out", str(tmp_path), "--seeds", "2", "--episodes", "101", "--full"]
    assert cli.main(arguments) == 0
    table, errors = (pandas.read_csv(tmp_path / f"{name}.csv") for name in ("claims", "errors"))
    assert (set(table["claim"]), table["problem"].nunique()) == (set(claims.MEANINGS), 3)
    errors = errors.set_index(["problem", "learner"])["error"]
    car = dtd.problems.mountain_car()
    values, share = dtd.exact.values(car, 0.9), dtd.exact.state_distribution(car)
    assert errors["mountain_car", "Best constant"] == pytest.approx(
        np.sqrt(share @ (values - share @ values) ** 2), 1e-4
    )
    assert errors["mountain_car", "GT(λ)M, sampled"] < errors["mountain_car", "GT(λ)M"] / 5
    assert errors["random_mdp", "Ov, fed Πr"] < errors["random_mdp", "Ov"]
    assert xarray.load_dataset(tmp_path / "draws.nc")["initial_error"].std("seed").min() > 0
    assert "figure1-unscaled.png" in (tmp_path / "report.html").read_text("utf-8")


def test_bench_prints_a_row_for_each_sweep(capsys):
    assert cli.main(["bench", "--seconds", "1e-6"]) == 0
    setup, _, _, heading, *rows = capsys.readouterr().out.splitlines()
    assert f"JAX {jax.__version__}" in setup
    assert "Million updates/s" in heading
    expected = [["dual", "30"], ["dual-grid", "11,520"], ["primal", "30"], ["table", "30"]]
    assert [row.split()[:2] for row in rows] == expected


def test_bench_grows_its_work_until_it_takes_long_enough(monkeypatch, capsys):
    now, sweep = 0.0, dtd.sweep

    def a_second_per_100_episodes(*arguments, episodes, **options):
        nonlocal now
        now += episodes / 100 if now else 7  # the first call compiles
        return sweep(*arguments, episodes=episodes, **options)

    monkeypatch.setattr(dtd, "sweep", a_second_per_100_episodes)
    monkeypatch.setattr(bench, "perf_counter", lambda: now)
    assert cli.main(["bench", "--only", "table", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["sweeps"]
    assert (report["jax"], row["name"], row["precision"]) == (jax.__version__, "table", "float32")
    assert row["first_call_seconds"] == 7
    assert row["seconds"] == pytest.approx(0.5, rel=0.1)
    assert row["updates_per_second"] == pytest.approx(30 * 1000 * 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("paper", "--out"),
        ("papre", "papre"),
        ("paper --out out --seeds 0", "--seeds is 0"),
        ("paper --out out --episodes many", "--episodes"),
        ("paper --out out --seeds 1000000 --episodes 1000000", "split the sweep"),
        ("paper --out file", "is a file"),
        ("paper --out file/below", "--out is 'file/below', which cannot be written"),
        ("bench --seconds 0", "--seconds is 0"),
        ("bench --seconds nan", "--seconds is nan"),
        ("bench --seconds 1e9", "up to 10"),
        ("bench --only everything", "dual-grid"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_importing_starts_no_back_end_and_loads_no_plotting():
    script = (
        "import sys, dualtd_jax, jax._src.xla_bridge as bridge;"
        "print(bridge.backends_are_initialized(), {'matplotlib', 'xarray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False set()\n"
