"""The names of the kernel paths, as the fixtures in conftest.py take them."""

NATIVE = ["cpu-avx2", "cpu-baseline", "cuda-hopper", "cuda-ampere"]
PLAIN = ["cpu-plain", "cuda-plain"]
