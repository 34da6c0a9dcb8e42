"""What `fuse` merges: each case checks the values in float64, and the calls that are made."""

import ml_dtypes
import numpy as np
import pytest
from cases import ALL_TYPES, GLU_LIMIT, LIMIT, normal, uneven_ids, unit_weights
from fusion import TOKENS, experts, gains, may_use_gemm, on_cuda, run_fused
from numpy.testing import assert_allclose

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing.reference import rms_norm

BF16 = ml_dtypes.bfloat16
# With 4 ids a token, CUDA takes these to the matvec, the small-batch kernel and the tiled one.
routed_batches = pytest.mark.parametrize(("tokens", "count"), [(1, 6), (100, 100), (200, 6)])


def normed(backend, tokens, product="mul_mat"):
    """Only CUDA's tensor cores leave the norm to a kernel of its own."""
    return f"rms_norm {product}" if on_cuda(backend) and tokens > 16 else f"norm+{product}"


@pytest.mark.parametrize("tokens", TOKENS)
def test_edge_norm_product_and_residual(native, tokens):
    (w, values), x, gain = unit_weights("Q4_K", (77, 512)), 5 * normal((tokens, 512)), gains(512)
    bias, residual = normal(77, 3), normal((tokens, 77), 4)

    def function(w, x, gain, bias, residual):
        return residual + 0.25 * jg.mul_mat(w, jg.rms_norm(x, gain, eps=9), bias=bias)

    y, calls = run_fused(function, w, x, gain, bias, residual)
    assert_nmse(y - residual, (rms_norm(x, gain, eps=9) @ values.T + bias) / 4, LIMIT[None])
    assert calls == [normed(native, tokens, "mul_mat+bias+residual")] or may_use_gemm(
        native, tokens
    )


@pytest.mark.parametrize(
    ("qtype", "columns", "dtype", "precision", "tokens"),
    [
        ("F32", 1, np.float32, "highest", 2),
        ("F16", 131, np.float32, None, 1),
        ("F32", 4099, np.float16, "highest", 1),
        ("Q8_0", 96, BF16, None, 1),
        ("Q6_K", 8192, np.float16, None, 1),
        ("Q4_K", 8192, np.float32, "highest", 3),
        ("F16", 8192, BF16, "highest", 16),
    ],
)
def test_edge_norm_prologue(native, qtype, columns, dtype, precision, tokens):
    w, values = unit_weights(qtype, (70, columns))
    x = (normal((tokens, columns)) * np.arange(5, 5 + tokens)[:, None]).astype(dtype)
    gain = gains(columns, dtype=dtype)

    def function(w, x, gain):
        wide = jg.rms_norm(x, gain, preferred_element_type=np.float32)
        return jg.mul_mat(w, wide, precision=precision)

    y, calls = run_fused(function, w, x, gain)
    assert_nmse(y, rms_norm(x, gain) @ values.T, LIMIT[precision])
    assert calls == ["norm+mul_mat"]


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("gate_type", ["Q4_K", "Q8_0"])
def test_edge_a_gate_between_a_norm_and_a_residual(native, gate_type, tokens):
    (w, up), (gate, gate_values) = (
        unit_weights(t, (200, 256), i) for i, t in enumerate(["Q4_K", gate_type])
    )
    x, gain, bias, residual = (
        5 * normal((tokens, 256)),
        gains(256),
        normal(200, 3),
        normal((tokens, 200), 4),
    )

    def function(w, gate, x, gain, bias, residual):
        return jg.mul_mat(w, jg.rms_norm(x, gain), gate=gate, gate_bias=bias) * -0.5 + residual

    y, calls = run_fused(function, w, gate, x, gain, bias, residual)
    rows = rms_norm(x, gain)
    expected = -0.5 * reference.glu("swiglu", rows @ gate_values.T + bias, rows @ up.T)
    assert_nmse(y - residual, expected, GLU_LIMIT[None])
    assert calls == [normed(native, tokens, "mul_mat+bias+swiglu+residual")]


