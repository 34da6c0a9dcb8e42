#!/usr/bin/env bash
# Checks the NEON kernels against the baseline ones, on any machine. It needs Debian's
# g++-aarch64-linux-gnu and qemu-user, and the build's Python packages.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

# Only for the generated headers, which are the same for every processor.
cmake -S . -B "$build" -DJAXGGML_CUDA=off -DPython_EXECUTABLE="$(command -v python)" > /dev/null
compile() {
  aarch64-linux-gnu-g++ -std=gnu++20 -O3 -Wall -Wno-psabi -Iffi -I"$build/generated" "$@"
}
kernels() {
  compile -c -fno-exceptions ffi/cpu/kernels.cc -o "$build/$1.o" -DJAXGGML_KERNELS="$@"
  compile -c -O1 ffi/search/kernels.cc -o "$build/$1_search.o" "${@:2}"  # Only linked, not run.
}
kernels kBaselineKernels
kernels kNeonKernels -DJAXGGML_NEON -march=armv8.2-a+dotprod
compile -static tests/neon/check.cc "$build"/*.o -o "$build/check"
qemu-aarch64 -cpu neoverse-n1 "$build/check"
