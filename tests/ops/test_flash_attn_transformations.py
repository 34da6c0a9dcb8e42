"""`flash_attn` as a JAX primitive: vmap, scan, abstract evaluation, lowerings and their memory."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import Size, assert_rows, cache, operands, random_mask
from cases import native_on_one_cpu_path, normal, on_one_cpu_path, primitives
from jax.sharding import PartitionSpec
from limits import ATTENTION_LIMIT
from numpy.testing import assert_allclose

import jaxggml as jg
from jaxggml.testing import reference
from jaxggml.testing._blocks import decode

BATCH = 3
SIZE = Size(2, 3, 20, heads=4, columns=32)


def batch_of_operands():
    return {
        "q": normal((BATCH, 2, 3, 4, 32)),
        "k": np.asarray(cache("Q8_0", (BATCH, *SIZE.keys)).array.data),
        "k_scale": normal((BATCH, 2, 20, 1, 1), 2),
        "v": normal((BATCH, *SIZE.values), 3),
        "mask": random_mask((BATCH, 3, 20)),
        "bias": normal((BATCH, 2, 4, 1, 20), 4),
        "sinks": np.float32([[1, 2, 3, -np.inf], [4, 0, -1, 2], [-np.inf, 3, 3, 0]]),
        "q_offset": np.array([5, 17, 9]),
        "key_value_seq_lengths": np.array([[20, 0], [3, 19], [0, 11]]),
    }


def attend(arrays, **keywords):
    arrays = dict(arrays)
    arrays["k"] = jg.QuantizedArray(arrays["k"], "Q8_0", arrays.pop("k_scale"))
    return jg.flash_attn(**arrays, **keywords, precision="highest", return_residual=True)


def attend_in_numpy(arrays, **keywords):
    arrays = dict(arrays)
    arrays["k"] = decode(arrays["k"], "Q8_0") * np.float64(arrays.pop("k_scale"))
    return reference.flash_attn(**arrays, **keywords, return_residual=True)


@pytest.mark.parametrize(
    ("mapped", "max_bias", "loops"),
    [
        *[(name, 0, False) for name in ("q", "mask", "bias", "sinks", "k v", "k v sinks")],
        *[(name, 0, True) for name in ("k", "k_scale", "v", "q_offset", "key_value_seq_lengths")],
        ("q", 8, True),
        ("q k k_scale v mask bias q_offset key_value_seq_lengths", 8, False),
    ],
)
def test_vmap_equals_a_loop(mapped, max_bias, loops):
    arrays, mapped = batch_of_operands(), mapped.split()
    keywords = {"is_causal": True, "max_bias": max_bias}

    def element(i):
        return {name: value[i if name in mapped else 0] for name, value in arrays.items()}

    # The batch axis goes last, to show that it need not be first.
    batched = element(0) | {name: np.moveaxis(arrays[name], 0, -1) for name in mapped}
    axes = {name: -1 if name in mapped else None for name in arrays}
    function = jax.vmap(functools.partial(attend, **keywords), [axes])
    out, residual = jax.jit(function)(batched)
    for i in range(BATCH):
        expected, logsumexp = attend_in_numpy(element(i), **keywords)
        assert_rows(out[i], expected, ATTENTION_LIMIT["highest"])
        assert_allclose(residual[i], logsumexp, atol=1e-4)
    names = primitives(function, batched)
    assert (names.count("jaxggml_flash_attn"), "scan" in names) == (1, loops)


@on_one_cpu_path("cpu-plain")
def test_nested_vmap_over_caches_and_queries(backend):
    q, k, v = operands(Size(4, 6, 20), "Q4_0")
    tokens = q.reshape(4, 2, 3, 8, 64)
    one = functools.partial(jg.flash_attn, precision="highest")
    twice = jax.vmap(jax.vmap(one, (0, None, None)))
    assert "scan" not in primitives(twice, tokens, k.array, v.array)
    expected = reference.flash_attn(q, k.values, v.values)
    assert_rows(
        jax.jit(twice)(tokens, k.array, v.array).reshape(q.shape),
        expected,
        ATTENTION_LIMIT["highest"],
    )


def abstract_cache(qtype, shape):
    return jax.eval_shape(lambda: jg.quantize(jnp.zeros(shape), qtype))


def scratch_bytes(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("mapped", ["q", "offset", "mask", "q and offset"])
def test_vmap_copies_neither_a_shared_cache_nor_a_large_mask(mapped):
    shapes = {"q": (2, 8, 64), "offset": (), "mask": (2, 1 << 20)}
    dtypes = {"q": np.float32, "offset": np.int32, "mask": np.bool_}
    arrays = [
        jax.ShapeDtypeStruct((50,) * (name in mapped) + shape, dtypes[name])
        for name, shape in shapes.items()
    ]
    kv = abstract_cache("Q8_0", (1 << 20, 2, 64))

    def one(q, offset, mask, kv):
        return jg.flash_attn(q, kv, kv, mask=mask, q_offset=offset, precision="highest")

    axes = [0 if name in mapped else None for name in shapes]
    assert scratch_bytes(jax.vmap(one, (*axes, None)), *arrays, kv) < kv.nbytes


@pytest.mark.parametrize(("qtype", "tokens"), [("Q4_0", 1), ("BF16", 1), ("F8_E4M3", 8192)])
@on_one_cpu_path("cpu-plain")
def test_no_logits_and_no_decoded_cache_are_held(backend, qtype, tokens):
    q = jax.ShapeDtypeStruct((2, tokens, 8, 128), np.float16)
    kv = abstract_cache(qtype, (2, 1 << 18, 4, 128))
    mask = jax.ShapeDtypeStruct((tokens, 1 << 18), np.bool_)
    scratch = scratch_bytes(
        lambda q, k, v, mask: jg.flash_attn(q, k, v, mask=mask), q, kv, kv, mask
    )
    # Even in half precision, the decoded keys are 512 MiB, and one head's logits are 4 GiB.
    # In plain JAX on CUDA, cuBLAS takes 32 MiB of its own.
    assert scratch < (64 if tokens == 1 else 400) << 20


@on_one_cpu_path("cpu-plain")
def test_cost_follows_the_live_length(backend):
    # To read all of this cache for every query would take hours.
    q, tail = normal((1, 4096, 64, 1)), cache("F16", (1, 8, 1, 1))
    whole = jnp.pad(tail.array, ((0, 0), (1 << 24, 1 << 24), (0, 0), (0, 0)))
    keywords = {"q_offset": 1 << 24, "key_value_seq_lengths": (1 << 24) + 8}
    out = jg.flash_attn(q, whole, whole, local_window_size=(0, 1 << 30), **keywords)
    expected = reference.flash_attn(q, *[tail.values] * 2, local_window_size=(0, 8))
    assert_rows(out, expected, ATTENTION_LIMIT[None])


@on_one_cpu_path("cpu-plain")
def test_scan_over_stacked_caches(backend):
    # A layer's 170 bytes leave the later ones off every wider alignment.
    q, layers = normal((1, 2, 2, 32)), cache("Q8_0", (3, 1, 5, 1, 32))

    def layer(q, inputs):
        kv, length = inputs
        return q + jg.flash_attn(q, kv, kv, key_value_seq_lengths=length, precision="highest"), None

    out, _ = jax.lax.scan(layer, q, (layers.array, np.array([5, 2, 4])))
    for values, length in zip(layers.values, [5, 2, 4], strict=True):
        q = q + reference.flash_attn(q, values, values, key_value_seq_lengths=length)
    assert_rows(out, q, ATTENTION_LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_shard_map_sees_that_the_result_varies(backend):
    mesh = jax.make_mesh((1,), ("heads",), devices=jax.devices(backend.split("-")[0])[:1])
    q, k, v = operands(SIZE, "Q8_0")
    by_head = PartitionSpec(None, None, "heads")

    def sharded(out_specs):
        def local(k, v):
            return jg.flash_attn(q, k, v, key_value_seq_lengths=9, precision="highest")

        with jax.set_mesh(mesh):
            arrays = jax.device_put((k.array, v.array), by_head)
            return jax.jit(jax.shard_map(local, in_specs=by_head, out_specs=out_specs))(*arrays)

    expected = reference.flash_attn(q, k.values, v.values, key_value_seq_lengths=9)
    assert_rows(sharded(by_head), expected, ATTENTION_LIMIT["highest"])
    with pytest.raises(ValueError, match="replicat"):
        sharded(PartitionSpec())


@on_one_cpu_path("cpu-plain")
def test_x64_mode(backend):
    q, k, v = operands(SIZE, "Q5_1")
    keywords = {
        "q_offset": np.int64([2**40, 4]),
        "key_value_seq_lengths": np.int64([2**32 + 1, 15]),
        "bias": np.float64(normal(20)),
        "sinks": np.float64(normal(4)),
    }
    with jax.enable_x64():
        causal = jax.jit(functools.partial(jg.flash_attn, precision="highest", is_causal=True))
        out = causal(np.float64(q), k.array, np.float64(v.values), **keywords)
    assert out.dtype == np.float64
    expected = reference.flash_attn(q, k.values, v.values, is_causal=True, **keywords)
    assert_rows(out, expected, ATTENTION_LIMIT["highest"])


def test_abstract_evaluation():
    q, k = jax.ShapeDtypeStruct((2, 3, 4, 96), jnp.bfloat16), abstract_cache("Q4_0", (2, 9, 2, 96))
    v = abstract_cache("F16", (2, 9, 2, 40))
    results = jax.eval_shape(functools.partial(jg.flash_attn, return_residual=True), q, k, v)
    assert [f"{y.dtype}{y.shape}" for y in results] == ["bfloat16(2, 3, 4, 40)", "float32(2, 3, 4)"]


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_lowers_to_plain_jax_elsewhere(platform):
    arrays = {name: x[0] for name, x in batch_of_operands().items()}
    text = jax.jit(attend).trace(arrays).lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text
    assert "custom_call" not in text


@native_on_one_cpu_path
def test_the_native_lowering_is_one_call(native):
    arrays = {name: x[0] for name, x in batch_of_operands().items()}
    text = jax.jit(attend).lower(arrays).as_text()
    assert text.count("custom_call @jaxggml_flash_attn(") == 1
    assert "dot_general" not in text


def test_the_number_of_cpu_threads_does_not_change_a_bit():
    program = (
        "import numpy as np, jaxggml as jg\n"
        "kv = np.random.default_rng(0).standard_normal((5000, 3, 64), np.float32)\n"
        "for tokens in (1, 60):\n"
        "    print(np.array(jg.flash_attn(kv[:tokens].repeat(3, 1), kv, kv)).tobytes().hex())"
    )

    def output(threads):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": threads}
        return subprocess.check_output([sys.executable, "-c", program], env=environment)

    assert output("1") == output("7")
