"""PEFT's folders. An adapter must add to the GGUF model what it adds to the checkpoint.

test_peers.py holds the same against PEFT itself.
"""

import re

import numpy as np
import pytest
from adapter_cases import product, random_pair, write_peft
from safetensors.numpy import load_file, save_file
from tiny_architectures import ARCHITECTURES
from tiny_llama import random_granite, random_model, renamed, write_model
from variants import (
    VARIANTS,
    converted,
    keep_kv_b_whole,
    merge_matrices,
    write_gguf,
)

import jaxggml as jg
from jaxggml import models
from jaxggml.models import _registry
from jaxggml.testing import assert_nmse

LAYER = "model.layers.0"
Q = {f"{LAYER}.self_attn.q_proj": random_pair("q", (64, 64))}
V = {f"{LAYER}.self_attn.v_proj": random_pair("v", (32, 64))}


def load(folder, file):
    write_model(folder / "model.gguf", *file)
    return models.load(folder / "model.gguf")[0]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(tmp_path_factory.mktemp("llama"), random_model())


def products(folder, model):
    return {name: product(pair) for name, pair in models.load_adapters(folder, model).items()}


def side_by_side(pair):
    """How PEFT holds a stack's factors: A's rows by matrix, and B's columns by rank."""
    down, up = pair
    return np.vstack(down), up.transpose(1, 2, 0).reshape(up.shape[1], -1)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [(variant, None) for variant in VARIANTS if variant != "gemma4-experts"]
    + [("qwen35moe", merge_matrices), ("deepseek-v2-lite", keep_kv_b_whole)],
)
def test_an_adapter_on_every_matrix(tmp_path, variant, layout):
    layout = layout or (lambda tensors, metadata: None)
    model, _ = models.load(write_gguf(tmp_path, variant, layout))
    tensors, pairs = load_file(tmp_path / "model.safetensors"), {}
    for name, weight in tensors.items():
        if weight.ndim < 2 or re.search("embed_tokens|lm_head|conv1d", name):
            continue
        tensors[name] = np.float32(weight + 2 * product(pair := random_pair(name, weight.shape)))
        module = name.replace("gate_up_proj", "base_layer").removesuffix(".weight")
        pairs[module.removesuffix(".down_proj") if weight.ndim > 2 else module] = (
            side_by_side(pair) if weight.ndim > 2 else pair
        )
    save_file(tensors, tmp_path / "model.safetensors")
    layout(*(tuned := converted(tmp_path)))
    jg.save_gguf(tmp_path / "tuned.gguf", *tuned)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    added = products(write_peft(tmp_path / "peft", pairs, target_parameters=stacks), model)
    assert added.keys() == model.adapter_shapes().keys()
    for name, expected in models.load(tmp_path / "tuned.gguf")[0].weights.items():
        change = np.reshape(added.get(name.removesuffix(".weight"), 0 * expected), expected.shape)
        assert_nmse(np.asarray(jg.dequantize(model.weights[name])) + change, expected, 1e-13)


def test_the_rows_of_q_are_put_in_pairs(llama, tmp_path):
    added = products(write_peft(tmp_path / "peft", Q | V), llama)
    order = [16 * head + i + half for head in range(4) for i in range(8) for half in (0, 8)]
    assert_nmse(added["blk.0.attn_q"], 2 * product(*Q.values())[order], 1e-13)
    assert_nmse(added["blk.0.attn_v"], 2 * product(*V.values()), 1e-13)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"use_rslora": True}, 6 / 3**0.5),
        ({"r": 8, "rank_pattern": {"v_proj": 3}}, 2),
        ({"alpha_pattern": {"_proj": 1, r"layers\.0\..*": 9, "v_proj": 1}}, 3),
        ({"alpha_pattern": {r"^layers\.0\..*": 9}}, 2),
    ],
)
def test_the_scale(llama, tmp_path, settings, scale):
    folder = write_peft(tmp_path / "peft", V, **settings)
    (added,) = products(folder / "adapter_model.safetensors", llama).values()
    assert_nmse(added, scale * product(*V.values()), 1e-13)


@pytest.mark.parametrize(
    ("architecture", "version", "is_transposed"),
    [
        ("mixtral", "0.19.1", False),
        ("mixtral", "0.18.1", True),
        ("gpt-oss", "0.22.0", False),
        ("gpt-oss", "0.19.0", True),
        ("gpt-oss", "0.17.0", False),
    ],
)
def test_each_versions_way_round_for_a_stack(tmp_path, architecture, version, is_transposed):
    model = load(tmp_path, ARCHITECTURES[architecture]())
    down, up = pair = random_pair("down", model.adapter_shapes()["blk.0.ffn_down_exps"])
    pairs = {f"{LAYER}.mlp.experts": side_by_side((up.mT, down.mT) if is_transposed else pair)}
    folder = write_peft(
        tmp_path / "p", pairs, target_parameters=["down_proj"], peft_version=version
    )
    assert_nmse(products(folder, model)["blk.0.ffn_down_exps"], 2 * product(pair), 1e-13)


