"""What the released version stored still opens, resumes and grows."""

import shutil

import numpy as np
import pytest
import xarray

import dualtd_jax as dtd
from stored.released import cases

pytestmark = pytest.mark.optimized


def assert_has_runs(results, expected, compare):
    same_runs = results.sel({axis: expected[axis] for axis in expected.indexes})
    for name in expected.data_vars.keys() - {"kernel"}:  # which path ran depends on the machine
        compare(same_runs[name], expected[name])


def assert_close(actual, expected):
    xarray.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(cases.SWEEPS.keys() - {"unfinished"}))
def test_a_folder_opens_whole_and_grows(name, tmp_path, capsys):
    sweep, folder = cases.SWEEPS[name], shutil.copytree(cases.HERE / name, tmp_path / name)
    released = xarray.load_dataset(folder / "results.nc")
    assert_has_runs(sweep(out=folder), released, xarray.testing.assert_equal)

    sweep(grown=True, out=folder, progress=True)
    assert f"of which {released['ran'].sum().item()} are stored" in capsys.readouterr().err
    grown = xarray.load_dataset(folder / "results.nc")
    assert grown["ran"].sum() == 1.5 * released["ran"].sum()
    assert_has_runs(grown, released, xarray.testing.assert_equal)
    assert_has_runs(grown, sweep(grown=True)[list(released.data_vars)], assert_close)


def test_an_unfinished_folder_resumes(tmp_path):
    sweep = cases.SWEEPS["unfinished"]
    folder = shutil.copytree(cases.HERE / "unfinished", tmp_path / "unfinished")
    with np.load(next(folder.rglob("piece-*.npz"))) as piece:
        released = piece["error"]
    with pytest.raises(ValueError, match="lacks 2 runs, of the shards 1/2"):
        dtd.merge(folder)
    sweep(out=folder, shard=(1, 2))
    merged = xarray.load_dataset(dtd.merge(folder))
    np.testing.assert_array_equal(merged["error"].sel(seed=0).squeeze(), released.squeeze())
    assert_has_runs(merged, sweep(), assert_close)


@pytest.mark.parametrize("name", cases.learners())
def test_a_saved_state_goes_on_learning(name):
    learner = cases.learners()[name]
    state = dtd.load_state(cases.HERE / "states" / f"{name}.npz", learner)
    state = dtd.learn(learner, cases.AFTER, cases.hyper_of(name), state)
    with np.load(cases.HERE / "continued_weights.npz") as released:
        np.testing.assert_allclose(state.weights, released[name], rtol=1e-5, atol=1e-6)
