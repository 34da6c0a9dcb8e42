"""`quantized` and `quantize_tree`: quantized weights in code that was written for floats."""

from jaxggml._interop.kernel import QuantizedKernel
from jaxggml._interop.transformation import quantized
from jaxggml._interop.tree import quantize_tree

__all__ = ["QuantizedKernel", "quantize_tree", "quantized"]
