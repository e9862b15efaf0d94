"""Results say where each run was made."""

import numpy as np
import pytest
import xarray

from dualtd_jax.results.folder import Folder
from dualtd_jax.results.frame import Frame, Piece, Runs
from dualtd_jax.results.layout import SETTINGS


def frame_of(seeds):
    settings = {"learner": np.array(["a"])} | dict.fromkeys(SETTINGS[1:], np.array([0.5]))
    return Frame(settings, np.arange(seeds), "step", np.ones(1), np.dtype(float), np.ones(1, bool))


def add(path, seeds, seed, offered, on_gpu):
    """Store one seed's run, as one shard of a sweep would."""
    frame, attrs = frame_of(seeds), {"hashes": "{}", "device": offered}
    runs = Runs(np.ones((1, 1, 1)), 1.0, 3, 64, True, on_gpu=on_gpu)
    with Folder(path).share(seed, seeds, frame, attrs, None, False) as share:
        share.add(Piece(frame.labels(np.array([0]), np.array([seed])), runs))


def places(results):
    return results["on_gpu"].values.ravel().tolist(), results.attrs["device"]


def merged(path):
    return xarray.load_dataset(Folder(path).merge_shards())


def test_only_the_devices_that_were_used_are_named(tmp_path):
    add(tmp_path, 1, 0, "T4, cpu", False)
    assert places(merged(tmp_path)) == ([False], "cpu")
    add(tmp_path, 3, 1, "H100, cpu", True)
    add(tmp_path, 3, 2, "A100, cpu", True)
    assert places(merged(tmp_path)) == ([False, True, True], "A100, H100, cpu")


@pytest.mark.parametrize("device", ["cpu", "H100"])
def test_runs_stored_without_the_variable_take_it_from_their_device(tmp_path, device):
    on_gpu = device != "cpu"
    add(tmp_path, 1, 0, device, on_gpu)
    merged(tmp_path).drop_vars("on_gpu").to_netcdf(tmp_path / "results.nc")
    assert places(Folder(tmp_path).load(frame_of(1))) == ([on_gpu], device)

    add(tmp_path, 3, 1, device, on_gpu)
    (piece,) = tmp_path.rglob("piece-*.npz")
    with np.load(piece) as arrays:
        older = {name: arrays[name] for name in arrays if name != "on_gpu"}
    np.savez(piece, **older)
    add(tmp_path, 3, 2, "H100, cpu", not on_gpu)
    assert places(merged(tmp_path)) == ([on_gpu, on_gpu, not on_gpu], "H100, cpu")
