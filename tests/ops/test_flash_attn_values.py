"""`flash_attn` on values at which attention tends to break."""

import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import (
    Cache,
    assert_rows,
    check,
    operands,
    precisions,
    random_mask,
    stages,
    stages_and_plain,
)
from cases import normal
from limits import ATTENTION_LIMIT, LIMIT_FOR

import jaxggml as jg
from jaxggml.testing import reference


def float_cache(values, dtype=np.float16):
    return Cache(jnp.asarray(values.astype(dtype)), values.astype(dtype))


@stages_and_plain
@pytest.mark.parametrize("sinks", [None, normal(8)], ids=["", "sinks"])
def test_fully_masked_rows_give_zeros(backend, sinks, size):
    rows = (*size.logits[:3], 1)
    bias = np.where(normal(rows) > 0.5, -np.inf, 0).astype(np.float32)
    check(backend, *operands(size), bias=bias, mask=random_mask(rows), sinks=sinks)


def spoiled(cache, cells, value):
    """The cache's array, with `value` throughout the cells marked in `[B, S, Hkv]`."""
    if not isinstance(cache.array, jg.QuantizedArray):
        return jnp.asarray(np.where(cells[..., None], value, cache.values), cache.array.dtype)
    data, qtype = np.array(cache.array.data), cache.array.qtype
    if cache.array.scale is not None:
        return jg.QuantizedArray(data, qtype, np.where(cells[..., None], value, 1))
    if qtype is jg.QType.F8_E4M3:
        data[cells] = 0x7F
    else:
        blocks = data.reshape(*cells.shape, -1, qtype.block_bytes)
        blocks[cells, :, :2] = np.float16([value]).view(np.uint8)
    return jg.QuantizedArray(data, qtype)


def hiding(how, size):
    """Keywords, and positions that they hide from all queries or from some."""
    start = size.capacity - size.tokens - 40
    mask = random_mask(size.logits, 0.5) & (np.arange(size.capacity) % 7 > 0)
    return {
        "mask": ({"mask": mask}, [0, 7, 140, 141, 294]),
        "bias": ({"bias": np.where(mask, 0, -np.inf).astype(np.float16)}, [0, 7, 140, 141, 294]),
        "causal": ({"is_causal": True, "q_offset": start}, [259, 260, 261, 299]),
        "window": ({"local_window_size": (50, 9), "q_offset": 100}, [0, 49, 50, 109 + size.tokens]),
        "length": ({"key_value_seq_lengths": np.array([131, 0, 140])}, [131, 132, 160, 299]),
    }[how]


def assert_only_those_who_see_are_spoiled(backend, size, how, qtype, scaled=False):
    q, k, v = operands(size, qtype)
    if scaled:
        ones = np.ones((*size.keys[:3], 1))
        k, v = (Cache(jg.QuantizedArray(c.array.data, qtype, ones), c.values) for c in (k, v))
    keywords, positions = hiding(how, size)
    cells = np.zeros(size.keys[:3], bool)
    cells[:, positions] = True
    expected = reference.flash_attn(q, k.values, v.values, **keywords)
    sees = reference.flash_attn(q, k.values, cells[..., None], **keywords)[..., 0] > 0
    assert sees.any()
    assert not sees.all()
    for precision in precisions(backend):
        for value in (np.nan, np.inf):
            bad_k, bad_v = spoiled(k, cells, value), spoiled(v, cells, -value)
            for pair in [(bad_k, v.array), (k.array, bad_v), (bad_k, bad_v)]:
                out = np.asarray(jg.flash_attn(q, *pair, precision=precision, **keywords))
                assert_rows(out[~sees], expected[~sees], ATTENTION_LIMIT[precision])
                # An infinite key may give the logit minus infinity, which hides it.
                if np.isnan(value) or pair[0] is k.array:
                    assert not np.isfinite(out[sees]).any()


HIDINGS = ["mask", "bias", "causal", "window", "length"]


