"""`set_rows` and `empty_cache`, against NumPy's assignment and the gguf package's encoders."""

import itertools

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import (
    ENCODED,
    by_tile,
    native_on_one_cpu_path,
    normal,
    on_one_cpu_path,
    primitives,
    weights,
)
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing._blocks import FLOATS, decode

FP8 = ml_dtypes.float8_e4m3fn
TYPES = [*FLOATS, *ENCODED]


def encoded(x, qtype):
    x = np.asarray(x, np.float32)
    if qtype in FLOATS:
        return x.astype(FLOATS[qtype])
    if qtype == "F8_E4M3":
        return np.clip(x, -448, 448).astype(FP8).view(np.uint8)
    if qtype == "IQ4_NL":  # The package cannot write it. test_formats holds these bytes to ggml's.
        return np.asarray(jg.quantize(x, qtype).data)
    return gguf.quantize(x, gguf.GGMLQuantizationType[qtype])


def stored(w):
    return np.asarray(w.data if isinstance(w, jg.QuantizedArray) else w)


def assigned(table, ids, rows, axis=0):
    table, ids = table.copy(), np.broadcast_to(ids, rows.shape[: axis + 1])
    for place in np.ndindex(ids.shape):
        if 0 <= ids[place] < table.shape[axis]:
            table[(*place[:-1], ids[place])] = rows[place]
    return table


