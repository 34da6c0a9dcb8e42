"""Every operation on an Explicit mesh: its values, its result's sharding and its collectives."""

import functools

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import by_tile, normal, uneven_ids, unit_weights, weights
from fusion import experts, gains
from limits import MESH_LIMIT
from meshes import cpu_mesh, on_cpu, place, run, spec_of  # noqa: F401
from recurrent_cases import conv_operands, delta_operands

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := cpu_mesh()), jax.default_matmul_precision("highest"):
        yield mesh


def check(function, args, expected, result, sums=0, limit=MESH_LIMIT):
    """`sums` counts the arrays that are all-reduced. There may be no other communication."""
    y, found = run(function, *args)
    assert len(found.pop("all-reduce", [])) == sums
    assert not found
    assert spec_of(y) == result
    assert_nmse(y, expected, limit)


@pytest.mark.parametrize(
    ("qtype", "w_spec", "x_spec", "result", "sums"),
    [
        ("Q4_K", "ab -", "- -", "- ab", 0),
        ("Q6_K", "- ab", "- ab", "- -", 1),
        ("Q4_0", "- a", "- -", "- -", 1),
        ("Q4_0", "- -", "- a", "- -", 1),
        ("IQ2_XS", "- -", "ab -", "ab -", 0),
        ("Q8_0", "a b", "- b", "- a", 1),
        ("BF16", "- b", "a b", "a -", 1),
        ("MXFP4", "b -", "a -", "a b", 0),
        ("Q5_1", "- -", "- -", "- -", 0),
    ],
)
def test_mul_mat(mesh, qtype, w_spec, x_spec, result, sums):
    (w, values), x, bias = unit_weights(qtype, (8, 1024)), normal((4, 1024)), normal(8, 2)
    args = place(mesh, w, w_spec), place(mesh, x, x_spec)
    check(lambda w, x: jg.mul_mat(w, x, bias=bias), args, x @ values.T + bias, result, sums)


@pytest.mark.parametrize(("w_spec", "result", "sums"), [("a -", "- a", 0), ("a b", "- a", 2)])
def test_a_glu_takes_whole_sums(mesh, w_spec, result, sums):
    (up, ups), (gate, gates) = unit_weights("Q4_0", (8, 64)), unit_weights("Q8_0", (8, 64), 1)
    x, bias = normal((3, 64)), normal(8, 2)

    def function(up, gate):
        return jg.mul_mat(up, x, bias=bias, gate=gate, gate_bias=-bias, glu="geglu")

    expected = reference.glu("geglu", x @ gates.T - bias, x @ ups.T + bias)
    check(function, (place(mesh, up, w_spec), place(mesh, gate, w_spec)), expected, result, sums)


def test_partial_sums_are_added_in_float32(mesh):
    w, x = place(mesh, np.float32([[257, -256]]), "- a"), jnp.ones(2, jnp.bfloat16)
    y, found = run(jg.mul_mat, w, x)
    assert (y.dtype, y.item(), found) == (jnp.bfloat16, 1, {"all-reduce": ["f32[1]"]})


def test_batched_weights_split_with_the_batches_that_share_them(mesh):
    (w, values), x = weights("Q4_0", (2, 8, 64)), normal((4, 3, 64))
    expected = x @ values.repeat(2, 0).mT
    check(jg.mul_mat, (place(mesh, w, "a b -"), x), expected, "a - b")


@pytest.mark.parametrize("scale_shape", [(256, 1), (2, 2)], ids=["rows", "tiles"])
def test_scales_split_with_their_values(mesh, scale_shape):
    scale, x = normal(scale_shape, 3), normal((3, 256))
    w, values = weights("F8_E4M3", (256, 256), scale=scale)
    values *= scale if scale_shape[1] == 1 else by_tile(scale, values.shape)
    w = place(mesh, w, "a b")
    check(jg.mul_mat, (w, x), x @ values.T, "- a", 1)
    check(jg.dequantize, (w,), values, "a b")


