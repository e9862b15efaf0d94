"""A sweep's folder: it resumes, grows and merges, and never mixes experiments."""

import errno
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray

import devices
import dualtd_jax as dtd
from dualtd_jax.results import folder, results_file, share, storage
from dualtd_jax.run import monitor, threads
from dualtd_jax.run.kernels import cpu
from dualtd_jax.run.tiling import Limit
from dualtd_jax.sweeps import paths
from learners.test_extending import PlainTable

GRID = {"gamma": 0.9, "lam": [0.5, 0], "step_size": [0.1, 0.01, 1e9], "seeds": 5}
BUDGET = {"episodes": 30, "max_steps": 5}


@pytest.fixture
def sweep(problem, features):
    learners = {
        "w": dtd.dual_td(features),
        "v": (dtd.tabular_td(6), {"lam": 0.3, "step_size": None}),
    }

    def run(**changes):
        return dtd.sweep(**{"problem": problem, "learners": learners} | GRID | BUDGET | changes)

    return run


@pytest.fixture
def computed(monkeypatch):
    """The number of runs in each tile that is computed. Tiles are small."""
    counts, run = [], paths.Runner.run

    def counted(self, paths, tile, watcher):
        counts.append(len(tile.places) * len(tile.seeds))
        return run(self, paths, tile, watcher)

    monkeypatch.setattr(paths.Runner, "run", counted)
    monkeypatch.setattr(cpu, "LIMIT", Limit(2**26, 1))
    return counts


def contents(path):
    return {x: x.read_bytes() for x in path.rglob("*") if x.is_file() and x.suffix != ".lock"}


def test_stored_results_are_those_in_memory_and_say_how_they_were_made(sweep, tmp_path):
    results, stored = sweep(out=tmp_path), xarray.load_dataset(tmp_path / "results.nc")
    xarray.testing.assert_identical(results, stored)
    xarray.testing.assert_equal(stored, sweep())
    assert stored["diverged"].any()
    attrs, device = stored.attrs, jax.devices()[0].device_kind
    assert (attrs["format_version"], attrs["jax"], attrs["device"]) == (2, jax.__version__, device)
    assert (attrs["precision"], len(attrs["problem_hash"])) == ("float32", 64)
    experiment = json.loads(attrs["experiment"])
    assert (experiment["episodes"], experiment["learners"]["v"]["lam"]) == (30, [0.3])
    assert list(contents(tmp_path)) == [tmp_path / "results.nc"]


@pytest.mark.slow
def test_only_what_is_new_is_computed_and_nothing_is_dropped(
    sweep, computed, tmp_path, monkeypatch
):
    monkeypatch.setattr(results_file, "_BYTES_AT_ONCE", 500)
    more = {"seeds": [7, 0, 1, 2, 3, 4], "step_size": [0.1, 0.05, 0.01, 1e9]}
    for changes, new in ({}, 35), ({}, 0), (more, 9 * 6 - 35), ({"seeds": 2, "lam": 0}, 0):
        computed.clear()
        results = sweep(out=tmp_path, **changes)
        assert sum(computed) == new
        xarray.testing.assert_allclose(results, sweep(**changes))
    sweep(out=tmp_path, seeds=[9], lam=1)
    assert xarray.load_dataset(tmp_path / "results.nc")["ran"].sum() == 9 * 6 + 4


