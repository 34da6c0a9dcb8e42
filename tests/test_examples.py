import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from adapter_cases import random_adapters, with_sums
from llama_programs import llama_cpp_logits
from model_cases import nmse
from tiny_llama import CHATML, random_granite, random_model, reference_greedy, write_model

from jaxggml import dequantize, models, open_gguf
from jaxggml.models import _registry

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
ELSEWHERE = {"models.py", "flax_model.py", "architecture.py", "prune_experts.py"}
ELSEWHERE |= {"lora.py", "fine_tune.py"}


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


def run(monkeypatch, name, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name))


def test_the_fine_tuning_example_saves_what_it_has_learnt(tmp_path, monkeypatch, capsys):
    tensors, metadata = random_granite()
    metadata["tokenizer.chat_template"] = CHATML
    metadata["granitemoe.context_length"] = 256
    write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    files = tmp_path / "model.gguf", tmp_path / "lora.gguf"
    names = run(monkeypatch, "fine_tune.py", *files, "--steps", 10, "--learning-rate", 0.01)
    losses = list(map(float, re.findall(r"loss=([\d.]+)", capsys.readouterr().err)))
    assert losses[-1] < 0.8 * losses[0]
    learnt = names["tokenizer"].decode(names["targets"][1][names["targets"][1] >= 0][:-1])
    assert learnt == list(names["FACTS"].values())[1]
    assert np.asarray(open_gguf(files[1])["blk.0.ffn_down_exps.weight.lora_b"]).any()


@pytest.fixture
def arcee(tmp_path, monkeypatch):
    """The example's variables, and a Llama's file that computes the same if its GLU is a ReGLU."""
    monkeypatch.setitem(_registry.ARCHITECTURES, "arcee", None)
    tensors, metadata = random_model()
    own = {key.replace("llama.", "arcee."): value for key, value in metadata.items()}
    ungated = {name: w for name, w in tensors.items() if "ffn_gate" not in name}
    write_model(tmp_path / "model.gguf", ungated, own | {"general.architecture": "arcee"})
    tensors |= {n.replace("up", "gate"): w for n, w in tensors.items() if "ffn_up" in n}
    write_model(tmp_path / "gated.gguf", tensors, metadata)
    return run(monkeypatch, "architecture.py", tmp_path / "model.gguf")


def test_the_architecture_example_squares_its_relu(arcee, tmp_path, monkeypatch):
    llama = _registry.ARCHITECTURES["llama"]

    def with_reglu(source):
        decoder = llama(source)
        blocks = (own._replace(ffn=own.ffn._replace(glu="reglu")) for own in decoder.layers)
        return decoder._replace(layers=tuple(blocks))

    monkeypatch.setitem(_registry.ARCHITECTURES, "llama", with_reglu)
    tokens = [arcee["prompt"] + arcee["reply"]]
    expected, _ = models.load(tmp_path / "gated.gguf")[0](tokens, all_logits=True)
    assert nmse(arcee["model"](tokens, all_logits=True)[0], expected) < 1e-3


def test_the_architecture_example_takes_adapters(arcee):
    model, tokens = arcee["model"], [arcee["prompt"]]
    adapters = random_adapters(model, "ffn")
    assert len(adapters) == 4
    expected, _ = model.with_weights(with_sums(model.weights, adapters))(tokens)
    assert nmse(model.with_adapters(adapters)(tokens)[0], expected) < 1e-3


@pytest.mark.slow
def test_the_architecture_example_agrees_with_llama_cpp(arcee, tmp_path):
    tokens, expected = llama_cpp_logits(tmp_path / "model.gguf", "The sky is blue because")
    model, _ = models.load(tmp_path / "model.gguf", precision="highest")
    assert nmse(model(tokens[None], all_logits=True)[0][0], expected) < 1e-8


def test_the_pruning_example_drops_an_expert_that_is_never_chosen(tmp_path, monkeypatch, capsys):
    tensors, metadata = random_granite()
    # A large first channel in every token, which the router of expert 4 weighs against it.
    tensors["token_embd.weight"][:, 0] = 30
    for name in ("blk.0.ffn_gate_inp.weight", "blk.1.ffn_gate_inp.weight"):
        tensors[name][:, 0] = [0, 0, 0, 0, -50, 0]
    stored = write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    (tmp_path / "text.txt").write_text(9 * "The quick brown fox jumps over the lazy dog. ")
    paths = (tmp_path / name for name in ("model.gguf", "text.txt", "pruned.gguf"))
    names = run(monkeypatch, "prune_experts.py", *paths, "--drop", 1, "--chunk", 100)
    assert [load[4] for load in names["loads"].values()] == [0, 0]
    before, after = map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out))
    assert after == pytest.approx(before, rel=1e-3)
    saved = models.load(tmp_path / "pruned.gguf")[0].weights[name := "blk.1.ffn_up_exps.weight"]
    np.testing.assert_allclose(dequantize(saved), np.delete(stored[name], 4, 0), rtol=1e-6)
    assert (tmp_path / "pruned.png").read_bytes().startswith(b"\x89PNG")
