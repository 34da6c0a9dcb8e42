"""ggml's quantized kernels as JAX primitives: compute on GGUF weights in their blocks."""

import importlib as _importlib
import typing as _typing

from jaxggml._core import native as _native
from jaxggml._core import pickles as _pickles
from jaxggml._core.array import QuantizedArray
from jaxggml._core.export import export_checks
from jaxggml._core.native import backend_info
from jaxggml._core.plan import interface as _interface
from jaxggml._core.qtype import QType
from jaxggml._fuse import explain, fuse
from jaxggml._gguf import GGUFError, GGUFFile, open_gguf, save_gguf
from jaxggml._interop import QuantizedKernel, quantize_tree, quantized
from jaxggml._ops.dequantize import dequantize
from jaxggml._ops.empty_cache import empty_cache
from jaxggml._ops.flash_attn import flash_attn
from jaxggml._ops.fp8_matmul import fp8_matmul
from jaxggml._ops.gated_delta_net import gated_delta_net
from jaxggml._ops.get_rows import get_rows
from jaxggml._ops.moe import moe
from jaxggml._ops.mul_mat import mul_mat
from jaxggml._ops.mul_mat_id import mul_mat_id
from jaxggml._ops.quantize import quantize
from jaxggml._ops.ragged_dot import ragged_dot
from jaxggml._ops.rms_norm import rms_norm
from jaxggml._ops.rope import rope
from jaxggml._ops.rope_store import rope_store
from jaxggml._ops.route import route
from jaxggml._ops.set_rows import set_rows
from jaxggml._ops.soft_max import soft_max
from jaxggml._ops.ssm_conv import ssm_conv

# Now that every operation is declared, the native modules can be held against them.
_native.load(_interface.version())
_pickles.register(QType, QuantizedArray, QuantizedKernel)

__all__ = [
    "GGUFError",
    "GGUFFile",
    "QType",
    "QuantizedArray",
    "QuantizedKernel",
    "backend_info",
    "dequantize",
    "empty_cache",
    "explain",
    "export_checks",
    "flash_attn",
    "fp8_matmul",
    "fuse",
    "gated_delta_net",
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
    "rope",
    "rope_store",
    "route",
    "save_gguf",
    "set_rows",
    "soft_max",
    "ssm_conv",
]


def __getattr__(name: str) -> _typing.Any:
    # The models are written against the names above, so they are imported on first use.
    if name == "models":
        return _importlib.import_module("jaxggml.models")
    raise AttributeError(f"module 'jaxggml' has no attribute {name!r}")
