"""Steps of one call, whose kernels may overlap and whose values share an arena.

A step that reads too soon finds what the last run left there, so these run again on new inputs.
"""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import GLU_LIMIT, LIMIT, native_on_one_cpu_path, normal, unit_weights
from fusion import calls_of, experts, gains, on_cuda, run_fused
from numpy.testing import assert_array_equal
from tiny_llama import random_model, write_model

import jaxggml as jg
from jaxggml import models
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import decode, random_blocks
from jaxggml.testing.reference import rms_norm, rope

pytestmark = native_on_one_cpu_path
SEEDS = range(10, 14)


def one_call(function, *args):
    """The compiled function, which must be a single sequence."""
    program = jax.jit(jg.fuse(function)).lower(*args)
    assert (
        program.as_text().count("custom_call @jaxggml_")
        == program.as_text().count("@jaxggml_sequence")
        == 1
    )
    return program.compile()


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_weights_from_quantize(native, tokens):
    def function(w, x):
        return jg.mul_mat(jg.quantize(w, "Q8_0"), x)

    x = normal((tokens, 256))
    program = one_call(function, normal((300, 256)), x)
    for seed in SEEDS:
        w = normal((300, 256), seed)
        values = decode(gguf.quantize(w, gguf.GGMLQuantizationType.Q8_0), "Q8_0")
        assert_nmse(program(w, x), x @ np.float64(values).T, LIMIT[None])


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("made", ["w", "gate", "scale", "bias", "gain", "residual"])
def test_an_operand_from_the_step_before(native, made, tokens):
    """A product with long rows makes it, so that the next kernel starts well before it is ready."""
    shapes = {"w": (64, 96), "gate": (64, 96), "scale": (64, 1), "bias": (64,), "gain": (96,)}
    shapes |= {"residual": (tokens, 64), "x": (tokens, 96)}
    given = {name: normal(shape, i) for i, (name, shape) in enumerate(shapes.items())}
    if made in ("scale", "bias"):
        given["w"] = random_blocks("Q8_0", shapes["w"])
    maker, values = unit_weights("Q8_0", (np.prod(shapes[made]), 2048))

    def function(maker, source, given):
        o = given | {made: jg.mul_mat(maker, source, precision="highest").reshape(shapes[made])}
        w = jg.QuantizedArray(o["w"], "Q8_0", o["scale"]) if o["w"].dtype == np.uint8 else o["w"]
        gate, x = o["gate"] if made == "gate" else None, o["x"]
        x = jg.rms_norm(x, o["gain"]) if made == "gain" else x
        return o["residual"] + jg.mul_mat(w, x, bias=o["bias"], gate=gate)

    program = one_call(function, maker, normal(2048), given)
    for seed in SEEDS:
        source = normal(2048, seed)
        o = given | {made: (values @ source).reshape(shapes[made])}
        w = decode(o["w"], "Q8_0") * o["scale"] if o["w"].dtype == np.uint8 else o["w"]
        x = rms_norm(o["x"], o["gain"]) if made == "gain" else np.float64(o["x"])
        y = x @ w.T + o["bias"]
        y = reference.glu("swiglu", x @ o["gate"].T, y) if made == "gate" else y
        assert_nmse(program(maker, source, given), o["residual"] + y, GLU_LIMIT[None])


@pytest.mark.parametrize(("tokens", "count"), [(1, 6), (100, 100), (200, 6)])
@pytest.mark.parametrize("whole_block", [False, True])
def test_ids_from_route(native, whole_block, tokens, count):
    (keywords, values), x = experts(count, 96, 64), normal((tokens, 96))

    def function(keywords, logits, x):
        scores, ids = jg.route(logits, 4)
        if whole_block:
            return jg.moe(x, scores, ids, **keywords)
        return jg.mul_mat_id(keywords["up"], x, ids)

    program = one_call(function, keywords, normal((tokens, count)), x)
    for seed in SEEDS[:2]:
        logits = normal((tokens, count), seed)
        scores, ids = reference.route(logits, 4)
        if whole_block:
            expected = reference.moe(np.float64(x), scores, ids, **values)
        else:
            expected = reference.mul_mat_id(values["up"], x[:, None], ids)
        assert_nmse(program(keywords, logits, x), expected, GLU_LIMIT[None])


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("made", ["q", "cos", "k_norm", "sinks"])
def test_an_operand_of_attention_from_an_earlier_step(native, made, tokens):
    shapes = {"q": (1, tokens, 2, 64), "k": (1, tokens, 1, 64), "v": (1, tokens, 1, 64)}
    shapes |= {"cos": (tokens, 32), "sin": (tokens, 32), "k_norm": (64,), "sinks": (2,)}
    given = {name: normal(shape, i) / 2 for i, (name, shape) in enumerate(shapes.items())}
    maker, values = unit_weights("Q8_0", (np.prod(shapes[made]), 1024))
    old = normal((2, 1, tokens + 5, 1, 64), 20)

    def function(maker, source, keys, values, given):
        o = given | {made: jg.mul_mat(maker, source, precision="highest").reshape(shapes[made])}
        sinks = o.pop("sinks")
        stored = jg.rope_store(keys=keys, values=values, **o, offset=5)
        return jg.flash_attn(*stored, sinks=sinks, q_offset=5, is_causal=True)

    program = one_call(function, maker, normal(1024), *old, given)
    for seed in SEEDS:
        source = normal(1024, seed) / 8
        o = given | {made: (values @ source).reshape(shapes[made])}
        q, k = (rope(x, o["cos"], o["sin"]) for x in (o["q"], rms_norm(o["k"], o["k_norm"])))
        caches = np.concatenate([old[:, :, :5], [k, o["v"]]], axis=2)
        expected = reference.flash_attn(q, *caches, sinks=o["sinks"], q_offset=5, is_causal=True)
        assert_nmse(program(maker, source, *old, given), expected, LIMIT[None])


