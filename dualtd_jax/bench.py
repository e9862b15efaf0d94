"""`dualtd benchmark`: the throughput of a few typical sweeps on this device."""

import math
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

import jax
import numpy as np

import dualtd_jax as dtd
from dualtd_jax.run.machine import Machine

SEEDS, MAX_STEPS = 30, 1000
MOST_SECONDS = 10  # a sweep keeps all of its errors in memory
_FIRST_EPISODES = 10


def _dual(problem: dtd.Problem) -> dtd.Learner:
    return dtd.dual_td(dtd.dual_features(dtd.bases.random(problem), problem))


def _primal(problem: dtd.Problem) -> dtd.Learner:
    return dtd.td(dtd.features.random(problem))


_GRID = {
    "gamma": [0.8, 0.9, 0.95],
    "lam": np.linspace(0, 0.875, 8),
    "step_size": np.geomspace(0.01, 1, 16),
}
SWEEPS: dict[str, tuple[Callable[[dtd.Problem], dtd.Learner], dict[str, Any]]] = {
    "dual": (_dual, {"gamma": 0.9, "lam": 0.5, "step_size": 0.1}),
    "dual-grid": (_dual, _GRID),
    "primal": (_primal, {"gamma": 0.9, "lam": 0.5, "step_size": 0.01}),
    "table": (dtd.tabular_td, {"gamma": 0.9, "lam": 0, "step_size": 0.1}),
}


def setup() -> dict[str, Any]:
    """The device and the versions."""
    from joblib import cpu_count  # slow to import

    return {
        "device": Machine.of().kinds,
        "cores": cpu_count(),
        "dualtd_jax": dtd.__version__,
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def measure(name: str, seconds: float) -> dict[str, Any]:
    """Time whole calls of one of `SWEEPS`, with enough episodes that two take about `seconds`."""
    build, grid = SWEEPS[name]
    problem = dtd.problems.random_mdp()
    learners = {name: build(problem)}

    def timed(episodes: int) -> tuple[float, Any]:
        start = perf_counter()
        results = dtd.sweep(
            problem, learners, **grid, seeds=SEEDS, episodes=episodes, max_steps=MAX_STEPS
        )
        return perf_counter() - start, results

    episodes, goal = _FIRST_EPISODES, seconds / 2
    first_call, _ = timed(episodes)
    took, results = timed(episodes)
    while took < goal / 2:  # a short call is mostly overhead, so one guess may fall short
        episodes = math.ceil(episodes * goal / took)
        took, _ = timed(episodes)  # a new size may compile
        again, results = timed(episodes)
        took = min(took, again)

    updates = int(results["updates"].sum())
    return {
        "name": name,
        "runs": int(results["ran"].sum()),
        "updates": updates,
        "seconds": took,
        "updates_per_second": updates / took,
        "first_call_seconds": first_call,
        "precision": ", ".join(f"float{bits}" for bits in np.unique(results["precision"])),
        "path": "kernel" if results["kernel"].all() else "scan",
        "device": results.attrs["device"],
    }


def table(setup: Mapping[str, object], rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of a text table, each as soon as its row has been measured."""
    versions = "dualtd-jax {dualtd_jax}, JAX {jax}, Python {python}"
    yield (versions + "; device: {device}; CPU cores: {cores}").format(**setup)
    yield f"The paper's random MDP, {SEEDS} seeds; dual weights are projected at every step"
    yield ""
    line = "{:<10} {:>7} {:>18} {:>11}  {:<10} {:<7} {}".format
    yield line("Sweep", "Runs", "Million updates/s", "First call", "Precision", "Path", "Device")
    for row in rows:
        rate, first_call = row["updates_per_second"] / 1e6, row["first_call_seconds"]
        numbers = f"{row['runs']:,}", f"{rate:,.1f}", f"{first_call:.1f} s"
        yield line(row["name"], *numbers, row["precision"], row["path"], row["device"])
