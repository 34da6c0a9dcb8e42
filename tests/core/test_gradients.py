"""Derivatives of every operation, against JAX's own of a float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_each_platform, quick_jit, uneven_ids, weights
from derivatives import (
    assert_trees,
    forward_over_reverse,
    in_float64,
    like,
    pulled_back,
    twice_in_reverse,
)
from gradient_cases import CASES, attend, blocks, factors
from limits import GRADIENT_LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._ops.products import dense
from jaxggml.testing import assert_nmse


def both_modes(function, *operands):
    """The result, its tangent and the operands' cotangents, along fixed random directions."""
    y, pull = jax.vjp(function, *operands)
    return y, jax.jvp(function, operands, like(operands, 11))[1], pull(like(y, 12))


@functools.cache
def expected(name):
    return in_float64(functools.partial(both_modes, CASES[name].expected), *CASES[name].operands)


def check(name, precision):
    with jax.default_matmul_precision(precision):
        actual = quick_jit(functools.partial(both_modes, CASES[name].ours))(*CASES[name].operands)
    assert_trees(actual, expected(name), GRADIENT_LIMIT[precision])


def compare(transform, ours, plain, *operands):
    with jax.default_matmul_precision("highest"):
        actual = quick_jit(transform(ours))(*operands)
    assert_trees(actual, in_float64(transform(plain), *operands), GRADIENT_LIMIT["highest"])


@on_each_platform()
@pytest.mark.parametrize("name", CASES)
def test_both_modes(name, backend):
    check(name, "highest")


@on_each_platform("cpu-plain", "cuda-plain", "cuda-ampere")
@pytest.mark.parametrize("name", ["mul_mat", "moe"])
def test_products_at_the_default_precision(name, backend):
    check(name, "default")


@on_each_platform()
@pytest.mark.parametrize("name", ["fp8_matmul", "quantized cache"])
def test_other_operations_at_the_default_precision(name, backend):
    check(name, "default")


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_batch_in_half_precision(backend, dtype):
    (w, values), x = weights("Q4_K", (384, 512)), normal((300, 512), dtype=dtype)
    dy = normal((300, 384), 2, dtype)
    (dx,) = jax.vjp(lambda x: x @ w.T, x)[1](dy)  # Eager, unlike the others.
    assert dx.dtype == dtype
    assert_nmse(dx, dy.astype(np.float64) @ values, LIMIT_FOR["16-bit floats"])


@on_each_platform()
def test_weights_in_chunks_and_experts_in_tiles(backend, monkeypatch):
    monkeypatch.setattr(dense, "SCRATCH_BYTES", 20_000)  # For two chunks or more, one ragged.
    monkeypatch.setattr("jaxggml._ops.products.transposed._STEP_BYTES", 80_000)  # For two tiles.
    (w, values), ids = blocks("Q5_0", (9, 301, 32)), uneven_ids((200, 3), 9)
    chosen = np.float64(ids[..., None] == np.arange(9))
    compare(
        pulled_back,
        lambda x, s: (jg.mul_mat(w(s)[1], x), jg.mul_mat_id(w(s), x, ids)),
        lambda x, s: (x @ values(s)[1].T, jnp.einsum("tje,enk,tk->tjn", chosen, values(s), x)),
        normal((200, 32)),
        factors(9, 1, 1),
    )


@on_each_platform()
def test_attention_over_several_tiles(backend):
    q, k, v = normal((1, 601, 2, 8)), normal((1, 1031, 1, 8), 2), normal((1, 1031, 1, 8), 3)
    seen = np.arange(1031) <= np.arange(601)[:, None] + 100
    compare(
        pulled_back,
        lambda q, k, v: jg.flash_attn(q, k, v, q_offset=100, is_causal=True),
        lambda q, k, v: attend(q, k, v, seen, np.full(2, -np.inf))[0],
        *(q, k, v),
    )


@on_each_platform()
def test_hidden_nans_and_idle_experts_stay_out_of_gradients(backend):
    mask = np.array([[True, True, False], [False, False, False]])
    poison = np.float32([0, 0, np.nan])

    def loss(q, kv, logits, x, experts):
        attended = jg.flash_attn(q, kv, kv, mask=mask)
        routed = jg.mul_mat_id(experts, x, np.int32([[1], [-1]]))
        return sum((y**2).sum() for y in (attended, jg.soft_max(logits, mask=mask), routed))

    operands = normal((2, 1, 32)), normal((3, 1, 32), 2) + poison[:, None, None]
    operands += normal((2, 3)) + poison, normal((2, 32)) + poison[1:, None]
    operands += (normal((3, 8, 32)) + np.float32([np.nan, 0, np.nan])[:, None, None],)
    dq, dkv, dlogits, dx, dexperts = quick_jit(jax.grad(loss, range(5)))(*operands)
    for used in (dq[0], dkv[:2], dlogits[0, :2], dx[0], dexperts[1]):
        assert np.isfinite(used).all() and np.any(used)
    for unused in (dq[1], dkv[2], dlogits[1], dlogits[0, 2], dx[1], dexperts[::2]):
        assert_array_equal(unused, 0)


def layer(multiply, route):
    return lambda x, s: jnp.tanh(route(jnp.tanh(multiply(x, s)), s)).sum()


def small_layers():
    """A scalar function with both kinds of product, and its reference."""
    (w, values), ids = blocks("Q8_0", (3, 32, 32)), np.int32([2, 0, 2])
    return (
        layer(lambda x, s: x @ w(s)[1].T, lambda x, s: jg.mul_mat_id(w(s), x, ids[:, None])[:, 0]),
        layer(
            lambda x, s: x @ values(s)[1].T,
            lambda x, s: jnp.einsum("tnk,tk->tn", values(s)[ids], x),
        ),
    )


