"""Results that the user has saved again with xarray still grow, and lose nothing."""

import shutil

import h5py
import numpy as np
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax.results import stored_problem

BACKWARDS = slice(None, None, -1)


@pytest.fixture(scope="module")
def sweep(problem, features):
    learners = {"tdc": dtd.td(features, rule=dtd.TDC()), "td": dtd.td(features)}
    grid = {"gamma": 0.9, "step_size": [0.1, 1e9], "eta": [2, 3], "seeds": 2, "episodes": 3}
    return lambda **changes: dtd.sweep(problem, learners, keep_weights=True, **grid | changes)


@pytest.fixture(scope="module")
def first(sweep, tmp_path_factory):
    sweep(out=(folder := tmp_path_factory.mktemp("first")))
    return folder / "results.nc"


@pytest.fixture(scope="module")
def grown(sweep):
    return sweep(seeds=3)


@pytest.fixture
def path(first, tmp_path):
    return shutil.copy(first, tmp_path / "results.nc")


def save_again(path, edit, **options):
    edit(xarray.load_dataset(path)).to_netcdf(path, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "options", "stored"),
    [
        (lambda x: x.transpose().isel(dict.fromkeys(x.indexes, BACKWARDS)), {}, 12),
        (lambda x: x.transpose("seed", ...), {"engine": "scipy"}, 12),
        (lambda x: x.drop_vars(["ran", "diverged"]), {"encoding": {"error": {"zlib": True}}}, 12),
        (lambda x: x.sel(learner="tdc", eta=3, seed=1, gamma=0.9), {}, 2),
        (lambda x: x.where(x["step_size"] < 1), {}, 6),
        (lambda x: x.assign(error=x["error"].where((x.seed > 0) | (x.episode != 2))), {}, 6),
        (lambda x: x[["error"]], {}, 0),
        (lambda x: x.isel(episode=-1), {}, 0),
        (lambda x: x.assign(error=x["error"].clip(max=9).round().fillna(0).astype(int)), {}, 0),
    ],
)
def test_they_are_read_by_name(sweep, grown, path, capsys, edit, options, stored):
    save_again(path, edit, **options)
    xarray.testing.assert_allclose(sweep(seeds=3, out=path.parent, progress=True), grown)
    assert capsys.readouterr().err.startswith(
        f"18 runs, of which {stored} " if stored else "18 runs."
    )
    xarray.testing.assert_allclose(xarray.load_dataset(path), grown)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda x: x.sel(step_size=0.1, drop=True), "lacks the coordinate 'step_size'"),
        (lambda x: x.sel(eta=2, drop=True), "lacks the coordinate 'eta'"),
        (lambda x: x.mean("seed", keep_attrs=True), "lacks the coordinate 'seed'"),
        (lambda x: x.drop_vars("error"), "lacks the variable 'error'"),
        (lambda x: x.assign_coords(gamma=np.float32([0.9])), "coordinate 'gamma'"),
        (lambda x: x.assign_coords(episode=[0, 1, 2]), "coordinate 'episode'"),
        (lambda x: x.expand_dims("trial"), "has gained the dimension 'trial'"),
        (lambda x: x.drop_vars("updates"), "without the variable 'updates', so 6 runs"),
        (lambda x: x.assign(mine=x["weights"]).isel(weight=[0], seed=[1]), "'weight'"),
        (lambda x: x.assign_coords(problem="mine"), "keep 'problem'"),
        (lambda x: x.drop_attrs(), "lost its attribute 'hashes'"),
    ],
)
def test_what_cannot_be_trusted_or_kept_is_refused_by_name(sweep, path, edit, named):
    save_again(path, edit)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=named):
        sweep(seeds=[1, 2], out=path.parent)
    assert path.read_bytes() == before
    assert not list(path.parent.rglob("*.npz"))


def test_what_was_added_is_kept(sweep, problem, path):
    mine = xarray.load_dataset(path).isel(seed=BACKWARDS).assign_attrs(note="pilot")
    mine = mine.assign_coords(colour=("learner", ["red", "blue"]), when=np.datetime64("2020-01-02"))
    mine = mine.assign(
        best=mine["error"].min("episode").transpose(),
        job=("seed", [2**60 + 1, 7]),
        host=("seed", ["b", "a"]),
        checked=("seed", [True, True]),
        table=xarray.DataArray([1.5, 2.5], {"row": ["x", "y"]}, attrs={"units": "days"}),
    )
    mine["error"].attrs["units"], mine["lam"].attrs["long_name"] = "reward", "trace decay"
    mine.to_netcdf(path)
    own = xarray.Dataset({"x": ("seed", [1, 2, 3, 4])}, {"seed": [9, 8, 7, 6]}, {"about": "others"})
    own.to_netcdf(path, "a", group="notes/deeper")
    xarray.Dataset({"x": ("seed", [1.5, 0.5])}).to_netcdf(path, "a", group="inherits")

    for index in range(2):
        sweep(seeds=3, out=path.parent, shard=(index, 2))
    dtd.merge(path.parent)
    sweep(seeds=4, out=path.parent)
    found = xarray.load_dataset(path, decode_timedelta=False)
    for name in "best", "host", "checked", "table", "colour", "when":
        xarray.testing.assert_identical(found.sel(seed=[1, 0])[name], mine[name])
    assert found["best"].sel(seed=[2, 3]).isnull().all()
    assert found["job"].isnull().values.tolist() == [False, False, True, True]
    assert xarray.load_dataset(path, decode_cf=False)["job"][1].item() == 2**60 + 1
    assert (found.attrs["note"], found["error"].attrs) == ("pilot", {"units": "reward"})
    assert found["lam"].attrs == {"long_name": "trace decay"}
    xarray.testing.assert_identical(xarray.load_dataset(path, group="notes/deeper"), own)
    inherits = xarray.load_dataset(path, group="inherits")["x"]
    np.testing.assert_array_equal(inherits, [0.5, 1.5, np.nan, np.nan])
    back = stored_problem.as_problem(stored_problem.load(path).transpose())
    np.testing.assert_allclose(back.policy, problem.policy)


@pytest.mark.parametrize("mine", [np.ones(3, "i4,f8"), h5py.SoftLink("/problem")])
def test_an_addition_that_xarray_cannot_write_is_refused(sweep, path, mine):
    with h5py.File(path, "r+") as file:
        file["mine"] = mine
    with pytest.raises(ValueError, match=r"cannot grow and keep .*mine"):
        sweep(seeds=3, out=path.parent)
    assert sweep(out=path.parent)["ran"].sum() == 12


def test_a_stored_run_with_an_infinite_error_need_not_have_diverged(sweep, path):
    save_again(path, lambda x: x.assign(diverged=xarray.zeros_like(x["diverged"])))
    diverged = sweep(seeds=3, out=path.parent)["diverged"]
    assert diverged.any(diverged.dims[:-1]).values.tolist() == [False, False, True]


def test_errors_that_were_packed_cannot_hide_a_divergence(path):
    save_again(path, lambda x: x.assign(error=x["error"].fillna(0).clip(max=0).astype(np.int16)))
    with pytest.raises(ValueError, match="saved as whole numbers"):
        dtd.compare(path)
