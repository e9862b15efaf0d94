"""No command replaces or removes a file that it did not write, or takes a busy one for damaged."""

import errno
import itertools
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import pandas
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax.paper import files
from dualtd_jax.reporting.page import Page
from dualtd_jax.results import locks, storage

pytestmark = pytest.mark.skipif(os.name != "posix", reason="links and flock")


@pytest.fixture
def sweep(problem, tmp_path):
    grid = {"gamma": 0.9, "step_size": 0.1, "seeds": 2, "episodes": 3, "out": tmp_path}
    return lambda **changes: dtd.sweep(problem, dtd.tabular_td(6), **grid | changes)


def contents(folder):
    return {
        x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()
    }


def write_page(folder, number, names=("one", "two")):
    page = Page(folder / "index.html", [f"{name}.csv" for name in names])
    for name in names:
        page.table(name, pandas.DataFrame({"x": [number]}))
    page.finish()


@pytest.mark.parametrize("name", ["index.html", "index.sha256", "best.tex", "curves-gamma-0.9.pdf"])
def test_a_report_refuses_before_it_changes_anything(sweep, tmp_path, name):
    results = sweep(out=None)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name}; move them away"):
        dtd.report(results, tmp_path, say=pytest.fail)
    assert contents(tmp_path) == {name: b"mine"}


def test_the_papers_files_are_checked_before_its_runs(tmp_path):
    (tmp_path / "draws.nc").write_text("mine")
    files.new_page(tmp_path, full=False)
    with pytest.raises(ValueError, match=r"draws\.nc"):
        files.new_page(tmp_path, full=True)


def test_only_unedited_files_are_replaced_or_removed(tmp_path):
    write_page(tmp_path, 1, ["one", "two", "three", "four"])
    (tmp_path / "two.csv").write_text("mine")
    (tmp_path / "four.csv").rename(tmp_path / "moved")
    (tmp_path / "four.csv").symlink_to("moved")
    with pytest.raises(ValueError, match=r"since: two\.csv, four\.csv;"):
        write_page(tmp_path, 2, ["one", "two", "four"])
    (tmp_path / "index.html").unlink()
    write_page(tmp_path, 2, ["one"])
    found = {name: x for name, x in contents(tmp_path).items() if name.endswith(".csv")}
    assert found == {"one.csv": b"x\n2\n", "two.csv": b"mine", "four.csv": b"x\n1\n"}


def test_a_report_goes_on_after_an_interruption_at_any_write(tmp_path, monkeypatch):
    write_page(tmp_path, 0)
    for failing in itertools.count():
        writes = itertools.count()

        def flush(*_, writes=writes, failing=failing):
            if next(writes) == failing:
                raise KeyboardInterrupt

        monkeypatch.setattr(storage, "_flush", flush)
        try:
            write_page(tmp_path, failing + 1, ["one", f"new{failing}"])
            break
        except KeyboardInterrupt:
            pass
    assert failing == 10
    assert {*contents(tmp_path)} == {"index.html", "index.sha256", "one.csv", "new10.csv"}


@pytest.mark.parametrize("edited", [None, "one.csv", "index.html"])
def test_a_report_without_checksums_is_known_by_its_times(tmp_path, edited):
    write_page(tmp_path, 1)
    (tmp_path / "index.sha256").unlink()
    for name in "one.csv", "two.csv", "index.html":
        os.utime(tmp_path / name, (0, 1000 + 60 * (name == edited)))
    if edited:
        with pytest.raises(ValueError, match=f"since: {edited};"):
            write_page(tmp_path, 2)
        (tmp_path / edited).unlink()
    if edited != "index.html":
        write_page(tmp_path, 2)
    assert (tmp_path / "two.csv").read_text() == f"x\n{1 if edited == 'index.html' else 2}\n"


