"""Decoders and encoders against the gguf package and against ggml itself."""

from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import ENCODED, by_tile, normal, weights
from kernel_paths import PLAIN
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse
from jaxggml.testing._blocks import FLOATS, FORMATS, block_sizes, decode

GGML = dict(np.load(Path(__file__).parents[1] / "data" / "ggml.npz"))
BLOCK_ENCODED = [name for name in ENCODED if name != "F8_E4M3"]


def test_types_have_ggml_names_ids_and_sizes():
    assert {qtype.name for qtype in jg.QType} == {*FORMATS, *FLOATS}
    ids = {**{t.name: t.value for t in gguf.GGMLQuantizationType}, "Q2_0": 42, "F8_E4M3": 43}
    for qtype in jg.QType:
        assert qtype == ids[qtype.name]
        assert (qtype.block_size, qtype.block_bytes) == block_sizes(qtype)
        assert jg.QType(qtype.name.lower()) is qtype
    with pytest.raises(ValueError, match="unknown tensor type 'Q4_K_M'"):
        jg.QType("Q4_K_M")


@pytest.mark.parametrize("qtype", FORMATS)
def test_dequantize_equals_the_reference(backend, qtype):
    # Enough blocks to reach every entry of the largest codebook.
    w, values = weights(qtype, (3, 67, 1280))
    assert_array_equal(jg.dequantize(w), values.astype(np.float32))


@pytest.mark.parametrize("qtype", ["Q1_0", "Q2_0", "NVFP4"])
def test_dequantize_equals_ggml(backend, qtype):
    blocks, values = GGML[f"{qtype}.blocks"], GGML[f"{qtype}.values"]
    assert_array_equal(jg.QuantizedArray(blocks, qtype).dequantize(), values)
    assert_array_equal(decode(blocks, qtype), values)


def test_every_half_scale_decodes(backend):
    halves = np.arange(1 << 16, dtype="<u2")
    data = np.ones((1 << 16, 34), np.uint8)
    data[:, :2] = halves[:, None].view(np.uint8)
    values = jg.QuantizedArray(data, "Q8_0").dequantize()
    assert_array_equal(values[:, 5], halves.view("<f2").astype(np.float32))


def test_every_fp8_byte_decodes_in_products(backend):
    data = np.arange(256, dtype=np.uint8)[:, None]
    y = jg.mul_mat(jg.QuantizedArray(data, "F8_E4M3"), np.ones(1, np.float32))
    assert_array_equal(y, decode(data, "F8_E4M3")[:, 0])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_dequantize_rounds_once_to_half_types(backend, dtype):
    # The factors reach float16's subnormals and its infinity.
    scale = np.logspace(-8, 6, 64, dtype=np.float32)[:, None]
    w, values = weights("Q6_K", (64, 512), scale=scale)
    with np.errstate(over="ignore"):
        expected = (values.astype(np.float32) * scale).astype(dtype)
    assert_array_equal(np.asarray(jg.dequantize(w, dtype), np.float32), expected.astype(np.float32))


def test_dequantize_applies_tile_scales(backend):
    scale = normal((2, 2, 3))
    w, values = weights("F8_E4M3", (2, 130, 257), scale=scale)
    assert_array_equal(w.dequantize(), values.astype(np.float32) * by_tile(scale, values.shape))


@pytest.mark.parametrize("qtype", BLOCK_ENCODED)
def test_quantize_gives_ggml_bytes(native, qtype):
    assert_array_equal(jg.quantize(GGML["x"], qtype).data, GGML[f"{qtype}.encoded"])


@pytest.mark.parametrize("qtype", [name for name in BLOCK_ENCODED if name != "IQ4_NL"])
def test_quantize_gives_the_gguf_package_bytes(native, qtype):
    x = normal((3, 301, 320), dtype=ml_dtypes.bfloat16)
    expected = gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[qtype])
    assert_array_equal(jg.quantize(x, qtype).data, expected)


@pytest.mark.parametrize("backend", PLAIN, indirect=True)
@pytest.mark.parametrize("qtype", BLOCK_ENCODED)
def test_plain_quantize_differs_from_ggml_only_at_ties(backend, qtype):
    ordinary = slice(0, 48)
    ours = np.asarray(jg.quantize(GGML["x"][ordinary], qtype).data)
    assert np.mean(ours != GGML[f"{qtype}.encoded"][ordinary]) < 0.005


@pytest.mark.parametrize("qtype", BLOCK_ENCODED)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(backend, qtype, bad):
    x = normal((2, 64))
    x[1, 40] = bad
    finite = np.isfinite(jg.quantize(x, qtype).dequantize())
    assert not finite[1, 40]
    assert finite[0].all()
    assert finite[1, :32].all()


def test_fp8_rounds_to_even_and_saturates(backend):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    data = jg.quantize(x, "F8_E4M3", scale=1.0).data
    assert_array_equal(decode(data, "F8_E4M3"), expected)


def test_fp8_defaults_to_one_scale_per_matrix(backend):
    x = normal((3, 5, 7)) * np.float32([1e-6, 0, 1e6])[:, None, None]
    w = jg.quantize(x, "f8_e4m3")
    peaks = np.abs(x).max((1, 2))
    np.testing.assert_allclose(w.scale.ravel(), [peaks[0] / 448, 1, peaks[2] / 448], rtol=1e-6)
    np.testing.assert_allclose(w.dequantize(), x, rtol=1 / 16)


def test_quantize_divides_by_a_given_scale(backend):
    scale = np.float32([[1e-3, 1e3], [1, 1e6]])
    x = normal((130, 200)) * by_tile(scale, (130, 200))
    w = jg.quantize(x, "F8_E4M3", scale=scale)
    assert_nmse(w.dequantize() / by_tile(scale, x.shape), normal((130, 200)), 1e-3)


@pytest.mark.parametrize("qtype", FLOATS)
def test_float_types_are_plain_casts(qtype):
    x = normal((3, 5))
    w = jg.quantize(x, qtype)
    assert isinstance(w, jax.Array)
    assert_array_equal(jg.dequantize(w), x.astype(FLOATS[qtype]).astype(np.float32))


@pytest.mark.parametrize(
    ("x", "qtype", "keywords", "error", "message"),
    [
        (np.zeros((2, 48)), "Q4_0", {}, ValueError, r"32 values, got shape \(2, 48\)"),
        (np.zeros((2, 32), int), "Q4_0", {}, TypeError, "must be a float array"),
        (np.zeros((2, 32)), "F16", {"scale": 2.0}, ValueError, "cannot carry a scale"),
        (np.zeros((2, 32)), "Q8_0", {"importance": jnp.ones(3)}, ValueError, "does not fit"),
    ],
)
def test_quantize_refuses(x, qtype, keywords, error, message):
    with pytest.raises(error, match=message):
        jg.quantize(x, qtype, **keywords)
