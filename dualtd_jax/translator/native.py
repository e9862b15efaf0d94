"""Compiling `Assembly` for this processor with llvmlite, and calling it without the GIL."""

import ctypes
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from dualtd_jax.core.types import PyTree
from dualtd_jax.translator.llvm import ALIGNMENT, Assembly

_compiling = threading.RLock()

# Calls each (function, argument) pair of a table in turn, for a number of rounds.
_ROUNDS = """
{declarations}
define void @entry(ptr %table, i64 %stages, i64 %rounds) {{
first:
  %calls = mul i64 %stages, %rounds
  {enter}
  br label %next
next:
  %made = phi i64 [0, %first], [%more, %next]
  %stage = urem i64 %made, %stages
  %function.at = getelementptr [2 x ptr], ptr %table, i64 %stage, i64 0
  %argument.at = getelementptr [2 x ptr], ptr %table, i64 %stage, i64 1
  %function = load ptr, ptr %function.at
  %argument = load ptr, ptr %argument.at
  call void %function(ptr %argument)
  %more = add i64 %made, 1
  %going = icmp ult i64 %more, %calls
  br i1 %going, label %next, label %last
last:
  {leave}
  ret void
}}
"""
# Decaying traces become subnormal, which is slow on x86, so we flush them to zero as XLA does.
_WITHOUT_SUBNORMALS = {
    "declarations": """declare void @llvm.x86.sse.stmxcsr(ptr)
        declare void @llvm.x86.sse.ldmxcsr(ptr)""",
    "enter": """%old.at = alloca i32
        %new.at = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %old.at)
        %old = load i32, ptr %old.at
        %new = or i32 %old, u0x8040
        store i32 %new, ptr %new.at
        call void @llvm.x86.sse.ldmxcsr(ptr %new.at)""",
    "leave": "call void @llvm.x86.sse.ldmxcsr(ptr %old.at)",
}


@cache
def vector_bytes() -> int:
    return 64 if binding.get_host_cpu_features().get("avx512f") else 32


class Function:
    """An `Assembly` that compiles in the background. Callers give arrays for its `parameters`."""

    def __init__(self, code: Assembly, parameters: PyTree) -> None:
        self.code, self._parameters = code, parameters
        compiler = ThreadPoolExecutor(1)
        self._compiled = compiler.submit(_compile, code.source())
        compiler.shutdown(wait=False)

    def failure(self) -> BaseException | None:
        """Wait for the compiler, and return its error if it had one."""
        return self._compiled.exception()

    def bound_to(self, arrays: PyTree, slots: int) -> "Call":
        """Bind arrays and new scratch memory to a call. Arrays it writes must be C-ordered."""
        code, (engine, address) = self.code, self._compiled.result()
        lasting = {x.name: _aligned(x.span * slots, x.dtype) for x in code.slotted}
        memory = {x.name: _aligned(x.span, x.dtype) for x in code.scratch} | lasting
        arrays = code.in_order(self._parameters, arrays, code.constants | memory)
        arrays = [np.asarray(array, order="C") for array in arrays]
        pointers = np.array([array.ctypes.data for array in arrays], np.uintp)
        owners = engine, arrays, pointers
        return Call((address, pointers.ctypes.data), owners, [*lasting.values()])


class Call(NamedTuple):
    addresses: tuple[int, int]  # of the function and its argument
    owners: object  # references that keep the addresses valid
    lasting: list[np.ndarray]  # memory that persists from one call to the next


def run(calls: Sequence[Call], rounds: int = 1) -> None:
    """Make each call in turn, `rounds` times over."""
    table = np.array([call.addresses for call in calls], np.uintp)
    with _compiling:  # or two threads could compile it, and one's code be freed as it runs
        _, repeat = _rounds()
    repeat(table.ctypes.data, len(calls), rounds)


def aligned_copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy that starts on a cache line, since a vector that straddles two costs two loads."""
    copy = _aligned(array.size, dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """Flat memory that starts on a cache line, and shares no line with another thread's."""
    raw = np.zeros(size * dtype.itemsize + 2 * ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][: size * dtype.itemsize].view(dtype)


@cache
def _rounds() -> tuple[Any, Any]:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    parts = {name: text * on_x86 for name, text in _WITHOUT_SUBNORMALS.items()}
    engine, address = _compile(_ROUNDS.format(**parts))
    return engine, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)


@cache
def _processor() -> tuple[Any, str, str, Any]:
    """LLVM's target, this processor's name and features, and the optimiser's options."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    # The loops are already unrolled and vectorised as they should be.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = False
    features = binding.get_host_cpu_features().flatten()
    return binding.Target.from_default_triple(), binding.get_host_cpu_name(), features, tuning


def _compile(source: str) -> tuple[Any, int]:
    """Compile LLVM IR. Returns the engine that owns the code, and the address of `entry`."""
    with _compiling:
        target, name, features, tuning = _processor()
        machine = target.create_target_machine(name, features, jit=True)
        module = binding.parse_assembly(source)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        builder = binding.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine, engine.get_function_address("entry")
