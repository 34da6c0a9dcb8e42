"""`jaxggml quantize` on Hugging Face checkpoints, which are made from tiny GGUF models."""

import inspect
import json
import re

import gguf
import granite_checkpoint
import numpy as np
import pytest
import safetensors.numpy
import tiny_architectures as tiny
from command import assert_fails, invoke, result
from model_cases import attentions, structure
from numpy.testing import assert_array_equal
from tiny_llama import CHECKPOINT_NAMES, CHECKPOINT_SIZES, random_granite, random_model

import jaxggml as jg
from jaxggml._quantizer.checkpoint import read_checkpoint
from jaxggml.models._text.bpe import build
from jaxggml.models._text.tokenizer import Tokenizer

ROUTERS = {
    "mixtral": "block_sparse_moe.gate",
    "qwen3_moe": "mlp.gate",
    "granitemoeshared": "block_sparse_moe.router.layer",
    "gpt_oss": "mlp.router",
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
SCALES = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.375,
    "residual_multiplier": 0.625,
    "logits_scaling": 0.5,
}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
MODELS = {
    "llama": (random_model, {}),
    "mixtral": (tiny.mixtral, EXPERTS | {"rope_theta": 1e4}),
    "qwen2": (tiny.qwen2, {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}),
    "qwen3": (tiny.qwen3, {"head_dim": 32}),
    "qwen3_moe": (
        tiny.qwen3moe,
        {"head_dim": 32, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True},
    ),
    "granite": (lambda: random_granite(experts=0), SCALES),
    "granitemoeshared": (
        lambda: random_granite(shared=32),
        SCALES | EXPERTS | {"shared_intermediate_size": 32},
    ),
    "gpt_oss": (
        tiny.gpt_oss,
        EXPERTS
        | {"head_dim": 32, "sliding_window": 6, "max_position_embeddings": 2048}
        | {"rope_theta": 1000, "rope_scaling": YARN},
    ),
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}


def expert_tensors(kind, layer, gate, up, down, ending):
    if kind == "granitemoeshared":
        stem = f"{layer}.{'block_sparse_moe' if gate.ndim == 3 else 'shared_mlp'}"
        both = np.concatenate([gate, up], -2)
        return {f"{stem}.input_linear.weight": both, f"{stem}.output_linear.weight": down}
    if kind == "gpt_oss":
        both = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
        parts = {"gate_up": both, "down": down}
        if ending == "bias":
            return {f"{layer}.mlp.experts.{name}_proj_bias": t for name, t in parts.items()}
        return {f"{layer}.mlp.experts.{name}_proj": t.mT for name, t in parts.items()}
    stem, names = {
        "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
        "qwen3_moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
    }[kind]
    return {
        f"{layer}.{stem}.experts.{i}.{name}.weight": matrix
        for name, stack in zip(names, (gate, up, down), strict=True)
        for i, matrix in enumerate(stack)
    }


def original_tensors(kind, tensors):
    originals, names = {}, CHECKPOINT_NAMES | {"ffn_gate_inp": ROUTERS.get(kind)}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"blk\.(\d)\.ffn_(\w+)_(?:exps|shexp)\.(\w+)", name):
            three = (tensors[name.replace(match[2], part)] for part in ("gate", "up", "down"))
            originals |= expert_tensors(kind, f"model.layers.{match[1]}", *three, match[3])
            continue
        if re.search(r"attn_[qk]\.", name) and not kind.startswith(("qwen", "gpt")):
            heads = tensor.reshape(-1, 16, 64)
            tensor = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(tensor.shape)
        original = ".".join(names.get(part, part) for part in ["model", *name.split(".")])
        original = original.replace("model.output", "lm_head").replace("sinks.weight", "sinks")
        originals[original] = tensor
    return originals


def write_checkpoint(folder, kind="llama", settings=(), tokenizer=(), edit=dict, files=()):
    """In two shards. Returns the tensors and metadata that it should become."""
    make, own = MODELS[kind]
    tensors, metadata = make()
    originals = edit(original_tensors(kind, tensors))
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(originals)}
    for file in set(shards.values()):
        shard = {n: np.ascontiguousarray(t) for n, t in originals.items() if shards[n] == file}
        safetensors.numpy.save_file(shard, folder / file)
    tokens = metadata["tokenizer.ggml.tokens"]
    documents = {
        "model.safetensors.index": {"weight_map": shards},
        "config": {"model_type": kind, "eos_token_id": 258}
        | CHECKPOINT_SIZES
        | own
        | dict(settings),
        "tokenizer": {
            "model": {"vocab": {t: i for i, t in enumerate(tokens[:257])}, "merges": [["h", "i"]]},
            "added_tokens": [
                {"id": i, "content": tokens[i], "special": i < 259} for i in (257, 258, 259)
            ],
            "pre_tokenizer": BYTE_LEVEL,
        }
        | dict(tokenizer),
    }
    for name, document in (documents | dict(files)).items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return tensors, metadata


