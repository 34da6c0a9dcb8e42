"""A quantized matvec under jax.jit, on weights that go through a GGUF file."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxggml as jg

weight_key, x_key = jax.random.split(jax.random.key(0))
dense = jax.random.normal(weight_key, (1024, 2048))
x = jax.random.normal(x_key, (2048,))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "weights.gguf")
    jg.save_gguf(path, {"blk.0.ffn_up.weight": jg.quantize(dense, "Q4_0")}, {})
    w = jg.open_gguf(path)["blk.0.ffn_up.weight"]

    # Pass weights as arguments: jit would bake closed-over arrays into the program.
    y = jax.jit(lambda w, x: x @ w.T)(w, x)

    print(f"{w}: {w.nbytes / dense.nbytes:.0%} of float32's bytes")
    print(f"error from quantization: {jnp.linalg.norm(y - dense @ x) / jnp.linalg.norm(y):.3f}")
