"""Whatever the neighbours, the memory and the prefixes, a request gets what it would get alone."""

import dataclasses
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import on_each_platform
from engines import check_greedy, finish, logprobs_after, use_small_steps
from meshes import cpu_mesh
from tiny_llama import random_model, write_model
from variants import KINDS, TOKENS

from jaxggml import models
from jaxggml.models import Engine, Sampling, _registry, layers
from jaxggml.models._engine import programs
from jaxggml.models._engine.buckets import Limits
from jaxggml.models._engine.engine import OneCall
from jaxggml.models._engine.states import States

TEXT = TOKENS.tolist()


@pytest.fixture(scope="module")
def load(path_of):
    return lambda variant, **more: models.load(path_of(variant), precision="highest", **more)[0]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    use_small_steps(monkeypatch)


def random_request(rng):
    prompt = TEXT[rng.choice([0, 0, 100]) :][: rng.choice([1, 16, 17, 40, 49, 64])]
    prompt += rng.choices(range(256), k=rng.choice([0, 0, 3, 20]))
    return prompt, Sampling(
        max_tokens=rng.choice([1, 2, 9, 40]),
        temperature=rng.choice([0, 1.5]),
        top_k=rng.choice([0, 5]),
        seed=rng.randrange(9),
        stop_tokens=rng.sample(range(256), 4),
        logprobs=0,
        repetition_penalty=rng.choice([1, 1.5]),
    )


def drive(engine, rng, count):
    """Gives each request with its completion."""
    added = []
    while len(added) < count or engine.unfinished:
        while len(added) < count and rng.random() < 0.4:
            request = random_request(rng)
            added.append((*request, engine.add(*request)))
        if added and rng.random() < 0.1:
            engine.cancel(rng.choice(added[-6:])[2])
        engine.step()
    return added


@on_each_platform()
@pytest.mark.parametrize(
    ("variant", "draft"), [("qwen35", None), ("gemma4-e", None), ("qwen35", "gemma4-e")]
)
def test_random_arrivals_in_a_tiny_pool(backend, load, monkeypatch, variant, draft):
    # Every step is padded to the largest shape, since compiling takes most of this test's time.
    monkeypatch.setattr("jaxggml.models._engine.runner.power_of_two", lambda n: 4 if n <= 4 else 32)
    model = load(variant)
    engine = Engine(model, cache_tokens=160, draft=draft and load(draft))
    added = drive(engine, random.Random(0), 40)
    stats = engine.stats
    assert stats.used_pages == 0
    assert min(stats.preemptions, stats.reused_tokens) > 0
    assert {own.finish_reason for *_, own in added} == {"stop", "length", "cancelled"}
    for prompt, sampling, completion in added:
        (alone,) = Engine(model, cache_tokens=160).generate([prompt], sampling)
        tokens = completion.tokens
        if completion.finish_reason == "cancelled":
            assert tokens == alone.tokens[: len(tokens)]
        else:
            assert (tokens, completion.finish_reason) == (alone.tokens, alone.finish_reason)
        expected = logprobs_after(model, prompt, tokens)[np.arange(len(tokens)), tokens]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-3)


@on_each_platform()
@pytest.mark.parametrize("variant", [*KINDS, "mistral3"])
def test_prefixes_are_computed_once(backend, load, variant):
    model = load(variant)
    engine = Engine(model, cache_tokens=512)
    prompts = [TEXT[:70], TEXT[:70], TEXT[:50] + TEXT[:10], TEXT[:50] + TEXT[10:20]]
    replies = engine.generate(prompts, Sampling(5))
    assert (engine.stats.fed_tokens, engine.stats.reused_tokens) == (70 + 6 + 12 + 12, 64 + 48 + 48)
    # The next turns of two chats, twice each. A recurrent state is not kept within a reply.
    prompts += [prompts[i] + replies[i].tokens + TEXT[:7] for i in (0, 2)] * 2
    replies += engine.generate(prompts[4:], Sampling(5))
    assert engine.stats.reused_tokens == 160 + (64 + 48) + (80 + 64) + 16 * (variant != "qwen35moe")
    for prompt, reply in zip(prompts, replies, strict=True):
        check_greedy(model, prompt, reply.tokens)


