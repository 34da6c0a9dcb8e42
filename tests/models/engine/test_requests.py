"""What each request can ask for, scores, and speculation."""

import collections
import dataclasses

import numpy as np
import pytest
from engines import finish, logprobs_after, use_small_steps
from tiny_llama import random_model, reference_greedy, reference_logits, write_model

from jaxggml import models
from jaxggml.models import Engine, Sampling
from jaxggml.models._engine import programs
from jaxggml.models._engine.lookup import Lookup

TOKENS = np.random.default_rng(1).integers(0, 256, 100).tolist()
PROMPT = TOKENS[:12]
Tiny = collections.namedtuple("Tiny", "model tokenizer tensors metadata")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path, (tensors, metadata) = tmp_path_factory.mktemp("tiny") / "m.gguf", random_model(tied=False)
    write_model(path, tensors, metadata)
    return Tiny(*models.load(path, precision="highest"), tensors, metadata)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    use_small_steps(monkeypatch)


def reply_to(tiny, prompt=PROMPT, **settings):
    engine = Engine(tiny.model, tiny.tokenizer, cache_tokens=256)
    return engine.generate([prompt], Sampling(**settings))[0]


def spelling(tokens):
    """A function of the logits that allows only these, in their order."""
    return lambda reply, logits: np.where(np.arange(len(logits)) == tokens[len(reply)], 0, -np.inf)


def reference_logprobs(tiny, tokens):
    logits = reference_logits(tiny.tensors, tiny.metadata, tokens)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def test_logprobs_are_the_models_own(tiny):
    reply = reply_to(tiny, max_tokens=7, temperature=3, top_k=9, logprobs=3, presence_penalty=1)
    expected = reference_logprobs(tiny, PROMPT + reply.tokens)[11:-1]
    np.testing.assert_allclose(reply.logprobs, expected[np.arange(7), reply.tokens], atol=1e-4)
    for best, row in zip(reply.top_logprobs, expected, strict=True):
        assert list(best) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(list(best.values()), row[list(best)], atol=1e-4)
    assert reply_to(tiny, max_tokens=1).logprobs is None


@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.3, "repetition_window": 5},
        {"presence_penalty": -2.0, "frequency_penalty": 0.4},
    ],
    ids=["repetition", "window", "counts"],
)
def test_penalties(tiny, penalties, draft):
    sampling, tokens = Sampling(30, **penalties), list(PROMPT)
    for _ in range(30):
        logits = reference_logits(tiny.tensors, tiny.metadata, tokens)[-1]
        for token in set(tokens[-(sampling.repetition_window or 99) :]):
            logits[token] *= sampling.repetition_penalty ** -np.sign(logits[token])
        for token, count in collections.Counter(tokens[12:]).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        tokens.append(int(logits.argmax()))
    (reply,) = Engine(tiny.model, cache_tokens=256, draft=draft).generate([PROMPT], sampling)
    assert reply.tokens == tokens[12:] != reply_to(tiny, max_tokens=30).tokens


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("語!", "a→ab 日本", "stop"),
        (["b 日", "ab 日本", "zz"], "a→a", "stop"),
        (["ab", "→ab"], "a", "stop"),
        ("! end.", "a→ab 日本語! end", "length"),
    ],
)
def test_stop_strings_never_show(tiny, stop, text, reason):
    tokens = tiny.tokenizer.encode("a→ab 日本語! end")
    engine = Engine(tiny.model, tiny.tokenizer, cache_tokens=256)
    reply = engine.add("Hello", Sampling(len(tokens), stop=stop, logits_function=spelling(tokens)))
    while engine.unfinished:
        assert engine.step() in ([], [reply])
        assert text.startswith(reply.text)
    assert (reply.text, reply.finish_reason) == (text, reason)


def test_the_tokenizers_end_tokens_stop_by_default(tiny):
    tokens = [65, min(tiny.tokenizer.end_ids), 0xE6]
    ended = reply_to(tiny, max_tokens=3, logits_function=spelling(tokens))
    assert (ended.tokens, ended.finish_reason) == ([65], "stop")
    whole = reply_to(tiny, max_tokens=3, logits_function=spelling(tokens), stop_tokens=[])
    assert (whole.tokens, whole.text) == (tokens, tiny.tokenizer.decode(tokens))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reply, logits: [logits, logits][len(reply)], "IndexError"),
        (lambda reply, logits: logits[:5] if reply[1:] else logits, "shape"),
        (lambda reply, logits: logits - (np.inf if reply[1:] else 0), "best logit is -inf"),
    ],
)
def test_a_function_that_fails_ends_only_its_request(tiny, function, message):
    engine = Engine(tiny.model, cache_tokens=256)
    bad, good = engine.generate([PROMPT] * 2, [Sampling(9, logits_function=function), Sampling(9)])
    expected = reference_greedy(tiny.tensors, tiny.metadata, PROMPT, 9)
    assert (bad.tokens, bad.finish_reason, good.tokens) == (expected[:2], "error", expected)
    assert engine.stats.used_pages == 0
    assert message in bad.error


def test_equal_prompts_differ_only_if_they_share_a_sampling(tiny):
    engine, sampling = Engine(tiny.model, cache_tokens=256), Sampling(8, temperature=2, seed=5)
    other, first, second = engine.generate([TOKENS[:5], PROMPT, PROMPT], sampling)
    assert first != second
    assert engine.generate([PROMPT, PROMPT, TOKENS[:5]], [sampling] * 3) == [first, first, other]


