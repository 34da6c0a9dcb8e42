"""Latent caches, pages and ragged tokens, in `flash_attn` and `rope_store`."""

import functools

import jax
import numpy as np
import pytest
from attention_cases import Cache, assert_rows, cache, check, random_mask
from cases import (
    CACHE_TYPES,
    native_on_one_cpu_path,
    normal,
    on_each_platform,
    on_one_cpu_path,
    primitives,
)
from limits import ATTENTION_LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

NO_VALUES = Cache(None, None)
# With 4 queries to a cache head, these reach CUDA's kernel for few queries and the one for many.
each_stage = pytest.mark.parametrize("tokens", [2, 40], ids=["decode", "prompt"])


def queries(*shape):
    return 1.5 * normal(shape)


def shuffled(sequences, each, pages):
    return np.random.default_rng(3).permutation(pages)[: sequences * each].reshape(sequences, each)


def at_the_end(lengths, tokens):
    """Keywords for causal queries that are the last of each sequence's positions."""
    return {"is_causal": True, "q_offset": np.subtract(lengths, tokens)}


@each_stage
@pytest.mark.parametrize("qtype", CACHE_TYPES)
@native_on_one_cpu_path
def test_edge_latent_in_every_type(native, qtype, tokens):
    keys = cache(qtype, (2, 150, 1, 576))
    keywords = at_the_end([150, 77], tokens)
    check(native, queries(2, tokens, 5, 576), keys, NO_VALUES, value_size=512, **keywords)


@each_stage
@pytest.mark.parametrize(
    ("heads", "columns", "values"),
    [((4, 2), 96, 64), ((4, 1), 64, 64), ((3, 1), 41, 7), ((40, 1), 288, 256)],
)
@on_one_cpu_path("cpu-plain")
def test_edge_latent_sizes(backend, heads, columns, values, tokens):
    q, keys = queries(2, tokens, heads[0], columns), cache("F16", (2, 90, heads[1], columns))
    check(backend, q, keys, NO_VALUES, value_size=values, **at_the_end([90, 41], tokens))


def test_latent_decoding_with_many_heads(cuda):
    keys, lengths = cache("BF16", (3, 1500, 1, 576)), [1500, 1, 700]
    check(cuda, queries(3, 1, 128, 576), keys, NO_VALUES, value_size=512, **at_the_end(lengths, 1))


@each_stage
@on_one_cpu_path("cpu-plain")
def test_a_hidden_nan_in_a_latent_cache_has_no_effect(backend, tokens):
    q, keys = queries(1, tokens, 4, 576), cache("BF16", (1, 100, 1, 576))
    mask = np.arange(100) != 50
    spoilt = keys.array.at[:, 50].set(np.nan).at[:, 90:].set(np.inf)
    keywords = {"mask": mask, "value_size": 512, **at_the_end(90, tokens)}
    check(backend, q, Cache(spoilt, keys.values), NO_VALUES, **keywords)
    seeing = jg.flash_attn(q, spoilt, None, value_size=512, **at_the_end(90, tokens))
    assert np.isnan(seeing).any(-1).all()


@each_stage
@pytest.mark.parametrize("qtype", CACHE_TYPES)
@native_on_one_cpu_path
def test_edge_pages_in_every_type(native, qtype, tokens):
    k, v = (cache(qtype, (25, 16, 2, 96), seed) for seed in (2, 3))
    keywords = at_the_end([112, 45, 97], tokens)
    check(native, queries(3, tokens, 8, 96), k, v, page_table=shuffled(3, 7, 25), **keywords)


