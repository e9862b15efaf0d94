"""Making a sweep or a run take a path that this machine would not give it."""

import sys

import jax

import host_cupy
from dualtd_jax.run import machine
from dualtd_jax.run.kernels import cpu_acting, cpu_log, gpu

HAS_GPU = any(map(gpu.is_cuda, machine.accelerators()))


def stand_in(monkeypatch, card="H100", count=1):
    """The CPU poses as so many of these cards, and their kernels are built for the host."""
    posing = tuple(jax.devices("cpu")[:1] * count)
    monkeypatch.setitem(sys.modules, "cupy", host_cupy)
    monkeypatch.setattr(host_cupy.Device, "attributes", host_cupy.CARDS[card])
    monkeypatch.setattr(machine, "accelerators", lambda: posing)
    monkeypatch.setattr(machine.Machine, "kinds", f"{card}, cpu")
    monkeypatch.setattr(gpu, "is_cuda", lambda device: True)
    monkeypatch.setattr(gpu, "card", gpu.card.__wrapped__)


def with_gpu(monkeypatch):
    """After this, `device="gpu"` works: on a real one if there is one."""
    if not HAS_GPU:
        stand_in(monkeypatch)


def without_kernels(monkeypatch):
    """After this, sweeps take the scan."""
    monkeypatch.setattr(cpu_acting, "plans_for", lambda *args: [])
    monkeypatch.setattr(cpu_log.Kernel, "of", lambda *args: None)
    monkeypatch.setattr(gpu, "is_cuda", lambda device: False)
