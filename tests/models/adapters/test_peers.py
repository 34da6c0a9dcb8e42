"""Adapters against PEFT and llama.cpp themselves, on tiny models and on trained ones.

It needs the `reference` dependency group and llama.cpp's programs, and downloads two models.
"""

import argparse
import inspect
import json
import runpy
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
from adapter_cases import random_adapters
from command import result
from granite_checkpoint import REPOSITORY, REVISION
from llama_programs import call, llama_cpp_logits
from model_cases import nmse
from tiny_architectures import ARCHITECTURES
from tiny_llama import CHECKPOINT_SIZES, write_model
from variants import TEXT, TOKENS, VARIANTS, random_tensor, write_gguf, write_tokenizer

from jaxggml import models, quantize
from jaxggml._cli.default_model import download

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
# With these, a stack's matrices are square, and no shape shows which way round their factors are.
SQUARE = {"intermediate_size": CHECKPOINT_SIZES["hidden_size"]}
CONFIGS = VARIANTS | {
    kind: CHECKPOINT_SIZES | {"model_type": kind, "vocab_size": 256, "pad_token_id": None} | own
    for kind, own in {
        "llama": {},
        "qwen2": {},
        "granite": {},
        "mixtral": EXPERTS | SQUARE,
        "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32},
        "granitemoeshared": EXPERTS | SQUARE | {"shared_intermediate_size": 32},
        "gpt_oss": EXPERTS | SQUARE | {"sliding_window": 8},
    }.items()
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", CONFIGS)
def test_pefts_adapter_on_every_matrix(torch, peft, transformers, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind] | {"eos_token_id": 1}))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, w in theirs.named_parameters():
        w.data = torch.tensor(random_tensor(name, w.shape))
    has_scales = kind == "gemma4-experts"  # Only blocks keep those apart from their weights.
    if has_scales:
        for name, w in theirs.named_parameters():
            if name.endswith("experts.down_proj"):
                w.data = torch.tensor(np.array(quantize(w.data.numpy(), "Q8_0").dequantize()))
    theirs.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    blocks = ["--tensor-type", "down_exps=Q8_0"] * has_scales
    result("quantize", tmp_path, tmp_path / "model.gguf", "F32", *blocks)
    model, _ = models.load(tmp_path / "model.gguf", precision="highest")

    modules = [n for n, own in theirs.model.named_modules() if isinstance(own, torch.nn.Linear)]
    others = [
        name
        for name, w in theirs.model.layers.named_parameters(prefix="layers")
        if w.ndim > 1 and name.removesuffix(".weight") not in modules
        if "conv1d" not in name and "bias" not in name
    ]
    patterns = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"down_proj": 1, "q_proj": 5}}
    targets = {"target_modules": modules, "target_parameters": others or None}
    lora = peft.LoraConfig(r=3, lora_alpha=2, use_rslora=True, **targets, **patterns)
    theirs = peft.get_peft_model(theirs, lora).eval()
    for name, w in theirs.named_parameters():
        if "lora_" in name:
            w.data = torch.tensor(random_tensor(name, w.shape))
    theirs.save_pretrained(tmp_path / "peft")
    with torch.no_grad():
        expected = theirs(torch.tensor(TOKENS[None, :30], dtype=torch.long)).logits.numpy()

    adapters = models.load_adapters(tmp_path / "peft", model)
    assert adapters.keys() == model.adapter_shapes().keys()
    assert (
        nmse(model.with_adapters(adapters)(TOKENS[None, :30], all_logits=True)[0], expected) < 1e-8
    )


@pytest.mark.parametrize(
    "name", ["llama3", "qwen2-yarn-fused", "granitemoe", "gpt-oss", "qwen2moe"]
)
def test_llama_cpp_applies_a_saved_adapter(tmp_path, name):
    if name in VARIANTS:
        path = write_gguf(tmp_path, name)
    else:
        write_model(path := tmp_path / "model.gguf", *ARCHITECTURES[name]())
    model, _ = models.load(path, precision="highest")
    adapters = random_adapters(model)
    models.save_adapters(tmp_path / "lora.gguf", adapters, model, scale=0.5)
    tokens, expected = llama_cpp_logits(path, TEXT[:32], "--lora", tmp_path / "lora.gguf")
    logits, _ = model.with_adapters(adapters, scale=0.5)(tokens[None], all_logits=True)
    assert nmse(logits[0], expected) < 1e-8


def test_smollm2_follows_pefts_loss_curve(torch, peft, transformers, tmp_path):
    steps, rank, alpha, rate, folder = 50, 16, 32, 5e-4, download()
    result("quantize", folder, tmp_path / "model.gguf", "BF16")
    model, tokenizer = models.load(tmp_path / "model.gguf")
    code = inspect.getsource(argparse)
    batches = np.reshape(tokenizer.encode(code)[: steps * 2 * 65], (steps, 2, 65))

    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lora = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear")
    (theirs := peft.get_peft_model(theirs, lora)).save_pretrained(tmp_path / "start")
    trainer, expected = (
        torch.optim.Adam([w for w in theirs.parameters() if w.requires_grad], rate),
        [],
    )
    for batch in torch.tensor(batches):
        (value := theirs(batch, labels=batch).loss).backward()
        trainer.step()
        trainer.zero_grad()
        expected.append(value.item())

    def loss(adapters, model, batch):
        adapted = model.with_adapters(adapters, scale=alpha / rank)
        return adapted.cross_entropy(batch[:, :-1], batch[:, 1:], remat=True).mean()

    @jax.jit
    def step(adapters, state, model, batch):
        value, grads = jax.value_and_grad(loss)(adapters, model, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(adapters, updates), state, value

    # Loading multiplies `up` by the scale, which changes nothing while `up` is zero.
    adapters, optimizer = models.load_adapters(tmp_path / "start", model), optax.adam(rate)
    state, actual, untrained = optimizer.init(adapters), [], []
    for batch in batches:
        adapters, state, value = step(adapters, state, model, batch)
        actual.append(float(value))
        untrained.append(float(model.cross_entropy(batch[:, :-1], batch[:, 1:]).mean()))
    gain = 1 - np.divide(actual, untrained)[-10:].mean()
    print(f"Off by at most {abs(np.divide(actual, expected) - 1).max():.4%}. Gained {gain:.1%}.")
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    assert gain > 0.06  # Or a run that learnt nothing could pass too.


def test_llama_cpp_gives_the_answers_that_granite_has_learnt(tmp_path, monkeypatch):
    call("llama-completion", "--version")
    files = ["*.json", "*.safetensors"]
    folder = huggingface_hub.snapshot_download(REPOSITORY, revision=REVISION, allow_patterns=files)
    result("quantize", folder, path := tmp_path / "granite.gguf", "Q8_0")
    monkeypatch.setattr("sys.argv", ["fine_tune.py", str(path), str(tmp_path / "lora.gguf")])
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "fine_tune.py"))
    assert np.asarray(names["adapters"]["blk.0.ffn_down_exps"][1]).any()
    for question, answer in names["FACTS"].items():
        assert answer in call(*names["command"], question, "-t", 1, "-c", 256)[0]
