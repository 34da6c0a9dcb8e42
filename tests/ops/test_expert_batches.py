"""mul_mat_id where CUDA groups tokens by expert. sanitize.sh runs the `test_edge_` ones."""

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import (
    ALL_TYPES,
    assert_rows,
    by_tile,
    native_on_one_cpu_path,
    normal,
    on_one_cpu_path,
    random_ids,
    thinned,
    uneven_ids,
    unit_weights,
    weights,
)
from kernel_paths import CPU, CUDA
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import block_sizes, decode, random_blocks

# Tokens and experts for the small-batch kernel, the narrow and the wide one, with 4 ids a token.
SMALL_BATCH, NARROW, WIDE = (100, 100), (100, 24), (300, 6)
kernels = pytest.mark.parametrize(
    ("tokens", "experts"), [SMALL_BATCH, NARROW, WIDE], ids=["small_batch", "narrow", "wide"]
)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_edge_every_type_in_groups(cuda, qtype):
    # Most formats' rows are unaligned at this length, and end in part of a step.
    k = 3 * max(block_sizes(qtype)[0], 128)
    w, values = weights(qtype, (SMALL_BATCH[1], 32, k))
    for tokens, experts in (SMALL_BATCH, NARROW, WIDE):
        x, ids = normal((tokens, 1, k)), uneven_ids((tokens, 4), experts)
        assert_rows(
            jg.mul_mat_id(w[:experts], x, ids),
            reference.mul_mat_id(values[:experts], x, ids),
            LIMIT[None],
        )


SHAPES = [(141, 96, np.float32), (272, 576, ml_dtypes.bfloat16), (18, 4640, np.float16)]
FUSIONS = [
    (*shape, gate_type, *batch)
    for shape in SHAPES
    for gate_type in (None, "Q5_0", "BF16")
    for batch in (SMALL_BATCH, NARROW, WIDE)
]


@thinned(
    ("n", "k", "dtype", "gate_type", "tokens", "experts"),
    FUSIONS,
    # Each shape, gate and batch meets every other once.
    [FUSIONS[9 * shape + 3 * gate + (shape + gate) % 3] for shape, gate in np.ndindex(3, 3)],
    whole=CUDA,
    part=CPU[:1],
)
def test_edge_every_fusion_in_groups(backend, n, k, dtype, gate_type, tokens, experts):
    w, values = unit_weights("Q5_0", (experts, n, k))
    scale, bias = normal((experts, n, 1), 4), normal((experts, n), 2)
    w = jg.QuantizedArray(w.data, "Q5_0", w.scale * scale)
    x, ids = normal((tokens, 4, k), dtype=dtype), uneven_ids((tokens, 4), experts)
    expected, keywords = reference.mul_mat_id(values * scale, x, ids, bias=bias), {}
    if gate_type:
        gate, gate_values = unit_weights(gate_type, (experts, n, k), 1)
        keywords = {"gate": gate, "gate_bias": -bias}
        expected = reference.glu(
            "swiglu", reference.mul_mat_id(gate_values, x, ids, bias=-bias), expected
        )
    y = jg.mul_mat_id(w, x, ids, bias=bias, **keywords)
    assert y.dtype == dtype
    assert_rows(y, expected, (GLU_LIMIT if gate_type else LIMIT)[None])


@kernels
@pytest.mark.parametrize("k", [257, 272])
def test_edge_fp8_experts_with_tile_scales(native, k, tokens, experts):
    scale = normal((experts, 2, 3))
    w, values = weights("F8_E4M3", (experts, 130, k), scale=scale)
    x, ids = normal((tokens, 1, k)), uneven_ids((tokens, 4), experts)
    expected = reference.mul_mat_id(values * by_tile(scale, values.shape), x, ids)
    assert_rows(jg.mul_mat_id(w, x, ids), expected, LIMIT[None])


@pytest.mark.parametrize(("tokens", "experts"), [(250, 600), (3000, 2500), (100, 1), (2000, 1024)])
@pytest.mark.parametrize("routing", ["uneven", "one expert", "no expert"])
@native_on_one_cpu_path
def test_edge_extreme_routing(native, routing, tokens, experts):
    w, values = weights("Q4_0", (experts, 16, 64))
    ids = {
        "uneven": uneven_ids((tokens, 4), experts),
        "one expert": np.full((tokens, 4), experts - 1),
        "no expert": np.resize([-1, experts, 2**31 - 1, -(2**31)], (tokens, 4)),
    }[routing]
    x, bias = normal((tokens, 1, 64)), normal((experts, 16), 2)
    y = jg.mul_mat_id(w, x, ids, bias=bias)
    if routing == "no expert":
        assert_array_equal(y, 0)
    else:
        assert_rows(y, reference.mul_mat_id(values, x, ids, bias=bias), LIMIT[None])


