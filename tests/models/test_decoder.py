"""The decoder against a float64 NumPy one, and its rules for batches, padding and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from limits import LIMIT_FOR, MODEL_LIMIT
from model_cases import forward, nmse
from tiny_architectures import ARCHITECTURES, BLOCKS, YARN, gpt_oss, mixtral, qwen2, qwen3
from tiny_llama import random_granite, random_model, reference_logits, write_model

from jaxggml import models
from jaxggml.testing import assert_nmse

ROWS = np.random.default_rng(1).integers(0, 256, (3, 23))
TOKENS = ROWS[0]


def build(folder, tensors, metadata, formats=("Q8_0",), precision="highest", dtype=None):
    """The model in a new file, and the function that gives its reference logits."""
    stored = write_model(folder / "model.gguf", tensors, metadata, formats)
    model, _ = models.load(folder / "model.gguf", precision=precision, dtype=dtype)
    return model, lambda tokens, **options: reference_logits(stored, metadata, tokens, **options)


def assert_logits_match(model, reference):
    expected, cache, start = reference(TOKENS), model.cache(1, 32), 0
    for length in (8, 3, 1, 8):
        padded = np.pad(TOKENS[start : start + length], (0, 8 - length), constant_values=7)
        logits, cache = forward(model, padded[None], cache, np.array([length]), all_logits=True)
        assert_nmse(logits[0, :length], expected[start : start + length], MODEL_LIMIT["highest"])
        start += length


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """gpt-oss, because it has the most that depends on positions and padding."""
    return build(tmp_path_factory.mktemp("tiny"), *gpt_oss())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_matches_the_reference(tmp_path, name):
    assert_logits_match(*build(tmp_path, *ARCHITECTURES[name](), ["Q8_0", "Q5_1", "MXFP4"]))


@pytest.mark.parametrize(
    ("shape", "settings", "formats"),
    [
        pytest.param({"kv_heads": 4, "tied": False}, {}, ["Q4_0", "Q8_0"], id="llama-2"),
        pytest.param({}, {"attention.layer_norm_rms_epsilon": 0.0}, ["Q8_0"], id="no-epsilon"),
        pytest.param(
            {"kv_heads": 1, "head_size": 32, "biases": True},
            {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
            ["F16", "Q8_0", "BF16"],
            id="biases-wide-heads-stretched",
        ),
        pytest.param(
            {},
            YARN | {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 0.01},
            ["Q8_0"],
            id="yarn-betas",
        ),
    ],
)
def test_llamas_variants_match_the_reference(tmp_path, shape, settings, formats):
    tensors, metadata = random_model(**shape)
    metadata |= {f"llama.{key}": value for key, value in settings.items()}
    assert_logits_match(*build(tmp_path, tensors, metadata, formats))


@pytest.mark.parametrize(
    "settings",
    [
        {"attention.sliding_window": 5, "final_logit_softcapping": 2.0, "attention.scale": 0.5},
        {"expert_weights_scale": 2.5, "expert_weights_norm": False, "attn_logit_softcapping": 1.0},
        {"embedding_scale": 3.0, "residual_scale": 0.5},
    ],
    ids=["window", "routing", "scales"],
)
def test_keys_apply_also_where_llama_cpp_ignores_them(tmp_path, settings):
    tensors, metadata = mixtral()
    metadata |= {f"llama.{key}": value for key, value in settings.items()}
    assert_logits_match(*build(tmp_path, tensors, metadata))


@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        pytest.param({"merged": True, "tied": False}, ["Q8_0", "Q4_1"], id="merged"),
        pytest.param({"merged": True, "shared": 160, "experts": 3}, ["BF16"], id="all-chosen"),
    ],
)
def test_granites_variants_match_the_reference(tmp_path, shape, formats):
    assert_logits_match(*build(tmp_path, *random_granite(**shape), formats))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(random_model, None), (random_granite, None), (qwen3, "bfloat16"), (gpt_oss, jnp.float16)],
)
def test_default_precision_stays_close(tmp_path, make, dtype):
    model, reference = build(tmp_path, *make(), precision=None, dtype=dtype)
    logits, _ = forward(model, TOKENS[None], model.cache(1, 32))
    assert logits.dtype == jnp.float32
    assert_nmse(logits[0], reference(TOKENS)[-1], MODEL_LIMIT[None])


@pytest.mark.parametrize("make", [random_model, random_granite, qwen3, gpt_oss])
def test_a_long_prompt_and_the_token_after_it_stay_close(tmp_path, make):
    """On CUDA, these take other kernels than a short prompt does."""
    model, reference = build(tmp_path, *make(), precision=None)
    tokens = np.random.default_rng(2).integers(0, 256, 201)
    every, cache = forward(model, tokens[None, :200], model.cache(1, 256), all_logits=True)
    last, _ = forward(model, tokens[None, 200:], cache)
    limit = LIMIT_FOR["experts over a long prompt"] if make is random_granite else MODEL_LIMIT[None]
    assert_nmse(np.concatenate([every[0], last]), reference(tokens), limit)


def test_adapters_act_as_if_they_were_added_to_the_weights(tmp_path):
    tensors, metadata = random_model()
    model, _ = build(tmp_path, tensors, metadata, ["F32"])
    shapes, rng, adapters = model.adapter_shapes(), np.random.default_rng(3), {}
    for name in ("blk.0.attn_k", "blk.0.attn_output", "blk.1.attn_q", "blk.1.attn_v"):
        rows, columns = shapes[name]
        adapters[name] = down, up = rng.normal(0, 0.2, (3, columns)), rng.normal(0, 0.2, (rows, 3))
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + up @ down
    assert_logits_match(
        model.with_adapters(adapters), lambda tokens: reference_logits(tensors, metadata, tokens)
    )
    with pytest.raises(ValueError, match=r"'blk\.2\.attn_q' takes no adapter"):
        model.with_adapters({"blk.2.attn_q": (down, up)})
    with pytest.raises(
        ValueError, match=r"must be \[rank, 64\] and \[64, rank\], got \(3, 64\) and"
    ):
        model.with_adapters({"blk.0.attn_q": (down, up)})


def test_a_second_adapter_adds_to_the_first(tmp_path):
    tensors, metadata = random_model()
    model, _ = build(tmp_path, tensors, metadata, ["F32"])
    rng, name = np.random.default_rng(3), "blk.0.attn_k"
    rows, columns = model.adapter_shapes()[name]
    for rank in (3, 2):
        down, up = rng.normal(0, 0.2, (rank, columns)), rng.normal(0, 0.2, (rows, rank))
        model = model.with_adapters({name: (down, up)})
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + up @ down
    assert_logits_match(model, lambda tokens: reference_logits(tensors, metadata, tokens))


def test_the_activations_type_is_used(tmp_path):
    model, reference = build(tmp_path, *qwen2(), dtype="bfloat16")
    logits, _ = forward(model, TOKENS[None], model.cache(1, 32))
    assert 1e-6 < nmse(logits, reference(TOKENS)[-1]) < MODEL_LIMIT[None]


def test_ragged_chunks_in_a_batch_give_what_each_sequence_does_alone_and_whole(tiny):
    model, _ = tiny
    alone = [forward(model, row[None], model.cache(1, 23), all_logits=True)[0][0] for row in ROWS]
    cache, starts = model.cache(3, 23), np.zeros(3, int)
    for lengths in np.array([[8, 1, 0], [8, 5, 3], [0, 8, 8], [7, 0, 2]]):
        tokens = np.full((3, 8), -5)  # Padding need not be in the vocabulary, nor fit the cache.
        for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            tokens[i, :length] = ROWS[i, start : start + length]
        every, _ = forward(model, tokens, cache, lengths, all_logits=True)
        last, cache = forward(model, tokens, cache, lengths)
        for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            expected = np.pad(alone[i][start : start + length], ((0, 8 - length), (0, 0)))
            np.testing.assert_allclose(every[i], expected, atol=2e-4)
            np.testing.assert_allclose(last[i], expected[max(length - 1, 0)], atol=2e-4)
        starts += lengths
        np.testing.assert_array_equal(cache.lengths, starts)
    for entries in jax.tree.leaves(cache.layers):
        written = np.asarray(entries).any(axis=(2, 3))
        np.testing.assert_array_equal(written, np.arange(23) < starts[:, None])


@pytest.mark.parametrize(
    ("start", "token", "length", "first_nan"),
    [
        pytest.param(18, 0, 8, 5, id="overflow"),
        pytest.param(23, 0, 8, 0, id="full"),
        pytest.param(2**31 - 2, 0, 8, 0, id="wrapping-start"),
        pytest.param(-3, 0, 8, 0, id="negative-start"),
        pytest.param(0, 261, 8, 2, id="large-token"),
        pytest.param(0, -1, 8, 2, id="negative-token"),
        pytest.param(0, 0, 9, 0, id="long"),
        pytest.param(0, 0, -1, 0, id="negative-length"),
    ],
)
def test_what_jit_cannot_raise_is_nan_in_that_sequence_alone(tiny, start, token, length, first_nan):
    model, _ = tiny
    cache = model.cache(3, 23)._replace(lengths=jnp.array([0, start, 0], jnp.int32))
    tokens, lengths = ROWS[:, :8].copy(), np.array([8, length, 8])
    tokens[1, 2] = token
    expected = np.zeros((3, 8, 261), bool)
    expected[1, first_nan:] = True
    every, last = (forward(model, tokens, cache, lengths, all_logits=a)[0] for a in (True, False))
    np.testing.assert_array_equal(np.isnan(every), expected)
    np.testing.assert_array_equal(np.isnan(last), expected[:, -1])


def test_a_negative_length_does_not_count_its_way_into_the_cache(tiny):
    model, _ = tiny
    cache = model.cache(1, 23)._replace(lengths=jnp.array([-3], jnp.int32))
    for _ in range(2):
        logits, cache = forward(model, TOKENS[None, :8], cache)
        assert np.isnan(logits).all()


@pytest.mark.parametrize("x64", [False, True])
def test_wide_integers_do_not_wrap_into_range(tmp_path, x64):
    model, _ = build(tmp_path, *random_model())
    tokens, lengths = np.array([[0], [2**32], [-(2**32)], [0]]), np.array([1, 1, 1, 2**32 + 1])
    with jax.enable_x64(x64):
        # Without x64, `jit` would narrow its arguments before the model sees them.
        call = forward if x64 else type(model).__call__
        logits, _ = call(model, tokens, model.cache(4, 8), lengths=lengths)
    assert np.isnan(logits).all(axis=1).tolist() == [False, True, True, True]


def test_an_fp8_cache_takes_the_files_scales_and_no_other_does(tmp_path):
    tensors, metadata = qwen3()
    for block, scale in zip(BLOCKS, (0.003, 0.005), strict=True):  # Small enough to saturate.
        tensors[f"{block}.attn_k.k_scale"] = np.float32([scale])
        tensors[f"{block}.attn_v.v_scale"] = np.float32([scale * 1.5])
    model, reference = build(tmp_path, tensors, metadata)
    for types in [("F8_E4M3", "F8_E4M3"), ("Q8_0", None)]:
        cache = model.cache(1, 23, key_type=types[0], value_type=types[1])
        logits, _ = forward(model, TOKENS[None], cache, all_logits=True)
        assert_nmse(logits[0], reference(TOKENS, cache_types=types), LIMIT_FOR["a quantized cache"])
    assert cache.layers[0].keys.scale is None
    assert nmse(logits[0], reference(TOKENS, cache_types=("F8_E4M3", "F8_E4M3"))) > 1e-2


def test_the_default_cache_type_follows_the_precision(tmp_path):
    for precision, dtype in [(None, np.float16), ("highest", np.float32)]:
        model, _ = build(tmp_path, *random_model(), precision=precision)
        keys, values = model.cache(1, 8, value_type="bf16").layers[0]
        assert (keys.dtype, values.dtype) == (dtype, jnp.bfloat16)


@pytest.mark.parametrize(
    ("tokens", "lengths", "error", "message"),
    [
        ([1, 2], None, ValueError, r"tokens must be \[B, T\].* got \(2,\)"),
        ([[1]], None, ValueError, r"the cache's B of 2 .* got \(1, 1\)"),
        (np.zeros((2, 0), int), None, ValueError, "a T of at least 1"),
        (np.zeros((2, 9), int), None, ValueError, "9 tokens do not fit a cache of 8"),
        ([[1.0], [2.0]], None, TypeError, "tokens must be integers, not float32"),
        ([[1], [2]], [1], ValueError, r"lengths must be \[2\], got \(1,\)"),
        ([[1], [2]], [True, False], TypeError, "lengths must be integers, not bool"),
    ],
)
def test_bad_calls_are_named(tiny, tokens, lengths, error, message):
    model, _ = tiny
    with pytest.raises(error, match=message):
        model(tokens, model.cache(2, 8), lengths=lengths)


def test_bad_caches_are_named(tiny):
    model, _ = tiny
    with pytest.raises(ValueError, match="length must be at least 1, not 0"):
        model.cache(1, 0)
    with pytest.raises(ValueError, match="a cache cannot be MXFP4"):
        model.cache(1, 8, key_type="mxfp4")
    cache = model.cache(1, 8)
    with pytest.raises(ValueError, match="another model's: it has 1 layers, not 2"):
        model([[1]], cache._replace(layers=cache.layers[:1]))
