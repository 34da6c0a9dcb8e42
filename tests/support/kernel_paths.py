"""The names of the kernel paths, as the fixtures in conftest.py take them."""

from jaxggml._core import native as _native

# Every instruction set that this processor has, best first. Without kernels the baseline is still
# listed, so that its tests fail instead of vanishing.
CPU = [f"cpu-{path}" for path in _native.paths("cpu") if path != _native.PLAIN] or ["cpu-baseline"]
CUDA = ["cuda-hopper", "cuda-ampere"]
NATIVE = CPU + CUDA
PLAIN = ["cpu-plain", "cuda-plain"]
