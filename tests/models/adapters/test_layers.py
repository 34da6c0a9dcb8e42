"""A model with adapters computes what one with their sums for its weights does."""

import functools

import jax
import numpy as np
import pytest
from adapter_cases import product, random_adapters, with_sums
from cases import on_each_platform, quick_jit
from engines import use_small_steps
from limits import LIMIT_FOR, MODEL_LIMIT
from model_cases import forward, nmse
from tiny_architectures import ARCHITECTURES
from tiny_llama import random_granite, reference_greedy, reference_logits, write_model
from variants import TOKENS, VARIANTS, keep_kv_b_whole, write_gguf

import jaxggml as jg
from jaxggml import models
from jaxggml.testing import assert_nmse

SHORT = TOKENS[None, :20]
SHARED = functools.partial(random_granite, shared=32)


def load(folder, file, formats=("Q8_0",), precision="highest"):
    stored = write_model(folder / "model.gguf", *file, formats)
    return models.load(folder / "model.gguf", precision=precision)[0], stored


@quick_jit
def logits_of(model):
    return model(SHORT, all_logits=True)[0][0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_matrix_of_a_layer_takes_an_adapter(path_of, variant):
    model, _ = models.load(path_of(variant))
    expected = {
        name.removesuffix(".weight"): np.atleast_2d(w).shape
        for name, w in model.weights.items()
        if (w.ndim > 1 or "gate_inp_shexp" in name) and "conv1d" not in name
    }
    outside = {"token_embd", "per_layer_token_embd", "output"}
    assert model.adapter_shapes() == {n: shape for n, shape in expected.items() if n not in outside}


@on_each_platform()
@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (ARCHITECTURES["gpt-oss"], ""),
        (functools.partial(SHARED, merged=True), ""),
        (SHARED, r"0\.ffn_down_exps|1\.ffn_gate_shexp"),
    ],
    ids=["biases", "merged", "a-few"],
)
def test_against_the_numpy_decoder(backend, tmp_path, make, pattern):
    model, stored = load(tmp_path, file := make())
    adapters = random_adapters(model, pattern)
    expected = reference_logits(with_sums(stored, adapters, 0.5), file[1], SHORT[0])
    assert nmse(reference_logits(stored, file[1], SHORT[0]), expected) > 1e-3
    actual = logits_of(model.with_adapters(adapters, scale=0.5))
    assert_nmse(actual, expected, MODEL_LIMIT["highest"])


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("qwen35moe", ()),
        ("gemma4-e", ()),
        ("deepseek-v3", ()),
        ("deepseek-v2-lite", [keep_kv_b_whole]),
    ],
)
def test_the_other_kinds_of_layer(tmp_path, variant, layout):
    model, _ = models.load(write_gguf(tmp_path, variant, *layout), precision="highest")
    adapters = random_adapters(model)
    expected = logits_of(model.with_weights(with_sums(model.weights, adapters)))
    assert_nmse(
        logits_of(model.with_adapters(adapters)), expected, LIMIT_FOR["transformers' logits"]
    )


@on_each_platform()
def test_latent_attention_has_the_same_gradients_without_a_cache(backend, path_of):
    model, _ = models.load(path_of("deepseek-v3"), precision="highest")

    def loss(adapters, cache):
        return (model.with_adapters(adapters)(SHORT, cache, all_logits=True)[0] ** 2).mean()

    slopes, adapters = quick_jit(jax.grad(loss)), random_adapters(model, r"blk\.0\.attn")
    caches = None, model.cache(len(SHORT), 2 * SHORT.shape[1], key_type="F32")
    expanded, latent = (jax.tree.leaves(slopes(adapters, cache)) for cache in caches)
    for actual, expected in zip(expanded, latent, strict=True):
        assert_nmse(actual, expected, LIMIT_FOR["transformers' logits"])


def test_the_engine_generates_with_adapters(tmp_path, monkeypatch):
    use_small_steps(monkeypatch, tokens=16)
    model, stored = load(tmp_path, file := SHARED())
    adapters, prompts = random_adapters(model), [[5, 6, 7], [9]]
    replies = models.generate(model.with_adapters(adapters), prompts, max_tokens=5)
    sums = with_sums(stored, adapters)
    assert replies == [reference_greedy(sums, file[1], prompt, 5) for prompt in prompts]


@on_each_platform()
@pytest.mark.parametrize("variant", ["mistral3", "qwen35moe", "deepseek-v3"])
def test_a_decoding_step_stays_one_call(backend, path_of, variant):
    model, _ = models.load(path_of(variant))
    adapted = model.with_adapters(random_adapters(model, rank=16))
    assert len(jg.explain(forward, adapted, SHORT[:, :1], model.cache(1, 32)).calls) == 1


