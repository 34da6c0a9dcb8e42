"""`rope_store` and then `flash_attn` for one token, which CUDA runs as one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import assert_rows, cache
from cases import normal
from fusion import calls_of, gains
from limits import ATTENTION_LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


def check(
    offsets,
    *,
    heads=(8, 2),
    columns=128,
    pairs=None,
    cells=None,
    qtype="F16",
    dtype="float32",
    storing=None,
    attending=None,
    **both,
):
    """Against the two calls apart, and against the reference. `cells` are a cache's first axes."""
    count, pairs, storing = len(offsets), pairs or columns // 2, storing or {}
    q, k, v = (
        normal((count, 1, own, columns), seed).astype(jnp.dtype(dtype))
        for seed, own in enumerate((*heads, heads[1]))
    )
    shape = (*(cells or (count, 300)), heads[1], columns)
    caches = [cache(qtype, shape, seed).array for seed in (2, 3)]
    angles = 3 * normal((count, 1, pairs), 7)
    turning = {"cos": np.cos(angles), "sin": np.sin(angles)}
    attending = {"is_causal": True, "preferred_element_type": jnp.float32} | (attending or {})

    def step(q, k, v, caches, offsets, turning, storing, both):
        q, *caches = jg.rope_store(
            q, k, v, *caches, offset=offsets, interleaved=interleaved, **turning, **storing, **both
        )
        return jg.flash_attn(q, *caches, **{"q_offset": offsets} | attending, **both), q, *caches

    interleaved = storing.pop("interleaved", False)
    arguments = q, k, v, caches, np.int32(offsets), turning, storing, both
    assert calls_of(jg.fuse(step), *arguments) == ["rope_store flash_attn"]
    results = jg.fuse(step)(*arguments)
    for together, apart in zip(results, jax.jit(step)(*arguments), strict=True):
        assert_array_equal(together, apart)

    out, *stored = (np.float64(own) for own in results)
    normed = reference.rms_norm(q, storing["q_norm"]) if "q_norm" in storing else q
    turned = reference.rope(normed, **turning, interleaved=interleaved)
    assert_nmse(stored[0], turned, 1e-12 if dtype == "float32" else 2e-5)
    del attending["preferred_element_type"]
    expected = reference.flash_attn(*stored, **{"q_offset": np.int32(offsets)} | attending, **both)
    assert_rows(out, expected, ATTENTION_LIMIT[None])


@pytest.mark.parametrize("qtype", ["F16", "BF16"])
@pytest.mark.parametrize(
    ("heads", "columns", "pairs", "interleaved", "has_norms", "dtype"),
    [
        ((8, 2), 128, 64, False, True, "float32"),
        ((3, 1), 64, 32, True, False, "bfloat16"),
        ((12, 1), 96, 24, True, False, "float16"),
        ((4, 4), 256, 32, False, True, "bfloat16"),
        ((4, 2), 32, 16, True, True, "float32"),
    ],
)
def test_edge_heads(cuda, qtype, heads, columns, pairs, interleaved, has_norms, dtype):
    norms = {"q_norm": gains(columns), "k_norm": gains(columns, 3)} if has_norms else {}
    storing = {"interleaved": interleaved} | norms
    sizes = {"heads": heads, "columns": columns, "pairs": pairs}
    check([0, 137, 299], **sizes, qtype=qtype, dtype=dtype, storing=storing)


def test_edge_each_place_in_a_step(cuda):
    check(np.arange(120, 138), heads=(2, 1))


@pytest.mark.parametrize("capacity", [512, 3000, 9000])
def test_edge_a_long_sequence(cuda, capacity):
    check([capacity - 3], heads=(16, 8), columns=64, cells=(1, capacity))


def test_edge_tokens_that_are_not_stored(cuda):
    check([300, 20, -1, 50], storing={"lengths": np.int32([1, 0, 1, 1])})


def test_edge_a_token_that_does_not_see_itself(cuda):
    check(
        [40, 40, 3], attending={"q_offset": np.int32([39, 90, 250]), "local_window_size": (99, 0)}
    )


@pytest.mark.parametrize("size", [16, 64])
def test_edge_pages_that_others_write(cuda, size):
    """Sequence 0 also has its last page twice, and 3 has none to write to."""
    table = np.random.default_rng(3).permutation(48).reshape(4, 12).astype(np.int32)
    offsets = np.array([11, 1, 9, 5]) * size + [2, 15, 0, 7]
    table[0, [0, 3, 10]] = table[1, 1], table[0, 11], table[2, 9]
    table[2, 4], table[3, 5] = table[0, 11], -1
    check(offsets, heads=(4, 1), cells=(48, size), page_table=table)


def test_edge_a_cache_from_the_step_before(cuda):
    def two_tokens(q, k, caches, cos, sin):
        for i in range(2):
            own = k[i], k[i], *caches
            turned, *caches = jg.rope_store(q, *own, cos=cos, sin=sin, offset=20 + i)
        return jg.flash_attn(turned, *caches, is_causal=True, q_offset=21)

    caches = [cache("F16", (1, 64, 2, 64), seed).array for seed in (2, 3)]
    angles = np.cos(normal((1, 32))), np.sin(normal((1, 32)))
    fused = jg.fuse(two_tokens)
    for seed in range(4):
        arguments = normal((1, 1, 4, 64)), list(normal((2, 1, 1, 2, 64), seed)), caches, *angles
        assert_array_equal(fused(*arguments), jax.jit(two_tokens)(*arguments))
