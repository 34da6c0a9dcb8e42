"""The distribution that each of the sampler's settings gives."""

import jax
import numpy as np
import pytest

from jaxggml.models import Sampling
from jaxggml.models._engine import programs, sampler
from jaxggml.models._engine.sampler import Features, Settings, _nucleus

ODDS = np.array([9, 50, 2, 25, 14])  # Out of order, so that ranks cannot pass for ids.


def draw(logits, positions, prompt=(1,), others=None, **options):
    """Each row is another sample of the prompt. `others` is the sampling of a neighbour."""
    logits, sampling = np.float32(logits), Sampling(**{"temperature": 1} | options)
    count, vocabulary = logits.shape
    rows = np.zeros((count, 4), np.int32)
    rows[:, 2], rows[:, 3] = positions, -1
    settings = [Settings.pack(sampling, prompt, row, vocabulary) for row in range(count)]
    features = Features.of(sampling, vocabulary) | Features.of(others or sampling, vocabulary)
    history = np.zeros((1, 1), np.int32)
    samples, _ = programs.sample(logits, None, history, np.hstack([rows, settings]), features, ())
    return np.asarray(samples.tokens[0])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": float("inf")}, [1, 1, 1, 1, 1]),
        ({"top_k": 3}, [0, 50, 0, 25, 14]),
        ({"top_k": 99}, ODDS),
        ({"top_p": 0.74}, [0, 50, 0, 25, 0]),
        ({"top_p": 0.76}, [0, 50, 0, 25, 14]),
        ({"min_p": 0.05}, [9, 50, 0, 25, 14]),
        # Top-p sees the shares among the top k, and no cut sees the temperature.
        ({"top_k": 3, "top_p": 0.8}, [0, 50, 0, 25, 0]),
        ({"top_p": 0.76, "temperature": 0.5}, [0, 50**2, 0, 25**2, 14**2]),
        ({"min_p": 0.2, "temperature": 2}, np.sqrt([0, 50, 0, 25, 14])),
    ],
    ids=str,
)
def test_draws_follow_the_settings(options, weights):
    tokens = draw(np.tile(np.log(ODDS) + 100, (20000, 1)), np.zeros(20000), **options)
    shares = np.bincount(tokens, minlength=5) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.012)
    np.testing.assert_array_equal(shares == 0, np.equal(weights, 0))


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.999])
def test_the_nucleus_of_a_large_vocabulary_is_what_a_sort_gives(top_p):
    behind = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)
    behind -= behind.max()
    ranked = np.sort(behind)[::-1]
    total = np.cumsum(np.exp(ranked, dtype=np.float64))
    expected = behind >= ranked[np.searchsorted(total, top_p * total[-1])]
    np.testing.assert_array_equal(_nucleus(behind, np.float32(top_p)), expected)


def test_greedy_ties_go_to_the_lower_id_and_bad_logits_give_minus_one():
    logits = [[0, 3, 3]] * 20 + [[0, np.nan, 1], [0, np.inf, 1]]
    assert draw(logits, range(22), temperature=0).tolist() == [1] * 20 + [-1, -1]


def test_draws_from_a_large_vocabulary_follow_its_softmax():
    # Groups of unequal weight, one of which is partial, and some with nothing to draw.
    ids, odds = [0, 7, 255, 256, 1100, 1290, 1299], np.array([5, 20, 10, 15, 3, 40, 7])
    logits = np.full((5000, 1300), -200, np.float32)
    logits[:, ids] = np.log(odds)
    shares = np.bincount(draw(logits, np.zeros(5000)), minlength=1300) / 5000
    np.testing.assert_array_equal(np.flatnonzero(shares), ids)
    np.testing.assert_allclose(shares[ids], odds / 100, atol=0.02)


def test_greedy_takes_the_first_of_the_best_wherever_most_of_them_lie():
    logits = np.zeros((1, 1000))
    logits[0, [300, 700, 701, 702]] = 1
    assert draw(logits, [0], temperature=0) == 300


def test_a_draw_follows_from_the_seed_the_prompt_the_repeat_and_the_position():
    logits, positions = np.zeros((4, 100000)), np.zeros(4)
    tokens = draw(logits, positions, seed=7)
    np.testing.assert_array_equal(draw(logits[:2], positions[:2], seed=7), tokens[:2])
    others = draw(logits, positions + 1, seed=7), draw(logits, positions, seed=8)
    assert len(np.unique([tokens, *others, draw(logits, positions, [2], seed=7)])) == 16


@pytest.mark.parametrize("own", [{}, {"top_k": 20}, {"top_p": 0.7}], ids=str)
def test_a_draw_does_not_depend_on_what_a_neighbour_needs(own):
    logits = np.random.default_rng(0).normal(0, 1, (200, 1000))
    alone = draw(logits, 0, **own)
    for others in (Sampling(top_k=500, frequency_penalty=1), Sampling(top_p=0.5, logprobs=2)):
        np.testing.assert_array_equal(draw(logits, 0, others=others, **own), alone)


def test_top_k_keeps_no_more_than_k_of_a_tie():
    assert set(draw(np.tile([0, 5, 0, 0, 0], (300, 1)), 0, top_k=3, temperature=9)) == {0, 1, 2}


def test_the_best_logit_wins_also_after_a_product():
    settings = Settings.unpack(Settings.pack(Sampling(), [1], 0, 256))
    logits = np.random.default_rng(0).standard_normal((32, 256), np.float32)

    @jax.jit
    def draw(settings, logits):
        noise = sampler.noise_at(settings, 0, 256)

        def one(x):
            return sampler.draw(3 * jax.numpy.tanh(x / 3), settings, noise, Features())

        return jax.lax.map(one, logits)

    np.testing.assert_array_equal(draw(settings, logits), logits.argmax(-1))
