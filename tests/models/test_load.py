"""What `load` takes from a file, and the files that it refuses."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from model_cases import attentions, structure
from tiny_architectures import ARCHITECTURES, YARN, gpt_oss
from tiny_llama import random_granite, random_model, write_model

from jaxggml import open_gguf
from jaxggml.models import layers, load
from jaxggml.models._architectures.gpt_oss import rope as rope_of_gpt_oss


def assert_refused(path, tensors, metadata, key, value, message):
    """Sets one tensor or key, or removes it if `value` is None."""
    changed = tensors if key.startswith("blk.") else metadata
    changed[key] = value
    if value is None:
        del changed[key]
    write_model(path, tensors, metadata)
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize("kind", ["none", "no_vocab"])
def test_a_file_without_a_tokenizer_loads(tmp_path, kind):
    tensors, metadata = random_model()
    metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key}
    metadata |= {"tokenizer.ggml.model": kind, "llama.vocab_size": 261}
    write_model(tmp_path / "model.gguf", tensors, metadata)
    model, tokenizer = load(str(tmp_path / "model.gguf"))
    assert (tokenizer, model.config.vocabulary, model.config.context_length) == (None, 261, 128)


@pytest.mark.parametrize("ignored", [{}, {"blk.0.attn_q.input_scale": np.float32([1])}])
def test_progress_counts_the_tensors(tmp_path, ignored):
    tensors, metadata = random_model()
    write_model(tmp_path / "model.gguf", tensors | ignored, metadata)
    calls, total = [], len(tensors | ignored)
    load(tmp_path / "model.gguf", progress=lambda *call: calls.append(call))
    assert calls == [(done, total) for done in range(total + 1)]


def test_the_weights_go_to_the_callers_default_device(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model())
    program = (
        "import sys, jax, jaxggml\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"
        "with jax.default_device(jax.devices('cpu')[1]):\n"
        "    model, _ = jaxggml.models.load(sys.argv[1])\n"
        "print({leaf.device.id for leaf in jax.tree.leaves(model)})"
    )
    command = [sys.executable, "-c", program, tmp_path / "model.gguf"]
    assert subprocess.check_output(command, text=True) == "{1}\n"


def test_only_a_tokenizer_needs_the_extra(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model())
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['tokenizers', 'jinja2', 'huggingface_hub']))\n"
        "import jaxggml\n"
        "jaxggml.models.load(sys.argv[1])"
    )
    command = [sys.executable, "-c", program, tmp_path / "model.gguf"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stderr.endswith("install the 'generate' extra, jaxggml[generate]\n")


def test_a_weights_scale_is_kept_and_its_input_scale_accepted(tmp_path):
    tensors, metadata = random_model()
    tensors |= {"blk.0.ffn_up.scale": np.float32([3]), "blk.0.ffn_up.input_scale": np.float32([5])}
    write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    model, _ = load(tmp_path / "model.gguf")
    assert model.weights["blk.0.ffn_up.weight"].scale.item() == 3


@pytest.mark.parametrize(
    ("pattern", "windows"),
    [
        (2, (6, None, 6, None)),
        (3, (6, 6, None, 6)),
        (0, (6, 6, 6, 6)),
        ([False, True, True, False], (None, 6, 6, None)),
    ],
)
def test_a_pattern_says_which_layers_slide(pattern, windows):
    keys = {"gpt-oss.block_count": 4, "gpt-oss.attention.sliding_window_pattern": pattern}
    source = layers.Source(gpt_oss()[1] | keys, {})
    assert tuple(layers.read_window(source.block(i), 2) for i in range(4)) == windows


def test_granite_accepts_settings_that_change_nothing():
    tensors, metadata = random_granite()
    scales = [f"granitemoe.{n}" for n in ("attention.scale", "embedding_scale", "residual_scale")]
    plain = structure(tensors, {key: value for key, value in metadata.items() if key not in scales})
    decoder, block = plain[0], plain[0].layers[0]
    assert (block.mixer.scale, decoder.embedding_scale, block.residual_scale) == (0.25, 1, 1)
    redundant = dict.fromkeys(scales, 0.0) | {
        "granitemoe.vocab_size": 261,
        "granitemoe.attention.value_length": 16,
        "granitemoe.attention.causal": True,
        "granitemoe.expert_feed_forward_length": 96,
        "granitemoe.expert_shared_feed_forward_length": 0,
        "granitemoe.rope.scaling.finetuned": True,
        "granitemoe.rope.scaling.original_context_length": 64,
    }
    assert structure(tensors, metadata | redundant) == plain


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_harmless_keys_change_nothing(name):
    tensors, metadata = ARCHITECTURES[name]()
    own = {
        "tensor_data_layout": "Meta AI original pth",
        "vocab_size": 256,
        "pooling_type": 3,
        "classifier.output_labels": ["yes", "no"],
        "attention.layer_norm_epsilon": 1e-5,
        "attention.max_alibi_bias": 0.0,
        "attention.clamp_kqv": 0.0,
        "attention.causal": True,
        "use_parallel_residual": False,
        "expert_gating_func": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "nextn_predict_layers": 0,
        "rope.scaling.finetuned": True,
        "rope.scaling.yarn_ext_factor": -1.0,
        "vision.block_count": 27,
    }
    prefixed = {f"{metadata['general.architecture']}.{key}": value for key, value in own.items()}
    others = {"general.tags": ["a"], "quantize.imatrix.file": "a", "someone.converted_at": "noon"}
    assert structure(tensors, metadata | prefixed | others) == structure(tensors, metadata)


@pytest.mark.parametrize(
    ("keys", "ramp"),
    [
        ({}, (8.09, 17.40)),
        ({"yarn_truncate": False}, (8.09, 17.40)),
        ({"yarn_truncate": True}, (8, 18)),
    ],
)
def test_the_ramp_of_gpt_oss_is_not_truncated(keys, ramp):
    published = {"factor": 32.0, "original_context_length": 4096} | keys
    metadata = gpt_oss()[1] | {f"gpt-oss.rope.scaling.{key}": v for key, v in published.items()}
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    metadata |= {f"gpt-oss.{key}": 64 for key in sizes} | {"gpt-oss.rope.freq_base": 150000.0}
    assert rope_of_gpt_oss(layers.Source(metadata, {}), 64).ramp == pytest.approx(ramp, abs=0.005)


@pytest.mark.parametrize(("stated", "gain"), [(1.5, 1.5), (0.8782488, 1.1386294)])
def test_yarns_stated_gain_replaces_the_usual_one_unless_it_only_undoes_it(stated, gain):
    keys = YARN | {"rope.scaling.yarn_attn_factor": stated}
    metadata = random_model()[1] | {f"llama.{key}": value for key, value in keys.items()}
    assert attentions(random_model()[0], metadata)[0].rope.gain == pytest.approx(gain)


def test_a_model_keeps_its_weights_when_its_file_is_overwritten(tmp_path):
    path = tmp_path / "model.gguf"
    write_model(path, *random_model())
    mapped, _ = load(path, mmap=True)
    expected = np.array(mapped([[1, 2]], mapped.cache(1, 2))[0])
    with pytest.raises(ValueError, match="pass mmap to open_gguf"):
        load(open_gguf(path), mmap=True)
    model, _ = load(open_gguf(path))
    path.write_bytes(b"")
    np.testing.assert_array_equal(model([[1, 2]], model.cache(1, 2))[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "high"}, "precision must be .* not 'high'"), ({"dtype": "int8"}, "not int8")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        load("model.gguf", **options)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "architecture 'mamba'"),
        ("llama.expert_count", 8, "no llama.expert_used_count"),
        ("llama.rope.scaling.type", "longrope", "RoPE scaling 'longrope'"),
        ("llama.attention.causal", False, "causal is False"),
        ("llama.rope.dimension_count", 18, "RoPE over 18 of a head's 16"),
        ("llama.attention.head_count_kv", 3, "4 attention heads cannot share 3"),
        ("llama.attention.head_count", 0, "head_count must be one positive integer"),
        ("llama.feed_forward_length", [96, 64], r"blk.1.ffn_gate.weight has shape \(96, 64\)"),
        ("llama.feed_forward_length", [96, 64, 96], "has 3 entries for 2 layers"),
        ("llama.feed_forward_length", 128, r"ffn_gate.weight has shape \(96, 64\)"),
        ("llama.context_length", None, "no llama.context_length"),
        ("llama.block_count", 2**31 - 1, "block_count is 2,147,483,647, past the limit of 65,536"),
        ("llama.block_count", 1, "no use for the tensor blk.1.attn_k.weight and 8 more"),
        ("blk.1.attn_q_norm.weight", np.ones(16, np.float32), "no use for .*attn_q_norm.weight$"),
        ("blk.1.attn_k.k_scale", np.zeros(1, np.float32), "k_scale must be a positive number"),
        ("blk.1.attn_k.scale", np.ones(2, np.float32), "no use for the tensor blk.1.attn_k.scale"),
        ("prism.hadamard.version", 1, "no use for the key prism.hadamard.version"),
        ("llama.attention.max_alibi_bias", 8.0, "no use for the key llama.attention.max_alibi"),
        ("llama.attention.clamp_kqv", 8.0, "no use for the key llama.attention.clamp_kqv"),
        ("llama.use_parallel_residual", True, "no use for the key llama.use_parallel_residual"),
        ("llama.attention.rope_pattern", [True, False], "rope_pattern is"),
        ("llama.hidden_activation", "gelu", "hidden_activation is gelu"),
        ("llama.logit_scale", 2.0, "logit_scale is 2.0"),
        ("tokenizer.ggml.normalizer.lowercase", True, "setting: tokenizer.ggml.normalizer.lower"),
        ("tokenizer.ggml.suppress_tokens", ["a"], "suppress_tokens must hold token ids"),
        ("blk.1.ffn_up.weight", None, "no tensor blk.1.ffn_up.weight"),
    ],
)
def test_files_that_would_run_wrongly_are_refused(tmp_path, key, value, message):
    assert_refused(tmp_path / "model.gguf", *random_model(), key, value, message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("expert_count", None, "no granitemoe.expert_count"),
        ("expert_count", 8, r"ffn_gate_inp.weight has shape \(6, 64\), .* implies \(8, 64\)"),
        ("expert_used_count", None, "no granitemoe.expert_used_count"),
        ("expert_used_count", 0, "expert_used_count must be one positive integer"),
        ("expert_used_count", 7, "expert_used_count is 7, but there are only 6"),
        ("expert_feed_forward_length", 32, "expert_feed_forward_length is 32, .* needs 96"),
        ("expert_shared_feed_forward_length", None, "no use for .*ffn_down_shexp.weight and 5"),
        ("expert_shared_feed_forward_length", 64, r"ffn_gate_shexp.weight has shape \(32, 64\)"),
        ("expert_gating_func", 3, "unsupported routing: .*expert_gating_func is 3"),
        ("expert_group_count", 2, "no granitemoe.expert_group_used_count"),
        ("swiglu_clamp_exp", 7.0, "no use for the key granitemoe.swiglu_clamp_exp"),
        ("attention.causal", False, "causal is False"),
        ("attention.value_length", 32, "value_length is 32, but the decoder needs 16"),
        ("rope.scaling.finetuned", False, "finetuned is False"),
        ("logit_scale", None, "no granitemoe.logit_scale"),
        ("logit_scale", 0.0, "logit_scale must be one positive number, not 0"),
        ("residual_scale", float("nan"), "residual_scale must be one positive number, not nan"),
        ("embedding_scale", "12", "embedding_scale must be one positive number"),
        ("attention.scale", [0.5, 0.5], "attention.scale must be one positive number"),
    ],
)
def test_granite_settings_that_would_run_wrongly_are_refused(tmp_path, name, value, message):
    model = random_granite(shared=32)
    assert_refused(tmp_path / "model.gguf", *model, f"granitemoe.{name}", value, message)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("ffn_gate_inp.weight", None, "no tensor blk.1.ffn_gate_inp.weight"),
        ("ffn_gate_exps.weight", None, "no tensor blk.1.ffn_gate_exps.weight"),
        ("ffn_up_shexp.weight", None, "no tensor blk.1.ffn_up_shexp.weight"),
        ("ffn_down_exps.weight", (5, 64, 96), r"ffn_down_exps.weight has shape \(5, 64, 96\)"),
        ("ffn_gate_up_exps.weight", (6, 96, 64), r"gate_up_exps.weight .* \(6, 192, 64\)"),
        ("ffn_gate_up_exps.weight", (6, 192, 64), "no use for .*ffn_gate_exps.weight and 1 more"),
        ("ffn_gate_inp.bias", (6,), "no use for the tensor blk.1.ffn_gate_inp.bias"),
        ("ffn_up.weight", (96, 64), "no use for the tensor blk.1.ffn_up.weight"),
    ],
)
def test_expert_tensors_that_would_run_wrongly_are_refused(tmp_path, name, shape, message):
    model, tensor = random_granite(shared=32), shape and np.ones(shape, np.float32)
    assert_refused(tmp_path / "model.gguf", *model, f"blk.1.{name}", tensor, message)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen2", "qwen2.expert_count", 8, "no use for the key qwen2.expert_count"),
        ("qwen3", "blk.1.attn_k_norm.weight", None, "no tensor blk.1.attn_k_norm.weight"),
        ("qwen3", "blk.0.attn_sinks.weight", np.ones(4, np.float32), "no use for .*attn_sinks"),
        ("qwen3moe-yarn", "qwen3moe.rope.freq_base", 1.0, "YaRN needs .*freq_base above 1"),
        ("gpt-oss", "blk.1.attn_sinks.weight", None, "no tensor blk.1.attn_sinks.weight"),
        ("gpt-oss", "blk.0.ffn_gate_inp.bias", None, "no tensor blk.0.ffn_gate_inp.bias"),
        ("gpt-oss", "gpt-oss.attention.sliding_window", None, "no gpt-oss.attention.sliding_w"),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", [True], "1 entries for 2 layers"),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 10.0, "freq_base_swa is 10.0"),
    ],
)
def test_each_architecture_has_its_own_needs(tmp_path, name, key, value, message):
    assert_refused(tmp_path / "model.gguf", *ARCHITECTURES[name](), key, value, message)


def test_a_token_that_is_no_utf8_is_named(tmp_path):
    path = tmp_path / "model.gguf"
    write_model(path, *random_model())
    path.write_bytes(
        path.read_bytes().replace(b"\x02" + bytes(7) + b"hi", b"\x02" + bytes(7) + b"h\xff")
    )
    with pytest.raises(ValueError, match="tokens or merges are damaged"):
        load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="sets its memory cap from /proc")
def test_a_short_run_of_the_fuzzer():
    fuzzer = Path(__file__).parents[1] / "support" / "fuzz_gguf.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, fuzzer, "0", "200"], env=environment)
    assert set(ast.literal_eval(output.decode())) == {"bad file", "bad model", "loaded"}
