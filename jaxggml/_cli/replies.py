"""What the modes of `generate` share: from a user's text to tokens, and from a reply to JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jaxggml.models import Completion, Engine, Sampling

if TYPE_CHECKING:
    from jaxggml.models import Tokenizer


class Replier(NamedTuple):
    engine: Engine
    tokenizer: Tokenizer
    sampling: Sampling
    is_chat: bool
    system: str | None

    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def encode(self, text: str) -> list[int]:
        if not self.is_chat:
            return self.tokenizer.encode(text)
        return self.tokenizer.encode_chat([*self.opening(), {"role": "user", "content": text}])

    def trimmed(self, text: str | None) -> str:
        """SentencePiece puts a space before a reply's first word."""
        return (text or "").removeprefix(" " if self.is_chat else "")

    def result(self, prompt: list[int], sampling: Sampling, reply: Completion) -> dict[str, Any]:
        stop = {"stop": "end", "length": "context"}.get(reply.finish_reason or "", "error")
        if stop == "context" and len(reply.tokens) == sampling.max_tokens:
            stop = "limit"
        result = {"text": self.trimmed(reply.text), "stop": stop, "seed": sampling.seed}
        optional = {name: getattr(reply, name) for name in ("logprobs", "top_logprobs", "error")}
        given = {name: value for name, value in optional.items() if value is not None}
        return result | {"tokens": reply.tokens, "prompt_tokens": prompt} | given