def convert(folder, name="F32"):
    result("quantize", folder, folder / "out.gguf", name)
    return jg.open_gguf(folder / "out.gguf")


def assert_refused(folder, message):
    assert_fails(invoke("quantize", folder, folder / "out.gguf", "F16"), 1, message)


@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_becomes_its_gguf_model(tmp_path, kind):
    tensors, metadata = write_checkpoint(tmp_path, kind)
    file = convert(tmp_path)
    assert structure(file, file.metadata) == structure(tensors, metadata)
    assert set(file) == set(tensors)
    for name, tensor in tensors.items():
        assert_array_equal(file[name], tensor, name)
    assert Tokenizer(file.metadata).encode("<|im_start|>hi!", special=True) == [259, 256, ord("!")]
    assert list(file.metadata["tokenizer.ggml.token_type"][256:]) == [1, 3, 3, 3, 5]


def test_mxfp4_experts_keep_their_values(tmp_path):
    rng, levels = np.random.default_rng(0), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes, exponents = rng.integers(0, 16, (6, 192, 2, 32)), rng.integers(120, 130, (6, 192, 2))
    stem = "model.layers.0.mlp.experts.gate_up_proj"

    def edit(tensors):
        del tensors[stem]
        blocks = np.uint8(codes[..., 0::2] + 16 * codes[..., 1::2])
        return tensors | {f"{stem}_blocks": blocks, f"{stem}_scales": np.uint8(exponents)}

    write_checkpoint(
        tmp_path, "gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, edit=edit
    )
    up = convert(tmp_path, "Q8_0")["blk.0.ffn_up_exps.weight"]
    values = np.concatenate([levels, -levels])[codes] * 2.0 ** (exponents[..., None] - 127)
    assert up.qtype is jg.QType.MXFP4
    assert_array_equal(up.dequantize(), values.reshape(6, 192, 64)[:, 1::2])


def test_llama_3_slows_its_long_wavelengths(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    write_checkpoint(
        tmp_path, settings={"rope_scaling": rope | {"original_max_position_embeddings": 128}}
    )
    share = (128 / (2 * np.pi * 10) - 1) / 3  # The third pair's wavelength is 20π.
    expected = [1, 1, 1 / ((1 - share) / 8 + share), 8, 8, 8, 8, 8]
    np.testing.assert_allclose(convert(tmp_path)["rope_freqs.weight"], expected, rtol=1e-6)


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT4 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}*{_SMALL}+{_CONTRACTION}?|"
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}+{_SMALL}*{_CONTRACTION}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)


