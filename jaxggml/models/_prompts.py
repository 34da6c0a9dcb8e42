"""Checking prompts, and cutting them into chunks of a few sizes."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

# Each size of chunk is a compiled program, so sizes are the powers of two between these. Tokens fed
# in at once share a pass over the weights, but their activations take memory.
_MIN_CHUNK = 32
_MAX_CHUNK = 2048  # For the whole batch.
_MAX_CPU_CHUNK = 256  # Here a long chunk's padding would cost more than compiling a second size.


def token_ids(name: str, tokens: Iterable[int], vocabulary: int) -> Ids:
    if isinstance(tokens, Iterable) and not hasattr(tokens, "shape"):
        ids = np.asarray(tokens if isinstance(tokens, str) else list(tokens))
    else:
        ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of token ids, not {tokens!r:.60}")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ValueError(
            f"{name} has the token {outside[0]}, outside the vocabulary of {vocabulary} tokens"
        )
    return ids.astype(np.int32)


def check_prompts(prompts: Iterable[Sequence[int]], vocabulary: int, context: int) -> list[Ids]:
    rows, checked = list(prompts), []
    if not rows:
        raise ValueError("there are no prompts")
    for i, row in enumerate(rows):
        name = f"prompt {i}" if len(rows) > 1 else "the prompt"
        ids = token_ids(name, row, vocabulary)
        if not len(ids):
            raise ValueError(f"{name} is empty")
        if len(ids) >= context:
            raise ValueError(
                f"{name} of {len(ids)} tokens leaves no room in a context of {context} tokens"
            )
        checked.append(ids)
    return checked


def chunks(prompts: Sequence[Ids]) -> list[tuple[Ids, Ids]]:
    """Pairs of padded tokens `[B, T]` and lengths `[B]`.

    They are cut from the prompts' ends, so the last chunk gives every sequence's logits.
    """
    most = _MAX_CPU_CHUNK if jax.default_backend() == "cpu" else _MAX_CHUNK
    largest = max(most // _power_of_two(len(prompts)), _MIN_CHUNK)
    result = []
    for after in reversed(range(0, max(map(len, prompts)), largest)):
        pieces = [prompt[::-1][after : after + largest][::-1] for prompt in prompts]
        lengths = np.array([len(piece) for piece in pieces], np.int32)
        size = max(_power_of_two(int(lengths.max())), _MIN_CHUNK)
        result.append((np.stack([np.pad(p, (0, size - len(p))) for p in pieces]), lengths))
    return result


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
