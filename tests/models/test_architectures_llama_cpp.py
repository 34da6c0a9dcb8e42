"""Files that llama.cpp's converter writes, against transformers and against `llama-results`.

That program must be on PATH, and LLAMA_CPP_SOURCE must name llama.cpp's source tree. The converter
needs the `reference` dependency group.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from llama_programs import llama_cpp_logits
from model_cases import nmse
from variants import (
    COLUMNS,
    LAYOUTS,
    TEXT,
    TOKENS,
    VARIANTS,
    expected_logits,
    write_checkpoint,
    write_gguf,
)

from jaxggml import models, open_gguf, save_gguf

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set"),
]

# The tiny models have no real tokenizer, so the converter writes none.
CONVERT = """
import sys
from pathlib import Path
import conversion, gguf

folder = Path(sys.argv[1])
kind = conversion.get_model_class(sys.argv[2])
kind.no_mtp = True
model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf")
model = getattr(model, "impl", model)
model.set_vocab = lambda: None
model.write()
"""
CLASSES = {
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
}


def converted_by_llama_cpp(folder, variant):
    ours = open_gguf(write_gguf(folder, variant)).metadata
    write_checkpoint(folder, variant)
    name = CLASSES[VARIANTS[variant]["model_type"]]
    (folder / "config.json").write_text(json.dumps(VARIANTS[variant] | {"architectures": [name]}))
    document = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(document | {"added_tokens": []}))
    paths = os.pathsep.join([SOURCE, f"{SOURCE}/gguf-py", *sys.path])
    command = [sys.executable, "-c", CONVERT, folder, name]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    file = open_gguf(folder / "theirs.gguf")
    save_gguf(
        folder / "theirs.gguf",
        file,
        file.metadata | {k: v for k, v in ours.items() if k.startswith("tokenizer.")},
    )
    return folder / "theirs.gguf"


def errors(path, variant):
    """Ours against transformers', and llama.cpp's against ours."""

    def ours():
        return models.load(path, precision="highest")[0](TOKENS[None], all_logits=True)[0][0]

    from_transformers, file = nmse(ours()[:, COLUMNS], expected_logits(variant)), open_gguf(path)
    # It wants a merge, and knows models without `q_lora_rank` only by their number of layers.
    needed = {"tokenizer.ggml.merges": ["\xff \xff"], "deepseek2.attention.q_lora_rank": 0}
    kept = {k: v for k, v in file.metadata.items() if k != "tokenizer.ggml.merges"}
    if variant == "deepseek-v2":  # It ranks groups as V3 does, so these are left out.
        kept = {key: value for key, value in kept.items() if "expert_group" not in key}
    is_latent = file.metadata["general.architecture"] == "deepseek2"
    save_gguf(path, file, {k: v for k, v in needed.items() if is_latent or "merges" in k} | kept)
    tokens, theirs = llama_cpp_logits(path, TEXT)
    np.testing.assert_array_equal(tokens, TOKENS)
    found = from_transformers, nmse(ours(), theirs)
    print(f"{variant}: NMSE {found[0]:.1e} from transformers, {found[1]:.1e} from llama.cpp")
    return found


def check(path, variant):
    from_transformers, from_llama_cpp = errors(path, variant)
    assert from_transformers < 1e-9
    # llama.cpp looks GELU up in a table of float16.
    assert from_llama_cpp < (1e-4 if "gemma" in variant else 1e-8)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_from_llama_cpps_converter(tmp_path, variant):
    check(converted_by_llama_cpp(tmp_path, variant), variant)


@pytest.mark.parametrize(("variant", "layout"), [*((v, None) for v in VARIANTS), *LAYOUTS])
def test_a_file_from_our_converter(tmp_path, variant, layout):
    check(write_gguf(tmp_path, variant, *filter(None, [layout])), variant)