@pytest.mark.parametrize(
    ("name", "pattern", "whole_words"),
    [("llama-bpe", _GPT4 % "{1,3}", True), ("qwen2", _GPT4 % "", False), ("gpt-4o", _GPT4O, True)],
    ids=["llama", "qwen", "gpt-oss"],
)
def test_the_pre_tokenizer_is_recognized(tmp_path, name, pattern, whole_words):
    split = {"type": "Split", "pattern": {"Regex": pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"}}
    steps = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}
    model = {"vocab": {"a": 0}, "merges": [], "ignore_merges": whole_words}
    write_checkpoint(tmp_path, tokenizer={"pre_tokenizer": steps, "model": model})
    assert convert(tmp_path).metadata["tokenizer.ggml.pre"] == name


def test_sentencepiece_merges_become_scores(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["\u2581", "a", "b", "ab", "ba"]
    table = {"model.embed_tokens.weight": np.ones((len(tokens), 64), np.float32)}
    model = {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": ["b a", "a b"]}
    tokenizer = {
        "model": model | {"byte_fallback": True},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
    }
    settings = {"vocab_size": len(tokens), "eos_token_id": 2}
    write_checkpoint(tmp_path, "llama", settings, tokenizer, lambda tensors: tensors | table)
    assert Tokenizer(convert(tmp_path).metadata).encode("aba!") == [259, 260, 263, 3 + ord("!")]
    assert Tokenizer(convert(tmp_path).metadata).encode("a</s>a", special=True) == [
        259,
        260,
        2,
        260,
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"model_type": "bert"}}, "unsupported model_type 'bert'"),
        ({"settings": {"quantization_config": {"quant_method": "awq"}}}, "quantized with awq"),
        ({"settings": {"hidden_act": "gelu"}}, "hidden_act is 'gelu'"),
        ({"settings": {"rope_scaling": {"type": "dynamic"}}}, "RoPE scaling 'dynamic'"),
        ({"settings": {"rope_scaling": {"type": "yarn"}}}, "lacks 'factor'"),
        ({"settings": {"num_hidden_layers": 3}}, "no tensor blk.2."),
        ({"settings": {"intermediate_size": 32}}, "the metadata implies (32, 64)"),
        ({"settings": {"vocab_size": 200}}, "vocab_size is 200"),
        ({"settings": {"vocab_size": "261"}}, "vocab_size must be one positive integer, not '261'"),
        ({"settings": {"vocab_size": 261.0}}, "vocab_size must be one positive integer, not 261.0"),
        ({"settings": {"num_hidden_layers": 2.0}}, "num_hidden_layers is 2.0, not an integer"),
        ({"settings": {"num_attention_heads": "4"}}, "num_attention_heads is '4', not an integer"),
        ({"settings": {"rope_scaling": 4}}, "has a value of a wrong type"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}}, "unsupported pre-tokenizer"),
        ({"edit": lambda tensors: tensors | {"extra": np.ones(2, "f4")}}, "the tensor extra"),
        ({"edit": lambda tensors: tensors | {"extra": np.ones(2, "i4")}}, "has the type I32"),
        ({"edit": lambda tensors: tensors | {"lm_head.bias": np.ones(261, "f4")}}, "output.bias"),
        ({"edit": lambda tensors: tensors | {"norm.weight": np.ones(64, "f4")}}, "two tensors for"),
        ({"kind": "mixtral", "settings": {"num_local_experts": 5}}, "implies (5, 64)"),
        ({"settings": {"tie_word_embeddings": False}}, "has no lm_head.weight"),
        ({"settings": {"attention_bias": True}}, "implies the tensor blk.0.attn_k.bias"),
        ({"settings": {"new_trick": 2}}, "config.json: new_trick is 2"),
        ({"settings": {"sliding_window": 8}}, "sliding_window is 8"),
        ({"settings": {"auto_map": {"AutoModel": "own.Model"}}}, "a definition of its own"),
        (
            {"settings": {"rope_scaling": YARN | {"new_trick": 2}}},
            "rope_scaling in config.json: new",
        ),
        ({"kind": "gpt_oss", "settings": {"swiglu_limit": 9}}, "swiglu_limit is 9"),
        ({"files": {"adapter_config": {}}}, "adapter_config.json: merge the adapter"),
        ({"files": {"generation_config": {"bad_words_ids": [[1]]}}}, "bad_words_ids is [[1]]"),
        ({"files": {"generation_config": {"num_beams": 4}}}, "num_beams is 4"),
        ({"files": {"tokenizer_config": {"add_prefix_space": True}}}, "add_prefix_space is True"),
        ({"files": {"tokenizer_config": {"do_lower_case": True}}}, "do_lower_case is True"),
        ({"tokenizer": {"normalizer": {"type": "NFKC"}}}, "normalizer is {'type': 'NFKC'}"),
        ({"tokenizer": {"post_processor": {"type": "RobertaProcessing"}}}, "post_processor is"),
        (
            {"tokenizer": {"added_tokens": [{"id": 257, "content": "<a>", "rstrip": True}]}},
            "rstrip is",
        ),
        ({"tokenizer": {"model": {"vocab": {}, "merges": [], "dropout": 0.1}}}, "dropout is 0.1"),
        (
            {
                "tokenizer": {
                    "model": {"vocab": {"a": 0, "aa": 1}, "merges": [], "ignore_merges": True}
                }
            },
            "ignore_merges is True",
        ),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path, **changes)
    assert_refused(tmp_path, message)


