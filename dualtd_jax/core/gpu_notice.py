"""Explaining why JAX cannot use this machine's NVIDIA GPU.

JAX logs that it falls back to the CPU, but names no cure, and may blame a missing package for a
driver that is too old.
"""

import ctypes
import logging
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jax

_DEVICE_FILES = Path("/dev")
_OLDEST_CARD_OF_CUDA_13 = 7.5  # as a compute capability


@cache
def warn_of_unusable_gpu() -> None:
    """Log `why_gpu_is_unusable()`, if it says anything, once in each process."""
    if why := why_gpu_is_unusable():
        logging.getLogger("dualtd_jax").warning(
            "JAX cannot use this machine's NVIDIA GPU: %s. "
            "Or set JAX_PLATFORMS=cpu to do without it.",
            why,
        )


def why_gpu_is_unusable() -> str | None:
    """The cause and the cure. None if JAX can use the GPU, there is none, or the user hid it."""
    plugin = next((cuda for cuda in (13, 12) if find_spec(f"jax_cuda{cuda}_plugin")), None)
    if capabilities := _compute_capabilities():
        too_old = plugin == 13 and min(capabilities) < _OLDEST_CARD_OF_CUDA_13
        return f"CUDA 13 dropped this card. In a new environment, {_run(12)}" if too_old else None

    # CUDA sees no device if the list begins with something that names none, such as -1.
    visible = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if not visible or jax.config.values["jax_platforms"]:
        return None
    # A Slurm job can list the cards that are not its own, but has no access to them.
    has_card = any(os.access(x, os.R_OK | os.W_OK) for x in _DEVICE_FILES.glob("nvidia[0-9]*"))
    # WSL has one file for the cards of every maker, so there only the driver tells.
    if not (has_card or ((_DEVICE_FILES / "dxg").exists() and _cuda_of_driver())):
        return None

    driver = _cuda_of_driver()
    if driver is None:
        return (
            "its driver's library, libcuda.so.1, cannot be loaded. Install NVIDIA's driver, "
            "or start the container with `docker run --gpus all` or `apptainer run --nv`"
        )
    if driver < 12:
        return "its driver is too old for CUDA 12. Install NVIDIA's driver 525 or later"
    if plugin is None:
        return f"JAX's CUDA plugin is not installed. To install it, {_run(min(driver, 13))}"
    if driver < plugin:
        return f"its driver is too old for CUDA 13. In a new environment, {_run(12)}"
    return (
        "JAX's CUDA plugin did not start. Check with `nvidia-smi` that the card is free, unset "
        f"LD_LIBRARY_PATH if it leads to another CUDA, and for matching versions {_run(plugin)}"
    )


def _run(cuda: int) -> str:
    extra = "cuda12" if cuda == 12 else "cuda"
    return f'run `pip install "jax[cuda{cuda}]" cupy-cuda{cuda}x`, which is our extra `{extra}`'


def _compute_capabilities() -> list[float]:
    try:
        return [float(device.compute_capability) for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


def _cuda_of_driver() -> int | None:
    """The newest major version of CUDA that the driver runs. Asking does not start the card."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.pointer(version))
    return version.value // 1000
