"""mul_mat at the batch sizes where CUDA changes kernel. sanitize.sh runs the `test_edge_` ones."""

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import (
    ALL_TYPES,
    GLUS,
    by_tile,
    native_on_one_cpu_path,
    normal,
    tall,
    unit_weights,
    weights,
)
from limits import GLU_LIMIT, LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import block_sizes, decode, random_blocks

# For small weights: the matvec, the small-batch kernel and the wide one.
TOKENS = [5, 19, 70]
HALVES = [np.float16, ml_dtypes.bfloat16]


def row_lengths(qtype):
    """An odd number of blocks leaves most formats' rows unaligned, and ends in part of a step."""
    return 2048, 9 * max(block_sizes(qtype)[0], 32)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_edge_every_type_in_a_batch(cuda, qtype):
    for k in row_lengths(qtype):
        w, values = weights(qtype, (141, k))
        for tokens in (17, 70):
            x = normal((tokens, k))
            assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type_in_the_narrow_kernel(cuda, qtype):
    for k in row_lengths(qtype):
        w, values = weights(qtype, (141, k))
        # Only large weights reach it.
        (large, chosen), x = tall(w, 20_000_000 // k), normal((27, k))
        assert_nmse(jg.mul_mat(large, x), (x @ values.T)[:, chosen], LIMIT[None])


@pytest.mark.parametrize(
    "tokens", [5, 8, 9, 16, 17, 32, 33, 49, 65, 81, 97, 129, 161, 193, 257, 777]
)
@pytest.mark.parametrize("qtype", ["Q4_K", "Q6_K"])
def test_every_tile_size(cuda, qtype, tokens):
    small, values = weights(qtype, (141, 2048))
    (w, chosen), x = tall(small, 16_770), normal((tokens, 2048), dtype=ml_dtypes.bfloat16)
    expected = (x.astype(float) @ values.T)[:, chosen]
    assert_nmse(jg.mul_mat(w, x), expected, LIMIT[None])
    assert_nmse(jg.mul_mat(w, x, preferred_element_type=np.float32), expected, LIMIT[None])


@pytest.mark.parametrize("tokens", [3, 11, 25, 330])
@pytest.mark.parametrize("gate_type", [None, "Q4_0", "F16"])
@pytest.mark.parametrize(("n", "k"), [(4310, 4096), (17_001, 544), (70, 12_320)])
def test_every_fusion_with_and_without_splits(cuda, n, k, gate_type, tokens):
    small, values = unit_weights("Q4_0", (67, k))
    (w, chosen), x = tall(small, n), normal((tokens, k), dtype=ml_dtypes.bfloat16)
    scale, bias = normal((n, 1), 4), normal(n, 2)
    w = jg.QuantizedArray(w.data, "Q4_0", w.scale * scale)
    expected, keywords = (x.astype(float) @ values.T)[:, chosen] * scale.T + bias, {}
    if gate_type:
        gate, gate_values = unit_weights(gate_type, (67, k), 1)
        keywords = {"gate": tall(gate, n)[0], "gate_bias": -bias}
        gated = (x.astype(float) @ gate_values.T)[:, chosen] - bias
        expected = reference.glu("swiglu", gated, expected)
    y = jg.mul_mat(w, x, bias=bias, **keywords)
    assert_nmse(y, expected, (GLU_LIMIT if gate_type else LIMIT)[None])


@pytest.mark.parametrize(
    ("qtype", "gate_type", "n", "k", "tokens"),
    [
        ("Q4_K", None, 8600, 2560, 32),
        ("IQ2_XS", "IQ2_XS", 3930, 2304, 27),
        ("Q8_0", "Q8_0", 8500, 544, 70),
        ("Q4_K", None, 8500, 1280, 130),
        ("Q4_0", "F16", 70, 4128, 19),
        ("Q4_0", "F16", 70, 4128, 70),
    ],
)
def test_edge_rings_that_go_round(cuda, qtype, gate_type, n, k, tokens):
    small, values = unit_weights(qtype, (67, k))
    (w, chosen), x = tall(small, n), normal((tokens, k))
    expected, gate = x @ values.T, None
    if gate_type:
        small, gate_values = unit_weights(gate_type, (67, k), 1)
        expected, gate = reference.glu("swiglu", x @ gate_values.T, expected), tall(small, n)[0]
    assert_nmse(jg.mul_mat(w, x, gate=gate), expected[:, chosen], GLU_LIMIT[None])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("glu", GLUS)
@native_on_one_cpu_path
def test_every_glu_in_a_batch(native, glu, tokens):
    (w, values), (gate, gate_values) = (unit_weights("Q5_1", (90, 64), seed) for seed in (0, 1))
    x, limit = normal((tokens, 64)), {"glu_limit": 7} if glu == "swiglu_clamp" else {}
    y = jg.mul_mat(w, x, gate=gate, glu=glu, **limit)
    assert_nmse(y, reference.glu(glu, x @ gate_values.T, x @ values.T), GLU_LIMIT[None])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("n", [45, 46])
@pytest.mark.parametrize("dtype", HALVES)
@native_on_one_cpu_path
def test_edge_half_precision_results(native, dtype, n, tokens):
    w, values = unit_weights("Q3_K", (3, n, 256))
    x, bias = normal((3, tokens, 256), dtype=dtype), normal((3, n), 2, dtype)
    y = jg.mul_mat(w, x, bias=bias)
    assert y.dtype == dtype
    assert_nmse(y, x.astype(float) @ values.mT + bias[:, None].astype(float), LIMIT[None])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(
    ("qtype", "n", "k"),
    [
        *[("MXFP4", 31, k) for k in (32, 96, 576, 2880)],
        *[("F8_E4M3", 2, 3), ("F8_E4M3", 31, 257), ("F8_E4M3", 31, 264), ("F16", 31, 4099)],
        *[("Q5_0", 51_865, 96), ("Q3_K", 19, 131_328)],
    ],
)
def test_edge_odd_shapes(cuda, qtype, n, k, tokens):
    (w, values), x = weights(qtype, (n, k)), normal((tokens, k))
    assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("k", [656, 661])
def test_edge_tile_scales_in_a_batch(native, k, tokens):
    scale, x = normal((2, 3, 6), 4), normal((2, tokens, k))
    w, values = weights("F8_E4M3", (2, 270, k), scale=scale)
    gate, gate_values = unit_weights("F8_E4M3", (2, 270, k), 1)
    expected = x @ (values * by_tile(scale, values.shape)).mT
    assert_nmse(jg.mul_mat(w, x), expected, LIMIT_FOR["float weights"])
    through_glu = reference.glu("reglu", x @ gate_values.mT, expected)
    assert_nmse(
        jg.mul_mat(w, x, gate=gate, glu="reglu"),
        through_glu,
        LIMIT_FOR["float weights through a GLU"],
    )


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("qtype", ["Q4_0", "F8_E4M3"])
def test_edge_a_nan_weight_stays_in_its_row_in_a_batch(native, qtype, tokens):
    data = random_blocks(qtype, (40, 96))
    data[4, :2] = 0x7F
    y = jg.mul_mat(jg.QuantizedArray(data, qtype), normal((tokens, 96)))
    assert_array_equal(np.isnan(y), np.tile(np.arange(40) == 4, (tokens, 1)))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("magnitude", [1e-28, 1e30])
def test_a_batch_keeps_float32_range(native, magnitude, tokens):
    (w, values), x = weights("Q4_K", (64, 512)), normal((tokens, 512)) * np.float32(magnitude)
    assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("tokens", TOKENS)
def test_the_largest_scales(native, tokens):
    x = normal((tokens, 256))
    q6_k = random_blocks("Q6_K", (40, 256))
    q6_k[:, 208:] = np.array([65504], "<f2").view(np.uint8)
    q6_k[:, 192] = 128
    mxfp4 = random_blocks("MXFP4", (40, 256))
    mxfp4[:, ::17] += 100
    for qtype, data in [("Q6_K", q6_k), ("MXFP4", mxfp4)]:
        expected = x @ decode(data, qtype).astype(float).T
        assert_nmse(jg.mul_mat(jg.QuantizedArray(data, qtype), x), expected, LIMIT[None])


@pytest.mark.parametrize("tokens", [17, 27, 300])
def test_split_sums_give_the_same_bits_every_time(cuda, tokens):
    w, x = tall(weights("Q4_K", (67, 16_384))[0], 600)[0], normal((tokens, 16_384))
    first = np.asarray(jg.mul_mat(w, x))
    for _ in range(3):
        assert_array_equal(jg.mul_mat(w, x), first)


@pytest.mark.parametrize("tokens", [5, 70])
@native_on_one_cpu_path
def test_edge_operands_written_by_the_call_before(native, tokens):
    @jax.jit
    def chain(x, dense):
        for layer in dense:
            x = jg.mul_mat(jg.quantize(layer * (x[0, 0] != 0), "Q8_0"), x)
        return x

    x, dense = normal((tokens, 256)), normal((3, 256, 256), 2) / 16
    y = chain(x, dense)
    for layer in dense:
        x = x @ decode(jg.quantize(layer, "Q8_0").data, "Q8_0").astype(float).T
    assert_nmse(y, x, 3 * LIMIT[None])


@native_on_one_cpu_path
def test_many_small_matrices(native):
    for tokens in (3, 66):
        (w, values), x = weights("Q8_0", (700, 5, 32)), normal((700, tokens, 32))
        assert_nmse(jg.mul_mat(w, x), x @ values.mT, LIMIT[None])


def test_more_tokens_than_the_scratch_holds(cuda):
    (up, values), (gate, gate_values) = (
        unit_weights("Q4_0", (67, 64)),
        unit_weights("Q8_0", (67, 64)),
    )
    (w, chosen), x = tall(up, 40_000), normal((1500, 64))
    multiply = jax.jit(lambda w, gate, x: jg.mul_mat(w, x, gate=gate)[::7])
    expected = reference.glu("swiglu", x[::7] @ gate_values.T, x[::7] @ values.T)[:, chosen]
    assert_nmse(multiply(w, tall(gate, 40_000)[0], x), expected, GLU_LIMIT[None])


@pytest.mark.parametrize("tokens", [16, 4096])
@pytest.mark.parametrize("gate_type", [None, "Q8_0", "Q4_0"])
def test_scratch_is_at_most_256_mebibytes(cuda, gate_type, tokens):
    def multiply(data, gate_data, x):
        gate = gate_type and jg.QuantizedArray(gate_data, gate_type)
        return jg.mul_mat(jg.QuantizedArray(data, "Q8_0"), x, gate=gate)

    rows = [(1 << 17, jg.QType(name).row_bytes(4096)) for name in ("Q8_0", gate_type or "Q8_0")]
    shapes = [jax.ShapeDtypeStruct(shape, np.uint8) for shape in rows]
    program = (
        jax.jit(multiply).lower(*shapes, jax.numpy.zeros((tokens, 4096), "bfloat16")).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes <= 256 << 20


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
@pytest.mark.parametrize(
    ("matrices", "tokens", "n", "k"),
    [
        (1, 17, 1, 16),
        (3, 70, 45, 1040),
        (1, 1100, 130, 2064),
        (1, 2200, 257, 272),
        (1, 2200, 3, 272),
    ],
)
def test_edge_a_router_of_many_tokens_is_exact(cuda, matrices, tokens, n, k, dtype):
    # Values of one sign would show sums that are truncated.
    w, x = abs(normal((matrices, n, k))), abs(normal((matrices, tokens, k), 2, dtype))
    gain, bias, residual = 2 + normal(k, 3) / 4, normal(n, 4), normal((matrices, tokens, n), 5)

    @jg.fuse
    def products(w, x):
        exactly = {"precision": "highest", "preferred_element_type": "float32"}
        normed = jg.rms_norm(x, gain, preferred_element_type="float32")
        return 0.5 * jg.mul_mat(w, normed, **exactly), residual + jg.mul_mat(
            w, x, bias=bias, **exactly
        )

    assert str(jg.explain(products, w, x)).count("tensor cores") == 2
    of_normed, added = products(w, x)
    assert_nmse(of_normed, 0.5 * reference.rms_norm(x, gain) @ w.mT, LIMIT["highest"])
    assert_nmse(added, residual + x.astype(float) @ w.mT + bias, LIMIT["highest"])
