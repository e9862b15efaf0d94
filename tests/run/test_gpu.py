"""The CUDA kernel beside `scan`: on a GPU if JAX has one, and otherwise built for the host."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray

import cases
import dualtd_jax as dtd
import host_cupy
from dualtd_jax.core.xla import translating
from dualtd_jax.run.kernels import gpu
from dualtd_jax.run.task import Task
from dualtd_jax.run.tiling import Limit
from dualtd_jax.sweeps import paths
from learners.test_contract import LEARNERS
from learners.test_extending import Awkward, PlainTable, ResidualGradient

# Enough runs for several blocks, in a number that fills no warp.
GRID = {"gamma": [0.9, 0.5], "lam": [0.4, 0.8], "step_size": np.linspace(0.01, 0.1, 9), "seeds": 3}
BUDGET = {"episodes": 200, "max_steps": 5}


@pytest.fixture(autouse=True)
def sources(monkeypatch):
    """The source of each kernel that is launched."""
    if gpu.cuda_device() is None:
        monkeypatch.setitem(sys.modules, "cupy", host_cupy)
        monkeypatch.setattr(gpu, "cuda_device", lambda: 0)
        monkeypatch.setattr(paths, "on_cpu", lambda: False)
    cupy, seen = pytest.importorskip("cupy"), []
    build = cupy.RawKernel
    monkeypatch.setattr(cupy, "RawKernel", lambda *x, **y: seen.append(x[0]) or build(*x, **y))
    gpu.warn_once.cache_clear()
    return seen


def by_scan(*args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "cuda_device", lambda: None)
        results = dtd.sweep(*args, **kwargs)
    assert not results["kernel"].any()
    return results.drop_vars("kernel")


def assert_kernel_matches_scan(problem, learner, sources, **changes):
    arguments = GRID | BUDGET | {"dtype": "float32"} | changes
    results = dtd.sweep(problem, learner, **arguments)
    assert results["kernel"].all()
    rtol = 1e-4 if arguments["dtype"] == "float32" else 1e-10
    xarray.testing.assert_allclose(
        results.drop_vars("kernel"), by_scan(problem, learner, **arguments), rtol, atol=0
    )
    return results, [assemble(source) for source in set(sources)]


def assemble(source, architecture="sm_90"):
    """What the assembler says of a kernel that NVRTC has compiled, which needs no GPU."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"entry.cu", 0, [], [])
    options = [b"--std=c++17", b"--ptxas-options=-v", f"-arch={architecture}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1]
    return log.decode()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in cases.KINDS if kind != "dual table"])
def test_every_supported_learner(arrays, problem, features, kind, sources):
    learner = cases.pair(kind, arrays, problem, features)[0]
    _, (log,) = assert_kernel_matches_scan(problem, learner, sources)
    if kind != "table":
        assert " 0 bytes stack frame" in log  # the weights stay in registers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dual, step"])
def test_float64_default_steps_and_no_trace(arrays, problem, features, kind, sources):
    learner = cases.pair(
        kind, arrays, problem, features, schedule=optax.cosine_decay_schedule(1, 999)
    )
    changes = {"lam": 0, "step_size": None, "episodes": None, "total_steps": 2500}
    assert_kernel_matches_scan(problem, learner[0], sources, dtype="float64", **changes)


@pytest.mark.slow
@pytest.mark.parametrize("tabular", [False, True])
def test_weights_too_many_for_registers_in_several_parts(tabular, sources, monkeypatch):
    monkeypatch.setattr(gpu, "_LIMIT", Limit(10**5, 1))
    problem = dtd.problems.garnet(states=90, termination=0.1)
    learner = dtd.dual_td(dtd.features.random(problem, 70) / 20)
    assert_kernel_matches_scan(problem, dtd.tabular_td(problem) if tabular else learner, sources)


@pytest.mark.slow
def test_other_errors_at_every_third_episode(problem, features, sources):
    learner = dtd.dual_td(features)
    metrics = {"max": "max", "w": lambda learner, state, hyper, values: state.weights}
    recorded = {"error": "limit", "metrics": metrics, "record_every": 3, "keep_weights": True}
    assert_kernel_matches_scan(problem, learner, sources, **recorded, dtype="float64")


