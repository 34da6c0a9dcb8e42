"""Products on the 8-bit tensor cores. sanitize.sh runs the `test_edge_` ones."""

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import GLUS, by_tile, normal, random_ids, tall, unit_weights, weights
from fusion import gains
from limits import GLU_LIMIT, LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import FORMATS, block_sizes

BLOCKS = [name for name in FORMATS if block_sizes(name)[0] > 1]
E4M3 = ml_dtypes.float8_e4m3fn
TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def is_eight_bits(function, *args):
    return "8-bit tensor cores" in str(jg.explain(function, *args))


@pytest.mark.parametrize("qtype", BLOCKS)
def test_edge_every_format(eight_bits, qtype):
    # An odd count of blocks leaves most formats' rows unaligned, and ends in part of a chunk.
    for k in (2048, 9 * max(block_sizes(qtype)[0], 32)):
        (w, values), x = weights(qtype, (136, k)), normal((70, k))
        assert is_eight_bits(jg.mul_mat, w, x)
        assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("tokens", [17, 127, 129, 256, 257, 777])
@pytest.mark.parametrize(("n", "k"), [(8, 32), (264, 288), (648, 2880)])
def test_edge_partial_tiles(eight_bits, n, k, tokens):
    (w, values), x = weights("Q5_0", (n, k)), normal((tokens, k))
    assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("gate_type", [None, "Q4_K", "IQ2_XS"])
@pytest.mark.parametrize("layout", [(3, 1, 1), (3, 328, 1)])
def test_edge_scales_biases_and_gates_of_a_stack(eight_bits, layout, gate_type, dtype):
    (w, values), x = unit_weights("Q4_K", (3, 328, 768)), normal((3, 300, 768), dtype=dtype)
    scale, bias = 1 + normal(layout, 4) / 4, normal((3, 328), 2, dtype)
    w, term = jg.QuantizedArray(w.data, "Q4_K", w.scale * scale), bias[:, None].astype(float)
    expected, keywords = x.astype(float) @ (values * scale).mT + term, {}
    if gate_type:
        gate, gate_values = unit_weights(gate_type, (3, 328, 768), 1)
        keywords = {"gate": gate, "gate_bias": -bias}
        expected = reference.glu("swiglu", x.astype(float) @ gate_values.mT - term, expected)
    y = jg.mul_mat(w, x, bias=bias, **keywords)
    assert y.dtype == dtype
    assert_nmse(y, expected, (GLU_LIMIT if gate_type else LIMIT)[None])


@pytest.mark.parametrize("glu", GLUS)
def test_every_glu(eight_bits, glu):
    (w, values), (gate, gate_values) = (unit_weights("Q5_1", (96, 256), seed) for seed in (0, 1))
    x, limit = normal((70, 256)), {"glu_limit": 7} if glu == "swiglu_clamp" else {}
    y = jg.mul_mat(w, x, gate=gate, glu=glu, **limit)
    assert_nmse(y, reference.glu(glu, x @ gate_values.T, x @ values.T), GLU_LIMIT[None])


def outliers(k, channels):
    factors = np.ones(k, np.float32)
    factors[channels] = 1000
    return normal((300, k)) * factors


HARD_ACTIVATIONS = {
    "one outlier": lambda k: outliers(k, [77]),
    "scattered outliers": lambda k: outliers(k, np.random.default_rng(0).integers(0, k, 20)),
    "neighbouring outliers": lambda k: outliers(k, slice(512, 528)),
    "regular outliers": lambda k: outliers(k, slice(0, None, 16)),
    "a large mean": lambda k: 100 + normal((300, k)),
    "alternating signs": lambda k: np.resize(np.float32([100, -100]), k) + normal((300, k)),
    "huge": lambda k: 1e30 * normal((300, k)),
    "tiny": lambda k: 1e-28 * normal((300, k)),
}


@pytest.mark.parametrize("kind", HARD_ACTIVATIONS)
def test_hard_activations_keep_the_limit(eight_bits, kind):
    (w, values), x = unit_weights("Q6_K", (256, 14_336)), HARD_ACTIVATIONS[kind](14_336)
    assert_nmse(jg.mul_mat(w, x), x @ values.T, LIMIT[None])


