import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray

import cases
import devices
import dualtd_jax as dtd
from dualtd_jax.run import monitor, scan_tiles, threads
from dualtd_jax.run.kernels import cpu, cpu_walk
from dualtd_jax.run.tiling import Limit

GRID = {"gamma": [0.9, 0.5], "lam": [0, 0.4, 0.8], "step_size": np.linspace(0.01, 0.1, 13)}
BUDGET = {"episodes": 40, "max_steps": 5}


def assert_runs_match_alone(results, problem, learner, rtol, budget=BUDGET):
    results = results.stack(run=["gamma", "lam", "step_size", "seed"]).squeeze("learner")
    chosen = np.random.default_rng(0).permutation(results.sizes["run"])[:25]
    for run in (results.isel(run=i) for i in chosen):
        *numbers, seed = run["run"].item()
        alone = dtd.simulate(problem, learner, dtd.Hyper(*numbers), jax.random.key(seed), **budget)
        np.testing.assert_allclose(run["error"], alone.error, rtol=rtol)
        np.testing.assert_allclose(run["initial_error"], alone.initial_error, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_sweeps_run_equals_the_same_run_alone(arrays, problem, features, kind, x64):
    learner = cases.pair(kind, arrays, problem, features)[0]
    results = dtd.sweep(problem, {kind: learner}, **GRID, seeds=[7, 2**32 - 1, 0], **BUDGET)
    assert_runs_match_alone(results, problem, learner, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dual table", "dual, step"])
def test_the_path_for_other_devices_agrees(arrays, problem, features, kind, monkeypatch):
    devices.without_kernels(monkeypatch)
    learner, budget = cases.pair(kind, arrays, problem, features)[0], BUDGET | {"episodes": 1500}
    results = dtd.sweep(problem, learner, **GRID, seeds=3, **budget, dtype="float32")
    assert_runs_match_alone(results, problem, learner, 1e-4, budget)


def test_scan_in_many_jobs(problem, features, monkeypatch):
    learner, grid = dtd.dual_td(features), GRID | {"lam": 0.5, "seeds": 5} | BUDGET
    usual = dtd.sweep(problem, learner, **grid)
    devices.without_kernels(monkeypatch)
    monkeypatch.setattr(scan_tiles, "_LIMITS", dict.fromkeys(["cpu", "device"], Limit(2000, 1)))
    pieces = dtd.sweep(problem, learner, **grid)
    assert not pieces["kernel"].any()
    xarray.testing.assert_allclose(pieces.drop_vars("kernel"), usual.drop_vars("kernel"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 20, 3000])
def test_few_and_many_features(problem, k):
    features = np.random.default_rng(0).normal(size=(6, k)) / np.sqrt(k)
    learner = dtd.dual_td(lambda state: jnp.asarray(features)[state], "episode")
    results = dtd.sweep(problem, learner, **GRID, seeds=2, **BUDGET)
    assert_runs_match_alone(results, problem, learner, 1e-4)


def test_large_tables():
    states = 2100
    ring = dtd.Problem.from_arrays(
        np.roll(np.eye(states), 1, 1)[:, None], np.cos(np.arange(states))
    )
    learners = {"v": dtd.tabular_td(ring), "M": dtd.dual_tabular_td(ring)}
    budget = {"episodes": 2, "max_steps": 20}
    results = dtd.sweep(ring, learners, gamma=0.5, lam=0.5, step_size=0.5, seeds=1, **budget)
    assert (results["error"].isel(episode=-1) < results["initial_error"] * 0.999).all()
    for name, learner in learners.items():
        assert_runs_match_alone(results.sel(learner=[name]), ring, learner, 1e-4, budget)


def test_results_ignore_tiling_jobs_and_precision(problem, features, monkeypatch):
    learner = dtd.dual_td(features, schedule=optax.linear_schedule(1, 0.1, 100))
    grid = GRID | {"lam": np.linspace(0, 1, 40), "seeds": 5} | BUDGET
    usual = dtd.sweep(problem, learner, **grid, dtype=np.float64)
    monkeypatch.setattr(cpu, "LIMIT", Limit(1, 1))
    monkeypatch.setattr(cpu, "_GROUP_BYTES", 1)
    monkeypatch.setattr(threads, "cores", lambda: 7)
    pieces = dtd.sweep(problem, learner, **grid, dtype=jnp.float32)
    assert (usual["error"].dtype, pieces["error"].dtype) == (np.float64, np.float32)
    xarray.testing.assert_allclose(usual["error"], pieces["error"], rtol=1e-4)
    xarray.testing.assert_equal(usual["updates"], pieces["updates"])


def test_own_grids_and_default_step_sizes(problem, features):
    learners = {"linear": dtd.td(features), "table": (dtd.tabular_td(6), {"lam": 0})}
    results = dtd.sweep(problem, learners, gamma=0.9, lam=[0.7, 0.5], seeds=2, **BUDGET)
    assert results["error"].dims == ("learner", "gamma", "lam", "seed", "episode")
    assert results["lam"].values.tolist() == [0, 0.5, 0.7]
    assert results["episode"].values.tolist() == list(range(1, 41))
    ran = results["ran"].isel(gamma=0, seed=0).values.tolist()
    assert ran == [[False, True, True], [True, False, False]]
    xarray.testing.assert_equal(results["error"].notnull().all("episode"), results["ran"])
    assert not results["diverged"].any()
    taken = [dtd.sample(problem, jax.random.key(seed), **BUDGET).valid.sum() for seed in range(2)]
    np.testing.assert_array_equal(results["updates"], results["ran"] * np.array(taken))

    learners["linear"] = (dtd.td(features), {"step_size": [0.1]})
    mixed = dtd.sweep(problem, learners, gamma=0.9, lam=0.5, seeds=2, **BUDGET)
    table = {"learner": "table", "lam": 0}
    default = mixed["error"].sel(table).sel(step_size=np.nan, drop=True)
    xarray.testing.assert_allclose(default, results["error"].sel(table))


@pytest.mark.parametrize("linspace", [np.linspace, jnp.linspace])
def test_coordinates_are_the_numbers_that_people_type(problem, features, linspace):
    results = dtd.sweep(problem, dtd.td(features), gamma=0.9, lam=linspace(0, 1, 11), **BUDGET)
    assert results["lam"].values.tolist() == [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]


def test_the_whole_dataset_is_numbers(problem):
    results = dtd.sweep(problem, dtd.tabular_td(6), gamma=0.9, seeds=3, **BUDGET)
    assert (2 * results).std("seed").to_dataarray().dtype == np.float64


def test_one_state_one_action_and_one_basis():
    problem = dtd.Problem.from_arrays([[[1]]], [2])
    learners = {
        "v": dtd.tabular_td(problem),
        "M": dtd.dual_tabular_td(problem),
        "w": dtd.td([[1]]),
        "dual": dtd.dual_td(dtd.dual_features(dtd.bases.random(problem, k=1), problem)),
    }
    results = dtd.sweep(problem, learners, gamma=0.5, step_size=1, seeds=1, episodes=3, max_steps=1)
    expected = [[2, 1, 0.5], [0, 0, 0]] * 2
    np.testing.assert_allclose(results["error"].squeeze(), expected, atol=1e-6)


def test_work_follows_the_steps_taken_and_memory_does_not(monkeypatch):
    corridor = dtd.Problem.from_arrays(
        np.eye(11, k=1)[:, None], np.ones(11), initial=np.eye(11)[0], terminal=np.eye(11)[10]
    )
    calls, run = [], cpu.native.run
    monkeypatch.setattr(monitor, "_MOST_ROUNDS_AT_ONCE", 1)
    monkeypatch.setattr(cpu.native, "run", lambda *args: calls.append(run(*args)))
    results = dtd.sweep(corridor, dtd.tabular_td(11), gamma=1, seeds=1, episodes=5000)
    assert results["updates"].item() == 50_000
    assert 50_000 <= len(calls) * cpu_walk.BLOCK < 55_000


def test_a_long_sweep_equals_the_same_run_in_shorter_blocks(problem, features, x64):
    learner, budget = dtd.td(features), {"total_steps": 200_000, "max_steps": 7}
    results = dtd.sweep(problem, learner, gamma=0.9, lam=0.5, step_size=0.01, seeds=1, **budget)
    run = dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.5, 0.01), jax.random.key(0), **budget)
    np.testing.assert_allclose(results["error"].squeeze(), run.error, rtol=1e-9)


