"""Running a batch as one CUDA kernel, once that has shown that it agrees with `scan`."""

import math
import warnings
from functools import cache
from typing import Any

import jax
import numpy as np

from dualtd_jax.engine import scan
from dualtd_jax.engine.batches import Batch
from dualtd_jax.engine.kernels import gpu_thread
from dualtd_jax.engine.kernels.cache import Shape, any_length, once_per_structure
from dualtd_jax.engine.kernels.tiles import Tiles, in_order
from dualtd_jax.engine.threads import Report, paced, run_all
from dualtd_jax.problems import Problem
from dualtd_jax.results.collector import Collector
from dualtd_jax.sampling.budget import Budget
from dualtd_jax.translator.code import INT32, INT64
from dualtd_jax.translator.cuda import WARP, Source
from dualtd_jax.xla import default_device

_THREADS_PER_BLOCK = 2 * WARP
_BYTES_AT_ONCE = 2**30  # JAX takes three quarters of the device's memory for itself
_FIRST_STEPS = 256
_TRIAL_SETTINGS, _TRIAL_SEEDS, _TRIAL_EPISODES, _TRIAL_STEPS = 8, 2, 12, 25


class Kernel:
    def __init__(self, shapes: gpu_thread.Arguments) -> None:
        self.code = Source()
        self.parameters = self.code.parameters(shapes)
        gpu_thread.write(self.code, self.parameters)
        self.source = self.code.source()
        self.agrees: bool | None = None  # until it has been tried


_kernel = once_per_structure(Kernel)


def cuda_device() -> int | None:
    """CUDA's number for JAX's default device, or None if that is of another kind."""
    device = default_device()
    return device.local_hardware_id if "cuda" in device.client.platform_version.lower() else None


def kernel_for(problem: Problem, batch: Batch, collector: Collector) -> Kernel | None:
    if np.ndim(batch.start.weights) > 1:  # a matrix a step is too much for one thread
        return None
    tiles = _tiles(batch).shapes()
    given = problem, collector.budget.limits, batch.start, tiles, any_length(collector.keys)
    results = (Shape((1,), dtype) for dtype in (INT64, batch.dtype, batch.dtype, INT64, INT32))
    with batch.precision():
        return _kernel(gpu_thread.Arguments(*given, *results))


def _tiles(batch: Batch) -> Tiles:
    return Tiles.of(batch.task, in_order(len(batch.places), WARP))


def run(problem: Problem, batch: Batch, collector: Collector, report: Report) -> bool:
    """Fill in the batch's results if a kernel can. Otherwise it is left for `scan`."""
    device, reported = cuda_device(), 0
    kernel = None if device is None else kernel_for(problem, batch, collector)
    if kernel is None or kernel.agrees is False:
        return False

    def counted(records: int) -> None:
        nonlocal reported
        reported += records
        report(records)

    try:
        import cupy  # optional, and slow to import

        with cupy.cuda.Device(device):
            if kernel.agrees is None:
                kernel.agrees = False
                _try_out(cupy, kernel, problem, batch, collector)
                kernel.agrees = True
            _launch(cupy, kernel, problem, batch, collector, counted)
    except Exception as error:  # from CuPy, NVRTC or the driver, which share no base class
        _say_once(f"{type(error).__name__}: {error}")
        report(-reported)
        return False
    return True


@cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"The GPU kernel is not used, so this sweep takes the slower scan. {reason}",
        RuntimeWarning,
        stacklevel=2,
    )


def _launch(
    cupy: Any, kernel: Kernel, problem: Problem, batch: Batch, collector: Collector, report: Report
) -> None:
    def upload(array: Any) -> Any:
        return cupy.asarray(np.asarray(array, order="C"))

    code, budget, settings = kernel.code, collector.budget, len(batch.places)
    function = cupy.RawKernel(kernel.source, "entry", options=("--std=c++17",))
    given = problem, budget.limits, batch.start, _tiles(batch), collector.keys
    given, constants = jax.tree.map(upload, (given, code.constants))
    run_bytes = code.slot_bytes // WARP + budget.records * batch.dtype.itemsize
    runs, most = settings * len(collector.keys), max(_BYTES_AT_ONCE // run_bytes, 1)

    for first in range(0, runs, most):
        count = min(most, runs - first)
        results = [cupy.empty(count * size, batch.dtype) for size in (budget.records, 1)]
        results += [cupy.empty(count, dtype) for dtype in (INT64, INT32)]
        slots = math.ceil(count / WARP)
        memory = constants | {x.name: cupy.empty(slots * x.span, x.dtype) for x in code.slotted}
        clock = recorded = 0
        for steps in paced(_FIRST_STEPS):
            numbers = upload(np.array([first, count, settings, clock, clock + steps], INT64))
            arguments = gpu_thread.Arguments._make([*given, numbers, *results])
            pointers = code.in_order(kernel.parameters, arguments, memory)
            function((math.ceil(count / _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), pointers)
            total = int(cupy.asnumpy(arguments.records).sum(dtype=INT64))
            report(total - recorded)
            clock, recorded = clock + steps, total
            if recorded == count * budget.records:
                break
        errors, initial_error, updates = map(cupy.asnumpy, results[:3])
        seed, setting = np.divmod(np.arange(first, first + count), settings)
        rows = collector.rows(batch.places)[setting] + seed
        collector.errors[rows], collector.initial_error[rows] = (
            errors.reshape(count, -1),
            initial_error,
        )
        collector.updates[seed] = updates


def _try_out(cupy: Any, kernel: Kernel, problem: Problem, batch: Batch, real: Collector) -> None:
    """Raise unless the kernel and `scan` agree on a few hundred steps."""
    settings = min(len(batch.places), _TRIAL_SETTINGS)
    batch = batch.part(np.linspace(0, len(batch.places) - 1, settings).astype(int))
    batch = batch._replace(task=_revealing(batch), places=np.arange(settings))
    budget = Budget(_TRIAL_EPISODES, None, _TRIAL_STEPS)
    if real.budget.episodes is None:
        budget = Budget(None, budget.most_steps, _TRIAL_STEPS, _TRIAL_EPISODES)
    ours, theirs = (
        Collector(settings, real.keys[:_TRIAL_SEEDS], budget, batch.dtype) for _ in "ab"
    )
    _launch(cupy, kernel, problem, batch, ours, lambda _: None)
    run_all(list(scan.jobs(problem, batch, theirs, 1)), 1)

    rounding = 1e-4 * max(theirs.initial_error.max(), batch.task.reference.scale.max())
    found, expected = (np.c_[x.initial_error, x.errors] for x in (ours, theirs))
    if (ours.updates != theirs.updates).any() or not np.allclose(found, expected, 1e-3, rounding):
        raise ArithmeticError("its errors differ from those of scan. Please report this.")


def _revealing(batch: Batch) -> Any:
    """The task with a step size that moves the weights and is stable, so that a difference is
    no amplified rounding, and without the error's floor, which would hide one."""
    learner, hyper, reference = batch.task
    if hyper.step_size is not None:
        features = learner.feature_table()
        largest = 1 if features is None else np.square(features).sum(1).max() or 1
        gentle = np.full_like(hyper.step_size, 0.05 / largest)
        hyper = hyper.unchecked(**vars(hyper) | {"step_size": gentle})
    return batch.task._replace(hyper=hyper, reference=reference._replace(floor=0 * reference.floor))
