"""Gradients on a mesh equal those on one device, and gather nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from cases import normal, unit_weights
from meshes import cpu_mesh, on_cpu, place, run, spec_of  # noqa: F401

import jaxggml as jg
from jaxggml.testing import assert_nmse

IDS = np.int32([[0, 3], [2, 2], [1, -1], [3, 0]])


def loss(floats, up, down, experts):
    x, routing, bias = floats
    hidden = jg.mul_mat(up, jg.rms_norm(x), bias=bias, gate=up) / 16
    heads = hidden.reshape(4, 1, 4, 32)
    attended = jg.flash_attn(heads, heads, heads, sinks=np.zeros(4))[:, 0].reshape(4, 128)
    x = attended @ down.T + attended @ up
    y = jg.moe(x, routing, IDS, gate=experts, up=experts, down=experts)
    return jnp.square(y).sum()


def test_tokens_rows_blocks_heads_and_experts_split():
    floats = normal((4, 32)), normal((4, 2), 2), normal(128, 3)
    weights = [unit_weights("Q8_0", shape)[0] for shape in [(128, 32), (32, 128), (4, 32, 32)]]
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(loss))(floats, *weights)
        with jax.set_mesh(mesh := cpu_mesh()):
            placed = jax.tree.map(lambda *a: place(mesh, *a), floats, specs := ("a -", "a -", "b"))
            split = [place(mesh, *a) for a in zip(weights, ["b -", "- b", "b - -"], strict=True)]
            grads, found = run(jax.grad(loss), placed, *split)
    assert set(found) == {"all-reduce"}
    assert tuple(map(spec_of, grads)) == specs
    for got, wanted in zip(grads, expected, strict=True):
        assert_nmse(got, wanted, 1e-10)
