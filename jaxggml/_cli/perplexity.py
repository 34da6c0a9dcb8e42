"""Measure how well a model predicts a text, by llama-perplexity's method."""

from __future__ import annotations

import argparse
import math

import numpy as np

from jaxggml import models
from jaxggml._cli import loading, options, output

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

    # The first half of a chunk is only context for the second.
    prefixes, continuations = np.split(chunks, [size // 2 + 1], axis=1)
    with output.meter("Perplexity", "chunk") as progress:
        types = options.cache_types(args)
        scores = models.score(
            model, prefixes, continuations, context=size, progress=progress, **types
        )
    losses = -np.ravel(scores)
    if not losses.mean() < math.log(np.finfo(np.float32).max):
        raise ValueError("the perplexity is not finite: the model's weights may be damaged")
    perplexity = math.exp(losses.mean())
    error = perplexity * float(losses.std(ddof=1)) / math.sqrt(len(losses))
    if args.json:
        counts = {"chunks": len(chunks), "ctx_size": size, "scored_tokens": len(losses)}
        output.write_json({"perplexity": perplexity, "error": error, **counts})
    else:
        scope = f"{len(losses):,} tokens scored, in {len(chunks):,} chunk(s) of {size}"
        output.write(f"PPL = {perplexity:.4f} +/- {error:.5f} ({scope})\n")