@pytest.mark.parametrize("rows_per_token", [1, 4])
def test_edge_norm_before_mul_mat_id(native, rows_per_token):
    (w, values), gain = unit_weights("Q8_0", (5, 40, 96)), gains(96)
    x, ids = 5 * normal((2, rows_per_token, 96)), np.int32([[4, -1, 0, 4], [1, 2, 5, 3]])
    y, calls = run_fused(
        lambda w, x, gain, ids: jg.mul_mat_id(w, jg.rms_norm(x, gain), ids), w, x, gain, ids
    )
    assert_nmse(y, reference.mul_mat_id(values, rms_norm(x, gain), ids), LIMIT[None])
    assert calls == ["norm+mul_mat_id"]


@routed_batches
@pytest.mark.parametrize("shared", [False, True])
def test_edge_moe_between_a_norm_and_a_residual(native, shared, tokens, count):
    keywords, values = experts(count, 96, 64, shared)
    x, gain = 5 * normal((tokens, 96)), gains(96)
    scores, ids = normal((tokens, 4), 9), uneven_ids((tokens, 4), count)

    def function(keywords, x, gain, scores, ids):
        return x + 0.125 * jg.moe(jg.rms_norm(x, gain), scores, ids, **keywords)

    y, calls = run_fused(function, keywords, x, gain, scores, ids)
    expected = reference.moe(rms_norm(x, gain), scores, ids, **values) / 8
    assert_nmse(y - x, expected, GLU_LIMIT[None])
    is_apart = shared and tokens > 1 and on_cuda(native)
    assert calls == ["rms_norm mul_mat+swiglu mul_mat " * is_apart + "norm+moe+residual"]


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("qtype", ["F32", "Q8_0"])
def test_edge_a_multiple_of_a_product(native, qtype, tokens):
    (w, values), x, bias = unit_weights(qtype, (77, 256)), normal((tokens, 256)), normal(77, 3)

    def function(w, x, bias):
        alone, summed = jg.mul_mat(w, x, bias=bias), x[:, :77] + 2 * jg.mul_mat(w, x)
        return -0.25 * alone * 3, 3 * summed

    (multiple, of_sum), _ = run_fused(function, w, x, bias)
    assert_nmse(multiple, -0.75 * (x @ values.T + bias), LIMIT[None])
    assert_nmse(of_sum, 3 * (x[:, :77] + 2 * x @ values.T), LIMIT[None])
    _, calls = run_fused(lambda w, x: jg.rms_norm(jg.mul_mat(w, x) * 0.5), w, x)
    assert ("elementwise" in calls[0]) == (on_cuda(native) and tokens > 16)


@pytest.mark.parametrize(("qtype", "tokens"), [("F16", 1), ("F16", 5), ("Q8_0", 5)])
@pytest.mark.parametrize("eps", [2.0, 9.0])
def test_edge_a_norm_of_the_values_that_are_stored(native, qtype, tokens, eps):
    (q, k, v), gain = 3 * normal((3, 2, tokens, 2, 64)), gains(64)
    angles = {"cos": np.cos(normal((tokens, 32))), "sin": np.sin(normal((tokens, 32)))}

    def function(q, k, v, gain, caches):
        v = jg.rms_norm(v, gain, eps=eps)
        q, *caches = jg.rope_store(q, k, v, *caches, offset=0, k_norm=gain, eps=2.0, **angles)
        return jg.flash_attn(q, *caches, is_causal=True), caches[1]

    caches = [jg.empty_cache((2, tokens, 2, 64), qtype) for _ in "kv"]
    (_, values), calls = run_fused(function, q, k, v, gain, caches)
    assert_nmse(
        jg.dequantize(values), rms_norm(v, gain, eps=eps), 1e-4 if qtype == "Q8_0" else 2e-7
    )
    assert ("rms_norm" in calls[0]) == (eps != 2)


def test_a_norm_that_is_needed_elsewhere_still_runs(native):
    (w, values), x, gain = unit_weights("Q8_0", (64, 64)), 5 * normal(64), gains(64)

    def function(w, x, gain):
        rows = jg.rms_norm(jg.rms_norm(x, gain), gain)
        return rows, rows + jg.mul_mat(w, rows, bias=rows, precision="highest")

    (rows, y), calls = run_fused(function, w, x, gain)
    expected = rms_norm(rms_norm(x, gain), gain)
    assert_nmse(rows, expected, 1e-13)
    assert_nmse(y, 2 * expected + values @ expected, 1e-13)
    assert calls == ["rms_norm rms_norm norm+mul_mat+bias+residual"]


