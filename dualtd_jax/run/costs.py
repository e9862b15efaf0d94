"""Estimates of the time that runs take on each path, by which they are routed.

The CPU's constants are from the benchmark. A GPU's are from instruction counts and have not been
measured, so they lean towards the CPU. Nothing is timed, so a request always takes the same path.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.task import Task
from dualtd_jax.translator import native
from dualtd_jax.translator.cuda import WARP, Source

SECONDS_TO_CALL_BACK = 2e-4  # from an accelerator's program to a CPU kernel
_LANES = 64  # of a multiprocessor. Most have twice as many, which no kernel keeps busy
_BYTES_TO_HOST = 4e9  # in a second
_WEIGHTS_ON_CHIP = 512


def seconds_to_prepare(kernels: int, cores: int) -> float:
    """For opening a GPU, tracing so many kernels in turn, and checking them side by side."""
    return 1.0 + 0.5 * kernels + 1.5 * math.ceil(kernels / cores) if kernels else 0.0


class Card(NamedTuple):
    """A GPU's own properties."""

    multiprocessors: int
    clock: float  # cycles in a second
    float64_cost: int  # how many times as long its arithmetic takes as that of float32
    bandwidth: float  # bytes in a second
    memory: int  # bytes


class Load(NamedTuple):
    """The size of a batch's work. Its methods give seconds."""

    settings: int
    seeds: float
    steps: float
    weights: int  # that a step changes
    itemsize: int
    shares: bool  # whether the settings share each trajectory
    run_bytes: int = 0  # of results

    @classmethod
    def of(
        cls, batch: Batch, seeds: float, steps: float, shares: bool = True, run_bytes: int = 0
    ) -> "Load":
        size = batch.step_width, batch.dtype.itemsize
        return cls(len(batch.places), seeds, steps, *size, shares, run_bytes)

    @classmethod
    def of_run(cls, task: Task, state: PyTree, steps: int) -> "Load":
        return cls.of(Batch(task, state, np.zeros(1), jnp.result_type(float)), 1, steps)

    @property
    def runs(self) -> float:
        return self.settings * self.seeds

    def by_cpu_kernel(self, cores: int) -> float:
        sampling = 6 / self.settings if self.shares else 12
        return self._on_cores(
            cores, sampling + self.weights * self.itemsize / native.vector_bytes()
        )

    def by_cpu_scan(self, cores: int) -> float:
        return self._on_cores(cores, 30 + self.weights * self.itemsize / 4)

    def by_accelerators_scan(self) -> float:
        """Each step launches many small kernels, which pass over the weights several times."""
        moved = self.runs * (100 + 8 * self.weights * self.itemsize)
        return self.steps * (50e-6 + moved / 3e11)

    def by_gpu_kernel(self, card: Card, cards: int) -> float:
        threads = WARP if self.weights > Source.unrolled else 1
        each = math.ceil(self.weights / threads)
        instructions = 25 + 6 * each + 150 / (self.settings * threads if self.shares else 1)
        arithmetic = (5 + 4 * each) * (card.float64_cost if self.itemsize == 8 else 1)
        cycles = max(instructions, arithmetic)
        lanes = card.multiprocessors * _LANES * cards
        # One step must wait for the last, however few runs there are.
        waiting = 1000 + 10 * cycles + 300 * each * (self.weights > _WEIGHTS_ON_CHIP)
        computing = max(waiting, self.runs * threads * cycles / lanes) / card.clock
        moved = self.runs * 4 * self.weights * self.itemsize * (self.weights > _WEIGHTS_ON_CHIP)
        step = max(computing, moved / (card.bandwidth * cards))
        return self.steps * step + self.runs * self.run_bytes / (_BYTES_TO_HOST * cards)

    def _on_cores(self, cores: int, nanoseconds: float) -> float:
        return 1e-9 * nanoseconds * self.steps * max(self.runs / cores, 1)
