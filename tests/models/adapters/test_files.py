"""llama.cpp's LoRA files, against the `gguf` package's reader and writer."""

import functools

import gguf
import numpy as np
import pytest
from adapter_cases import product, random_adapters, random_pair
from tiny_architectures import qwen2
from tiny_llama import random_granite, write_model

import jaxggml as jg
from jaxggml import models
from jaxggml.testing import assert_nmse

assert_close = functools.partial(assert_nmse, limit=1e-13)


def load(folder, file):
    write_model(folder / "model.gguf", *file)
    return models.load(folder / "model.gguf")[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("granite"), random_granite(shared=32))


def write_lora(path, adapters, architecture="granitemoe", alpha=0.0, edit=lambda writer: None):
    """As llama.cpp's converter does."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, pair in adapters.items():
        for letter, factor in zip("ab", pair, strict=False):
            writer.add_tensor(f"{name}.weight.lora_{letter}", factor)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def products_in(path):
    """What llama.cpp adds to each matrix."""
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.type"].contents() == "adapter"
    assert reader.fields["adapter.type"].contents() == "lora"
    alpha = reader.fields["adapter.lora.alpha"]
    assert alpha.types == [gguf.GGUFValueType.FLOAT32]
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    return {
        name.removesuffix(".weight.lora_b"): product((tensors[name[:-1] + "a"], up))
        * (alpha.contents() / up.shape[-1] or 1)
        for name, up in tensors.items()
        if name.endswith("b")
    }


@pytest.mark.parametrize("router_rank", [3, 1])
def test_saving_and_loading(model, tmp_path, router_rank):
    adapters = random_adapters(model) | random_adapters(model, "gate_inp", router_rank)
    for _ in range(2):  # A later save replaces an earlier one.
        models.save_adapters(path := tmp_path / "lora.gguf", adapters, model, scale=2)
    stored, loaded = products_in(path), models.load_adapters(path, model)
    assert stored.keys() == loaded.keys() == adapters.keys()
    for name, (down, up) in adapters.items():
        assert_close(stored[name], 2 * product((down, up)))
        np.testing.assert_equal(list(map(np.asarray, loaded[name])), [down, 2 * up])


@pytest.mark.parametrize(("alpha", "scales"), [(0, (1, 1)), (12, (4, 6))])
def test_alpha_is_divided_by_each_rank(model, tmp_path, alpha, scales):
    adapters = random_adapters(model, "0.attn_q") | random_adapters(model, "1.ffn_up_exps", 2)
    halves = {name: tuple(map(np.float16, pair)) for name, pair in adapters.items()}
    loaded = models.load_adapters(write_lora(tmp_path / "lora.gguf", halves, alpha=alpha), model)
    for (name, pair), scale in zip(halves.items(), scales, strict=True):
        assert_close(product(loaded[name]), scale * product(pair))


def test_a_file_with_merged_q_k_and_v(tmp_path):
    model, path = load(tmp_path, qwen2(fused=True, tied=False)), tmp_path / "lora.gguf"
    adapters = random_adapters(model, r"0\.attn_[qv]")
    models.save_adapters(path, adapters, model)
    q, v = map(product, adapters.values())
    stored = products_in(path)
    assert stored.keys() == {"blk.0.attn_qkv"}
    assert_close(stored["blk.0.attn_qkv"], np.vstack([q, np.zeros_like(v), v]))
    loaded = models.load_adapters(path, model)
    np.testing.assert_equal({n: tuple(map(np.asarray, own)) for n, own in loaded.items()}, adapters)


def test_an_adapter_fits_either_form_of_gate_and_up(model, tmp_path):
    merged, path = load(tmp_path, random_granite(merged=True)), tmp_path / "lora.gguf"
    name = "blk.1.ffn_{}_exps".format
    parts, whole = (
        random_adapters(model, "1.ffn_(gate|up)_exps"),
        random_adapters(merged, "1.*_up_"),
    )
    (joined,) = models.load_adapters(write_lora(path, parts), merged).values()
    assert_close(product(joined), np.hstack([product(parts[name(n)]) for n in ("gate", "up")]))
    split = models.load_adapters(write_lora(path, whole), model)
    both = np.hstack([product(split[name(n)]) for n in ("gate", "up")])
    assert_close(both, product(whole[name("gate_up")]))


Q = random_pair("q", (64, 64))


@pytest.mark.parametrize(
    ("adapters", "options", "message"),
    [
        ({"blk.0.attn_q": Q}, {"architecture": "llama"}, "architecture is llama, not granitemoe"),
        ({"blk.0.attn_q": Q}, {"edit": lambda w: w.add_block_count(1)}, "block_count is 1, not 2"),
        ({"blk.2.attn_q": Q}, {}, "another model: this one has no matrix blk.2.attn_q"),
        ({"blk.0.attn_k": Q}, {}, r"another model: the adapter of blk.0.attn_k must be \[rank"),
        ({"blk.0.ffn_gate_up_exps": Q}, {}, "ffn_gate_up_exps must have 192 rows"),
        ({"token_embd": (Q[1], Q[1])}, {}, "adapts token_embd, but only the layers' matrices"),
        ({"blk.0.attn_q": Q[:1]}, {}, "lacks the tensor blk.0.attn_q.weight.lora_b"),
        ({"blk.0.attn_q": (Q[1], Q[1])}, {}, "blk.0.attn_q have no common rank"),
        ({}, {}, "adapts none of the model's matrices"),
        ({}, {"edit": lambda w: w.add_tensor("output_norm.weight", Q[0][0])}, "output_norm.weight"),
        ({}, {"edit": lambda w: w.add_array("adapter.alora.invocation_tokens", [1])}, "alora"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(model, tmp_path, adapters, options, message):
    with pytest.raises(ValueError, match=f"cannot apply the adapter .*lora.gguf: .*{message}"):
        models.load_adapters(write_lora(tmp_path / "lora.gguf", adapters, **options), model)


def test_a_model_and_an_adapter_are_not_taken_for_each_other(model, tmp_path):
    model.save(path := tmp_path / "model.gguf")
    with pytest.raises(ValueError, match=r"not a LoRA adapter: general\.type is None"):
        models.load_adapters(path, model)
    with pytest.raises(ValueError, match="is a GGUF file but no adapter, so it is not replaced"):
        models.save_adapters(path, {"blk.0.attn_q": Q}, model)
    assert "token_embd.weight" in jg.open_gguf(path)
    with pytest.raises(ValueError, match="the file is an adapter"):
        models.load(write_lora(tmp_path / "lora.gguf", {"blk.0.attn_q": Q}))