def assert_same_blocks(backend, actual, expected):
    """Plain JAX may give a value on a rounding boundary the neighbouring code."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.mean(actual != expected) <= (0.001 if backend.endswith("plain") else 0)


@pytest.mark.parametrize("qtype", TYPES)
@on_one_cpu_path("cpu-plain")
def test_edge_every_type(backend, qtype):
    w, rows = weights(qtype, (3, 7, 3, 96))[0], normal((3, 4, 3, 96))
    ids = np.array([[6, 0, 6, 7], [-1, 2, 3, 2**31 - 1], [6, 6, 6, -7]])
    before = stored(w).copy()
    result = jg.set_rows(w, ids, rows, axis=1)
    assert type(result) is type(w)
    assert_same_blocks(backend, stored(result), assigned(before, ids, encoded(rows, qtype), 1))
    assert_array_equal(stored(w), before)


@pytest.mark.parametrize(
    ("qtype", "width"), [*((qtype, 128) for qtype in TYPES), ("MXFP4", 64), ("F8_E4M3", 101)]
)
def test_edge_a_long_prompt(cuda, qtype, width):
    ids = np.random.default_rng(0).integers(-1, 2000, (2, 1501))
    w, rows = weights(qtype, (2, 1999, 3, width))[0], normal((2, 1501, 3, width), dtype=np.float16)
    expected = assigned(stored(w), ids, encoded(rows, qtype), 1)
    assert_array_equal(stored(jg.set_rows(w, ids, rows, axis=1)), expected)


@pytest.mark.parametrize("qtype", ENCODED)
def test_bytes_equal_those_of_quantize(native, qtype):
    # Halves over 3 often land on ties, and zeros of both signs on the first of equal values.
    rows = normal((60, 64), dtype=ml_dtypes.bfloat16)
    rows[0], rows[1, 5:], rows[2], rows[3, 9], rows[4, 40] = 0, -0.0, 1, np.nan, -np.inf
    cache = jg.set_rows(jg.empty_cache(rows.shape, qtype, scale=3.0), np.arange(60), rows)
    assert_array_equal(cache.data, jg.quantize(rows, qtype, scale=3.0).data)


@pytest.mark.parametrize(
    ("axis", "own_ids", "scale_rows"), [(0, False, 5), (1, False, 1), (2, False, 1), (-2, True, 5)]
)
@on_one_cpu_path("cpu-plain")
def test_edge_any_axis_with_scales(backend, axis, own_ids, scale_rows):
    scale = 1 + np.abs(normal((3, 4, scale_rows, 1)))
    scale[1, 2] = 0
    w = weights("Q8_0", (3, 4, 5, 32), scale=scale)[0]
    ids = np.random.default_rng(0).integers(-1, 6, (3, 4, 2)) if own_ids else np.array([2, 1])
    rows = normal((*w.shape[:axis], 2, *w.shape[axis:][1:]))
    result = jg.set_rows(w, ids, rows, axis=axis)
    values = assigned(np.full(w.shape, np.nan, np.float32), ids, rows, axis % 4)
    blocks = encoded(np.nan_to_num(values) / np.where(scale == 0, np.inf, scale), "Q8_0")
    expected = np.where(np.isnan(values[..., :1]), stored(w), blocks)
    assert_same_blocks(backend, stored(result), expected)
    assert_array_equal(result.scale, scale)


@pytest.mark.parametrize("width", [1, 3, 257])
@on_one_cpu_path("cpu-plain")
def test_edge_fp8_with_tile_scales(backend, width):
    scale = np.exp2(np.arange(2 * -(-width // 128), dtype=np.float32) - 9).reshape(2, -1)
    w, ids = weights("F8_E4M3", (131, width), scale=scale)[0], np.array([130, 5, 128, 127])
    rows = normal((4, width))
    blocks = encoded(rows / by_tile(scale, w.shape)[ids], "F8_E4M3")
    assert_array_equal(jg.set_rows(w, ids, rows).data, assigned(stored(w), ids, blocks))


@pytest.mark.parametrize(
    ("floats", "width"), [("F32", 257), ("F16", 3), ("BF16", 1), ("BF16", 257)]
)
def test_edge_fp8_conversions_saturate(backend, floats, width):
    dtype = FLOATS[floats]
    extremes = [448, 464, 480, -6e4, np.inf, -np.inf, np.nan, 2**-10, -3 * 2**-10, 17, 19]
    x, ids = np.resize(extremes, (11, width)).astype(dtype), np.arange(11)
    fp8 = encoded(x, "F8_E4M3").view(FP8)

    @jax.jit  # In one program, where XLA would like to skip a round trip through FP8.
    def conversions(x, fp8):
        tables = [
            jg.quantize(x, "F8_E4M3", scale=1.0),
            jg.set_rows(jg.empty_cache(x.shape, "F8_E4M3"), ids, x),
            jg.set_rows(jnp.zeros(x.shape, FP8), ids, x),
        ]
        return [
            *(jg.dequantize(w, dtype) for w in tables),
            *(jg.get_rows(w, ids, dtype=dtype) for w in tables),
            jg.set_rows(jg.empty_cache(x.shape, floats), ids, fp8),
        ]

    for result in conversions(x, fp8):
        assert result.dtype == dtype
        assert_array_equal(np.asarray(result, np.float32), fp8.astype(np.float32))


@pytest.mark.parametrize(
    ("ids_shape", "positions", "stride"),
    [((3, 1), 2, 1), ((3, 128), 50, 1), ((129,), 90, 1), ((3, 1024), 700, 64), ((40_000,), 3, 1)],
)
@on_one_cpu_path("cpu-plain")
def test_edge_the_last_of_equal_ids_wins(backend, ids_shape, positions, stride):
    ids = np.random.default_rng(0).integers(-1, positions + 1, ids_shape) * stride
    table, rows = normal((3, positions * stride, 2)), normal((3, ids_shape[-1], 2), 2)
    assert_array_equal(jg.set_rows(table, ids, rows, axis=1), assigned(table, ids, rows, 1))


@native_on_one_cpu_path
def test_a_long_list_of_ids(native):
    ids = np.random.default_rng(0).integers(0, 200_000, 300_000)
    expected = np.zeros(200_000, np.float32)
    np.maximum.at(expected, ids, numbers := np.arange(len(ids), dtype=np.float32))
    result = jg.set_rows(jg.empty_cache((200_000, 1), "F32"), ids, numbers[:, None])
    assert_array_equal(result[:, 0], expected)


@pytest.mark.parametrize(
    ("qtype", "tokens"),
    [("F32", 3), ("F16", 1), ("BF16", 3), ("F8_E4M3", 1), ("float8", 1), ("Q4_0", 1), ("Q4_0", 3)],
)
@on_one_cpu_path("cpu-plain")
def test_a_donated_cache_in_a_loop_is_never_copied(backend, qtype, tokens):
    shape, scale = (2, 4096, 2, 64), 0.5 if qtype == "F8_E4M3" else None
    cache = (
        jnp.zeros(shape, FP8) if qtype == "float8" else jg.empty_cache(shape, qtype, scale=scale)
    )
    rows = np.ones((2, tokens, 2, 64), np.float32)

    def fill(cache, starts, rows):
        def step(i, cache):
            ids = starts[:, None] + i * tokens + jnp.arange(tokens)
            return jg.set_rows(cache, ids, rows * (i + 1), axis=1)

        return jax.lax.fori_loop(0, 4, step, cache)

    starts, size = np.int32([0, 100]), stored(cache).nbytes
    program = jax.jit(fill, donate_argnums=0).lower(cache, starts, rows).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= size
    assert memory.temp_size_in_bytes < size / 8
    values = np.asarray(jg.dequantize(program(jax.tree.map(jnp.copy, cache), starts, rows)))
    assert_array_equal(values[1, 100::tokens, 1, 63][:5], [1, 2, 3, 4, 0])


@pytest.mark.parametrize("ids_shape", [(2,), (2, 2)])
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, 0), (None, 0, None), (None, None, 0)])
def test_vmap_equals_a_loop(axes, ids_shape):
    w = weights("Q4_1", (3, 2, 5, 32), scale=normal((3, 2, 5, 1)))[0]
    batches = w, np.random.default_rng(0).integers(-1, 6, (3, *ids_shape)), normal((3, 2, 2, 32))
    operands = [x if axis == 0 else x[0] for x, axis in zip(batches, axes, strict=True)]
    mapped = jax.vmap(lambda *operands: jg.set_rows(*operands, axis=1), axes)
    result = mapped(*operands)
    for i in range(3):
        one = [x[i if axis == 0 else 0] for x, axis in zip(batches, axes, strict=True)]
        assert_array_equal(result[i].dequantize(), jg.set_rows(*one, axis=1).dequantize())
    assert not {"scan", "while"} & set(primitives(mapped, *operands))


@on_one_cpu_path("cpu-plain")
def test_nothing_to_write(backend):
    w = weights("Q4_0", (4, 32))[0]
    assert_array_equal(jg.set_rows(w, [], np.zeros((0, 32))).data, w.data)
    assert jg.set_rows(w[:0], [0], np.zeros((1, 32))).shape == (0, 32)


@on_one_cpu_path("cpu-plain")
def test_x64_mode(backend):
    # By way of float32, the last row would round down to 1.
    ids, rows = np.array([2**32 + 1, 2]), np.array([[5], [1 + 2**-11 + 2**-40]])
    with jax.enable_x64():
        assert_array_equal(jg.set_rows(np.zeros((3, 1)), ids, rows), [[0], [0], rows[1]])
        assert_array_equal(jg.set_rows(np.zeros((3, 1), FP8), ids, rows), [[0], [0], [1]])
        halves = jg.set_rows(np.zeros((3, 1), np.float16), ids, rows)
        assert_array_equal(halves[2:], jg.quantize(rows[1:], "F16"))


@pytest.mark.slow
@native_on_one_cpu_path
def test_a_cache_past_2_31_bytes(native):
    cache, rows = jg.empty_cache((2, 2**20, 8, 128), "Q8_0"), normal((2, 1, 8, 128))
    write = jax.jit(lambda *operands: jg.set_rows(*operands, axis=1), donate_argnums=0)
    cache = write(cache, np.array([[0], [2**20 - 1]]), rows)
    assert cache.nbytes > 2**31
    assert_array_equal(cache.data[1, -1], encoded(rows[1, 0], "Q8_0"))
    assert_array_equal(cache.data[0, 0], encoded(rows[0, 0], "Q8_0"))
    assert not np.any(cache.data[1, -2])


@pytest.mark.parametrize(
    ("qtype", "ids", "rows", "axis", "error", "message"),
    [
        ("Q8_0", [0], (1, 3, 256), None, ValueError, "axis is required"),
        ("Q8_0", [0], (2, 3, 1), 2, ValueError, "axis 2 is not one before the last"),
        ("Q8_0", 0, (2, 1, 256), 1, ValueError, r"ids must be \[n\] or \[2, n\] for axis 1"),
        ("F16", [[0]], (2, 1, 256), 1, ValueError, r"ids must be .* got \(1, 1\)"),
        ("F16", [0.0], (2, 1, 256), 1, TypeError, "ids must be integers"),
        ("F16", [0], (2, 256), 1, ValueError, r"rows must have shape \(2, 1, 256\) .* \(2, 256\)"),
        ("Q4_K", [0], (2, 1, 256), 1, NotImplementedError, "Q4_K cannot be written in place"),
    ],
)
def test_refuses(qtype, ids, rows, axis, error, message):
    with pytest.raises(error, match=f"set_rows: .*{message}"):
        jg.set_rows(weights(qtype, (2, 3, 256))[0], ids, np.zeros(rows), axis=axis)


@pytest.mark.parametrize("qtype", TYPES)
def test_an_empty_cache_holds_zeros(qtype):
    cache = jg.empty_cache((2, 3, 64), qtype.lower())
    assert cache.shape == (2, 3, 64)
    if qtype in FLOATS:
        assert isinstance(cache, jax.Array)
        assert_array_equal(cache, np.zeros(cache.shape, FLOATS[qtype]), strict=True)
    else:
        assert (cache.qtype.name, cache.scale) == (qtype, None)
        assert not decode(cache.data, qtype).any()


@pytest.mark.parametrize("wrap", [lambda make: make, jax.jit], ids=["eager", "jit"])
@on_one_cpu_path("cpu-plain")
def test_empty_caches_share_no_buffer(backend, wrap):
    def make(scale):
        kinds = 2 * [("F16", None), ("F8_E4M3", scale)]
        return [jg.empty_cache((4, 32), qtype, scale=factor) for qtype, factor in kinds]

    scale = jnp.ones((1, 1))
    leaves = [scale, *jax.tree.leaves(wrap(make)(scale))]
    for a, b in itertools.combinations(leaves, 2):
        assert a.unsafe_buffer_pointer() != b.unsafe_buffer_pointer()


@pytest.mark.parametrize(
    ("shape", "qtype", "scale", "error", "message"),
    [
        ((2, 80), "Q8_0", None, ValueError, r"multiple of Q8_0's 32 values, got shape \(2, 80\)"),
        ((2, 256), "Q6_K", None, NotImplementedError, "Q6_K cannot be written in place"),
        ((2, 32), "BF16", 2.0, ValueError, "cannot carry a scale"),
        ((2, 32), "Q8_0", [1.0, 2.0], ValueError, "must have one of the shapes"),
        ((32,), "F16", None, ValueError, "two sizes or more"),
        ((-1, 32), "F16", None, ValueError, "none negative"),
        ((2.0, 32), "F16", None, TypeError, "static integers"),
    ],
)
def test_empty_cache_refuses(shape, qtype, scale, error, message):
    with pytest.raises(error, match=message):
        jg.empty_cache(shape, qtype, scale=scale)
