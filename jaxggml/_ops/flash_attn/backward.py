"""The tangent of `flash_attn` as a primitive, whose transpose has a kernel on CUDA.

A custom VJP would be shorter, but would forfeit forward mode. Both operations here take the
forward pass's results only as hints. Their forms in plain JAX are right without them, so JAX can
differentiate those again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives, stack, symbolic
from jaxggml._core.fields import FLOAT32S, FLOATS, Result, operand
from jaxggml._core.native import Target
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.flash_attn.derivative import attend_again

_MOST_COLUMNS = 256  # As in ffi/cuda/attention/backward/pass.h.


def suits_kernel(a: Attention) -> bool:
    """Whether the backward kernel takes such a call."""
    if a.v is None or a.page_table is not None or a.bias is not None or a.max_bias or a.exact:
        return False
    return max(a.q.shape[-1], a.value_size) <= _MOST_COLUMNS and all(
        stack.is_kernel_float(cache.data.dtype) and cache.scale is None for cache in (a.k, a.v)
    )


def tangents_of(a: Attention, tangents: Any, out: jax.Array, logsumexp: jax.Array) -> Results:
    """Those of both results, for a call that `suits_kernel`."""
    moving = {"d_q": tangents.q, "d_k": tangents.k.data, "d_v": tangents.v.data}
    terms = []
    if any(slope is not None for slope in moving.values()):
        linear = FlashAttnTangent(**a.fields_of(Attention), out=out, logsumexp=logsumexp, **moving)
        terms.append(linear.bind())
    if a.sinks is not None and tangents.sinks is not None:
        # A sink only takes weight from the positions.
        base = jnp.where(logsumexp == -jnp.inf, 0, logsumexp)
        slope = jnp.exp(a.sinks[:, None] - base) * tangents.sinks[:, None].astype(jnp.float32)
        terms.append(((-slope[..., None] * out.astype(jnp.float32)).astype(out.dtype), slope))
    total: Results = functools.reduce(functools.partial(jax.tree.map, jnp.add), terms)
    return total


class _AfterAttention(Attention):
    out: jax.Array = operand(FLOATS, "rows T heads value_size", activation=True)
    logsumexp: jax.Array = operand(FLOAT32S, "rows T heads", activation=True)

    widens_operands = False

    def local(self) -> Any:
        return self.bind()

    def batch_choices(self, size: int) -> tuple[str, ...]:
        # Copies of a query head would add up their gradients for the keys.
        return tuple(choice for choice in super().batch_choices(size) if choice == "B")

    def inputs(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        assert self.v is not None
        return self.q, self.k.data, self.v.data

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> Results:
        given: dict[str, Any] = {"q": q, "k": stack.Stack.of(k), "v": stack.Stack.of(v)}
        return attend_again(self.logsumexp, Attention(**self.fields_of(Attention) | given))


class FlashAttnTangent(_AfterAttention):
    """Linear in the tangents of the queries, keys and values, of which any may be left out."""

    name = "flash_attn_tangent"

    d_q: jax.Array | None = operand(FLOATS, "rows T heads D", default=None)
    d_k: jax.Array | None = operand(FLOATS, "pages page kv_heads D", default=None)
    d_v: jax.Array | None = operand(FLOATS, "pages page kv_heads value_size", default=None)

    d_out = Result(FLOATS, "rows T heads value_size")
    d_logsumexp = Result(FLOAT32S, "rows T heads")

    def plain(self) -> Results:
        slopes = derivatives.push(self.attend, self.inputs(), (self.d_q, self.d_k, self.d_v))[1]
        pairs = zip(slopes, (self.out, self.logsumexp), strict=True)
        d_out, d_logsumexp = (jnp.zeros_like(y) if slope is None else slope for slope, y in pairs)
        return d_out, d_logsumexp

    def cotangents(self, of_results: Sequence[jax.Array | None]) -> list[jax.Array | None]:
        d_out, d_logsumexp = of_results
        backward = FlashAttnBackward(
            **self.fields_of(Attention),
            out=self.out,
            logsumexp=self.logsumexp,
            d_out=jnp.zeros_like(self.out) if d_out is None else d_out,
            d_logsumexp=d_logsumexp,
        )
        return derivatives.of_last_operands(self, (self.d_q, self.d_k, self.d_v), backward.bind())


class FlashAttnBackward(_AfterAttention):
    name = "flash_attn_backward"

    d_out: jax.Array = operand(FLOATS, "rows T heads value_size", activation=True)
    d_logsumexp: jax.Array | None = operand(FLOAT32S, "rows T heads", activation=True, default=None)

    dq = Result(FLOATS, "rows T heads D", dtype="q")
    dk = Result(FLOATS, "pages page kv_heads D", dtype="key_data")
    dv = Result(FLOATS, "pages page kv_heads value_size", dtype="value_data")

    kernels = ("cuda",)
    needs_workspace = True

    @property
    def key_data(self) -> jax.Array:
        return self.inputs()[1]

    @property
    def value_data(self) -> jax.Array:
        return self.inputs()[2]

    def for_kernel(self, target: Target) -> Self | None:
        has_no_sequences = self.query_starts is not None and self.query_starts.shape == (1,)
        return None if has_no_sequences or symbolic.is_symbolic(self.k.shape[0]) else self

    def plain(self) -> Any:
        d_logsumexp = self.d_logsumexp
        d_logsumexp = jnp.zeros_like(self.logsumexp) if d_logsumexp is None else d_logsumexp
        return jax.vjp(self.attend, *self.inputs())[1]((self.d_out, d_logsumexp))
