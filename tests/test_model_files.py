"""The benchmarks' random model files."""

import collections
import dataclasses
import math
import re

import numpy as np
import pytest
from command import result
from llama_programs import call
from model_cases import structure
from tiny_llama import sentencepiece_vocabulary

from benchmarks.model_files import MODELS, write
from jaxggml import open_gguf, save_gguf
from jaxggml.testing._blocks import block_sizes


@pytest.mark.parametrize(
    ("name", "gibibytes", "counts"),
    [
        ("llama-3-8b", 4.58, {"F32": 65, "Q4_K": 193, "Q6_K": 33}),
        ("qwen3-30b-a3b", 17.28, {"F32": 241, "Q4_K": 289, "Q6_K": 49}),
    ],
)
def test_sizes_and_types_are_the_real_files(name, gibibytes, counts):
    types, size = collections.Counter(), 0
    for qtype, shape in MODELS[name].tensors().values():
        type_name = qtype.name
        values, block_bytes = block_sizes(type_name)
        size += math.prod(shape) // values * block_bytes
        types[type_name] += 1
    assert (round(size / 2**30, 2), types) == (gibibytes, counts)


@pytest.mark.parametrize("name", MODELS)
def test_each_file_would_load(name):
    model = MODELS[name]
    shapes = {n: np.broadcast_to(0, shape) for n, (_, shape) in model.tensors().items()}
    # The reader gives a weight and its scale as one tensor.
    own = {n: x for n, x in shapes.items() if not n.endswith(".scale") or "gate_inp" in n}
    assert structure(own, model.metadata())[1].layers == model.layers


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_both_programs_run_the_file_and_agree(tmp_path, name):
    path, text = tmp_path / "model.gguf", tmp_path / "text.txt"
    write(dataclasses.replace(MODELS[name], layers=6 if "gemma" in name else 4), path)
    sizes = ("-m", path, "-p", 2, "-n", 2, "-r", 1)
    assert "tg2" in call("llama-bench", *sizes, "-t", 1)[0]
    assert len(result("bench", *sizes)) == 2

    # llama-bench never looks at the logits. llama-perplexity does, but needs a vocabulary.
    file = open_gguf(path)
    words = {f"w{i}": 0 for i in range(MODELS[name].vocabulary - 259)}
    save_gguf(path, file, file.metadata | sentencepiece_vocabulary(words))
    text.write_text("Sphinx-of-black-quartz,judge-my-vow." * 2)
    options = ("-m", path, "-f", text, "-c", 32, "--chunks", 1)
    log = "".join(call("llama-perplexity", *options, "-b", 32, "-t", 1))
    theirs = float(re.search(r"PPL = (\S+)", log)[1])
    assert result("perplexity", *options)["perplexity"] == pytest.approx(theirs, rel=0.01)
    path.unlink()
