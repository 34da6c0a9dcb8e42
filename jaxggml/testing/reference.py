"""The operations in NumPy and float64. They share no code with the kernels or the plain-JAX forms.

A function with an operation's name takes its operands and keywords, except those that choose the
precision or the result's type. It does not repeat the operation's checks.
"""

from jaxggml.testing._attention import flash_attn, hadamard, rope, soft_max
from jaxggml.testing._layers import glu, moe, mul_mat, mul_mat_id, rms_norm, route
from jaxggml.testing._recurrent import gated_delta_net, ssm_conv
from jaxggml.testing._weights import dequantize

__all__ = [
    "dequantize",
    "flash_attn",
    "gated_delta_net",
    "glu",
    "hadamard",
    "moe",
    "mul_mat",
    "mul_mat_id",
    "rms_norm",
    "rope",
    "route",
    "soft_max",
    "ssm_conv",
]