def read(table):
    return jg.mul_mat(table, np.eye(2, 32, dtype=np.float32), precision="highest")


def write(table, row):
    return jg.set_rows(table, np.int32([row]), np.full((1, 32), row + 10, np.float32))


def read_in_numpy(table):
    return table[:, :2].T


def write_in_numpy(table, row):
    return np.where(np.arange(len(table))[:, None] == row, row + 10, table)


def sum_of(first, second):
    return second + first


CACHE_USES = {
    "written twice": (1, lambda r, w, c: w(w(c, 1), 2)),
    "read around writes": (1, lambda r, w, c: (r(c), r(c := w(c, 1)), r(c := w(c, 2)), c)),
    "never returned": (1, lambda r, w, c: (r(c := w(c, 1)), r(w(c, 2)))),
    "old one returned": (1, lambda r, w, c: (r(w(c, 1)), c)),
    "old one read later": (1, lambda r, w, c: (r(w(c, 1)), r(c))),
    "middle one returned": (2, lambda r, w, c: (c := w(c, 1), r(w(c, 2)))),
    "two futures": (1, lambda r, w, c: (r(w(c, 1)), r(w(c, 2)))),
    "read that a sum delays": (1, lambda r, w, c: sum_of(r(c), r(w(c, 1)))),
    "reshaped": (1, lambda r, w, c: (r(c := w(c[None][0], 1)), c.ravel())),
}


@pytest.mark.parametrize("use", CACHE_USES)
def test_writes_in_place(native, use):
    (count, function), cache = CACHE_USES[use], normal((4, 32))
    fused = jg.fuse(lambda cache: function(read, write, cache))

    # XLA may overwrite a value of its own, but not the caller's.
    def both(cache):
        in_a_loop = jax.lax.map(fused, jnp.stack([cache, 2 * cache]))
        return fused(cache), fused(-cache), jax.tree.map(lambda y: y[1], in_a_loop)

    expected = [function(read_in_numpy, write_in_numpy, c) for c in (cache, -cache, 2 * cache)]
    on_device = jnp.asarray(cache)
    for y, values in zip(*map(jax.tree.leaves, (jax.jit(both)(on_device), expected)), strict=True):
        assert_nmse(y, values, 1e-13)
    assert_array_equal(on_device, normal((4, 32)))
    assert len(calls_of(fused, cache)) == count


def test_a_cache_that_is_made_in_the_run_or_passed_twice(native):
    @jg.fuse
    def function(first, second, third):
        made = write(jg.rms_norm(third), 3)
        return read(write(first, 1)), read(write(second, 2)), read(third), read(made), made

    cache = normal((4, 32))
    results = jax.jit(lambda c: function(*[-c] * 3))(-cache)
    made = write_in_numpy(rms_norm(cache), 3)
    tables = write_in_numpy(cache, 1), write_in_numpy(cache, 2), cache, made
    for y, expected in zip(results, [*map(read_in_numpy, tables), made], strict=True):
        assert_nmse(y, expected, 1e-13)


def test_donated_caches_are_not_copied_and_steps_share_memory(native):
    def function(keys, values, x, angles):
        for offset in range(16):
            x = jg.rms_norm(x)
            x, keys, values = jg.rope_store(
                x, x, x, keys, values, cos=angles, sin=angles, offset=offset
            )
        return keys, values, x

    cache, x = jax.ShapeDtypeStruct((1, 8192, 8, 128), np.float16), normal((1, 64, 8, 128))
    program = jax.jit(jg.fuse(function), donate_argnums=(0, 1))
    memory = program.lower(cache, cache, x, normal((64, 64))).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * 2 * cache.size
    assert memory.temp_size_in_bytes < 4 * x.nbytes


