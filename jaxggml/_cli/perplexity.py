"""Measure how well a model predicts a text, by llama-perplexity's method."""

from __future__ import annotations

import argparse
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml._cli import loading, options, output
from jaxggml.models import Cache, Model

# Every token that is fed in at once holds logits for the whole vocabulary.
_MAX_PIECE = 512
# The least that scores two tokens, which an error estimate needs.
_MIN_CONTEXT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--file",
        type=options.file_text,
        required=True,
        dest="file_text",
        metavar="FILE",
        help="the text, in UTF-8",
    )
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=options.number(int, _MIN_CONTEXT),
        default=512,
        metavar="N",
        help="tokens in each chunk of the text (default: 512)",
    )
    parser.add_argument(
        "--chunks",
        type=options.number(int, -1),
        default=-1,
        metavar="N",
        help="stop after N chunks (default: -1, no limit)",
    )
    options.add_model(parser)
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    if args.chunks == 0:
        raise ValueError("--chunks 0 leaves nothing to measure")
    model, tokenizer = loading.load_for_text(loading.open_model(args), args)
    tokens, size = np.array(tokenizer.encode(args.file_text), np.int32), args.ctx_size
    if len(tokens) < size:
        raise ValueError(
            f"the text has {len(tokens)} tokens, too few for a chunk of {size}: "
            "give more text or a smaller --ctx-size"
        )
    loading.warn_of_context(model, size)
    chunks = tokens[: len(tokens) // size * size].reshape(-1, size)
    chunks = chunks[: None if args.chunks == -1 else args.chunks]
    opening = tokenizer.encode("")  # The BOS token, if the model expects one.
    chunks[:, : len(opening)] = opening

    scored = []
    with output.progress(chunks, "Perplexity", "chunk") as bar:
        for chunk in bar:
            # The first half of a chunk is only context for the second.
            scored.append(_losses(model, chunk, options.cache_types(args))[size // 2 :])
            bar.set_postfix_str(f"so far {np.exp(np.mean(scored)):.4f}", refresh=False)
    losses = np.concatenate(scored)
    perplexity = math.exp(losses.mean())
    error = perplexity * float(losses.std(ddof=1)) / math.sqrt(len(losses))
    if args.json:
        counts = {"chunks": len(chunks), "ctx_size": size, "scored_tokens": len(losses)}
        output.write_json({"perplexity": perplexity, "error": error, **counts})
    else:
        scope = f"{len(losses):,} tokens scored, in {len(chunks):,} chunk(s) of {size}"
        output.write(f"PPL = {perplexity:.4f} +/- {error:.5f} ({scope})\n")


def _losses(model: Model, chunk: NDArray[np.int32], types: dict[str, Any]) -> NDArray[np.float64]:
    """The negative log-likelihood of each token but the first."""
    count = math.ceil(len(chunk) / _MAX_PIECE)
    # Equal pieces share one compiled program, and padding at the end affects nothing before it.
    length = count * math.ceil(len(chunk) / count)
    padded = np.pad(chunk, (0, length + 1 - len(chunk)))
    cache, pieces = model.cache(1, length, **types), []
    for tokens, targets in zip(
        np.split(padded[:-1], count), np.split(padded[1:], count), strict=True
    ):
        piece, cache = _score(model, tokens, targets, cache)
        pieces.append(piece)
    losses = np.concatenate(pieces, dtype=np.float64)[: len(chunk) - 1]
    if not losses.mean() < math.log(np.finfo(np.float32).max):
        raise ValueError("the perplexity is not finite: the model's weights may be damaged")
    return losses


@functools.partial(jax.jit, donate_argnames="cache")
def _score(
    model: Model, tokens: jax.Array, targets: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    (logits,), cache = model(tokens[None], cache, all_logits=True)
    return jax.nn.logsumexp(logits, axis=-1) - logits[jnp.arange(len(targets)), targets], cache
