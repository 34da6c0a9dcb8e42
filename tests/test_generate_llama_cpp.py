"""SmolLM2 against llama.cpp's programs, which must be on PATH. Downloads the model."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from tiny_llama import random_model, sentencepiece_vocabulary, write_model

from jaxggml import QType, open_gguf, save_gguf
from jaxggml._cli import main
from jaxggml.models._chat import encode_chat
from jaxggml.models._convert import convert, download
from jaxggml.models._generate import generate
from jaxggml.models._load import load_llama
from jaxggml.models._pretokenizers import PRE_TOKENIZERS
from jaxggml.models._tokenizer import Tokenizer

MISSING = [
    p for p in ("llama-quantize", "llama-completion", "llama-tokenize") if not shutil.which(p)
]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}"),
]

STEPS = 101
QUESTION = "Explain in detail why the sky is blue."
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    f"<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
)
# Long enough to be fed in as two chunks.
STORY = "".join(f"On day {day} the café sold {day * day} rolls. " for day in range(1, 25)) + "Then"
TEXT = (
    "I'LL say it's 1234567, or 3.14!\r\n\n\n  def parseHTTPRequest(x):\n\t\treturn x**2 // 10\n"
    "Naïve café… Привет, мир. 日本語 한국어 🦙🦙 a/b/\n/c" + " " * 37 + "end  "
)


def run(*command):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout


def llama_cpp_greedy(path, prompt, steps=STEPS):
    """The prompt's tokens and the output's, with llama.cpp's cache and attention in float32."""
    session = path.with_suffix(".session")
    session.unlink(missing_ok=True)
    options = f"-n {steps} -c 1024 --temp 0 -no-cnv --no-escape -ctk f32 -ctv f32 -fa off -ngl 0"
    saving = ("--prompt-cache", session, "--prompt-cache-all")
    # One thread, because its threads spin and crawl on a busy machine.
    run("llama-completion", "-m", path, "-p", prompt, "-t", "1", *options.split(), *saving)
    # The program prints only text. Its session file opens with a magic number, a version,
    # a count and the ids of all the tokens it has fed in, which is all but the last.
    words = np.fromfile(session, np.uint32, count=1024)
    return words[3 : 3 + words[2]].tolist()


def assert_same_tokens(path, prompt, expected):
    file = open_gguf(path)
    model = load_llama(file, file.metadata, "highest")
    assert len(expected) - len(prompt) >= STEPS - 1
    assert prompt + list(generate(model, prompt, context=len(expected))) == expected


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "F32.gguf"
    convert(download(), path, QType.F32)
    yield path
    shutil.rmtree(path.parent)


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M"])
def test_greedy_tokens_are_llama_cpps(original, mix):
    quantized, expanded = original.with_stem(mix), original.with_stem("expanded")
    run("llama-quantize", original, quantized, mix)
    # llama.cpp rounds the activations that meet quantized weights, but not float32 ones.
    run("llama-quantize", "--allow-requantize", quantized, expanded, "F32")

    metadata = open_gguf(quantized).metadata
    tokenizer = Tokenizer(metadata)
    messages = [{"role": "user", "content": QUESTION}]
    chat = encode_chat(tokenizer, metadata["tokenizer.chat_template"], messages)
    assert_same_tokens(quantized, chat, llama_cpp_greedy(expanded, CHAT))
    assert_same_tokens(quantized, tokenizer.encode(STORY), llama_cpp_greedy(expanded, STORY))


def test_both_programs_answer_from_the_default_model(original, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda library: original.parent)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    assert main(["generate", "--temp", "0", "-n", "16", "What is the capital of France?"]) == 0
    assert "Paris" in capsys.readouterr().out

    (path,) = original.parent.glob("SmolLM2*.gguf")
    tokens = llama_cpp_greedy(path, CHAT.replace(QUESTION, "What is the capital of France?"), 16)
    assert "Paris" in "".join(Tokenizer(open_gguf(path).metadata).decode(tokens))


def test_rope_divisors_scaling_and_biases_mean_what_they_do_in_llama_cpp(tmp_path):
    vocabulary = sentencepiece_vocabulary({"▁": -1, "a": -2, "▁a": -3})
    tensors, metadata = random_model(head_size=32, tied=False, biases=True, vocabulary=vocabulary)
    tensors["rope_freqs.weight"] = np.arange(1, 17, dtype=np.float32)
    tensors["output.weight"][2] = 0  # The end token never wins.
    tensors["output.weight"][3:259] *= np.arange(256)[:, None] < 128  # Nor does broken UTF-8.
    metadata |= {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}
    path = tmp_path / "model.gguf"
    write_model(path, tensors, metadata)
    assert_same_tokens(path, Tokenizer(metadata).encode("a cat"), llama_cpp_greedy(path, "a cat"))


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_tokenizers_cut_where_llama_cpps_do(original, tmp_path, pre):
    metadata = open_gguf(original).metadata | {"tokenizer.ggml.pre": pre}
    del metadata["tokenizer.ggml.add_bos_token"]
    path = tmp_path / "vocabulary.gguf"
    save_gguf(path, {}, metadata)
    expected = json.loads(run("llama-tokenize", "-m", path, "-p", TEXT, "--ids", "--no-escape"))
    assert Tokenizer(metadata).encode(TEXT) == expected