def test_the_gpu_script_keeps_a_users_file(tmp_path):
    (tmp_path / "gpu.json").write_text("mine")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).parents[2] / "scripts" / "check_gpu.sh"
    ended = subprocess.run(
        script, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert (ended.returncode, b"gpu.json; move them away" in ended.stderr) == (1, True)
    assert contents(tmp_path) == {"gpu.json": b"mine"}


def test_a_sweep_leaves_the_users_files_among_its_own(sweep, tmp_path):
    names = f"""
        .2024.results.nc work/.1.notes work/problem-set.nc work/folder.lock work/0-of-1.lock
        work/mine/piece-1.npz work/mine/request.nc work/1-of-3/request.nc work/2-of-3/notes.txt
        work/0-of-1/notes.txt work/0-of-1/.1.draft work/0-of-1/checkpoint-best.npz
        work/0-of-2/piece-of-mine.npz work/1-of-2/piece-{"0" * 32}.npz""".split()
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for index in range(2):
        sweep(shard=(index, 2))
    dtd.merge(tmp_path)
    assert sweep(seeds=3)["ran"].all()
    assert dict.fromkeys(names, b"mine").items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["results.nc", "work", "work/0-of-1", "work/0-of-1/request.nc"])
def test_a_sweep_refuses_a_users_file_in_its_way(sweep, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    xarray.Dataset({"mine": 1}).to_netcdf(tmp_path / name)
    before = contents(tmp_path)
    for command in sweep, lambda: dtd.merge(tmp_path):
        with pytest.raises(ValueError, match=r"another|holds no sweep"):
            command()
    assert {x: y for x, y in contents(tmp_path).items() if not x.endswith(".lock")} == before


def test_linked_results_are_read_and_never_replaced(sweep, tmp_path):
    first = sweep(out=tmp_path / "archive")
    (tmp_path / "results.nc").symlink_to("archive/results.nc")
    xarray.testing.assert_equal(sweep(), first)
    with pytest.raises(ValueError, match="symbolic link"):
        sweep(seeds=3)
    assert (tmp_path / "results.nc").is_symlink()


HOLD = "import h5py, sys; file = h5py.File(*sys.argv[1:]); print(flush=True); sys.stdin.read()"


def test_results_that_are_open_grow_unless_they_are_being_written(sweep, tmp_path):
    def holding(mode):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", HOLD, path, mode], **pipes)
        process.stdout.readline()
        return process

    sweep()
    path, writing = tmp_path / "results.nc", "is open for writing elsewhere; close it"
    with holding("r"), xarray.open_dataset(path), dtd.compare(tmp_path).results:
        assert sweep(seeds=3)["ran"].all()
        assert dtd.compare(tmp_path).best["seeds"].item() == 3
    with holding("r+"):
        for command in lambda: sweep(seeds=4), lambda: dtd.compare(tmp_path):
            with pytest.raises(ValueError, match=writing):
                command()
    with h5py.File(path, "r+"), pytest.raises(ValueError, match=writing):
        sweep(seeds=4)
    with h5py.File(path, locking=False), pytest.raises(ValueError, match="close it wherever"):
        sweep(seeds=4)
    assert sweep(seeds=4)["ran"].all()


def test_a_failed_read_does_not_cost_a_piece(sweep, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    sweep(shard=(0, 1))
    before = contents(tmp_path)
    monkeypatch.setattr(zipfile, "_EndRecData", fail)
    with pytest.raises(OSError, match="Input/output"):
        dtd.merge(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_system_without_flock_gets_no_marker_files(sweep, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", fail)
        with pytest.raises(ValueError, match="file system that has flock"):
            sweep()
    assert sweep()["ran"].all()


# It runs the module alone, as importing the package takes seconds. The child outlives its parent.
FORK = """
import os, pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["locked"](pathlib.Path(sys.argv[2])):
    if not os.fork():
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_child_does_not_keep_its_parents_lock(tmp_path):
    command = [sys.executable, "-c", FORK, locks.__file__, tmp_path / "a.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait(60)) == (b"\n", 0)
        with locks.locked(tmp_path / "a.lock", wait=False) as acquired:
            assert acquired
