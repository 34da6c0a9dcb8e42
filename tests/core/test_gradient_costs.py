"""What a backward pass holds and does, from programs that are compiled but never run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import on_each_platform, quick_jit

import jaxggml as jg
from jaxggml._ops.products.dense import SCRATCH_BYTES
from jaxggml._ops.products.expert_tiles import Tiles

MIB = 1 << 20


def floats(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def q4_k(*shape):
    def zeros():
        return jg.QuantizedArray(jnp.zeros((*shape[:-1], shape[-1] // 256 * 144), "uint8"), "Q4_K")

    return jax.eval_shape(zeros)


def backward(function, x, *others):
    def loss(x, *others):
        return jnp.square(function(x, *others)).sum()

    return quick_jit(jax.grad(loss)).lower(x, *others).compile()


def scratch(function, x, *others):
    return backward(function, x, *others).memory_analysis().temp_size_in_bytes


def many_layers(x, layers):
    for w in layers:
        x = jnp.tanh(x @ w.T)
    return x


def scaled(scale, w, x):
    return jg.mul_mat(jg.QuantizedArray(w.data, w.qtype, scale), x)


def block(x, w, weights, ids):
    return jg.moe(x, weights, ids, gate=w, up=w, down=w)


TOKENS, WIDE = floats(8, 32768), q4_k(32768, 32768)
EXPERTS, IDS = q4_k(2, 32768, 32768), floats(8, 2, dtype=np.int32)
# Even in bfloat16, each of these has at least three times the scratch in weights.
PRODUCTS = {
    "x @ w.T": (lambda x, w: x @ w.T, TOKENS, WIDE),
    "x @ w": (lambda x, w: x @ w, TOKENS, WIDE),
    "BF16": (lambda x, w: jg.mul_mat(w, x), TOKENS, floats(32768, 32768)),
    "layers": (many_layers, floats(8, 6144), [q4_k(6144, 6144)] * 8),
    "scale": (scaled, floats(32768, 1, dtype=np.float32), WIDE, TOKENS),
    "moe": (block, TOKENS, EXPERTS, floats(8, 2), IDS),
    "ragged_dot": (jg.ragged_dot, TOKENS, EXPERTS, floats(2, dtype=np.int32)),
}


@on_each_platform()
@pytest.mark.parametrize("name", PRODUCTS)
def test_only_a_bounded_piece_of_the_weights_is_decoded(backend, name):
    # The rest is for activations and the workspaces of the kernels and of cuBLAS.
    assert scratch(*PRODUCTS[name]) < SCRATCH_BYTES + 128 * MIB


@on_each_platform()
def test_attention_holds_no_matrix_of_logits(backend):
    def attend(qkv):
        return jg.flash_attn(*qkv, is_causal=True)

    # One head's logits are 4 GiB, and even a mask would be 1 GiB.
    assert scratch(attend, [floats(1, 32768, 2, 32)] * 3) < 200 * MIB


def test_a_layer_is_decoded_once_and_never_copied(cuda):
    program = backward(lambda x, w: x @ w.T, floats(64, 4096), q4_k(14336, 4096))
    assert program.as_text().count('custom_call_target="jaxggml_dequantize"') == 1
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * 14336 * 4096 * 2


@on_each_platform()
def test_scratch_does_not_follow_the_experts_present(backend):
    def of(experts):
        w, ids = q4_k(experts, 1024, 1024), floats(64, 4, dtype=np.int32)
        return scratch(lambda x, w, ids: jg.mul_mat_id(w, x, ids), floats(64, 1024), w, ids)

    assert of(4096) <= 1.1 * of(64)


@pytest.mark.parametrize(("used", "steps"), [(0, 0), (1, 2), (3, 3), (256, 256)])
def test_steps_follow_the_experts_used(used, steps):
    ids = (
        np.arange(256, dtype=np.int32)[:, None] % used if used else np.full((256, 1), -1, np.int32)
    )
    assert live_steps(ids) == steps


@jax.jit
def live_steps(ids):
    return Tiles.of(ids, experts=1000, most_together=1).live_steps()
