"""The little of CuPy that sweeps use, with kernels built for the host and threads run in turn.

Where a warp's threads work together, each is a coroutine that runs alone as far as its next
barrier, so a missing barrier gives wrong numbers.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PRELUDE = """
#include <math.h>
#define __global__ static
#define __cvta_generic_to_global (char*)
#define __cvta_global_to_generic
#define __device__ static
#define __shared__ static thread_local
static thread_local struct { int x; } blockIdx, threadIdx;  // tiles run side by side
"""
THREADS = """
extern "C" int launch(int blocks, int threads, void** pointers) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) entry(%s);
  return 0;
}
"""
COROUTINES = """
#include <coroutine>
#include <string.h>
struct Thread {
  std::coroutine_handle<> handle;
  struct promise_type {
    Thread get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void unhandled_exception() {}
    void return_void() {}
  };
};
static thread_local int waits_at;
static thread_local unsigned turn;
static thread_local long long offered[2][1024];
template <class T> static void offer(T value) {
  memcpy(&offered[turn % 2][threadIdx.x], &value, sizeof value);
}
template <class T> static T taken(T value, int lane) {
  memcpy(&value, &offered[(turn - 1) % 2][threadIdx.x / 32 * 32 + lane % 32], sizeof value);
  return value;
}
#define __syncwarp() (waits_at = __LINE__, co_await std::suspend_always())
#define __shfl_sync(mask, value, lane) (offer(value), __syncwarp(), taken(value, lane))
"""
WARPS = """
extern "C" int launch(int blocks, int threads, void** pointers) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    Thread all[1024];
    for (int i = 0; i < threads; i++) all[i] = entry(%s);
    for (bool going = true; going; turn++) {
      going = false;
      for (int first = 0; first < threads; first += 32) {
        if (all[first].handle.done()) continue;
        going = true;
        for (int i = 0, line = 0; i < 32; i++, line = waits_at) {
          threadIdx.x = first + (i ^ turn * 2654435761u >> 27);  // in an order that keeps changing
          waits_at = 0;
          all[threadIdx.x].handle.resume();
          if (i && waits_at != line) return 1;
        }
      }
    }
    for (int i = 0; i < threads; i++) all[i].handle.destroy();
  }
  return 0;
}
"""
MARGIN = 64
# What some cards say of themselves. The clocks are in kHz.
CARDS = {
    name: dict(zip(
        ["MultiProcessorCount", "ClockRate", "SingleToDoublePrecisionPerfRatio", "MemoryClockRate",
         "GlobalMemoryBusWidth", "bytes"], numbers, strict=True))
    for name, numbers in {
        "H100": (132, 1_980_000, 2, 2_619_000, 5120, 80 * 2**30),
        "T4": (40, 1_590_000, 32, 5_001_000, 256, 15 * 2**30),
    }.items()
}  # fmt: skip


class Device(contextlib.nullcontext):
    attributes = CARDS["H100"]

    @property
    def mem_info(self):
        return 0, self.attributes["bytes"]


class Stream(contextlib.nullcontext):
    null = contextlib.nullcontext()


cuda = SimpleNamespace(Device=Device, Stream=Stream)


class ndarray(np.ndarray):
    def set(self, numbers):
        assert (numbers.shape, numbers.dtype) == (self.shape, self.dtype)
        self[...] = numbers


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def asarray(numbers):
    array = empty(numbers.shape, numbers.dtype)
    array.set(numbers)
    return array


def zeros(shape, dtype):
    return asarray(np.zeros(shape, dtype))


def asnumpy(array, out=None):
    if out is None:
        return np.array(array)
    assert (out.shape, out.dtype) == (array.shape, array.dtype)
    out[...] = array
    return out


def empty(shape, dtype):
    """Memory that holds rubbish, as a device's may, and has more of it on either side."""
    raw = np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize + 2 * MARGIN, 0xFF, np.uint8)
    return ndarray(shape, dtype, raw, MARGIN)


def RawKernel(source, name, options=()):
    assert f"void {name}(" in source
    library = _built(source)

    def launch(grid, block, arrays):
        assert all(array.flags.c_contiguous for array in arrays)
        assert min(grid) > 0
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        assert not library.launch(*grid, *block, pointers), "a warp's threads took other branches"
        for raw in (x.base for x in arrays if x.base is not None and x.base.nbytes > x.nbytes):
            assert (np.r_[raw[:MARGIN], raw[-MARGIN:]] == 0xFF).all(), "wrote outside an array"

    return launch


@functools.cache
def _built(source):
    signature = re.search(r"entry\((.*?)\)", source, re.DOTALL)[1]
    kinds = re.findall(r"^.*\*", signature, re.MULTILINE)
    arguments = ", ".join(f"({kind})pointers[{i}]" for i, kind in enumerate(kinds))
    source = source.replace('extern "C"', "")
    program = PRELUDE + source + THREADS % arguments
    if "__syncwarp" in source:
        source = source.replace("void entry(", "Thread entry(")
        program = PRELUDE + COROUTINES + source + WARPS % arguments
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-o", library, "-xc++", "-"]
        subprocess.run(command, input=program, text=True, check=True)
        return ctypes.CDLL(library)
