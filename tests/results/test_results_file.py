"""Rows reach their places in `results.nc`, and a failed write leaves the old file."""

import errno

import h5py
import numpy as np
import pytest

from dualtd_jax.results import results_file
from dualtd_jax.results.additions import Additions
from results.test_metrics_storage import frame_of, piece_of


def test_rows_are_written_where_numpy_would_put_them(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        for trial in range(200):
            shape = tuple(rng.integers(1, 5, 4))
            expected = np.zeros((np.prod(shape), 2))
            variable = file.create_dataset(str(trial), data=expected.reshape(*shape, 2))
            rows = np.arange(len(expected)).reshape(-1, shape[-1])
            if trial % 2:  # some seeds of some settings, or else any runs at all
                rows = rows[rng.random(len(rows)) < 0.9][:, rng.random(shape[-1]) < 0.7]
            else:
                rows = rows[rng.random(rows.shape) < 0.95]
            rows = np.roll(rows, rng.integers(5), axis=0)
            expected[rows] = values = rng.random((*rows.shape, 2))
            results_file._write_rows(variable, 4, rows, values)
            np.testing.assert_array_equal(variable, expected.reshape(*shape, 2))


def test_a_disk_that_fills_while_rows_are_written_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    frame, path = frame_of(), tmp_path / "results.nc"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")

    def pieces():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        yield piece_of(frame, np.array([0]), 0)

    try:
        with pytest.raises(OSError, match=r"File too large$") as raised:
            results_file.write(path, frame, pieces(), {}, Additions())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"results.nc": "old"}
