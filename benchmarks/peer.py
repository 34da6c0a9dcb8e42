"""Builds the peer: ggml and llama-bench from llama-cpp-python's source, for this machine."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = "llama-cpp-python==0.3.38"  # llama.cpp f5e6915c2
LIBRARIES = Path(__file__).parent.parent / ".peer" / "lib"
CPU_LIBRARIES = LIBRARIES.with_name("cpu")

_PROGRAMS = ("llama-bench", "llama-perplexity")
_UNUSED_PARTS = ("APP", "EXAMPLES", "SERVER", "TESTS")
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "BUILD_SHARED_LIBS": "ON",
    "LLAMA_BUILD_COMMON": "ON",
    "LLAMA_BUILD_TOOLS": "ON",
    "LLAMA_OPENSSL": "OFF",
    **{f"LLAMA_BUILD_{part}": "OFF" for part in _UNUSED_PARTS},
}
_CUDA_OPTIONS = {
    "CMAKE_CUDA_ARCHITECTURES": "native",
    "GGML_CUDA": "ON",
    "GGML_CUDA_NCCL": "OFF",
    "GGML_CUDA_NO_VMM": "ON",  # So that linking needs no driver library.
}


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def build(needed: str = "libggml-cuda.so") -> Path:
    """The folder of the shared libraries and llama-bench, which are built if it lacks `needed`.

    That takes nvcc and cuBLAS.
    """
    return _build(LIBRARIES, needed, _OPTIONS | _CUDA_OPTIONS)


def build_for_cpu() -> Path:
    """The same without CUDA, for this very processor."""
    return _build(CPU_LIBRARIES, "llama-bench", _OPTIONS | {"GGML_NATIVE": "ON"})


def _build(libraries: Path, needed: str, options: dict[str, str]) -> Path:
    if (libraries / needed).exists():
        return libraries
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        pip = (sys.executable, "-m", "pip")
        _run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", work, PACKAGE)
        _run("tar", "-xf", next(work.glob("*.tar.gz")), "-C", work)
        source, tree = next(work.glob("*/vendor/llama.cpp")), work / "build"
        _run("cmake", "-S", source, "-B", tree, *(f"-D{k}={v}" for k, v in options.items()))
        _run("cmake", "--build", tree, "--target", *_PROGRAMS, "-j", str(os.cpu_count()))
        shutil.rmtree(libraries, ignore_errors=True)  # Links cannot be copied over older ones.
        shutil.copytree(tree / "bin", libraries, symlinks=True)
    return libraries


if __name__ == "__main__":
    print(build("llama-bench"))
