"""Where runs go, with the CPU standing in for a GPU."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import devices
import dualtd_jax as dtd
from dualtd_jax import cli
from dualtd_jax.core import xla
from dualtd_jax.run import costs, routing, threads
from dualtd_jax.run.costs import Load
from dualtd_jax.run.machine import Machine

KEY = jax.random.key(0)
HYPER = dtd.Hyper(0.9, 0.5, 0.05)


def load(settings, seeds, steps=10**6, weights=5, itemsize=4, shares=True):
    return Load(settings, seeds, steps, weights, itemsize, shares, run_bytes=4000)


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.setattr(costs.native, "vector_bytes", lambda: 64)
    return lambda count: monkeypatch.setattr(threads, "cores", lambda: count)


@pytest.mark.parametrize(
    ("card", "count", "loads", "expected"),
    [
        ("H100", 16, [load(1, 30)] * 6, []),  # the paper
        ("H100", 2, [load(1, 30, steps=10**9)], []),  # long, but too few runs to fill a card
        ("H100", 16, [load(384, 30)], []),
        ("H100", 16, [load(1000, 1000, steps=100)], []),  # over before a GPU would be ready
        ("H100", 16, [load(1000, 1000)], [0]),
        ("H100", 16, [load(1, 10**5, weights=1, shares=False)], [0]),
        ("H100", 16, [load(1, 1000), load(1000, 1000), load(2, 1000)], [1]),
        ("H100", 8, [load(1000, 1000), load(1000, 1000, itemsize=8)], [0, 1]),
        ("T4", 8, [load(1000, 1000), load(1000, 1000, itemsize=8)], [0]),
    ],
)
def test_batches_go_by_their_size_and_the_card(card, count, loads, expected, cores, monkeypatch):
    devices.stand_in(monkeypatch, card)
    cores(count)
    assert routing.for_gpu_kernels(Machine.of(), loads) == expected
    assert routing.for_gpu_kernels(Machine.of("cpu"), loads) == []
    assert routing.for_gpu_kernels(Machine.of("gpu"), loads) == list(range(len(loads)))


def test_small_work_does_not_even_import_cupy(problem, features, monkeypatch):
    log, grid = dtd.Log.from_arrays([0, 1] * 50, reward=1), {"gamma": 0.9, "step_size": 0.1}

    def results():
        sampled = dtd.sweep(problem, dtd.td(features), **grid, seeds=2, episodes=5)
        return sampled, dtd.sweep_log(log, dtd.tabular_td(log), **grid, held_out=log)

    with jax.default_device("cpu"):
        expected = results()
    devices.stand_in(monkeypatch)
    monkeypatch.setitem(sys.modules, "cupy", None)  # Importing it would warn.
    for found, alone in zip(results(), expected, strict=True):
        xarray.testing.assert_identical(found, alone)
        assert found["kernel"].all()
        assert found.attrs["device"] == "cpu"


@pytest.mark.slow
def test_the_cores_work_beside_the_gpu_and_results_say_so(
    problem, features, cores, monkeypatch, tmp_path
):
    devices.stand_in(monkeypatch)
    cores(2)
    monkeypatch.setattr(costs, "seconds_to_prepare", lambda kernels, cores: 0)
    many = {"step_size": np.linspace(0.01, 0.1, 100)}
    learners = {"few": dtd.tabular_td(problem), "many": (dtd.td(features), many)}
    grid = {
        "gamma": 0.9,
        "lam": 0.5,
        "step_size": 0.1,
        "total_steps": 600,
        "record_every": 300,
        "dtype": "float32",
    }

    def where(results):
        own = results["on_gpu"].where(results["ran"])
        return own.groupby("learner").mean(...).values.tolist(), results.attrs["device"]

    results = dtd.sweep(problem, learners, **grid, seeds=200, out=tmp_path)
    assert where(results) == ([0, 1], "H100, cpu")
    on_cpu = dtd.sweep(problem, learners, **grid, seeds=200, device="cpu")
    assert where(on_cpu) == ([0, 0], "cpu")
    np.testing.assert_allclose(results["error"], on_cpu["error"], rtol=1e-4)
    # The path follows the request, and not the few runs that the folder lacks.
    assert where(dtd.sweep(problem, learners, **grid, seeds=201, out=tmp_path)) == where(results)
    assert where(dtd.sweep(problem, learners, **grid, seeds=1)) == ([0, 0], "cpu")


@pytest.mark.slow
def test_the_command_and_logs_take_a_device(monkeypatch, tmp_path):
    devices.stand_in(monkeypatch)
    (tmp_path / "log.csv").write_text("state,reward,next_state\n" + "a,1,b\nb,0,a\n" * 20)
    rest = '[grid]\ngamma = 0.9\n[learners.v]\nkind = "tabular_td"\n'
    heads = {
        "problem": 'seeds = 2\nepisodes = 3\n[problem]\nname = "random_walk"\n',
        "log": '[log]\nfile = "log.csv"\nheld_out = "log.csv"\n',
    }
    for name, head in heads.items():
        (tmp_path / f"{name}.toml").write_text(head + rest)
        out = tmp_path / name
        assert not cli.main(["sweep", f"{out}.toml", "--out", str(out), "--device", "gpu"])
        results = xarray.load_dataset(out / "results.nc")
        assert results["on_gpu"].all()
        assert results.attrs["device"] == "H100"


def test_a_device_that_is_not_there_is_refused(problem):
    def run(device):
        return dtd.sweep(problem, dtd.tabular_td(problem), gamma=0.9, episodes=1, device=device)

    with pytest.raises(ValueError, match="device is 'cuda:0'; pass 'cpu', 'gpu'"):
        run("cuda:0")
    if not devices.HAS_GPU:
        with pytest.raises(ValueError, match="device is 'gpu', and JAX has none"):
            run("gpu")


def calls_the_cpu(function, *args):
    """Whether the program that an accelerator would get has a callback for its runs."""

    def has_callback(jaxpr):
        for step in jaxpr.eqns:
            branches = step.params.get("branches")
            inner = jax.extend.core.jaxprs_in_params(step.params)
            if step.params.get("branches_platforms"):  # The last is for any but the CPU.
                inner = [getattr(branches[-1], "jaxpr", branches[-1])]
            if step.primitive.name == "pure_callback" and len(step.outvars) > 1:
                return True
            if any(map(has_callback, inner)):
                return True
        return False

    return has_callback(jax.make_jaxpr(function)(*args).jaxpr)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["simulate", "learn"])
def test_a_users_program_calls_the_cpu_unless_it_fills_the_device(
    problem, features, call, cores, monkeypatch
):
    devices.stand_in(monkeypatch)
    cores(2)
    learner, steps = dtd.td(features), dtd.sample(problem, KEY, total_steps=2000)

    def weights(count, device=None):
        def run(key):
            if call == "simulate":
                return dtd.simulate(problem, learner, HYPER, key, total_steps=2000, device=device)[
                    0
                ]
            noisy = steps._replace(reward=jax.random.normal(key, steps.reward.shape))
            return dtd.learn(learner, noisy, HYPER, device=device)

        return lambda: jax.vmap(run)(jax.random.split(KEY, count)).weights

    assert calls_the_cpu(weights(30))
    assert not calls_the_cpu(weights(10**5))
    assert calls_the_cpu(weights(10**5, "cpu"))
    assert not calls_the_cpu(weights(30, "gpu"))
    np.testing.assert_allclose(weights(3)(), weights(3, "gpu")(), rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_kernels_give_the_same_through_an_accelerators_callback(problem, features, monkeypatch):
    """That callback copies, and its thread does not know that the caller is in float64."""

    def runs(episodes):
        with jax.enable_x64(True):
            run = dtd.simulate(problem, dtd.td(features), HYPER, KEY, episodes)
            steps = dtd.sample(problem, KEY, total_steps=2000 + episodes)
            errors = dtd.learn(dtd.td(features), steps, HYPER, td_errors=True)[1]
            assert run.error.dtype == errors.dtype == jnp.float64
            return np.concatenate([run.error[:20], errors[:2000]])

    expected, copies, by_copying = runs(20), [], xla._by_copying
    monkeypatch.setattr(xla, "_by_copying", lambda *x: copies.append(x) or by_copying(*x))
    monkeypatch.setattr(xla.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    np.testing.assert_array_equal(runs(21), expected)  # A new length is traced anew.
    assert len(copies) >= 2