@pytest.mark.parametrize(("shape", "columns"), [((4, 64), 256), ((1, 256), 64)])
def test_a_norm_over_other_rows_than_the_products_stays_apart(native, shape, columns):
    (w, values), x = (
        unit_weights("Q8_0", (40, columns)),
        normal(shape) * np.arange(256, dtype="f").reshape(shape),
    )
    y, calls = run_fused(
        lambda w, x: jg.mul_mat(w, jg.rms_norm(x).reshape(-1, columns), precision="highest"), w, x
    )
    assert_nmse(y, rms_norm(x).reshape(-1, columns) @ values.T, 1e-13)
    assert calls == ["rms_norm mul_mat"]


@pytest.mark.parametrize(
    ("columns", "tokens", "precision"),
    [
        (8448, 1, None),
        (131072, 1, None),
        (65536, 2, "highest"),
        (65536, 3, None),
        (65536, 40, None),
    ],
)
def test_long_rows_take_the_residual_once_and_no_norm(native, columns, tokens, precision):
    (w, values), x = unit_weights("Q8_0", (33, columns)), 5 * normal((tokens, columns))
    residual = 4 * normal((tokens, 33), 4)

    def function(w, x, residual):
        return residual + 2 * jg.mul_mat(w, jg.rms_norm(x), precision=precision)

    y, calls = run_fused(function, w, x, residual)
    assert_nmse(y - residual, 2 * rms_norm(x) @ values.T, LIMIT[precision])
    assert calls == ["rms_norm mul_mat+residual"]


@pytest.mark.parametrize(
    ("dtype", "tokens", "qtype", "columns"),
    [
        (BF16, 1, "Q8_0", 96),
        (np.float16, 1, "Q8_0", 96),
        (np.float16, 8, "Q8_0", 96),
        (BF16, 40, "Q8_0", 96),
        (
            np.float16,
            24,
            "F16",
            99,
        ),  # The small-batch kernel leaves such rows to the narrow tiled one.
        (np.float16, 200, "Q8_0", 96),
        (BF16, 300, "Q8_0", 96),
    ],
)
def test_edge_16_bit_residuals_with_batched_weights(native, dtype, tokens, qtype, columns):
    w, values = unit_weights(qtype, (2, 51, columns))
    x, residual = normal((2, tokens, columns), 1, dtype), normal((2, tokens, 51), 4, dtype)
    y, calls = run_fused(lambda w, x, r: r + jg.mul_mat(w, x) * 0.5, w, x, residual)
    assert y.dtype == dtype
    assert_nmse(y, residual.astype(float) + x.astype(float) @ values.mT / 2, LIMIT[None])
    assert calls == ["mul_mat+residual"] or may_use_gemm(native, tokens)


@pytest.mark.parametrize("tokens", [1, 2])
def test_sums_that_merge_and_sums_that_must_not(native, tokens):
    (w, values), x, r = (
        unit_weights("Q8_0", (32, 32)),
        normal((2, tokens, 32)),
        normal((2, tokens, 32), 4),
    )

    def check(merges, combine):
        def function(w, x, r):
            return combine(lambda x: jg.mul_mat(w, x, precision="highest"), x, r)

        y, calls = run_fused(function, w, x, r)
        assert_nmse(y, combine(lambda x: x @ values.T, np.float64(x), np.float64(r)), 2e-13)
        assert " ".join(calls).count("+residual") == merges

    check(1, lambda f, x, r: f(x) + x)
    check(1, lambda f, x, r: f(x) + f(r))
    check(1, lambda f, x, r: (f(x) + r) + x)
    check(1, lambda f, x, r: (3 * f(x)).ravel() + r.ravel())
    check(2, lambda f, x, r: f(y := x + f(x)) + y)
    check(0, lambda f, x, r: (y := f(x)) + y)
    check(0, lambda f, x, r: ((y := f(x)) + r) * y)
    check(0, lambda f, x, r: ((y := 3 * f(x)) + r) * y)
    check(0, lambda f, x, r: f(x) + r[0, 0])
    check(0, lambda f, x, r: f(x[:1]) + r)
    check(0, lambda f, x, r: f(x) * r[0, 0, 0] + r)
    check(0, lambda f, x, r: f(x).swapaxes(0, 2) + r.swapaxes(0, 2))