@pytest.mark.slow
def test_a_full_disk_at_every_write_loses_nothing(sweep, computed, tmp_path, monkeypatch):
    expected, flush = sweep(), storage._flush
    monkeypatch.setattr(threads, "cores", lambda: 1)
    for failing in itertools.count():
        out, writes = tmp_path / str(failing), itertools.count()

        def fail(path, flags, writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(storage, "_flush", fail)
        try:
            sweep(out=out)
            break
        except OSError:
            monkeypatch.setattr(storage, "_flush", flush)
        kept = sum(x["error"][..., 0].size for x in map(np.load, out.rglob(share.PIECES)))
        computed.clear()
        xarray.testing.assert_allclose(sweep(out=out), expected)
        assert sum(computed) == 35 - kept
        assert list(contents(out)) == [out / "results.nc"]
    assert failing >= 10


def test_a_sweep_too_large_for_the_disk_is_refused(sweep, tmp_path, monkeypatch):
    usage = folder.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(folder.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ValueError, match=r"needs .* of disk"):
        sweep(out=tmp_path)


class Noisy(dtd.Rule):
    def init(self, weights):
        return jax.random.key(0)

    def increment(self, memory, weights, sample, hyper):
        key, other = jax.random.split(memory)
        return dtd.Increment(sample.features, jax.random.normal(other)), key

    def restart(self, memory, hyper):
        return memory


@pytest.mark.slow
@pytest.mark.parametrize("path", ["kernel", "scan", "gpu", "log", "control"])
def test_a_long_run_goes_on_from_its_checkpoint(path, problem, features, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(threads, "cores", lambda: 1)
    monkeypatch.setattr(monitor, "_MOST_ROUNDS_AT_ONCE", 1)
    if path == "scan":
        devices.without_kernels(monkeypatch)
    elif path == "gpu":
        devices.with_gpu(monkeypatch)
    learner = dtd.dual_td(features, rule=Noisy() if path == "scan" else None)
    learner = dtd.sarsa(problem) if path == "control" else learner
    grid = {"gamma": 0.9, "lam": 0.5, "step_size": [0.01, 0.02], "learners": learner}
    log = dtd.Log.from_arrays(np.arange(999) % 5, np.cos(np.arange(999)))

    steps = {"control": 1000, "gpu": 5000}.get(path, 30_000)  # Their rounds are far shorter.
    device = "gpu" if path == "gpu" else "cpu"

    def run(**out):
        if path == "log":
            return dtd.sweep_log(log, **grid, held_out=log, records=10, **out)
        return dtd.sweep(problem, **grid, seeds=2, total_steps=steps, device=device, **out)

    saves, save = [], share.Checkpoint.save

    def interrupted(self, key, arrays):
        save(self, key, arrays)
        saves.append(key)
        if len(saves) == stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(share.Checkpoint, "save", interrupted)
    stop_at = None
    expected, whole = run(out=tmp_path / "whole"), len(saves)
    saves.clear()
    stop_at = 5
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "cut")
    if path == "kernel":  # as if it had been one of two shards
        (own,) = tmp_path.glob("cut/*/0-of-1")
        own.rename(own.with_name("1-of-2"))
    results = run(out=tmp_path / "cut")
    xarray.testing.assert_identical(results, expected)
    assert stop_at < whole <= len(saves) <= whole + 1
    assert (results["kernel"] == (path != "scan")).all()


class Scaled(dtd.TD):
    def __init__(self, factor):
        self.factor = factor

    def increment(self, memory, weights, sample, hyper):
        step, memory = super().increment(memory, weights, sample, hyper)
        return step._replace(error=jax.jit(lambda x: x * self.factor[0])(step.error)), memory


def learners_like(features, /, **changes):
    options = {"rule": Scaled(np.ones(1)), "schedule": optax.linear_schedule(1, 0, 10**6)}
    plain = {"schedule": lambda t: jnp.where(t < 10**9, 1, 0.5)}
    return {
        "own": dtd.dual_td(changes.pop("features", features), **options | changes.pop("own", {})),
        "plain": dtd.dual_td(features, **plain | changes),
    }


@pytest.mark.slow
def test_a_different_experiment_is_refused(sweep, arrays, features, tmp_path):
    sweep(out=tmp_path, learners=learners_like(features))
    before = contents(tmp_path)
    sweep(out=tmp_path, learners=learners_like(features * (1 + 2e-16)))  # new objects, the same
    problem = dtd.Problem.from_arrays(**arrays | {"rewards": arrays["rewards"] + 1e-7})
    for changes, named in [
        ({"problem": problem}, "the problem"),
        ({"episodes": 31}, "the budget"),
        ({"max_steps": 6}, "the budget"),
        ({"dtype": "float64"}, "dtype"),
        ({"learners": learners_like(features, features=features + 1e-7)}, "learner 'own'"),
        (
            {"learners": learners_like(features, own={"rule": Scaled(np.full(1, 2.0))})},
            "learner 'own'",
        ),
        (
            {
                "learners": learners_like(
                    features, own={"schedule": optax.linear_schedule(1, 0, 10**7)}
                )
            },
            "learner 'own'",
        ),
        (
            {"learners": learners_like(features, schedule=lambda t: jnp.where(t < 10**9, 1, 0.4))},
            "learner 'plain'",
        ),
        ({"learners": learners_like(features, project="episode")}, "learner 'plain'"),
        ({"learners": learners_like(features, weights=[1, 0, 0])}, "learner 'plain'"),
    ]:
        for shard in None, (0, 2):
            with pytest.raises(ValueError, match=f"different experiment: {named} has changed"):
                sweep(
                    **{"out": tmp_path, "shard": shard, "learners": learners_like(features)}
                    | changes
                )
    assert contents(tmp_path) == before


def test_stored_runs_follow_a_changed_global(sweep, tmp_path):
    factor = 1.0
    learner = dtd.tabular_td(6, schedule=lambda t: factor)
    sweep(learners=learner)
    factor = 0.0
    results = sweep(learners=learner, out=tmp_path)
    np.testing.assert_allclose(results["error"][..., -1], results["initial_error"], 1e-6)


def test_how_a_learner_reads_its_values_counts(sweep, tmp_path):
    def reading(scale):
        class Table(PlainTable, dtd.Learner):
            def value(self, state, observation, hyper):
                return state.weights[observation]

            def values(self, state, hyper):
                return scale * state.weights

        return jax.tree_util.register_static(Table)()

    sweep(learners=reading(1), out=tmp_path)
    with pytest.raises(ValueError, match="has changed"):
        sweep(learners=reading(2), out=tmp_path)


@pytest.mark.parametrize("content", ["foreign", "damaged", "newer"])
def test_a_file_that_is_not_ours_is_left_alone(sweep, tmp_path, content):
    sweep().assign_attrs(format_version=4 if content == "newer" else 2).to_netcdf(
        tmp_path / "results.nc"
    )
    if content == "damaged":
        (tmp_path / "results.nc").write_text("notes")
    before = contents(tmp_path)
    with pytest.raises(
        ValueError, match=r"results\.nc (was not written|is damaged|has the format)"
    ):
        sweep(out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("indices", [range(3), range(1, 4), range(12)])
def test_shards_merge_into_the_same_results(sweep, computed, tmp_path, indices):
    for index in indices[1:]:
        sweep(out=tmp_path, shard=(index, len(indices)))
    if len(indices) == 3:
        with pytest.raises(ValueError, match=f"lacks .* shards {indices[0]}/3;"):
            dtd.merge(tmp_path)
        with pytest.raises(ValueError, match="different experiment"):
            sweep(out=tmp_path, shard=(indices[0], 3), episodes=3)
    sweep(out=tmp_path, shard=(indices[0], len(indices)))
    assert sum(computed) == 35
    for _ in range(2):
        xarray.testing.assert_equal(xarray.load_dataset(dtd.merge(tmp_path)), sweep())


def test_a_damaged_piece_is_computed_again(sweep, tmp_path):
    sweep(out=tmp_path, shard=(0, 2))
    piece = next(tmp_path.rglob(share.PIECES))
    piece.write_bytes(piece.read_bytes()[:-100])
    xarray.testing.assert_equal(sweep(out=tmp_path), sweep())


def test_fresh_draws_for_each_seed(tmp_path):
    def draw(seed):
        return dtd.problems.random_mdp(seed, states=8, actions=2)

    def dual(problem, seed, k=3):
        return dtd.dual_td(dtd.dual_features(dtd.bases.random(problem, k, seed), problem))

    grid = {"gamma": 0.9, "step_size": 0.5, **BUDGET}
    for name, problem in ("fresh", draw), ("shared", draw(9)):
        results = dtd.sweep(problem, dual, seeds=[4, 2], **grid, out=tmp_path / name)
        own = draw(2 if name == "fresh" else 9)
        alone = dtd.simulate(own, dual(own, 2), dtd.Hyper(0.9, 0, 0.5), jax.random.key(2), **BUDGET)
        np.testing.assert_allclose(results["error"].sel(seed=2).squeeze(), alone.error, 1e-5)
        dtd.sweep(problem, {"other": dual}, seeds=[0], **grid, out=tmp_path / name)
        with pytest.raises(ValueError, match=r"of seed \d has changed"):
            dtd.sweep(problem, lambda *x: dual(*x, k=2), seeds=[7], **grid, out=tmp_path / name)
    with pytest.raises(ValueError, match=r"the problem has changed \(it was drawn for each seed"):
        dtd.sweep(draw(4), dual, seeds=[4], **grid, out=tmp_path / "fresh")
    with pytest.raises(ValueError, match="built for one problem"):
        dtd.sweep(draw, dual(draw(0), 0), **grid)
