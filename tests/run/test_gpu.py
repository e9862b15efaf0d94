"""The CUDA kernels: on a GPU if JAX has one, and otherwise built for the host.

Before its first use each kernel is compared with the scan, and a difference is a warning, which
fails a test. Longer runs are compared here with the CPU's. The most important tests come first.
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray

import cases
import devices
import dualtd_jax as dtd
import gpu_kernels
from dualtd_jax.core.xla import translating
from dualtd_jax.run import routing
from dualtd_jax.run.kernels import gpu, gpu_code, gpu_launch
from dualtd_jax.run.task import Task
from learners.test_contract import LEARNERS
from learners.test_extending import Awkward, PlainTable, ResidualGradient

# Enough runs for several blocks of threads, in a number that fills no warp.
GRID = {"gamma": [0.9, 0.5], "lam": [0.4, 0.8], "step_size": np.linspace(0.01, 0.1, 9), "seeds": 5}
FEW = {"gamma": 0.9, "lam": 0.4, "step_size": [0.02, 0.05, 0.1], "seeds": 2}
BUDGET = {"episodes": 200, "max_steps": 5}  # Some seeds end in their second block of steps.


@pytest.fixture(autouse=True)
def sources(monkeypatch):
    """The source of each kernel that is launched."""
    devices.with_gpu(monkeypatch)
    import cupy

    seen, build = [], cupy.RawKernel
    monkeypatch.setattr(cupy, "RawKernel", lambda *x: seen.append(x[0]) or build(*x))
    gpu.warn_once.cache_clear()
    return seen


@pytest.fixture
def launches(monkeypatch):
    """The parts of each kernel in each tile, apart from those of trials."""
    seen, run = [], gpu_launch.Launch.run

    def watched(launch, work, outputs, monitor):
        if launch._recording.budget.max_steps != gpu._TRIAL_STEPS:
            seen.append(list(work.values()))
        return run(launch, work, outputs, monitor)

    monkeypatch.setattr(gpu_launch.Launch, "run", watched)
    return seen


def assert_gpu_matches_cpu(problem, learner, sources, **changes):
    arguments = GRID | BUDGET | {"dtype": "float32"} | changes
    results = dtd.sweep(problem, learner, **arguments, device="gpu")
    assert ((results["kernel"] & results["on_gpu"]) == results["ran"]).all()
    expected = dtd.sweep(problem, learner, **arguments, device="cpu")
    rtol = 1e-10 if arguments["dtype"] == "float64" else 1e-4
    xarray.testing.assert_allclose(
        results.drop_vars("on_gpu"), expected.drop_vars("on_gpu"), rtol, atol=0
    )
    for source in set(sources) if not devices.HAS_GPU else ():
        for cuda in gpu_kernels.compilers():
            gpu_kernels.compiled(source, cuda, gpu_kernels.ARCHITECTURES[cuda][-(cuda > 12)])
    return results


@pytest.mark.slow
def test_the_papers_learners_side_by_side(arrays, problem, features, sources, launches):
    learners = {kind: cases.pair(kind, arrays, problem, features)[0] for kind in cases.KINDS}
    learners["dual table"] = learners["dual table"], {"lam": 0.4, "step_size": 0.1}
    assert_gpu_matches_cpu(problem, learners, sources)
    assert [len(work) for work in launches] == [len(learners)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "M", "dual", "lstd", "H"])
def test_a_warp_takes_a_run_with_many_weights(kind, sources):
    problem = dtd.problems.garnet(states=45, actions=2, termination=0.1)
    features = dtd.features.random(problem, 70) / 20
    learner, lam = {
        "table": (dtd.tabular_td(problem), 0.4),
        "M": (dtd.dual_tabular_td(problem), 0),
        "dual": (dtd.dual_td(features), 0.4),
        "lstd": (dtd.td(features[:, :9], rule=dtd.LSTD()), 0.4),
        "H": (dtd.dual_q_learning(problem), 0),
    }[kind]
    runs = {"lam": lam, "keep_weights": True, "episodes": 150, "record_every": 50}
    runs |= {"step_size": None} if kind == "lstd" else {}
    assert_gpu_matches_cpu(problem, learner, sources, **FEW | runs, dtype="float64")
    assert "__shfl_sync" in sources[-1]


@pytest.mark.slow
@pytest.mark.parametrize("acts", [False, True])
def test_fresh_draws_run_side_by_side(acts, sources, launches):
    def learner(problem, seed):
        return dtd.sarsa(problem) if acts else dtd.td(dtd.features.random(problem, 3, seed))

    def problem(seed):  # One has another shape, and so runs alone.
        return dtd.problems.random_mdp(seed, states=5 + (seed == 2))

    assert_gpu_matches_cpu(problem, learner, sources, **FEW | {"seeds": 5}, dtype="float64")
    assert [[len(parts) for parts in work] for work in launches] == [[4], [1]]


@pytest.mark.slow
def test_both_precisions_share_a_trajectory(problem, sources, launches):
    grid = {"gamma": [0.5, 0.9999], "lam": 0, "step_size": [0.01, 0.1], "seeds": 33, "dtype": None}
    forever = dtd.problems.random_mdp(states=5)
    results = assert_gpu_matches_cpu(forever, dtd.tabular_td(forever), sources, **grid)
    assert set(results["precision"].values.ravel()) == {32, 64}
    assert [len(work) for work in launches] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "dual, step"])
def test_float64_default_steps_and_no_trace(arrays, problem, features, kind, sources):
    learner = cases.pair(
        kind, arrays, problem, features, schedule=optax.cosine_decay_schedule(1, 999)
    )
    changes = {"lam": 0, "step_size": None, "episodes": None, "total_steps": 5 * gpu_code.BLOCK}
    assert_gpu_matches_cpu(problem, learner[0], sources, dtype="float64", **changes)


@pytest.mark.slow
def test_only_memory_limits_a_tile(problem, features, sources, launches, monkeypatch, tmp_path):
    pytest.importorskip("h5netcdf")
    learner = dtd.dual_td(features)
    dtd.sweep(problem, learner, **GRID, **BUDGET, dtype="float32", device="gpu", out=tmp_path)
    assert len(launches) == 1
    monkeypatch.setattr(gpu.Plan, "_memory", 20_000)
    assert_gpu_matches_cpu(problem, learner, sources)
    assert len(launches) > 1 + GRID["seeds"]


@pytest.mark.slow
def test_other_errors_at_every_third_episode(problem, features, sources):
    learner = dtd.dual_td(features)
    metrics = {"max": "max", "w": lambda learner, state, hyper, values: state.weights}
    recorded = {"error": "limit", "metrics": metrics, "record_every": 3, "keep_weights": True}
    assert_gpu_matches_cpu(problem, learner, sources, **recorded, dtype="float64")


@pytest.mark.slow
def test_a_users_rule_and_learner(problem, features, sources):
    learners = {"rule": dtd.td(features, rule=ResidualGradient()), "learner": PlainTable()}
    assert_gpu_matches_cpu(problem, learners, sources)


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
    results = assert_gpu_matches_cpu(problem, learner, sources, step_size=[0.01, 1e30])
    expected = (results["lam"] == 0.8) | (results["step_size"] > 1)
    assert (results["diverged"] == expected).all()


@pytest.mark.slow
def test_what_cannot_be_translated_takes_the_scan(problem, features):
    learners = {"odd": Awkward(features, 3, ""), "v": PlainTable()}
    with pytest.warns(RuntimeWarning, match="Awkward runs as a scan") as caught:
        results = dtd.sweep(problem, learners, **FEW, **BUDGET, device="gpu")
    assert len(caught) == 1
    assert results["kernel"].all(["gamma", "lam", "step_size", "seed"]).values.tolist() == [0, 1]
    assert results["on_gpu"].all()


class Mistranslated(dtd.TD):
    def increment(self, memory, weights, sample, hyper):
        (direction, error), memory = super().increment(memory, weights, sample, hyper)
        return dtd.Increment(direction, error * (1.05 if translating.value else 1)), memory


def refuse(*args, **kwargs):
    raise OSError("no luck")


@pytest.mark.slow
def test_a_kernel_that_disagrees_with_the_scan_is_not_used(problem, features):
    learner = dtd.dual_td(features, rule=Mistranslated())
    with pytest.warns(RuntimeWarning, match="errors differ from those of scan"):
        results = dtd.sweep(problem, learner, **FEW, **BUDGET, device="gpu")
    assert not results["kernel"].any()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["import", "compile", "launch", "memory"])
def test_a_fault_is_told_once_and_the_cpu_takes_over(problem, features, fault, monkeypatch):
    def run(**device):
        return dtd.sweep(problem, dtd.dual_td(features), **GRID, **BUDGET, **device)

    def every_batch(machine, loads):
        return [0] if machine.accelerators else []

    monkeypatch.setattr(routing, "for_gpu_kernels", every_batch)
    assert run()["on_gpu"].all()
    if fault == "import":
        monkeypatch.setitem(sys.modules, "cupy", None)
    elif fault == "memory":
        monkeypatch.setattr(sys.modules["cupy"], "empty", refuse)
    else:
        broken = refuse if fault == "compile" else lambda *args: refuse
        monkeypatch.setattr(sys.modules["cupy"], "RawKernel", broken)
    with pytest.warns(RuntimeWarning, match="GPU kernel is not used") as said:
        results = [run() for _ in range(2)]
    assert len(said) == 1
    xarray.testing.assert_identical(results[1], run(device="cpu"))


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
@pytest.mark.parametrize("name", [x for x in LEARNERS if not x.endswith("td") or x == "lstd"])
def test_other_rules_and_control(problem, features, sources, name):
    error = {"error": "regret"} if name == "q_learning" else {}
    runs = FEW | {"dtype": "float64"} | ({"step_size": None} if name == "lstd" else {})
    assert_gpu_matches_cpu(problem, LEARNERS[name](problem, features), sources, **runs, **error)


@pytest.mark.slow
@pytest.mark.skipif(devices.HAS_GPU or not gpu_kernels.compilers(), reason="needs NVRTC's wheels")
def test_the_dual_grids_step_is_short_on_every_card():
    source = gpu_kernels.kernel("dual").source
    for cuda in gpu_kernels.compilers():
        for architecture in gpu_kernels.ARCHITECTURES[cuda]:
            compiled = gpu_kernels.compiled(source, cuda, architecture)
            assert compiled.spilled_bytes == compiled.stack_bytes == 0
        step = gpu_kernels.step_instructions(compiled.cubin)
        assert len(step) <= 45
        assert sum(line.startswith("FFMA") for line in step) >= 15  # δ, z and w for five features