@pytest.mark.parametrize("learner", [dtd.tabular_td(1), dtd.td([[1]])], ids=repr)
def test_float64_is_chosen_where_float32_would_stall(learner):
    problem = dtd.Problem.from_arrays([[[1]]], [1])
    run = {"gamma": [0.5, 0.999], "step_size": 0.01, "seeds": 1, "episodes": 20, "max_steps": 10**5}
    chosen = dtd.sweep(problem, learner, **run).squeeze()
    assert chosen["precision"].values.tolist() == [32, 64]
    exact = 1000 * (1 - 1e-5) ** (10**5 * np.arange(1, 21))
    np.testing.assert_allclose(chosen["error"][1], exact, rtol=1e-4)
    assert dtd.sweep(problem, learner, **run, dtype="float32").squeeze()["error"][1, -1] > 1


def test_new_numbers_do_not_recompile(compilations):
    def run(seed, **grid):
        problem = dtd.problems.random_mdp(seed, states=8, actions=2)
        learners = {"w": dtd.td(dtd.features.random(problem, 2, seed)), "v": dtd.tabular_td(8)}
        return dtd.sweep(problem, learners, **grid, seeds=[seed, 9], **BUDGET)["error"].values

    first = run(0, gamma=[0.9, 0.8], lam=[0.1, 0.2, 0.3], step_size=0.1)
    assert compilations
    compilations.clear()
    assert (run(1, gamma=[0, 0.5], lam=[1, 0.6, 0.7], step_size=0.05) != first).all()
    assert compilations == []