@pytest.mark.parametrize(("x_scale", "sums"), [(None, 1), ("tensor", 2), (np.ones((4, 1)), 1)])
def test_fp8_matmul(mesh, x_scale, sums):
    (w, values), x = weights("F8_E4M3", (8, 64)), normal((4, 64))

    def function(w, x):
        return jg.fp8_matmul(w, x, w_scale=0.5, x_scale=x_scale, precision="default")

    args = place(mesh, w.data.view(jnp.float8_e4m3fn), "- b"), place(mesh, x, "a -")
    check(function, args, x @ values.T / 2, "a -", sums, limit=2e-3)


def test_the_matmul_operator(mesh):
    (w, values), x = weights("Q4_0", (2, 64, 64)), normal((3, 64))
    stack, matrix = place(mesh, w, "a - b"), place(mesh, w[0], "a b")
    check(lambda w: x @ w.T, (matrix,), x @ values[0].T, "- a", 1)
    check(lambda w: w @ x[0], (matrix,), values[0] @ x[0], "a", 1)
    check(lambda w: x @ w, (matrix,), x @ values[0], "- b", 1)
    check(lambda w: x @ w.mT, (stack,), x @ values.mT, "a - -", 1)
    check(lambda w: x @ w, (stack,), x @ values, "a - b")


@pytest.mark.parametrize(
    ("w_spec", "tokens", "inputs", "result", "sums"),
    [
        ("ab - -", "-", 1, "- - -", 1),
        ("a - -", "b", 3, "b - -", 1),
        ("- a -", "b", 1, "b - a", 0),
        ("a - b", "-", 3, "- - -", 1),
    ],
)
def test_mul_mat_id(mesh, w_spec, tokens, inputs, result, sums):
    (w, values), x, bias = weights("Q4_0", (8, 6, 64)), normal((20, inputs, 64)), normal((8, 6))
    ids = uneven_ids((20, 3), 8)
    ids[0] = -(2**31), 2**31 - 1, 8
    args = place(mesh, w, w_spec), place(mesh, x, tokens), ids
    expected = reference.mul_mat_id(values, x, ids, bias=bias)
    check(lambda *args: jg.mul_mat_id(*args, bias=bias), args, expected, result, sums)


@pytest.mark.parametrize(
    ("expert", "hidden", "shared", "tokens", "sums"),
    [
        ("ab", "-", None, "-", 1),
        ("a", "b", None, "-", 1),
        ("a", "-", "a", "b", 1),
        ("a", "-", "-", "-", 1),
        ("a", "b", "b", "-", 2),
        ("-", "-", "-", "ab", 0),
    ],
)
def test_moe(mesh, expert, hidden, shared, tokens, sums):
    given, values = experts(4, 32, 64, shared=shared is not None)
    x, shares, ids = normal((12, 32)), normal((12, 3), 2), uneven_ids((12, 3), 4)
    bias = normal((4, 32), 3)
    specs = {"down": f"{expert} - {hidden}", "shared_down": f"- {shared}"}
    specs |= dict.fromkeys(["gate", "up"], f"{expert} {hidden} -")
    specs |= dict.fromkeys(["shared_gate", "shared_up"], f"{shared} -")
    placed = {name: place(mesh, w, specs[name]) for name, w in given.items()}
    expected = reference.moe(x, shares, ids, **values, down_bias=bias)

    def function(x, placed):
        return jg.moe(x, shares, ids, **placed, down_bias=bias)

    check(function, (place(mesh, x, tokens), placed), expected, f"{tokens} -", sums)


def test_moe_with_merged_rows_splits_only_by_expert(mesh):
    (merged, halves), (down, downs) = weights("Q8_0", (4, 128, 32)), weights("Q8_0", (4, 32, 64))
    x, shares, ids = normal((5, 32)), normal((5, 2), 2), uneven_ids((5, 2), 4)

    def function(merged, down):
        return jg.moe(x, shares, ids, gate_up=merged, down=down)

    expected = reference.moe(x, shares, ids, gate_up=halves, down=downs)
    check(function, (place(mesh, merged, "ab"), place(mesh, down, "ab")), expected, "- -", 1)
    with pytest.raises(ValueError, match=r"moe: axis 1 of gate_up is split .* must be whole"):
        function(place(mesh, merged, "- a"), down)


