"""A decode loop over a Q8_0 cache: each step writes one token in place, and attends to the rest."""

import functools

import jax
import jax.numpy as jnp

import jaxggml as jg

SEQUENCES, CAPACITY, HEADS, KV_HEADS, HEAD_SIZE = 2, 4096, 8, 2, 64
PROMPT, STEPS = 100, 20


@functools.partial(jax.jit, donate_argnums=0)  # Without donation, each call copies the cache.
def attend(cache, lengths, q, k, v):
    """Appends the tokens `[B, T, ...]` to sequences that hold `lengths[B]` already."""
    positions = lengths[:, None] + jnp.arange(q.shape[1])
    keys = jg.set_rows(cache[0], positions, k, axis=1)
    values = jg.set_rows(cache[1], positions, v, axis=1)
    # Causal queries never read past their own position, so the empty rest costs nothing.
    out = jg.flash_attn(q, keys, values, q_offset=lengths, is_causal=True)
    return (keys, values), lengths + q.shape[1], out


q, k, v = (
    jax.random.normal(jax.random.key(seed), (SEQUENCES, PROMPT + STEPS, heads, HEAD_SIZE))
    for seed, heads in enumerate((HEADS, KV_HEADS, KV_HEADS))
)
cache = tuple(jg.empty_cache((SEQUENCES, CAPACITY, KV_HEADS, HEAD_SIZE), "Q8_0") for _ in "kv")
lengths, outputs = jnp.zeros(SEQUENCES, jnp.int32), []
for tokens in [slice(PROMPT), *(slice(t, t + 1) for t in range(PROMPT, PROMPT + STEPS))]:
    cache, lengths, out = attend(cache, lengths, q[:, tokens], k[:, tokens], v[:, tokens])
    outputs.append(out)

y, exact = jnp.concatenate(outputs, 1), jax.nn.dot_product_attention(q, k, v, is_causal=True)
print(f"{cache[0]} holds {lengths} tokens")
print(f"error from quantization: {jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact):.4f}")
