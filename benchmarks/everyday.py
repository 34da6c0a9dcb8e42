"""A Llama decoder in everyday JAX under `fuse`, beside the built-in model; and an eager call."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxggml as jg
from jaxggml.testing import random_weights

Weights = Mapping[str, Any]


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon) * gain).astype(x.dtype)


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = x[..., 0::2], x[..., 1::2]
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return turned.reshape(x.shape).astype(x.dtype)


def decode(
    metadata: Mapping[str, Any], dtype: Any, w: Weights, tokens: jax.Array, state: Any
) -> tuple[jax.Array, Any]:
    """The logits after `tokens[B, 1]`. The only jaxggml operations are the lookup and attention."""
    (caches, position), new_caches = state, []
    norm = functools.partial(rms_norm, epsilon=metadata["llama.attention.layer_norm_rms_epsilon"])
    size = caches[0][0].shape[-1]
    angles = position * metadata["llama.rope.freq_base"] ** (-jnp.arange(0, size, 2) / size)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    x = jg.get_rows(w["token_embd.weight"], tokens, dtype=dtype)
    for i, (keys, values) in enumerate(caches):
        layer = {name.split(".")[2]: w[name] for name in w if name.startswith(f"blk.{i}.")}
        h = norm(x, layer["attn_norm"])
        q, k, v = ((h @ layer[f"attn_{n}"].T).reshape(*tokens.shape, -1, size) for n in "qkv")
        corner = 0, position, 0, 0
        keys = lax.dynamic_update_slice(keys, rope(k, cos, sin).astype(keys.dtype), corner)
        values = lax.dynamic_update_slice(values, v.astype(values.dtype), corner)
        attended = jg.flash_attn(rope(q, cos, sin), keys, values, q_offset=position, is_causal=True)
        x = x + attended.reshape(*tokens.shape, -1) @ layer["attn_output"].T
        h = norm(x, layer["ffn_norm"])
        hidden = jax.nn.silu(h @ layer["ffn_gate"].T) * (h @ layer["ffn_up"].T)
        x = x + hidden @ layer["ffn_down"].T
        new_caches.append((keys, values))
    output = w.get("output.weight", w["token_embd.weight"])
    return (norm(x, w["output_norm.weight"]) @ output.T)[:, 0], (new_caches, position + 1)


def tokens_per_second(
    step: Callable[..., Any], weights: Any, empty: Callable[[], Any], sequences: int, tokens: int
) -> float:
    """Of greedy decoding with `step(weights, tokens, state)`: the median of three runs."""
    leaves, tree = jax.tree.flatten(weights)

    @functools.partial(jax.jit, donate_argnums=2)
    def advance(leaves: list[jax.Array], last: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        logits, state = step(jax.tree.unflatten(tree, leaves), last, state)
        return logits.argmax(-1, keepdims=True), state

    def run() -> float:
        last, state = jax.block_until_ready((jnp.ones((sequences, 1), jnp.int32), empty()))
        start = time.perf_counter()
        for _ in range(tokens):
            last, state = advance(leaves, last, state)
        last.block_until_ready()
        return sequences * tokens / (time.perf_counter() - start)

    run()
    return statistics.median(run() for _ in range(3))


def print_decoding(path: Path, batches: list[int], tokens: int, dtypes: list[str]) -> None:
    file, (model, _) = jg.open_gguf(path), jg.models.load(path)
    weights, config = dict(file), model.config
    print("| Decoder | Sequences | Tokens/s | Of the built-in model |\n|---|--:|--:|--:|")
    for sequences in batches:

        def empty(sequences: int = sequences) -> Any:
            shape = sequences, tokens, config.kv_heads, config.head_size
            layers = range(config.layers)
            return [tuple(jnp.zeros(shape, jnp.float16) for _ in "kv") for _ in layers], jnp.int32(
                0
            )

        cache = functools.partial(model.cache, sequences, tokens)
        own = tokens_per_second(lambda m, *rest: m(*rest), model, cache, sequences, tokens)
        print(f"| Built in | {sequences} | {own:,.1f} | |", flush=True)
        for dtype in dtypes:
            step = jg.fuse(functools.partial(decode, file.metadata, dtype))
            speed = tokens_per_second(step, weights, empty, sequences, tokens)
            print(f"| Everyday JAX, {dtype} | {sequences} | {speed:,.1f} | {speed / own:.2f} |")


def print_eager(calls: int = 2000) -> None:
    """The products are small, so that the time is that of the call."""
    w, floats = random_weights("Q4_K", (256, 256)), random_weights("F32", (256, 256))
    x = random_weights("F32", (1, 256))
    cases = {
        "jnp.dot(x, w)": lambda: jnp.dot(x, floats),
        "jg.mul_mat(w, x)": lambda: jg.mul_mat(w, x),
        "x @ w.T": lambda: x @ w.T,
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(calls):
        for name, call in cases.items():
            start = time.perf_counter()
            call().block_until_ready()
            times[name].append(1e6 * (time.perf_counter() - start))
    medians = {name: statistics.median(own) for name, own in times.items()}
    print("| Eager call | µs | Over jnp.dot |\n|---|--:|--:|")
    for name, median in medians.items():
        print(f"| `{name}` | {median:.1f} | {median / medians['jnp.dot(x, w)']:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a Llama file; without it, eager calls")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    if arguments.model is None:
        print_eager()
    else:
        print_decoding(arguments.model, arguments.sequences, arguments.tokens, arguments.dtype)


if __name__ == "__main__":
    main()
