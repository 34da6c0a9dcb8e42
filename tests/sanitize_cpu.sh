#!/usr/bin/env bash
# Builds the CPU kernels with AddressSanitizer and UBSan, and runs the edge shapes on them:
#   tests/sanitize_cpu.sh [pytest arguments]
# It needs GCC, CMake, Ninja and nanobind. XLA gives each operand and result an allocation of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
cmake -S . -B build/sanitized -G Ninja -DJAXGGML_CUDA=off -DPython_EXECUTABLE="$(type -p python)" \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build build/sanitized
export PYTHONPATH=build/sanitized/ffi/cpu ASAN_OPTIONS=detect_leaks=0
# The sanitizer must find the C++ library when it starts, and Python does not load it.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  python -m pytest -q --capture=sys \
  -k "(test_edge_ or test_properties or test_plans or test_cpu_products) and cpu- and not cpu-plain" "$@"
