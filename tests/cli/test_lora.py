"""`--lora` gives what a file with the sums for its weights does."""

import pytest
from adapter_cases import random_adapters, random_pair, with_sums, write_peft
from command import assert_fails, invoke, result
from tiny_llama import random_model, write_model

from jaxggml import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (tensors, metadata) = tmp_path_factory.mktemp("lora"), random_model()
    write_model(folder / "model.gguf", tensors, metadata)
    model, _ = models.load(folder / "model.gguf")
    first, second = random_adapters(model, r"1\.(attn_v|ffn_up)"), random_pair("v", (32, 64))
    models.save_adapters(folder / "lora.gguf", first, model)
    write_peft(folder / "a:peft", {"model.layers.1.self_attn.v_proj": second})
    sums = with_sums(with_sums(tensors, first), {"blk.1.attn_v": second}, -1)
    write_model(folder / "sums.gguf", {n: w.astype("float32") for n, w in sums.items()}, metadata)
    (folder / "text.txt").write_text("A short text, to be predicted.")
    return folder


def test_several_adapters_add_up(folder, monkeypatch):
    monkeypatch.chdir(folder)
    command = "perplexity", "-f", "text.txt", "-c", 16, "--precision", "highest", "-m"
    adapted = result(*command, "model.gguf", "--lora", "lora.gguf", "--lora-scaled", "a:peft:-0.5")
    assert adapted == pytest.approx(result(*command, "sums.gguf"), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("generate hi --lora absent.gguf", 2, "absent.gguf: No such file"),
        ("generate hi --lora-scaled lora.gguf", 2, "lora.gguf is not PATH:SCALE"),
        ("generate hi --lora sums.gguf", 1, "adapter sums.gguf: it is not a LoRA adapter"),
        ("bench --lora text.txt", 1, "text.txt"),
    ],
)
def test_bad_adapters(folder, monkeypatch, arguments, status, message):
    monkeypatch.chdir(folder)
    assert_fails(invoke(*arguments.split(), "-m", "model.gguf"), status, message)
