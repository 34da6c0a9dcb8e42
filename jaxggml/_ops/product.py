"""What the products share: their keywords, their FFI call and their dense form."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxggml import _native
from jaxggml._array import QuantizedArray
from jaxggml._ops import glu, operands, symbolic
from jaxggml._ops.dequantize import dequantize_p
from jaxggml._ops.get_rows import get_rows_p
from jaxggml._ops.operands import DType, Stack, Weights
from jaxggml._ops.primitive import Kernels, with_batch, workspace
from jaxggml._ops.symbolic import ceil_div
from jaxggml._qtype import QType

PrecisionLike = str | lax.Precision | None

# The most memory that a chunk of decoded weights takes, together with its sums.
SCRATCH_BYTES = 192 << 20
_GUESSED_TOKENS = 512  # For a symbolic batch.

# In place of a gate's `Stack.parts()`: it has no operands, but is half of up.
_MERGED_GATE = 8


@dataclasses.dataclass(frozen=True)
class Options:
    """The static keywords of a product."""

    glu: glu.Glu
    exact: bool
    dtype: DType
    merged: bool = False  # Whether the first half of each matrix's rows is the gate.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fused:
    """The checked weights of a product, with the operands of its epilogue."""

    w: QuantizedArray | jax.Array
    bias: jax.Array | None
    gate: QuantizedArray | jax.Array | None
    gate_bias: jax.Array | None

    @classmethod
    def parse(
        cls,
        op: str,
        w: Weights,
        bias: ArrayLike | None = None,
        gate: Weights | None = None,
        gate_bias: ArrayLike | None = None,
        name: str = "w",
    ) -> Fused:
        """`name` is what the operation calls `w`."""
        up = operands.as_weights(op, name, w)
        if up.ndim < 2:
            raise ValueError(f"{op}: {name} must have two axes or more, got shape {up.shape}")
        if any(symbolic.exceeds(size, operands.MAX_INDEX // 8) for size in up.shape):
            raise ValueError(
                f"{op}: each axis of {name} must be shorter than 2**28, got {up.shape}"
            )
        checked_gate = None if gate is None else operands.as_weights(op, "gate", gate)
        if checked_gate is None and gate_bias is not None:
            raise ValueError(f"{op}: gate_bias needs a gate")
        if checked_gate is not None and checked_gate.shape != up.shape:
            raise ValueError(
                f"{op}: gate has shape {checked_gate.shape}, but {name} has {up.shape}"
            )

        def as_bias(keyword: str, value: ArrayLike | None) -> jax.Array | None:
            if value is None:
                return None
            array = operands.as_floats(op, keyword, value)
            if array.shape not in (up.shape[:-1], up.shape[-2:-1]):
                raise ValueError(
                    f"{op}: {keyword} must have shape {up.shape[:-1]} for {name} of shape "
                    f"{up.shape}, got {array.shape}"
                )
            return operands.for_kernels(array)

        bias_name = "bias" if name == "w" else f"{name}_bias"
        return cls(up, as_bias(bias_name, bias), checked_gate, as_bias("gate_bias", gate_bias))

    def stacks(self) -> tuple[Stack, Stack | None]:
        gate = None if self.gate is None else Stack.of(self.gate, self.gate_bias)
        return Stack.of(self.w, self.bias), gate


def parse_options(
    op: str,
    fused: Fused,
    x: jax.Array,
    unit: glu.Glu,
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
) -> Options:
    if fused.gate is None and unit != glu.Glu("swiglu"):
        raise ValueError(f"{op}: glu {unit.kind!r} needs a gate")
    dtype = operands.result_dtype(op, x, preferred_element_type)
    return Options(unit, is_exact(op, precision), dtype)


def is_exact(op: str, precision: PrecisionLike) -> bool:
    """Whether nothing may be rounded. Any precision above the default counts as the highest."""
    if precision is None:
        return jax.default_matmul_precision.value not in (None, "default", "bfloat16")
    try:
        return lax.Precision(precision) is not lax.Precision.DEFAULT
    except ValueError:
        raise ValueError(f"{op}: precision must be None or 'highest', got {precision!r}") from None


def for_kernels(x: jax.Array, options: Options) -> tuple[jax.Array, Options]:
    """Narrows float64, which no kernel reads or writes."""
    narrowed = dataclasses.replace(options, dtype=operands.kernel_dtype(options.dtype))
    return operands.for_kernels(x), narrowed


def workspace_bytes(
    result: jax.ShapeDtypeStruct, up: Stack, gate: Stack | None, tensor_cores: bool, routed: bool
) -> int:
    """The scratch that a CUDA product needs."""
    (sets, set_size, rows), (matrices, _, columns) = result.shape, up.shape
    mixed = gate is not None and gate.qtype is not up.qtype
    used = set_size if routed else 0
    if symbolic.is_symbolic(sets * set_size):
        matrices = 1  # The bound grows from the scratch of one token.

    def needed(tokens: int) -> int:
        jobs = tokens * max(used, 1)
        return _native.workspace_bytes(tensor_cores, jobs, used, (matrices, rows, columns), mixed)

    most = _native.MOST_SCRATCH_BYTES if tensor_cores else None
    return symbolic.scratch_bytes(needed, sets if routed else sets * set_size, most)


def attributes(up: Stack, gate: Stack | None, options: Options) -> dict[str, Any]:
    """What a handler needs to know of a product, beside its buffers."""
    return {
        "type": up.qtype,
        "parts": up.parts(),
        "gate_type": (gate or up).qtype,
        "gate_parts": gate.parts() if gate else _MERGED_GATE * options.merged,
        "glu": glu.KINDS.index(options.glu.kind),
        "glu_alpha": options.glu.alpha,
        "glu_limit": options.glu.limit,
        "exact": options.exact,
    }


def call_kernel(
    kernels: Kernels,
    name: str,
    result: jax.ShapeDtypeStruct,
    inputs: list[jax.Array],
    up: Stack,
    gate: Stack | None,
    options: Options,
    *,
    tensor_cores: bool = False,
    routed: bool = False,
    **more: Any,
) -> jax.Array:
    """Calls a product's FFI target. On CUDA, that is the matvec unless `tensor_cores` is set."""
    on_cuda = kernels.platform == "cuda"
    size = workspace_bytes(result, up, gate, tensor_cores, routed) if on_cuda else 0
    results: list[jax.Array] = kernels.call(
        name,
        [result] + [workspace(size)] * (size != 0),
        *jax.tree.leaves((inputs, up, gate)),
        **attributes(up, gate, options),
        tensor_cores=tensor_cores,
        **more,
    )
    return results[0]


