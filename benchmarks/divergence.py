"""How far rounding moves a trained model's predictions: ours, and llama.cpp's on CUDA.

Each figure is the mean KL divergence from the same model at the highest precision.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from benchmarks import peer
from benchmarks.tables import describe_card, print_header
from jaxggml import models
from jaxggml._core import dispatch

_CONTEXT = 2048
# llama.cpp saves log-probabilities down to 16 below the best, so rarer tokens count for no one.
_DEPTH = 15


def _of_peer(model: Path, chunks: int, folder: Path) -> tuple[NDArray[np.int32], list[jax.Array]]:
    """The chunks of tokens that llama-perplexity scored, and its log-probabilities for each."""
    text, saved = folder / "text", folder / "logits"
    text.write_text(" ".join(" ".join(topics.values()).split()), "utf-8")
    sizes = [word for flag in ("-c", "-b", "-ub") for word in (flag, str(_CONTEXT))]
    command = [peer.build("llama-perplexity") / "llama-perplexity", "-m", model, "-f", text, *sizes]
    subprocess.run(
        [*command, "-fa", "1", "--chunks", str(chunks), "--save-all-logits", saved],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    with saved.open("rb") as file:
        _, vocabulary, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, count * _CONTEXT).reshape(count, _CONTEXT)
        row = [("step", "f4"), ("least", "f4"), ("codes", "u2", (vocabulary + vocabulary % 2,))]
        rows = np.fromfile(file, row).reshape(count, -1)
    return tokens, [
        own["least"][:, None] + own["step"][:, None] * jnp.asarray(own["codes"][:, :vocabulary])
        for own in rows
    ]


def _ours(path: Path, tokens: NDArray[np.int32], exact: bool = False) -> list[jax.Array]:
    """As in llama-perplexity, the first half of a chunk is only context for the second."""
    model, tokenizer = models.load(path, precision="highest" if exact else None)
    assert tokenizer is not None
    opening, tokens = tokenizer.encode(""), tokens.copy()
    tokens[:, : len(opening)] = opening

    @jax.jit
    def predict(model: models.Model, chunk: jax.Array) -> jax.Array:
        logits, _ = model(chunk[None], model.cache(1, _CONTEXT), all_logits=True)
        return jax.nn.log_softmax(logits[0, _CONTEXT // 2 : -1])

    return [predict(model, chunk) for chunk in tokens]


@jax.jit
def _divergence(reference: jax.Array, other: jax.Array) -> jax.Array:
    """With p log(p/q) - p + q, no term is negative, so leaving some out favours neither side."""
    gap, counts = other - reference, reference > reference.max(1, keepdims=True) - _DEPTH
    return jnp.sum(jnp.exp(reference) * (jnp.expm1(gap) - gap), 1, where=counts).mean()


@contextlib.contextmanager
def _int8(everywhere: bool) -> Iterator[None]:
    """A small model has few products that are large enough for int8, so this overrules that."""
    jax.clear_caches()
    with mock.patch.object(dispatch, "gemm_pays", return_value=everywhere):
        yield
    jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence", description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=8, help=f"of {_CONTEXT} tokens")
    arguments = parser.parse_args()
    print(describe_card())
    print_header(["Default", "bfloat16", "int8", "llama.cpp"], title="Model")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            tokens, of_peer = _of_peer(path, arguments.chunks, Path(folder))
        reference, runs = _ours(path, tokens, exact=True), [_ours(path, tokens)]
        for everywhere in (False, True):
            with _int8(everywhere):
                runs.append(_ours(path, tokens))
        means = (np.mean(list(map(_divergence, reference, run))) for run in (*runs, of_peer))
        print(f"| {path.name} | {' | '.join(f'{mean:.2e}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
