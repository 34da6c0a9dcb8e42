"""The operations of hybrid, latent and paged models, at real sizes, for us and for ggml.

ggml takes float32 activations and a float16 cache, whichever `dtype` ours have.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxggml as jg
from benchmarks.cases import normal
from benchmarks.ggml import Graph

_NEOX, _ROPE_BASE = 2, 10_000  # As `ggml_rope` has them.


@dataclasses.dataclass(frozen=True)
class LayerCase:
    ours: Callable[..., Any]
    operands: tuple[Any, ...]
    theirs: Callable[[Graph], int]  # Adds a call, with its own copy of the operands.
    tokens: int  # Of each sequence.
    has_state: bool = False  # It is then the first operand, and the second result.

    def copies(self, distinct_bytes: float) -> int:
        """How many sets of operands hold that many bytes."""
        return math.ceil(distinct_bytes / sum(x.nbytes for x in jax.tree.leaves(self.operands)))

    def result(self) -> NDArray[np.float32]:
        results = jax.jit(self.ours)(*self.operands)
        return np.asarray(results[0] if self.has_state else results, np.float32).ravel()


def _distinct(count: int, *shape: int) -> NDArray[np.float32]:
    """So many arrays of one shape. A long pool repeats, since drawing gigabytes would be slow."""
    return np.resize(normal(1_000_003), (count, *shape))


def delta_net(dtype: Any, sequences: int, tokens: int) -> LayerCase:
    """As in Qwen3.5 35B-A3B."""
    keys = _distinct(2, sequences, tokens, 16, 128)
    q, k = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    v, state = normal(sequences, tokens, 32, 128), _distinct(sequences, 32, 128, 128)
    g, beta = 1 / (1 + np.exp(normal(2, sequences, tokens, 32))) * np.float32([[[[-0.2]]], [[[1]]]])
    theirs = q, k, v, g[..., None], beta[..., None], np.ascontiguousarray(state.mT)
    return LayerCase(
        lambda state, *operands: jg.gated_delta_net(*operands, state, tiled_heads=True),
        (state, *(x.astype(dtype) for x in (q, k, v)), g, beta),
        lambda graph: graph.call("gated_delta_net", *map(graph.tensor, theirs), 1),
        tokens,
        has_state=True,
    )


def convolution(dtype: Any, sequences: int, tokens: int) -> LayerCase:
    """ggml is given the state and the tokens already joined and transposed, and stores no state."""
    x, state = _distinct(sequences, tokens, 8192), normal(sequences, 3, 8192)
    weight, joined = normal(8192, 4), np.ascontiguousarray(np.concatenate([state, x], 1).mT)
    return LayerCase(
        lambda state, x, weight: jg.ssm_conv(x, weight, state),
        (state, x.astype(dtype), weight),
        lambda graph: graph.call("ssm_conv", graph.tensor(joined), graph.tensor(weight)),
        tokens,
        has_state=True,
    )


def rope(dtype: Any, tokens: int) -> LayerCase:
    """ggml also computes the angles, which a model of ours does once for all its layers."""
    x, positions = _distinct(tokens, 32, 128), np.arange(tokens, dtype=np.int32)
    angles = (positions[:, None] * _ROPE_BASE ** -(np.arange(64) / 64)).astype(np.float32)
    return LayerCase(
        jg.rope,
        (x.astype(dtype), np.cos(angles), np.sin(angles)),
        lambda graph: graph.call("rope", graph.tensor(x), graph.tensor(positions), 128, _NEOX),
        tokens,
    )


@dataclasses.dataclass(frozen=True)
class Heads:
    queries: int
    cached: int
    size: int
    latent_values: int | None = None


def attention(
    dtype: Any,
    heads: Heads,
    sequences: int,
    tokens: int,
    positions: int,
    softcap: float = 0,
    page_size: int | None = None,
    ragged: bool = False,
) -> LayerCase:
    """Causal, for the last tokens of a full cache. ggml's is always contiguous, and not ragged."""
    q, offsets = normal(sequences, tokens, heads.queries, heads.size), positions - tokens
    halves = 1 if heads.latent_values else 2
    cache = _distinct(halves, sequences, positions, heads.cached, heads.size).astype(np.float16)
    ours = cache if dtype == np.float32 else cache.astype(dtype)
    layout: dict[str, Any] = {"q_offset": np.full(sequences, offsets, np.int32)}
    if page_size:
        pages = ours.reshape(halves, -1, page_size, heads.cached, heads.size)
        table = np.random.default_rng(0).permutation(pages.shape[1]).astype(np.int32)
        ours, layout["page_table"] = pages[:, np.argsort(table)], table.reshape(sequences, -1)
    if ragged:
        layout["query_starts"] = tokens * np.arange(sequences + 1, dtype=np.int32)
    queries = q.reshape(-1, *q.shape[2:]) if ragged else q

    def attend(q: jax.Array, k: jax.Array, v: jax.Array | None, layout: dict[str, Any]) -> Any:
        keywords = {"value_size": heads.latent_values, "softcap": softcap, **layout}
        return jg.flash_attn(q, k, v, is_causal=True, **keywords)

    visible = np.tri(tokens, positions, offsets, bool)
    mask = np.tile(np.where(visible, 0, -np.inf).astype(np.float16), (sequences, 1, 1, 1))

    def theirs(graph: Graph) -> int:
        k, v = (*map(graph.tensor, cache), None)[:2]
        if v is None:
            shape, strides = cache.shape[3:0:-1], cache.strides[3:0:-1]
            v = graph.call("view_4d", k, heads.latent_values, *shape, *strides, 0)
        by_head = map(graph.by_head, (graph.tensor(q), k, v))
        constants = heads.size**-0.5, 0, softcap
        return graph.call("flash_attn_ext", *by_head, graph.tensor(mask), *constants)

    return LayerCase(attend, (queries.astype(dtype), *(*ours, None)[:2], layout), theirs, tokens)