@each_stage
@pytest.mark.parametrize(("size", "columns"), [(1, 64), (7, 64), (16, 64), (48, 128), (256, 256)])
@on_one_cpu_path("cpu-plain")
def test_edge_page_sizes(backend, size, columns, tokens):
    each = -(-300 // size)
    k, v = (cache("Q8_0", (2 * each, size, 2, columns), seed) for seed in (2, 3))
    keywords = {"page_table": shuffled(2, each, 2 * each), **at_the_end([300, 130], tokens)}
    check(backend, queries(2, tokens, 8, columns), k, v, **keywords)


@each_stage
@pytest.mark.parametrize("latent", [False, True])
@on_one_cpu_path("cpu-plain")
def test_edge_a_page_id_out_of_range_hides_its_page(backend, tokens, latent):
    k, v = (cache("F16", (12, 16, 1, 64), seed) for seed in (2, 3))
    table = shuffled(3, 4, 12)
    table[0, 1], table[0, 3], table[1], table[2, 0] = (
        -1,
        12,
        [2**31 - 1, -(2**31), 2**27, 2**40],
        -5,
    )
    unused = np.setdiff1d(np.arange(12), table)
    k, v = (Cache(c.array.at[unused].set(np.nan), c.values) for c in (k, v))
    keywords = {"page_table": table, "value_size": 64}
    check(backend, queries(3, tokens, 4, 64), k, NO_VALUES if latent else v, **keywords)


@each_stage
@on_one_cpu_path("cpu-plain")
def test_pages_behind_a_window_can_go_to_others(backend, tokens):
    k, v = (cache("Q8_0", (20, 16, 2, 64), seed) for seed in (2, 3))
    q, table = queries(1, tokens, 8, 64), shuffled(1, 20, 20)
    attend = functools.partial(
        jg.flash_attn, q, k.array, v.array, q_offset=250, local_window_size=(30, 0)
    )
    dropped = table.copy()
    dropped[0, :13], dropped[0, 19] = np.resize([-1, table[0, 15], 99], 13), -1
    assert_array_equal(attend(page_table=dropped), attend(page_table=table))


STARTS = np.array([2, 3, 3, 140, 141, 146, 166, 167])  # Of 170 tokens.
LENGTHS = np.array([100, 30, 160, 1, 77, 20, 160])
RAGGED = {
    "causal": lambda: at_the_end(LENGTHS, np.diff(STARTS)),
    "lengths": lambda: {"key_value_seq_lengths": LENGTHS, "sinks": normal(8)},
    "window": lambda: {"q_offset": 9, "local_window_size": (20, 3), "softcap": 2.0},
    "mask": lambda: {"mask": random_mask((170, 160)), "bias": normal((8, 1, 160))},
    "bias": lambda: {"mask": random_mask(160), "bias": normal((8, 170, 160)), "max_bias": 8.0},
    "alibi": lambda: {"max_bias": 8.0, **at_the_end(LENGTHS, np.diff(STARTS))},
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("paged", [False, True], ids=["rows", "pages"])
@on_one_cpu_path("cpu-plain")
def test_edge_ragged_tokens(backend, name, paged):
    k, v = (cache("Q8_0", (36, 32, 2, 64) if paged else (7, 160, 2, 64), seed) for seed in (2, 3))
    q = queries(170, 8, 64)
    q[:2] = q[167:] = np.nan
    table = shuffled(7, 5, 36) if paged else None
    check(backend, q, k, v, query_starts=STARTS, page_table=table, **RAGGED[name]())


@pytest.mark.parametrize(
    ("types", "columns"),
    [
        *[(("F16", "F16"), (n, n)) for n in (64, 80, 256, 512)],
        *[(("BF16", "BF16"), sizes) for sizes in ((128, 128), (192, 128), (320, 400))],
        (("F16", "BF16"), (128, 128)),
        (("Q5_1", "F8_E4M3"), (256, 256)),
        (("Q8_0", "Q4_0"), (512, 512)),
        (("F32", "F32"), (37, 21)),
    ],
    ids=str,
)
def test_edge_ragged_pages_in_each_shape_of_tile(cuda, types, columns):
    k, v = (cache(t, (36, 32, 1, n), len(t) + n) for t, n in zip(types, columns, strict=True))
    keywords = {"query_starts": STARTS, "page_table": shuffled(7, 5, 36), **RAGGED["causal"]()}
    check(cuda, queries(170, 4, columns[0]), k, v, **keywords)


@pytest.mark.parametrize("qtype", ["F16", "F32"])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["key", "value"])
@on_one_cpu_path("cpu-plain")
def test_a_nan_reaches_only_the_ragged_tokens_that_see_it(backend, qtype, spoilt):
    caches = [cache(qtype, (2, 130, 1, 64), seed).array for seed in (2, 3)]
    caches[spoilt] = caches[spoilt].at[1, 70, 0, 5].set(np.nan).at[:, 100:].set(np.nan)
    out = jg.flash_attn(queries(103, 4, 64), *caches, query_starts=[0, 3, 103], is_causal=True)
    assert np.isfinite(out[:73]).all() and np.isnan(out[73:]).any(-1).all()


@pytest.mark.parametrize("name", ["causal", "window", "mask"])
@pytest.mark.parametrize("qtype", ["F16", "Q8_0"])
def test_edge_prompts_with_heads_of_512(cuda, qtype, name):
    k, v = (cache(qtype, (2, 160, 2, 512), seed) for seed in (2, 3))
    keywords = at_the_end([160, 90], 170) if name == "causal" else RAGGED[name]()
    check(cuda, queries(2, 170, 8, 512), k, v, **keywords)


def test_edge_ragged_latent_pages(native):
    keywords = {"query_starts": STARTS, "page_table": shuffled(7, 10, 70), **RAGGED["causal"]()}
    keys = cache("Q4_0", (70, 16, 1, 576))
    check(native, queries(170, 3, 576), keys, NO_VALUES, value_size=512, **keywords)


def test_a_long_prompt_among_many_decoding_sequences(cuda):
    counts = np.resize([1, 1, 0, 3, 1, 1, 30], 90)
    counts[40], lengths = 700, np.arange(90) * 11 % 900 + 30
    lengths[40] = 1024
    k, v = (cache("BF16", (300, 64, 2, 128), seed) for seed in (2, 3))
    table = np.random.default_rng(3).integers(0, 300, (90, 16))
    keywords = {"query_starts": np.cumsum([0, *counts]), **at_the_end(lengths, counts)}
    check(cuda, queries(counts.sum() + 200, 8, 128), k, v, page_table=table, **keywords)


@on_each_platform("cpu-plain")
@pytest.mark.parametrize("starts", [[0], [3, 3, 3]])
def test_tokens_that_are_all_padding(backend, starts):
    kv = cache("F16", (len(starts) - 1, 8, 1, 32))
    check(backend, queries(5, 2, 32), kv, kv, query_starts=np.array(starts), sinks=normal(2))


def test_edge_traced_starts_that_make_no_sense_stay_in_bounds(native):
    starts = jax.device_put(np.int32([140, -7, 2**31 - 1, 3, 150, 0, 150, 20]))
    kv = cache("F16", (7, 40, 1, 32)).array
    assert np.isfinite(jg.flash_attn(queries(150, 2, 32), kv, kv, query_starts=starts)[140:]).all()


@on_each_platform()
def test_vmap_over_tables_is_one_call_on_one_pool(backend):
    kv, q, tables = cache("Q8_0", (12, 16, 1, 32)), queries(3, 2, 1, 4, 32), shuffled(6, 2, 12)

    def attend(q, table):
        return jg.flash_attn(q, kv.array, kv.array, page_table=table, precision="highest")

    args = q, tables.reshape(3, 2, 2)
    assert "scan" not in primitives(jax.vmap(attend), *args)
    expected = reference.flash_attn(q.reshape(6, 1, 4, 32), kv.values, kv.values, page_table=tables)
    assert_rows(jax.vmap(attend)(*args).reshape(6, 1, 4, 32), expected, ATTENTION_LIMIT["highest"])


def raw(cache):
    return np.asarray(cache.data if isinstance(cache, jg.QuantizedArray) else cache).view(np.uint8)


@pytest.mark.parametrize("types", [("Q8_0", "F16"), ("BF16", None), ("Q4_1", None)], ids=str)
@pytest.mark.parametrize(("paged", "ragged"), [(True, False), (False, True), (True, True)])
@on_one_cpu_path("cpu-plain")
def test_edge_rope_store_writes_what_a_plain_batch_does(backend, types, paged, ragged):
    """Sequence 0 starts before its cache, 1 is empty, 2 meets a missing page, and 3 runs out."""
    counts, offsets, table = np.array([5, 0, 6, 4]), np.array([-2, 3, 2, 10]), shuffled(4, 3, 13)
    table[2, 1], is_live = 13, np.arange(6) < counts[:, None]
    q, k, v, angles = (
        normal((4, 6, *last), i) for i, last in enumerate([(3, 64), (2, 64), (2, 32), (8,)])
    )
    by_token = q, k, v if types[1] else None, np.cos(angles), np.sin(angles)

    def store(by_token, cells, **layout):
        q, k, v, cos, sin = by_token
        caches = [
            t and jg.empty_cache((*cells, 2, n), t) for t, n in zip(types, (64, 32), strict=True)
        ]
        return jg.rope_store(q, k, v, *caches, cos=cos, sin=sin, offset=offsets, start=40, **layout)

    expected_q, *expected = store(by_token, (4, 12), lengths=counts)
    layout = {"page_table": table if paged else None, "lengths": counts}
    if ragged:
        layout |= {"lengths": None, "query_starts": np.cumsum([1, *counts])}
        by_token = jax.tree.map(
            lambda x: np.concatenate([x[0, :1], x[is_live], x[0, :2]]), by_token
        )
    new_q, *caches = store(by_token, (13, 4) if paged else (4, 12), **layout)
    assert_nmse(new_q, reference.rope(by_token[0], *by_token[3:], start=40), 1e-13)
    assert_nmse(new_q[1:-2] if ragged else new_q[is_live], expected_q[is_live], 1e-13)
    assert (caches[1] is None) == (types[1] is None)
    for written, rows in zip(caches, expected, strict=True):
        if written is None:
            continue
        wanted = raw(rows)
        if paged:
            wanted = np.zeros((14, 4, *wanted.shape[2:]), np.uint8)
            wanted[table] = raw(rows).reshape(4, 3, 4, *wanted.shape[2:])
        assert wanted.any()
        assert_array_equal(raw(written), wanted[:13])


@on_one_cpu_path("cpu-plain")
def test_a_latent_cache_turns_back_from_its_hadamard_matrix(backend):
    q, k, angles = queries(1, 30, 4, 576), normal((1, 30, 1, 576), 2), normal((30, 32), 3)
    turn = {"cos": np.cos(angles), "sin": np.sin(angles), "start": 512}
    empty = jg.empty_cache(k.shape, "Q8_0")
    new_q, keys, _ = jg.rope_store(q, k, None, empty, None, **turn, hadamard=True)
    out = jg.flash_attn(new_q, keys, None, value_size=512, is_causal=True, hadamard=True)
    q, k = (reference.rope(x, **turn) for x in (q, k))
    assert_nmse(out, reference.flash_attn(q, k, None, value_size=512, is_causal=True), 3e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "without v, value_size must say"),
        ({"v": None, "value_size": 65}, "a static integer up to 64; got 65"),
        ({"value_size": 32}, r"value_size is 32, but v has shape \(2, 8, 1, 64\)"),
        ({"v": None, "value_size": 48, "hadamard": True}, "value_size must be a multiple of 32"),
        ({"page_table": [0, 1]}, r"page_table must be \[2, P\]"),
        ({"page_table": [[0]], "q": normal((3, 2, 64))}, r"k \[pages, page_size, Hkv, D\]"),
        ({"query_starts": [0, 1, 3]}, r"needs q \[tokens, H, D\]"),
        ({"query_starts": [0, 3], "q": normal((3, 2, 64))}, "query_starts has 1 sequences, but k"),
        (
            {"query_starts": [0, 1, 3], "q": normal((3, 2, 64)), "query_seq_lengths": 1},
            "leave out query_seq_lengths",
        ),
    ],
)
def test_flash_attn_refuses(change, message):
    kv = jg.empty_cache((2, 8, 1, 64), "Q8_0")
    with pytest.raises(ValueError, match=f"flash_attn: .*{message}"):
        jg.flash_attn(**{"q": normal((2, 3, 2, 64)), "k": kv, "v": kv} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "pass both v and values or, for latent attention, neither"),
        ({"page_table": [[0], [1]], "values": normal((2, 4, 1, 8))}, "the same pages"),
        ({"page_table": [[0]]}, r"page_table must be \[2, P\]"),
        ({"query_starts": [0, 1, 2]}, r"needs q \[tokens, H, D\]"),
    ],
)
def test_rope_store_refuses(change, message):
    given = dict.fromkeys("qkv", normal((2, 3, 1, 8))) | dict.fromkeys(
        ("cos", "sin"), normal((3, 4))
    )
    with pytest.raises(ValueError, match=f"rope_store: .*{message}"):
        jg.rope_store(**given | dict.fromkeys(("keys", "values"), normal((2, 5, 1, 8))) | change)
