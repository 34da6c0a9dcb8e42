import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_llama import random_granite, random_model, reference_logits, write_model

from jaxggml import models
from jaxggml.models import _generate, _prompts
from jaxggml.models._config import read_config
from jaxggml.models._sample import Sampler

TOKENS = np.random.default_rng(1).integers(0, 256, 23).tolist()


def load(path, precision="highest"):
    return models.load(path, precision=precision)[0]


def generate(model, prompt, **options):
    return models.generate(model, [prompt], **options)[0]


@jax.jit
def forward(model, tokens, cache, lengths=None):
    return model(tokens, cache, lengths=lengths)


def nmse(actual, expected):
    return np.sum((np.asarray(actual) - expected) ** 2) / np.sum(expected**2)


def assert_logits_match(path, tensors, metadata, formats):
    expected = reference_logits(write_model(path, tensors, metadata, formats), metadata, TOKENS)
    model = load(path)
    cache, start = model.cache(1, 32), 0
    for length in (8, 3, 1, 8):
        padded = np.array(TOKENS[start : start + length] + [7] * (8 - length), np.int32)
        logits, cache = forward(model, padded[None], cache, np.array([length]))
        start += length
        assert nmse(logits, expected[start - 1]) < 1e-9


def assert_refused(path, tensors, metadata, key, value, message):
    """Sets one tensor or key, or removes it if `value` is None."""
    changed = tensors if key.startswith("blk.") else metadata
    changed[key] = value
    if value is None:
        del changed[key]
    write_model(path, tensors, metadata)
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Q8_0 model, and the function that gives its reference logits."""
    path = tmp_path_factory.mktemp("tiny") / "model.gguf"
    tensors, metadata = random_model(tied=False)
    stored = write_model(path, tensors, metadata, ["Q8_0"])
    return load(path), lambda tokens: reference_logits(stored, metadata, tokens)


@pytest.mark.parametrize(
    ("shape", "settings", "divisors", "formats"),
    [
        pytest.param({"kv_heads": 4, "tied": False}, {}, None, ["Q4_0", "Q8_0"], id="llama-2"),
        pytest.param({}, {"llama.rope.freq_base": 5e5}, np.arange(1, 9), ["Q5_1"], id="llama-3"),
        pytest.param(
            {}, {"llama.attention.layer_norm_rms_epsilon": 0.0}, None, ["Q8_0"], id="no-epsilon"
        ),
        pytest.param(
            {"kv_heads": 1, "head_size": 32, "biases": True},
            {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0},
            None,
            ["F16", "Q8_0", "BF16"],
            id="biases-wide-heads-stretched",
        ),
    ],
)
def test_logits_match_the_reference(tmp_path, shape, settings, divisors, formats):
    tensors, metadata = random_model(**shape)
    metadata |= settings
    if divisors is not None:
        tensors["rope_freqs.weight"] = divisors.astype(np.float32)
    assert_logits_match(tmp_path / "model.gguf", tensors, metadata, formats)


@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        pytest.param({}, ["Q4_0", "Q8_0", "Q5_1"], id="experts"),
        pytest.param({"merged": True, "tied": False}, ["Q8_0", "Q4_1"], id="merged"),
        pytest.param({"shared": 32, "biases": True}, ["Q5_0", "F16", "Q8_0"], id="shared"),
        pytest.param({"merged": True, "shared": 160, "experts": 3}, ["BF16"], id="all-chosen"),
        pytest.param({"experts": 0, "biases": True}, ["Q4_0"], id="dense"),
    ],
)
def test_granites_logits_match_the_reference(tmp_path, shape, formats):
    assert_logits_match(tmp_path / "model.gguf", *random_granite(**shape), formats)


def test_granite_accepts_settings_that_change_nothing():
    _, metadata = random_granite()
    scales = [f"granitemoe.{n}" for n in ("attention.scale", "embedding_scale", "residual_scale")]
    plain = read_config({key: value for key, value in metadata.items() if key not in scales})
    assert (plain.attention_scale, plain.embedding_scale, plain.residual_scale) == (0.25, 1, 1)
    redundant = dict.fromkeys(scales, 0.0) | {
        "granitemoe.vocab_size": 261,
        "granitemoe.attention.value_length": 16,
        "granitemoe.attention.causal": True,
        "granitemoe.expert_feed_forward_length": 96,
        "granitemoe.expert_shared_feed_forward_length": 0,
        "granitemoe.rope.scaling.finetuned": True,
        "granitemoe.rope.scaling.original_context_length": 64,
    }
    assert read_config(metadata | redundant) == plain


@pytest.mark.parametrize("make", [random_model, random_granite])
def test_default_precision_stays_close(tmp_path, make):
    tensors, metadata = make()
    stored = write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    model = load(tmp_path / "model.gguf", precision=None)
    logits, _ = forward(model, np.array([TOKENS]), model.cache(1, 32))
    assert nmse(logits, reference_logits(stored, metadata, TOKENS)[-1]) < 1e-2


def test_greedy_tokens_survive_chunked_prompts_and_a_growing_cache(tiny, monkeypatch):
    monkeypatch.setattr(_prompts, "_MAX_CHUNK", 8)
    monkeypatch.setattr(_prompts, "_MIN_CHUNK", 8)
    monkeypatch.setattr(_generate, "_CACHE_STEP", 1)
    monkeypatch.setattr(_generate, "_HEADROOM", 4)
    model, reference = tiny
    tokens = generate(model, TOKENS, context=60)
    assert len(TOKENS + tokens) == 60
    assert tokens == reference(TOKENS + tokens)[len(TOKENS) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("types", [("Q8_0", "Q4_0"), ("Q5_1", "BF16")], ids="+".join)
def test_a_quantized_cache_rounds_as_ggml_does_and_grows(tmp_path, monkeypatch, types):
    monkeypatch.setattr(_prompts, "_MAX_CHUNK", 8)
    monkeypatch.setattr(_prompts, "_MIN_CHUNK", 8)
    monkeypatch.setattr(_generate, "_CACHE_STEP", 1)
    monkeypatch.setattr(_generate, "_HEADROOM", 1)
    tensors, metadata = random_model(head_size=32, tied=False)
    write_model(tmp_path / "model.gguf", tensors, metadata)
    model = load(tmp_path / "model.gguf")
    tokens = generate(model, TOKENS, context=48, key_type=types[0], value_type=types[1])

    def likeliest(**options):
        logits = reference_logits(tensors, metadata, TOKENS + tokens, **options)
        return logits[len(TOKENS) - 1 : -1].argmax(-1).tolist()

    assert tokens == likeliest(cache_types=types) != likeliest()


def test_the_default_cache_type_follows_the_precision(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model())
    for precision, dtype in [(None, np.float16), ("highest", np.float32)]:
        keys, values = load(tmp_path / "model.gguf", precision).cache(1, 8, value_type="bf16")[0][0]
        assert (keys.dtype, values.dtype) == (dtype, jnp.bfloat16)


def test_a_stop_token_ends_the_output_unseen(tiny):
    model, _ = tiny
    tokens = generate(model, TOKENS, context=40)
    stopped = generate(model, TOKENS, context=40, stop_tokens={tokens[5]})
    assert stopped == tokens[: tokens.index(tokens[5])]


def test_the_seed_decides_the_samples(tiny):
    model, _ = tiny
    first, again, other = (
        generate(model, TOKENS, context=40, temperature=1.0, seed=seed)
        for seed in (2**32 - 1, 2**32 - 1, 0)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "weights"),
    [(1.0, [60, 30, 9, 0]), (0.5, [60**2, 30**2, 9**2, 0]), (1e-300, [1, 0, 0, 0])],
)
def test_samples_follow_the_temperature_and_skip_unlikely_tokens(temperature, weights):
    logits = jnp.tile(jnp.log(jnp.array([60.0, 30.0, 9.0, 2.5])), (20000, 1))
    sampler = Sampler.create(20000, temperature=temperature, top_k=0, top_p=1, min_p=0.05, seed=0)
    tokens = sampler(logits, jnp.arange(20000))
    shares = np.bincount(np.asarray(tokens), minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.012)


def test_the_cache_is_donated(tiny):
    model, _ = tiny
    cache = model.cache(1, 40)
    sampler = Sampler.create(1, temperature=0, top_k=0, top_p=1, min_p=0, seed=0)
    _generate._decode(model, sampler, jnp.array([[1]]), None, cache)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(cache))


def test_damaged_weights_are_an_error(tiny):
    model, _ = tiny
    damaged = model._replace(output_norm=model.output_norm.at[3].set(jnp.nan))
    with pytest.raises(ValueError, match="not finite"):
        generate(damaged, TOKENS, context=40)


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), (TOKENS, "23 tokens .* context of 23 tokens")]
)
def test_unusable_prompts_are_named(tiny, prompt, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny[0], prompt, context=23)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "architecture 'mamba'"),
        ("llama.expert_count", 8, "mixture of experts"),
        ("llama.rope.scaling.type", "yarn", "RoPE scaling 'yarn'"),
        ("llama.rope.scaling.attn_factor", 1.5, "attn_factor is 1.5"),
        ("llama.rope.dimension_count", 8, "RoPE over 8 of a head's 16"),
        ("llama.attention.head_count_kv", 3, "4 attention heads cannot share 3"),
        ("llama.attention.head_count", 0, "head_count must be one positive integer"),
        ("llama.feed_forward_length", [96, 96], "feed_forward_length must be one positive"),
        ("llama.feed_forward_length", 128, r"ffn_gate.weight has shape \(96, 64\)"),
        ("llama.context_length", None, "no llama.context_length"),
        ("llama.block_count", 1, "no use for the tensor blk.1.attn_k.weight and 8 more"),
        ("blk.1.attn_q_norm.weight", np.ones(16, np.float32), "no use for .*attn_q_norm.weight$"),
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
        ("expert_gating_func", 2, "no use for the key granitemoe.expert_gating_func$"),
        ("attention.sliding_window", 16, "no use for the key granitemoe.attention.sliding_window"),
        ("attention.causal", False, "causal is False"),
        ("attention.value_length", 32, "value_length is 32, but the decoder needs 16"),
        ("vocab_size", 300, "vocab_size is 300, but the decoder needs 261"),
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