def test_edge_experts_of_every_size_in_one_call(cuda):
    counts = [
        0,
        1,
        8,
        9,
        48,
        49,
        65,
        80,
        81,
        96,
        97,
        128,
        129,
        160,
        161,
        192,
        193,
        256,
        257,
        600,
        1500,
    ]
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    w, values = weights("Q4_K", (len(counts), 1024, 512))
    x = normal((len(ids), 1, 512), dtype=ml_dtypes.bfloat16)
    assert_rows(jg.mul_mat_id(w, x, ids), reference.mul_mat_id(values, x, ids), LIMIT[None])


@pytest.mark.parametrize("tokens", [1, 3, 9, 13, 20, 50, 130, 500])
@pytest.mark.parametrize(("qtype", "n", "k"), [("Q4_K", 768, 1024), ("MXFP4", 720, 1472)])
def test_a_layer_at_each_batch_size(cuda, qtype, n, k, tokens):
    (w, values), (gate, gate_values) = (unit_weights(qtype, (16, n, k), seed) for seed in (0, 1))
    x, ids = normal((tokens, 1, k), dtype=ml_dtypes.bfloat16), random_ids((tokens, 4), 16)
    expected = reference.glu(
        "swiglu", reference.mul_mat_id(gate_values, x, ids), reference.mul_mat_id(values, x, ids)
    )
    assert_rows(jg.mul_mat_id(w, x, ids, gate=gate), expected, GLU_LIMIT[None])


@kernels
def test_a_token_does_not_depend_on_the_others(native, tokens, experts):
    w, x = weights("Q4_K", (experts, 48, 512))[0], normal((tokens, 512))
    ids, others = uneven_ids((tokens, 4), experts), random_ids((tokens, 4), experts)
    y = np.asarray(jg.mul_mat_id(w, x, ids))
    x, others[::2] = x.copy(), ids[::2]
    x[1::2] = np.nan
    changed = np.asarray(jg.mul_mat_id(w, x, others))
    assert_array_equal(changed[::2], y[::2])
    assert np.isnan(changed[1::2]).all()


@kernels
def test_mxfp4_scales_of_any_size(native, tokens, experts):
    data = random_blocks("MXFP4", (experts, 16, 128))
    data[:, :, ::17] = np.linspace(70, 230, 16)[:, None]
    x, ids = normal((tokens, 1, 128)), random_ids((tokens, 4), experts)
    expected = reference.mul_mat_id(decode(data, "MXFP4").astype(float), x, ids)
    y, size = jg.mul_mat_id(jg.QuantizedArray(data, "MXFP4"), x, ids), expected.std((0, 1))
    assert_nmse(y / size, expected / size, LIMIT[None])


def test_more_tokens_than_the_scratch_holds(cuda):
    w, values = weights("Q8_0", (5, 8, 4096))
    x, ids = normal((4501, 1, 4096), dtype=ml_dtypes.bfloat16), uneven_ids((4501, 8), 5)
    program = jax.jit(jg.mul_mat_id).lower(w, x, ids).compile()
    assert program.memory_analysis().temp_size_in_bytes <= 256 << 20
    every = np.einsum("tk,enk->ten", x[:, 0].astype(float), values)
    expected = np.take_along_axis(np.pad(every, [(0, 0), (0, 1), (0, 0)]), ids[..., None], 1)
    assert_rows(program(w, x, ids), expected, LIMIT[None])


def test_crowded_experts_at_the_highest_precision(cuda):
    w, values = weights("Q8_0", (3, 1024, 512))
    x, ids = normal((700, 1, 512)), uneven_ids((700, 2), 3)
    multiply = jax.jit(lambda *operands: jg.mul_mat_id(*operands, precision="highest"))
    assert "dot_general" in multiply.lower(w, x, ids).as_text()
    assert_nmse(multiply(w, x, ids), reference.mul_mat_id(values, x, ids), LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_scratch_does_not_grow_with_the_experts(backend):
    def scratch(experts):
        def multiply(data, x, ids):
            return jg.mul_mat_id(jg.QuantizedArray(data, "Q8_0"), x, ids)

        shapes = ((experts, 512, 544), np.uint8), ((1024, 512), np.float32), ((1024, 8), np.int32)
        lowered = jax.jit(multiply).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(2048) <= 1.1 * scratch(32)
