"""One token of a few sequences over 16-bit floats, for which CUDA has a kernel of its own."""

import numpy as np
import pytest
from attention_cases import Cache, Size, cache, check, operands, ragged
from cases import normal

import jaxggml as jg

SIZE = Size(3, 1, 700, columns=128)


@pytest.mark.parametrize("qtype", ["F16", "BF16"])
@pytest.mark.parametrize(
    ("heads", "columns"),
    [
        ((3, 3), (32, 32)),
        ((16, 2), (64, 128)),
        ((9, 1), (128, 96)),
        ((34, 2), (192, 128)),
        ((4, 2), (256, 256)),
        ((8, 1), (512, 512)),
    ],
)
def test_edge_heads(cuda, qtype, heads, columns):
    size = Size(3, 1, 333, *heads, *columns)
    check(cuda, *operands(size, qtype), **ragged(size))


@pytest.mark.parametrize("heads", [5, 20])
@pytest.mark.parametrize("length", [100, 2500])
def test_edge_latent_heads(cuda, heads, length):
    q, keys = normal((2, 1, heads, 576)), cache("F16", (2, 2500, 1, 576))
    keywords = {"is_causal": True, "q_offset": np.array([length - 1, 30]), "value_size": 512}
    check(cuda, q, keys, Cache(None, None), **keywords)


def test_edge_lengths_around_each_step(cuda):
    lengths = np.array([0, 1, 15, 16, 17, 127, 128, 129, 256, 257])
    check(cuda, *operands(Size(10, 1, 257, 4, 1)), key_value_seq_lengths=lengths)


def test_edge_more_positions_than_the_card_takes_at_once(cuda):
    size = Size(4, 1, 3000, 16, 16)
    q, k, v = operands(size)
    rising = np.linspace(0.2, 3, size.capacity, dtype=np.float16)[:, None, None]
    check(cuda, q, Cache(k.array * rising, k.values * rising), v, **ragged(size))


@pytest.mark.parametrize(
    "keywords",
    [
        {"local_window_size": (200, 0)},
        {"sinks": normal((8,), 5)},
        {"query_seq_lengths": np.array([1, 0, 1])},
        {"scale": -0.05},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_edge_keywords(cuda, keywords):
    check(cuda, *operands(SIZE), is_causal=True, q_offset=np.array([5, 699, 403]), **keywords)


def test_edge_only_a_nan_that_the_token_sees_reaches_it(cuda):
    q, k, v = operands(SIZE)
    spoilt = np.r_[:101, 302:700]
    k, v = (Cache(own.array.at[:, spoilt].set(np.nan), own.values) for own in (k, v))
    keywords = {"is_causal": True, "local_window_size": (200, 0)}
    check(cuda, q, k, v, q_offset=301, **keywords)
    result = jg.flash_attn(q, k.array, v.array, q_offset=np.array([300, 301, 302]), **keywords)
    assert np.isnan(result).all((1, 2, 3)).tolist() == [True, False, True]


def test_edge_pages_that_are_shuffled_or_missing(cuda):
    k, v = (cache("F16", (70, 16, 2, 64), seed) for seed in (2, 3))
    table = np.random.default_rng(3).permutation(70)[:60].reshape(3, 20)
    table[0, 1], table[0, 9], table[1], table[2, -1] = -1, 70, 2**27, -5
    unused = np.setdiff1d(np.arange(70), table)
    k, v = (Cache(own.array.at[unused].set(np.nan), own.values) for own in (k, v))
    check(cuda, normal((3, 1, 8, 64)), k, v, page_table=table, is_causal=True, q_offset=310)
