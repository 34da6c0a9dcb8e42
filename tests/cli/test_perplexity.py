import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from command import assert_fails, invoke, result
from engines import use_small_steps
from granite_checkpoint import write_granite
from llama_programs import call
from tiny_llama import random_model, reference_logits, write_model

from jaxggml._cli.default_model import default_model, download

TEXT = "Some words, and yet more words.\nA second line follows, for good measure."
BOS = 257


@pytest.fixture
def files(tmp_path):
    """The options that name `tmp_path`'s model and text."""
    write_model(tmp_path / "model.gguf", *random_model())
    (tmp_path / "text.txt").write_text(TEXT + "\n")
    return "-m", tmp_path / "model.gguf", "-f", tmp_path / "text.txt", "--precision", "highest"


def reference(chunks):
    losses = []
    for chunk in chunks:
        logits = reference_logits(*random_model(), chunk)
        for i in range(len(chunk) // 2, len(chunk) - 1):
            losses.append(np.log(np.exp(logits[i]).sum()) - logits[i, chunk[i + 1]])
    perplexity = np.exp(np.mean(losses))
    return perplexity, perplexity * np.sqrt(np.var(losses) / (len(losses) - 1)), len(losses)


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_second_half_of_each_whole_chunk_is_scored(files, add_bos, monkeypatch):
    use_small_steps(monkeypatch, tokens=8)  # Several steps for each chunk, with padding.
    tensors, metadata = random_model()
    write_model(files[1], tensors, metadata | {"tokenizer.ggml.add_bos_token": add_bos})
    tokens = [BOS] * add_bos + list(TEXT.encode())
    chunks = [[BOS if add_bos else tokens[i], *tokens[i + 1 : i + 23]] for i in (0, 23, 46)]

    report = result("perplexity", *files, "-c", 23)
    actual = report["perplexity"], report["error"], report["scored_tokens"]
    assert actual == pytest.approx(reference(chunks), rel=1e-4)

    line = invoke("perplexity", *files, "-c", 23, "--chunks", 2)[1]
    numbers = re.fullmatch(r"PPL = (\S+) \+/- (\S+) \((\d+) tokens .* 2 chunk.* of 23\)\n", line)
    assert tuple(map(float, numbers.groups())) == pytest.approx(reference(chunks[:2]), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, f"the text has {len(TEXT)} tokens, too few for a chunk of 512"),
        (["-c", 4], 2, "--ctx-size: 4 is not between 5"),
        (["--chunks", 0], 1, "nothing to measure"),
        (["-f", "absent.txt"], 2, "absent.txt: No such file"),
        (["-c", 23, "-ctk", "q8_0"], 1, "a Q8_0 cache needs"),
    ],
)
def test_errors_are_one_line(files, arguments, status, message):
    assert_fails(invoke("perplexity", *files, *arguments), status, message)


def test_damaged_weights_are_an_error(files, monkeypatch):
    use_small_steps(monkeypatch, tokens=8)
    tensors, metadata = random_model()
    tensors["output_norm.weight"][0] = np.nan
    write_model(files[1], tensors, metadata)
    assert_fails(invoke("perplexity", *files, "-c", 23), 1, "logits are not finite")


def granite(folder):
    write_granite(folder / "BF16.gguf")
    call("llama-quantize", folder / "BF16.gguf", folder / "Q4_K_M.gguf", "Q4_K_M")
    (folder / "BF16.gguf").unlink()
    return folder / "Q4_K_M.gguf"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "chunks"), [(lambda _: default_model(), 4), (granite, 2)], ids=["smollm2", "granite"]
)
def test_perplexity_is_llama_cpps_within_a_percent(tmp_path, make, chunks):
    call("llama-perplexity", "--version")  # Skips before the download.
    (tmp_path / "text.txt").write_text(topics["execmodel"] + topics["objects"] + topics["types"])
    options = ("-m", make(tmp_path), "-f", tmp_path / "text.txt", "--chunks", chunks)
    log = "".join(call("llama-perplexity", *options, "--no-escape", "-t", 1))
    theirs, error = map(float, re.search(r"PPL = (\S+) \+/- (\S+)", log).groups())
    ours = result("perplexity", *options)
    print(
        f"llama.cpp {theirs} +/- {error}, jaxggml {ours['perplexity']:.4f} +/- {ours['error']:.5f}"
    )
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.01)
    assert ours["error"] == pytest.approx(error, rel=0.02)


@pytest.mark.slow
def test_quantized_caches_are_as_accurate_as_llama_cpps(tmp_path):
    call("llama-perplexity", "--version")  # Skips before the download.
    result("quantize", download(), tmp_path / "model.gguf", "F16")
    parts = ("execmodel", "objects", "types", "specialnames", "compound")
    (tmp_path / "text.txt").write_text("".join(topics[part] for part in parts))
    for cache in ("f16", "q8_0", "q4_0"):
        options = ["-m", tmp_path / "model.gguf", "-f", tmp_path / "text.txt", "--chunks", 24]
        options += ["-ctk", cache, "-ctv", cache]
        log = "".join(call("llama-perplexity", *options, "--no-escape", "-fa", "on", "-t", 2))
        theirs = float(re.search(r"PPL = (\S+)", log)[1])
        ours = result("perplexity", *options)["perplexity"]
        print(f"{cache}: llama.cpp {theirs}, jaxggml {ours:.4f}")
        # Where the cache loses next to nothing, the order of the sums decides who is ahead.
        assert ours < theirs * (1 if cache == "q4_0" else 1.002)
