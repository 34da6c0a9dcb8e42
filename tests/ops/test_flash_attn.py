"""`flash_attn`: the types of its operands, its keywords and its errors."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from attention_cases import (
    DECODE,
    PROMPT,
    Cache,
    Size,
    assert_rows,
    check,
    operands,
    ragged,
    random_mask,
    stages,
)
from cases import (
    CACHE_TYPES,
    by_tile,
    native_on_one_cpu_path,
    normal,
    on_each_platform,
    on_one_cpu_path,
    weights,
)
from kernel_paths import PLAIN
from limits import ATTENTION_LIMIT, LIMIT_FOR
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing import reference


@stages
@pytest.mark.parametrize("columns", [64, 128, 256])
@pytest.mark.parametrize("qtype", CACHE_TYPES)
def test_every_type_at_the_tuned_head_sizes(cuda, qtype, columns, size):
    size = size._replace(columns=columns, kv_heads=8, heads=32, sequences=2)
    check(cuda, *operands(size, qtype), residual=False, **ragged(size))


@pytest.mark.parametrize("shift", [1, 4])
@pytest.mark.parametrize("k_type", CACHE_TYPES)
def test_mixed_types(native, k_type, shift):
    v_type = CACHE_TYPES[CACHE_TYPES.index(k_type) - shift]
    size = (DECODE if shift == 1 else PROMPT)._replace(columns=128, sequences=1)
    check(native, *operands(size, k_type, v_type), **size.causal)


@pytest.mark.parametrize(("k_type", "v_type"), [CACHE_TYPES[i::5] for i in range(5)])
def test_every_type_on_every_path(backend, k_type, v_type):
    check(backend, *operands(DECODE, k_type, v_type), residual=False)


@stages
def test_float8_arrays(native, size):
    q, *caches = operands(size, "F8_E4M3")
    check(native, q, *(Cache(c.array.data.view(jnp.float8_e4m3fn), c.values) for c in caches))


SCALES = {
    "scalar": ("F8_E4M3", 128, lambda b, s, h: ()),
    "per position": ("F8_E4M3", 128, lambda b, s, h: (b, s)),
    "per head": ("F8_E4M3", 64, lambda b, s, h: (b, s, h, 1)),
    "tiles": ("F8_E4M3", 320, lambda b, s, h: (b, s, 1, 3)),
    "blocks, per position": ("Q4_1", 64, lambda b, s, h: (b, s, 1, 1)),
    "blocks, per head": ("Q8_0", 128, lambda b, s, h: (b, s, h, 1)),
}


def with_scale(cache, scale):
    array = jg.QuantizedArray(cache.array.data, cache.array.qtype, scale)
    factors = np.asarray(array.scale, np.float64)
    tiled = factors.shape[-1] > 1
    return Cache(array, cache.values * (by_tile(factors, array.shape) if tiled else factors))


def scaled_operands(size, layout):
    qtype, columns, scale_shape = SCALES[layout]
    q, k, v = operands(size._replace(columns=columns), qtype)
    shape = scale_shape(*size.keys[:3])
    # Far from 1, and so outside float16's range, as a calibrated scale may take the values.
    k, v = with_scale(k, 1e-6 * normal(shape, 4) / 2), with_scale(v, 1e6 * normal(shape, 5))
    return 1e6 * q, k, v


@stages
@pytest.mark.parametrize("layout", SCALES)
def test_edge_scaled_caches(native, layout, size):
    size = size._replace(sequences=2, capacity=101)
    check(native, *scaled_operands(size, layout), **size.causal)


@pytest.mark.parametrize("layout", ["per position", "per head", "tiles"])
def test_scaled_caches_on_every_path(backend, layout):
    check(backend, *scaled_operands(DECODE, layout), **ragged(DECODE))


@stages
def test_tile_scales_over_256_columns_and_130_heads(native, size):
    size = size._replace(sequences=1, capacity=9, heads=130, kv_heads=130, columns=256)
    q, k, v = operands(size, "F8_E4M3")
    check(native, q, with_scale(k, normal((1, 9, 2, 2)) / 2), with_scale(v, normal((1, 9, 2, 2))))


def all_of(size):
    return {
        **ragged(size),
        "query_seq_lengths": np.array([size.tokens, size.tokens, size.tokens - 1]),
        "local_window_size": (150, 0),
        "scale": 0.2,
        "softcap": 4.0,
        "max_bias": 8.0,
        "sinks": 3 + normal(size.heads, 6),
        "mask": random_mask(size.logits),
        "bias": normal(size.logits[1:], 7),
    }


KEYWORDS = {
    "none": lambda s: {},
    "causal": lambda s: {"is_causal": True},
    "offset": lambda s: s.causal,
    "negative offset": lambda s: {"is_causal": True, "q_offset": -1},
    "traced offset": lambda s: {"is_causal": True, "q_offset": np.array(131)},
    "offsets": lambda s: {"is_causal": True, "q_offset": np.array([-s.tokens // 2, 127, 5000])},
    "far offsets": lambda s: {"is_causal": True, "q_offset": np.array([2**31 - 1, -(2**40), 9])},
    "one length": lambda s: {"key_value_seq_lengths": 97},
    "lengths": lambda s: {"key_value_seq_lengths": np.array([1, 128, 257])},
    "lengths out of range": lambda s: {"key_value_seq_lengths": np.array([0, 2**40, -5])},
    "unsigned lengths": lambda s: {"key_value_seq_lengths": np.uint32([2**32 - 1, 2**31, 5])},
    "query lengths": lambda s: {"query_seq_lengths": np.array([1, -1, s.tokens + 5])},
    "window": lambda s: {"local_window_size": 20, "q_offset": 140},
    "uneven window": lambda s: {"local_window_size": (3, 70), "q_offset": np.array([0, 99, 290])},
    "causal window": lambda s: {"local_window_size": 129, **s.causal},
    "window of one": lambda s: {"local_window_size": 0, "q_offset": 64},
    "huge window": lambda s: {"local_window_size": (2**40, 2**31 - 1), "q_offset": np.array(-7)},
    "window past the end": lambda s: {"local_window_size": 5, "q_offset": s.capacity + 4},
    "scale": lambda s: {"scale": 0.07},
    "negative scale": lambda s: {"scale": -0.15, **s.causal},
    "zero scale": lambda s: {"scale": 0.0, **s.causal},
    "softcap": lambda s: {"softcap": 1.5},
    "wide softcap": lambda s: {"softcap": 5000.0},
    "softcap and bias": lambda s: {"softcap": 2.0, "bias": 3 * normal(s.logits[2:], 7)},
    "alibi": lambda s: {"max_bias": 8.0, **s.causal},
    "alibi both ways": lambda s: {"max_bias": 4.0, "q_offset": np.array([0, 100, -20])},
    "alibi on a bias": lambda s: {"max_bias": 8.0, "bias": 4 * normal(s.logits[2:], 7)},
    "sinks": lambda s: {"sinks": np.float32([5, 6, 7, 0, -np.inf, -200, 20, 8])},
    "half sinks": lambda s: {"sinks": (5 + normal(s.heads)).astype(ml_dtypes.bfloat16)},
    "mask": lambda s: {"mask": random_mask(s.logits)},
    "sparse mask": lambda s: {"mask": random_mask(s.logits, 0.005)},
    "bias": lambda s: {"bias": normal(s.logits, 7)},
    "float16 bias": lambda s: {"bias": normal(s.logits, 7, np.float16)},
    "bfloat16 bias": lambda s: {"bias": normal(s.logits, 7, ml_dtypes.bfloat16)},
    "ragged": ragged,
    "all": all_of,
}


@stages
@pytest.mark.parametrize("name", KEYWORDS)
def test_keywords(native, name, size):
    check(native, *operands(size), **KEYWORDS[name](size))


@pytest.mark.parametrize("backend", PLAIN, indirect=True)
@pytest.mark.parametrize(
    "name",
    [
        *["negative offset", "far offsets", "lengths out of range", "query lengths"],
        *["uneven window", "huge window", "window past the end", "negative scale", "zero scale"],
        *["alibi both ways", "sinks", "bfloat16 bias", "all"],
    ],
)
def test_keywords_in_plain_jax(backend, name):
    check(backend, *operands(DECODE), **KEYWORDS[name](DECODE))


@stages
@pytest.mark.parametrize("qtype", ["F16", "Q8_0"])
def test_edge_all_keywords_at_once(native, qtype, size):
    size = size._replace(capacity=203, heads=12, kv_heads=3, columns=128)
    check(native, *operands(size, qtype), **all_of(size))


@stages
@native_on_one_cpu_path
def test_masks_and_biases_broadcast(native, size):
    size = size._replace(capacity=75)
    forms = [*itertools.product(*((1, n) for n in size.logits)), *(size.logits[i:] for i in (2, 4))]
    arrays = operands(size)
    for mask, bias in zip(forms, reversed(forms), strict=True):
        check(native, *arrays, mask=random_mask(mask), bias=normal(bias, 7))


@stages
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_queries_and_results(native, dtype, size):
    q, k, v = operands(size, "Q8_0")
    check(native, q.astype(dtype), k, v)
    out = jg.flash_attn(q.astype(dtype), k.array, v.array)
    assert out.dtype == dtype
    expected = reference.flash_attn(q.astype(dtype), k.values, v.values)
    assert_rows(out, expected, LIMIT_FOR["16-bit floats"])


@on_one_cpu_path("cpu-plain")
def test_without_the_batch_axis(backend):
    size = Size(1, 5, 40)
    (q, k, v), mask = operands(size, "Q4_0"), random_mask(size.logits[1:])
    out, residual = jg.flash_attn(q[0], k.array[0], v.array[0], None, mask, return_residual=True)
    expected, logsumexp = reference.flash_attn(
        q, k.values, v.values, mask=mask, return_residual=True
    )
    assert_rows(out, expected[0], ATTENTION_LIMIT[None])
    assert residual.dtype == np.float32
    assert_allclose(residual, logsumexp[0], atol=0.1)


@on_one_cpu_path("cpu-plain")
def test_agrees_with_jax(backend):
    size = Size(2, 40, 40)
    q, k, v = operands(size, "F32")
    arguments = q, k.array, v.array, normal(size.logits, 7), random_mask(size.logits)
    # Where a query sees nothing, JAX gives the mean of the values.
    arguments[4][..., np.arange(40), np.arange(40)] = True
    keywords = {
        "implementation": "xla",
        "scale": 0.1,
        "is_causal": True,
        "local_window_size": (12, 3),
        "query_seq_lengths": np.int32([40, 25]),
        "key_value_seq_lengths": np.int32([40, 30]),
    }
    with jax.default_matmul_precision("highest"):
        ours = jg.flash_attn(*arguments, **keywords)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.jit(lambda *a: jax.nn.dot_product_attention(*a, **keywords))(
            *map(np.asarray, arguments)
        )
    assert_rows(ours, np.float64(theirs), ATTENTION_LIMIT["highest"])


@stages
def test_every_run_gives_the_same_bits(native, size):
    size = size._replace(capacity=3000)
    q, k, v = operands(size, "Q8_0")
    first, *others = (jg.flash_attn(q, k.array, v.array, **ragged(size)) for _ in range(4))
    assert_array_equal(others, [first] * 3)


@pytest.mark.parametrize("empty", Size._fields[:4] + Size._fields[5:])
@on_each_platform()
def test_empty_operands(backend, empty):
    b, t, s, h, kv_heads, d, dv = Size(2, 3, 5, 4, 2, 32, 64)._replace(**{empty: 0})
    k, v = jg.quantize(np.zeros((b, s, kv_heads, d)), "Q8_0"), np.ones((b, s, kv_heads, dv))
    out, residual = jg.flash_attn(np.ones((b, t, h, d)), k, v, return_residual=True)
    assert_allclose(out, np.full((b, t, h, dv), s > 0), rtol=1e-6, strict=False)
    assert (out.shape, residual.shape) == ((b, t, h, dv), (b, t, h))
    assert_allclose(residual, np.log(s) if s else -np.inf, rtol=1e-6)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float16)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"q": np.ones((2, 3, 4, 32), int)}, TypeError, "q must be a float array"),
        ({"k": np.ones((2, 5, 2, 32), np.int8)}, TypeError, "k must be a float array"),
        ({"q": floats(3, 4, 32)}, ValueError, r"needs q \[B, T, H, D\].* got q \(3, 4, 32\)"),
        ({"q": floats(1, 3, 4, 32)}, ValueError, r"needs q .* got q \(1, 3, 4, 32\)"),
        ({"k": floats(2, 5, 2, 64)}, ValueError, r"needs q .* k \(2, 5, 2, 64\)"),
        ({"v": floats(2, 6, 2, 32)}, ValueError, r"needs q .* v \(2, 6, 2, 32\)"),
        ({"v": floats()}, ValueError, r"needs q .* v \(\)"),
        ({"q": floats(2, 3, 5, 32)}, ValueError, "the cache's heads must divide the query heads"),
        ({"k": floats(2, 5, 2, 577)}, ValueError, "heads of k hold at most 576 values"),
        ({"v": floats(2, 5, 2, 513)}, ValueError, "heads of v hold at most 512 values"),
        (dict.fromkeys("kv", floats(2, 2**30, 2, 32)), ValueError, r"T and S are at most 2\*\*30"),
        ({"mask": np.ones(5)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(4, bool)}, ValueError, r"mask of shape \(4,\) does not broadcast"),
        ({"bias": np.ones(5, bool)}, TypeError, "bias must be a float array"),
        ({"bias": floats(1, 2, 4, 3, 5)}, ValueError, r"bias of .* the logits' \(2, 4, 3, 5\)"),
        ({"sinks": floats(2)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"q_offset": 1.5}, TypeError, "q_offset must be integers"),
        ({"q_offset": np.ones(3, int)}, ValueError, r"q_offset must be a scalar or \[2\]"),
        ({"query_seq_lengths": np.ones((2, 1), int)}, ValueError, "query_seq_lengths must be a"),
        ({"key_value_seq_lengths": floats(2)}, TypeError, "key_value_seq_lengths must be integers"),
        ({"scale": 0.5}, TypeError, "scale must be a static number"),
        ({"local_window_size": 4}, ValueError, "local_window_size must be one or two static"),
    ],
)
def test_refuses_traced_operands(arrays, error, message):
    fitting = {"q": floats(2, 3, 4, 32), "k": floats(2, 5, 2, 32), "v": floats(2, 5, 2, 32)}
    with pytest.raises(error, match=f"flash_attn: {message}"):
        jax.eval_shape(jg.flash_attn, **fitting | arrays)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"softcap": -1}, ValueError, "softcap must be at least 0"),
        ({"max_bias": -1}, ValueError, "max_bias must be at least 0"),
        ({"local_window_size": -1}, ValueError, "local_window_size must be .* from 0 up, got -1"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be one or two"),
        ({"implementation": "triton"}, ValueError, "unknown implementation 'triton'"),
        ({"precision": "best"}, ValueError, ".*precision"),
        ({"preferred_element_type": np.int32}, TypeError, "the result must be a float type"),
    ],
)
def test_refuses_keywords(keywords, error, message):
    with pytest.raises(error, match=f"flash_attn: {message}"):
        jg.flash_attn(*[np.ones((1, 2, 32))] * 3, **keywords)


def test_refuses_quantized_arrays_that_are_no_caches():
    q, blocks = np.ones((1, 32, 32)), weights("Q8_0", (1, 32, 32))[0]
    with pytest.raises(TypeError, match=r"flash_attn: v is MXFP4, but a cache must be one of F32"):
        jg.flash_attn(q, q, weights("MXFP4", q.shape)[0])
    with pytest.raises(ValueError, match="flash_attn: k is a transposed view"):
        jg.flash_attn(q, blocks.mT, q)
    with pytest.raises(TypeError, match="flash_attn: q must be a float array"):
        jg.flash_attn(blocks, q, q)
