"""Engines with small steps, and what their results are held against."""

import jax
import numpy as np

from jaxggml.models._engine import memory, states
from jaxggml.models._engine.buckets import Limits


def use_small_steps(monkeypatch, tokens=32, steps=4, **others):
    """Short prompts then take several chunks, in few shapes, and memory has to grow."""
    limits = Limits(tokens, tokens, tokens, sequences=4, rows=8, steps=steps, memory=2**26)
    monkeypatch.setattr(Limits, "of", lambda _: limits._replace(**others))
    monkeypatch.setattr(memory, "_HEADROOM", 1)
    monkeypatch.setattr(states, "_NARROWEST_LASTING", 512)


@jax.jit
def _all_logprobs(model, tokens):
    return jax.nn.log_softmax(model(tokens[None], all_logits=True)[0][0])


def logprobs_after(model, prompt, reply, length=128):
    """`[len(reply), V]`, from one call of the model without any cache."""
    tokens = np.array([*prompt, *reply], np.int32)
    every = np.asarray(_all_logprobs(model, np.pad(tokens, (0, length - len(tokens)))))
    return every[len(prompt) - 1 : len(tokens) - 1]


def check_greedy(model, prompt, reply, length=128):
    """Under a softcap, several tokens may tie."""
    expected = logprobs_after(model, prompt, reply, length)
    np.testing.assert_allclose(expected[np.arange(len(reply)), reply], expected.max(-1), atol=1e-4)


def finish(engine):
    while engine.unfinished:
        engine.step()