def test_tokens_do_not_affect_each_other(eight_bits):
    (w, _), x = weights("Q4_K", (264, 1024)), normal((600, 1024))
    y, x = np.asarray(jg.mul_mat(w, x)), x[333:].copy()
    x[3, 700], x[4, 5], x[5] = np.nan, np.inf, 0
    fewer = np.asarray(jg.mul_mat(w, x))
    assert np.isnan(fewer[3]).all() and not np.isfinite(fewer[4]).any() and not fewer[5].any()
    assert_array_equal(np.delete(fewer, [3, 4, 5], 0), np.delete(y[333:], [3, 4, 5], 0))


@pytest.mark.parametrize(
    ("n", "k", "tokens", "gated"),
    [(4360, 1280, 2500, False), (20_000, 4096, 800, True), (1536, 65_536, 2600, False)],
    ids=["several waves", "slabs of rows", "slabs of tokens"],
)
def test_large_products(eight_bits, n, k, tokens, gated):
    (small, values), few = unit_weights("Q4_K", (67, k)), normal((61, k), dtype=TYPES[2])
    (w, chosen), (x, tokens) = tall(small, n), tall(few, tokens)
    expected = few.astype(float) @ values.T
    expected = reference.glu("swiglu", expected, expected) if gated else expected

    def multiply(w, x):
        return jg.mul_mat(w, x, gate=w if gated else None)

    assert is_eight_bits(multiply, w, x)
    assert_nmse(multiply(w, x), expected[tokens][:, chosen], (GLU_LIMIT if gated else LIMIT)[None])
    assert not is_eight_bits(lambda w, x: jg.mul_mat(w, x, precision="highest"), w, x)


@jg.fuse
def layer(w, x, gain, bias, residual):
    normed = jg.rms_norm(x, gain)
    joined = [jg.mul_mat(w[name], normed) for name in "qkv"]
    gated = jg.mul_mat(w["q"], normed, gate=w["gate"])
    return *joined, gated, residual + 0.5 * jg.mul_mat(w["q"], x, bias=bias)


@pytest.mark.parametrize("dtype", TYPES)
def test_edge_a_fused_layer(eight_bits, dtype):
    shapes = {"q": ("Q4_K", 520), "k": ("Q6_K", 72), "v": ("Q8_0", 264), "gate": ("IQ3_S", 520)}
    made = {name: unit_weights(qtype, (n, 4352), n) for name, (qtype, n) in shapes.items()}
    w, values = ({name: pair[i] for name, pair in made.items()} for i in range(2))
    x, gain = 3 * normal((300, 4352), dtype=dtype), gains(4352, dtype=dtype)
    bias, residual = normal(520, 3), normal((300, 520), 4, dtype)
    (call,) = jg.explain(layer, w, x, gain, bias, residual).calls
    assert call.steps == (*["norm+mul_mat"] * 3, "norm+mul_mat+swiglu", "mul_mat+bias+residual")
    *joined, gated, added = layer(w, x, gain, bias, residual)
    normed = reference.rms_norm(x, gain)
    for y, name in zip(joined, "qkv", strict=True):
        assert_nmse(y, normed @ values[name].T, LIMIT[None])
    expected = reference.glu("swiglu", normed @ values["gate"].T, normed @ values["q"].T)
    assert_nmse(gated, expected, GLU_LIMIT[None])
    expected = residual.astype(float) + 0.5 * (x.astype(float) @ values["q"].T + bias)
    assert_nmse(added, expected, LIMIT[None])


@pytest.mark.parametrize("cuda", ["cuda-hopper"], indirect=True)
def test_small_weights_join_the_launch_of_large_ones(cuda):
    (small, values), x = unit_weights("Q4_K", (64, 2048)), normal((2048, 2048))
    (large, chosen), both = tall(small, 8192), jg.fuse(lambda v, w, x: (x @ v.T, x @ w.T))
    assert not is_eight_bits(jg.mul_mat, small, x)
    assert str(jg.explain(both, large, small, x)).count("8-bit tensor cores") == 2
    of_large, of_small = jax.device_get(both(large, small, x))
    assert_nmse(of_small, x @ values.T, LIMIT[None])
    assert_array_equal(of_large, of_small[:, chosen])


