"""Running a batch as one CUDA kernel, once that has shown that it agrees with `scan`."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from types import ModuleType

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import default_device
from dualtd_jax.learners.contract import weight_shape
from dualtd_jax.run import scan_tiles
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.kernels import gpu_thread, trial
from dualtd_jax.run.kernels.bundles import Bundles, in_order
from dualtd_jax.run.kernels.cache import Shape, once_per_structure, warn_once
from dualtd_jax.run.kernels.walker import Shared
from dualtd_jax.run.monitor import CheckpointError, Job, Monitor, in_place
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.run.tiling import Limit, Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Sampler
from dualtd_jax.translator.code import INT32, INT64
from dualtd_jax.translator.cuda import WARP, Source

_THREADS_PER_BLOCK = 2 * WARP
_LIMIT = Limit(2**30, 1e12)  # JAX takes three quarters of the device's memory for itself
_STEPS_IN_A_ROUND = 256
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


def kernel_for(sampler: Sampler, recording: Recording, batch: Batch) -> Kernel | None:
    """The batch's kernel, if there can be one and it agrees with `scan`."""
    # Updating a whole matrix at each step is too much for one thread.
    if cuda_device() is None or len(weight_shape(batch.start)) > 1:
        return None
    first, outputs = np.zeros(1, INT64), recording.outputs(0)
    shared = _shared(sampler, recording.budget, batch, first, _TRIAL_KEYS, outputs)
    with batch.precision():
        kernel = _kernel(
            gpu_thread.Arguments(shared.shapes(), Shape((1,), INT64), Shape((1,), INT32))
        )
    if kernel is not None and kernel.agrees is None:
        kernel.agrees = _succeeds(_try_out, kernel, sampler, recording, batch)
    return kernel if kernel is not None and kernel.agrees else None


def cut(
    kernel: Kernel, batch: Batch, whole: Tile, recording: Recording, workers: int, steps: float
) -> Iterator[Tile]:
    fitting = _LIMIT.runs(batch, kernel.code.slot_bytes // WARP + recording.run_bytes, steps)
    return whole.split(fitting, fitting, workers)


def run(
    kernel: Kernel,
    sampler: Sampler,
    budget: Budget,
    batch: Batch,
    settings: np.ndarray,
    keys: np.ndarray,
    outputs: Outputs,
    monitor: Monitor,
) -> bool:
    """Fill the outputs with these settings of the batch, and return whether that worked."""
    shared = _shared(sampler, budget, batch, settings, keys, outputs)
    return _succeeds(_launch, kernel, shared, monitor)


def _shared(
    sampler: Sampler,
    budget: Budget,
    batch: Batch,
    settings: np.ndarray,
    keys: np.ndarray,
    outputs: Outputs,
) -> Shared:
    bundles = Bundles.of(batch.task, settings[in_order(len(settings), WARP)])
    return Shared(sampler, budget.limits, batch.start, bundles, keys, outputs)


def _succeeds(function: Callable[..., None], *args: object) -> bool:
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


def _launch(cupy: ModuleType, kernel: Kernel, shared: Shared, monitor: Monitor) -> None:
    def upload(arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: cupy.asarray(np.asarray(x, order="C")), arrays)

    code, outputs, seeds = kernel.code, shared.outputs, len(shared.keys)
    runs, records = len(outputs.updates), int(shared.limits.records)
    function = cupy.RawKernel(kernel.source, "entry", options=("--std=c++17",))
    given, constants = upload((shared._replace(outputs=None), code.constants))  # type: ignore[arg-type]
    memory = (
        jax.tree.map(lambda x: cupy.empty(x.shape, x.dtype), outputs),
        cupy.empty(runs, INT32),
        {x.name: cupy.empty(math.ceil(runs / WARP) * x.span, x.dtype) for x in code.slotted},
    )

    def advance(state: PyTree, rounds: int) -> tuple[PyTree, int]:
        (results, made, slots), first = state[0], state[1]
        stop = first + rounds * _STEPS_IN_A_ROUND
        numbers = upload(np.array([seeds, runs // seeds, first, stop], INT64))
        arguments = gpu_thread.Arguments(given._replace(outputs=results), numbers, made)
        pointers = code.in_order(kernel.parameters, arguments, constants | slots)
        function((math.ceil(runs / _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), pointers)
        return (state[0], stop), int(cupy.asnumpy(made).sum(dtype=INT64))

    def restore(_: PyTree, saved: PyTree) -> PyTree:
        return upload(saved[0]), saved[1]

    job = Job(
        lambda: kernel.source, (memory, np.int64(0)), advance, runs * records, restore, cupy.asnumpy
    )
    (results, *_), _ = monitor.run(job)
    in_place(outputs, jax.tree.map(cupy.asnumpy, results))


def _try_out(
    cupy: ModuleType, kernel: Kernel, sampler: Sampler, real: Recording, batch: Batch
) -> None:
    """Raise unless the kernel and `scan` agree on a few hundred steps."""
    settings = min(len(batch.places), _TRIAL_SETTINGS)
    batch = batch.part(np.linspace(0, len(batch.places) - 1, settings).astype(int))
    task = trial.with_gentle_step(batch.task)
    # The error that no weights can remove would hide a difference.
    reference = task.reference._replace(floor=0 * task.reference.floor)
    batch = batch._replace(task=task._replace(reference=reference), places=np.arange(settings))
    every = None if real.budget.limits.every is None else 2
    budget = Budget(_TRIAL_EPISODES, None, _TRIAL_STEPS, every)
    if real.budget.episodes is None:
        budget = Budget(None, budget.most_steps, _TRIAL_STEPS, _TRIAL_STEPS)
    recording = real._replace(budget=budget)
    ours, theirs = (recording.outputs(settings * len(_TRIAL_KEYS)) for _ in range(2))
    _launch(
        cupy, kernel, _shared(sampler, budget, batch, batch.places, _TRIAL_KEYS, ours), Monitor()
    )
    scan_tiles.fill(sampler, recording, batch, _TRIAL_KEYS, theirs)

    rounding = 1e-4 * max(theirs.initial_error.max(), batch.task.reference.scale.max())
    found, expected = (
        np.concatenate([x.initial_error, *map(np.ravel, x.series.values())]) for x in (ours, theirs)
    )
    close = np.allclose(found, expected, 1e-3, rounding, equal_nan=True)
    if (ours.updates != theirs.updates).any() or not close:
        raise ArithmeticError("its errors differ from those of scan. Please report this.")
