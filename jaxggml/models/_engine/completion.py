"""What a request gives: tokens, and their text up to a stop string."""

from __future__ import annotations

import codecs
import collections
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclasses.dataclass
class Completion:
    """A request's reply. It grows with each step of the engine, until it has a `finish_reason`.

    Attributes:
        tokens: Without a stop token, but with those that spell a stop string.
        text: It only ever grows. It is None if the engine has no tokenizer.
        logprobs: If asked for, each token's. They are the model's own, whatever the sampling.
        top_logprobs: If asked for, those of the likeliest tokens at each position, best first.
        finish_reason: "stop" for a stop token or string, "length", "error" or "cancelled".
        error: What went wrong.
        id: Counts the engine's requests from 0.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    id: int = dataclasses.field(default=0, compare=False)


class Detokenizer:
    """Holds back an unfinished character, and text that may be the beginning of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Iterable[str]) -> None:
        self._tokens: collections.deque[int] = collections.deque()
        self._bytes = tokenizer._byte_stream(iter(self._tokens.popleft, None), special=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops, self._held = tuple(stops), ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens.append(token)
        text = self._held + self._decoder.decode(next(self._bytes))
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        undecided = (
            i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)
        )
        end = next(undecided, len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        return "" if self.has_stopped else self._held + self._decoder.decode(b"", final=True)