def batched_stacks(size: int, batched: Any, stacks: Any) -> Any | None:
    """The stacks, each leaf with a batch axis, or None if that would mean copying weights."""
    if all(marks.data for marks in batched if marks is not None):
        return with_batch(size, batched, stacks)
    return None


def dense_dtype(exact: bool) -> Any:
    # bfloat16 has float32's range, so large activations stay finite.
    return jnp.float32 if exact else jnp.bfloat16


def dense_dot(
    subscripts: str, x: jax.Array, w: jax.Array, exact: bool, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, x.astype(w.dtype), w, precision=precision, preferred_element_type=dtype
    )


def rows_per_chunk(shape: tuple[int, ...], exact: bool, more_row_bytes: int = 0) -> int:
    """How many rows of each matrix `[..., N, K]` fit the scratch, in chunks of even size."""
    row_bytes = shape[-1] * jnp.dtype(dense_dtype(exact)).itemsize + more_row_bytes
    most = max(1, SCRATCH_BYTES // max(1, math.prod(shape[:-2]) * row_bytes))
    if shape[-2] <= most:
        return shape[-2]
    even = ceil_div(shape[-2], ceil_div(shape[-2], most))
    return min(most, ceil_div(even, 128) * 128)


def dense_product(x: jax.Array, up: Stack, gate: Stack | None, options: Options) -> jax.Array:
    """`x[G, M, K]` times the stack, through XLA's GEMM on bounded chunks of decoded rows."""
    count, rows, k = up.shape
    dtype = jnp.dtype(dense_dtype(options.exact))
    # Tied to x, the decoding cannot be hoisted to where every layer's would be live at once.
    x, up, gate = lax.optimization_barrier((x, up, gate))

    def needs_decoding(w: Stack) -> bool:
        return w.qtype is not QType.F32 and w.data.dtype != dtype

    decoded = sum(needs_decoding(w) for w in (up, gate) if w is not None)
    # With nothing to follow it, the GEMM can write the result itself.
    direct = gate is None and up.bias is None and options.dtype in (dtype, jnp.float32)
    sum_dtype = options.dtype if direct else jnp.dtype(jnp.float32)
    chunk = rows_per_chunk((decoded * count, rows, k), options.exact)
    if chunk < rows or not direct:
        tokens = symbolic.known_or(x.shape[1], _GUESSED_TOKENS)
        sum_bytes = tokens * sum_dtype.itemsize * (2 if gate and decoded == 1 else 1)
        chunk = rows_per_chunk((decoded * count, rows, k), options.exact, sum_bytes)

    def sums(w: Stack, first: Any) -> jax.Array:
        blocks = dataclasses.replace(w, bias=None)
        if not needs_decoding(w):
            values = lax.dynamic_slice_in_dim(w.data, first, chunk, axis=1)
        elif chunk == rows:
            values = dequantize_p(blocks, dtype=dtype)
        else:
            ids = jnp.broadcast_to(first + jnp.arange(chunk, dtype=jnp.int32), (count, chunk))
            values = get_rows_p(blocks, operands.offset_ids(ids, rows).ravel(), dtype=dtype)
        y = dense_dot("gmk,gnk->gmn", x, values.reshape(count, chunk, k), options.exact, sum_dtype)
        if w.bias is not None:
            y += lax.dynamic_slice_in_dim(w.bias, first, chunk, axis=1)[:, None].astype(y.dtype)
        return y

    def piece(first: Any) -> jax.Array:
        y = sums(up, first) if gate is None else options.glu(sums(gate, first), sums(up, first))
        return y.astype(options.dtype)

    def store(i: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(i * chunk, rows - chunk).astype(jnp.int32)
        return lax.dynamic_update_slice_in_dim(out, piece(first), first, axis=2)

    if chunk == rows:
        return piece(0)
    empty = jnp.zeros_like(x, options.dtype, shape=(count, x.shape[1], rows))
    out: jax.Array = lax.fori_loop(0, ceil_div(rows, chunk), store, empty)
    return out
