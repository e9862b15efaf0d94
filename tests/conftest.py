import gc
import itertools
import os
from contextlib import suppress

import jax
import numpy as np
import pytest

import dualtd_jax as dtd

STARTED = itertools.count(1)

with suppress(ModuleNotFoundError):  # scripts/check_gpu.sh does without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test as users do")


def pytest_configure(config):
    gc.set_threshold(100_000)  # JAX's caches make each collection slow.
    # Compiled programs are kept for the other workers and the next run. JAX's key is the program,
    # its options and the version, and `compilations` also lists those that it finds here.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_runtest_setup(item):
    """Most tests spend longer compiling than running, so on a CPU they skip LLVM's optimiser."""
    optimized = item.config.getoption("optimized") or item.get_closest_marker("optimized")
    skip = not optimized and jax.default_backend() == "cpu"
    # The caches in memory ignore this option. Left to grow, they also pass Linux's limit of 65,530
    # memory maps, after about 1,000 tests.
    now_optimized = not skip and jax.config.read("jax_disable_most_optimizations")
    if next(STARTED) % 250 == 0 or now_optimized:
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", skip)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(skip)  # for the processes that tests start


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def arrays():
    """Six states, off-policy, with rewards that depend on the next state. State 5 is terminal."""
    rng = np.random.default_rng(1)
    return {
        "transitions": rng.dirichlet(np.ones(6), (6, 2)),
        "rewards": rng.normal(size=(6, 2, 6)),
        "policy": rng.dirichlet(np.full(2, 8), 6),
        "behavior": rng.dirichlet(np.full(2, 8), 6),
        "initial": np.array([0.5, 0.2, 0.3, 0, 0, 0]),
        "terminal": np.arange(6) == 5,
    }


@pytest.fixture(scope="session")
def problem(arrays):
    return dtd.Problem.from_arrays(**arrays)


@pytest.fixture(scope="session")
def features():
    return np.random.default_rng(2).normal(size=(6, 3))


@pytest.fixture
def compilations():
    """A list that gains the name of every function that XLA compiles, on any thread."""
    names = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
