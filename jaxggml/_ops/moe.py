"""`moe`: a whole block of gated experts."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import dispatch, operands, product
from jaxggml._ops.dispatch import Method
from jaxggml._ops.glu import Glu
from jaxggml._ops.mul_mat import mul_mat_p
from jaxggml._ops.mul_mat_id import batch_routed, halves_are_aligned, mul_mat_id_p
from jaxggml._ops.operands import Stack, Weights
from jaxggml._ops.primitive import Kernels, Operation, workspace
from jaxggml._ops.product import Fused, Options, PrecisionLike
from jaxggml._sharding import rules, sharded

_OP = "moe"
_FLOAT32 = jnp.dtype(jnp.float32)


class _Mlp(NamedTuple):
    hidden: Fused
    down: Fused

    def as_shared(self, x: jax.Array, options: Options) -> jax.Array:
        """The float32 output of a shared expert, for x `[T, D]`."""
        gated = Options(options.glu, options.exact, _FLOAT32)
        hidden = mul_mat_p(operands.for_kernels(x)[None], *self.hidden.stacks(), options=gated)
        return mul_mat_p(hidden, *self.down.stacks(), options=gated)[0]


class _Tokens(NamedTuple):
    x: jax.Array  # [T, 1, D]
    weights: jax.Array  # [T, k]
    addend: jax.Array | None  # [T, D]


def moe(
    x: ArrayLike,
    weights: ArrayLike,
    ids: ArrayLike,
    *,
    down: Weights,
    gate: Weights | None = None,
    up: Weights | None = None,
    gate_up: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    shared_gate: Weights | None = None,
    shared_up: Weights | None = None,
    shared_down: Weights | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """The sum over each token's experts of `weight * (down·glu(gate·x, up·x) + down_bias)`.

    Each matrix may have its own format. The remaining keywords are those of `mul_mat`.

    Args:
        x: Activations `[*T, D]`.
        weights: `[*T, k]`, as `route` gives them.
        ids: `[*T, k]`. One outside `[0, E)` adds nothing.
        down: `[E, D, F]`, with `down_bias` `[E, D]`.
        gate: `[E, F, D]`, with `gate_bias` `[E, F]`.
        up: Likewise.
        gate_up: `[E, 2F, D]` in place of those two, the gate's rows first, with `gate_up_bias`.
        shared_gate: `[S, D]`. With `shared_up` `[S, D]` and `shared_down` `[D, S]`, it makes an
            expert that every token takes, with a weight of 1.

    Returns:
        `[*T, D]`.
    """
    x, weights = operands.as_floats(_OP, "x", x), operands.as_floats(_OP, "weights", weights)
    ids = operands.as_ids(_OP, ids)
    if 0 in (x.ndim, ids.ndim) or weights.shape != ids.shape or x.shape[:-1] != ids.shape[:-1]:
        raise ValueError(
            f"{_OP}: x, weights and ids must be [*T, D], [*T, k] and [*T, k], got {x.shape}, "
            f"{weights.shape} and {ids.shape}"
        )

    if gate_up is None and gate_up_bias is None and gate is not None and up is not None:
        hidden = Fused.parse(_OP, up, up_bias, gate, gate_bias, name="up")
    elif gate_up is not None and all(v is None for v in (gate, up, gate_bias, up_bias)):
        hidden = Fused.parse(_OP, gate_up, gate_up_bias, name="gate_up")
    else:
        raise ValueError(f"{_OP}: pass either gate and up, or gate_up, each with its own bias")
    routed = _Mlp(hidden, Fused.parse(_OP, down, down_bias, name="down"))
    _check_widths(routed, x.shape[-1], rank=3)

    shared = None
    if shared_gate is not None and shared_up is not None and shared_down is not None:
        shared = _Mlp(
            Fused.parse(_OP, shared_up, gate=shared_gate, name="shared_up"),
            Fused.parse(_OP, shared_down, name="shared_down"),
        )
        _check_widths(shared, x.shape[-1], rank=2)
    elif any(w is not None for w in (shared_gate, shared_up, shared_down)):
        raise ValueError(f"{_OP}: a shared expert needs shared_gate, shared_up and shared_down")

    options = Options(
        Glu.parse(_OP, glu, alpha=glu_alpha, limit=glu_limit),
        product.is_exact(_OP, precision),
        operands.result_dtype(_OP, x, preferred_element_type),
        merged=gate_up is not None,
    )
    y: jax.Array = _moe(x, weights, ids, routed, shared, options)
    return y


def _check_widths(mlp: _Mlp, width: int, rank: int) -> None:
    prefix, layout = ("", "[E, D, F]") if rank == 3 else ("shared_", "[D, S]")
    down = mlp.down.w.shape
    if len(down) != rank or down[-2] != width:
        raise ValueError(f"{_OP}: {prefix}down must be {layout} with D = {width}, got {down}")
    name, halves = ("gate_up", 2) if mlp.hidden.gate is None else (f"{prefix}up", 1)
    expected = (*down[:-2], halves * down[-1], width)
    if mlp.hidden.w.shape != expected:
        raise ValueError(
            f"{_OP}: for {prefix}down of shape {down}, {name} must have shape {expected}, "
            f"got {mlp.hidden.w.shape}"
        )


@functools.partial(jax.jit, static_argnums=5, inline=True)
@sharded(rules.moe)
def _moe(
    x: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    routed: _Mlp,
    shared: _Mlp | None,
    options: Options,
) -> jax.Array:
    count, width, used = math.prod(x.shape[:-1]), x.shape[-1], ids.shape[-1]
    flat, kernel_options = product.for_kernels(x.reshape(count, width), options)
    addend = None if shared is None else shared.as_shared(flat, options)
    tokens = _Tokens(flat[:, None], operands.for_kernels(weights.reshape(count, used)), addend)
    stacks = *routed.hidden.stacks(), routed.down.stacks()[0]
    y = moe_p(tokens, ids.reshape(count, used), *stacks, options=kernel_options)
    return y.reshape(x.shape).astype(options.dtype)


def _result(tokens: _Tokens, *others: Any, options: Options) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((tokens.x.shape[0], tokens.x.shape[2]), options.dtype)


def in_steps(
    tokens: _Tokens, ids: jax.Array, up: Stack, gate: Stack | None, down: Stack, options: Options
) -> jax.Array:
    wide = dataclasses.replace(options, dtype=_FLOAT32)
    hidden = mul_mat_id_p(tokens.x, ids, up, gate, options=wide)
    outputs = mul_mat_id_p(hidden, ids, down, None, options=dataclasses.replace(wide, merged=False))
    weights = jnp.where((ids >= 0) & (ids < down.shape[0]), tokens.weights, 0)
    y = (weights[..., None] * outputs).sum(1)
    return (y if tokens.addend is None else y + tokens.addend).astype(options.dtype)


def _native(
    kernels: Kernels,
    tokens: _Tokens,
    ids: jax.Array,
    up: Stack,
    gate: Stack | None,
    down: Stack,
    options: Options,
) -> jax.Array:
    on_cuda, method = kernels.platform == "cuda", Method.MATVEC
    if on_cuda:
        method = dispatch.routed_method(ids.shape, up, gate, options.exact)
    fits = not options.merged or halves_are_aligned(up)
    if method is Method.DENSE or not fits:
        return in_steps(tokens, ids, up, gate, down, options)

    tensor_cores = method is Method.TENSOR_CORES
    width, hidden_width = down.shape[1:]
    # The tensor cores take bfloat16 anyway.
    hidden_dtype = jnp.bfloat16 if tensor_cores else jnp.float32
    outputs_dtype = hidden_dtype if options.dtype == jnp.bfloat16 else jnp.float32
    hidden = jax.ShapeDtypeStruct((*ids.shape, hidden_width), hidden_dtype)
    outputs = jax.ShapeDtypeStruct((*ids.shape, width), outputs_dtype)
    scratch = 0
    if on_cuda:
        scratch = jax.core.max_dim(
            product.workspace_bytes(hidden, up, gate, tensor_cores, routed=True),
            product.workspace_bytes(outputs, down, None, tensor_cores, routed=True),
        )
    results: list[jax.Array] = kernels.call(
        _OP,
        [hidden, workspace(scratch), outputs, _result(tokens, options=options)],
        *jax.tree.leaves((tokens.x, ids, up, gate, down, tokens.weights, tokens.addend)),
        **product.attributes(up, gate, options),
        tensor_cores=tensor_cores,
        addend=tokens.addend is not None,
        down_type=down.qtype,
        down_parts=down.parts(),
    )
    return results[-1]


def _batch(size: int, batched: Any, *arguments: Any, options: Options) -> jax.Array:
    return batch_routed(functools.partial(moe_p, options=options), size, batched, *arguments)


# Takes the tokens, ids `[T, k]` and the stacks of up, the gate and down, and gives `[T, D]`.
moe_p: Operation[jax.Array] = Operation(
    _OP, result=_result, plain=in_steps, native=_native, batch=_batch
)
