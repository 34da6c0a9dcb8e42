import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import by_tile, native_on_one_cpu_path, normal, weights
from limits import LIMIT
from numpy import s_
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse
from jaxggml.testing._blocks import random_blocks


def test_it_holds_the_bytes_as_given():
    data = jnp.asarray(random_blocks("Q4_K", (2, 3, 512)))
    w = jg.QuantizedArray(data, "q4_k", scale=2.0)
    assert w.data is data
    assert (w.shape, w.ndim, w.qtype, w.nbytes, len(w)) == ((2, 3, 512), 3, jg.QType.Q4_K, 1736, 2)
    assert repr(w) == "QuantizedArray(Q4_K, shape=(2, 3, 512), scale=(2, 1, 1))"
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)] == [
        ".data",
        ".scale",
    ]
    assert_array_equal(pickle.loads(pickle.dumps(w.mT)).dequantize(), w.dequantize().mT)


@pytest.mark.parametrize(
    ("given", "stored"),
    [((), (2, 1, 1)), ((1,), (2, 1, 1)), ((2,), (2, 1, 1)), ((2, 3, 1), (2, 3, 1))],
)
def test_scales_get_the_rank_of_the_data(given, stored):
    scale = normal(given)
    w, values = weights("Q8_0", (2, 3, 32), scale=scale)
    assert w.scale.shape == stored
    assert_nmse(w.dequantize(), values * scale.reshape(given + (1,) * (3 - len(given))), 1e-14)


@pytest.mark.parametrize(
    ("data", "qtype", "scale", "error", "message"),
    [
        (np.zeros((2, 34), np.int8), "Q8_0", None, TypeError, "uint8 array, got int8"),
        (np.zeros((2, 35), np.uint8), "Q8_0", None, ValueError, r"34 bytes, got shape \(2, 35\)"),
        (np.zeros((2, 34), np.uint8), "F16", None, ValueError, "F16 is not quantized"),
        (np.zeros((2, 34), np.uint8), "Q8_0", np.ones(2), ValueError, r"\(2, 1\), got \(2,\)"),
        (np.zeros((2, 272), np.uint8), "Q8_0", np.ones((1, 2)), ValueError, r"got \(1, 2\)"),
    ],
)
def test_the_constructor_refuses(data, qtype, scale, error, message):
    with pytest.raises(error, match=message):
        jg.QuantizedArray(data, qtype, scale)


KEYS = [
    s_[1],
    s_[-1, 2],
    s_[1, 2, 3],
    s_[:, 1:3],
    s_[..., ::-2, :],
    s_[..., 4, :],
    s_[None, 1, ..., None, :],
    s_[np.array([2, 0, 2])],
    s_[:, :, np.array([[0, 4], [1, 1]])],
    s_[np.array([0, 1]), :, np.array([4, 3])],
    s_[:, np.array([0, 1]), ..., np.array([4, 3]), :],
    s_[np.array([True, False, True])],
    s_[:, np.eye(4, 5, dtype=bool)],
    s_[jnp.array(7)],
    s_[...],
]


@pytest.mark.parametrize("scale_shape", [None, (3, 4, 1, 1), (3, 4, 5, 1)])
def test_indexing_follows_jax(scale_shape):
    w = weights("Q4_0", (3, 4, 5, 64), scale=scale_shape and normal(scale_shape))[0]
    dense = w.dequantize()
    for key in KEYS:
        assert w[key].shape == dense[key].shape, key
        assert_array_equal(w[key].dequantize(), dense[key], str(key))


def test_rows_of_a_matrix_keep_its_single_scale():
    w = weights("Q8_0", (6, 32), scale=3.0)[0]
    assert w[1:4].scale.shape == w[np.array([5, 0])].scale.shape == (1, 1)
    assert [row.shape for row in w] == [(32,)] * 6


@pytest.mark.parametrize("key", [s_[0, 0], s_[:, :16], s_[..., None], s_[0, :, :], s_[..., 0]])
def test_the_last_axis_cannot_be_indexed(key):
    with pytest.raises(IndexError, match=r"shape \(6, 32\)"):
        weights("Q8_0", (6, 32))[0][key]


def test_tiles_are_sliced_whole_or_not_at_all():
    scale = normal((2, 3, 2))
    w, values = weights("F8_E4M3", (2, 300, 130), scale=scale)
    dense = values.astype(np.float32) * by_tile(scale, values.shape)
    for key in [s_[1], s_[:, 128:], s_[0, :256], s_[:, 256:300]]:
        assert_array_equal(w[key].dequantize(), dense[key])
    for key in [s_[:, 1:], s_[:, :100], s_[0, 0], s_[:, ::2], s_[:, np.arange(128)]]:
        with pytest.raises(ValueError, match="would cut a 128x128 scale tile"):
            w[key]


@pytest.mark.parametrize(
    ("w_shape", "batch"),
    [
        ((32, 64), ()),
        ((32, 64), (2, 3)),
        ((2, 32, 64), ()),
        ((2, 32, 64), (3, 1)),
        ((3, 1, 32, 64), (2,)),
    ],
)
@native_on_one_cpu_path
def test_matmul_broadcasts_as_numpy(native, w_shape, batch):
    w, values = weights("Q5_1", w_shape, scale=2.0)
    for view, dense in [(w, 2 * values), (w.mT, 2 * values.mT)]:
        rows, columns = dense.shape[-2:]
        for x in (normal((*batch, 5, rows)), normal(rows)):
            assert_nmse(x @ view, x @ dense, LIMIT[None])
        for x in (jnp.asarray(normal((*batch, columns, 5))), normal(columns)):
            assert_nmse(view @ x, dense @ np.asarray(x), LIMIT[None])


def test_matmul_with_one_row():
    (w, values), x = weights("Q8_0", (64,)), normal((7, 64))
    with jax.default_matmul_precision("highest"):
        assert_nmse(x @ w, x @ values, LIMIT["highest"])
        assert_nmse(w @ x.T, values @ x.T, LIMIT["highest"])
        assert_nmse(w @ x[0], values @ x[0], LIMIT["highest"])


def test_views_and_conversions_refuse_clearly():
    w = weights("Q8_0", (2, 3, 32))[0]
    with pytest.raises(ValueError, match=r"cannot multiply shapes \(31,\) and \(2, 32, 3\)"):
        normal(31) @ w.mT
    with pytest.raises(ValueError, match=r"use \.mT"):
        _ = w.T
    with pytest.raises(ValueError, match="transposed view"):
        w.mT[0]
    with pytest.raises(ValueError, match="cannot split a transposed matrix"):
        jax.vmap(jg.dequantize)(w[0].T)
    with pytest.raises(TypeError, match=r"call \.dequantize\(\)"):
        np.asarray(w)


def test_weights_that_version_0_1_0_pickled_still_load():
    stored = pickle.loads((Path(__file__).parents[1] / "data/weights-0.1.0.pickle").read_bytes())
    values = np.arange(32)[:, None] / 2 * np.ones(2)
    np.testing.assert_array_equal(stored["w"].dequantize(), values)
    np.testing.assert_array_equal(stored["kernel"].dequantize(), values)
    assert stored["qtype"] is jg.QType.Q8_0
    assert b"jaxggml._" not in pickle.dumps(stored)
