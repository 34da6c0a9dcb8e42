"""Converting and caching the default model, with a tiny checkpoint in place of the download."""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from command import result
from tiny_llama import (
    CHATML,
    CHECKPOINT_NAMES,
    CHECKPOINT_SIZES,
    SPECIAL,
    random_model,
    reference_logits,
)

from jaxggml import QType, open_gguf
from jaxggml._cli import main
from jaxggml._cli.default_model import default_model
from jaxggml.models import load
from jaxggml.models._text.tokenizer import Tokenizer


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a Hugging Face checkpoint into `tmp_path`, and returns its tensors and metadata."""
    tensors, metadata = random_model()
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    renamed = {
        ".".join(CHECKPOINT_NAMES.get(part, part) for part in ["model", *name.split(".")]): tensor
        for name, tensor in tensors.items()
    }
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    vocab = {token: i for i, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    documents = {
        "config": {
            "model_type": "llama",
            **CHECKPOINT_SIZES,
            "rope_theta": 500,
            "bos_token_id": vocab["<s>"],
            "eos_token_id": vocab["</s>"],
        },
        "tokenizer": {
            "model": {"vocab": dict(sorted(vocab.items())), "merges": ["h i"]},
            "added_tokens": [{"id": vocab[t], "content": t, "special": True} for t in SPECIAL],
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config": {"chat_template": CHATML},
    }
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    return tensors, metadata | {"llama.rope.freq_base": 500.0}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves `tmp_path` as the repository, and lists the files asked for."""
    names = []

    def download(repository, name, revision):
        names.append(name)
        return (tmp_path / name).resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda library: tmp_path)
    return names


def test_the_converted_model_computes_what_the_checkpoint_does(tmp_path, checkpoint):
    result("quantize", tmp_path, tmp_path / "model.gguf", "F32")
    file = open_gguf(tmp_path / "model.gguf")
    tokenizer = Tokenizer(file.metadata)
    tokens = tokenizer.encode("<|im_start|>hi you", special=True)
    assert tokens == [259, 256, *b" you"]

    model, _ = load(tmp_path / "model.gguf", precision="highest")
    (logits,), _ = model([tokens], model.cache(1, 8))
    expected = reference_logits(*checkpoint, tokens, rotate_halves=True)[-1]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_the_default_model_is_quantized_once(checkpoint, downloads):
    file = open_gguf(default_model())
    assert file["blk.1.ffn_down.weight"].qtype == QType.Q8_0
    assert file.metadata["tokenizer.chat_template"] == CHATML
    assert (file.metadata["general.file_type"], file.metadata["general.alignment"]) == (7, 64)
    assert "model.safetensors" in downloads
    downloads.clear()
    assert default_model().exists()
    assert not downloads


def test_a_failed_download_is_one_line(downloads, capsys):
    assert main(["generate", "hi"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "could not download HuggingFaceTB/SmolLM2-135M-Instruct" in line


def test_ctrl_c_during_the_download_is_quiet(downloads, capsys, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", interrupt)
    assert main(["generate", "hi"]) == 130
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_the_real_default_model_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda library: tmp_path)
    reply = result("generate", "--temp", 0, "-n", 16, "What is the capital of France?")
    assert "Paris" in reply["text"]
    assert [path.name for path in tmp_path.iterdir()] == ["SmolLM2-135M-Instruct-Q8_0.gguf"]
