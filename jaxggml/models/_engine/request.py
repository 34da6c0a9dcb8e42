"""A request's progress, and its part in one step."""

from __future__ import annotations

import array
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxggml.models._engine.completion import Completion, Detokenizer, FinishReason
from jaxggml.models._engine.sampler import Features, Ints
from jaxggml.models._engine.sampling import Sampling

PAGE = 16  # Tokens. Prefixes are shared in whole pages, and CUDA's kernels take no smaller ones.


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and as much of the reply as the host has read.
    prompt_length: int
    limit: int  # The most tokens in both.
    sampling: Sampling
    settings: Ints  # The same, for the device.
    features: Features
    stop_tokens: frozenset[int]
    completion: Completion
    detokenizer: Detokenizer | None
    forced: Sequence[int] = ()  # For a score: the reply, which takes the place of the samples.

    pending: int = 0  # Tokens of the reply that the host has not read yet.
    fed: int = 0  # Positions whose state the steps so far leave in memory.
    keys: list[bytes] = dataclasses.field(default_factory=list)

    # While it runs:
    seat: int = -1  # Its row in the device's history of tokens.
    tables: dict[int, array.array[int]] = dataclasses.field(default_factory=dict)  # By window.
    published: int = 0  # Pages that others can find.
    slots: list[int] = dataclasses.field(default_factory=list)  # Its recurrent state, and a backup.
    checkpoints: list[int] = dataclasses.field(default_factory=list)  # Where to keep that state.

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def is_decoding(self) -> bool:
        return not self.forced and self.prompt_length < self.length == self.fed + 1

    def page_keys(self) -> list[bytes]:
        """For each whole page, a digest of all the tokens up to its end."""
        for first in range(len(self.keys) * PAGE, len(self.tokens) - PAGE + 1, PAGE):
            page = array.array("i", self.tokens[first : first + PAGE]).tobytes()
            self.keys.append(hashlib.sha256(b"".join([*self.keys[-1:], page])).digest())
        return self.keys

    def shareable_keys(self) -> list[bytes]:
        """Those of the pages that it can take from others. It feeds its last token, for logits."""
        return self.page_keys()[: (len(self.tokens) - 1) // PAGE]

    def extend(self, tokens: list[int], *scores: NDArray[Any]) -> FinishReason | None:
        """Takes the next tokens and the rest of their `Samples`. Says if they end the reply."""
        completion, reason, before = self.completion, None, len(self.tokens)
        for token in tokens:
            if reason := self._append(token):
                break
        if completion.logprobs is not None and completion.top_logprobs is not None:
            (chosen, values, ids), count = scores, len(self.tokens) - before
            completion.logprobs += chosen.ravel()[:count].tolist()
            ids, values = (
                np.concatenate(x)[:count, : self.sampling.logprobs] for x in (ids, values)
            )
            completion.top_logprobs += map(dict, map(zip, ids.tolist(), values.tolist()))
        return reason

    def changed_logits(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """What its `logits_function` makes of them, unless the model has failed already."""
        if not (self.sampling.logits_function and np.isfinite(logits).all()):
            return logits
        result = self.sampling.logits_function(list(self.completion.tokens), logits)
        if (changed := np.array(result, np.float32)).shape != logits.shape:
            raise ValueError(f"it must give logits of shape {logits.shape}, not {result!r:.60}")
        if not np.isfinite(changed.max()):
            raise ValueError(f"its best logit is {changed.max()}")
        return changed

    def _append(self, token: int) -> FinishReason | None:
        completion = self.completion
        if token < 0:
            completion.error = "the model's logits are not finite: its weights may be damaged"
            return "error"
        if token in self.stop_tokens:
            return "stop"
        self.tokens.append(token)
        completion.tokens.append(token)
        if self.detokenizer:
            completion.text = f"{completion.text}{self.detokenizer.add(token)}"
            if self.detokenizer.has_stopped:
                return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def finish(self, reason: FinishReason) -> None:
        self.completion.finish_reason = reason
        if self.detokenizer:
            self.completion.text = f"{self.completion.text}{self.detokenizer.flush()}"


class Chunk(NamedTuple):
    """The tokens that one step feeds for a request."""

    request: Request
    start: int
    tokens: list[int]  # -1 stands for a sample that only the device has yet.
    samples: int  # How many of the last ones are followed by a sample.
    forced: Sequence[int]  # What those samples must be, for a score.
    is_decoding: bool

    @property
    def proposals(self) -> list[int]:
        """The tokens that are guesses, which stand only if the samples before them agree."""
        return self.tokens[1:] if self.is_decoding else []