@pytest.mark.parametrize("transposed", [True, False])
def test_ragged_dot(mesh, transposed):
    (w, values), x, sizes = weights("Q4_0", (4, 32, 32)), normal((10, 32)), np.array([3, 0, 4, 2])
    ids = np.repeat(np.arange(5), [*sizes, 1])[:, None]
    expected = reference.mul_mat_id(values if transposed else values.mT, x[:, None], ids)[:, 0]

    def function(x, w, sizes):
        return jg.ragged_dot(x, w.mT if transposed else w, sizes)

    check(function, (place(mesh, x, "b"), place(mesh, w, "a"), sizes), expected, "b -", 1)
    assert_nmse(function(x, place(mesh, w, "a"), place(mesh, sizes, "a")), expected, MESH_LIMIT)


@pytest.mark.parametrize(
    ("w_spec", "ids_spec", "result", "sums"),
    [("ab -", "- -", "- - -", 1), ("- a", "b -", "b - a", 0)],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_get_rows(mesh, w_spec, ids_spec, result, sums, dtype):
    (w, values), ids = weights("Q5_0", (8, 64)), np.array([[7, 0, -1], [3, 8, 3]])
    expected = np.where(((ids >= 0) & (ids < 8))[..., None], values[ids % 8], 0).astype(dtype)
    args = place(mesh, w, w_spec), place(mesh, ids, ids_spec)
    check(lambda w, ids: jg.get_rows(w, ids, dtype=dtype), args, expected, result, sums, limit=0)


def encoded(x, qtype="Q8_0"):
    return gguf.quantize(np.float32(x), gguf.GGMLQuantizationType[qtype])


@pytest.mark.parametrize("w_spec", ["a - b", "- ab -"])
def test_set_rows(mesh, w_spec):
    (w, _), rows = weights("Q8_0", (2, 8, 64)), normal((2, 3, 64))
    ids, expected = np.array([[6, 1, 6], [8, 3, -1]]), np.array(w.data)
    expected[[0, 0, 1], [1, 6, 3]] = encoded(rows[[0, 0, 1], [1, 2, 1]])
    args = (place(mesh, w, w_spec),)
    check(lambda w: jg.set_rows(w, ids, rows, axis=1).data, args, expected, w_spec, limit=0)


def test_quantize(mesh):
    x = normal((4, 64))
    args = (place(mesh, x, "a b"),)
    check(lambda x: jg.quantize(x, "Q8_0").data, args, encoded(x), "a b", limit=0)
    w, found = run(lambda x: jg.quantize(x, "F8_E4M3"), *args)
    assert (spec_of(w), list(found), set(found["all-reduce"])) == ("a b", ["all-reduce"], {"f32[]"})
    np.testing.assert_allclose(w.scale, abs(x).max() / 448, rtol=1e-6)
    assert_nmse(reference.dequantize(w), x, 2e-3)


def test_operations_on_rows(mesh):
    x, gain, sinks = normal((2, 4, 3, 16)), gains(16), normal(4, 3)
    mask, args = normal((2, 1, 3, 16), 4) < 1, (place(mesh, x, "a b"),)
    check(lambda x: jg.rms_norm(x, gain), args, reference.rms_norm(x, gain), "a b - -")

    expected = reference.soft_max(x, mask=mask, sinks=sinks)
    check(lambda x: jg.soft_max(x, mask=mask, sinks=sinks), args, expected, "a b - -")

    expected = np.concatenate(reference.route(x, 2), -1)
    check(lambda x: jnp.concatenate(jg.route(x, 2), -1), args, expected, "a b - -")


@pytest.mark.parametrize(("kv_heads", "cache_spec"), [(2, "a - b -"), (1, "a - - -")])
def test_flash_attn(mesh, kv_heads, cache_spec):
    q, shape = normal((2, 3, 4, 32)), (2, 9, kv_heads, 32)
    (k, keys), (v, values) = weights("Q8_0", shape), weights("F16", shape, 1)
    keywords = {"q_offset": np.array([5, 1]), "is_causal": True, "sinks": normal(4, 2)}
    keywords |= {"bias": normal((4, 3, 9), 3), "mask": normal((2, 1, 1, 9), 4) < 1}
    args = place(mesh, q, "a - b"), place(mesh, k, cache_spec), place(mesh, v, cache_spec)
    results, found = run(lambda *qkv: jg.flash_attn(*qkv, **keywords, return_residual=True), *args)
    assert (list(map(spec_of, results)), found) == (["a - b -", "a - b"], {})
    expected = reference.flash_attn(q, keys, values, **keywords, return_residual=True)
    for actual, wanted in zip(results, expected, strict=True):
        assert_nmse(actual, wanted, MESH_LIMIT)


@pytest.mark.parametrize(("kv_heads", "cache_spec"), [(2, "a - b -"), (1, "a - - -")])
def test_rope_store(mesh, kv_heads, cache_spec):
    q, k, v = (normal((2, 1, heads, 32), i) for i, heads in enumerate([4, kv_heads, kv_heads]))
    cos, sin, gain, offset = normal((2, 1, 16), 4), normal((2, 1, 16), 5), gains(32), [3, 1]
    keys, values = np.zeros((2, 2, 4, kv_heads, 32), np.float32)

    def function(q, keys, values):
        return jg.rope_store(q, k, v, keys, values, cos=cos, sin=sin, offset=offset, q_norm=gain)

    caches = (place(mesh, cache.copy(), cache_spec) for cache in (keys, values))
    results, found = run(function, place(mesh, q, "a - b"), *caches)
    assert (list(map(spec_of, results)), found) == (["a - b -", cache_spec, cache_spec], {})
    keys[[0, 1], offset], values[[0, 1], offset] = reference.rope(k, cos, sin)[:, 0], v[:, 0]
    expected = reference.rope(reference.rms_norm(q, gain), cos, sin), keys, values
    for actual, wanted in zip(results, expected, strict=True):
        assert_nmse(actual, wanted, MESH_LIMIT)


def test_k_splits_only_between_blocks(mesh):
    (w, _), x = weights("Q4_K", (8, 512)), normal((2, 512))
    cut, message = place(mesh, w, "- ab"), r"4 ways .* of size 512; .* Q4_K blocks of 256 values"
    for call in (
        lambda: jg.mul_mat(cut, x),
        lambda: jg.mul_mat(w, place(mesh, x, "- ab")),
        lambda: x[:, :8] @ cut,
        lambda: jg.get_rows(cut, [0]),
        cut.dequantize,
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match=r"quantize: x .* Q8_0 blocks of 32 values"):
        jg.quantize(place(mesh, x[:, :96], "- a"), "Q8_0")


def test_tiles_are_never_cut(mesh):
    w, _ = weights("F8_E4M3", (256, 256), scale=np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"along N, of size 256; .* scale tiles of 128 values"):
        jg.mul_mat(place(mesh, w, "ab -"), normal(256))


def test_splits_that_need_a_gather_are_refused(mesh):
    (w, _), x, heads = weights("Q4_0", (8, 64)), normal((4, 64)), normal((1, 4, 4, 32))
    by_row = place(mesh, w, "a -")
    with pytest.raises(ValueError, match=r"axis 0 of w .* axis 0 of x .* have to be gathered"):
        jg.mul_mat(by_row, place(mesh, x, "a -"))
    with pytest.raises(ValueError, match=r"axis 1 of w .* axis 1 of x .* must be split alike"):
        jg.mul_mat(place(mesh, w, "- a"), place(mesh, x, "- b"))
    with pytest.raises(ValueError, match=r"rms_norm: axis 1 of x .* must be whole"):
        jg.rms_norm(place(mesh, x, "- a"))
    with pytest.raises(ValueError, match=r"flash_attn: axis 1 of k .* must be whole"):
        jg.flash_attn(heads, place(mesh, heads, "- a"), heads)
    with pytest.raises(ValueError, match=r"flash_attn: axis 2 of q .* must be whole"):
        jg.flash_attn(place(mesh, heads, "- - a"), heads, heads, max_bias=8)
    with pytest.raises(ValueError, match=r"k cannot be split 4 ways .* heads, of size 2"):
        jg.flash_attn(place(mesh, heads, "- - ab"), heads[:, :, :2], heads[:, :, :2])


def test_soft_max_with_alibi_splits_by_heads(mesh):
    x, keywords = (
        normal((4, 3, 8)),
        {"bias": normal((3, 8), 2), "max_bias": 8.0, "sinks": normal(4, 3)},
    )
    y, found = run(lambda x: jg.soft_max(x, **keywords), place(mesh, x, "a"))
    assert (spec_of(y), found) == ("a - -", {})
    assert_nmse(y, reference.soft_max(x, **keywords), MESH_LIMIT)


@pytest.mark.parametrize(
    ("heads", "tiled", "rows", "key_split", "split"),
    [
        ((2, 4), False, "b", "a", "a"),
        ((1, 4), False, "-", "-", "ab"),
        ((2, 4), True, "b", "-", "a"),
        ((4, 8), True, "-", "-", "ab"),
    ],
)
def test_gated_delta_net(mesh, heads, tiled, rows, key_split, split):
    operands = delta_operands((2, 5), 2, heads, (8, 8))
    specs = [f"{rows} - {key_split}"] * 2 + [f"{rows} - {split}"] * 3 + [f"{rows} {split}"]
    args = list(map(functools.partial(place, mesh), operands, specs))
    expected = reference.gated_delta_net(*operands, tiled_heads=tiled)
    for i, result in enumerate([f"{rows} - {split} -", f"{rows} {split} - -"]):
        check(
            lambda *a, i=i: jg.gated_delta_net(*a, tiled_heads=tiled)[i], args, expected[i], result
        )


def test_ssm_conv_with_slots(mesh):
    operands, layout = conv_operands((9,), 3, 8), {"query_starts": [0, 4, 9], "slots": [2, 0]}
    args = list(map(functools.partial(place, mesh), operands, ["- ab", "ab", "- - ab"]))
    expected = reference.ssm_conv(*operands, **layout)
    for i, result in enumerate(["- ab", "- - ab"]):
        check(lambda *a, i=i: jg.ssm_conv(*a, **layout)[i], args, expected[i], result)


def test_sequences_that_share_a_pool_of_states_cannot_be_split(mesh):
    x, weight, state = conv_operands((2, 3), 3, 8)
    with pytest.raises(ValueError, match=r"axis 0 of x is split over .*, but it must be whole"):
        jg.ssm_conv(place(mesh, x, "a"), weight, state, slots=[2, 0])


def test_rope(mesh):
    x, cos, sin = normal((2, 2, 4, 8)), normal((2, 4), 2), normal((2, 4), 3)
    check(jg.rope, (place(mesh, x, "- a b"), cos, sin), reference.rope(x, cos, sin), "- a b -")


@pytest.mark.parametrize(("kv_heads", "kv_split"), [(4, "ab"), (1, "-")])
def test_ragged_tokens_over_pages(mesh, kv_heads, kv_split):
    q, k, pool = (
        normal((5, 4, 32)),
        normal((5, kv_heads, 32), 2),
        np.zeros((4, 2, kv_heads, 32), "f"),
    )
    layout = {"query_starts": np.int32([0, 2, 5]), "page_table": np.int32([[2, -1], [3, 0]])}

    def function(q, k, pool):
        no_angles = np.zeros((5, 0), np.float32)
        q, pool, _ = jg.rope_store(q, k, None, pool, None, cos=no_angles, sin=no_angles, **layout)
        return jg.flash_attn(q, pool, None, value_size=16, is_causal=True, **layout)

    parts = (np.s_[:2], np.s_[2:])
    expected = [
        reference.flash_attn(q[s], k[s], None, value_size=16, is_causal=True) for s in parts
    ]
    args = (
        place(mesh, q, "- ab"),
        place(mesh, k, f"- {kv_split}"),
        place(mesh, pool, f"- - {kv_split}"),
    )
    check(function, args, np.concatenate(expected), "- ab -")


@pytest.mark.parametrize(("shared_split", "sums"), [("a", 1), ("b", 2)])
def test_a_weighted_shared_expert(mesh, shared_split, sums):
    keywords, values = experts(4, 32, 64, shared=True)
    splits = {
        "shared_gate": shared_split,
        "shared_up": shared_split,
        "shared_down": f"- {shared_split}",
    }
    placed = {name: place(mesh, w, splits.get(name, "a")) for name, w in keywords.items()}
    operands, weight = (normal((3, 32)), normal((3, 2), 2), uneven_ids((3, 2), 4)), normal(3, 3)
    expected = reference.moe(*operands, **values, shared_weight=weight)
    check(lambda w: jg.moe(*operands, **w, shared_weight=weight), [placed], expected, "- -", sums)
