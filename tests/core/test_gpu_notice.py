"""The notice about a GPU that JAX cannot use, on made-up machines."""

import ctypes
from types import SimpleNamespace

import jax
import pytest

from dualtd_jax.core import gpu_notice


@pytest.fixture
def notices(monkeypatch, tmp_path, caplog):
    def on(file="nvidia3", driver=13000, plugin=None, card=None, visible="0", platforms=None):
        def load(name):
            if driver is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda out: out.__setitem__(0, driver))

        def devices(backend):
            if card is None:
                raise RuntimeError(f"Unknown backend {backend}")
            return [SimpleNamespace(compute_capability=card)]

        (tmp_path / file).touch()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(gpu_notice, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(gpu_notice, "find_spec", f"jax_cuda{plugin}_plugin".__eq__)
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(jax, "local_devices", devices)
        monkeypatch.setattr(jax, "config", SimpleNamespace(values={"jax_platforms": platforms}))
        gpu_notice.warn_of_unusable_gpu.cache_clear()
        for _ in range(2):
            gpu_notice.warn_of_unusable_gpu()
        return caplog.messages

    return on


@pytest.mark.parametrize(
    ("machine", "cause", "cure"),
    [
        ({}, "is not installed", '"jax[cuda13]" cupy-cuda13x'),
        ({"driver": 12040, "file": "dxg"}, "is not installed", '"jax[cuda12]" cupy-cuda12x'),
        ({"driver": 12040, "plugin": 13}, "too old for CUDA 13", "extra `cuda12`"),
        ({"driver": 11080, "plugin": 12}, "too old for CUDA 12", "driver 525"),
        ({"driver": None, "visible": "GPU-5eb"}, "libcuda.so.1", "--gpus all"),
        ({"plugin": 12}, "did not start", "jax[cuda12]"),
        ({"plugin": 13, "card": "7.0"}, "dropped this card", "jax[cuda12]"),
    ],
)
def test_an_unusable_gpu_is_explained_once(notices, machine, cause, cure):
    (notice,) = notices(**machine)
    assert cause in notice
    assert cure in notice


@pytest.mark.parametrize(
    "machine",
    [
        {"plugin": 13, "card": "12.0"},
        {"plugin": 12, "card": "7.0"},
        {"file": "nvidiactl"},
        {"file": "dxg", "driver": None},
        {"visible": ""},
        {"visible": "-1"},
        {"platforms": "cpu"},
    ],
)
def test_a_usable_absent_or_hidden_gpu_needs_no_notice(notices, machine):
    assert not notices(**machine)
