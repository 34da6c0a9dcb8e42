import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import ALL_TYPES, GLUS, by_tile, normal, on_one_cpu_path, thinned, unit_weights, weights
from kernel_paths import NATIVE, PLAIN
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._ops.products import dense
from jaxggml.testing import assert_nmse, reference

precisions = pytest.mark.parametrize("precision", LIMIT)


@precisions
@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type(native, qtype, precision):
    w, values = weights(qtype, (77, 1280))
    for tokens in (1, 5):
        x = normal((tokens, 1280))
        assert_nmse(jg.mul_mat(w, x, precision=precision), x @ values.T, LIMIT[precision])


@thinned(
    ("qtype", "tokens", "precision"),
    itertools.product(["Q4_K", "F16", "F32"], [1, 2, 17, 70], LIMIT),
    [
        ("Q4_K", 1, None),
        ("Q4_K", 70, None),
        ("Q4_K", 17, "highest"),
        ("F16", 2, "highest"),
        ("F16", 17, None),
        ("F32", 1, "highest"),
        ("F32", 70, None),
    ],
    whole=NATIVE,
    part=PLAIN,
)
def test_any_batch_size_with_every_fusion(backend, qtype, tokens, precision):
    (w, values), (gate, gate_values) = (unit_weights(qtype, (45, 512), seed) for seed in (0, 1))
    x, bias, gate_bias = normal((tokens, 512)), normal(45, 2), normal(45, 3)
    y = jg.mul_mat(w, x, bias=bias, gate=gate, gate_bias=gate_bias, precision=precision)
    expected = reference.glu("swiglu", x @ gate_values.T + gate_bias, x @ values.T + bias)
    assert_nmse(y, expected, GLU_LIMIT[precision])


@precisions
@pytest.mark.parametrize("glu", GLUS)
def test_every_glu(backend, glu, precision):
    (w, values), (gate, gate_values) = (unit_weights("Q4_0", (200, 64), seed) for seed in (0, 1))
    x = normal((2, 64))
    limit = {"glu_limit": 7} if glu == "swiglu_clamp" else {}
    y = jg.mul_mat(w, x, gate=gate, glu=glu, precision=precision, **limit)
    assert_nmse(y, reference.glu(glu, x @ gate_values.T, x @ values.T), GLU_LIMIT[precision])


def test_glu_constants(backend):
    (w, values), (gate, gate_values) = (unit_weights("Q8_0", (50, 64), seed) for seed in (0, 1))
    x = normal(64)
    y = jg.mul_mat(
        w, x, gate=gate, glu="swiglu_oai", glu_alpha=0.5, glu_limit=2, precision="highest"
    )
    assert_nmse(
        y, reference.glu("swiglu_oai", gate_values @ x, values @ x, 0.5, 2), LIMIT["highest"]
    )


@precisions
@pytest.mark.parametrize(("up", "gated"), [("Q6_K", "IQ2_XS"), ("BF16", "Q4_1"), ("Q8_0", "F32")])
def test_a_gate_in_another_format(backend, up, gated, precision):
    (w, values), (gate, gate_values) = (
        unit_weights(up, (45, 512)),
        unit_weights(gated, (45, 512), 1),
    )
    x, bias, gate_bias = normal((2, 512), dtype=np.float16), normal(45, 2), normal(45, 3)
    y = jg.mul_mat(
        w,
        x,
        bias=bias,
        gate=gate,
        gate_bias=gate_bias,
        precision=precision,
        preferred_element_type=np.float32,
    )
    expected = reference.glu("swiglu", x @ gate_values.T + gate_bias, x @ values.T + bias)
    assert_nmse(y, expected, GLU_LIMIT[precision])


@precisions
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("qtype", ["Q5_K", "F8_E4M3"])
def test_half_activations(backend, qtype, dtype, precision):
    w, values = unit_weights(qtype, (33, 512))
    x, bias = normal((3, 512), dtype=dtype), normal(33, 2, dtype)
    wide = jg.mul_mat(w, x, bias=bias, precision=precision, preferred_element_type=np.float32)
    assert_nmse(wide, x.astype(float) @ values.T + bias.astype(float), LIMIT[precision])
    narrow = jg.mul_mat(w, x, bias=bias, precision=precision)
    assert narrow.dtype == dtype
    assert_nmse(narrow, wide, 1e-5)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("layout", [(2, 1, 1), (2, 130, 1), (2, 2, 3)])
def test_scales_apply_before_the_bias(backend, layout, tokens):
    scale, x, bias = normal(layout, 4), normal((2, tokens, 272)), 1e3 * normal((2, 130), 2)
    w, values = weights("F8_E4M3", (2, 130, 272), scale=scale)
    values = values * (by_tile(scale, values.shape) if layout[2] > 1 else scale)
    y = jg.mul_mat(w, x, bias=bias, precision="highest")
    assert_nmse(y, x @ values.mT + bias[:, None], LIMIT["highest"])


