"""`stream` and `generate`: prompts, limits, stop tokens, and what the host asks of the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engines import use_small_steps
from tiny_llama import random_model, reference_greedy, write_model

from jaxggml.models import generate, load, stream
from jaxggml.models._engine import programs

TOKENS = np.random.default_rng(1).integers(0, 256, 23).tolist()
RAGGED = [TOKENS[:3], TOKENS, TOKENS[5:14]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Q8_0 model, and the function that gives its reference continuations."""
    path = tmp_path_factory.mktemp("tiny") / "model.gguf"
    tensors, metadata = random_model(head_size=32, tied=False)
    for block in ("blk.0", "blk.1"):
        tensors[f"{block}.attn_k.k_scale"] = np.float32([0.003])
    stored = write_model(path, tensors, metadata, ["Q8_0"])
    model, _ = load(path, precision="highest")
    return model, lambda *args, **options: reference_greedy(stored, metadata, *args, **options)


@pytest.fixture
def small_chunks(monkeypatch):
    use_small_steps(monkeypatch, tokens=8)


@pytest.fixture(params=[1, 4], ids=lambda steps: f"{steps} at once")
def at_once(request, monkeypatch):
    """The decoding steps in one call, which otherwise depend on the platform."""
    use_small_steps(monkeypatch, steps=request.param)
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """Records each call of the model: its batch, and the addresses of the buffers it changes."""
    calls = []

    def recording(program):
        def record(weights, layers, history, batch, *others):
            leaves = [*layers.leaves, history]
            calls.append((batch, [leaf.unsafe_buffer_pointer() for leaf in leaves]))
            result = program(weights, layers, history, batch, *others)
            assert all(leaf.is_deleted() for leaf in leaves)
            return result

        return record

    for name in ("forward", "decode"):
        monkeypatch.setattr(programs, name, recording(getattr(programs, name)))
    return calls


def test_ragged_prompts_fill_their_contexts(tiny, at_once):
    model, reference = tiny
    expected = [reference(prompt, 40 - len(prompt)) for prompt in RAGGED]
    assert generate(model, RAGGED, context=40) == expected


@pytest.mark.parametrize("types", [("Q8_0", "Q4_0"), ("F8_E4M3", "BF16")], ids="+".join)
def test_a_quantized_cache_rounds_as_ggml_does(tiny, small_chunks, types):
    model, reference = tiny
    (tokens,) = generate(model, [TOKENS], context=48, key_type=types[0], value_type=types[1])
    assert tokens == reference(TOKENS, 25, cache_types=types) != reference(TOKENS, 25)


def test_prompts_are_packed_and_a_prompt_fewer_needs_no_other_shape(tiny, calls, monkeypatch):
    use_small_steps(monkeypatch, sequences=16, rows=16, fewest_tokens=4)
    rng, shapes = np.random.default_rng(0), []
    prompts = [rng.integers(0, 256, n) for n in rng.integers(2, 60, 14)]
    for count in (14, 13):
        generate(tiny[0], prompts[:count], max_tokens=24)
        shapes.append({batch.tokens.shape + batch.sequences.shape for batch, _ in calls})
        fed = [batch.sequences[:, 1].sum() for batch, _ in calls if len(batch.tokens) == 1]
        assert set(fed[:-1]) == {32}
        calls.clear()
    assert shapes[1] <= shapes[0]


@pytest.mark.parametrize("count", [0, 1, 2, 9, 10])
def test_max_tokens_is_met_without_a_call_too_many(tiny, calls, at_once, count):
    model, reference = tiny
    assert generate(model, np.array([TOKENS]), max_tokens=count) == [reference(TOKENS, count)]
    assert len(calls) == min(count, 1) + len(range(1, count, at_once))


def test_the_context_defaults_to_the_models(tiny, at_once):
    assert len(generate(tiny[0], [TOKENS])[0]) == 128 - len(TOKENS)


def test_a_stop_token_ends_its_own_sequence_unseen(tiny, at_once):
    model, reference = tiny
    first, second, third = (reference(prompt, 14) for prompt in RAGGED)
    stop = second[2]
    assert stop not in first + second[:2] + third
    expected = list(map(list, zip(first, second[:2] + [None] * 12, third, strict=True)))
    assert list(stream(model, RAGGED, max_tokens=14, stop_tokens={stop})) == expected
    assert list(stream(model, [TOKENS], stop_tokens=[stop])) == [[second[0]], [second[1]]]
    assert generate(model, [TOKENS], stop_tokens=second) == [[]]


def test_the_device_runs_ahead_in_the_same_buffers(tiny, calls, at_once):
    tokens = stream(tiny[0], [TOKENS])
    next(tokens)
    assert len(calls) == 1  # The first token waits for no further compilation.
    for _ in range(6 * at_once):
        next(tokens)
    assert len(calls) == 1 + 6 + 1
    assert [addresses for _, addresses in calls] == [calls[0][1]] * len(calls)


