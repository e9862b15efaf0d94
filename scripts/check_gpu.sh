#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, within ten minutes:
#
#     uv run --extra cuda scripts/check_gpu.sh [results.json]
#
# It replaces results.json only if that is as an earlier run left it.
set -euo pipefail
results=$(realpath --no-symlinks "${1:-gpu.json}")
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the device

# Refuses if the results would replace a file of the user's. Given a draft, puts it in their place.
publish() {
  python - "$results" "$@" <<'PYTHON'
import sys
from pathlib import Path

from dualtd_jax.core import checks
from dualtd_jax.reporting.outputs import Outputs

results, *drafts = map(Path, sys.argv[1:])
outputs = Outputs(results.with_name(f"{results.name}.sha256"))
try:
    outputs.require_free([results.name])
    checks.writable_folder("the results' folder", results.parent)
    for draft in drafts:
        outputs.write({results.name: draft.read_bytes()})
except ValueError as error:
    sys.exit("".join([str(error), *(f". The new results are in {draft}" for draft in drafts)]))
PYTHON
}
publish

# Without a GPU the tests would pass on their build for the host.
timeout 30 python - <<'PYTHON'
import sys

import jax

from dualtd_jax.run.kernels import gpu

if gpu.cuda_device() is None:
    sys.exit(f"JAX has {jax.devices()} and no CUDA device; install the cuda extra on a GPU machine")
import cupy

print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, CuPy {cupy.__version__}")
PYTHON

# Rates are of interest even after a test has failed. Each row is saved as it is measured.
draft=$(mktemp)
trap '[[ ! -s $draft ]] || publish "$draft"; rm "$draft"' EXIT
status=0
timeout 210 python -m pytest -m "" tests/run/test_gpu.py || status=$?
timeout 350 python benchmarks/compare.py --suite gpu --repeats 1 --json "$draft" || status=$?
exit $status
