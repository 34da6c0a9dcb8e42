"""Runs a Flax model, which knows nothing of jaxggml, on 4-bit weights. Needs `pip install flax`."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxggml as jg

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Embed(1000, 256, rngs=rngs),
    nnx.Linear(256, 1024, rngs=rngs),
    nnx.gelu,
    nnx.Linear(1024, 256, rngs=rngs),
)


def forward(model, tokens):
    return model(tokens)


small = jg.quantize_tree(model, "Q4_0")
tokens = jnp.arange(16)
y, expected = jax.jit(jg.quantized(forward, strict=True))(small, tokens), forward(model, tokens)

print("bytes:", *(sum(leaf.nbytes for leaf in jax.tree.leaves(m)) for m in (model, small)))
print("relative error:", jnp.linalg.norm(y - expected) / jnp.linalg.norm(expected))