def test_the_seed_and_the_repeat_decide_the_samples(tiny):
    def sample(rows, seed):
        return generate(tiny[0], [TOKENS] * rows, max_tokens=16, temperature=1.0, seed=seed)

    first, second, third = sample(3, 2**32 - 1)
    assert [first] == sample(1, 2**32 - 1) != sample(1, 0)
    assert first != second != third != first


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_the_narrowest_cuts_are_greedy(tiny, cut):
    model, reference = tiny
    assert generate(model, [TOKENS], max_tokens=8, temperature=5, **cut) == [reference(TOKENS, 8)]


def test_new_values_and_lengths_compile_nothing(tiny, caplog):
    model, _ = tiny
    programs.sample.clear_cache()  # So that the log has something, whichever tests came before.
    with jax.log_compiles():
        generate(model, [TOKENS[:2]], max_tokens=5, context=999, top_p=0.9)
        assert "Compiling" in caplog.text
        caplog.clear()
        options = {"temperature": 0.7, "top_p": 0.5, "min_p": 0.1, "seed": 3, "stop_tokens": [1]}
        generate(model, [TOKENS[:13]], max_tokens=9, context=900, **options)
    assert "Compiling" not in caplog.text


def test_damaged_weights_are_an_error(tiny):
    model, _ = tiny
    damaged = model.with_weights({"output_norm.weight": jnp.full(model.config.width, jnp.nan)})
    with pytest.raises(ValueError, match="not finite"):
        generate(damaged, [TOKENS])


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([], {}, ValueError, "no prompts"),
        ([[]], {}, ValueError, "the prompt is empty"),
        ([[1], TOKENS], {"context": 23}, ValueError, "prompt 1 of 23 tokens .* context of 23"),
        ([[1] * 128], {}, ValueError, "128 tokens leaves no room in a context of 128"),
        ([[1], [2, 261]], {}, ValueError, "prompt 1 has the token 261, .* vocabulary of 261"),
        ([[-1]], {}, ValueError, "has the token -1"),
        ([[2**32 + 1]], {}, ValueError, "has the token 4294967297"),
        ([1, 2], {}, TypeError, "prompt 0 must be a list of token ids, not 1"),
        (["Hello"], {}, TypeError, "must be a list of token ids, not 'Hello'"),
        ([[[1], [2, 3]]], {}, TypeError, "must be a list of token ids"),
        ([[1.5]], {}, TypeError, "must be a list of token ids"),
        ([[1]], {"stop_tokens": [300]}, ValueError, "stop_tokens has the token 300"),
        ([[1]], {"stop_tokens": 3}, TypeError, "stop_tokens must be a list of token ids, not 3"),
        ([[1]], {"stop_tokens": [-1]}, ValueError, "stop_tokens has the token -1"),
        ([[1]], {"max_tokens": -1}, ValueError, "max_tokens must be at least 0, not -1"),
        ([[1]], {"context": 9.5}, TypeError, "context must be an integer, not 9.5"),
        ([[1]], {"temperature": float("nan")}, ValueError, "temperature must be at least 0"),
        ([[1]], {"temperature": None}, TypeError, "temperature must be a number, not None"),
        ([[1]], {"top_k": -1}, ValueError, "top_k must be at least 0"),
        ([[1]], {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1, not 1.5"),
        ([[1]], {"min_p": -0.1}, ValueError, "min_p must be from 0 to 1"),
        ([[1]], {"seed": 2**32}, ValueError, "seed must be from 0 to 4294967295"),
        ([[1]], {"value_type": "Q4_K"}, ValueError, "a cache cannot be Q4_K"),
    ],
)
def test_bad_arguments_are_named_before_the_first_step(tiny, prompts, options, error, message):
    with pytest.raises(error, match=message):
        stream(tiny[0], prompts, **options)


def test_progress_counts_the_prompts_tokens_and_changes_nothing(tiny, small_chunks):
    model, _ = tiny
    calls = []
    tokens = generate(model, RAGGED, max_tokens=2, progress=lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert (done[0], done[-1], set(totals)) == (0, 35, {35})
    assert len(done) > 4
    assert list(done) == sorted(set(done))
    assert tokens == generate(model, RAGGED, max_tokens=2)


def test_none_is_no_stop_token(tiny):
    model, reference = tiny
    assert generate(model, [TOKENS], max_tokens=3, stop_tokens=None) == [reference(TOKENS, 3)]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 9.0, "top_p": 0.99}, {"temperature": np.inf, "top_k": 9}]
)
def test_suppressed_tokens_are_never_chosen(tmp_path, sampling):
    tensors, metadata = random_model()
    suppressed = {"tokenizer.ggml.suppress_tokens": [*range(2, 261), -1, 999]}
    write_model(tmp_path / "model.gguf", tensors, metadata | suppressed)
    (tokens,) = generate(load(tmp_path / "model.gguf")[0], [TOKENS], max_tokens=12, **sampling)
    assert len(tokens) == 12
    assert set(tokens) <= {0, 1}
