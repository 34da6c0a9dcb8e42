"""Caches that `rope_store` writes with `hadamard=True`, and attention over them."""

import jax
import numpy as np
import pytest
from attention_cases import Size, operands, precisions
from cases import normal, on_one_cpu_path
from limits import ATTENTION_LIMIT, LIMIT_FOR
from meshes import place
from numpy.testing import assert_array_equal
from tiny_llama import fitted

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

store = jax.jit(jg.rope_store, static_argnames="hadamard")


def written(types, columns, k=None, v=None, **options):
    """The queries, keys and values that go in, and the results. RoPE turns by no angle."""
    shape = (2, 5, 2, columns)
    given = (
        normal((2, 5, 4, columns), 1),
        normal(shape, 2) if k is None else k,
        normal(shape, 3) if v is None else v,
    )
    caches = (jg.empty_cache(shape, qtype) for qtype in types)
    angles = {"cos": np.ones((5, columns // 2), "f4"), "sin": np.zeros((5, columns // 2), "f4")}
    return given, store(*given, *caches, **angles, **{"hadamard": True} | options)


@pytest.mark.parametrize(("columns", "width"), [(32, 32), (96, 32), (128, 128), (576, 64)])
@on_one_cpu_path("cpu-plain")
def test_heads_are_multiplied_by_the_matrix(backend, columns, width):
    (q, k, v), results = written(("Q8_0", "Q8_0"), columns)
    assert_nmse(results[0], reference.hadamard(q, width), LIMIT_FOR["a rotation"])
    assert_nmse(results[1].dequantize(), reference.hadamard(k, width), 4e-5)
    assert_nmse(results[2].dequantize(), reference.hadamard(v, 32), 4e-5)


@pytest.mark.parametrize("types", [("Q4_0", "Q5_1"), ("Q4_1", "Q5_0")], ids="-".join)
@on_one_cpu_path("cpu-plain")
def test_each_blocks_step_is_fitted(backend, types):
    (_, k, v), (_, *caches) = written(types, 64)
    for cache, exact in zip(
        caches, (reference.hadamard(k, 64), reference.hadamard(v, 32)), strict=True
    ):
        ours, theirs = (
            np.sum((x - exact) ** 2) for x in (cache.dequantize(), fitted(exact, str(cache.qtype)))
        )
        assert ours == pytest.approx(theirs, rel=2e-3)
        assert ours < 0.95 * np.sum(
            (jg.quantize(np.float32(exact), cache.qtype).dequantize() - exact) ** 2
        )


@pytest.mark.parametrize("qtype", ["Q4_0", "Q4_1"])
@on_one_cpu_path("cpu-plain")
def test_zeros_and_tiny_values_stay_finite_and_a_nan_stays_in_its_block(backend, qtype):
    v = np.zeros((2, 5, 2, 64), np.float32)
    v[0, 0], v[1, 1, 0, 40] = 1e-38, np.nan
    values = np.asarray(written((qtype, qtype), 64, v=v)[1][2].dequantize())
    expected = np.zeros_like(v)
    expected[1, 1, 0, 32:] = np.nan
    assert_array_equal(values, expected)


@on_one_cpu_path("cpu-plain")
def test_floats_do_not_turn(backend):
    (q, k, v), (queries, keys, values) = written(("F32", "F8_E4M3"), 64)
    assert_array_equal(queries, q)
    assert_array_equal(keys, k)
    assert_nmse(values.dequantize(), v, 1e-3)
    with_flag, without = (jg.flash_attn(q, keys, values, hadamard=h) for h in (True, False))
    assert_array_equal(with_flag, without)


# On CUDA these end in the streaming kernel, the merge kernel and the tiled kernel.
SIZES = [
    Size(3, 2, 20),
    Size(1, 1, 3000),
    Size(40, 70, 130),
    Size(1, 67, 1500, columns=96),
    Size(1, 3, 90, columns=512),
]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_attention_turns_the_values_back(native, size):
    q, k, v = operands(size, "Q8_0", "Q4_0")
    expected = reference.hadamard(reference.flash_attn(q, k.values, v.values, **size.causal), 32)
    for precision in precisions(native):
        options = {"hadamard": True, "precision": precision, "preferred_element_type": np.float32}
        assert_nmse(
            jg.flash_attn(q, k.array, v.array, **options, **size.causal),
            expected,
            ATTENTION_LIMIT[precision],
        )
    rounded = jg.flash_attn(q.astype("bfloat16"), k.array, v.array, hadamard=True, **size.causal)
    assert_nmse(rounded, expected, LIMIT_FOR["16-bit floats"])


@on_one_cpu_path("cpu-plain")
def test_outliers_cost_less_and_the_queries_have_their_gradient(backend):
    loud = np.where(np.arange(64) == 7, 12, 1).astype(np.float32)
    k, v = (normal((2, 5, 2, 64), seed) * loud for seed in (2, 3))
    errors = []
    for hadamard in (False, True):
        (q, _, _), results = written(("Q4_0", "Q4_0"), 64, k, v, hadamard=hadamard)
        y = jg.flash_attn(*results, hadamard=hadamard, precision="highest")
        errors.append(np.sum((y - reference.flash_attn(q, k, v)) ** 2))
    assert errors[1] < errors[0]
    assert_nmse(y, reference.flash_attn(*results, hadamard=True), ATTENTION_LIMIT["highest"])

    def slope(values, **options):
        def attend(q):
            return jg.flash_attn(q, results[1], values, precision="highest", **options)

        return jax.jvp(attend, [results[0]], [q])[1]

    turned_back = np.float32(reference.hadamard(results[2].dequantize(), 32))
    assert_nmse(slope(results[2], hadamard=True), slope(turned_back), ATTENTION_LIMIT["highest"])


def test_split_queries_follow_the_one_key_head():
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    q, kv = normal((1, 1, 2, 32)), normal((1, 1, 1, 32))
    angles = {"cos": np.ones((1, 16), "f4"), "sin": np.zeros((1, 16), "f4")}
    with jax.set_mesh(mesh):
        caches = (jg.empty_cache(kv.shape, "Q8_0") for _ in "kv")
        queries, _, _ = store(place(mesh, q, "- - a -"), kv, kv, *caches, **angles, hadamard=True)
    assert_nmse(queries, reference.hadamard(q, 32), LIMIT_FOR["a rotation"])


@pytest.mark.parametrize("types", [("Q8_0", "Q8_0"), ("F16", "Q8_0")], ids="-".join)
def test_a_cache_without_the_rotation_converts_as_the_changelog_says(types):
    (q, _, _), (_, *layer) = written(types, 64, hadamard=False)
    k, v = map(jg.dequantize, layer)
    no_angles = np.zeros((k.shape[1], 0), np.float32)
    queries, *new = jg.rope_store(q, k, v, *layer, cos=no_angles, sin=no_angles, hadamard=True)
    assert_nmse(jg.flash_attn(queries, *new, hadamard=True), reference.flash_attn(q, k, v), 4e-4)
