"""`flash_attn` on and off the edges of its kernels' tiles. sanitize.sh runs the `test_edge_`s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import (
    Size,
    assert_rows,
    cache,
    check,
    large_cache,
    operands,
    ragged,
    random_mask,
    stages,
)
from cases import CACHE_TYPES, normal
from limits import ATTENTION_LIMIT

import jaxggml as jg
from jaxggml.testing import reference


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("qtype", CACHE_TYPES)
def test_edge_caches_that_end_off_alignment(native, qtype, tokens):
    size = Size(1, tokens, 37, heads=9, kv_heads=3, columns=96)
    check(native, *operands(size, qtype))


@pytest.mark.parametrize("tokens", [1, 35])
@pytest.mark.parametrize(
    ("qtype", "columns", "value_columns"),
    [
        *[("Q4_0", 32, 32), ("Q5_0", 64, 64), ("Q8_0", 128, 128), ("IQ4_NL", 256, 256)],
        *[("F16", 80, 80), ("F16", 128, 128), ("BF16", 256, 256), ("F8_E4M3", 128, 128)],
        *[("Q5_1", 192, 128), ("BF16", 64, 160), ("Q4_1", 576, 512), ("F32", 576, 512)],
        *[("F16", 3, 3), ("F8_E4M3", 3, 5), ("BF16", 40, 40), ("F8_E4M3", 100, 100)],
        *[("F32", 100, 1), ("F16", 257, 511)],
    ],
)
def test_edge_head_sizes(native, qtype, columns, value_columns, tokens):
    size = Size(2, tokens, 71, 4, 1, columns, value_columns)
    check(native, *operands(size, qtype), **size.causal)


@pytest.mark.parametrize(
    ("tokens", "group", "kv_heads"),
    [
        *[(1, 1, 1), (1, 1, 8), (1, 3, 3), (1, 4, 8), (1, 8, 1), (1, 16, 3), (1, 128, 1)],
        *[(9, 1, 3), (3, 3, 1), (17, 1, 1), (5, 8, 3), (64, 1, 1), (4, 16, 1), (21, 3, 8)],
        *[(65, 1, 3), (22, 3, 1), (32, 4, 8), (43, 3, 3), (17, 16, 1), (3, 128, 1), (257, 1, 1)],
    ],
)
def test_edge_rows_of_a_cache_head(native, tokens, group, kv_heads):
    size = Size(2, tokens, tokens + 50, group * kv_heads, kv_heads)
    check(native, *operands(size, "Q8_0"), max_bias=8.0 * (group == 3), **size.causal)


@stages
@pytest.mark.parametrize("qtype", ["F16", "Q4_0"])
def test_edge_lengths_around_each_step(native, qtype, size):
    lengths = np.array([1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129])
    size = Size(len(lengths), min(size.tokens, 17), 129, 4, 1, 128)
    check(native, *operands(size, qtype), key_value_seq_lengths=lengths)


@stages
@pytest.mark.parametrize("capacity", [1, 16, 128])
def test_edge_small_capacities(native, capacity, size):
    check(native, *operands(size._replace(capacity=capacity), "Q5_0"))


@pytest.mark.parametrize(
    "size", [Size(40, 1, 200), Size(300, 1, 50, 4, 1), Size(40, 17, 90, 4, 1)], ids=str
)
def test_edge_ragged_batches(native, size):
    check(native, *operands(size, "Q8_0"), **ragged(size))


@pytest.mark.parametrize("tokens", [1, 18])
def test_edge_a_long_cache_is_split(native, tokens):
    size = Size(2, tokens, 4500, 4, 1)
    keywords = ragged(size) | {"q_offset": np.array([700, 4400]), "sinks": 8 + normal(4)}
    check(native, *operands(size, "Q4_0"), **keywords)


def test_a_prompt_of_many_blocks(backend):
    size = Size(2, 600, 1100, 2, 1, 32)
    lengths = {"query_seq_lengths": np.array([600, 290]), "key_value_seq_lengths": 1050}
    check(
        backend,
        *operands(size, "Q8_0"),
        mask=random_mask(size.logits[2:]),
        bias=normal((2, 1, 1, 1100)),
        q_offset=np.array([500, -30]),
        local_window_size=(600, 20),
        **lengths,
    )


@pytest.mark.parametrize("qtype", ["F16", "Q8_0", "F8_E4M3", "Q4_0"])
@pytest.mark.parametrize(
    "size",
    [
        Size(1, 1, 20_000, 32, 8, 128),
        Size(3, 4, 9001, 24, 3, 256),
        Size(40, 1, 2500, 32, 8, 64),
        Size(300, 2, 700, 16, 2, 128),
        Size(1100, 1, 70, 2, 1, 128),
        Size(1, 40, 9001, 8, 2, 128),
        Size(1, 1030, 1030, 8, 2, 128),
        Size(3, 300, 2000, 6, 3, 256),
        Size(40, 70, 700, 8, 8, 64),
        Size(300, 20, 150, 4, 1, 128),
    ],
    ids=str,
)
def test_work_for_a_whole_card(cuda, size, qtype):
    check(cuda, *operands(size, qtype, make=large_cache), **ragged(size))


@stages
@pytest.mark.parametrize("extra", ["window", "mask", "alibi", "nothing live"])
def test_keywords_over_a_long_cache(cuda, extra, size):
    size = size._replace(capacity=6000, columns=128)
    keywords = {
        "window": {"local_window_size": 2500},
        "mask": {"mask": np.arange(6000) // 1500 == 2},
        "alibi": {"max_bias": 16.0, "softcap": 3.0, "sinks": normal(8)},
        "nothing live": {"key_value_seq_lengths": 0},
    }[extra]
    check(cuda, *operands(size, "Q8_0", make=large_cache), **ragged(size) | keywords)


@pytest.mark.parametrize(
    "size",
    [
        Size(5, 20, 16_384, 32, 8, 128),
        Size(1, 20, 70_000, 32, 8, 128),
        Size(2, 20, 530_000, 4, 1, 128),
    ],
    ids=["sequences", "heads", "one head"],
)
def test_edge_a_prompt_over_a_cache_too_large_to_unpack_at_once(cuda, size):
    arrays = operands(size, "Q4_0", make=large_cache)
    check(cuda, *arrays, local_window_size=1500, **ragged(size))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("qtype", "capacity"), [("F16", 1_100_000), ("Q8_0", 2_000_000)])
def test_a_cache_past_four_gigabytes(cuda, qtype, capacity, tokens):
    q, tail = normal((2, tokens, 32, 128)), cache(qtype, (2, 300, 8, 128))

    @jax.jit
    def at_the_end(leaf):
        return jnp.pad(leaf, ((0, 0), (capacity - 300, 0), (0, 0), (0, 0)))

    whole, keywords = jax.tree.map(at_the_end, tail.array), {"local_window_size": 200}
    assert whole.nbytes > 1 << 32
    expected = reference.flash_attn(q, *[tail.values] * 2, q_offset=250, **keywords)
    for precision, limit in ATTENTION_LIMIT.items():
        out = jg.flash_attn(
            q, whole, whole, q_offset=capacity - 50, precision=precision, **keywords
        )
        assert_rows(out, expected, limit)


@pytest.mark.slow
@pytest.mark.parametrize("operand", ["mask", "bias"])
def test_a_mask_past_two_billion_elements(cuda, operand):
    size = Size(1, 4100, 66_000)
    (q, k, v), corner = operands(size, "Q8_0"), random_mask((1, 1, 9, 66_000))

    @jax.jit
    def whole(corner):
        mask = jnp.pad(corner, ((0, 0), (7, 0), (4091, 0), (0, 0)))
        return mask if operand == "mask" else jnp.where(mask, 0, -jnp.inf).astype(jnp.float16)

    last = reference.flash_attn(q[:, -9:], k.values, v.values, mask=corner)
    expected = np.zeros(q.shape)
    expected[:, -9:, -1] = last[:, :, -1]
    for precision, limit in ATTENTION_LIMIT.items():
        out = jg.flash_attn(q, k.array, v.array, precision=precision, **{operand: whole(corner)})
        assert_rows(out, expected, limit)