@pytest.mark.parametrize(
    ("w_batch", "x_batch"), [((3,), (3,)), ((2,), (6,)), ((1, 2), (3, 4)), ((2, 3), (4, 6))]
)
@on_one_cpu_path("cpu-plain")
def test_consecutive_batches_share_a_matrix(backend, w_batch, x_batch):
    w, values = weights("Q4_1", (*w_batch, 9, 96))
    x, bias = normal((*x_batch, 2, 96)), normal((*w_batch, 9), 2)
    y = jg.mul_mat(w, x, bias=bias, precision="highest")
    for axis, (few, many) in enumerate(zip(w_batch, x_batch, strict=True)):
        values, bias = values.repeat(many // few, axis), bias.repeat(many // few, axis)
    assert_nmse(y, x @ values.mT + bias[..., None, :], LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_plain_fp8_arrays_are_weights_too(backend):
    values, x = normal((9, 40), 2, ml_dtypes.float8_e4m3fn), normal((2, 3, 40))
    assert_nmse(
        jg.mul_mat(values, x, precision="highest"), x @ values.astype(float).T, LIMIT["highest"]
    )


@on_one_cpu_path("cpu-plain")
def test_default_matmul_precision_is_followed(backend):
    (w, values), x = weights("Q4_K", (16, 512)), normal((2, 512))
    multiply = jax.jit(lambda w, x: x @ w.T)
    rounded = multiply(w, x)
    with jax.default_matmul_precision("highest"):
        assert_nmse(multiply(w, x), x @ values.T, LIMIT["highest"])
        assert_array_equal(jg.mul_mat(w, x, precision="default"), rounded)


@precisions
@on_one_cpu_path("cpu-plain")
def test_decoding_in_chunks(backend, monkeypatch, precision):
    monkeypatch.setattr(dense, "SCRATCH_BYTES", 40_000)
    (w, values), (gate, gate_values) = (unit_weights("Q4_0", (2, 203, 96), seed) for seed in (0, 1))
    x, bias = normal((2, 201, 96)), normal((2, 203), 2)
    y = jg.mul_mat(w, x, bias=bias, gate=gate, precision=precision)
    expected = reference.glu("swiglu", x @ gate_values.mT, x @ values.mT + bias[:, None])
    assert_nmse(y, expected, GLU_LIMIT[precision])
    assert_nmse(normal((4, 203)) @ w, normal((4, 203)) @ values, LIMIT[None])


@on_one_cpu_path("cpu-plain")
def test_scratch_is_bounded_for_a_large_weight(backend):
    def multiply(data, x):
        return jg.mul_mat(jg.QuantizedArray(data, "Q8_0"), x)

    shapes = jax.ShapeDtypeStruct((1 << 19, 4352), np.uint8), jnp.zeros((16, 4096))
    scratch = jax.jit(multiply).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 1 << 30  # Decoded whole, it would take 4 GiB.


@pytest.mark.parametrize(
    ("w_shape", "x_shape", "keywords", "error", "message"),
    [
        ((4, 64), (2, 32), {}, ValueError, r"w of shape \(4, 64\) and x of \(2, 32\)"),
        ((64,), (64,), {}, ValueError, "two axes or more"),
        ((2, 4, 32), (2, 32), {}, ValueError, "same rank"),
        ((2, 4, 32), (3, 1, 32), {}, ValueError, "must divide"),
        ((4, 32), (32,), {"bias": np.zeros(5)}, ValueError, r"bias must have shape \(4,\)"),
        ((4, 32), (32,), {"gate": np.zeros((5, 32))}, ValueError, r"gate has shape \(5, 32\)"),
        ((4, 32), (32,), {"gate_bias": np.zeros(4)}, ValueError, "gate_bias needs a gate"),
        ((4, 32), (32,), {"glu": "reglu"}, ValueError, "needs a gate"),
        ((4, 32), (32,), {"glu": "gelu"}, ValueError, "unknown glu 'gelu'"),
        ((4, 32), (32,), {"glu": "swiglu_clamp"}, ValueError, "needs glu_limit"),
        ((4, 32), (32,), {"glu_limit": 7}, ValueError, "has no glu_limit"),
        ((4, 32), (32,), {"precision": "best"}, ValueError, "precision must be"),
        ((4, 32), (32,), {"preferred_element_type": np.int32}, TypeError, "float type"),
    ],
)
def test_refuses(w_shape, x_shape, keywords, error, message):
    with pytest.raises(error, match=f"mul_mat: .*{message}"):
        jg.mul_mat(weights("Q8_0", w_shape)[0], normal(x_shape), **keywords)


def test_refuses_views_and_integers():
    w = weights("Q8_0", (32, 32))[0]
    with pytest.raises(ValueError, match="transposed view"):
        jg.mul_mat(w.T, normal(32))
    with pytest.raises(TypeError, match=r"x must be a float array, got int32\[32\]"):
        jg.mul_mat(w, jnp.arange(32))
    with pytest.raises(TypeError, match="x must be a float array, got QuantizedArray"):
        jg.mul_mat(normal((32, 32)), w)