def fp8(shape, seed):
    codes = (60 * normal(shape, seed)).astype(E4M3)
    return codes, codes.astype(float)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("layout", [(1, 1), (416, 1), (4, 6)])
def test_edge_fp8_with_every_layout_of_scales(eight_bits, layout, gated):
    (x, activations), x_scale = fp8((2, 300, 656), 0), (1 + normal((2, 300, 1), 5) ** 2) / 60

    def product(seed):
        (w, values), scale = fp8((2, 416, 656), seed), normal((2, *layout), seed) / 500
        values *= by_tile(scale, values.shape) if layout == (4, 6) else scale
        return w, scale, activations * x_scale @ values.mT

    (w, scale, expected), (gate, gate_scale, of_gate), bias = product(1), product(2), normal(416)
    keywords = {"gate": gate, "gate_scale": gate_scale} if gated else {}

    def multiply(w, x):
        return jg.fp8_matmul(
            w, x, scale, x_scale, bias=bias, preferred_element_type="float32", **keywords
        )

    assert is_eight_bits(multiply, w, x)
    expected = reference.glu("swiglu", of_gate, expected + bias) if gated else expected + bias
    assert_nmse(multiply(w, x), expected, LIMIT_FOR["long FP8 sums"])


def test_long_fp8_sums_of_one_sign(eight_bits):
    w, x = (np.abs(fp8((rows, 32_768), rows)[0]) for rows in (64, 70))
    y = jg.fp8_matmul(w, x, preferred_element_type="float32")
    assert_nmse(y, x.astype(float) @ w.astype(float).T, LIMIT_FOR["FP8 sums of one sign"])


@pytest.mark.parametrize("dtype", TYPES)
def test_edge_fp8_products_share_a_norm_and_its_rounding(eight_bits, dtype):
    made, x = [fp8((rows, 4368), rows) for rows in (288, 64, 96)], normal((300, 4368), dtype=dtype)

    @jg.fuse
    def project(ws, x, gain):
        normed = jg.rms_norm(x, gain)
        return [jg.fp8_matmul(w, normed, 0.01) for w in ws]

    arguments = [w for w, _ in made], x, gains(4368)
    (call,) = jg.explain(project, *arguments).calls
    assert call.steps == ("norm+fp8_matmul",) * 3
    for y, (_, values) in zip(project(*arguments), made, strict=True):
        assert_nmse(y, 0.01 * reference.rms_norm(x, gains(4368)) @ values.T, 2e-3)


@pytest.mark.parametrize("rows_each", [1, 3])
@pytest.mark.parametrize("layout", [(1, 1), (288, 1), (3, 5)])
def test_edge_fp8_experts(eight_bits, layout, rows_each):
    (w, values), scale = fp8((5, 288, 528), 1), normal((5, *layout)) / 500
    (x, activations), x_scale = fp8((450, rows_each, 528), 2), 1 + normal((450, rows_each, 1)) ** 2
    values *= by_tile(scale, values.shape) if layout == (3, 5) else scale
    ids = random_ids((450, 3), 7) - 1
    ids[ids == 2] = 0  # One expert has no jobs, and one has two tiles.

    def multiply(w, x):
        return jg.fp8_matmul(w, x, scale, x_scale, ids=ids, preferred_element_type="float32")

    assert is_eight_bits(multiply, w, x)
    assert_nmse(
        multiply(w, x),
        reference.mul_mat_id(values, activations * x_scale, ids),
        LIMIT_FOR["long FP8 sums"],
    )


def test_fp8_experts_in_slabs_of_tokens(eight_bits):
    (w, values), (few, activations) = fp8((2, 512, 16_384), 1), fp8((31, 16_384), 2)
    (x, tokens), ids, x_scale = (
        tall(few, 5000),
        random_ids((5000, 2), 2),
        1 + normal((5000, 1)) ** 2,
    )

    def multiply(w, x):
        return jg.fp8_matmul(w, x, x_scale=x_scale, ids=ids, preferred_element_type="float32")

    assert is_eight_bits(multiply, w, x)
    expected = (activations @ values.mT)[ids, tokens[:, None]] * x_scale[..., None]
    assert_nmse(multiply(w, x), expected, LIMIT_FOR["long FP8 sums"])