@pytest.mark.parametrize("variant", KINDS)
def test_on_a_mesh(load, variant):
    model = load(variant, mesh=cpu_mesh(), tensor_axis="a", expert_axis="b")
    prompts = [TEXT[:40], TEXT[:35]]
    with jax.default_device(jax.devices("cpu")[0]):
        replies = Engine(model).generate(prompts, Sampling(5, logprobs=2, presence_penalty=1e-9))
        for prompt, reply in zip(prompts, replies, strict=True):
            check_greedy(load(variant), prompt, reply.tokens)


def test_a_windowed_layer_drops_the_pages_behind_it(load):
    model = load("gemma4-e")
    engine = Engine(model, cache_tokens=512)
    reply = engine.add(TEXT[:300], Sampling(12))
    while len(reply.tokens) < 5:
        engine.step()
    assert engine.stats.used_pages <= 20 + 3  # The window has 20 tokens.
    finish(engine)
    check_greedy(model, TEXT[:300], reply.tokens, length=320)


@on_each_platform()
def test_a_long_step_beside_short_ones(backend, load, monkeypatch):
    use_small_steps(monkeypatch, tokens=programs._LONG_STEP_TOKENS, fewest_tokens=32)
    model, prompts = load("qwen35"), [TEXT[:300], TEXT[7:230]]
    for prompt, reply in zip(prompts, models.generate(model, prompts, max_tokens=3), strict=True):
        check_greedy(model, prompt, reply, length=320)


def test_a_long_prompt_has_longer_steps_unless_a_reply_waits(llama, monkeypatch):
    use_small_steps(monkeypatch, tokens=64)
    monkeypatch.setattr(Limits, "for_at_most", lambda own, _: own._replace(shared_tokens=32))
    engine = Engine(llama)

    def fed_in_steps(count):
        totals = [engine.stats.fed_tokens]
        for _ in range(count):
            engine.step()
            totals.append(engine.stats.fed_tokens)
        return list(np.diff(totals))

    engine.add(TEXT[:110], Sampling(16))
    assert fed_in_steps(3) == [64, 32, 14]
    engine.add(TEXT[5:125], Sampling(1))
    assert fed_in_steps(2) == [31, 31]


def test_a_pool_that_grows_keeps_what_it_holds(load, monkeypatch):
    monkeypatch.setattr("jaxggml.models._engine.memory.rounded_size", lambda n: 3 if n <= 3 else 8)
    monkeypatch.setattr("jaxggml.models._engine.states._NARROWEST", 64)
    model = load("qwen35")
    (reply,) = models.generate(model, [TEXT[:30]], max_tokens=50)
    check_greedy(model, TEXT[:30], reply)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    write_model(path := tmp_path_factory.mktemp("llama") / "model.gguf", *random_model(tied=False))
    return models.load(path, precision="highest")[0]


def test_nan_harms_no_other_request_and_leaves_no_trace(llama):
    table = llama.weights["token_embd.weight"]
    model = llama.with_weights({"token_embd.weight": table.at[255].set(jnp.nan)})
    engine, prompts = Engine(model, cache_tokens=64), [TEXT[:9], [*TEXT[:20], 255] * 2, TEXT[:3]]
    for _ in range(2):
        first, bad, last = engine.generate(prompts, Sampling(6))
        assert (bad.finish_reason, bad.tokens, engine.stats.used_pages) == ("error", [], 0)
        assert "not finite" in bad.error
        check_greedy(llama, prompts[0], first.tokens)
        check_greedy(llama, prompts[2], last.tokens)
        assert len(first.tokens) == len(last.tokens) == 6


