import jax
import numpy as np
import pytest
from cases import ALL_TYPES, by_tile, normal, weights
from numpy.testing import assert_array_equal

import jaxggml as jg


def take(values, ids, axis=0):
    """np.take, with zeros for ids out of range."""
    ids, size = np.asarray(ids), values.shape[axis]
    padded = np.concatenate([values, np.zeros_like(values.take([0], axis))], axis)
    return padded.take(np.where((ids >= 0) & (ids < size), ids, size), axis).astype(np.float32)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type(native, qtype):
    w, values = weights(qtype, (11, 768))
    ids = np.array([[10, 0, 3], [3, -1, 11]])
    assert_array_equal(jg.get_rows(w, ids), take(values, ids))


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_any_axis_with_scales(backend, axis):
    scale = normal((3, 4, 5, 1))
    w, values = weights("Q5_0", (3, 4, 5, 96), scale=scale)
    ids = np.array([[2, -1], [0, 5], [4, 2**31 - 1]])
    expected = take(values.astype(np.float32) * scale, ids, axis)
    assert_array_equal(jg.get_rows(w, ids, axis=axis), expected)


@pytest.mark.parametrize("width", [1, 3, 257])
def test_narrow_fp8_tables(backend, width):
    scale = normal((2, -(-width // 128)))
    w, values = weights("F8_E4M3", (131, width), scale=scale)
    expected = take(values.astype(np.float32) * by_tile(scale, values.shape), [130, 5, 131])
    assert_array_equal(jg.get_rows(w, [130, 5, 131]), expected)


def test_a_scalar_id_and_a_half_result(backend):
    w, values = weights("Q4_K", (4, 256))
    row = jg.get_rows(w, 2, dtype=np.float16)
    assert row.dtype == np.float16
    assert_array_equal(row, values[2].astype(np.float16))


@pytest.mark.parametrize("x64", [False, True])
def test_wide_ids_do_not_wrap_into_range(x64):
    w, values = weights("Q8_0", (4, 32))
    ids = np.array([2**32 + 1, -(2**32) + 1, 1])
    with jax.enable_x64(x64):
        assert_array_equal(jg.get_rows(w, ids), take(values, ids))


@pytest.mark.parametrize(
    ("ids", "keywords", "error", "message"),
    [
        ([0], {}, ValueError, r"shape \(2, 3, 32\), so axis is required"),
        ([0], {"axis": -1}, ValueError, "axis -1"),
        ([0], {"axis": -4}, ValueError, "axis -4"),
        ([0.5], {"axis": 0}, TypeError, "ids must be integers"),
        ([0], {"axis": 0, "dtype": np.int8}, TypeError, "float type"),
    ],
)
def test_refuses(ids, keywords, error, message):
    with pytest.raises(error, match=message):
        jg.get_rows(weights("Q8_0", (2, 3, 32))[0], ids, **keywords)
