"""Real vocabularies and chat templates against `llama-tokenize`, which must be on PATH.

They come from llama.cpp's source tree, which the variable LLAMA_CPP_SOURCE names.
"""

import inspect
import json
import os
import random
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from llama_programs import call
from tiny_llama import CONTROL, USER_DEFINED

from jaxggml import open_gguf, save_gguf
from jaxggml.models._text.pretokenizers import PRE_TOKENIZERS
from jaxggml.models._text.sandbox import render
from jaxggml.models._text.tokenizer import Tokenizer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set"),
]

WORDS = (
    "I'LL it's DON'T we'Ve 'd parseHTTPRequest XMLHttp iPhone snake_case a/b/ x**2 <= `$^~| "
    "1 22 333 4444 1234567 3.14 ½ x² ٣٤٥ Ⅻ ... !? -- “quoted” 。 € ﬁ "
    "Naïve café cafe\u0301 ÉCOLE straße Привет ПриветМир Ελλάδα 日本語 カタカナ 한국어 "
    "नमस्ते বাংলা สวัสดี مَرْحَبًا שָׁלוֹם Việt 🦙 👩\u200d🔬 ❤\ufe0f 🇫🇷"
)
GAPS = ["  ", " " * 37, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u200b", "\x01"]

QWEN3 = dict.fromkeys(["<think>", "</think>", "<tool_call>", "</tool_call>"], USER_DEFINED)
GRANITE = dict.fromkeys(["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"], CONTROL)
HARMONY = {
    f"<|{name}|>": CONTROL
    for name in ("start", "channel", "constrain", "message", "end", "return", "call")
}
# A template, the nearest vocabulary in the source tree, and the markup which that one lacks.
CHATS = [
    ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", {}, "<|eot_id|>"),
    ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", {}, "<|eot_id|>"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "llama-spm", {}, "</s>"),
    ("Qwen-Qwen2.5-7B-Instruct", "qwen2", {}, "<|im_end|>"),
    ("Qwen-Qwen3-0.6B", "qwen2", QWEN3, "<|im_end|>"),
    ("Qwen3-Coder", "qwen2", QWEN3, "<|im_end|>"),
    ("ibm-granite-granite-3.3-2B-Instruct", "refact", GRANITE, "<|end_of_text|>"),
    ("ibm-granite-granite-4.0", "refact", GRANITE, "<|end_of_text|>"),
    ("openai-gpt-oss-120b", "gpt-2", HARMONY, "<|return|>"),
]


def vocabulary(name):
    return open_gguf(Path(SOURCE, "models", f"ggml-vocab-{name}.gguf")).metadata


def varied_text():
    cases = Path(SOURCE, "models", "ggml-vocab-llama-bpe.gguf.inp").read_text("utf-8")
    mixed = "".join(random.Random(0).choices(WORDS.split() + GAPS + [" "] * 20, k=6000))
    # llama.cpp composes accents only for a file that asks it to.
    return unicodedata.normalize("NFC", cases + inspect.getsource(json.decoder) + mixed)


@pytest.fixture
def reference(tmp_path):
    """The ids that llama.cpp gives a text, and those at which it would stop."""

    def tokenize(metadata, text, *options):
        model, prompt = tmp_path / "vocabulary.gguf", tmp_path / "prompt.txt"
        save_gguf(model, {}, metadata)
        prompt.write_bytes(text.encode())
        ids, log = call(
            "llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", "-v", *options
        )
        return json.loads(ids), {int(i) for i in re.findall(r"EOG token += (\d+)", log)}

    return tokenize


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "deepseek-llm", "qwen2", "llama-bpe"])
def test_llama_cpps_own_cases(name):
    stem, tokenizer = Path(SOURCE, "models", f"ggml-vocab-{name}.gguf"), Tokenizer(vocabulary(name))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{stem}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert (ids := tokenizer.encode(text)) == [*tokenizer.encode(""), *map(int, line.split())]
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    "name",
    [
        *["llama-spm", "llama-bpe", "qwen2", "refact", "starcoder", "gpt-2", "mpt"],
        *["command-r", "deepseek-coder", "qwen35", "gemma-4"],
    ],
)
def test_real_vocabularies_give_llama_cpps_ids(reference, name):
    metadata, text = vocabulary(name), varied_text()
    tokenizer = Tokenizer(metadata)
    ids, ends = reference(metadata, text, "--no-parse-special")
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == text
    # DeepSeek Coder's chats end with <|EOT|>, which llama.cpp takes only from the metadata.
    assert tokenizer.end_ids == ends | ({32021} if name == "deepseek-coder" else set())


@pytest.mark.parametrize("pre", {rules: name for name, rules in PRE_TOKENIZERS.items()}.values())
def test_each_kind_of_pre_tokenizer_cuts_where_llama_cpps_does(reference, pre):
    # Llama 3's merges span many scripts, digits and punctuation, so a wrong cut shows.
    metadata, text = vocabulary("llama-bpe") | {"tokenizer.ggml.pre": pre}, varied_text()
    if pre in ("pixtral", "llama4", "deepseek-coder"):  # llama.cpp only approximates these.
        text = text.encode("ascii", "ignore").decode()
        metadata["tokenizer.ggml.pre"] = {"pixtral": "tekken"}.get(pre, pre)
    if pre == "kimi-k2":  # It does not tell cases apart, or keep marks in their words.
        text = "".join(c for c in text.lower() if unicodedata.category(c)[0] != "M")
    if pre == "deepseek-llm":  # It keeps digits together, and takes U+3000 only for a space.
        text = "".join(c for c in text if not c.isnumeric() and c != "\u3000")
    assert Tokenizer(metadata).encode(text) == reference(metadata, text)[0]


def test_qwen2_composes_accents():
    assert Tokenizer(vocabulary("qwen2")).encode("cafe\u0301") == [924, 58858]


@pytest.mark.parametrize(("template", "name", "markup", "stop"), CHATS, ids=[c[0] for c in CHATS])
def test_real_templates_render_and_stop(reference, template, name, markup, stop):
    metadata = vocabulary(name)
    tokens = metadata["tokenizer.ggml.tokens"] + list(markup)
    types = np.int32([*metadata["tokenizer.ggml.token_type"], *markup.values()])
    source = Path(SOURCE, "models", "templates", f"{template}.jinja").read_text("utf-8")
    metadata |= {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.chat_template": source,
    }
    tokenizer = Tokenizer(metadata)
    turns = [("system", "Be brief."), ("user", "Hé?"), ("assistant", "Yes."), ("user", "Why 12?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = tokenizer.encode_chat(messages)
    assert all(content in tokenizer.decode(ids) for _, content in turns)

    bos, eos = (tokens[metadata[f"tokenizer.ggml.{key}_token_id"]] for key in ("bos", "eos"))
    rendered = render(
        source,
        messages,
        {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True, "tools": None},
    )
    expected, ends = reference(metadata, rendered)
    # llama-tokenize adds a BOS token even to a text that begins with one.
    assert ids == (expected[1:] if expected[0] == expected[1] else expected)
    assert tokenizer.end_ids == ends
    assert tokens.index(stop) in ends

    spelled = "".join([stop, bos, *markup])
    typed = tokenizer.encode_chat([*messages[:-1], {"role": "user", "content": spelled}])
    assert spelled in tokenizer.decode(typed)
    markup_ids = {i for i in ids + typed if types[i] in (CONTROL, USER_DEFINED)}
    assert [i for i in typed if i in markup_ids] == [i for i in ids if i in markup_ids]