def test_damaged_files_and_overwriting_are_refused(tmp_path):
    write_checkpoint(tmp_path)
    shard, out = tmp_path / "0.safetensors", tmp_path / "out.gguf"
    assert_fails(invoke("quantize", tmp_path, shard, "F16"), 1, "it is one of the inputs")
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_fails(invoke("quantize", tmp_path, out, "F16"), 1, "0.safetensors")


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    "name", ["config", "generation_config", "tokenizer", "tokenizer_config", "chat_template"]
)
@pytest.mark.parametrize(("data", "cause"), [(b"{", "Expecting"), (LFS_POINTER, "it is a Git LFS")])
def test_a_file_that_is_not_json_is_named(tmp_path, name, data, cause):
    write_checkpoint(tmp_path)
    (tmp_path / f"{name}.json").write_bytes(data)
    assert_refused(tmp_path, f"/{name}.json is not JSON: {cause}")


def test_a_pointer_in_place_of_the_weights_is_named(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "1.safetensors").write_bytes(LFS_POINTER)
    assert_refused(tmp_path, "1.safetensors is not a safetensors file: it is a Git LFS pointer")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_have_a_byte_order_mark(tmp_path, encoding):
    write_checkpoint(tmp_path)
    expected = list(convert(tmp_path).metadata)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    assert list(convert(tmp_path).metadata) == expected


def test_a_chat_template_that_was_saved_on_windows(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    (tmp_path / "chat_template.jinja").write_text("café\n", "utf-8-sig", newline="\r\n")
    assert convert(tmp_path).metadata["tokenizer.chat_template"] == "café\n"
    (tmp_path / "chat_template.jinja").write_text("café\n", "cp1252")
    assert_refused(tmp_path, "chat_template.jinja is not UTF-8")


@pytest.mark.parametrize("options", [None, {"chat_template": "old"}])
def test_templates_in_files_of_their_own_win(tmp_path, options):
    write_checkpoint(tmp_path, files={"tokenizer_config": options} if options else {})
    (tmp_path / "chat_template.jinja").write_text("new")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    metadata = convert(tmp_path).metadata
    assert [metadata[f"tokenizer.chat_template{n}"] for n in ("", ".tool_use")] == ["new", "tools"]


def test_gpt_oss_has_its_own_yarn_by_default(tmp_path):
    settings = {"rope_scaling": None, "rope_theta": 150000}
    write_checkpoint(tmp_path, "gpt_oss", settings)
    metadata = (file := convert(tmp_path)).metadata
    assert metadata["gpt-oss.rope.scaling.yarn_truncate"] is False
    # Its real heads are twice as long, and have a ramp from 8.09 to 17.40.
    assert attentions(file, metadata)[0].rope.ramp == pytest.approx(
        (8.09 / 2, 17.40 / 2), abs=0.005
    )


@pytest.mark.parametrize(
    ("kind", "settings", "windows"),
    [
        ("llama", {"model_type": "mistral", "sliding_window": 8}, (8, 8)),
        ("llama", {"model_type": "mistral"}, (4096, 4096)),
        ("llama", {"model_type": "mistral", "sliding_window": None}, (None, None)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 1}, (None, None)),
        (
            "qwen2",
            {"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True},
            (None, 8),
        ),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, (None, 6)),
    ],
)
def test_windows_carry_over(tmp_path, kind, settings, windows):
    write_checkpoint(tmp_path, kind, settings)
    file = convert(tmp_path)
    assert tuple(layer.window for layer in attentions(file, file.metadata)) == windows


@pytest.mark.parametrize("factor", [1, 2])
def test_a_head_is_tied_only_if_it_equals_the_embeddings(tmp_path, factor):
    def edit(tensors):
        return tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}

    tensors, _ = write_checkpoint(tmp_path, settings={"tie_word_embeddings": True}, edit=edit)
    file = convert(tmp_path)
    assert ("output.weight" in file) == (factor == 2)
    head = file.get("output.weight", file["token_embd.weight"])
    assert_array_equal(head, factor * tensors["token_embd.weight"])


def test_a_single_file_is_newer_than_shards_beside_it(tmp_path):
    tensors, _ = write_checkpoint(tmp_path)
    doubled = {name: 2 * t for name, t in original_tensors("llama", tensors).items()}
    safetensors.numpy.save_file(doubled, tmp_path / "model.safetensors")
    assert_array_equal(convert(tmp_path)["output_norm.weight"], 2 * tensors["output_norm.weight"])