def test_adapters_on_some_experts_alone(tmp_path):
    first, second = random_pair("1", (96, 64)), random_pair("4", (96, 64), rank=2)
    name = f"{LAYER}.block_sparse_moe.experts.{{}}.w3".format
    folder = write_peft(tmp_path / "p", {name(1): first, name(4): second}, rank_pattern={"4.w3": 2})
    expected = np.zeros((6, 192, 64))
    expected[1, 96:], expected[4, 96:] = 2 * product(first), 3 * product(second)
    (added,) = products(folder, load(tmp_path, random_granite(merged=True))).values()
    assert_nmse(added, expected, 1e-13)


def test_gemma_4_scales_each_experts_adapter(path_of, tmp_path):
    model, _ = models.load(path_of("gemma4-experts"))
    stem, scale = "blk.0.ffn_down_exps", np.linspace(0.5, 2, 6, dtype=np.float32)
    pair = random_pair("down", model.adapter_shapes()[stem])
    pairs = {f"{LAYER}.experts": side_by_side(pair)}
    folder = write_peft(tmp_path / "peft", pairs, target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=f"needs {stem}.scale, which cannot be told from weights"):
        models.load_adapters(folder, model)
    blocks = {f"{stem}.weight": jg.quantize(model.weights[f"{stem}.weight"], "Q8_0", scale=scale)}
    added = products(folder, model.with_weights(blocks))[stem]
    assert_nmse(added, 2 * scale[:, None, None] * product(pair), 1e-13)


def test_adapters_of_an_image_encoder_are_left_out(llama, tmp_path):
    pairs = {"model.vision_tower.layers.0.v_proj": Q[f"{LAYER}.self_attn.q_proj"]}
    pairs |= {name.replace("model.", "model.language_model."): pair for name, pair in V.items()}
    assert products(write_peft(tmp_path / "peft", pairs), llama).keys() == {"blk.0.attn_v"}


@pytest.mark.parametrize(
    ("pairs", "settings", "message"),
    [
        (V, {"use_dora": True}, "use_dora is True"),
        (V, {"modules_to_save": ["lm_head"]}, r"modules_to_save is \['lm_head'\]"),
        (V, {"bias": "all"}, "bias is 'all'"),
        (V, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        (V, {"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        (V, {"layer_replication": [[0, 2]]}, "layer_replication is"),
        (V, {"rank_pattern": {"(": 3}}, "rank_pattern is"),
        (V, {"r": 1}, "gives model.layers.0.self_attn.v_proj the rank 1"),
        (V, {"more_tensors": {"score.weight": np.ones(2)}}, "its tensor score.weight is not"),
        ({"lm_head": random_pair("", (262, 64))}, {}, "adapts output, but only the layers'"),
        ({"transformer.h.0.attn.c_attn": random_pair("", (8, 8))}, {}, "adapts transformer.h.0"),
        ({f"{LAYER}.mlp.up_proj": random_pair("", (8, 8))}, {}, "another model: .*blk.0.ffn_up"),
        ({f"{LAYER}.self_attn.q_proj": random_pair("", (9, 8))}, {}, r"q_proj.* does not fit"),
        ({f"{LAYER}.mlp.up_proj": random_pair("", (8, 8))[:1]}, {}, "lacks the lora_B of model"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(llama, tmp_path, pairs, settings, message):
    with pytest.raises(ValueError, match=f"cannot apply the adapter .*peft: .*{message}"):
        models.load_adapters(write_peft(tmp_path / "peft", pairs, **settings), llama)


def test_folders_without_an_adapter(llama, tmp_path):
    with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
        models.load_adapters(tmp_path, llama)
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(ValueError, match="save it again with safe_serialization=True"):
        models.load_adapters(tmp_path, llama)


def test_a_registered_architecture_states_its_layout(tmp_path, monkeypatch):
    def reversed_values(to):
        to.changes[r"attn_v\.weight"] = lambda tensor: tensor.changed(lambda x: x[::-1])

    def doubled(to):
        to.changes[r"attn_v\.weight"] = lambda tensor: tensor.computed(lambda x: 2 * x)

    for table in (_registry.ARCHITECTURES, _registry.LAYOUTS):
        monkeypatch.setitem(table, "mine", None)
    del _registry.LAYOUTS["mine"]
    models.register("mine", build := _registry.ARCHITECTURES["llama"])
    tensors, metadata = random_model()
    model, folder = (
        load(tmp_path, (tensors, renamed(metadata, "mine", {}))),
        write_peft(tmp_path / "p", V),
    )
    with pytest.raises(ValueError, match="register it with a layout"):
        models.load_adapters(folder, model)
    models.register("mine", build, layout=reversed_values)
    assert_nmse(products(folder, model)["blk.0.attn_v"], 2 * product(*V.values())[::-1], 1e-13)
    models.register("mine", build, layout=doubled)
    with pytest.raises(ValueError, match="in a way that an adapter cannot follow"):
        models.load_adapters(folder, model)
