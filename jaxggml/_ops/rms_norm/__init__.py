"""`rms_norm`: rows over the root of their mean square."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core import derivatives as derivatives
from jaxggml._core import dispatch as dispatch
from jaxggml._core import native as native
from jaxggml._core import scales as scales
from jaxggml._core import stack as stack
from jaxggml._core import symbolic as symbolic
from jaxggml._core.array import METHODS as METHODS
from jaxggml._core.array import QuantizedArray as QuantizedArray
from jaxggml._core.checks import MAX_INDEX as MAX_INDEX
from jaxggml._core.checks import PrecisionLike as PrecisionLike
from jaxggml._core.checks import Weights as Weights
from jaxggml._core.dispatch import Method as Method
from jaxggml._core.fields import BLOCKS as BLOCKS
from jaxggml._core.fields import BOOLS as BOOLS
from jaxggml._core.fields import FLOAT32S as FLOAT32S
from jaxggml._core.fields import FLOATS as FLOATS
from jaxggml._core.fields import INT32S as INT32S
from jaxggml._core.fields import Kind as Kind
from jaxggml._core.fields import Result as Result
from jaxggml._core.fields import operand as operand
from jaxggml._core.formats.decode import decode as decode
from jaxggml._core.formats.encode import E4M3_MAX as E4M3_MAX
from jaxggml._core.formats.encode import ENCODERS as ENCODERS
from jaxggml._core.formats.encode import encode as encode
from jaxggml._core.native import Target as Target
from jaxggml._core.operation import Operation as Operation
from jaxggml._core.qtype import CACHE_TYPES as CACHE_TYPES
from jaxggml._core.qtype import FLOAT_DTYPES as FLOAT_DTYPES
from jaxggml._core.qtype import QType as QType
from jaxggml._core.sharding.partition import Partitioned as Partitioned
from jaxggml._core.sharding.partition import whole as whole
from jaxggml._core.sharding.split import Split as Split
from jaxggml._core.stack import FLOAT32
from jaxggml._core.stack import DType as DType
from jaxggml._core.stack import Stack as Stack
from jaxggml._core.stack import Table as Table
from jaxggml._core.symbolic import ceil_div as ceil_div
from jaxggml._ops.rms_norm.operation import RmsNorm

_OP = "rms_norm"


def rms_norm(
    x: ArrayLike,
    gain: ArrayLike | None = None,
    eps: float = 1e-6,
    *,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x * x) + eps) * gain` along the last axis, computed in float32.

    Args:
        x: `[..., K]`.
        gain: `[K]`; by default ones.
        eps: A constant from 0 up.
        preferred_element_type: The result's type; by default that of `x`.
    """
    x = checks.as_floats(_OP, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x must be [..., K], got a scalar")
    gains = jnp.ones(x.shape[-1], FLOAT32) if gain is None else gain
    return RmsNorm(
        x=x,
        gain=as_gain(_OP, "gain", gains, x.shape[-1]),
        epsilon=checks.as_constant(_OP, "eps", eps, lowest=0),
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )()


def as_gain(op: str, name: str, gain: ArrayLike, columns: int) -> jax.Array:
    array = checks.as_floats(op, name, gain)
    if array.shape != (columns,):
        raise ValueError(f"{op}: {name} must have shape {(columns,)}, got {array.shape}")
    return array
