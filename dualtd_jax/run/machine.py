"""The devices that a call may use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import jax

from dualtd_jax.core import checks
from dualtd_jax.core.gpu_notice import warn_of_unusable_gpu, why_gpu_is_unusable
from dualtd_jax.core.programs import is_tracing
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import cpu_devices, local_devices, on_device
from dualtd_jax.run import threads
from dualtd_jax.run.costs import Load

Device: TypeAlias = Any  # "cpu", "gpu", one of JAX's devices, or None
_current: ContextVar["Machine | None"] = ContextVar("the machine of the outer call", default=None)


class Machine(NamedTuple):
    hosts: tuple[Any, ...]  # JAX's CPU devices, unless it has been started without them
    accelerators: tuple[Any, ...] = ()
    insists: bool = False  # whether every run must be on the accelerators

    @classmethod
    def of(cls, device: Device = None) -> "Machine":
        """The machine for a `device` argument. None inherits that of an outer `in_use`."""
        if device is None and (outer := _current.get()):
            return outer
        if isinstance(device, jax.Device):
            with jax.default_device(device):
                return cls(tuple(cpu_devices()), accelerators(), insists=bool(accelerators()))
        if not (device is None or (isinstance(device, str) and device in ("cpu", "gpu"))):
            raise ValueError(
                f"device is {device!r}; pass 'cpu', 'gpu', one of jax.devices(), "
                "or None to have it chosen"
            )
        hosts = tuple(cpu_devices())
        if device is None:
            warn_of_unusable_gpu()
            return cls(hosts, accelerators())
        if device == "cpu":
            return cls(hosts)
        found = accelerators()
        with jax.default_device(None):  # An outer call may have made the CPU the default.
            if not (found := found or accelerators()):
                why = why_gpu_is_unusable() or "leave device out, or use a machine that shows one"
                raise ValueError(f"device is 'gpu', and JAX has none; {why}")
        return cls(hosts, found, insists=True)

    @property
    def kinds(self) -> str:
        return ", ".join(sorted({"cpu", *(x.device_kind for x in self.accelerators)}))

    @contextmanager
    def in_use(self) -> Iterator["Machine"]:
        """A block for which this is the machine, and in which JAX computes on the CPU.

        Exact solutions, checks and reports are many small operations, which a GPU only delays.
        """
        token = _current.set(self)
        try:
            with self.placed(on_accelerator=False):
                yield self
        finally:
            _current.reset(token)

    def placed(self, on_accelerator: bool) -> AbstractContextManager[object]:
        return on_device((self.accelerators if on_accelerator else self.hosts)[0])

    def placing(
        self, load: Callable[[], Load], arguments: PyTree
    ) -> AbstractContextManager[object]:
        """Where one call of `simulate` or `learn` computes.

        Under a transformation its size is not yet known, and its device is the caller's affair.
        """
        if is_tracing() or checks.is_traced(arguments):
            return self.placed(True) if self.insists else nullcontext()
        size = load() if self.accelerators else None
        return self.placed(size is not None and self.prefers_scan(size, size.by_cpu_kernel(1)))

    def team(self, on_accelerator: bool) -> threads.Team:
        if on_accelerator:
            return threads.Team(self.accelerators, len(self.accelerators), "accelerators")
        return threads.Team(self.hosts, threads.cores())

    def prefers_scan(self, load: Load, seconds_on_cpu: float) -> bool:
        """Whether runs should take the scan on an accelerator, and not so long on the CPU."""
        if self.insists or not self.accelerators:
            return self.insists
        return load.by_accelerators_scan() < seconds_on_cpu


def accelerators() -> tuple[Any, ...]:
    return tuple(device for device in local_devices() if device.platform != "cpu")
