"""Decoder layers as a user would write them in `jax.numpy`, and their weights."""

import jax
import jax.numpy as jnp
from cases import normal
from jax import lax

import jaxggml as jg
from jaxggml.testing import random_weights

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN = 64, 4, 2, 32, 128


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def rope(x, positions, base=1e4):
    angles = positions[..., None, None] * base ** (-jnp.arange(0, HEAD, 2) / HEAD)
    angles = jnp.concatenate([angles, angles], -1)
    a, b = jnp.split(x, 2, -1)
    return (x * jnp.cos(angles) + jnp.concatenate([-b, a], -1) * jnp.sin(angles)).astype(x.dtype)


def layer(w, x, cache, position, gemma=False, window=None):
    """Llama's or, with more norms and another GLU, Gemma 3's."""

    def norm(x, name):
        return rms_norm(x, 1 + w[name] if gemma else w[name])

    h, positions = norm(x, "attn_norm"), position + jnp.arange(x.shape[1])
    q, k, v = ((h @ w[name].T).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    if gemma:
        q, k = norm(q, "q_norm") * HEAD**-0.5, norm(k, "k_norm")
    q, k = (rope(each, positions, 1e4 if window else 1e6) for each in (q, k))
    keys, values = (
        lax.dynamic_update_slice(old, new.astype(old.dtype), (0, position, 0, 0))
        for old, new in zip(cache, (k, v), strict=True)
    )
    options = {"q_offset": position, "is_causal": True, "local_window_size": window}
    y = jg.flash_attn(q, keys, values, **options).reshape(*x.shape[:2], -1) @ w["o"].T
    x = x + (norm(y, "post_attn_norm") if gemma else y)
    h = norm(x, "ffn_norm")
    y = ((jax.nn.gelu if gemma else jax.nn.silu)(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
    return x + (norm(y, "post_ffn_norm") if gemma else y), (keys, values)


def decoder(layers, x, caches, position, gemma=False):
    new = []
    for i, (w, cache) in enumerate(zip(layers, caches, strict=True)):
        x, cache = layer(w, x, cache, position, gemma, window=3 if gemma and i < 3 else None)
        new.append(cache)
    return x, new


def layer_weights(seed):
    shapes = {
        "q": (HEADS * HEAD, WIDTH),
        "k": (KV_HEADS * HEAD, WIDTH),
        "v": (KV_HEADS * HEAD, WIDTH),
    }
    shapes |= {"o": (WIDTH, HEADS * HEAD), "gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH)}
    w = {
        name: random_weights("Q8_0", shape, seed=10 * seed + i, rms=0.5 * shape[1] ** -0.5)
        for i, (name, shape) in enumerate((shapes | {"down": (WIDTH, HIDDEN)}).items())
    }
    sizes = dict.fromkeys(["attn_norm", "ffn_norm", "post_attn_norm", "post_ffn_norm"], WIDTH)
    sizes |= {"q_norm": HEAD, "k_norm": HEAD}
    return w | {name: 0.5 + normal(n, seed + i) / 8 for i, (name, n) in enumerate(sizes.items())}


def operands(layers, batch=1, tokens=1, dtype="float32"):
    """For `decoder`."""
    shape = batch, tokens + 7, KV_HEADS, HEAD
    caches = [(normal(shape, i, "float16"), normal(shape, i + 9, "float16")) for i in range(layers)]
    x = jnp.asarray(normal((batch, tokens, WIDTH)), dtype)
    return [layer_weights(i) for i in range(layers)], x, caches, jnp.int32(5)