@pytest.mark.parametrize(
    ("types", "columns"),
    [
        (ALL_TYPES[:2], 256),
        (ALL_TYPES[2:5], 2048),
        (ALL_TYPES[5:9], 768),
        (ALL_TYPES[9:14], 256),
        (ALL_TYPES[13:19], 512),
        (ALL_TYPES[19:25], 256),
        (ALL_TYPES[25:], 8192),
        (["Q4_K", "Q4_K", "Q6_K"], 1024),  # These have a kernel to themselves.
    ],
)
def test_edge_matvecs_of_one_token(native, types, columns):
    """On CUDA, up to four share a launch, and each format is in one that does."""
    rows = np.roll([300, 1, 67, 1031, 8, 33], ALL_TYPES.index(types[0]))[: len(types)]
    made = [unit_weights(t, (n, columns), n) for t, n in zip(types, rows, strict=True)]
    biases = [normal(n, n) if i % 2 else None for i, n in enumerate(rows)]
    x, gain = normal(columns) * 1.5, gains(columns)

    def function(matrices, biases, x, gain):
        # The same token, with and without a norm.
        tokens = [jg.rms_norm(x, gain), jg.rms_norm(x, gain), x] * 2
        return [jg.mul_mat(w, t, bias=b) for w, b, t in zip(matrices, biases, tokens, strict=False)]

    results, calls = run_fused(function, [w for w, _ in made], biases, x, gain)
    for i, (y, (_, values), bias) in enumerate(zip(results, made, biases, strict=True)):
        expected = values @ (x if i % 3 == 2 else rms_norm(x, gain)) + (0 if bias is None else bias)
        # One row has no meaningful NMSE. This is three times the spread that its limit allows.
        assert_allclose(y, expected, atol=0.25)
    (steps,) = (call.replace("+bias", "").split() for call in calls)
    assert sorted(steps) == sorted((["norm+mul_mat", "norm+mul_mat", "mul_mat"] * 2)[: len(types)])


@pytest.mark.parametrize("tokens", [17, 40])
def test_what_only_the_tensor_cores_read_is_bfloat16(cuda, tokens):
    (first, a), (second, b) = unit_weights("Q4_K", (96, 256)), unit_weights("Q8_0", (40, 96))
    x = normal((tokens, 256))

    def function(first, second, x, returned=False):
        hidden = jg.mul_mat(first, jg.rms_norm(x))
        return jg.mul_mat(second, hidden), hidden if returned else None

    assert f"bfloat16[1, {tokens}, 96]" in str(jg.explain(jg.fuse(function), first, second, x))
    (y, _), _ = run_fused(function, first, second, x)
    assert_nmse(y, rms_norm(x) @ a.T @ b.T, 2 * LIMIT[None])
    (y, hidden), _ = run_fused(lambda *args: function(*args, returned=True), first, second, x)
    assert hidden.dtype == y.dtype == np.float32
    assert_nmse(hidden, rms_norm(x) @ a.T, LIMIT[None])


def test_two_products_pass_a_residual_on(native):
    (v, first), (w, second) = (unit_weights("Q8_0", (40, 64), seed) for seed in (1, 2))
    x, residual = normal((3, 64)), normal((3, 40), 2)

    def function(v, w, x, residual):
        return residual + 0.5 * (x @ v.T + 3 * (x @ w.T))

    y, calls = run_fused(function, v, w, x, residual)
    assert_nmse(y - residual, (x @ first.T + 3 * x @ second.T) / 2, LIMIT[None])
    assert calls == ["mul_mat+residual mul_mat+residual"]
