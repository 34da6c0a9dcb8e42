"""ggml's quantized kernels as JAX primitives: compute on GGUF weights in their blocks."""

from jaxggml import _autodiff  # noqa: F401
from jaxggml._array import QuantizedArray
from jaxggml._export import export_checks
from jaxggml._fuse import fuse
from jaxggml._gguf import GGUFError, GGUFFile, open_gguf, save_gguf
from jaxggml._interop import QuantizedKernel, quantize_tree, quantized
from jaxggml._native import backend_info
from jaxggml._ops.dequantize import dequantize
from jaxggml._ops.empty_cache import empty_cache
from jaxggml._ops.flash_attn import flash_attn
from jaxggml._ops.fp8_matmul import fp8_matmul
from jaxggml._ops.get_rows import get_rows
from jaxggml._ops.moe import moe
from jaxggml._ops.mul_mat import mul_mat
from jaxggml._ops.mul_mat_id import mul_mat_id
from jaxggml._ops.quantize import quantize
from jaxggml._ops.ragged_dot import ragged_dot
from jaxggml._ops.rms_norm import rms_norm
from jaxggml._ops.rope_store import rope_store
from jaxggml._ops.route import route
from jaxggml._ops.set_rows import set_rows
from jaxggml._ops.soft_max import soft_max
from jaxggml._qtype import QType

# isort: split
# Last, because the models are written against the names above.
from jaxggml import models

__all__ = [
    "GGUFError",
    "GGUFFile",
    "QType",
    "QuantizedArray",
    "QuantizedKernel",
    "backend_info",
    "dequantize",
    "empty_cache",
    "export_checks",
    "flash_attn",
    "fp8_matmul",
    "fuse",
    "get_rows",
    "models",
    "moe",
    "mul_mat",
    "mul_mat_id",
    "open_gguf",
    "quantize",
    "quantize_tree",
    "quantized",
    "ragged_dot",
    "rms_norm",
    "rope_store",
    "route",
    "save_gguf",
    "set_rows",
    "soft_max",
]
