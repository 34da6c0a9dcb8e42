"""A transformer block's MLP and the router after it, as one native call."""

import jax
import jax.numpy as jnp

import jaxggml as jg

WIDTH, HIDDEN, EXPERTS, USED = 256, 512, 16, 2


@jg.fuse
def mlp_and_router(params, x):
    # The norms, the GLU and the sum merge into the products beside them.
    h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * params["norm"]
    hidden = jax.nn.silu(h @ params["gate"].T) * (h @ params["up"].T)
    x = x + hidden @ params["down"].T
    logits = jg.rms_norm(x) @ params["router"].T
    return x, jg.route(logits, USED)


shapes = {
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
    "router": (EXPERTS, WIDTH),
}
x_key, *keys = jax.random.split(jax.random.key(0), 1 + len(shapes))
x = jax.random.normal(x_key, (1, WIDTH))
dense = {
    name: jax.random.normal(key, shape) / shape[-1] ** 0.5
    for key, (name, shape) in zip(keys, shapes.items(), strict=True)
}
dense["norm"] = jnp.ones(WIDTH)
quantized = dense | {name: jg.quantize(dense[name], "Q4_0") for name in ("gate", "up", "down")}

print(jg.explain(mlp_and_router, quantized, x))

(y, (_, ids)), (exact, _) = mlp_and_router(quantized, x), mlp_and_router(dense, x)
print(f"experts: {ids[0]}")
print(f"error from quantization: {jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact):.3f}")
