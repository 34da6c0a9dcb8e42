"""Quantizing by search. Only the CPU has the kernels, so other platforms call back to the host."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml import _native
from jaxggml._ops.primitive import Kernels, Operation, with_batch
from jaxggml._qtype import QType


def search(x: jax.Array, importance: jax.Array | None, qtype: QType) -> jax.Array:
    """The blocks for `x[..., N, K]`, with an importance that broadcasts to `[..., 1, K]`."""
    if importance is not None and x.ndim > 2:
        importance = jnp.broadcast_to(importance, (*x.shape[:-2], 1, x.shape[-1]))
    return search_p(x, importance, qtype=qtype)


def blocks_type(x: Any, *others: Any, qtype: QType) -> jax.ShapeDtypeStruct:
    """Of the blocks that hold `x`."""
    return jax.ShapeDtypeStruct((*x.shape[:-1], qtype.row_bytes(x.shape[-1])), jnp.uint8)


def _on_host(x: jax.Array, importance: jax.Array | None, *, qtype: QType) -> Any:
    run, result = _native.host_search(), blocks_type(x, qtype=qtype)

    def callback(*operands: Any) -> NDArray[np.uint8]:
        out = np.empty(result.shape, np.uint8)
        matrices = (np.asarray(a, np.float32).reshape(-1, a.shape[-1]) for a in operands)
        run(int(qtype), out.reshape(-1, out.shape[-1]), *matrices)
        return out

    return jax.pure_callback(callback, result, *jax.tree.leaves((x, importance)))


def _kernel(kernels: Kernels, x: jax.Array, importance: jax.Array | None, *, qtype: QType) -> Any:
    if kernels.platform != "cpu":
        return _on_host(x, importance, qtype=qtype)
    # Not through `kernels` itself: under `fuse`, that would make it a step of a sequence.
    alone, result = Kernels(kernels.platform, kernels.path), blocks_type(x, qtype=qtype)
    return alone.call("search", result, *jax.tree.leaves((x, importance)), type=qtype)


def _batch(size: int, batched: Any, *operands: Any, qtype: QType) -> jax.Array:
    return search_p(*with_batch(size, batched, operands), qtype=qtype)


search_p = Operation("search", result=blocks_type, plain=_on_host, native=_kernel, batch=_batch)