@stages_and_plain
@pytest.mark.parametrize("how", HIDINGS)
def test_hidden_nans_have_no_effect(backend, how, size):
    assert_only_those_who_see_are_spoiled(backend, size, how, "F16")


@stages
@pytest.mark.parametrize("how", HIDINGS)
@pytest.mark.parametrize("qtype", ["F32", "BF16", "F8_E4M3", "Q8_0", "Q4_1", "Q4_0", "IQ4_NL"])
def test_hidden_nans_in_other_types(cuda, qtype, how, size):
    assert_only_those_who_see_are_spoiled(cuda, size._replace(columns=128), how, qtype)


@stages
@pytest.mark.parametrize(
    ("qtype", "scaled", "how"),
    [("Q8_0", False, "causal"), ("F8_E4M3", True, "mask"), ("Q5_1", True, "length")],
)
def test_edge_hidden_nans_in_scales(native, qtype, scaled, how, size):
    assert_only_those_who_see_are_spoiled(native, size._replace(heads=4), how, qtype, scaled)


@stages_and_plain
def test_a_nan_stays_in_its_query(backend, size):
    q, k, v = operands(size)
    expected = reference.flash_attn(q, k.values, v.values)
    bad = np.zeros(q.shape[:3], bool)
    bad[1, 1, 5] = True
    q[bad, 7] = np.nan
    for precision in precisions(backend):
        out, residual = jg.flash_attn(
            q, k.array, v.array, precision=precision, return_residual=True
        )
        assert np.isnan(out[1, 1, 5]).all()
        assert np.isnan(residual[1, 1, 5])
        assert_rows(np.asarray(out)[~bad], expected[~bad], ATTENTION_LIMIT[precision])


@stages
def test_nans_in_padding_queries_give_zeros(native, size):
    (q, k, v), lengths = operands(size), np.array([1, 0, size.tokens - 1])
    q[np.arange(size.tokens) >= lengths[:, None]] = np.nan
    check(native, q, k, v, query_seq_lengths=lengths)


@stages_and_plain
@pytest.mark.parametrize("sign", [-1, 1])
def test_logits_beyond_fifty_thousand(backend, sign, size):
    q, k, v = operands(size)
    keys = k.values.copy()
    q[..., -1], keys[..., -1] = sign * 1024, 512
    check(backend, q, float_cache(keys), v, limit=LIMIT_FOR["huge logits"], **size.causal)


@stages_and_plain
@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -1e30])
def test_a_finite_bias_as_a_mask(backend, low, size):
    mask = random_mask(size.logits) & (np.arange(size.capacity) >= 150)
    mask[:, 3] = False  # All logits of these rows are equal, so they give the mean.
    check(backend, *operands(size), bias=np.where(mask, 0, low).astype(np.float32))


@stages
@pytest.mark.parametrize(
    ("magnitude", "qtype"), [(1e6, "F16"), (1e-20, "F16"), (1e20, "F16"), (1e20, "Q8_0")]
)
def test_queries_beyond_half_precision(native, magnitude, qtype, size):
    q, k, v = operands(size, qtype)
    check(native, q * np.float32(magnitude), k, v, scale=0.125 / magnitude)


@stages_and_plain
def test_products_beyond_half_precision(backend, size):
    q, k, v = operands(size)
    q[:, ::2] /= 1000
    check(backend, q * 1e5, float_cache(k.values * 1e4), v, scale=1e-10)


@stages_and_plain
def test_large_values_over_a_long_context(backend, size):
    size = size._replace(sequences=1, capacity=8200, heads=2, kv_heads=1)
    q, k, v = operands(size)
    check(backend, q / 10, k, float_cache(60_000 + 900 * v.values.astype(np.float32)))


@stages
@pytest.mark.parametrize("step", [-0.5, 0.5])
def test_logits_that_keep_rising_or_falling(native, step, size):
    bias = step * (np.arange(size.capacity, dtype=np.float32) - (step > 0) * size.capacity)
    check(native, *operands(size), bias=bias)