def test_steps_report_every_reply_that_changes(tiny):
    engine = Engine(tiny.model, cache_tokens=256)
    empty, dropped, kept = (engine.add(PROMPT, Sampling(n)) for n in (0, 5, 5))
    engine.cancel(dropped)
    assert [own.id for own in engine.step()] == [0, 1, 2]
    finish(engine)
    engine.cancel(kept)
    reasons = [own.finish_reason for own in (empty, dropped, kept)]
    assert (reasons, engine.step()) == (["length", "cancelled", "length"], [])
    with pytest.raises(ValueError, match="not this engine's"):
        engine.cancel(Engine(tiny.model).add(PROMPT))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda m: Sampling(stop=""), ValueError, "must not be empty"),
        (lambda m: Sampling(stop=[3]), TypeError, "stop must be a string or a list"),
        (lambda m: Sampling(logprobs=-1), ValueError, "logprobs must be at least 0"),
        (lambda m: Sampling(repetition_penalty=0), ValueError, "repetition_penalty must be from"),
        (lambda m: Sampling(logits_function=3), TypeError, "must be a function"),
        (lambda m: Engine(m).generate("Hello"), TypeError, "must be a list of prompts"),
        (lambda m: Engine(m).generate([[1]], [{}]), TypeError, "must be a Sampling"),
        (lambda m: Engine(m).generate([[1]], [Sampling()] * 2), ValueError, "but 2 samplings"),
        (lambda m: Engine(m).add([1], Sampling(stop="a")), ValueError, "with a tokenizer"),
        (lambda m: Engine(m).cancel(0), TypeError, "what add has given"),
        (lambda m: Engine((m, None)), TypeError, "model must be a Model, not tuple"),
        (lambda m: Engine(m, cache_tokens=0), ValueError, "cache_tokens must be at least 1"),
        (lambda m: Engine(m, draft="small.gguf"), ValueError, "a Model, 'ngram' or None"),
        (lambda m: Engine(m, draft_tokens=3), ValueError, "needs a draft"),
        (lambda m: models.score(m, [[]], [[1]]), ValueError, "prefix 0 is empty"),
        (lambda m: models.score(m, [[1]], []), ValueError, "1 prefixes, but 0 continuations"),
        (lambda m: models.score(m, [[1]], [[261]]), ValueError, "continuation 0 has the token 261"),
        (lambda m: models.score(m, [[1]], [[1] * 128]), ValueError, "more than the context of 128"),
    ],
)
def test_bad_arguments_are_named(tiny, act, error, message):
    with pytest.raises(error, match=message):
        act(tiny.model)


def test_scores_share_prefixes_and_hold_few_logits(tiny, monkeypatch):
    fed, forward = [], programs.forward

    def record(weights, layers, history, batch):
        fed.append((batch.sequences[:, 1].sum(), len(batch.rows)))
        return forward(weights, layers, history, batch)

    monkeypatch.setattr(programs, "forward", record)
    pairs = [(TOKENS[:50], TOKENS[50:]), (TOKENS[:50], [7]), ([3], TOKENS[:9]), ([3], [])]
    scores = models.score(tiny.model, *zip(*pairs, strict=True))
    for (prefix, continuation), own in zip(pairs, scores, strict=True):
        expected = reference_logprobs(tiny, prefix + continuation)[len(prefix) - 1 : -1]
        np.testing.assert_allclose(own, expected[np.arange(len(own)), continuation], atol=1e-4)
    tokens, rows = np.transpose(fed)
    assert (tokens.sum(), rows.max()) == (99 + 2 + 9, 8)
    assert models.score(tiny.model, [], []) == []


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_draft_changes_no_reply(tiny, temperature):
    gain = np.random.default_rng(0).uniform(0.7, 1.3, 64).astype(np.float32)
    name, prompts = "output_norm.weight", [PROMPT, TOKENS[:40]]
    similar = tiny.model.with_weights({name: gain * tiny.model.weights[name]})
    sampling = Sampling(30, temperature, logprobs=1)
    expected, rates = Engine(tiny.model, cache_tokens=256).generate(prompts, sampling), []
    for draft in (similar, tiny.model):
        engine = Engine(tiny.model, cache_tokens=256, draft=draft)
        replies = engine.generate(prompts, sampling)
        for prompt, own, plain in zip(prompts, replies, expected, strict=True):
            assert own.tokens == plain.tokens
            rows = logprobs_after(tiny.model, prompt, own.tokens)
            np.testing.assert_allclose(own.logprobs, rows[np.arange(30), own.tokens], atol=1e-4)
        rates.append(engine.stats.acceptance_rate)
    assert 0.2 < rates[0] < rates[1] == 1


def test_lookup_guesses_a_loop(tiny):
    # This penalty makes the reply repeat itself.
    sampling = Sampling(60, temperature=1, frequency_penalty=-9)
    engine = Engine(tiny.model, cache_tokens=256, draft="ngram")
    (reply,) = engine.generate([PROMPT], sampling)
    assert reply == dataclasses.replace(reply_to(tiny, **vars(sampling)), text=None)
    assert engine.stats.accepted_tokens > 40


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], [5, 6, 7, 8]),
        ([1, 2, 5, 1, 2, 6, 7, 1, 2], [6]),
        ([4, 5, 4, 5, 4, 5], [4, 5, 4, 5]),
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
)
def test_lookup_follows_the_latest_and_longest_match(tokens, guesses):
    lookup = Lookup()
    lookup.propose(tokens[:3], 4)
    assert lookup.propose(tokens, 4) == guesses
