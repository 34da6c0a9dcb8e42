"""Shapes and values at which kernels tend to break. sanitize.sh runs the `test_edge_` ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    ALL_TYPES,
    by_tile,
    native_on_one_cpu_path,
    normal,
    on_each_platform,
    unit_weights,
    weights,
)
from limits import GLU_LIMIT, LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import block_sizes, decode, random_blocks

precisions = pytest.mark.parametrize("precision", LIMIT)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_edge_buffers_that_end_off_alignment(native, qtype):
    block = block_sizes(qtype)[0]
    for rows, blocks in [(1, 1), (31, 3)]:
        w, values = weights(qtype, (rows, blocks * block))
        # With one row, it takes several tokens for the rounding error to average out.
        x = normal((11, blocks * block))
        assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])
        assert_nmse(np.stack([jg.mul_mat(w, token) for token in x]), x @ values.T, LIMIT[None])
        few = x[:2] if block == 1 else x  # More would take F32 weights to XLA's GEMM.
        assert_nmse(jg.mul_mat(w, few, precision="highest"), few @ values.T, LIMIT["highest"])
        assert_array_equal(jg.dequantize(w), values.astype(np.float32))


@precisions
@pytest.mark.parametrize(
    ("qtype", "k"),
    [
        *[(qtype, k) for qtype in ("Q8_0", "MXFP4") for k in (32, 96, 576, 2880, 14368)],
        *[("Q6_K", 768), ("Q6_K", 14336), ("IQ1_S", 2304), ("Q1_0", 11008)],
        *[("F8_E4M3", 3), ("F8_E4M3", 257), ("F16", 4099), ("F32", 2052), ("BF16", 4096)],
    ],
)
def test_edge_row_lengths(native, qtype, k, precision):
    w, values = weights(qtype, (31, k))
    x = normal((1, k))
    assert_nmse(jg.mul_mat(w, x, precision=precision), x @ values.T, LIMIT[precision])


@precisions
@pytest.mark.parametrize(("qtype", "k"), [("Q4_0", 100_000), ("Q3_K", 131_328), ("F16", 40_001)])
def test_edge_rows_longer_than_shared_memory(native, qtype, k, precision):
    (w, values), (gate, gate_values) = (unit_weights(qtype, (19, k), seed) for seed in (0, 1))
    x, bias = normal((1, k)), normal(19, 2)
    y = jg.mul_mat(w, x, bias=bias, gate=gate, gate_bias=bias, precision=precision)
    expected = reference.glu("swiglu", x @ gate_values.T + bias, x @ values.T + bias)
    assert_nmse(y, expected, LIMIT_FOR["very long rows"] if precision else GLU_LIMIT[None])


@pytest.mark.parametrize("k", [257, 40_000])
def test_edge_tile_scales(native, k):
    scale, x = normal((2, -(-k // 128))), normal((1, k))
    w, values = weights("F8_E4M3", (130, k), scale=scale)
    assert_nmse(jg.mul_mat(w, x), x @ (values * by_tile(scale, values.shape)).T, LIMIT["highest"])


@pytest.mark.parametrize("tokens", [2, 12])
@native_on_one_cpu_path
def test_edge_an_odd_vocabulary(native, tokens):
    (w, values), (gate, gate_values) = (unit_weights("Q5_0", (51_865, 96), seed) for seed in (0, 1))
    x, bias = normal((tokens, 96)), normal(51_865, 2)
    y = jg.mul_mat(w, x, bias=bias, gate=gate, precision="highest")
    assert_nmse(
        y, reference.glu("swiglu", x @ gate_values.T, x @ values.T + bias), LIMIT["highest"]
    )


@pytest.mark.parametrize("qtype", ["Q4_0", "F8_E4M3"])
def test_edge_a_nan_weight_stays_in_its_row(backend, qtype):
    data = random_blocks(qtype, (9, 96))
    data[4, :2] = 0x7F
    y = jg.mul_mat(jg.QuantizedArray(data, qtype), normal(96))
    assert_array_equal(np.isnan(y), np.arange(9) == 4)


@pytest.mark.parametrize("tokens", [1, 4, 70])
@pytest.mark.parametrize("qtype", ["Q4_1", "Q4_K", "Q5_K", "F16"])
def test_activations_beyond_half_precision(backend, qtype, tokens):
    w, values = weights(qtype, (64, 512))
    # Sums of 32 that pass 65,504, then single values that do.
    for x in (3000 + 100 * normal((tokens, 512)), 1e7 * normal((tokens, 512))):
        assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_rounding_keeps_float32_range(native, magnitude):
    (w, values), x = weights("Q4_K", (64, 512)), normal(512) * np.float32(magnitude)
    assert_nmse(jg.mul_mat(w, x), values @ x, LIMIT[None])


@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize("glu", [None, "reglu", "swiglu_oai"])
def test_zeros_give_zeros_and_nan_stays_in_its_token(backend, glu, tokens):
    w, x = weights("Q4_K", (40, 512))[0], normal((tokens, 512))
    keywords = {"gate": w, "glu": glu} if glu else {}
    clean = np.asarray(jg.mul_mat(w, x, **keywords))
    x = x.copy()
    x[0], x[1, 77] = 0, np.nan
    y = np.asarray(jg.mul_mat(w, x, **keywords))
    assert_array_equal(y[0], 0)
    assert np.isnan(y[1]).all()
    assert_array_equal(y[2:], clean[2:])


@precisions
@pytest.mark.parametrize("qtype", ["Q4_K", "Q8_0", "IQ2_XS", "F8_E4M3"])
def test_a_token_has_the_same_bits_in_any_small_batch(native, qtype, precision):
    w, x = weights(qtype, (300, 1024))[0], normal((8, 1024))
    apart = [jg.mul_mat(w, token, precision=precision) for token in x]
    assert_array_equal(jg.mul_mat(w, x, precision=precision), np.stack(apart))


@native_on_one_cpu_path
def test_edge_weights_written_by_the_call_before(native):
    @jax.jit
    def chain(x, dense):
        for layer in dense:
            x = jg.mul_mat(jg.quantize(layer * jnp.sign(x[0]), "Q8_0"), x, precision="highest")
        return x

    x, dense = normal(256), normal((6, 256, 256), 2) / 16
    y = chain(x, dense)
    for layer in dense:
        x = decode(jg.quantize(layer, "Q8_0").data, "Q8_0").astype(float) @ x * np.sign(x[0])
    assert_nmse(y, x, LIMIT["highest"])
    assert_array_equal(chain(normal(256), dense), y)


@pytest.mark.parametrize(("n", "k", "tokens"), [(0, 32, 2), (4, 0, 2), (4, 32, 0)])
@on_each_platform()
def test_empty_operands(backend, n, k, tokens):
    w = jg.quantize(np.ones((3, n, k), np.float32), "Q8_0")
    x, bias = np.ones((tokens, k), np.float32), np.ones(n, np.float32)
    assert_array_equal(jg.mul_mat(w[0], x, bias=bias), np.ones((tokens, n)))
    assert_array_equal(jg.mul_mat_id(w, x, np.zeros((tokens, 2), int)), np.zeros((tokens, 2, n)))
    assert w.dequantize().shape == (3, n, k)
    assert jg.get_rows(w[0], np.zeros(tokens, int)).shape == (tokens, k)


@pytest.mark.slow
def test_a_stack_past_four_gigabytes(native):
    last, values = weights("Q8_0", (4096, 4096))
    data = jax.jit(lambda last: jnp.zeros((245, *last.shape), np.uint8).at[-1].set(last))(last.data)
    w = jg.QuantizedArray(data, "Q8_0")
    assert data.size > 1 << 32
    for tokens in (1, 400, 3000) if native.startswith("cuda") else (1,):
        x = normal((tokens, 4096))
        assert_nmse(jg.mul_mat_id(w, x, np.full((tokens, 1), 244))[:, 0], x @ values.T, LIMIT[None])

    @jax.jit
    def as_one_matrix(data, x):
        tall = jg.QuantizedArray(data.reshape(-1, data.shape[-1]), "Q8_0")
        return jg.mul_mat(tall, x)[:, -4096:], jg.get_rows(tall, len(tall) - 1)

    for tokens in (1, 5, 20, 200) if native.startswith("cuda") else (1,):
        x = normal((tokens, 4096))
        y, row = as_one_matrix(data, x)
        assert_nmse(y, x @ values.T, LIMIT[None])
    assert_array_equal(row, values[-1].astype(np.float32))


@pytest.mark.slow
def test_results_past_two_billion_elements(native):
    (w, values), x = weights("Q8_0", (1, 1 << 16, 32)), normal((33_000, 32), dtype=np.float16)
    expected = values[0] @ x[-1]
    assert_nmse(jg.mul_mat_id(w, x, np.zeros((33_000, 1), int))[-1, 0], expected, LIMIT[None])
    assert_nmse(jg.mul_mat(w[0], x)[-1], expected, LIMIT[None])
    table, rows = weights("Q8_0", (2, 1 << 16))
    last = jg.get_rows(table, np.ones(33_000, int), dtype=np.float16)[-1]
    assert_array_equal(last, rows[1].astype(np.float16))
