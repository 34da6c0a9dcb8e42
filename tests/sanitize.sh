#!/usr/bin/env bash
# Runs the edge shapes on both CUDA paths under a compute-sanitizer tool:
#   tests/sanitize.sh memcheck|racecheck [pytest arguments]
set -euo pipefail
tool=$1
shift
# One allocation per buffer, so that reading past a buffer's end is an error.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
exec compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
  --kernel-name kns=jaxggml \
  python -m pytest -q -k "(test_edge_ or ggml_bytes or test_get_rows) and (hopper or ampere)" "$@"
