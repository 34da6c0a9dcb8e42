"""Products of a few tokens, which CUDA's matvec takes. sanitize.sh runs `test_edge_` ones."""

import pytest
from cases import ALL_TYPES, native_on_one_cpu_path, normal, tall, uneven_ids, unit_weights
from fusion import experts, gains
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import block_sizes

COUNTS = [1, 2, 3]  # Each is compared with four.


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_edge_every_type_for_every_count(cuda, qtype):
    # Short rows share a tile. Long ones take several, and end in part of a span if they can.
    for k in 512, 12_288 + 3 * max(block_sizes(qtype)[0], 32):
        (w, values), x = unit_weights(qtype, (37, k)), normal((4, k))
        y = jg.mul_mat(w, x)
        assert_nmse(y, x @ values.T, LIMIT[None])
        for tokens in COUNTS:
            assert_array_equal(jg.mul_mat(w, x[-tokens:]), y[-tokens:])


@pytest.mark.parametrize("k", [512, 4352, 8192, 30_208])
@native_on_one_cpu_path
def test_edge_a_fused_layer_has_the_same_bits_for_any_count(native, k):
    """Four of the longest rows overflow CUDA's shared memory, so they go in two batches."""
    types = {"q": "Q4_K", "v": "Q6_K", "small": "F16", "up": "Q8_0", "gate": "IQ3_XXS"}
    made = {name: unit_weights(qtype, (33, k), i) for i, (name, qtype) in enumerate(types.items())}
    w, values = ({name: pair[i] for name, pair in made.items()} for i in range(2))
    x, gain, bias, residual = 3 * normal((4, k)), gains(k), normal(33, 3), normal((4, 33), 4)

    @jg.fuse
    def layer(w, x, gain, bias, residual):
        normed = jg.rms_norm(x, gain)
        joined = [jg.mul_mat(w[name], normed) for name in ("q", "v", "small")]
        gated = jg.mul_mat(w["up"], normed, gate=w["gate"], gate_bias=bias)
        return *joined, gated, residual + jg.mul_mat(w["v"], x, bias=bias)

    normed = reference.rms_norm(x, gain)
    expected = [normed @ values[name].T for name in ("q", "v", "small")]
    expected += [reference.glu("swiglu", normed @ values["gate"].T + bias, normed @ values["up"].T)]
    expected += [residual + x @ values["v"].T + bias]
    results = layer(w, x, gain, bias, residual)
    for y, wanted in zip(results, expected, strict=True):
        assert_nmse(y, wanted, GLU_LIMIT[None])
    for tokens in COUNTS:
        fewer = layer(w, x[-tokens:], gain, bias, residual[-tokens:])
        for y, among_all in zip(fewer, results, strict=True):
            assert_array_equal(y, among_all[-tokens:])


@pytest.mark.parametrize(
    ("qtype", "tokens"), [("Q6_K", 2), ("Q8_0", 4), ("IQ3_XXS", 1), ("IQ2_S", 1)]
)
def test_edge_many_rows_for_each_warp(cuda, qtype, tokens):
    """So many that thread blocks take turns at bands of them, and repeat a codebook's entries."""
    (w, values), x = unit_weights(qtype, (141, 256)), normal((tokens, 256))
    large, chosen = tall(w, 240_001)
    assert_nmse(jg.mul_mat(large, x), (x @ values.T)[:, chosen], LIMIT[None])


@pytest.mark.parametrize(
    ("qtype", "rows", "ranges"),
    [
        ("Q4_K", 4096, [(1, 16)]),
        ("Q4_K", 4097, [(1, 4), (5, 16)]),
        ("F16", 1024, [(1, 16)]),
        ("F16", 1025, [(2, 16)]),
    ],
)
def test_the_manuals_ranges_of_equal_bits(cuda, qtype, rows, ranges):
    w, x = tall(unit_weights(qtype, (141, 1024))[0], rows)[0], normal((16, 1024))
    for fewest, most in ranges:
        assert_array_equal(jg.mul_mat(w, x[:fewest]), jg.mul_mat(w, x[:most])[:fewest])


