import re
import runpy
from pathlib import Path

import pytest
from tiny_llama import CHATML, random_model, reference_greedy, write_model

from jaxggml import models

EXAMPLES = Path(__file__).parent.parent / "examples"

# The relative error that each example's format causes on normal values.
ERRORS = {
    "matvec.py": 0.086,
    "experts.py": 0.013,
    "fp8.py": 0.065,
    "attention.py": 0.007,
    "fuse.py": 0.076,
}
# These have tests of their own.
ELSEWHERE = {"models.py", "flax_model.py", "lora.py"}


@pytest.mark.parametrize("name", sorted({p.name for p in EXAMPLES.glob("*.py")} - ELSEWHERE))
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(ERRORS[name], rel=0.3)


def test_the_models_example_answers_in_a_batch_and_by_hand(tmp_path, monkeypatch, capsys):
    tensors, metadata = random_model(tied=False)
    tensors["output.weight"][128:] = 0  # Only ASCII ever wins.
    metadata["tokenizer.chat_template"] = CHATML
    write_model(tmp_path / "model.gguf", tensors, metadata)
    monkeypatch.setattr("sys.argv", ["models.py", str(tmp_path / "model.gguf")])
    names = runpy.run_path(str(EXAMPLES / "models.py"))
    _, tokenizer = models.load(tmp_path / "model.gguf")
    output = capsys.readouterr().out
    for prompt in (*names["prompts"], names["prompt"]):
        assert tokenizer.decode(reference_greedy(tensors, metadata, prompt, 5)) in output


def test_the_lora_example_lowers_the_loss(tmp_path, monkeypatch, capsys):
    tensors, metadata = random_model()
    write_model(tmp_path / "model.gguf", tensors, metadata, ["Q4_0", "Q8_0"])
    monkeypatch.setattr("sys.argv", ["lora.py", str(tmp_path / "model.gguf")])
    runpy.run_path(str(EXAMPLES / "lora.py"))
    losses = list(map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out)))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
