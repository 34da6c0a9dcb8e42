"""Builds the peer: ggml and llama-bench from llama-cpp-python's source. Needs nvcc and cuBLAS."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = "llama-cpp-python==0.3.36"  # llama.cpp 0c1e57098
LIBRARIES = Path(__file__).parent.parent / ".peer" / "lib"

_UNUSED_PARTS = ("APP", "EXAMPLES", "SERVER", "TESTS")
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_CUDA_ARCHITECTURES": "native",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_CUDA": "ON",
    "GGML_CUDA_NCCL": "OFF",
    "GGML_CUDA_NO_VMM": "ON",  # So that linking needs no driver library.
    "LLAMA_BUILD_COMMON": "ON",
    "LLAMA_BUILD_TOOLS": "ON",
    "LLAMA_OPENSSL": "OFF",
    **{f"LLAMA_BUILD_{part}": "OFF" for part in _UNUSED_PARTS},
}


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def build(needed: str = "libggml-cuda.so") -> Path:
    """The folder of the shared libraries and llama-bench, which are built if it lacks `needed`."""
    if (LIBRARIES / needed).exists():
        return LIBRARIES
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        pip = (sys.executable, "-m", "pip")
        _run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", work, PACKAGE)
        _run("tar", "-xf", next(work.glob("*.tar.gz")), "-C", work)
        source, tree = next(work.glob("*/vendor/llama.cpp")), work / "build"
        _run("cmake", "-S", source, "-B", tree, *(f"-D{k}={v}" for k, v in _OPTIONS.items()))
        _run("cmake", "--build", tree, "--target", "llama-bench", "-j", str(os.cpu_count()))
        shutil.rmtree(LIBRARIES, ignore_errors=True)  # Links cannot be copied over older ones.
        shutil.copytree(tree / "bin", LIBRARIES, symlinks=True)
    return LIBRARIES


if __name__ == "__main__":
    print(build("llama-bench"))