def test_progress_shows_the_time_left(problem, capsys):
    dtd.sweep(problem, dtd.tabular_td(6), gamma=0.9, seeds=3, **BUDGET, progress="my label")
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("my label: 100%")
    assert "00:00 left" in last


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": None}, "gamma is missing"),
        ({"gamma": [0.5, 1.5]}, r"gamma\[1\] is 1.5"),
        ({"gamma": [0.5, 1]}, r"learner 'dual': gamma\[1\] is 1; the dual form"),
        ({"lam": [0.3, 0.1 * 3]}, r"lam\[1\] is 0.3; it is there twice"),
        ({"lam": []}, "lam has shape"),
        ({"step_size": [0.1, np.nan]}, r"step_size\[1\] is nan"),
        ({"step_size": -1}, "step_size is -1"),
        ({"step_size": optax.constant_schedule(1)}, "as schedule="),
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": [1, 1]}, r"seeds\[1\] is 1; it is there twice"),
        ({"seeds": [2**32]}, r"seeds\[0\] is 4294967296"),
        ({"seeds": 10**6, "episodes": 10**6}, "split the sweep"),
        ({"dtype": "float16"}, "dtype is 'float16'"),
        ({"learners": {}}, "learners needs at least one"),
        ({"learners": {"v": (dtd.tabular_td(6), {"lambda": 0})}}, "did you mean 'lam'"),
        ({"learners": {"v": dtd.tabular_td(9)}}, "'v': .*built for 9 states"),
    ],
)
def test_mistakes_are_named(problem, change, message):
    arguments = {"learners": {"dual": dtd.dual_tabular_td(6)}, "gamma": 0.9, "episodes": 2}
    with pytest.raises(ValueError, match=message):
        dtd.sweep(problem, **arguments | change)
