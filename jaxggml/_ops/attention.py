"""The primitive behind `flash_attn`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml import _native
from jaxggml._ops import attention_batch, attention_plain, symbolic
from jaxggml._ops.operands import DType, Stack
from jaxggml._ops.primitive import Kernels, Operation, presence, workspace

ANY_DISTANCE = 2**32

Results = tuple[jax.Array, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static keywords of `flash_attn`."""

    scale: float
    softcap: float
    max_bias: float
    q_offset: int  # Unless the operands have offsets.
    reach_back: int  # How far from its own position a query sees.
    reach_ahead: int
    exact: bool
    dtype: DType
    residual: bool
    hadamard_width: int  # Of the matrix that the values were multiplied by; 1 for none.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """In the order of `Call::flash_attn` in ffi/handlers/call.h, which has their shapes."""

    q: jax.Array
    k: Stack
    v: Stack
    q_offsets: jax.Array | None
    q_lengths: jax.Array | None
    kv_lengths: jax.Array | None
    mask: jax.Array | None
    bias: jax.Array | None
    sinks: jax.Array | None


def _result(a: Operands, *, rule: Rule) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    rows = a.q.shape[:3]
    residual = jax.ShapeDtypeStruct(rows, jnp.float32) if rule.residual else None
    return jax.ShapeDtypeStruct((*rows, a.v.shape[2]), rule.dtype), residual


def _native_call(kernels: Kernels, a: Operands, *, rule: Rule) -> Results:
    sequences, tokens, heads, _ = a.q.shape
    cells, kv_heads, key_columns = a.k.shape
    sizes = tokens, cells // sequences, heads, kv_heads, key_columns, a.v.shape[2]

    def needed(sequences: int) -> int:
        on_card = kernels.platform == "cuda"
        return _native.attention_workspace_bytes((sequences, *sizes), rule.exact) if on_card else 0

    scratch = symbolic.scratch_bytes(needed, sequences, _native.MOST_SCRATCH_BYTES)
    out, residual = _result(a, rule=rule)
    optional = a.q_offsets, a.q_lengths, a.kv_lengths, a.mask, a.bias, a.sinks
    results = kernels.call(
        "flash_attn",
        jax.tree.leaves((out, workspace(scratch), residual)),
        *jax.tree.leaves(a),
        present=presence(optional),
        k_type=a.k.qtype,
        k_parts=a.k.parts(),
        v_type=a.v.qtype,
        v_parts=a.v.parts(),
        scale=rule.scale,
        softcap=rule.softcap,
        max_bias=rule.max_bias,
        q_offset=rule.q_offset,
        reach_back=rule.reach_back,
        reach_ahead=rule.reach_ahead,
        exact=rule.exact,
        hadamard=rule.hadamard_width > 1,
    )
    return results[0], results[2] if rule.residual else None


def _batch(size: int, batched: Any, a: Operands, *, rule: Rule) -> Results:
    return attention_batch.mapped(attention_p, size, batched[0], a, rule)


attention_p: Operation[Results] = Operation(
    "flash_attn", result=_result, plain=attention_plain.attend, native=_native_call, batch=_batch
)
