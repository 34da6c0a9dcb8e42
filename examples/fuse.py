"""A transformer block's MLP and the router after it, as one native call."""

import re

import jax
import jax.numpy as jnp

import jaxggml as jg

WIDTH, HIDDEN, EXPERTS, USED = 256, 512, 16, 2


@jg.fuse
def mlp_and_router(params, x):
    # The norms and the sum merge into the products beside them.
    hidden = jg.mul_mat(params["up"], jg.rms_norm(x, params["norm"]), gate=params["gate"])
    x = x + jg.mul_mat(params["down"], hidden)
    logits = jg.mul_mat(params["router"], jg.rms_norm(x), precision="highest")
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

text = jax.jit(mlp_and_router).lower(quantized, x).as_text()
for name, rest in re.findall(r"custom_call @jaxggml_(\w+)(.*)", text):
    print(name, re.findall(r'name = "(\w+)"', rest))

(y, (_, ids)), (exact, _) = mlp_and_router(quantized, x), mlp_and_router(dense, x)
print(f"experts: {ids[0]}")
print(f"error from quantization: {jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact):.3f}")
