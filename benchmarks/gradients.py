"""A Q4_K layer's forward pass at 512 tokens, alone and with its backward pass, in microseconds."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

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


def main() -> None:
    print(describe_card())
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


if __name__ == "__main__":
    main()
