"""SmolLM2 and Granite against llama.cpp's programs, which must be on PATH. Downloads both."""

import functools
import inspect
import json
import shutil
import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from command import result
from granite_checkpoint import write_granite
from tiny_llama import random_granite, random_model, sentencepiece_vocabulary, write_model

from jaxggml import open_gguf, save_gguf
from jaxggml._cli.default_model import default_model, download
from jaxggml.models import generate, load
from jaxggml.models._text.pretokenizers import PRE_TOKENIZERS
from jaxggml.models._text.tokenizer import Tokenizer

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
GRANITE_CHAT = (
    "<|start_of_role|>system<|end_of_role|>Knowledge Cutoff Date: April 2024.\n"
    "Today's Date: March 04, 2025.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant.<|end_of_text|>\n"
    f"<|start_of_role|>user<|end_of_role|>{QUESTION}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
STORY = "".join(f"On day {day} the café sold {day * day} rolls. " for day in range(1, 25)) + "Then"
TEXT = (
    "I'LL say it's 1234567, or 3.14!\r\n\n\n  def parseHTTPRequest(x):\n\t\treturn x**2 // 10\n"
    "Naïve café… Привет, мир. 日本語 한국어 🦙🦙 a/b/\n/c" + " " * 37 + "end  "
)


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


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
    model, _ = load(path, precision="highest")
    assert len(expected) - len(prompt) >= STEPS - 1
    assert prompt + generate(model, [prompt], context=len(expected))[0] == expected


def llama_cpp_ids(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape"))


def quantize_and_expand(original, mix):
    quantized, expanded = original.with_stem(mix), original.with_stem("expanded")
    run("llama-quantize", original, quantized, mix)
    # llama.cpp rounds the activations that meet quantized weights, but not float32 ones.
    run("llama-quantize", "--allow-requantize", quantized, expanded, "F32")
    return quantized, expanded


def assert_same_chat_and_story(quantized, expanded, chat):
    """Returns the tokens that continue the story."""
    metadata = open_gguf(quantized).metadata
    tokenizer = Tokenizer(metadata)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.encode_chat(messages)
    assert_same_tokens(quantized, prompt, llama_cpp_greedy(expanded, chat))
    prompt, story = tokenizer.encode(STORY), llama_cpp_greedy(expanded, STORY)
    assert_same_tokens(quantized, prompt, story)
    return story[len(prompt) :]


def command_on_cpu(*arguments):
    """The text that `jaxggml generate` prints in a fresh process, and its peak memory in bytes."""
    program = (
        "import sys, jaxggml._cli\n"
        "assert jaxggml._cli.main(['generate', *sys.argv[1:]]) == 0\n"
        "print(open('/proc/self/status').read())"
    )
    output = run("env", "JAX_PLATFORMS=cpu", sys.executable, "-c", program, *arguments).decode()
    text, _, status = output.rpartition("\nName:")
    return text, 1024 * int(status.partition("VmHWM:")[2].split()[0])


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    path = tmp_path_factory.mktemp("granite") / "BF16.gguf"
    write_granite(path)
    yield path
    shutil.rmtree(path.parent)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "F32.gguf"
    result("quantize", download(), path, "F32")
    yield path
    shutil.rmtree(path.parent)


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M"])
def test_greedy_tokens_are_llama_cpps(original, mix):
    assert_same_chat_and_story(*quantize_and_expand(original, mix), CHAT)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS"])
def test_granite_gives_llama_cpps_tokens_and_holds_its_file_once(granite, mix, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2025, 3, 4, 12))
    monkeypatch.setattr("jaxggml.models._text.sandbox.datetime", clock)
    quantized, expanded = quantize_and_expand(granite, mix)
    with jax.default_device(jax.devices("cpu")[0]):
        story = assert_same_chat_and_story(quantized, expanded, GRANITE_CHAT)

    options = f"-n {len(story)} --temp 0 --precision highest -no-cnv"
    text, peak = command_on_cpu("-m", quantized, *options.split(), STORY)
    size = quantized.stat().st_size
    print(f"{mix}: file {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
    assert text == Tokenizer(open_gguf(quantized).metadata).decode(story)
    assert peak < size + 1e9


def test_granites_tokenizer_is_llama_cpps(granite):
    tokenizer = Tokenizer(open_gguf(granite).metadata)
    for text in (TEXT, STORY, GRANITE_CHAT, inspect.getsource(json.decoder)):
        assert tokenizer.encode(text, special=True) == llama_cpp_ids(granite, text)


def test_llama_cpp_answers_from_the_default_model(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda library: tmp_path)
    path = default_model()
    tokens = llama_cpp_greedy(path, CHAT.replace(QUESTION, "What is the capital of France?"), 16)
    assert "Paris" in Tokenizer(open_gguf(path).metadata).decode(tokens)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(random_model, id="llama"),
        pytest.param(functools.partial(random_granite, experts=0), id="dense-granite"),
        pytest.param(functools.partial(random_granite, shared=32), id="shared-expert"),
    ],
)
def test_optional_tensors_and_settings_mean_what_they_do_in_llama_cpp(tmp_path, make):
    vocabulary = sentencepiece_vocabulary({"▁": -1, "a": -2, "▁a": -3})
    tensors, metadata = make(head_size=32, tied=False, biases=True, vocabulary=vocabulary)
    tensors["rope_freqs.weight"] = np.arange(1, 17, dtype=np.float32)
    tensors["output.weight"][2] = 0  # The end token never wins.
    tensors["output.weight"][3:259] *= np.arange(256)[:, None] < 128  # Nor does broken UTF-8.
    scaling = metadata["general.architecture"] + ".rope.scaling"
    metadata |= {f"{scaling}.type": "linear", f"{scaling}.factor": 2.0}
    path = tmp_path / "model.gguf"
    write_model(path, tensors, metadata)
    assert_same_tokens(path, Tokenizer(metadata).encode("a cat"), llama_cpp_greedy(path, "a cat"))


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_tokenizers_cut_where_llama_cpps_do(original, tmp_path, pre):
    metadata = open_gguf(original).metadata | {"tokenizer.ggml.pre": pre}
    del metadata["tokenizer.ggml.add_bos_token"]
    path = tmp_path / "vocabulary.gguf"
    save_gguf(path, {}, metadata)
    assert Tokenizer(metadata).encode(TEXT) == llama_cpp_ids(path, TEXT)
