#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, within ten minutes:
#
#     uv run --extra cuda scripts/check_gpu.sh [results.json]
set -euo pipefail
results=$(realpath "${1:-gpu.json}")
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the device

# Without a GPU the tests would pass on their build for the host.
timeout 30 python - <<'PYTHON'
import sys

import jax

from dualtd_jax.engine.kernels import gpu

if gpu.cuda_device() is None:
    sys.exit(f"JAX has {jax.devices()} and no CUDA device; install the cuda extra on a GPU machine")
import cupy

print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, CuPy {cupy.__version__}")
PYTHON

# Rates are of interest even after a test has failed. Each row is saved as it is measured.
status=0
timeout 210 python -m pytest tests/test_gpu.py || status=$?
timeout 350 python benchmarks/compare.py --suite gpu --repeats 1 --json "$results" || status=$?
exit $status
