"""The formats that `quantize` searches for, read back by decoders that share no code with it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import ENCODED, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from make_search_fixture import FIXTURE, SEARCHED, WEIGHTED, error, weights_and_importance
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._core import native as _native
from jaxggml.testing import assert_nmse, reference

GGML_ERRORS = np.load(FIXTURE)
X, IMPORTANCE = weights_and_importance()


def decoded(x, qtype, importance=None):
    """Every call has the shapes of X and IMPORTANCE, so that each format compiles twice at most."""
    w = jg.quantize(x, qtype, importance=importance, scale=1.0 if qtype == "NVFP4" else None)
    with np.errstate(invalid="ignore"):
        return reference.dequantize(w)


@pytest.mark.parametrize("qtype", SEARCHED)
def test_the_error_is_at_most_that_of_ggml(qtype):
    # Q1_0 has one best answer, which both find.
    assert error(X, decoded(X, qtype)) <= GGML_ERRORS[qtype] * (1 + 1e-6)


@pytest.mark.parametrize("qtype", WEIGHTED)
def test_an_importance_lowers_the_weighted_error(qtype):
    weighted = error(X, decoded(X, qtype, IMPORTANCE), IMPORTANCE)
    assert weighted <= GGML_ERRORS[f"{qtype}.weighted"]
    assert weighted < error(X, decoded(X, qtype), IMPORTANCE)


@pytest.mark.parametrize("qtype", WEIGHTED)
def test_every_path_gives_the_same_bytes(qtype):
    x = normal((2, 21, 768), dtype=ml_dtypes.bfloat16)  # Several tasks, and a last one in part.
    importance = np.exp(normal((2, 768)))
    results = []
    for path in _native.paths("cpu"):  # Plain JAX calls back to the host, as other platforms do.
        with _native.forced("cpu", path), jax.default_device(jax.devices("cpu")[0]):
            results.append(jg.quantize(x, qtype, importance=importance, scale=1.0).data)
    for result in results[1:]:
        assert_array_equal(result, results[0])


@pytest.mark.parametrize("qtype", WEIGHTED)
def test_extreme_values(qtype):
    x = X.copy()
    x[0], x[1], x[2], x[3] = 0, 1e-42, 1e-20 * X[2], np.copysign(3e38, X[3])
    x[4, 300], x[5, 300], x[6] = np.nan, -np.inf, 0.37
    values, usual = decoded(x, qtype, IMPORTANCE), decoded(X, qtype, IMPORTANCE)
    assert_array_equal(values[:3], 0)
    assert np.isfinite(values[3]).all()
    assert np.median(values[3] * np.sign(x[3])) > 2000
    assert error(x[6], values[6], IMPORTANCE) < 0.1  # No codebook has equal values in every size.
    if qtype == "NVFP4":  # It has no NaN.
        assert_array_equal(values[4:6, 300], [0, -6 * 448])
    else:
        assert np.isnan(values[4:6, 300]).all()
    assert_array_equal(values[4:6, :256], usual[4:6, :256])
    assert_array_equal(values[7:], usual[7:])


@pytest.mark.parametrize("qtype", WEIGHTED)
def test_extreme_importances(qtype):
    even = decoded(X, qtype, np.ones_like(IMPORTANCE))
    for value in (0, -1, np.nan, np.inf):
        assert_array_equal(decoded(X, qtype, np.full_like(IMPORTANCE, value)), even)
    assert_array_equal(decoded(X, qtype, 2**60 * IMPORTANCE), decoded(X, qtype, IMPORTANCE))
    # Columns of no importance still get values that are near theirs.
    half = np.float32(np.arange(len(IMPORTANCE)) % 2)
    assert error(X, decoded(X, qtype, half), 1 - half) < 1


@pytest.mark.parametrize("qtype", ["TQ1_0", "TQ2_0", "Q2_0"])
def test_ternary_weights_stay_exact(qtype):
    x = np.float32(np.clip(np.round(normal(X.shape)), -1, 1) * 0.046875)
    assert_array_equal(decoded(x, qtype), x)


@pytest.mark.parametrize("qtype", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_whole_tensors_get_the_bytes_of_single_blocks(native, qtype):
    """On CPU, only a scale keeps `quantize` from taking many blocks at once."""
    rng = np.random.default_rng(0)
    ties = rng.integers(-254, 255, (64, 96)) / 2 * rng.choice([1, 1 / 3, 2**-20], (64, 1))
    wide = normal((64, 96)) * np.logspace(-30, 30, 64)[:, None]
    below_powers = np.logspace(-30, 15, 46, base=2)[:, None] * np.linspace(-1 + 2**-24, 0.9, 96)
    x = np.float32([*below_powers, *ties, *np.round(ties / 60), *np.abs(ties), *wide, np.zeros(96)])
    x[[0, 1], 5] = np.nan, np.inf
    assert_array_equal(jg.quantize(x, qtype).data, jg.quantize(x, qtype, scale=1.0).data)


@pytest.mark.parametrize("qtype", sorted(set(ENCODED) - set(WEIGHTED)))
def test_formats_with_no_choice_ignore_an_importance(qtype):
    assert_array_equal(
        jg.quantize(X, qtype, importance=IMPORTANCE).data, jg.quantize(X, qtype).data
    )


def test_each_matrix_has_its_own_importance(backend):
    x, importance = normal((3, 5, 256)), np.exp(2 * normal((3, 256)))

    def quantize(x, importance):
        return jg.quantize(x, "Q3_K", importance=importance).data

    expected = np.stack([quantize(*pair) for pair in zip(x, importance, strict=True)])
    assert_array_equal(quantize(x, importance), expected)
    assert_array_equal(jax.vmap(quantize)(x, importance), expected)
    assert_array_equal(jax.vmap(quantize)(x[:, 0], importance), expected[:, 0])
    assert_array_equal(jax.jit(jg.fuse(quantize))(x, importance), expected)
    assert_array_equal(quantize(x, importance[1])[1], expected[1])


def test_nvfp4_defaults_to_one_scale_per_matrix():
    x = normal((3, 8, 64)) * np.float32([1e-9, 1, 1e9])[:, None, None]
    w = jg.quantize(x, "NVFP4")
    np.testing.assert_allclose(w.scale.ravel(), np.abs(x).max((1, 2)) / (6 * 448), rtol=1e-6)
    for values, matrix in zip(reference.dequantize(w), x, strict=True):
        assert_nmse(values, matrix, 1e-2)


@pytest.mark.parametrize("path", _native.paths("cpu")[:: len(_native.paths("cpu")) - 1])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, "y")])
def test_each_device_quantizes_its_own_part(path, spec):
    x, importance = normal((2, 4, 512)), np.exp(normal((2, 512)))
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with _native.forced("cpu", path):
        w = jg.quantize(jax.device_put(x, NamedSharding(mesh, spec)), "Q4_K", importance=importance)
    assert w.data.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    assert_array_equal(w.data, jg.quantize(x, "Q4_K", importance=importance).data)


def test_empty_arrays_and_derivatives():
    assert jg.quantize(np.zeros((0, 256)), "Q4_K", importance=np.ones(256)).shape == (0, 256)
    with pytest.raises(TypeError, match="rounding to Q4_K has no derivative"):
        jax.grad(lambda x: jg.quantize(x, "Q4_K").dequantize().sum())(jnp.ones((1, 256)))
