"""Running a batch as one CUDA kernel, once that has shown that it agrees with `scan`."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import jax
import numpy as np

from dualtd_jax.core.xla import default_device
from dualtd_jax.problems import Problem
from dualtd_jax.run import scan
from dualtd_jax.run.acting import acts
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.collector import Collector
from dualtd_jax.run.kernels import gpu_thread, trial
from dualtd_jax.run.kernels.bundles import Bundles, in_order
from dualtd_jax.run.kernels.cache import Shape, any_length, once_per_structure, warn_once
from dualtd_jax.run.monitor import CheckpointError, Monitor
from dualtd_jax.run.threads import paced
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.translator.code import INT32, INT64
from dualtd_jax.translator.cuda import WARP, Source

_THREADS_PER_BLOCK = 2 * WARP
_LIMIT = Limit(2**30, 1e12)  # JAX takes three quarters of the device's memory for itself
_FIRST_STEPS = 256
_TRIAL_SETTINGS, _TRIAL_EPISODES, _TRIAL_STEPS = 8, 12, 25
_TRIAL_KEYS = np.array([[0, 0], [0, 1]], np.uint32)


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


def kernel_for(problem: Problem, batch: Batch, budget: Budget) -> Kernel | None:
    """The batch's kernel, if there can be one and it agrees with `scan`."""
    # A matrix a step is too much for one thread.
    if cuda_device() is None or np.ndim(batch.start.weights) > 1:
        return None
    given = problem, budget.limits, batch.start, _bundles(batch).shapes(), any_length(_TRIAL_KEYS)
    results = (Shape((1,), dtype) for dtype in (INT64, batch.dtype, batch.dtype, INT64, INT32))
    actions = Shape((1, problem.states), INT32) if acts(batch.task.learner) else None
    with batch.precision():
        kernel = _kernel(gpu_thread.Arguments._make([*given, *results, actions]))
    if kernel is not None and kernel.agrees is None:
        kernel.agrees = _succeeds(_try_out, kernel, problem, batch, budget)
    return kernel if kernel is not None and kernel.agrees else None


def cut(
    kernel: Kernel, batch: Batch, whole: Tile, records: int, workers: int, steps: float
) -> Iterator[Tile]:
    run_bytes = kernel.code.slot_bytes // WARP + records * batch.dtype.itemsize
    fitting = _LIMIT.runs(batch, run_bytes, steps)
    return whole.split(fitting, fitting, workers)


def run(
    kernel: Kernel,
    problem: Problem,
    batch: Batch,
    settings: np.ndarray,
    collector: Collector,
    monitor: Monitor,
) -> bool:
    """Fill the collector with these settings of the batch, and return whether that worked."""
    return _succeeds(_launch, kernel, problem, batch, settings, collector, monitor)


def _bundles(batch: Batch, settings: Any = None) -> Bundles:
    settings = np.arange(len(batch.places)) if settings is None else settings
    return Bundles.of(batch.task, settings[in_order(len(settings), WARP)])


def _succeeds(function: Callable[..., None], *args: Any) -> bool:
    try:
        import cupy  # optional, and slow to import

        with cupy.cuda.Device(cuda_device()):
            function(cupy, *args)
    except (CancelledError, CheckpointError):
        raise
    except Exception as error:  # from CuPy, NVRTC or the driver, which share no base class
        reason = f"{type(error).__name__}: {error}"
        warn_once(f"The GPU kernel is not used, so this sweep takes the slower scan. {reason}")
        return False
    return True


def _launch(
    cupy: Any,
    kernel: Kernel,
    problem: Problem,
    batch: Batch,
    settings: np.ndarray,
    collector: Collector,
    monitor: Monitor,
) -> None:
    def upload(array: Any) -> Any:
        return cupy.asarray(np.asarray(array, order="C"))

    code, budget, count = kernel.code, collector.budget, len(collector.errors)
    function = cupy.RawKernel(kernel.source, "entry", options=("--std=c++17",))
    given = problem, budget.limits, batch.start, _bundles(batch, settings), collector.keys
    given, constants = jax.tree.map(upload, (given, code.constants))
    results = [cupy.empty(count * size, batch.dtype) for size in (budget.records, 1)]
    results += [cupy.empty(count, dtype) for dtype in (INT64, INT32)]
    results += [cupy.empty(collector.actions.shape, INT32)] if collector.actions.size else [None]
    memory = {x.name: cupy.empty(math.ceil(count / WARP) * x.span, x.dtype) for x in code.slotted}
    clock, results, memory = monitor.resumed(kernel.source, (np.int64(0), results, memory))
    if clock:
        results, memory = jax.tree.map(upload, (results, memory))

    recorded = 0
    for steps in paced(_FIRST_STEPS):
        numbers = upload(np.array([count, len(settings), clock, clock + steps], INT64))
        arguments = gpu_thread.Arguments._make([*given, numbers, *results])
        pointers = code.in_order(kernel.parameters, arguments, constants | memory)
        function((math.ceil(count / _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), pointers)
        total = int(cupy.asnumpy(arguments.records).sum(dtype=INT64))
        monitor.report(total - recorded)
        clock, recorded = clock + steps, total
        if recorded == count * budget.records:
            break
        monitor.keep((clock, results, memory), cupy.asnumpy)
    errors, initial_error, updates = map(cupy.asnumpy, results[:3])
    seed, setting = np.divmod(np.arange(count), len(settings))
    rows = collector.rows(setting) + seed
    collector.errors[rows], collector.initial_error[rows] = errors.reshape(count, -1), initial_error
    collector.count_updates(rows, updates)
    if collector.actions.size:
        collector.actions[rows] = cupy.asnumpy(results[-1])


def _try_out(cupy: Any, kernel: Kernel, problem: Problem, batch: Batch, real: Budget) -> None:
    """Raise unless the kernel and `scan` agree on a few hundred steps."""
    settings = min(len(batch.places), _TRIAL_SETTINGS)
    batch = batch.part(np.linspace(0, len(batch.places) - 1, settings).astype(int))
    task = trial.with_gentle_step(batch.task)
    reference = task.reference._replace(floor=0 * task.reference.floor)  # or it would hide a gap
    batch = batch._replace(task=task._replace(reference=reference), places=np.arange(settings))
    budget = Budget(_TRIAL_EPISODES, None, _TRIAL_STEPS, None if real.limits.every is None else 2)
    if real.episodes is None:
        budget = Budget(None, budget.most_steps, _TRIAL_STEPS, _TRIAL_STEPS)
    states = problem.states * acts(batch.task.learner)
    ours, theirs = (Collector(settings, _TRIAL_KEYS, budget, batch.dtype, 0, states) for _ in "ab")
    _launch(cupy, kernel, problem, batch, batch.places, ours, Monitor())
    scan.fill(problem, batch, theirs)

    rounding = 1e-4 * max(theirs.initial_error.max(), batch.task.reference.scale.max())
    found, expected = (np.c_[x.initial_error, x.errors] for x in (ours, theirs))
    close = np.allclose(found, expected, 1e-3, rounding, equal_nan=True)
    if (ours.updates != theirs.updates).any() or not close:
        raise ArithmeticError("its errors differ from those of scan. Please report this.")
