"""The plan of batches that run as CUDA kernels, once those have shown that they agree with scan."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from jax.extend.backend import register_backend_cache

from dualtd_jax.core.xla import default_device
from dualtd_jax.run import plan, scan_tiles, threads
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.costs import Card
from dualtd_jax.run.kernels import trial
from dualtd_jax.run.kernels.cache import warn_once
from dualtd_jax.run.kernels.gpu_code import BLOCK, Kernel
from dualtd_jax.run.kernels.gpu_launch import Launch, Part, learning_kernel
from dualtd_jax.run.monitor import CheckpointError, Monitor
from dualtd_jax.run.outputs import Outputs, Recording
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Sampler

MOST_RESULT_BYTES = 2**31  # of a tile, which the host must hold too
_SHARE_OF_MEMORY = 1 / 8  # JAX may take three quarters for itself
_BLOCK_BYTES = 56 * BLOCK  # for each seed, at most
_TRIAL_SETTINGS, _TRIAL_EPISODES, _TRIAL_STEPS = 8, 12, 25
_TRIAL_KEYS = np.array([[0, 0], [0, 1]], np.uint32)


class GpuError(Exception):
    """A kernel could not be used, and the user has been told why."""


def is_cuda(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


@cache
def card(device: Any) -> Card | None:
    """The device's properties, or None if CuPy cannot reach it."""
    try:
        with _cupy_on(device) as cupy:
            own = cupy.cuda.Device(device.local_hardware_id)
            says = own.attributes
            # Clocks are in kHz and the bus is in bits. Memory moves data twice in a cycle.
            bandwidth = 2e3 * says["MemoryClockRate"] * says["GlobalMemoryBusWidth"] / 8
            arithmetic = 1e3 * says["ClockRate"], says["SingleToDoublePrecisionPerfRatio"]
            return Card(
                says["MultiProcessorCount"], *arithmetic, bandwidth or 1e11, own.mem_info[1]
            )
    except GpuError:
        return None


register_backend_cache(card, "card")


