#!/usr/bin/env bash
# The GPU tests, most important first, and then the GPU benchmark, all within ten minutes:
#
#     uv run --extra cuda scripts/check_gpu.sh [results.json]
#
# Without uv, it needs only a checkout and a `python3` that has the dependencies, CuPy and pytest.
# It replaces results.json only if that is as an earlier run left it.
set -euo pipefail
results=$(realpath --no-symlinks "${1:-gpu.json}")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the device

# Runs Python until the script is so many seconds old. Interrupted, pytest still prints its failures.
python_until() {
  timeout --verbose --signal=INT --kill-after=10 $(($1 > SECONDS ? $1 - SECONDS : 1)) \
    python3 "${@:2}" &
  wait $!
}
trap 'kill -INT $! && wait; exit 130' INT TERM # timeout is out of the reach of Ctrl-C

# Refuses if the results would replace a file of the user's. Given a draft, puts it in their place.
publish() {
  python3 - "$results" "$@" <<'PYTHON'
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
python_until 90 -c '
import sys

import jax

from dualtd_jax.core.gpu_notice import why_gpu_is_unusable

if (why := why_gpu_is_unusable()) or jax.default_backend() != "gpu":
    sys.exit(f"JAX has no usable CUDA device: {why or jax.devices()}")
import cupy

print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, CuPy {cupy.__version__}")
'

draft=$(mktemp)
trap '[[ ! -s $draft ]] || publish "$draft"; rm "$draft"' EXIT
status=0
# Our usual options would leave out slow tests, and need pytest-xdist, which changes the order.
python_until 270 -m pytest -o addopts=--import-mode=importlib -v --tb=short tests/run/test_gpu.py ||
  status=$?
# Rates are of interest even after a test has failed. Each row is saved as it is measured.
python_until 560 benchmarks/compare.py --suite gpu --repeats 1 --json "$draft" || status=$?
exit $status
