"""A rule's own settings as axes of sweeps, folders and reports."""

import jax
import numpy as np
import pytest
import xarray
from matplotlib.figure import Figure

import dualtd_jax as dtd
from dualtd_jax.reporting import tables

RUNS = {"gamma": 0.8, "lam": 0.5, "seeds": 4, "episodes": 20, "max_steps": 5}


@pytest.fixture
def learners(features):
    rules = {"td": dtd.TD(), "tdrc": dtd.TDRC(), "lstd": dtd.LSTD()}
    return {name: dtd.td(features, rule=rule) for name, rule in rules.items()}


def test_each_learner_lies_on_only_its_own_axes(problem, learners):
    own = learners | {"lstd": (learners["lstd"], {"ridge": [0.1, 10]})}
    results = dtd.sweep(problem, own, step_size=[0.01, 0.1], eta=[4, 1, 2], **RUNS)
    assert results["ran"].dims == ("learner", "gamma", "lam", "step_size", "eta", "ridge", "seed")
    assert results["ran"].groupby("learner").sum(...).to_series().to_dict() == {
        "lstd": 8,
        "td": 8,
        "tdrc": 24,
    }
    nowhere = dict.fromkeys(["step_size", "eta", "ridge"], np.nan)
    for name, setting in [("tdrc", {"step_size": 0.1, "eta": 4}), ("lstd", {"ridge": 10})]:
        hyper = dtd.Hyper(0.8, 0.5, **setting)
        run = dtd.simulate(problem, learners[name], hyper, jax.random.key(3), 20, 5)
        found = results["error"].sel(nowhere | setting).sel(learner=name, seed=3).squeeze()
        np.testing.assert_allclose(found, run.error, rtol=1e-4)

    comparison = dtd.compare(results)
    scores = results["error"].mean("episode").sel(learner="tdrc", seed=[0, 2]).mean("seed")
    best = comparison.best.set_index("learner")
    assert scores.sel(best.loc["tdrc", [*nowhere]].to_dict()).item() == scores.min()
    assert best["grid_settings"].tolist() == [2, 6, 2]
    assert len(dtd.compare(results.sel(eta=4)).settings) == 2


@pytest.mark.slow
def test_a_folder_gains_an_axis_and_still_serves_the_earlier_request(problem, learners, tmp_path):
    def sweep(out=tmp_path, **axes):
        return dtd.sweep(problem, learners, step_size=0.1, **RUNS, **axes, out=out).drop_attrs()

    first = sweep()
    for shard in (0, 2), (1, 2):
        sweep(beta=[0, 3], shard=shard)
    dtd.merge(tmp_path)
    xarray.testing.assert_allclose(sweep(beta=[0, 3]), sweep(None, beta=[0, 3]))
    xarray.testing.assert_equal(sweep(), first)
    assert xarray.load_dataset(tmp_path / "results.nc")["ran"].sum() == 4 * (3 + 2)
    assert "β" in dtd.report(tmp_path).read_text("utf-8")


def listed(results, learner, axes):
    settings = dtd.compare(results).settings.query("learner == @learner")
    return settings[axes].fillna(-1).to_numpy().tolist()


def test_a_folder_holds_each_setting_once(problem, learners, tmp_path, capsys):
    def sweep(out=tmp_path, **axes):
        return dtd.sweep(problem, learners, step_size=0.1, **RUNS, **axes, out=out, progress=True)

    for axes, stored, expected in [
        ({}, None, None),
        ({"eta": 1}, 12, [[1]]),
        ({"eta": [4, 1]}, 12, [[4], [1]]),
        ({"beta": 2}, 8, [[1, 1], [1, 2], [4, 1]]),
        ({}, 12, [[1, 1], [1, 2], [4, 1]]),
    ]:
        found = sweep(**axes)
        assert not stored or f"of which {stored} are stored" in capsys.readouterr().err
        xarray.testing.assert_allclose(found, sweep(None, **axes))
        if expected:
            names = ["eta", "beta"][: len(expected[0])]
            assert sorted(listed(tmp_path, "tdrc", names)) == sorted(expected)
            assert listed(tmp_path, "td", names) == [[-1] * len(names)]
    assert xarray.load_dataset(tmp_path / "results.nc")["ran"].sum() == 4 * (3 + 2)


