"""What stored results know a learner by."""

import shutil
from functools import partial

import pytest

import dualtd_jax as dtd
from dualtd_jax.learners.tables import ValueTable
from stored.released import cases


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(cases.HERE / "log", tmp_path / "log")


def test_renamed_classes_grow_a_released_folder(released, request):
    for built_in in dtd.TD, ValueTable:
        request.addfinalizer(partial(setattr, built_in, "__name__", built_in.__name__))
        built_in.__name__ = "Renamed"
    assert cases.SWEEPS["log"](grown=True, out=released)["ran"].all()


@pytest.mark.parametrize("built_in", [dtd.TD, ValueTable])
def test_a_new_version_is_refused(released, monkeypatch, built_in):
    monkeypatch.setattr(built_in, "version", 2)
    with pytest.raises(ValueError, match="learner 'table' has changed"):
        cases.SWEEPS["log"](out=released)


def test_a_subclass_does_not_pass_for_its_parent(tmp_path):
    class Same(dtd.TD):
        stored_name = "TD()"

    grid = {"gamma": 0.9, "step_size": 0.1, "seeds": 1, "episodes": 1, "out": tmp_path}
    dtd.sweep(cases.PROBLEM, dtd.tabular_td(cases.PROBLEM), **grid)
    with pytest.raises(ValueError, match="learner 'learner' has changed"):
        dtd.sweep(cases.PROBLEM, dtd.tabular_td(cases.PROBLEM, rule=Same()), **grid)
