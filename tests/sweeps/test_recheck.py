"""Runs from before a fix do not mix with new ones."""

import shutil
from pathlib import Path

import pytest
import xarray

from dualtd_jax.sweeps import recheck
from stored.format_2_unchecked import sweeps

pytestmark = pytest.mark.optimized
STORED = Path(sweeps.__file__).parent


def opened(folder):
    """The stored results, with the variable that they were written without."""
    results = xarray.load_dataset(folder / "results.nc")
    return results.assign(on_gpu=xarray.zeros_like(results["ran"]))


def test_a_users_rule_is_checked_once_and_then_grows(tmp_path, monkeypatch):
    out = shutil.copytree(STORED / "own_rule", tmp_path / "out")
    old = opened(out)
    with pytest.raises(ValueError, match="2 runs that now give other numbers"):
        sweeps.with_own_rule(out, gain=0.5)
    with pytest.raises(ValueError, match="2 runs that now give other numbers"):
        sweeps.with_own_rule(out, seeds=[7], gain=0.5)
    xarray.testing.assert_equal(sweeps.with_own_rule(out), old)

    monkeypatch.delattr(recheck, "_Summary")
    xarray.testing.assert_equal(sweeps.with_own_rule(out, seeds=3).sel(seed=[0, 1]), old)
    with pytest.raises(ValueError, match="learner 'learner' has changed"):
        sweeps.with_own_rule(out, gain=0.5)


def test_runs_whose_divergence_went_unseen_still_open_but_do_not_grow(tmp_path):
    out = shutil.copytree(STORED / "blow_ups", tmp_path / "out")
    old, content = opened(out), (out / "results.nc").read_bytes()
    xarray.testing.assert_equal(sweeps.with_unseen_blow_ups(out), old)
    for more in {"seeds": 5}, {"seeds": [9]}, {"seeds": 6, "shard": (5, 6)}:
        with pytest.raises(ValueError, match="3 runs that now give other numbers"):
            sweeps.with_unseen_blow_ups(out, **more)
    assert (out / "results.nc").read_bytes() == content
