"""`rope_store`, against complex multiplication and the gguf package's decoders."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import normal, on_one_cpu_path, primitives, weights
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse
from jaxggml.testing._blocks import FLOATS, decode
from jaxggml.testing.reference import rms_norm, rope

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
# Twice each type's NMSE on normal values. Bytes cannot be compared, since a key's last bits depend
# on the processor, and may flip a code.
ROUNDING = {
    **{"F32": 1e-12, "F16": 1e-7, "BF16": 6e-6, "F8_E4M3": 1.5e-3, "Q8_0": 6e-5},
    **{"Q5_1": 3e-3, "Q5_0": 4e-3, "Q4_1": 1.3e-2, "Q4_0": 1.5e-2, "IQ4_NL": 1.3e-2, "MXFP4": 3e-2},
}
store = jax.jit(jg.rope_store, static_argnames=("interleaved", "eps"))


def operands(types=("F32", "F32"), columns=(64, 64), pairs=None, sequences=2, dtype=np.float32):
    """Three tokens with 3 query heads and 2 others, for used caches of 7 positions."""
    angles = 3 * normal((sequences, 3, columns[0] // 2 if pairs is None else pairs), 4)
    return {
        "q": normal((sequences, 3, 3, columns[0]), 1, dtype),
        "k": normal((sequences, 3, 2, columns[0]), 2, dtype),
        "v": normal((sequences, 3, 2, columns[1]), 3, dtype),
        "keys": weights(types[0], (sequences, 7, 2, columns[0]))[0],
        "values": weights(types[1], (sequences, 7, 2, columns[1]), 1)[0],
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }


def norms(columns):
    return {"q_norm": 1 + normal(columns, 5) / 4, "k_norm": 1 + normal(columns, 6) / 4, "eps": 0.25}


def stored(cache):
    return np.asarray(cache.data if is_quantized(cache) else cache).view(np.uint8)


def is_quantized(cache):
    return isinstance(cache, jg.QuantizedArray)


def decoded(cache):
    """Its values, and the NMSE that its type allows."""
    if not is_quantized(cache):
        names = {np.dtype(dtype): name for name, dtype in FLOATS.items()}
        name = {**names, np.dtype(FP8): "F8_E4M3", np.dtype(np.float64): "F32"}[cache.dtype]
        return np.asarray(cache, np.float64), ROUNDING[name]
    scale = 1 if cache.scale is None else np.asarray(cache.scale)
    return decode(cache.data, cache.qtype) * scale, ROUNDING[str(cache.qtype)]


def check(given, results=None):
    q, *caches = results or store(**given)

    def turned(name):
        x, gain = given[name], given.get(f"{name}_norm")
        x = x if gain is None else rms_norm(x, gain, eps=given["eps"])
        return rope(x, given["cos"], given["sin"], given.get("interleaved"))

    assert q.dtype == given["q"].dtype
    rtol = max(float(jnp.finfo(q.dtype).eps), 1e-5)
    assert_allclose(np.asarray(q, np.float64), turned("q"), rtol=rtol, atol=1e-5)

    sequences, tokens = q.shape[:2]
    offsets = np.broadcast_to(given.get("offset", 0), sequences).tolist()
    lengths = np.broadcast_to(given.get("lengths", tokens), sequences).tolist()
    for name, new, rows in zip(("keys", "values"), caches, (turned("k"), given["v"]), strict=True):
        old = given[name]
        assert jax.tree.structure(new) == jax.tree.structure(old)
        sources, targets = np.zeros((sequences, tokens), bool), np.zeros(old.shape[:2], bool)
        for b, t in np.ndindex(sources.shape):
            if t < lengths[b] and 0 <= offsets[b] + t < old.shape[1]:
                sources[b, t] = targets[b, offsets[b] + t] = True
        assert_array_equal(stored(new)[~targets], stored(old)[~targets])
        if sources.any():
            values, limit = decoded(new)
            assert_nmse(values[targets], rows[sources], limit)


@pytest.mark.parametrize(
    "types", list(zip(ROUNDING, [*ROUNDING][3:] + [*ROUNDING][:3], strict=True)), ids="+".join
)
@on_one_cpu_path("cpu-plain")
def test_edge_every_cache_type(backend, types):
    check(operands(types, (96, 96)) | norms(96) | {"offset": np.int32([4, 0])})


@pytest.mark.parametrize(
    ("types", "columns", "pairs", "interleaved"),
    [
        (("Q8_0", "Q8_0"), (64, 64), 32, True),
        (("F16", "F8_E4M3"), (80, 80), 10, False),
        (("F16", "F16"), (128, 128), 64, False),
        (("BF16", "F16"), (256, 24), 32, False),
        (("F16", "F32"), (32, 136), 8, True),
        (("F16", "F16"), (512, 512), 64, False),
        (("Q8_0", "Q4_0"), (192, 128), 32, True),
        (("Q4_1", "BF16"), (576, 512), 33, False),
        (("Q8_0", "F16"), (64, 67), 32, False),
        (("F8_E4M3", "F32"), (7, 1), 3, True),
        (("F32", "Q8_0"), (1024, 1024), 512, False),
        (("F32", "Q8_0"), (1056, 32), 500, True),
        (("F32", "F32"), (8, 8), 0, False),
    ],
    ids=str,
)
@on_one_cpu_path("cpu-plain")
def test_edge_head_sizes_and_rotations(backend, types, columns, pairs, interleaved):
    given = operands(types, columns, pairs) | norms(columns[0])
    check(given | {"interleaved": interleaved, "offset": 4})


@pytest.mark.parametrize("interleaved", [False, True])
@on_one_cpu_path()
def test_edge_wide_heads_without_a_norm(backend, interleaved):
    given = operands(("F16", "BF16"), (576, 512), 32, dtype=BF16)
    check(given | {"interleaved": interleaved, "offset": np.int32([-1, 5])})


def test_values_get_the_bytes_of_quantize(native):
    given = operands(("F16", "Q4_0"))
    assert_array_equal(store(**given)[2].data[:, :3], jg.quantize(given["v"], "Q4_0").data)


@pytest.mark.parametrize("scale_shape", [(), (2, 7, 2, 1)])
@on_one_cpu_path("cpu-plain")
def test_edge_fp8_with_a_scale(backend, scale_shape):
    given = operands(("F8_E4M3", "F8_E4M3"))
    # Without their scales, the keys would saturate and the values would vanish.
    for rows, name, size in [("k", "keys", 1e4), ("v", "values", 1e-4)]:
        scale = np.float32(size * np.random.default_rng(0).uniform(0.02, 0.2, scale_shape))
        given[name] = jg.QuantizedArray(given[name].data, "F8_E4M3", scale)
        given[rows] *= size
    check(given | {"offset": np.int32([1, 3])})


@on_one_cpu_path("cpu-plain")
def test_a_float8_array_saturates(backend):
    given = operands() | {
        "keys": jnp.ones((2, 7, 2, 64), FP8),
        "values": jnp.ones((2, 9, 2, 64), FP8),
    }
    check(given | {"offset": 5})
    values = store(**given | {"v": np.full_like(given["v"], -1e3), "offset": 5})[2]
    assert_array_equal(np.asarray(values, np.float32)[:, 5:8], -448)


@pytest.mark.parametrize(("dtype", "norm"), [(BF16, "q_norm"), (np.float16, "k_norm")])
@on_one_cpu_path("cpu-plain")
def test_edge_16_bit_operands_one_norm_and_shared_angles(backend, dtype, norm):
    given = operands(dtype=dtype) | {norm: normal(64, 5, dtype), "eps": 0}
    check(given | {name: given[name][0].astype(dtype) for name in ("cos", "sin")})


@pytest.mark.parametrize("keys", ["Q8_0", "F16"])
@on_one_cpu_path("cpu-plain")
def test_edge_offsets_and_lengths(backend, keys):
    given = operands((keys, "F16"), sequences=4)
    for offset, lengths in [
        ([0, 4, 2, 6], [3, 2, 0, 1]),
        ([-1, -3, 5, 7], [3, 3, 9, 3]),
        ([2**31 - 1, 2**31 - 2, -(2**31), 1], [3, 3, 3, 2**31 - 1]),
        ([0, 1, -2, 3], [-1, -(2**31), 2, 3]),
    ]:
        check(given | {"offset": np.int32(offset), "lengths": np.int32(lengths)})
    check(given | {"offset": 5, "lengths": 1})


@on_one_cpu_path("cpu-plain")
def test_x64_mode_and_offsets_that_would_wrap(backend):
    with jax.enable_x64():
        given = operands(sequences=3, dtype=np.float64) | norms(64)
        given |= {name: jnp.asarray(given[name], float) for name in ("cos", "sin", "q_norm")}
        given |= {"offset": np.int64([2**32, 1 - 2**32, 2]), "lengths": np.int64([3, 3, 2**32])}
        check(given)
        check(given | {"keys": given["keys"].astype(float)})


@on_one_cpu_path("cpu-plain")
def test_a_nan_stays_in_its_head(backend):
    given = operands() | norms(64)
    given["q"][0, 1, 2, 5] = given["k"][1, 2, 0, 9] = np.nan
    q, keys, values = map(np.isnan, store(**given))
    assert q[0, 1, 2].all() and keys[1, 2, 0].all()
    assert (q.sum(), keys.sum(), values.sum()) == (64, 64, 0)


@pytest.mark.parametrize("qtype", ["F16", "BF16", "Q8_0"])
@on_one_cpu_path("cpu-plain")
def test_donated_caches_in_a_loop_are_never_copied(backend, qtype):
    given = operands()
    caches = [jg.empty_cache((2, 4096, 2, 64), qtype) for _ in range(2)]

    def fill(caches, given):
        def step(i, state):
            names = dict(zip(("q", "keys", "values"), state, strict=True))
            return jg.rope_store(**given | names, offset=3 * i)

        return jax.lax.fori_loop(0, 4, step, (given["q"], *caches))

    size = stored(jax.tree.map(jnp.copy, caches[0])).nbytes
    program = jax.jit(fill, donate_argnums=0).lower(caches, given).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * size
    assert memory.temp_size_in_bytes < size / 8
    values, limit = decoded(program(caches, given)[2])
    assert_nmse(values[:, :12], np.tile(given["v"], (1, 4, 1, 1)), limit)


@on_one_cpu_path("cpu-plain")
def test_one_array_as_both_caches(backend):
    given = operands()
    given["values"] = given["keys"]

    @jax.jit(donate_argnums=0)
    def twice(cache, given):
        return jg.rope_store(**given | {"keys": cache, "values": cache})

    check(given, twice(jnp.copy(given["keys"]), given))


def test_no_tokens_and_no_room():
    given = operands()
    check(given | {name: given[name][:, :0] for name in ("q", "k", "v", "cos", "sin")})
    check(given | {name: given[name][:, :0] for name in ("keys", "values")})


@pytest.mark.parametrize(
    "mapped", [["q"], ["keys", "offset"], ["cos", "sin", "lengths"], ["k_norm", "v"]], ids="+".join
)
def test_vmap(mapped):
    first = operands(("Q8_0", "F16")) | norms(64) | {"offset": 1, "lengths": np.int32([3, 1])}
    first["cos"], first["sin"] = first["cos"][0], first["sin"][0]
    second = {
        name: jax.tree.map(lambda x: np.flip(x, 0) if np.ndim(x) else x + 2, first[name])
        for name in mapped
    }
    batch = jax.tree.map(lambda *x: np.stack(x), {name: first[name] for name in mapped}, second)
    function = jax.jit(jax.vmap(lambda own: jg.rope_store(**first | own)))
    results = function(batch)
    for i, given in enumerate([first, first | second]):
        check(given, jax.tree.map(lambda x, i=i: np.asarray(x)[i], results))
    assert ("scan" in primitives(function, batch)) == ("k_norm" in mapped)


@pytest.mark.parametrize(
    ("error", "message", "keywords"),
    [
        (ValueError, r"needs q .* got \(3, 3, 64\)", {"q": normal((3, 3, 64))}),
        (ValueError, "needs q", {"k": normal((2, 3, 2, 32))}),
        (ValueError, "needs q", {"v": normal((2, 3, 1, 64))}),
        (TypeError, "v must be a float array", {"v": np.ones((2, 3, 2, 64), np.int32)}),
        (ValueError, r"keys must be \[2, S, 2, 64\]", {"keys": normal((1, 7, 2, 64))}),
        (ValueError, r"values must be \[2, S, 2, 64\]", {"values": normal((2, 7, 64))}),
        (ValueError, "cos and sin", {"cos": normal((3, 32))}),
        (ValueError, "P at most 32", {"cos": normal((3, 33)), "sin": normal((3, 33))}),
        (ValueError, "cos and sin", {"cos": 1.0, "sin": 0.0}),
        (ValueError, r"offset must be a scalar or \[2\]", {"offset": [0, 1, 2]}),
        (TypeError, "lengths must be integers", {"lengths": 1.5}),
        (ValueError, r"k_norm must have shape \(64,\)", {"k_norm": normal((2, 64))}),
        (ValueError, "eps", {"eps": -1}),
    ],
)
def test_errors(error, message, keywords):
    with pytest.raises(error, match=f"rope_store: .*{message}"):
        jg.rope_store(**operands() | keywords)


def test_a_format_without_an_encoder_is_an_error():
    with pytest.raises(NotImplementedError, match=r"rope_store: .*Q4_K"):
        jg.rope_store(**operands(("F16", "Q4_K"), (64, 256)))