@pytest.mark.parametrize("qtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("k", [8, 520, 8192])
def test_edge_a_few_rows_of_floats(cuda, qtype, k):
    (w, values), (other, row) = unit_weights(qtype, (33, k)), unit_weights("F32", (1, k), 1)
    (stack, matrices), bias = unit_weights(qtype, (3, 5, k), 2), normal(33, 3)
    x, gain = 3 * normal((3, k)), gains(k)

    @jg.fuse
    def routers(w, other, stack, x, gain, bias):
        normed = jg.rms_norm(x, gain)
        each = jg.mul_mat(stack, x[:, None])[:, 0]
        return jg.mul_mat(w, normed, bias=bias), jg.mul_mat(other, normed), each

    normed = reference.rms_norm(x, gain)
    expected = normed @ values.T + bias, normed @ row.T, (matrices @ x[..., None])[..., 0]
    for y, wanted in zip(routers(w, other, stack, x, gain, bias), expected, strict=True):
        assert_nmse(y, wanted, LIMIT["highest"])


def test_edge_a_router_has_the_same_bits_for_any_count(cuda):
    """With many results, a thread block takes several rows and tokens."""
    (w, values), x, gain = unit_weights("F32", (127, 520)), 3 * normal((15, 520)), gains(520)
    router = jg.fuse(lambda w, x, gain: jg.mul_mat(w, jg.rms_norm(x, gain)))
    y = router(w, x, gain)
    assert_nmse(y, reference.rms_norm(x, gain) @ values.T, LIMIT["highest"])
    assert_array_equal(router(w, x[-2:], gain), y[-2:])


@pytest.mark.parametrize(
    ("qtype", "gate_type"), [("IQ1_S", "IQ2_S"), ("Q8_0", "F16"), ("F32", "F8_E4M3")]
)
@pytest.mark.parametrize("k", [768, 90_112])
@pytest.mark.parametrize("precision", [None, "highest"])
def test_edge_a_gate_in_another_format(cuda, qtype, gate_type, k, precision):
    """Blocks share a pass, unless the rows are too long. Floats need their own activations."""
    (w, values), (gate, gate_values) = (
        unit_weights(qtype, (9, k)),
        unit_weights(gate_type, (9, k), 1),
    )
    x, bias = normal((2, k)), normal(9, 3)
    y = jg.mul_mat(w, x, gate=gate, bias=bias, gate_bias=-bias, precision=precision)
    expected = reference.glu("swiglu", x @ gate_values.T - bias, x @ values.T + bias)
    assert_nmse(y, expected, GLU_LIMIT[precision])


@pytest.mark.parametrize(("tokens", "k"), [(2, 192), (3, 2304), (13, 576), (3, 30_208)])
def test_edge_a_batch_of_matrices(cuda, tokens, k):
    (w, values), x = unit_weights("Q5_0", (3, 21, k)), normal((3, tokens, k))
    assert_nmse(jg.mul_mat(w, x), x @ values.swapaxes(1, 2), LIMIT[None])


@pytest.mark.parametrize("shared", [False, True])
@native_on_one_cpu_path
def test_edge_a_tokens_experts_have_the_same_bits_for_any_count(native, shared):
    keywords, values = experts(64, 160, 96, shared)
    x, weights, ids = normal((4, 160)), normal((4, 3), 5), uneven_ids((4, 3), 64)
    y = jg.moe(x, weights, ids, **keywords)
    assert_nmse(y, reference.moe(x, weights, ids, **values), GLU_LIMIT[None])
    for n in COUNTS:
        assert_array_equal(jg.moe(x[-n:], weights[-n:], ids[-n:], **keywords), y[-n:])
