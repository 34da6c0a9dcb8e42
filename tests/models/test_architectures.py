"""The hybrid, windowed and latent architectures, from checkpoints to transformers' logits."""

import json

import jax
import numpy as np
import pytest
from cases import on_each_platform
from command import invoke
from limits import LIMIT_FOR
from meshes import cpu_mesh
from model_cases import forward, structure
from variants import (
    COLUMNS,
    KINDS,
    LAYOUTS,
    TOKENS,
    VARIANTS,
    converted,
    expected_logits,
    write_checkpoint,
    write_gguf,
)

import jaxggml as jg
from jaxggml import models
from jaxggml.testing import assert_nmse


def load(path, **options):
    return models.load(path, precision="highest", **options)[0]


def check(logits, variant, part=np.s_[:]):
    expected = expected_logits(variant)[part]
    assert_nmse(np.asarray(logits)[:, COLUMNS], expected, LIMIT_FOR["transformers' logits"])


def whole(model, count=None):
    return model(TOKENS[None, :count], all_logits=True)[0][0]


@jax.jit
def token_by_token(model, tokens, cache):
    def step(cache, token):
        return model(token[:, None], cache)[::-1]

    return jax.lax.scan(step, cache, tokens.T)[1]


def check_in_ragged_chunks(model, variant):
    """A chunk is longer than a ring can take in place. The second sequence lags behind."""
    cache, done = model.cache(2, len(TOKENS)), np.zeros(2, int)
    for counts in ([140, 3], [0, 140], [137, 100], [13, 47]):
        rows = [np.resize(TOKENS[first : first + 140], 140) for first in done]
        logits, cache = forward(model, np.stack(rows), cache, np.array(counts), all_logits=True)
        for row, first, count in zip(np.asarray(logits), done, counts, strict=True):
            assert not row[count:].any()
            if count:
                check(row[:count], variant, np.s_[first : first + count])
        done += counts
    return cache


@on_each_platform()
@pytest.mark.parametrize("variant", VARIANTS)
def test_whole_in_chunks_and_token_by_token(backend, path_of, variant):
    model = load(path_of(variant))
    check(whole(model), variant)
    cache = check_in_ragged_chunks(model, variant)
    logits = token_by_token(model, np.tile(TOKENS[290:], (2, 1)), cache)
    for row in range(2):
        check(logits[:, row], variant, np.s_[290:])


@pytest.mark.parametrize(("variant", "layout"), LAYOUTS)
def test_other_layouts_of_a_file(tmp_path, variant, layout):
    model = load(write_gguf(tmp_path, variant, layout))
    check(whole(model, 30), variant, np.s_[:30])
    model.save(tmp_path / "again.gguf")
    assert jax.tree.structure(load(tmp_path / "again.gguf")) == jax.tree.structure(model)


@on_each_platform()
@pytest.mark.parametrize("variant", KINDS)
def test_quantized_weights_and_caches_in_one_call(backend, tmp_path, variant):
    write_checkpoint(tmp_path, variant)
    assert invoke("quantize", tmp_path, tmp_path / "model.gguf", "Q8_0")[0] == 0
    model, _ = models.load(tmp_path / "model.gguf")
    cache = model.cache(1, len(TOKENS), key_type="Q8_0", value_type="Q8_0")
    logits = np.asarray(token_by_token(model, TOKENS[None], cache))[:, 0, COLUMNS]
    # Rounding changes a few tokens' experts, so the typical token is what tells.
    expected = expected_logits(variant)
    assert np.median(((logits - expected) ** 2).sum(-1)) < 0.1 * (expected**2).sum(-1).mean()
    assert len(jg.explain(forward, model, TOKENS[None, :1], cache).calls) <= 2  # With `get_rows`.


@pytest.mark.parametrize("variant", [*KINDS, "gemma4-experts", "olmoe"])
def test_on_a_mesh(path_of, variant):
    model = load(path_of(variant), mesh=cpu_mesh(), tensor_axis="a", expert_axis="b")
    split = [n for n, w in model.weights.items() if not w.sharding.is_fully_replicated]
    assert {"blk.1.ffn_up.weight", "blk.1.ffn_up_exps.weight"} & {*split}
    with jax.default_device(jax.devices("cpu")[0]):
        cache = check_in_ragged_chunks(model, variant).take([1]).truncate(290)
        check(forward(model, TOKENS[None, 290:291], cache)[0], variant, np.s_[290:291])