def test_a_folder_that_holds_a_setting_twice_lists_it_once(problem, learners, tmp_path):
    def sweep(**options):
        return dtd.sweep(problem, {"tdrc": learners["tdrc"]}, step_size=0.1, **RUNS | options)

    given = sweep(eta=[1, 4], seeds=3, out=tmp_path)
    both = xarray.concat([given, sweep().expand_dims(eta=[np.nan])], "eta", join="outer")
    both["learner"].attrs.clear()  # as before the defaults were recorded
    both.to_netcdf(tmp_path / "results.nc")
    assert listed(tmp_path, "tdrc", ["eta", "seeds"]) == [[4, 3], [-1, 4]]
    assert listed(both.isel(seed=slice(3)), "tdrc", ["eta"]) == [[1], [4]]
    assert listed(both.drop_sel(eta=1), "tdrc", ["eta"]) == [[4], [-1]]
    xarray.testing.assert_allclose(sweep(out=tmp_path), sweep())
    assert listed(tmp_path, "tdrc", ["eta", "seeds"]) == [[1, 4], [4, 3]]


def test_runs_keep_the_default_that_they_had(problem, tmp_path, monkeypatch):
    class Scaled(dtd.TD):
        extra_settings = {"gain": 1.0}

        def increment(self, memory, weights, sample, hyper):
            step, memory = super().increment(memory, weights, sample, hyper)
            return step._replace(error=hyper.gain * step.error), memory

    def sweep(gain):
        rule = Scaled()
        monkeypatch.setattr(Scaled, "extra_settings", {"gain": gain})
        learner = dtd.tabular_td(problem, rule=rule)
        return dtd.sweep(problem, learner, step_size=0.1, **RUNS, out=tmp_path)

    learning, frozen = sweep(1.0), sweep(0.0)
    np.testing.assert_allclose(frozen["error"][..., -1], frozen["initial_error"], 1e-6)
    stored = xarray.load_dataset(tmp_path / "results.nc")["error"]
    xarray.testing.assert_equal(stored.sel(gain=1, drop=True), learning["error"])


def test_a_learner_without_a_step_size_is_not_given_the_default(problem, learners):
    results = dtd.sweep(problem, learners, **RUNS)
    assert tables.best(dtd.compare(results))["α"].tolist() == ["default", "default", "none"]
    legend = dtd.plots.sensitivity(results, Figure().subplots()).get_legend()
    assert legend.get_texts()[2].get_text() == "lstd, λ = 0.5, no step size"
    cells = dtd.plots.heat_map(results, Figure().subplots(), learner="lstd")
    assert [x.get_text() for x in cells.get_xticklabels()] == ["none"]
    results["learner"].attrs.clear()
    assert set(tables.best(dtd.compare(results))["α"]) == {"not given"}


@pytest.mark.usefixtures("x64")
def test_a_log_is_swept_over_them_too(problem, learners):
    log = dtd.Log.from_steps(dtd.sample(problem, jax.random.key(0), 50, 5), problem)

    def score(learner, state, hyper):
        return state.weights[0]

    found = dtd.sweep_log(log, learners["lstd"], gamma=0.8, ridge=[0.1, 10], score=score)
    expected = [dtd.learn(learners["lstd"], log, dtd.Hyper(0.8, ridge=x)) for x in (0.1, 10)]
    np.testing.assert_allclose(
        found["error"].squeeze()[:, -1], [x.weights[0] for x in expected], 1e-4
    )


class Scored(dtd.TD):
    extra_settings = {"score": 1.0}


@pytest.mark.parametrize(
    ("name", "own", "shared", "message"),
    [
        ("td", {}, {"eta": 1}, "no axis 'eta'.*extra_settings"),
        ("td", {}, {"seed": 1}, "did you mean 'seeds'"),
        ("tdrc", {}, {"etta": 1}, "did you mean 'eta'"),
        ("tdrc", {}, {"alpha": 1}, "did you mean 'step_size'"),
        ("td", {"eta": 1}, {}, "learner 'td': there is no axis 'eta'"),
        ("tdrc", {}, {"eta": [1, np.nan]}, r"eta\[1\] is nan"),
        ("tdrc", {}, {"eta": [1, 0]}, r"eta\[1\] is 0"),
        ("lstd", {"step_size": 0.1}, {}, "it has no step size"),
        ("scored", {}, {"score": 1}, "cannot have an axis 'score'"),
    ],
)
def test_mistakes_are_named(problem, learners, name, own, shared, message):
    learner = learners.get(name, dtd.tabular_td(problem, rule=Scored()))
    with pytest.raises(ValueError, match=message):
        dtd.sweep(problem, {name: (learner, own)}, **RUNS, **shared)
