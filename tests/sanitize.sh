#!/usr/bin/env bash
# Runs the edge shapes on one CUDA path under a compute-sanitizer tool:
#   tests/sanitize.sh memcheck|racecheck hopper|ampere [pytest arguments]
# They are the tests named test_edge_*. Memcheck cannot see an overrun within a sequence's arena.
set -euo pipefail
tool=$1 path=$2
shift 2
# One allocation per buffer, so that reading past a buffer's end is an error.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# When it follows child processes too, the sanitizer itself crashes now and then under JAX.
exec compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
  --target-processes application-only --kernel-name kns=jaxggml \
  python -m pytest -q -k "(test_edge_ or ggml_bytes or test_get_rows) and cuda-$path" "$@"
