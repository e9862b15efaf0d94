"""Comparisons beside SciPy's own tests, and what the figures and the files show."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas
import pytest
import xarray
from matplotlib.figure import Figure
from scipy import stats

import dualtd_jax as dtd
from dualtd_jax import cli
from dualtd_jax.reporting import maps, tables

EXAMPLES = Path(__file__).parents[2] / "examples"


def made_up(scores, learners="abc"):
    """Results whose runs, (learner, lam, step_size, seed), have these mean errors."""
    scores = np.asarray(scores, float)
    _, lams, sizes, seeds = scores.shape
    coordinates = {
        "learner": list(learners)[: len(scores)],
        "gamma": [0.9],
        "lam": np.linspace(0, 1, lams),
        "step_size": 10.0 ** np.arange(-sizes, 0),
        "seed": np.arange(seeds),
        "episode": [1, 2],
    }
    errors = scores[:, None, ..., None] * [1.5, 0.5]
    return xarray.DataArray(errors, coordinates, list(coordinates)).to_dataset(name="error")


def axes():
    return Figure().subplots()


def test_seeds_that_choose_do_not_score():
    # The first step size wins on the choosing seeds, and loses on the others and overall.
    best = dtd.compare(made_up([[[[1, 9, 1, 7], [2, 2, 2, 2]]]])).best.iloc[0]
    assert (best["step_size"], best["score"], best["seeds"], best["at_edge"]) == (0.01, 8, 2, True)
    assert (best["low"], best["high"]) == pytest.approx(
        stats.ttest_1samp([9, 7], 0).confidence_interval()
    )
    alone = dtd.compare(made_up([[[[1, 9, 1, 7]]]]), "final").best.iloc[0]
    assert (alone["score"], alone["seeds"], alone["held_out"]) == (2.25, 4, True)
    assert not dtd.compare(made_up([[[[1], [2]]]])).best["held_out"].item()


def test_a_larger_grid_of_noise_does_not_win():
    scores = np.random.default_rng(0).normal(10, 1, (2, 20, 20, 40))
    scores[1, 1:] = scores[1, :, 1:] = np.nan
    comparison = dtd.compare(made_up(scores))
    assert comparison.settings["score"].min() < 9.7
    assert (comparison.best["low"] < 10).all()
    assert (comparison.best["high"] > 10).all()
    assert comparison.differences["better"].item() == ""


def test_differences_are_paired_and_corrected():
    rng = np.random.default_rng(0)
    scores = rng.normal(100, 10, 12) + rng.normal([[0], [0.5], [3]], 1, (3, 12))
    table = dtd.compare(made_up(scores[:, None, None])).differences
    tests = [stats.ttest_rel(scores[a], scores[b]) for a, b in [(0, 1), (0, 2), (1, 2)]]
    p = np.array([test.pvalue for test in tests])
    np.testing.assert_allclose(table["p"], p)
    np.testing.assert_allclose(table[["low", "high"]], [x.confidence_interval() for x in tests])
    np.testing.assert_allclose(
        table["adjusted_p"], np.minimum(p * 3 * 11 / 6 / stats.rankdata(p), 1)
    )
    assert table["better"].tolist() == ["", "a", "b"]


def test_diverged_runs_are_never_dropped():
    scores = np.ones((2, 2, 2, 24)) * np.reshape([1, 2], (2, 1, 1, 1))
    scores[0, :, :, 1::2], scores[1, 0, 0] = np.inf, [np.inf] + [0.1] * 23
    comparison = dtd.compare(made_up(scores))
    assert comparison.best["score"].tolist() == [np.inf, 2]
    assert comparison.best[["diverged", "grid_diverged"]].values.tolist() == [[12, 48], [0, 1]]
    row = comparison.differences.iloc[0]
    assert (row["difference"], row["test"], row["better"]) == (np.inf, "sign", "b")
    assert row["p"] == pytest.approx(stats.binomtest(0, 12).pvalue)

    for draw, note in (dtd.plots.learning_curves, "12 of 12"), (dtd.plots.sensitivity, "24 of 48"):
        assert (
            f"({note} diverged)" in draw(comparison, axes()).get_legend().get_texts()[0].get_text()
        )
    cells = dtd.plots.heat_map(comparison, axes(), learner="b")
    assert [(x.get_position(), x.get_text()) for x in cells.texts] == [((0, 0), "1")]
    assert "12 and 0 of 12" in dtd.plots.differences(comparison, axes()).texts[0].get_text()


def test_an_infinite_error_is_not_counted_as_a_divergence():
    results = made_up(np.reshape([[1, np.inf, 1, np.inf], [2, 3, 2, 3]], (2, 1, 1, 4)))
    results["diverged"] = xarray.zeros_like(results["error"][..., 0], bool).drop_vars("episode")
    comparison = dtd.compare(results)
    assert comparison.best[["score", "diverged", "grid_diverged"]].values.tolist() == [
        [np.inf, 0, 0],
        [2.5, 0, 0],
    ]
    assert comparison.settings["diverged"].tolist() == [0, 0]
    assert comparison.differences[["first_diverged", "test"]].values.tolist() == [[0, "sign"]]
    assert "2 more runs score ∞, though they did not diverge." in tables.best_notes(comparison)
    for draw in dtd.plots.learning_curves, dtd.plots.sensitivity:
        assert "diverged" not in draw(comparison, axes()).get_legend().get_texts()[0].get_text()
    assert "diverged" not in dtd.plots.differences(comparison, axes()).texts[0].get_text()


def test_folds_get_no_interval_and_no_winner(tmp_path):
    states = np.random.default_rng(0).integers(3, size=300)
    log = dtd.Log.from_arrays(states, states, terminated=np.arange(300) % 3 == 2)
    learners = {"quick": dtd.tabular_td(log), "slow": (dtd.tabular_td(log), {"step_size": 1e-4})}
    for sizes in 0.1, [0.01, 0.1]:
        results = dtd.sweep_log(log, learners, gamma=0.5, step_size=sizes, records=3, out=tmp_path)
    stored = xarray.load_dataset(tmp_path / "results.nc")
    for errors in results["error"], stored["error"].isel(step=-1, seed=[0, 2]) ** 2:
        summary = dtd.mean_interval(errors)
        xarray.testing.assert_allclose(summary["mean"], errors.mean("seed"))
        assert summary[["low", "high"]].isnull().all().to_dataarray().all()

    stored["seed"].attrs.clear()  # as before folds were marked
    for comparison in dtd.compare(results.drop_attrs(deep=False)), dtd.compare(stored):
        quick = comparison.best.iloc[0]
        assert (quick["seeds"], quick["held_out"]) == (5, False)
        assert quick["score"] == pytest.approx(results["error"].mean(["seed", "step"]).min())
        for table in comparison.best, comparison.settings, comparison.differences:
            assert table.filter(["low", "high", "p", "adjusted_p"]).isna().all(axis=None)
        assert comparison.differences["better"].tolist() == [""]
        for draw in dtd.plots.learning_curves, dtd.plots.sensitivity:
            assert not any(band.get_paths() for band in draw(comparison, axes()).collections[:1])
    assert not re.search("±|95%", dtd.report(stored, tmp_path / "report").read_text("utf-8"))


def test_no_order_of_dimensions_or_coordinates_changes_a_comparison(tmp_path):
    results = made_up(np.random.default_rng(0).uniform(1, 2, (2, 2, 2, 4)))
    mixed = results.transpose().isel({x: slice(None, None, -1) for x in ("seed", "episode", "lam")})
    mixed = mixed.assign_coords(score=("seed", [1, 2, 3, 4]))
    mixed.to_netcdf(tmp_path / "results.nc", engine="scipy")
    for metric, source in ("final", mixed), ("mean", tmp_path):
        found, expected = dtd.compare(source, metric), dtd.compare(results, metric)
        for name in "best", "differences":
            pandas.testing.assert_frame_equal(getattr(found, name), getattr(expected, name))
        for draw in dtd.plots.learning_curves, dtd.plots.sensitivity:
            lines = (draw(x, axes()).lines[1].get_xydata() for x in (found, expected))
            np.testing.assert_allclose(*lines)
    ends = dtd.mean_interval(mixed["error"]).sortby(["lam", "episode"])["high"].transpose()
    errors = results["error"].values
    expected = errors.mean(4) + stats.t.ppf(0.975, 3) * stats.sem(errors, 4)
    np.testing.assert_allclose(ends, expected)
    last = dtd.compare(results.isel(episode=-1)).best["score"]
    np.testing.assert_allclose(last, dtd.compare(results, "final").best["score"])


def test_what_wins_neither_by_rounding_nor_by_diverging_more():
    scores = np.random.default_rng(0).uniform(1, 2, 30)
    risky = np.r_[np.inf, scores[1:] / 2]
    results = made_up(np.array([scores, scores * (1 + 1e-6), risky])[:, None, None])
    table = dtd.compare(results.astype(np.float32)).differences
    assert (table["adjusted_p"] < 0.001).all()
    assert table["better"].tolist() == [""] * 3
    assert table["second_diverged"].tolist() == [0, 1, 1]


def test_a_pilots_leftovers_decide_nothing():
    scores = np.ones((3, 1, 2, 8)) * np.reshape([[1, 2], [3, 4], [1, np.nan]], (3, 1, 2, 1))
    scores[0, 0, 0, 2:] = scores[2, 0, 0, 1:] = np.nan
    comparison = dtd.compare(made_up(scores))
    assert comparison.best[["score", "seeds"]].values.tolist() == [[2, 4], [3, 4], [1, 1]]
    assert comparison.differences["better"].tolist() == ["a", "", ""]
    assert (comparison.unfinished, len(comparison.settings)) == (1, 5)
    assert dtd.compare(comparison, "final").best["score"][0] == 1


def test_no_learner_is_left_off_the_axes():
    results = made_up(np.reshape([0.5, 0.7, 200, 9000], (2, 1, 2, 1)))
    results["initial_error"] = xarray.ones_like(results["error"][..., 0])
    ax = dtd.plots.sensitivity(results, axes())
    assert 200 < ax.get_ylim()[1] < 9000
    assert [x.get_offsets()[0, 0] for x in ax.collections if x.get_gid() == "^"] == [0.1]


def test_the_interval_of_a_score_beyond_the_axis_is_left_out():
    results = made_up([[[[1, 1.1], [0.5, 0.6], [1, 9000]]]])
    results["initial_error"] = xarray.ones_like(results["error"][..., 0])
    (band,) = dtd.plots.sensitivity(results, axes()).collections[0].get_paths()
    assert {*band.vertices[:, 0]} == {0.001, 0.01}


def test_figures_draw_the_numbers_on_the_axes_that_they_are_given():
    scores = np.random.default_rng(0).uniform(1, 2, (1, 2, 3, 6))
    scores[0, 1, 0] -= 0.99
    results, ax = made_up(scores), axes()
    assert dtd.plots.learning_curves(results, ax) is ax
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), scores[0, 1, 0, 1::2].mean() * np.array([1.5, 0.5])
    )
    line = dtd.plots.sensitivity(results, axes()).lines[0]
    np.testing.assert_allclose(line.get_xydata().T, [[0.001, 0.01, 0.1], scores[0, 1].mean(1)])
    assert len(dtd.plots.sensitivity(results, axes(), learner="a").lines) == 2
    cells = dtd.plots.heat_map(results.sel(learner="a", gamma=0.9), axes())
    np.testing.assert_allclose(cells.images[0].get_array(), scores[0].mean(2))
    assert cells.lines[0].get_xydata().tolist() == [[0, 1]]


def with_metrics(results, **metrics):
    shapes = {name: x.shape[results["error"].ndim :] for name, x in metrics.items()}
    results = results.assign(metrics)
    results["learner"].attrs["metrics"] = json.dumps(shapes)
    return results


def test_metrics_are_drawn_at_the_setting_with_the_least_error(tmp_path):
    rng = np.random.default_rng(0)
    results = made_up(rng.uniform(1, 2, (1, 1, 2, 8)) * [[3], [1]])
    returns = results["error"].copy(data=rng.normal(-50, 5, results["error"].shape))
    returns[..., 1, 0] = np.nan  # no episode has ended yet
    probes = returns * xarray.DataArray([1, 2], dims="probes_index")
    results = with_metrics(
        results, episode_return=returns, episode_length=returns * np.nan, probes=probes
    )
    ax = dtd.plots.learning_curves(results, axes(), variable="episode_return")
    scoring = returns.values[0, 0, 0, 1, 1::2]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.nanmean(scoring, 0))
    x, y = ax.collections[0].get_paths()[0].vertices.T
    for episode, runs in (1, scoring[1:, 0]), (2, scoring[:, 1]):
        ends = y[x == episode].min(), y[x == episode].max()
        np.testing.assert_allclose(ends, stats.ttest_1samp(runs, 0).confidence_interval())
    with pytest.raises(ValueError, match=r"results.isel\(probes_index=0\)"):
        dtd.plots.learning_curves(results, axes(), variable="probes")

    assert dtd.compare(results).metrics() == ["episode_return", "episode_length"]
    files = Parsed(dtd.report(results, tmp_path)).files
    assert "episodes-gamma-0.9.png" in files
    assert "metrics-gamma-0.9.png" not in files
    files = Parsed(dtd.report(results.isel(probes_index=1), tmp_path)).files
    assert "metrics-gamma-0.9.png" in files


def test_a_diverged_run_does_not_vanish_from_a_metrics_mean():
    results = made_up(np.ones((1, 1, 1, 3)))
    results["error"][..., 0, 1] = np.inf
    returns = results["error"].copy(data=[[[[[[1, np.nan], [2, 4], [3, 8]]]]]])
    results = with_metrics(results, episode_return=returns)
    mean, median = dtd.plots.learning_curves(results, axes(), variable="episode_return").lines
    np.testing.assert_array_equal(mean.get_ydata(), [2, np.nan])
    np.testing.assert_array_equal(median.get_ydata(), [np.nan, 6])


def test_many_episodes_are_averaged_in_windows():
    results = made_up(np.ones((1, 1, 1, 2))).reindex(episode=np.arange(1, 102), fill_value=1)
    results = with_metrics(results, episode_length=results["error"] * 0 + results["episode"] ** 2)
    (line,) = dtd.plots.learning_curves(results, axes(), variable="episode_length").lines
    windows = np.split(np.arange(1, 102), range(3, 101, 3))
    np.testing.assert_allclose(line.get_xydata(), [(x.mean(), (x**2).mean()) for x in windows])


@pytest.mark.parametrize("large", [False, True])
def test_a_row_of_m_is_the_exact_one(problem, large, x64):
    problem = dtd.problems.garnet(states=600, termination=0.1) if large else problem
    for state in 0, problem.states - 1:
        exact = dtd.exact.occupancy(problem, 0.9)[state]
        np.testing.assert_allclose(maps.occupancy_row(problem, 0.9, state), exact, atol=1e-13)


def test_a_problem_with_a_geometry_is_drawn_as_a_map():
    problem = dtd.problems.gridworld([".#", ".G"])
    cells = dtd.plots.values(problem, [1, 2, 3], axes()).images[0].get_array()
    assert cells.tolist() == [[1, None], [2, 0]]
    cells = dtd.plots.occupancy(problem, 2, axes(), gamma=0.5).images[0].get_array()
    assert cells.tolist() == [[0, None], [0, 1]]


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.files, self.texts = set(), set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.files |= {value for name, value in attrs if name in ("src", "href")}

    def handle_data(self, data):
        self.texts.append(data)


def test_labels_stay_text_in_every_format(tmp_path):
    names = ["<script>$\\x{$ & 5%", "=SUM(A1)", "_GT(λ)M/../[~]"]
    results = made_up(np.random.default_rng(0).uniform(1, 2, (3, 1, 1, 4)), names)
    page = Parsed(dtd.report(results, tmp_path))
    assert "script" not in page.tags
    assert set(names) <= set(page.texts)
    with (tmp_path / "best.csv").open(encoding="utf-8") as file:
        assert [row["learner"] for row in csv.DictReader(file)] == [names[0], "'=SUM(A1)", names[2]]
    latex = re.sub("(?m)^%.*", "", (tmp_path / "best.tex").read_text("utf-8"))
    assert latex.isascii()
    assert r"\textless{}script\textgreater{}\$\textbackslash{}x\{\$ \& 5\%" in latex
    assert r"\_GT($\lambda$)M/../{[}\textasciitilde{}{]}" in latex
    assert {len(re.findall(r"(?<!\\)&", x)) for x in latex.splitlines() if x.endswith(r"\\")} == {5}
    assert len(dtd.plots.learning_curves(results, axes()).get_legend().get_texts()) == 3


@pytest.mark.slow
def test_the_command_from_an_example_and_then_from_its_results_alone(tmp_path, capsys):
    inputs, out = shutil.copytree(EXAMPLES, tmp_path / "inputs"), tmp_path / "out"
    assert cli.main(["report", str(tmp_path)]) == 2
    assert cli.main(["sweep", str(inputs / "machine.toml"), "--out", str(out)]) == 0
    assert cli.main(["report", str(out), "--gamma", "0.9"]) == 0
    assert "30/450" in capsys.readouterr().out
    page = Parsed(out / "report" / "index.html")
    assert page.files == {x.name for x in (out / "report").iterdir()} - {"index.html"}
    figures = list((out / "report").glob("*.png"))
    assert len(figures) == 7
    for figure in figures:
        assert matplotlib.image.imread(figure).std() > 0.05
        assert b"/Type3" not in figure.with_suffix(".pdf").read_bytes()
    assert any("what each best setting learned" in text for text in page.texts)

    features = inputs / "machine_features.csv"
    features.write_text(features.read_text().replace("0.5", "0.6"))
    page = Parsed(dtd.report(out, gamma=1))
    assert page.files == {x.name for x in (out / "report").iterdir()} - {"index.html"}
    assert (
        "Learned values are not drawn: learner 'linear' has changed since the sweep." in page.texts
    )
    assert "values-gamma-1.png" in page.files


@pytest.mark.slow
def test_a_released_folder_still_has_its_learned_values_drawn(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format_2", tmp_path / "old")
    texts = Parsed(dtd.report(folder)).texts
    assert any("what each best setting learned" in text for text in texts)
