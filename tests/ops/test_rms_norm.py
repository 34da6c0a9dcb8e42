import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import native_on_one_cpu_path, normal, on_one_cpu_path, primitives
from derivatives import assert_trees, in_float64
from limits import GRADIENT_LIMIT
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing.reference import rms_norm

BF16 = ml_dtypes.bfloat16


def assert_close(actual, expected, dtype=np.float32):
    """To a few units in float32's last place, or to one in that of a narrower type."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    rtol = max(float(jnp.finfo(dtype).eps), 1e-5)
    assert_allclose(np.asarray(actual, np.float64), expected, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("columns", [1, 7, 8, 128, 256, 264, 4096, 4104, 20001])
@on_one_cpu_path("cpu-plain")
def test_edge_row_lengths(backend, columns):
    x, gain = normal((3, 3, columns)) * np.float32([[1e-3], [1], [1e6]]), normal(columns, 2)
    assert_close(jg.rms_norm(x, gain), rms_norm(x, gain))


@pytest.mark.parametrize(
    ("columns", "x_type", "gain_type", "result_type"),
    [
        (72, BF16, np.float16, None),
        (33, np.float16, BF16, None),
        (33, np.float32, np.float32, BF16),
        (4104, BF16, BF16, np.float32),
        (72, ml_dtypes.float8_e4m3fn, np.float32, np.float16),
    ],
)
@on_one_cpu_path("cpu-plain")
def test_edge_types(backend, columns, x_type, gain_type, result_type):
    # The squares are past float16's range.
    x, gain = (100 * normal((2, 3, columns))).astype(x_type), normal(columns, 2, gain_type)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y = jg.rms_norm(x, gain, preferred_element_type=result_type)
    assert_close(y, rms_norm(x, gain), result_type or x_type)


@on_one_cpu_path("cpu-plain")
def test_eps_and_no_gain(backend):
    x = 1e-4 * normal(40)
    for eps in (0, 1e-8, 2):
        assert_close(jg.rms_norm(x, eps=eps), rms_norm(x, eps=eps))


@native_on_one_cpu_path
def test_more_rows_than_16_bits_count(native):
    x = normal((70001, 8))
    assert_close(jg.rms_norm(x), rms_norm(x))


@on_one_cpu_path("cpu-plain")
def test_a_nan_stays_in_its_row_and_zeros_stay_zeros(backend):
    x = normal((5, 100))
    x[1, 99], x[3] = np.nan, 0
    y = np.asarray(jg.rms_norm(x))
    assert np.isnan(y[1]).all()
    assert_array_equal(y[3], 0)
    assert_close(y[::2], rms_norm(x[::2]))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,)])
def test_empty(shape):
    assert jg.rms_norm(normal(shape), normal(shape[-1])).shape == shape


@pytest.mark.parametrize("axes", [(1, None), (None, 1), (1, 1)])
def test_vmap(axes):
    x, gain = normal((2, 3, 16)), normal((16, 3), 2)
    x, gain = x if axes[0] else x[:, 0], gain if axes[1] else gain[:, 0]
    expected = [
        rms_norm(x[:, i] if axes[0] else x, gain[:, i] if axes[1] else gain) for i in range(3)
    ]
    mapped = jax.vmap(jg.rms_norm, axes)
    assert_close(mapped(x, gain), np.stack(expected))
    assert ("scan" in primitives(mapped, x, gain)) == bool(axes[1])


@on_one_cpu_path("cpu-plain")
def test_x64_mode(backend):
    x, gain = normal((2, 24), dtype=np.float64), normal(24, 2, np.float64)
    with jax.enable_x64():
        assert_close(jg.rms_norm(x, gain), rms_norm(x, gain), np.float64)
        assert_close(jg.rms_norm(np.float32(x), gain), rms_norm(x, gain))


@pytest.mark.parametrize(
    ("error", "message", "keywords"),
    [
        (ValueError, "got a scalar", {"x": 1.0}),
        (TypeError, r"x must be a float array, got int32\[8\]", {"x": np.ones(8, np.int32)}),
        (TypeError, "gain must be a float array", {"gain": np.ones(8, np.int32)}),
        (ValueError, r"gain must have shape \(8,\), got \(1, 8\)", {"gain": np.ones((1, 8))}),
        (ValueError, "eps", {"eps": -1e-6}),
        (ValueError, "eps", {"eps": np.nan}),
        (TypeError, "float type of 16 bits or more", {"preferred_element_type": np.int32}),
    ],
)
def test_errors(error, message, keywords):
    with pytest.raises(error, match=f"rms_norm: .*{message}"):
        jg.rms_norm(**{"x": normal((2, 8))} | keywords)


def test_a_traced_eps_is_an_error():
    with pytest.raises(TypeError, match="rms_norm: eps"):
        jax.jit(lambda eps: jg.rms_norm(normal(8), eps=eps))(1e-6)


def test_eps_may_be_the_third_argument():
    np.testing.assert_allclose(
        jg.rms_norm(np.float32([2, -2]), np.float32([1, 3]), 12.0), [0.5, -1.5]
    )


@pytest.mark.parametrize("shape", [(37, 5), (19, 128), (5, 1000), (3, 1031), (2, 5120)])
def test_edge_derivatives(cuda, shape):
    x, d, gain = normal(shape), normal(shape, 2), normal(shape[1], 3)

    def both_modes(norm):
        return lambda x, d: (jax.jvp(norm, [x], [d])[1], jax.vjp(norm, x)[1](d)[0])

    ours = both_modes(lambda x: jg.rms_norm(x, gain, 0.25))
    dense = both_modes(lambda x: x * gain / jnp.sqrt((x * x).mean(1, keepdims=True) + 0.25))
    assert_trees(jax.jit(ours)(x, d), in_float64(dense, x, d), GRADIENT_LIMIT["highest"])
