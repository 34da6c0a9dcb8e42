"""`mul_mat_id`: each token times the experts chosen for it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import dispatch, operands, product
from jaxggml._ops.by_expert import by_expert
from jaxggml._ops.dispatch import Method
from jaxggml._ops.glu import Glu
from jaxggml._ops.operands import Stack, Weights
from jaxggml._ops.primitive import Kernels, Operation, map_batch, merge_batch, with_batch
from jaxggml._ops.product import Fused, Options, PrecisionLike
from jaxggml._sharding import rules, sharded


def mul_mat_id(
    w: Weights,
    x: ArrayLike,
    ids: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`mul_mat` of each token with each of its k experts. The keywords are those of `mul_mat`.

    Args:
        w: Experts `[E, N, K]`. Biases are `[E, N]`.
        x: Activations `[*T, K]` or `[*T, 1, K]`, shared by a token's experts, or `[*T, k, K]`.
        ids: The experts, `[*T, k]`. They may repeat. One outside `[0, E)` gives a row of zeros.

    Returns:
        `[*T, k, N]`.
    """
    op = "mul_mat_id"
    fused, x = Fused.parse(op, w, bias, gate, gate_bias), operands.as_floats(op, "x", x)
    ids = operands.as_ids(op, ids)
    _check_shapes(fused.w.shape, x.shape, ids.shape)
    unit = Glu.parse(op, glu, alpha=glu_alpha, limit=glu_limit)
    options = product.parse_options(op, fused, x, unit, precision, preferred_element_type)
    y: jax.Array = _mul_mat_id(fused, x, ids, options)
    return y


def _check_shapes(w: tuple[int, ...], x: tuple[int, ...], ids: tuple[int, ...]) -> None:
    if len(w) != 3:
        raise ValueError(f"mul_mat_id: w must be [experts, N, K], got shape {w}")
    if not ids:
        raise ValueError("mul_mat_id: ids must be [*tokens, k], got a scalar")
    allowed = dict.fromkeys([(*ids[:-1], w[2]), (*ids[:-1], 1, w[2]), (*ids, w[2])])
    if x not in allowed:
        raise ValueError(
            f"mul_mat_id: for w of shape {w} and ids of {ids}, x must have shape "
            f"{' or '.join(map(str, allowed))}, got {x}"
        )


@functools.partial(jax.jit, static_argnums=3, inline=True)
@sharded(rules.mul_mat_id)
def _mul_mat_id(fused: Fused, x: jax.Array, ids: jax.Array, options: Options) -> jax.Array:
    tokens, inputs = math.prod(ids.shape[:-1]), x.shape[-2] if x.ndim > ids.ndim else 1
    x, kernel_options = product.for_kernels(x.reshape(tokens, inputs, x.shape[-1]), options)
    y = mul_mat_id_p(x, ids.reshape(tokens, ids.shape[-1]), *fused.stacks(), options=kernel_options)
    return y.reshape(*ids.shape, y.shape[-1]).astype(options.dtype)


def _result(
    x: jax.Array, ids: jax.Array, up: Stack, gate: Stack | None, options: Options
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*ids.shape, up.shape[1] >> options.merged), options.dtype)


def halves_are_aligned(merged: Stack) -> bool:
    """Whether the kernels can take the halves as two stacks: on 16 bytes, and on a scale's tile."""
    rows = merged.shape[1] // 2
    tiled = merged.scale is not None and merged.scale.shape[1:] not in ((1, 1), (2 * rows, 1))
    return rows % (128 if tiled else 16) == 0


def _glu_afterwards(x: jax.Array, ids: jax.Array, merged: Stack, options: Options) -> jax.Array:
    whole = dataclasses.replace(options, dtype=jnp.dtype(jnp.float32), merged=False)
    gate, up = jnp.split(mul_mat_id_p(x, ids, merged, None, options=whole), 2, axis=2)
    return options.glu(gate, up).astype(options.dtype)


def _plain(
    x: jax.Array, ids: jax.Array, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    if options.merged:
        return _glu_afterwards(x, ids, up, options)
    if up.shape[0] == 0:
        return jnp.zeros((*ids.shape, up.shape[1]), options.dtype)

    def multiply(rows: jax.Array, expert: jax.Array) -> jax.Array:
        chosen = jax.tree.map(lambda s: jax.lax.dynamic_slice_in_dim(s, expert, 1), (up, gate))
        return product.dense_product(rows[None], chosen[0], chosen[1], options)[0]

    return by_expert(multiply, x, ids, up.shape[0])


def _native(
    kernels: Kernels, x: jax.Array, ids: jax.Array, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    method = Method.MATVEC  # On CPU the handler chooses its kernel.
    if kernels.platform == "cuda":
        method = dispatch.routed_method(ids.shape, up, gate, options.exact)
    if method is Method.DENSE or (options.merged and not halves_are_aligned(up)):
        return _plain(x, ids, up, gate, options)
    return product.call_kernel(
        kernels,
        "mul_mat_id",
        _result(x, ids, up, gate, options),
        [x, ids],
        up,
        gate,
        options,
        tensor_cores=method is Method.TENSOR_CORES,
        routed=True,
    )


def batch_routed(
    multiply: Callable[..., jax.Array],
    size: int,
    batched: Any,
    tokens: Any,
    ids: jax.Array,
    *stacks: Any,
) -> jax.Array:
    """The batching rule of `multiply(tokens, ids, *stacks)`: more tokens, perhaps more experts."""
    if any(jax.tree.leaves(batched[2:])):
        whole = product.batched_stacks(size, batched[2:], stacks)
        if whole is None:
            return map_batch(multiply, batched, (tokens, ids, *stacks))
        tokens, ids = with_batch(size, batched[:2], (tokens, ids))
        ids, stacks = operands.offset_ids(ids, whole[0].data.shape[1]), merge_batch(whole)
    else:
        tokens, ids = with_batch(size, batched[:2], (tokens, ids))
    y = multiply(*merge_batch((tokens, ids)), *stacks)
    return y.reshape(*ids.shape[:2], *y.shape[1:])


def _batch(size: int, batched: Any, *arguments: Any, options: Options) -> jax.Array:
    return batch_routed(functools.partial(mul_mat_id_p, options=options), size, batched, *arguments)


# Takes x `[T, 1 or k, K]`, ids `[T, k]` and stacks `[E, N, K]`, and gives `[T, k, N]`.
mul_mat_id_p = Operation("mul_mat_id", result=_result, plain=_plain, native=_native, batch=_batch)