def test_experts_may_be_saved_as_one_tensor(tmp_path):
    def fused(tensors):
        for stem in (f"model.layers.{i}.mlp.experts" for i in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{stem}.{i}.{part}_proj.weight") for i in range(6)])
                for part in ("gate", "up", "down")
            )
            tensors |= {
                f"{stem}.gate_up_proj": np.concatenate([gate, up], 1),
                f"{stem}.down_proj": down,
            }
        return tensors

    tensors, _ = write_checkpoint(tmp_path, "qwen3_moe", edit=fused)
    file = convert(tmp_path)
    for name, tensor in tensors.items():
        assert_array_equal(file[name], tensor, name)


@pytest.mark.parametrize("ends", [[256, 257], [1, 2, 3, 4, 256]])
def test_how_to_generate_carries_over(tmp_path, ends):
    generation = {"eos_token_id": ends, "suppress_tokens": [7], "temperature": 0.5, "top_k": 20}
    generation |= {"do_sample": True, "max_new_tokens": 9, "num_beams": 1}
    write_checkpoint(tmp_path, files={"generation_config": generation})
    metadata = (file := convert(tmp_path)).metadata
    assert Tokenizer(metadata).end_ids == {258, *ends}
    assert structure(file, metadata)[2] == (7,)
    assert (metadata["general.sampling.temp"], metadata["general.sampling.top_k"]) == (0.5, 20)


def test_the_tokenizers_other_files_add_and_name_tokens(tmp_path):
    added = {"260": {"content": "<tool>", "special": False, "lstrip": False}}
    options = {"added_tokens_decoder": added, "pad_token": {"content": "hi"}, "model_max_length": 9}
    framing = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [257]}},
    }
    tokenizer = {"post_processor": framing, "normalizer": {"type": "NFC"}}
    write_checkpoint(tmp_path, tokenizer=tokenizer, files={"tokenizer_config": options})
    metadata = convert(tmp_path).metadata
    assert Tokenizer(metadata).encode("<tool>e\u0301", special=True) == [257, 260, *"é".encode()]
    assert metadata["tokenizer.ggml.padding_token_id"] == 256


def test_notes_in_the_config_change_nothing(tmp_path):
    notes = {
        "_name_or_path": "a",
        "unsloth_fixed": True,
        "torch_dtype": "bfloat16",
        "unknown": None,
    }
    notes |= {"transformers.js_config": {"a": 1}, "rope_interleaved": False, "pretraining_tp": 2}
    expected = structure(*write_checkpoint(tmp_path, settings=notes))
    file = convert(tmp_path)
    assert structure(file, file.metadata) == expected


@pytest.mark.slow
def test_granite_becomes_what_llama_cpp_converts_it_to(tmp_path):
    granite_checkpoint.write_granite(tmp_path / "theirs.gguf")
    result(
        "quantize", granite_checkpoint.fetch("config.json").parent, tmp_path / "ours.gguf", "BF16"
    )
    ours, theirs = (gguf.GGUFReader(tmp_path / f"{who}.gguf") for who in ("ours", "theirs"))
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    for tensor in theirs.tensors:
        assert np.array_equal(tensors.pop(tensor.name), tensor.data), tensor.name
    assert not tensors
    for key, field in theirs.fields.items():
        # llama.cpp says "refact", which splits digits. Granite's tokenizer.json does not.
        if not key.startswith("GGUF.") and key != "tokenizer.ggml.pre":
            assert ours.fields[key].contents() == field.contents(), key


@pytest.mark.slow
def test_granite_keeps_the_tokens_of_its_own_tokenizer():
    file = granite_checkpoint.fetch("tokenizer.json")
    own = json.loads(file.read_bytes())
    metadata = read_checkpoint(file.parent)[0]
    text = inspect.getsource(json.decoder) + "rows:\n    1 and   22"
    expected = build(own).encode(text).ids
    assert Tokenizer(metadata).encode(text) == expected
    assert Tokenizer(metadata | {"tokenizer.ggml.pre": "refact"}).encode(text) != expected


@pytest.mark.slow
def test_granites_tool_call_goes_back_into_the_chat():
    tokenizer = Tokenizer(read_checkpoint(granite_checkpoint.fetch("config.json").parent)[0])
    ask, reply = (
        {"role": "user", "content": "Hi"},
        tokenizer.encode("<|tool_call|>[]", special=True),
    )
    asking, text = tokenizer.encode_chat([ask]), tokenizer.decode(reply, special=True)
    again = tokenizer.encode_chat([ask, {"role": "assistant", "content": text}, ask])
    assert reply[0] == 49154
    assert again[: len(asking + reply)] == asking + reply
