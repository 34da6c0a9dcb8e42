"""Decoders on a mesh, against the float64 NumPy one."""

import jax
import numpy as np
import pytest
from adapter_cases import random_adapters, with_sums
from engines import use_small_steps
from jax.sharding import AxisType
from limits import LIMIT, MESH_LIMIT
from meshes import cpu_mesh, on_cpu, run, spec_of  # noqa: F401
from tiny_architectures import ARCHITECTURES, gpt_oss, qwen2
from tiny_llama import (
    byte_level_vocabulary,
    random_granite,
    random_model,
    reference_greedy,
    reference_logits,
    write_model,
)

from jaxggml import models
from jaxggml.testing import assert_nmse

TOKENS = np.random.default_rng(1).integers(0, 256, (2, 5))
EVEN = byte_level_vocabulary(["h i", "h o"])  # Of 262 tokens.


def load(folder, file, formats=("F16",), mesh=None, **axes):
    """The model, and its tensors' values."""
    stored = write_model(folder / "model.gguf", *file, formats)
    mesh = mesh or cpu_mesh()
    return models.load(folder / "model.gguf", precision="highest", mesh=mesh, **axes)[0], stored


def forward(model, tokens, cache):
    return model(tokens, cache, all_logits=True)


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize(
    ("file", "formats", "tensor", "expert", "sums"),
    [
        (qwen2(fused=True, tied=False, vocabulary=EVEN), ["F16"], "a", None, 5),
        (random_model(kv_heads=1), ["F16"], "b", None, 4),
        (gpt_oss(vocabulary=EVEN), ["F16"], "a", "b", 5),
        (ARCHITECTURES["qwen3moe-yarn"](), ["Q8_0", "Q5_1", "MXFP4"], "a", "a", 4),
        (random_granite(merged=True, shared=32), ["Q8_0"], None, "b", 2),
    ],
    ids=["merged-qkv", "one-key-head", "two-axes", "one-axis", "experts-alone"],
)
def test_logits_and_collectives(tmp_path, file, formats, tensor, expert, sums):
    model, stored = load(tmp_path, file, formats, tensor_axis=tensor, expert_axis=expert)
    assert share_of_one_device([w for n, w in model.weights.items() if "blk" in n]) < 0.65
    cache = model.cache(2, 8)
    (logits, after), found = run(forward, model, TOKENS, cache)
    assert_nmse(logits, [reference_logits(stored, file[1], row) for row in TOKENS], MESH_LIMIT)
    assert jax.tree.map(spec_of, after) == jax.tree.map(spec_of, cache)
    # Two sums in each layer, and for a split vocabulary the embeddings' sum and the logits.
    assert found.pop("all-reduce") == ["f32[2,5,64]"] * sums
    assert found == ({"all-gather": ["f32[2,5,262]"]} if sums == 5 else {})


@pytest.mark.parametrize(
    "file", [random_model(), random_granite(shared=64)], ids=["mlp", "experts"]
)
def test_whole_adapters_fit_a_split_model(tmp_path, file):
    model, stored = load(tmp_path, file, ["F32"], tensor_axis="a", expert_axis="b")
    adapters = random_adapters(model)
    adapted, sums = model.with_adapters(adapters), with_sums(stored, adapters)
    logits, _ = jax.jit(forward)(adapted, TOKENS, model.cache(2, 8))
    assert_nmse(logits, [reference_logits(sums, file[1], row) for row in TOKENS], MESH_LIMIT)
    for name, weight in adapted.merge_adapters().weights.items():
        assert_nmse(weight, sums[name], MESH_LIMIT)
        assert weight.sharding == model.weights[name].sharding


@pytest.mark.parametrize("precision", [None, "highest"])  # Each has derivatives of its own.
def test_adapters_train_on_a_mesh(tmp_path, precision):
    write_model(path := tmp_path / "model.gguf", *random_granite(vocabulary=EVEN), ["F16"])
    model, _ = models.load(
        path, precision=precision, mesh=cpu_mesh(), tensor_axis="a", expert_axis="b"
    )
    alone, _ = models.load(path, precision=precision)
    adapters = random_adapters(model, r"blk\.1\.(attn_[qo]|ffn_(up|down))")

    @jax.jit
    @jax.grad
    def grads(adapters, model):
        return model.with_adapters(adapters).cross_entropy(TOKENS, TOKENS[::-1], remat=True).sum()

    for ours, whole in zip(
        *(jax.tree.leaves(grads(adapters, m)) for m in (model, alone)), strict=True
    ):
        assert_nmse(ours, whole, LIMIT[precision])


def test_generate(tmp_path, monkeypatch):
    use_small_steps(monkeypatch, tokens=16)
    file = random_granite(shared=64, head_size=32, vocabulary=EVEN)
    prompts = [[5, 6, 7] * 10, [9]]
    with jax.set_mesh(cpu_mesh()):
        model, stored = load(tmp_path, file, tensor_axis="a", expert_axis="b")
        tokens = models.generate(model, prompts, max_tokens=6, key_type="Q8_0", top_k=3)
    options = {"cache_types": ("Q8_0", None)}
    assert tokens == [reference_greedy(stored, file[1], row, 6, **options) for row in prompts]


def test_an_fp8_cache_with_scales_and_no_jit(tmp_path):
    tensors, metadata = random_model()
    tensors |= {f"blk.{i}.attn_k.k_scale": np.float32([0.02]) for i in range(2)}
    model, stored = load(tmp_path, (tensors, metadata), tensor_axis="a")
    cache = model.cache(1, 8, key_type="F8_E4M3")
    assert spec_of(cache.layers[0].keys) == "- - a -"
    logits, _ = model(TOKENS[:1], cache)
    expected = reference_logits(stored, metadata, TOKENS[0], cache_types=("F8_E4M3", None))
    assert_nmse(logits[0], expected[-1], MESH_LIMIT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs tensor_axis, expert_axis or both"),
        ({"tensor_axis": "c"}, "no axis 'c'"),
        ({"tensor_axis": "a", "mesh": {"axis_types": (AxisType.Auto,) * 2}}, "must be Explicit"),
        ({"tensor_axis": "a", "mesh": {"shape": (4, 1)}}, "2 key heads cannot be split evenly"),
        ({"expert_axis": "a", "mesh": {"shape": (4, 1)}}, r"_exps.weight' of shape \(6, .* evenly"),
        ({"tensor_axis": "a"}, "ffn_gate_up_exps.weight splits only by expert"),
    ],
)
def test_a_mesh_that_does_not_fit(tmp_path, options, message):
    options = options | {"mesh": cpu_mesh(**options.get("mesh", {}))}
    with pytest.raises(ValueError, match=message):
        load(tmp_path, random_granite(merged=True), **options)


def test_a_hidden_size_that_cuts_a_block(tmp_path):
    with pytest.raises(ValueError, match=r"ffn_down.weight' of shape \(64, 96\) .* Q8_0 blocks"):
        load(tmp_path, random_model(), ["Q8_0"], tensor_axis="a")


def test_an_axis_needs_a_mesh(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model())
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh, not None"):
        models.load(tmp_path / "model.gguf", tensor_axis="a")