def test_latent_attention_on_a_mesh_without_a_cache(path_of, variant="deepseek-v3"):
    model = load(path_of(variant), mesh=cpu_mesh(), tensor_axis="a", expert_axis="b")
    with jax.default_device(jax.devices("cpu")[0]):
        check(whole(model, 20), variant, np.s_[:20])


def test_a_windowed_layer_holds_only_its_window(path_of):
    model = load(path_of("gemma4-e"))
    windowed, full, *sharing = model.cache(1, 100_000).layers
    assert (windowed.keys.shape[1], full.keys.shape[1], sharing) == (256, 100_000, [None, None])
    assert model.cache(1, 1000, full=True).layers[0].keys.shape[1] == 1000


def test_the_text_of_a_checkpoint_with_images(tmp_path):
    write_checkpoint(tmp_path, "gemma3")
    expected = converted(tmp_path)
    write_checkpoint(tmp_path, "gemma3", rename=lambda name: f"language_model.{name}")
    config = {"model_type": "gemma3", "text_config": VARIANTS["gemma3"], "boi_token_index": 3}
    config |= {"vision_config": {"hidden_size": 8}, "mm_tokens_per_image": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_equal(converted(tmp_path), expected)
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_scale": 2}))
    with pytest.raises(ValueError, match="text_scale is 2"):
        converted(tmp_path)


def deepened(folder, variant, layers):
    """With its last layer repeated, up to so many."""
    write_checkpoint(folder, variant)
    tensors, metadata = converted(folder)
    key = metadata["general.architecture"] + ".block_count"
    last = f"blk.{metadata[key] - 1}."
    own = {name.removeprefix(last): w for name, w in tensors.items() if name.startswith(last)}
    tensors |= {
        f"blk.{i}.{name}": w for i in range(metadata[key], layers) for name, w in own.items()
    }
    return tensors, metadata | {key: layers}


@pytest.mark.parametrize(("layers", "scoring"), [(47, "sigmoid"), (46, "softmax")])
def test_files_of_glm_flash_that_name_no_scoring(tmp_path, layers, scoring):
    tensors, metadata = deepened(tmp_path, "glm-flash", layers)
    del metadata["deepseek2.expert_gating_func"]
    metadata |= {"tokenizer.ggml.model": "none", "deepseek2.vocab_size": 154_880}
    tensors |= {f"{name}.weight": np.empty((154_880, 64)) for name in ("token_embd", "output")}
    assert structure(tensors, metadata)[0].layers[1].ffn.routing["scoring"] == scoring


@pytest.mark.parametrize(("layers", "size"), [(62, 16), (48, 32)])
def test_gemma_3_27b_scales_by_its_width_for_each_head(tmp_path, layers, size):
    tensors, metadata = deepened(tmp_path, "gemma3", layers)
    del metadata["gemma3.attention.scale"]
    assert structure(tensors, metadata)[0].layers[0].mixer.scale == size**-0.5


@pytest.mark.parametrize(
    ("variant", "key", "value", "message"),
    [
        ("qwen35", "attention.sliding_window", 8, "no use for the key qwen35.attention.sliding_w"),
        ("qwen35", "ssm.group_count", 4, "a delta net cannot have 192 values in 6 heads"),
        ("qwen35", "nextn_predict_layers", 4, "leaves none of 4 layers"),
        ("gemma4-e", "attention.shared_kv_layers", 3, "leaves no keys to share"),
        ("gemma4", "hidden_activation", "silu", "hidden_activation is silu"),
        ("deepseek-v3", "attention.temperature_scale", 0.1, "no use for the key .*temperature"),
        ("deepseek-v3", "expert_group_count", 5, "unsupported routing: .*group_count is 5"),
        ("deepseek-v3", "attention.key_length", 64, "key_length is 64, but the decoder needs 96"),
    ],
)
def test_variants_that_are_not_built_are_refused(path_of, variant, key, value, message):
    file = jg.open_gguf(path_of(variant))
    with pytest.raises(ValueError, match=message):
        models.load(file, overrides={f"{file.metadata['general.architecture']}.{key}": value})
