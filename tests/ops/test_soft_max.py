"""`soft_max` against float64 NumPy."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import native_on_one_cpu_path, normal, on_one_cpu_path, primitives
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing import reference

BF16 = ml_dtypes.bfloat16


def check(x, dtype=None, **keywords):
    """Every value must be close, so that no large one hides a wrong small one."""
    y = jg.soft_max(x, preferred_element_type=dtype, **keywords)
    assert (y.shape, y.dtype) == (x.shape, dtype or x.dtype)
    info = ml_dtypes.finfo(y.dtype)
    atol = max(float(info.smallest_subnormal), 1e-37)
    rtol = 1e-5 + float(info.eps) / 2
    assert_allclose(
        np.asarray(y, np.float64), reference.soft_max(x, **keywords), rtol, atol, equal_nan=False
    )


def coins(shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.7


# Aligned and odd lengths for a part of a warp, a warp, a thread block and several.
LENGTHS = [1, 3, 8, 13, 24, 77, 128, 255, 520, 1001, 4096, 8191, 20_000, 50_257, 262_144]


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("length", LENGTHS)
def test_edge_every_length(native, length, dtype):
    x = normal((3, 1 if length > 10_000 else 7, length), dtype=dtype)
    bias, mask = normal(x.shape[1:], 2, np.float16), coins((3, 1, length))
    check(x, scale=2.5, mask=mask, bias=bias, max_bias=2.0, sinks=normal(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("length", [5, 40, 99, 512, 777, 3000, 9000, 16_385, 32_768, 140_000])
def test_edge_enough_rows_to_fill_the_card(cuda, length, dtype):
    rows = 2**22 // length + 1
    ends = np.random.default_rng(0).integers(0, length + 1, (rows, 1))
    check(normal((rows, length), dtype=dtype), mask=np.arange(length) < ends)


@pytest.mark.parametrize("length", [40, 41])
@pytest.mark.parametrize(
    ("x_type", "bias_type", "result_type"),
    list(itertools.permutations([np.float32, np.float16, BF16])),
)
def test_edge_mixed_types(backend, x_type, bias_type, result_type, length):
    x, bias = normal((5, length), dtype=x_type), normal(length, 2, bias_type)
    check(x, result_type, scale=-0.5, bias=bias)


@pytest.mark.parametrize(
    ("mask", "bias"),
    [
        ((), ()),
        ((16,), (5, 1)),
        ((3, 1, 1), (2, 1, 1, 5, 16)),
        ((2, 1, 3, 1, 16), (4, 1, 5, 16)),
        ((2, 4, 3, 5, 16), (4, 3, 5, 16)),
    ],
)
def test_edge_broadcasting(backend, mask, bias):
    check(normal((2, 4, 3, 5, 16)), mask=coins(mask), bias=normal(bias, 2), sinks=normal(3))


@on_one_cpu_path("cpu-plain")
def test_broadcasting_along_many_axes(backend):
    check(normal((2,) * 11), mask=coins((2, 1) * 5 + (2,)))


@native_on_one_cpu_path
def test_broadcasts_are_not_materialized(native):
    x, mask, bias = normal((4, 8, 64, 256)), coins((4, 1, 1, 256)), normal((64, 256))
    function = jax.jit(lambda x, mask, bias: jg.soft_max(x, mask=mask, bias=bias, max_bias=8.0))
    assert function.lower(x, mask, bias).compile().memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize("shape", [(9,), (2, 9), (1, 2, 9), (8, 2, 9), (2, 12, 2, 9)])
def test_alibi_and_sinks_follow_the_heads(backend, shape):
    sinks = 3 * normal(shape[-3] if len(shape) > 2 else 1, dtype=BF16)
    check(normal(shape), bias=-np.arange(9, dtype=np.float32), max_bias=8.0, sinks=sinks)


@pytest.mark.parametrize("sinks", [None, np.float32([-np.inf, 2])])
@pytest.mark.parametrize("length", [9, 2048, 140_000])
def test_edge_hidden_values_have_no_effect(backend, length, sinks):
    x, bias, mask = normal((2, 3, length)), normal((3, length), 2), coins((3, length))
    bias[~coins(bias.shape, 1)] = -np.inf
    mask[0], bias[1] = False, -np.inf
    mask[2, : length * 3 // 4] = False
    x[0, ~mask | np.isinf(bias)], x[1, ~mask | np.isinf(bias)] = np.nan, np.inf
    bias[~mask] = np.nan
    keywords = {"mask": mask, "bias": bias, "max_bias": 2.0, "sinks": sinks}
    check(x, **keywords)
    assert not np.asarray(jg.soft_max(x, **keywords))[:, :2].any()


@pytest.mark.parametrize("length", [6, 140_000])
def test_extreme_logits(backend, length):
    limits = np.finfo(np.float32)
    x = normal((4, length)).round() + np.float32([[-6e4], [1e6], [limits.min], [limits.max]])
    mask = np.arange(length) % 2 == 1
    # The reference's own sums would lose the differences.
    expected = reference.soft_max(x - x.max(1, keepdims=True), mask=mask)
    assert_allclose(jg.soft_max(x, mask=mask), expected, 1e-5)


def test_a_sink_far_above_or_below(backend):
    check(normal((2, 1, 5)), sinks=np.float32([200, -200]))


@pytest.mark.parametrize("length", [3, 140_000])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_logit_spoils_only_its_row(backend, bad, length):
    x = normal((3, length))
    x[1, -1] = bad
    y = np.asarray(jg.soft_max(x))
    assert np.isnan(y[1]).all()
    assert_allclose(y[::2], reference.soft_max(x[::2]), 1e-5)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 2, 5)])
@on_one_cpu_path("cpu-plain")
def test_nothing_to_do(backend, shape):
    assert jg.soft_max(np.zeros(shape), bias=np.zeros(shape[-1]), max_bias=1.0).shape == shape


@on_one_cpu_path("cpu-plain")
def test_x64_mode(backend):
    with jax.enable_x64():
        check(np.float64(normal((2, 3, 5))), bias=np.ones(5), max_bias=1.0, sinks=np.ones(2))


@pytest.mark.parametrize(
    "mapped", [["x"], ["mask"], ["sinks"], ["x", "bias", "mask"]], ids="+".join
)
@pytest.mark.parametrize("shape", [(2, 8), (3, 2, 8)])
def test_vmap_is_one_call_that_equals_a_loop(mapped, shape):
    heads = shape[0] if len(shape) == 3 else 1
    every = {"x": normal((4, *shape)), "mask": coins((4, 8)), "bias": normal((4, 2, 8), 2)}
    every["sinks"] = normal((4, heads))

    def element(i):
        return {name: value[i if name in mapped else 0] for name, value in every.items()}

    function = jax.vmap(lambda own: jg.soft_max(**element(0) | own, max_bias=4.0))
    batch = {name: every[name] for name in mapped}
    assert_allclose(
        function(batch), [reference.soft_max(**element(i), max_bias=4.0) for i in range(4)], 1e-5
    )
    assert not {"scan", "while"} & set(primitives(function, batch))


@pytest.mark.slow
def test_past_2_31_elements(native):
    rows, length = 2**19 + 1, 4096
    last, shown = normal(length, dtype=BF16), coins(length)

    @jax.jit
    def ends(last, shown):
        is_last = jnp.arange(rows)[:, None] == rows - 1
        y = jg.soft_max(jnp.where(is_last, last, 0), mask=shown | ~is_last)
        return y[0], y[rows - 1 :][0]

    first, result = ends(last, shown)
    assert_array_equal(first, np.full(length, 1 / length, BF16))
    assert_allclose(np.float64(result), reference.soft_max(last, mask=shown), 2**-7)


@pytest.mark.parametrize(
    ("x", "keywords", "error", "message"),
    [
        (np.float32(1), {}, ValueError, "got a scalar"),
        (np.zeros(3, int), {}, TypeError, "x must be a float array"),
        (np.zeros(3), {"mask": np.zeros(3)}, TypeError, "mask must be boolean"),
        (np.zeros(3), {"bias": np.zeros(3, bool)}, TypeError, "bias must be a float array"),
        (np.zeros(3), {"bias": np.zeros((2, 3))}, ValueError, r"bias of shape \(2, 3\) does not"),
        (np.zeros(3), {"max_bias": 8.0}, ValueError, "max_bias needs a bias"),
        (np.zeros(3), {"max_bias": -1.0, "bias": 0.0}, ValueError, "max_bias must be at least 0"),
        (np.zeros(3), {"scale": np.inf}, ValueError, "scale must be finite"),
        (np.zeros((2, 1, 3)), {"sinks": np.zeros(3)}, ValueError, r"sinks must have shape \(2,\)"),
    ],
)
def test_refuses(x, keywords, error, message):
    with pytest.raises(error, match=f"soft_max: .*{message}"):
        jg.soft_max(x, **keywords)


def test_the_documented_arguments_may_be_positional():
    shares = jg.soft_max(np.log(np.float32([1, 2, 3])), 2.0, np.array([True, True, False]))
    np.testing.assert_allclose(shares, [0.2, 0.8, 0], rtol=1e-5)
