from contextlib import suppress

import jax
import numpy as np
import pytest

import dualtd_jax as dtd

with suppress(ModuleNotFoundError):  # scripts/check_gpu.sh does without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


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
