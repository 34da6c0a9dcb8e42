"""A delta net layer under `fuse`, written as Qwen3.5 has it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_each_platform, unit_weights
from fusion import calls_of, gains, run_fused
from limits import DELTA_LIMIT, GLU_LIMIT
from recurrent_cases import conv_operands, delta_operands

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

WIDTH, KEY_HEADS, HEADS, SIZE = 64, 2, 4, 32
KEYS, VALUES = KEY_HEADS * SIZE, HEADS * SIZE


def weights():
    rows = {"qkv": 2 * KEYS + VALUES, "z": VALUES, "a": HEADS, "b": HEADS}
    w = {name: unit_weights("Q8_0", (n, WIDTH), i)[0] for i, (name, n) in enumerate(rows.items())}
    w["out"], w["conv"] = unit_weights("Q8_0", (WIDTH, VALUES))[0], normal((rows["qkv"], 4)) / 8
    return w | {"norm": gains(SIZE), "decay": -np.exp(normal(HEADS) - 2), "bias": normal(HEADS, 3)}


def l2_norm(x):
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def layer(w, x, history, state, **layout):
    def by_head(y):
        return y.reshape(*y.shape[:-1], -1, SIZE)

    mixed, history = jg.ssm_conv(x @ w["qkv"].T, w["conv"], history, **layout)
    q, k, v = map(by_head, jnp.split(jax.nn.silu(mixed), [KEYS, 2 * KEYS], -1))
    g, beta = w["decay"] * jax.nn.softplus(x @ w["a"].T + w["bias"]), jax.nn.sigmoid(x @ w["b"].T)
    out, state = jg.gated_delta_net(
        l2_norm(q), l2_norm(k), v, g, beta, state, tiled_heads=True, **layout
    )
    out = jg.rms_norm(out, w["norm"]) * jax.nn.silu(by_head(x @ w["z"].T))
    return x + out.reshape(*x.shape[:-1], VALUES) @ w["out"].T, history, state


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize(
    ("tokens", "layout"),
    [((1, 1), {}), ((3, 70), {}), ((40,), {"query_starts": [0, 1, 38], "slots": [2, 0]})],
    ids=["one token", "prompts", "ragged"],
)
def test_a_layer_is_one_call(backend, tokens, layout):
    states = 3 if layout else tokens[0]
    history, state = normal((states, 3, 2 * KEYS + VALUES)), normal((states, HEADS, SIZE, SIZE), 2)
    args = weights(), normal((*tokens, WIDTH), 3), history, state

    def function(*args):
        return layer(*args, **layout)

    results, (call,) = run_fused(function, *args)
    others = [step for step in call.split() if not step.startswith("mul_mat")]
    assert others == ["ssm_conv+silu", "norm+gated_delta_net+softplus+sigmoid", "rms_norm+gate"]
    for result, expected in zip(results, jax.jit(function)(*args), strict=True):
        assert_nmse(result, expected, GLU_LIMIT[None])


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_edge_each_head_norm_keeps_its_own_gain_and_epsilon(backend, tokens, dtype):
    q, k, *rest = delta_operands((2, tokens), 2, dtype=dtype)
    norms = (gains(32, 1), 0.5), (gains(32, 2) / 6, 0.01)

    def function(q, k, *rest):
        q, k = (jg.rms_norm(x, *norm) for x, norm in zip((q, k), norms, strict=True))
        return jg.gated_delta_net(q, k, *rest)[0].astype(jnp.float32)

    out, calls = run_fused(function, q, k, *rest)
    assert calls == ["norm+gated_delta_net"]
    normed = (reference.rms_norm(x, *norm) for x, norm in zip((q, k), norms, strict=True))
    assert_nmse(out, reference.gated_delta_net(*normed, *rest)[0], DELTA_LIMIT[None])


GATES = {
    "+softplus+sigmoid": lambda gain, a, b: (jax.nn.softplus(a) * gain, jax.nn.sigmoid(b)),
    "+softplus": lambda gain, a, b: (gain * jax.nn.softplus(a), jax.nn.sigmoid(b) / 2),
    "+sigmoid": lambda gain, a, b: (gain * jnp.logaddexp(a, 1), jax.nn.sigmoid(b)),
    "": lambda gain, a, b: (-jnp.abs(b) * jax.nn.softplus(a), jnp.tanh(b) ** 2),
}


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("merged", GATES)
def test_edge_only_the_usual_gates_merge(backend, tokens, merged):
    q, k, v, g, _, state = delta_operands((2, tokens), 2)
    logits = -np.exp(normal(g.shape[-1]) - 3), 40 * normal(g.shape, 2), 40 * normal(g.shape, 3)

    def function(*logits):
        return jg.gated_delta_net(q, k, v, *GATES[merged](*logits), state)[0]

    out, calls = run_fused(function, *logits)
    assert calls == [f"gated_delta_net{merged}"]
    expected, _ = reference.gated_delta_net(q, k, v, *GATES[merged](*logits), state)
    assert_nmse(out, expected, DELTA_LIMIT[None])


@on_each_platform()
@pytest.mark.parametrize("cuts", [(32, 0, 64), (0, 32, 72)], ids=["another order", "a gap"])
def test_other_slices_are_not_taken_for_q_k_and_v(backend, cuts):
    _, _, _, g, beta, state = delta_operands((2, 3), 2, (1, 1), (32, 32))
    x = normal((2, 3, cuts[2] + 32)) / 6

    def function(x):
        y = jg.rms_norm(x, np.full(x.shape[-1], 1 / 6))
        return jg.gated_delta_net(*(y[:, :, None, at : at + 32] for at in cuts), g, beta, state)[0]

    assert_nmse(jg.fuse(function)(x), function(x), DELTA_LIMIT["highest"])


@on_each_platform()
def test_a_convolution_that_something_else_needs_keeps_its_result(backend):
    def function(*operands):
        y, state = jg.ssm_conv(*operands)
        return jax.nn.silu(y), y, jax.nn.silu(state)

    operands = conv_operands((2, 5), 2)
    results, calls = run_fused(function, *operands)
    assert calls == ["ssm_conv"]
    for result, expected in zip(results, function(*operands), strict=True):
        assert_nmse(result, expected, 1e-13)


@on_each_platform()
def test_a_state_that_is_needed_again_is_not_overwritten(backend):
    def function(x, weight, state):
        y, new = jg.ssm_conv(x, weight, state.astype(jnp.float32))
        return jg.ssm_conv(y, weight, state), jg.ssm_conv(y, weight, new)

    x, weight, state = conv_operands((2, 5), 2)
    args = x, weight, state.astype(jnp.bfloat16)
    jax.tree.map(np.testing.assert_array_equal, jg.fuse(function)(*args), function(*args))


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize("columns", [128, 37, 5000])
def test_edge_a_gated_norm_with_a_residual(backend, columns):
    x, z, gain = normal((3, columns)), 4 * normal((3, columns), 2, jnp.bfloat16), gains(columns)

    def function(x, z):
        return x + jax.nn.silu(z.astype(jnp.float32)) * jg.rms_norm(x, gain)

    assert calls_of(jg.fuse(function), x, z) == ["rms_norm+gate+residual"]
    expected = x + reference.glu("swiglu", z, reference.rms_norm(x, gain))
    assert_nmse(jg.fuse(function)(x, z), expected, 1e-12)