def experts(dtype: Any, tokens: int) -> LayerCase:
    """Squared ReLU without a gate, and a weighted shared expert.

    They are in Q8_0, which llama.cpp does not repack for x86 processors.
    """
    count, used, width, hidden = 32, 4, 2048, 512
    shapes = {"up": (count, hidden, width), "down": (count, width, hidden)}
    shapes |= {f"shared_{name}": shape[1:] for name, shape in shapes.items()}
    matrices = {name: _in_blocks(shape) for name, shape in shapes.items()}
    x, weights, shared_weight = normal(tokens, width), normal(tokens, used), normal(tokens, 1)
    ids = np.argsort(normal(tokens, count))[:, :used].astype(np.int32)

    def theirs(graph: Graph) -> int:
        def expert(product: str, prefix: str, x: NDArray[Any], *ids: int) -> int:
            up, down = (
                graph.tensor(matrices[prefix + n].data, jg.QType.Q8_0) for n in ("up", "down")
            )
            h = graph.call(
                "sqr", graph.call("relu", graph.call(product, up, graph.tensor(x), *ids))
            )
            return graph.call(product, down, h, *ids)

        routed = expert("mul_mat_id", "", x[:, None], graph.tensor(ids))
        routed = graph.call("mul", routed, graph.tensor(weights[..., None]))
        shared = graph.call("mul", expert("mul_mat", "shared_", x), graph.tensor(shared_weight))
        row = 4 * width
        strides = used * row, *[tokens * used * row] * 2
        parts = [
            graph.call("view_4d", routed, width, tokens, 1, 1, *strides, i * row)
            for i in range(used)
        ]
        return functools.reduce(functools.partial(graph.call, "add"), parts, shared)

    return LayerCase(
        lambda x, weights, ids, others: jg.moe(x, weights, ids, activation="relu2", **others),
        (x.astype(dtype), weights, ids, matrices | {"shared_weight": shared_weight}),
        theirs,
        tokens,
    )


def _in_blocks(shape: tuple[int, ...]) -> Any:
    return jg.quantize(jnp.asarray(_distinct(*shape)) / math.sqrt(shape[-1]), "Q8_0")