def test_a_step_that_is_interrupted_leaves_nothing_wrong_behind(llama, monkeypatch):
    engine, forward = Engine(llama, cache_tokens=256), programs.forward
    reply = engine.add(TEXT[:70], Sampling(6))
    engine.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(programs, "forward", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate([TEXT[:80]])
    monkeypatch.setattr(programs, "forward", forward)
    assert engine.unfinished == 1
    (other,) = engine.generate([TEXT[:80]], Sampling(20))
    assert (engine.step(), len(reply.tokens)) == ([reply], 6)
    check_greedy(llama, TEXT[:70], reply.tokens)
    check_greedy(llama, TEXT[:80], other.tokens)


def test_a_request_that_can_never_fit_is_refused_at_once(llama):
    engine = Engine(llama, cache_tokens=64)
    for prompt, sampling in [(TEXT[:60], Sampling(5)), (TEXT[:64], None)]:
        with pytest.raises(ValueError, match="room for 65 tokens, but the pool holds 64"):
            engine.generate([[1], prompt], sampling)
    assert engine.unfinished == 0
    (reply,) = engine.generate([TEXT[:60]])
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")


def test_generate_exceeds_its_budget_only_for_a_request_that_needs_it(llama, monkeypatch):
    use_small_steps(monkeypatch, memory=2 * 16 * 512)  # Two pages.
    with pytest.raises(ValueError, match="the pool holds 32"):
        Engine(llama).add(TEXT[:30], Sampling(30))
    prompts = [TEXT[:30], TEXT[5:20]]
    replies = models.generate(jax.device_get(llama), prompts, max_tokens=30)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply) == 30
        check_greedy(llama, prompt, reply)


@pytest.mark.parametrize(("kind", "expected"), [(OneCall, 1), (Engine, 2)])
def test_one_call_reads_its_prompts_before_it_decodes(llama, kind, expected):
    engine, prompts = kind(llama), [TEXT[i:][:32] for i in range(3)]
    replies = [engine.add(prompt, Sampling(9)) for prompt in prompts]
    while not replies[1].tokens:
        engine.step()
    assert min(len(replies[0].tokens), 2) == expected
    finish(engine)
    for prompt, reply in zip(prompts, replies, strict=True):
        check_greedy(llama, prompt, reply.tokens)


def test_samples_of_whole_pages_size_the_pool_once(llama, monkeypatch):
    sizes, resize = [], States.resize
    monkeypatch.setattr("jaxggml.models._engine.memory.rounded_size", lambda pages: pages)
    monkeypatch.setattr(States, "resize", lambda own, new: (sizes.append(new), resize(own, new)))
    models.generate(llama, [TEXT[:64]] * 4, max_tokens=1, temperature=1)
    assert sizes == [{0: 3 + 4}]  # Each feeds the last page itself.


class Mean(NamedTuple):
    """A mixer of a user's own, which knows nothing of slots or of ragged tokens."""

    def empty_state(self, request):
        return layers.Recurrent((request.zeros(64),), request.capacity)

    def __call__(self, x, state, step):
        sums = state.arrays[0][:, None] + jnp.cumsum(jnp.where(step.real[..., None], x, 0), axis=1)
        means = sums / (1 + step.positions[..., None]).astype(x.dtype)
        return 3 * means, dataclasses.replace(state, arrays=(sums[:, -1],))


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_recurrent_layer_of_a_users_own(llama, monkeypatch, draft):
    def build(source):
        decoder = _registry.ARCHITECTURES["llama"](source)
        first, second = decoder.layers
        return decoder._replace(layers=(first._replace(mixer=Mean()), second))

    model = dataclasses.replace(llama, _recipe=dataclasses.replace(llama._recipe, build=build))
    prompts = [TEXT[:40], TEXT[:3], TEXT[:35]]
    replies = Engine(model, cache_tokens=256, draft=draft).generate(prompts, Sampling(20))
    for prompt, reply in zip(prompts, replies, strict=True):
        check_greedy(model, prompt, reply.tokens)
