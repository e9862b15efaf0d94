"""Named metrics are stored beside the error, however a folder is filled."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import xarray

from dualtd_jax.results import results_file
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.folder import Folder
from dualtd_jax.results.frame import Frame, Piece, Runs, require_free_metric_names

METRICS = {"max": (), "probes": (2,)}
TIMES = np.arange(1, 4)


def frame_of(seeds=2, lams=(0, 0.5), metrics=METRICS):
    """Learner b leaves out the first λ."""
    axes = {"gamma": [0.9], "lam": lams, "step_size": [0.1]}
    settings = {"learner": np.array(["a", "b"])} | {x: np.array(axes[x], float) for x in axes}
    wanted = np.arange(2 * len(lams)) != len(lams)
    given = np.arange(seeds), "episode", TIMES, np.dtype(np.float32), wanted
    return Frame(settings, *given, metrics=metrics)


def curves(is_b, lam, seed, episode):
    """What each run records: a formula of its coordinates, with NaN and inf in finished runs."""
    error = 1000 * is_b + 100 * lam + 10 * seed + episode
    gaps = np.where(episode == 1, np.nan, np.where(episode == 3, np.inf, -error))
    probes = np.stack([2 * error, 3 * error], -1)
    return {"error": error, "max": gaps, "probes": probes, "episode_return": error + 0.5}


def piece_of(frame, places, seed):
    labels = frame.labels(places, np.array([seed]))
    is_b, lam = (x[:, None, None] for x in (labels["learner"] == "b", labels["lam"]))
    found = curves(is_b, lam, seed, TIMES)
    metrics = {name: found[name] for name in frame.metrics}
    return Piece(labels, Runs(found["error"], 1.0, 3, 32, True, metrics=metrics))


def assert_complete(results, frame):
    axes = [0, 1], frame.settings["lam"], frame.seeds, TIMES
    for name in frame.curves:
        expected = curves(*np.ix_(*axes))[name]
        expected[1, 0] = np.nan
        last = ["probes_index"] * (name == "probes")
        assert list(results[name].dims) == [*results["error"].dims, *last]
        assert results[name].dtype == np.float32
        np.testing.assert_array_equal(results[name].squeeze(["gamma", "step_size"]), expected)


def fill(path, frame, shards=1):
    """Store the runs that the folder lacks, as a sweep would, and return their number."""
    asked = " ".join(name for name in frame.metrics if name != "episode_return")
    attrs, computed = {"hashes": json.dumps({"the metrics": asked} if asked else {})}, 0
    attrs["device"] = "cpu"
    for index in range(shards):
        with Folder(path).share(index, shards, frame, attrs, None, False) as share:
            pending = (frame.shares(shards) == index) & ~share.done
            for seed in np.flatnonzero(pending.any(0)):
                share.add(piece_of(frame, np.flatnonzero(pending[:, seed]), seed))
            computed += pending.sum()
    Folder(path).merge_shards()
    return computed


def stored(path):
    return xarray.load_dataset(path / "results.nc")


def test_metrics_are_assembled_in_memory():
    assembly = Assembly(frame := frame_of())
    for seed in frame.seeds:
        assembly.add(piece_of(frame, np.flatnonzero(frame.wanted), seed))
    assert_complete(assembly.dataset(), frame)
    assert frame.run_bytes == frame_of(metrics={}).run_bytes + 3 * len(TIMES) * 4


def test_metrics_pass_through_shards_and_growth(tmp_path):
    assert fill(tmp_path, frame_of(), shards=3) == 6
    grown = frame_of(3, (0, 0.25, 0.5))
    assert fill(tmp_path, grown, shards=2) == 15 - 6
    assert_complete(stored(tmp_path), grown)
    assert_complete(Folder(tmp_path).load(frame_of()), frame_of())
    assert stored(tmp_path).attrs["format_version"] == 3
    for others in {}, {"max": ()}:
        with pytest.raises(ValueError, match=r"the metrics has changed \(it was max probes\)"):
            fill(tmp_path, frame_of(metrics=others))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda x: x.transpose().isel(dict.fromkeys(x.indexes, slice(None, None, -1))), 6),
        (lambda x: x.assign_coords(learner=x["learner"].values, probes_index=["s", "t"]), 6),
        (lambda x: x.sel(seed=1), 3),
        (lambda x: x.drop_vars("max"), 0),
        (lambda x: x.isel(probes_index=[0]), 0),
        (lambda x: x.assign(max=x["max"].min("episode")), 0),
    ],
)
def test_metrics_that_were_saved_again_are_kept_or_computed_again(tmp_path, edit, kept):
    fill(tmp_path, frame_of())
    edit(stored(tmp_path)).to_netcdf(tmp_path / "results.nc")
    assert fill(tmp_path, frame_of(3)) == 9 - kept
    assert_complete(stored(tmp_path), frame_of(3))


def test_runs_from_before_episodes_were_recorded_are_kept(tmp_path):
    fill(tmp_path, frame_of(metrics={}))
    old, grown = stored(tmp_path), frame_of(3, metrics={"episode_return": ()})
    assert old.attrs["format_version"] == 2
    old.assign(episode_return=old["error"] * 2).to_netcdf(tmp_path / "results.nc")
    assert Folder(tmp_path).load(grown)["episode_return"].isnull().all()
    with pytest.raises(ValueError, match=r"keep 'episode_return'.* records a metric of that name"):
        fill(tmp_path, grown)

    old.to_netcdf(tmp_path / "results.nc")
    assert fill(tmp_path, grown) == 3
    assert fill(tmp_path, replace(grown, seeds=np.arange(4))) == 3
    results = stored(tmp_path)
    np.testing.assert_array_equal(results["error"].sel(seed=[0, 1]), old["error"])
    expected = (results["error"] + 0.5).where(results["seed"] > 1)
    np.testing.assert_array_equal(results["episode_return"], expected)


@pytest.mark.slow
def test_a_large_metric_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(results_file, "_BYTES_AT_ONCE", 2**19)
    values, attrs = np.ones((3, 1, 3, 10_000), np.float32), {"hashes": "{}", "device": "cpu"}
    tracemalloc.start()
    for seeds in 50, 51:
        frame = frame_of(seeds, metrics={"wide": (10_000,)})
        with Folder(tmp_path).share(0, 1, frame, attrs, None, False) as share:
            for seed in np.flatnonzero(~share.done[0]):
                labels, runs = piece_of(frame_of(seeds), np.flatnonzero(frame.wanted), seed)
                share.add(Piece(labels, runs._replace(metrics={"wide": values})))
        tracemalloc.reset_peak()
        Folder(tmp_path).merge(frame, attrs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stored(tmp_path)["wide"].sum() == 51 * values.size
    assert peak < stored(tmp_path)["wide"].nbytes / 4


@pytest.mark.parametrize(
    "names",
    [["error"], ["lam"], ["eta"], ["episode_return"], ["a", "a_index"], ["a/b"], [""], [3]],
)
def test_names_that_results_cannot_hold_are_refused(names):
    require_free_metric_names(["max", "mean", "value at start"], ["eta"])
    with pytest.raises(ValueError, match=r"metric .*; .*name"):
        require_free_metric_names(names, ["eta"])
