"""Every architecture's logits against those of llama.cpp's `llama-results`, from PATH."""

import pytest
from llama_programs import llama_cpp_logits
from model_cases import forward, nmse
from tiny_architectures import ARCHITECTURES
from tiny_llama import write_model

from jaxggml import models

pytestmark = pytest.mark.slow

TEXT = "".join(f"Day {day}: {day**3} rolls. " for day in range(20))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_llama_cpps(tmp_path, name):
    tensors, metadata = ARCHITECTURES[name]()
    # llama.cpp rounds the activations that meet quantized weights, so it gets their values in F32.
    stored = write_model(tmp_path / "quantized.gguf", tensors, metadata, ["Q8_0", "Q5_1", "MXFP4"])
    write_model(tmp_path / "expanded.gguf", stored, metadata)
    tokens, expected = llama_cpp_logits(tmp_path / "expanded.gguf", TEXT)
    model, _ = models.load(tmp_path / "quantized.gguf", precision="highest")
    logits, _ = forward(model, tokens[None], model.cache(1, len(tokens)), all_logits=True)
    print(f"{name}: NMSE {nmse(logits[0], expected):.1e} over {len(tokens)} tokens")
    assert nmse(logits[0], expected) < 1e-8
