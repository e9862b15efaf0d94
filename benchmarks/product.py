"""This library on the peers' workloads, through the calls that users make."""

import resource
import sys
import time
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import optax

import dualtd_jax as dtd
from dualtd_jax.experiments import rules
from peers.workload import Workload

CHECKED_SEEDS = 200  # more would only make the comparison with a peer slow


class Timing(NamedTuple):
    seconds: float
    updates: int
    learned: list[np.ndarray]  # for each workload, as in `Outcome`
    precision: str = ""
    path: str = ""


def run(works: tuple[Workload, ...]) -> Timing:
    """Time one call. Several workloads are learners of one sweep."""
    call, read = _prepare(works)
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return Timing(time.perf_counter() - start, *read(result))


def peak_bytes(of: int = resource.RUSAGE_SELF) -> int:
    return resource.getrusage(of).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def _prepare(works: tuple[Workload, ...]):
    return {"sweep": _sweep, "simulate": _simulate, "learn": _learn}[works[0].call](*works)


def _learner(work: Workload):
    kind = getattr(dtd, work.learner)
    if work.acts:
        return kind(work.problem, work.features if work.linear else None)
    if not work.linear:
        return kind(work.problem)
    options = (
        {"optimizer": optax.adam(1.0)} if work.rule == "adam" else {"rule": rules.named(work.rule)}
    )
    return kind(work.features, *[work.project] * work.dual, **options)


def _axes(work: Workload) -> dict[str, list[float]]:
    sizes = {} if work.rule == "lstd" else {"step_size": [*work.step_sizes]}
    return {"gamma": [*work.gammas], "lam": [*work.lams], **sizes}


def _hyper(work: Workload) -> dtd.Hyper:
    return dtd.Hyper(**{name: value for name, (value,) in _axes(work).items()})


def _sweep(*works: Workload):
    learners = {work.learner: (_learner(work), _axes(work)) for work in works}
    problem, first = works[0].problem, works[0]
    size = {"seeds": first.seeds, "episodes": first.episodes, "max_steps": first.steps}
    if first.acts:
        length = {"total_steps": first.episodes * first.steps, "record_every": first.steps}
        size = {"seeds": first.seeds, **length}

    def read(results):
        if results["diverged"].any():
            raise RuntimeError("a run diverged, so there is nothing to compare; lower step_sizes")
        errors = results["error"].isel(seed=slice(CHECKED_SEEDS)).transpose("seed", ...)
        if "step_size" not in errors.dims:  # LSTD has none
            errors = errors.expand_dims(step_size=[*first.step_sizes], axis=-2)
        learned = [errors.sel(learner=work.learner).sel(_axes(work)).values for work in works]
        precision = ", ".join(str(bits) for bits in np.unique(results["precision"]) if bits)
        path = "kernel" if (results["kernel"] == results["ran"]).all() else "scan"
        path += " on a GPU" * bool(results["on_gpu"].any())
        return int(results["updates"].sum()), learned, precision, path

    return lambda: dtd.sweep(
        problem, learners, **size, dtype=first.dtype, device=first.device
    ), read


def _simulate(work: Workload):
    problem, learner, hyper = work.problem, _learner(work), _hyper(work)

    def errors(key):
        return dtd.simulate(problem, learner, hyper, key, work.episodes, work.steps).error

    def read(errors):
        learned = np.asarray(errors).reshape(work.seeds, *work.grid, -1)
        return learned.size * work.steps, [learned], str(8 * learned.itemsize)

    key = jax.random.key(0)
    if work.seeds == 1:
        return lambda: errors(key), read
    keys, batched = jax.random.split(key, work.seeds), jax.jit(jax.vmap(errors))
    return lambda: batched(keys), read


def _learn(work: Workload):
    learner, hyper = _learner(work), _hyper(work)
    *steps, truncated = work.log
    log = dtd.Transition(*steps, truncated=truncated)

    def read(state):
        return len(truncated), [np.asarray(state.weights)], str(8 * state.weights.itemsize)

    return lambda: dtd.learn(learner, log, hyper), read
