"""The little of CuPy that sweeps use, with kernels built for the host and threads run in turn."""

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
#define __device__ static
#define entry one_thread
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;  // tiles run side by side
"""
LAUNCHER = """
extern "C" void launch(int blocks, int threads, void** pointers) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) one_thread(%s);
}
"""
MARGIN = 64

cuda = SimpleNamespace(Device=contextlib.nullcontext)
asarray = asnumpy = np.array


def empty(shape, dtype):
    """Memory that holds rubbish, as a device's may, and has more of it on either side."""
    raw = np.full(np.prod(shape) * np.dtype(dtype).itemsize + 2 * MARGIN, 0xFF, np.uint8)
    return raw[MARGIN:-MARGIN].view(dtype).reshape(shape)


def RawKernel(source, name, options):
    assert f"void {name}(" in source
    library = _built(source, options)

    def launch(grid, block, arrays):
        assert all(array.flags.c_contiguous for array in arrays)
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        library.launch(*grid, *block, pointers)
        for raw in (x.base for x in arrays if x.base is not None and x.base.nbytes > x.nbytes):
            assert (np.r_[raw[:MARGIN], raw[-MARGIN:]] == 0xFF).all(), "wrote outside an array"

    return launch


@functools.cache
def _built(source, options):
    kinds = re.findall(r"^(.*\*) __restrict__", source, re.MULTILINE)
    arguments = ", ".join(f"({kind})pointers[{i}]" for i, kind in enumerate(kinds))
    program = PRELUDE + source.replace('extern "C"', "") + LAUNCHER % arguments
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["c++", *options, "-O1", "-shared", "-fPIC", "-o", library, "-xc++", "-"]
        subprocess.run(command, input=program, text=True, check=True)
        return ctypes.CDLL(library)
