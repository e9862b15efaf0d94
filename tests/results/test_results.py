import numpy as np
import pytest
import xarray
from scipy import stats

import dualtd_jax as dtd
from dualtd_jax.results import storage
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Piece, Runs
from dualtd_jax.results.layout import SETTINGS


def test_intervals_are_students():
    errors = np.random.default_rng(0).random(7)
    found = dtd.mean_interval(xarray.DataArray(errors, dims="seed"), 0.9)
    expected = stats.ttest_1samp(errors, 0).confidence_interval(0.9)
    assert (found["low"], found["mean"], found["high"]) == pytest.approx(
        (expected.low, errors.mean(), expected.high)
    )


def test_intervals_keep_divergence_and_admit_ignorance():
    errors = xarray.DataArray([[1, np.inf], [np.nan, np.nan]], dims=("setting", "seed"))
    found = dtd.mean_interval(errors).to_dataarray()
    np.testing.assert_array_equal(found, [[np.inf, np.nan]] * 3)
    alone = dtd.mean_interval(errors.isel(setting=0, seed=[0])).to_dataarray()
    np.testing.assert_array_equal(alone, [1, np.nan, np.nan])


def test_results_are_stored_whole_even_while_the_old_ones_are_open(problem, tmp_path):
    learners = {"λ table": dtd.tabular_td(6), "other": (dtd.tabular_td(6), {"step_size": 1e12})}
    results = dtd.sweep(problem, learners, gamma=0.9, seeds=2, episodes=3)
    assert results["diverged"].any()
    path = tmp_path / "results.nc"
    storage.save(results.isel(seed=[0]), path)
    with xarray.open_dataset(path):
        storage.save(results, path)
    xarray.testing.assert_identical(
        xarray.load_dataset(path), results.assign_attrs(format_version=2)
    )


def test_a_runs_own_word_on_divergence_is_stored():
    settings = {"learner": np.array(["a"])} | dict.fromkeys(SETTINGS[1:], np.array([0.5]))
    frame = Frame(settings, np.arange(2), "step", np.array([1]), np.dtype(float))
    runs = Runs(np.full((1, 2, 1), np.inf), 1, 1, np.int8(64), True)
    for given, expected in (None, [True, True]), ([[False, True]], [False, True]):
        assembly = Assembly(frame)
        assembly.add(
            Piece(frame.labels(*map(np.arange, frame.size)), runs._replace(diverged=given))
        )
        assert assembly.dataset()["diverged"].values.ravel().tolist() == expected


def test_a_failed_write_loses_nothing(tmp_path):
    def fill_the_disk():
        with storage.replacing(path) as draft:
            draft.write_text("half")
            raise OSError("No space left on device")

    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("kept.txt", "old")]
