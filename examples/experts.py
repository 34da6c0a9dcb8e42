"""A mixture-of-experts block under jax.jit: each token goes through 2 of 16 quantized experts."""

import jax
import jax.numpy as jnp

import jaxggml as jg

EXPERTS, USED, WIDTH, HIDDEN = 16, 2, 256, 512


@jax.jit
def expert_block(params, x):
    logits = jg.mul_mat(params["router"], x, precision="highest")
    weights, ids = jg.route(logits, USED)  # Or any routing of your own.
    return jg.moe(x, weights, ids, gate=params["gate"], up=params["up"], down=params["down"])


@jax.jit
def expert_block_by_hand(params, x):
    """The same in steps, to change what an expert does."""
    scores, ids = jax.lax.top_k(jg.mul_mat(params["router"], x, precision="highest"), USED)
    gate, up = (jg.mul_mat_id(params[name], x, ids) for name in ("gate", "up"))
    hidden = jax.nn.silu(gate) * up  # [tokens, USED, HIDDEN]
    outputs = jg.mul_mat_id(params["down"], hidden, ids)  # [tokens, USED, WIDTH]
    return (jax.nn.softmax(scores)[..., None] * outputs).sum(-2)


# In a GGUF file these are blk.N.ffn_gate_inp.weight, blk.N.ffn_gate_exps.weight and so on.
shapes = {
    "router": (EXPERTS, WIDTH),
    "gate": (EXPERTS, HIDDEN, WIDTH),
    "up": (EXPERTS, HIDDEN, WIDTH),
    "down": (EXPERTS, WIDTH, HIDDEN),
}
x_key, *keys = jax.random.split(jax.random.key(0), 1 + len(shapes))
x = jax.random.normal(x_key, (4, WIDTH))
dense = {
    name: jax.random.normal(key, shape) / shape[-1] ** 0.5
    for key, (name, shape) in zip(keys, shapes.items(), strict=True)
}
quantized = {
    name: jg.quantize(w, "F32" if name == "router" else "Q8_0") for name, w in dense.items()
}

# Both functions take float and quantized weights.
y, exact = expert_block(quantized, x), expert_block_by_hand(dense, x)
print(f"{quantized['up']} gives {y.shape}")
print(f"error from quantization: {jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact):.3f}")