def for_each_example(f):
    return lambda x, s: jax.vmap(jax.grad(f), (0, None))(jnp.stack([x, x**2]), s)


def through_control_flow(f):
    def loss(x, s):
        def step(x, flag):
            return x * jax.lax.cond(flag, jax.checkpoint(f), lambda x, s: s.mean(), x, s) / 8, None

        return jax.lax.scan(step, x, np.array([True, False, True]))[0].sum()

    return jax.grad(loss)


@on_each_platform()
@pytest.mark.parametrize(
    "transform", [twice_in_reverse, forward_over_reverse, for_each_example, through_control_flow]
)
def test_derivatives_compose(backend, transform):
    compare(transform, *small_layers(), normal((3, 32)), factors(3, 32, 1))


def test_fuse_has_the_derivatives_of_its_function():
    ours, plain, operands = CASES["mul_mat"]
    compare(pulled_back, jg.fuse(ours), plain, *operands)


def test_linear_transpose():
    (w, values), x, dy = weights("Q4_0", (8, 32)), normal((3, 32)), normal((3, 8))
    multiply = functools.partial(jg.mul_mat, w, precision="highest")
    assert_nmse(*jax.linear_transpose(multiply, x)(dy), dy @ values, GRADIENT_LIMIT["highest"])
    with pytest.raises(TypeError, match="a bias or a gate is not linear"):
        jax.linear_transpose(functools.partial(multiply, bias=dy[0]), x)(dy)


def test_a_tree_with_quantized_weights():
    (w, values), x = weights("Q4_0", (8, 32), scale=2.0), normal(32)
    params = {"w": w, "bias": jnp.zeros(8), "fp8": jnp.ones((8, 32), jnp.float8_e4m3fn)}

    def loss(params):
        y = jg.mul_mat(params["w"], x, bias=params["bias"], precision="highest")
        return (y + jg.mul_mat(params["fp8"], x)).sum()

    with pytest.raises(TypeError, match=r"uint8.*allow_int"):
        jax.grad(loss)(params)
    grads = quick_jit(jax.grad(loss, allow_int=True))(params)
    assert grads["w"].data.dtype == jax.dtypes.float0
    assert_nmse(grads["w"].scale, [[(values @ x).sum()]], GRADIENT_LIMIT["highest"])
    assert_array_equal(grads["bias"], 1)
    rounded = np.broadcast_to(x, (8, 32)).astype(jnp.float8_e4m3fn)
    assert_nmse(grads["fp8"].astype(np.float32), rounded.astype(np.float32), 1e-3)


IDS, ROWS = np.int32([[1], [0], [1]]), normal((3, 32), 1)
ON_FP8 = {
    "mul_mat": lambda w: jg.mul_mat(w[0], ROWS, gate=w[1]),
    "mul_mat_id": lambda w: jg.mul_mat_id(w, ROWS, IDS),
    "get_rows": lambda w: jg.get_rows(w[0], IDS),
    "dequantize": jg.dequantize,
    "set_rows": lambda w: jg.set_rows(w[0], IDS[0], np.ones((1, 32), "f4")).astype(np.float32),
    "flash_attn": lambda w: jg.flash_attn(ROWS[:, None], w[0][:, None], w[1][:, None]),
}


def gradient_through(dtype, function):
    """That of floats which FP8 holds exactly, so that only the gradient's rounding differs."""
    values = normal((2, 8, 32)).astype(jnp.float8_e4m3fn).astype(np.float32) / 4

    def loss(w):
        y = function(w.astype(dtype))
        return (16 * normal(y.shape, 2) * y).sum()

    with jax.default_matmul_precision("highest"):
        return quick_jit(jax.grad(loss))(values)


@pytest.mark.parametrize("name", ON_FP8)
def test_a_cast_to_fp8_passes_the_gradient_on_as_in_jax(name):
    ours, unrounded = (gradient_through(t, ON_FP8[name]) for t in (jnp.float8_e4m3fn, np.float32))
    assert_nmse(ours, unrounded, 2e-3)


@pytest.mark.parametrize("scale", [None, 0.5, np.arange(1, 9)[:, None] / 8])
def test_fp8_matmul_passes_the_gradient_on_to_its_float_weights(scale):
    ours = gradient_through(jnp.float8_e4m3fn, lambda w: jg.fp8_matmul(w[0], ROWS, scale))
    factor = 1 if scale is None else np.float32(scale)
    assert_nmse(ours, gradient_through(np.float32, lambda w: ROWS @ (w[0] * factor).T), 2e-3)


def store(k):
    cache, one = jg.empty_cache((1, 4, 1, 32), "Q8_0"), jnp.ones((2, 16))
    return jg.rope_store(*[k[None, :, None]] * 3, cache, cache, cos=one, sin=one)[1]


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: jg.quantize(x, "Q8_0"),
        lambda x: jg.set_rows(jg.empty_cache((4, 32), "Q8_0"), np.arange(2), x),
        store,
    ],
    ids=["quantize", "set_rows", "rope_store"],
)
def test_encoding_has_no_derivative(encode):
    x = normal((2, 32))
    with pytest.raises(TypeError, match=r"Q8_0 ha\w+ no derivative.*stop_gradient"):
        jax.make_jaxpr(jax.grad(lambda x: encode(x).dequantize().sum()))(x)
    stopped = jax.grad(lambda x: x.sum() + encode(jax.lax.stop_gradient(x)).dequantize().sum())
    assert_array_equal(quick_jit(stopped)(x), 1)