@pytest.mark.parametrize("tokens", [1, 3, 16])
def test_a_deep_chain_gives_the_same_bits_every_time(native, tokens):
    layers = [
        {
            "router": unit_weights("Q8_0", (8, 256), i)[0],
            "mix": [unit_weights(t, (256, 256), i)[0] for t in ("Q4_K", "Q6_K", "F16")],
            "experts": experts(8, 256, 128, seed=10 * i)[0],
            "gain": gains(256, i) / 4,
        }
        for i in range(6)
    ]

    def function(layers, x, topic):
        for layer in layers:
            a, b, c = (jg.mul_mat(w, jg.rms_norm(x, layer["gain"])) for w in layer["mix"])
            x = x + 0.125 * jg.mul_mat(layer["mix"][0], a)
            x = x + 0.125 * jg.mul_mat(layer["mix"][1], b)
            # Routed by an input, since rounding in x could change the choice.
            routes = jg.route(jg.mul_mat(layer["router"], topic, precision="highest"), 2)
            x = x + 0.125 * jg.moe(jg.rms_norm(c, layer["gain"]), *routes, **layer["experts"])
        return x

    inputs = [(4 * normal((tokens, 256), s), normal((tokens, 256), s + 50)) for s in SEEDS]
    fused, unfused = jg.fuse(function), jax.jit(function)
    first = [fused(layers, *x) for x in inputs]
    for y, (x, topic) in zip(first, inputs, strict=True):
        assert_nmse(y - x, unfused(layers, x, topic) - x, GLU_LIMIT[None])
    for i in np.random.default_rng(0).integers(0, len(inputs), 100 if on_cuda(native) else 4):
        assert_array_equal(fused(layers, *inputs[i]), first[i])
    assert not on_cuda(native) or len(calls_of(fused, layers, *inputs[0])) == 1


@pytest.mark.parametrize("tokens", [1, 5])
def test_edge_every_operation_as_a_step(native, tokens):
    (w, values), (keywords, blocks) = unit_weights("Q8_0", (64, 64)), experts(4, 64, 32)
    fp8, fp8_values = unit_weights("F8_E4M3", (48, 64))
    x, mask = 3 * normal((tokens, 64)), normal((tokens, 64), 2) > -1
    ids, sizes = np.arange(tokens, dtype=np.int32), np.int32([0, 1, tokens - 1, 0])

    def function(w, keywords, fp8, x, mask, ids, sizes):
        x = jg.rms_norm(x)
        scores, chosen = jg.route(jg.mul_mat(w, x, precision="highest").reshape(-1, 4), 2)
        table = jg.set_rows(jg.quantize(x, "Q8_0"), ids, jg.get_rows(w, ids))
        heads = x.reshape(1, tokens, 1, 64)
        return {
            "rms_norm": x,
            "route": scores,
            "table": jg.dequantize(table),
            "soft_max": jg.soft_max(x, mask=mask, bias=x),
            "attention": jg.flash_attn(heads, heads, heads, scale=0.02, return_residual=True),
            "mul_mat_id": jg.mul_mat_id(
                keywords["up"], x.reshape(tokens, 64), chosen.reshape(tokens, -1)
            ),
            "moe": jg.moe(x, scores.reshape(tokens, -1), chosen.reshape(tokens, -1), **keywords),
            "ragged_dot": jg.ragged_dot(x, keywords["up"].mT, sizes),
            "fp8_matmul": jg.fp8_matmul(fp8, x),
            "operators": (x @ w.T, x @ w),
        }

    results, calls = run_fused(function, w, keywords, fp8, x, mask, ids, sizes)
    x = rms_norm(x)
    scores, chosen = reference.route((x @ values.T).reshape(-1, 4), 2)
    chosen, heads = chosen.reshape(tokens, -1), x.reshape(1, tokens, 1, 64)
    expected = {
        "rms_norm": x,
        "route": scores,
        "table": values[:tokens],
        "soft_max": reference.soft_max(x, scale=2, mask=mask),
        "attention": reference.flash_attn(heads, heads, heads, scale=0.02, return_residual=True),
        "mul_mat_id": reference.mul_mat_id(blocks["up"], x[:, None], chosen),
        "moe": reference.moe(x, scores.reshape(tokens, -1), chosen, **blocks),
        "ragged_dot": reference.mul_mat_id(blocks["up"], x[:, None], 1 + (ids[:, None] > 0))[:, 0],
        "fp8_matmul": x @ fp8_values.T,
        "operators": (x @ values.T, x @ values),
    }
    for name, own in expected.items():
        limit = {"fp8_matmul": 4e-3, "moe": GLU_LIMIT[None]}.get(name, LIMIT[None])
        jax.tree.map(lambda y, r, limit=limit: assert_nmse(y, r, limit), results[name], own)
    steps = {step.removeprefix("norm+") for step in calls[0].split()}
    assert steps >= {"rms_norm", "mul_mat", "route", "quantize", "get_rows", "set_rows"}
    assert steps >= {"dequantize", "soft_max", "flash_attn", "mul_mat_id"}


@pytest.mark.parametrize("batch", [1, 3, 17])
def test_a_dense_model_decodes_in_one_sequence(native, tmp_path, batch):
    write_model(tmp_path / "model.gguf", *random_model(biases=True), ("Q8_0",))
    model, _ = models.load(tmp_path / "model.gguf")
    operands = model, np.zeros((batch, 1), np.int32), model.cache(batch, 16)
    embedding, decoder = calls_of(lambda model, tokens, cache: model(tokens, cache), *operands)
    assert embedding == "get_rows"
    assert decoder.count("rope_store flash_attn mul_mat+bias+residual") == 2
    assert decoder.count("+residual") == 4
    assert decoder.count("rms_norm") == (5 if on_cuda(native) and batch > 16 else 0)