def test_a_second_adapter_on_a_stack_adds_to_the_first(tmp_path):
    model, stored = load(tmp_path, SHARED(), ["F32"])
    first, second = (random_adapters(model, "exps", rank) for rank in (3, 2))
    merged = model.with_adapters(first).with_adapters(second, scale=-2).merge_adapters()
    for name, expected in with_sums(with_sums(stored, first), second, -2).items():
        assert_nmse(merged.weights[name], expected, 1e-13)


@pytest.mark.parametrize(("qtype", "limit"), [(None, 1e-2), ("Q8_0", 5e-5), ("F16", 1e-7)])
def test_merging_quantizes_the_sums(tmp_path, qtype, limit):
    tensors, metadata = SHARED()
    model, stored = load(tmp_path, (tensors, metadata), ["Q4_0"])
    adapters = random_adapters(model, r"0\.(attn_k|ffn_up_exps)")
    model.with_adapters(adapters).merge_adapters(qtype).save(tmp_path / "merged.gguf")
    file = jg.open_gguf(tmp_path / "merged.gguf")
    for name, expected in with_sums(stored, adapters).items():
        is_adapted = name.removesuffix(".weight") in adapters
        assert_nmse(jg.dequantize(file[name]), expected, limit if is_adapted else 1e-13)
        if is_adapted:
            assert getattr(file[name], "qtype", jg.QType.F16) == jg.QType(qtype or "Q4_0")


@pytest.mark.parametrize(("qtype", "keeps_scale"), [("Q8_0", True), ("F8_E4M3", False)])
def test_merging_into_weights_with_scales(tmp_path, qtype, keeps_scale):
    model, stored = load(tmp_path, SHARED(), ["F32"])
    stem, name = "blk.0.ffn_down_exps", "blk.0.ffn_down_exps.weight"
    scale = np.linspace(0.5, 2, 6, dtype=np.float32) if keeps_scale else None
    weight = jg.quantize(stored[name], qtype, scale=scale)
    adapters = random_adapters(model, stem)  # Ten times these go far past FP8's old range.
    adapted = model.with_weights({name: weight}).with_adapters(adapters, scale=10)
    merged = adapted.merge_adapters().weights[name]
    assert_nmse(merged.dequantize(), weight.dequantize() + 10 * product(adapters[stem]), 1e-3)
    assert np.array_equal(merged.scale, weight.scale) == keeps_scale


def test_routers_stay_in_floats_when_merging(path_of):
    model, _ = models.load(path_of("qwen2moe"))
    adapters = random_adapters(model, r"0\.ffn_gate_inp")
    merged = model.with_adapters(adapters).merge_adapters("Q4_0")
    assert len(adapters) == 2
    for name, expected in with_sums(model.weights, adapters).items():
        assert_nmse(merged.weights[name], expected, 1e-13)


def test_new_adapters_start_as_pefts_do():
    shapes, key = {"a": (4, 8, 100), "b": (8, 100), "c": (8, 100)}, jax.random.key(0)
    adapters = models.init_adapters(key, shapes, 16)
    down, up = map(np.asarray, adapters["a"])
    assert (down.shape, up.shape, up.any()) == ((4, 16, 100), (4, 8, 16), False)
    assert (down.min(), down.max()) == pytest.approx((-0.1, 0.1), rel=0.01)
    assert not np.array_equal(adapters["b"][0], adapters["c"][0])
    assert np.array_equal(adapters["c"][0], models.init_adapters(key, {"c": (8, 100)}, 16)["c"][0])


ONES = np.ones((6, 2, 64)), np.ones((6, 96, 2))


@pytest.mark.parametrize(
    ("pair", "scale", "error", "message"),
    [
        ([x[0] for x in ONES], 1, ValueError, r"must be \[6, rank, 64\] and \[6, 96, rank\], got"),
        (ONES[0], 1, TypeError, "ffn_up_exps must be a pair"),
        ([x.astype(int) for x in ONES], 1, TypeError, "ffn_up_exps must be floats"),
        (ONES, np.nan, ValueError, "scale must be one finite number"),
    ],
)
def test_bad_adapters_are_refused(tmp_path, pair, scale, error, message):
    model, _ = load(tmp_path, SHARED())
    with pytest.raises(error, match=message):
        model.with_adapters({"blk.0.ffn_up_exps": pair}, scale=scale)