@pytest.mark.slow
def test_a_users_rule_and_learner(problem, features, sources):
    learners = {"rule": dtd.td(features, rule=ResidualGradient()), "learner": PlainTable()}
    assert_kernel_matches_scan(problem, learners, sources)
    for architecture in "sm_75", "sm_120":
        assemble(sources[0], architecture)


class Poisoned(dtd.TD):
    """One weight turns NaN, at λ=0.8 only. `fmaxf` would lose it in the projection."""

    def increment(self, memory, weights, sample, hyper):
        (direction, error), memory = super().increment(memory, weights, sample, hyper)
        poison = jnp.log(0.6 - hyper.lam * (jnp.arange(len(weights)) == 1)) * 0
        return dtd.Increment(direction + poison, error), memory


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "linear", "dual, step", "dual, episode"])
def test_nan_and_overflow_are_divergence(arrays, problem, features, kind, sources):
    learner = cases.pair(kind, arrays, problem, features, rule=Poisoned())[0]
    results, _ = assert_kernel_matches_scan(problem, learner, sources, step_size=[0.01, 1e30])
    expected = (results["lam"] == 0.8) | (results["step_size"] > 1)
    assert (results["diverged"] == expected).all()


@pytest.mark.slow
def test_the_rest_goes_through_scan(problem, features):
    learners = {
        "M": dtd.dual_tabular_td(problem),
        "odd": Awkward(features, 3, ""),
        "v": PlainTable(),
    }
    with pytest.warns(RuntimeWarning, match="Awkward runs as a scan") as caught:
        results = dtd.sweep(problem, learners, gamma=0.9, step_size=0.1, seeds=2, **BUDGET)
    assert len(caught) == 1
    assert results["kernel"].isel(seed=0).values.ravel().tolist() == [False, False, True]


class Mistranslated(dtd.TD):
    def increment(self, memory, weights, sample, hyper):
        (direction, error), memory = super().increment(memory, weights, sample, hyper)
        return dtd.Increment(direction, error * (1.05 if translating.value else 1)), memory


def refuse(*args, **kwargs):
    raise OSError("no luck")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["import", "compile", "launch", "disagree"])
def test_a_fault_is_told_once_and_scan_takes_over(problem, features, fault, monkeypatch):
    jax.clear_caches()
    if fault == "import":
        monkeypatch.setitem(sys.modules, "cupy", None)
    elif fault != "disagree":
        broken = refuse if fault == "compile" else lambda *args, **kwargs: refuse
        monkeypatch.setattr(sys.modules["cupy"], "RawKernel", broken)
    learner = dtd.dual_td(features, rule=Mistranslated() if fault == "disagree" else None)
    arguments = GRID | BUDGET
    with pytest.warns(RuntimeWarning, match="GPU kernel is not used") as said:
        results = [dtd.sweep(problem, learner, **arguments) for _ in range(2)]
    jax.clear_caches()
    assert len(said) == 1
    assert not results[1]["kernel"].any()
    xarray.testing.assert_equal(
        results[0].drop_vars("kernel"), by_scan(problem, learner, **arguments)
    )


def test_a_users_matrix_product_is_not_rounded_to_tf32():
    class Dense(dtd.Rule):
        def increment(self, memory, weights, sample, hyper):
            return dtd.Increment(jnp.eye(2) @ sample.features, sample.signal), memory

    learner = dtd.td(np.eye(2), rule=Dense())
    task, step = Task(learner, dtd.Hyper(0.9, 0.5, 0.1)), dtd.Transition(0, 1.0, 1)
    program = jax.jit(Task.update).lower(task, learner.init(), step).as_text()
    (product,) = re.findall("dot_general.*", program)
    assert "HIGHEST" in product


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["replacing", "emphatic", "gtd2", "lstd", "adam", "sarsa", "q_learning", "dual_q_learning"],
)
def test_other_rules_and_control(problem, features, sources, name):
    error = {"error": "regret"} if name == "q_learning" else {}
    learner, runs = LEARNERS[name](problem, features), {"episodes": 50, "dtype": "float64"}
    assert_kernel_matches_scan(problem, learner, sources, **runs, **error)
