"""A gated MLP in FP8, with a scale per 128x128 tile of weights, as in DeepSeek's checkpoints."""

import jax
import jax.numpy as jnp

import jaxggml as jg


def to_fp8(dense):
    """What a checkpoint holds: `weight` and `weight_scale_inv`."""
    n, k = dense.shape
    tiles = dense.reshape(n // 128, 128, k // 128, 128)
    scale = jnp.abs(tiles).max((1, 3), keepdims=True) / 448
    return (tiles / scale).astype(jnp.float8_e4m3fn).reshape(n, k), scale[:, 0, :, 0]


@jax.jit
def mlp(layer, x):
    (gate, gate_scale), (up, up_scale), (down, down_scale) = layer
    # Each call rounds its activations to FP8, with a scale for each token.
    hidden = jg.fp8_matmul(up, x, w_scale=up_scale, gate=gate, gate_scale=gate_scale)
    return jg.fp8_matmul(down, hidden, w_scale=down_scale)


keys = jax.random.split(jax.random.key(0), 4)
gate, up = (jax.random.normal(key, (1024, 512)) / 512**0.5 for key in keys[:2])
down = jax.random.normal(keys[2], (512, 1024)) / 1024**0.5
x = jax.random.normal(keys[3], (64, 512), jnp.bfloat16)

y = mlp([to_fp8(w) for w in (gate, up, down)], x)
expected = (jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T
print(f"error from FP8: {jnp.linalg.norm(y - expected) / jnp.linalg.norm(expected):.3f}")
