"""Forward passes alone and with their backward passes, in microseconds."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from benchmarks.cases import Case
from benchmarks.chain import Chain
from benchmarks.tables import describe_card, print_header
from jaxggml.testing import assert_nmse

LAYERS = [Case(jg.QType.Q4_K, n, k, tokens=512) for n, k in [(14336, 4096), (4096, 14336)]]
DTYPES = ["bfloat16", "float32"]
_HEAD_SIZES = [64, 128, 256]
# Leaves the GEMM to cuBLAS, which spares XLA minutes of tuning.
_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def forward(w: jg.QuantizedArray, x: jax.Array) -> jax.Array:
    return x @ w.T


def both_passes(w: jg.QuantizedArray, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, pull = jax.vjp(lambda x: forward(w, x), x)
    return y, pull(y)[0]  # As in training, the backward pass has to wait for the result.


def _check(w: jg.QuantizedArray, x: jax.Array) -> None:
    y, dx = jax.device_get(jax.jit(both_passes, compiler_options=_OPTIONS)(w, x))
    assert_nmse(dx[:2], y[:2].astype(np.float32) @ jax.device_get(w.dequantize()), 2e-4)


def _products() -> None:
    rows = {}
    for layer in LAYERS:
        weights = [jg.QuantizedArray(data, layer.qtype) for data in layer.weights()]
        for dtype in DTYPES:
            x = jnp.asarray(layer.x().astype(jnp.dtype(dtype)))
            rows[f"{layer}, {dtype}"] = [(w, x) for w in weights]

    # Everything is compiled first, since timing needs an idle host.
    with ThreadPoolExecutor() as pool:
        checks = [pool.submit(_check, *sets[0]) for sets in rows.values()]
        chains = {
            name: [pool.submit(Chain, f, sets, options=_OPTIONS) for f in (forward, both_passes)]
            for name, sets in rows.items()
        }
    for check in checks:
        check.result()

    print_header(["Forward", "Forward and backward", "Ratio"], title="Layer")
    for name, sets in rows.items():
        alone, both = (chain.result().microseconds(sets) for chain in chains[name])
        print(f"| {name} | {alone:.1f} | {both:.1f} | {both / alone:.2f} |", flush=True)


def _attention_passes(attend: Any, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    out, pull = jax.vjp(functools.partial(attend, is_causal=True), q, k, v)
    return pull(out)


def _attention() -> None:
    """Both passes over 4,096 causal tokens, with 32 query heads on 8 cache heads."""
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    passes = [functools.partial(_attention_passes, f) for f in (jg.flash_attn, cudnn)]
    rng = np.random.default_rng(0)
    print_header(["Ours", "cuDNN", "Ratio"], title="Head size")
    for size in _HEAD_SIZES:
        shapes = [(1, 4096, heads, size) for heads in (32, 8, 8)]
        operands = [jnp.asarray(rng.standard_normal(s, np.float32), jnp.bfloat16) for s in shapes]
        for ours, theirs in zip(*(jax.jit(f)(*operands) for f in passes), strict=True):
            assert_nmse(ours, np.asarray(theirs, np.float32), 2e-4)
        sets = [tuple(map(jnp.copy, operands)) for _ in range(4)]
        own, peer = (Chain(f, sets, rounds=4).microseconds(sets) for f in passes)
        print(f"| {size} | {own:.1f} | {peer:.1f} | {own / peer:.2f} |", flush=True)


def main() -> None:
    print(describe_card())
    _products()
    _attention()


if __name__ == "__main__":
    main()