class Plan(plan.Plan):
    """Its batches run side by side, and those that can share each seed's trajectory."""

    on_accelerator = True

    def __init__(self, sampler: Sampler, recording: Recording, device: Any) -> None:
        super().__init__(sampler, recording)
        self.kernels: list[Kernel] = []
        self._device = device
        self._draws = [self]  # the plan of all keys, or of each

    def add(self, batches: Sequence[Batch]) -> None:
        """Take those batches whose kernels fit the device and agree with the scan."""
        found = [(learning_kernel(self.sampler, self.recording, x), x) for x in batches]
        fitting = [
            (x, batch) for x, batch in found if x and self._bytes_of_a_run(x) <= self._memory
        ]
        untried = {kernel: batch for kernel, batch in fitting if kernel.agrees is None}

        def try_out(kernel: Kernel, report: threads.Report) -> None:
            kernel.agrees = self._agrees(kernel, untried[kernel])

        team = threads.here(threads.cores())  # Most of a trial's time goes to compiling the scan.
        threads.run_all([(team, kernel) for kernel in untried], try_out, lambda _: None)
        for kernel, batch in fitting:
            if kernel.agrees:
                self.batches.append(batch)
                self.kernels.append(kernel)

    @staticmethod
    def side_by_side(plans: Sequence["Plan"]) -> "Plan":
        """The plan for one key of each of these, whose problems and places must be alike."""
        together = copy.copy(plans[0])
        together._draws = list(plans)
        return together

    def cut(self, whole: Tile, workers: int, steps: float = 0) -> Iterator[Tile]:
        """Tiles as large as memory allows. However long one takes, checkpoints keep its work."""
        places, sizes = len(whole.places), list(map(self._bytes_of_a_run, self.kernels))
        counts = [np.isin(batch.places, whole.places).sum() for batch in self.batches]
        seeds = self._memory // (np.dot(counts, sizes) + _BLOCK_BYTES)
        most = int(places * seeds if seeds else self._memory // max(sizes))
        most = max(min(most, MOST_RESULT_BYTES // self.recording.run_bytes), 1)
        return map(Tile.unpadded, whole.split(most, most, workers))

    def run(
        self, tile: Tile, rows: np.ndarray, keys: np.ndarray, outputs: Outputs, monitor: Monitor
    ) -> None:
        """Raises `GpuError` if the device fails."""
        seeds, draws = np.arange(len(tile.seeds)), self._draws
        if len(draws) > 1:
            draws = [draws[seed] for seed in tile.seeds]
        work: dict[Kernel, list[Part]] = {}
        for draw, own in zip(draws, np.split(seeds, len(draws)), strict=True):
            for kernel, batch in zip(draw.kernels, draw.batches, strict=True):
                settings, indices = batch.find(tile.places)
                if len(settings):
                    part = Part(batch, settings, indices * len(seeds), own)
                    work.setdefault(kernel, []).append(part)

        runs = len(tile.places) * len(seeds)
        found = outputs if runs == len(outputs.updates) else self.recording.outputs(runs)
        with _cupy_on(default_device()) as cupy:
            samplers = [draw.sampler for draw in draws]
            Launch(cupy, samplers, self.recording, keys[tile.seeds]).run(work, found, monitor)
        if found is not outputs:
            outputs.put((rows[:, None] + tile.seeds).ravel(), found)

    @property
    def _memory(self) -> int:
        found = card(self._device)
        return int(_SHARE_OF_MEMORY * found.memory) if found else 0

    def _bytes_of_a_run(self, kernel: Kernel) -> int:
        return kernel.code.slot_bytes // kernel.code.slots_per_warp + self.recording.run_bytes

    def _agrees(self, kernel: Kernel, batch: Batch) -> bool:
        """Whether the kernel and the scan give the same errors over a few hundred steps."""
        settings = min(len(batch.places), _TRIAL_SETTINGS)
        batch = batch.part(np.linspace(0, len(batch.places) - 1, settings).astype(int))
        task = trial.with_gentle_step(batch.task)
        # The error that no weights can remove would hide a difference.
        reference = task.reference._replace(floor=0 * task.reference.floor)
        batch = batch._replace(task=task._replace(reference=reference), places=np.arange(settings))
        recording = self.recording._replace(budget=_trial_budget(self.recording.budget))
        alone = Plan(self.sampler, recording, self._device)
        alone.batches, alone.kernels = [batch], [kernel]

        whole = Tile(batch.places, np.arange(len(_TRIAL_KEYS)))
        ours, theirs = (recording.outputs(settings * len(_TRIAL_KEYS)) for _ in range(2))
        try:
            alone.fill(whole, _TRIAL_KEYS, ours, threads.Team((self._device,), 1))
        except GpuError:
            return False
        by_scan = scan_tiles.Plan(self.sampler, recording, batch)
        by_scan.fill(whole, _TRIAL_KEYS, theirs, threads.here())

        rounding = 1e-4 * max(theirs.initial_error.max(), batch.task.reference.scale.max())
        found, expected = (
            np.concatenate([x.initial_error, *map(np.ravel, x.series.values())])
            for x in (ours, theirs)
        )
        close = np.allclose(found, expected, 1e-3, rounding, equal_nan=True)
        if not (agrees := close and (ours.updates == theirs.updates).all()):
            _warn("Its errors differ from those of scan. Please report this.")
        return bool(agrees)


def _trial_budget(real: Budget) -> Budget:
    """A short budget that the same kernel serves."""
    if real.episodes is None:
        return Budget(None, _TRIAL_EPISODES * _TRIAL_STEPS, _TRIAL_STEPS, _TRIAL_STEPS)
    return Budget(_TRIAL_EPISODES, None, _TRIAL_STEPS, None if real.limits.every is None else 2)


@contextmanager
def _cupy_on(device: Any) -> Iterator[ModuleType]:
    try:
        import cupy  # optional, and slow to import

        with cupy.cuda.Device(device.local_hardware_id), cupy.cuda.Stream.null:
            try:
                yield cupy
            finally:  # CuPy would keep the memory from JAX.
                cupy.get_default_memory_pool().free_all_blocks()
    except (CancelledError, CheckpointError):
        raise
    except Exception as error:  # from CuPy, NVRTC or the driver, which share no base class
        _warn(f"{type(error).__name__}: {error}")
        raise GpuError from error


def _warn(reason: str) -> None:
    warn_once(f"The GPU kernel is not used, so its runs take a slower path. {reason}")
