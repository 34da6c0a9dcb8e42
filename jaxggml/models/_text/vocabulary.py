"""The tokens of a GGUF file, and which of them are special."""

import enum
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxggml.models._metadata import Metadata, required, token_ids


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# What templates call the tokens that the metadata names.
NAMED_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # GGUF's spelling.
    "cls_token": "cls",
    "mask_token": "mask",
}

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# In gpt-oss's format, Harmony, and in Solar's, a reply is several messages. One of two tokens ends
# it, and the markup alone tells thoughts from the answer.
_REPLY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_REPLY_MARKUP = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
# Files often name only one of their end tokens in the metadata; the others go by spelling.
_END_SPELLINGS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[e~["),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # These end a turn.
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|EOT|>", "<EOT>", "\u2581<EOT>", "_<EOT>", "[EOT]"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|end_of_turn|>", "<end_of_turn>", "<turn|>"),
    *("<end_of_utterance>", "<|tool_response>", *_REPLY_ENDS[0], *_REPLY_ENDS[1]),
    # Models for code end a file with these.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<REPO>", "<reponame>"),
}


class Spellings:
    """Finds some tokens in a text, the longest first."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids, never = ids, "(?!)"
        longest_first = sorted(filter(None, ids), key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or never})")

    def split(self, text: str, markup: str | None = None) -> list[str | int]:
        """Their ids and the texts between them. With `markup`, a token must stand there too."""
        parts: list[str | int] = []
        done = 0
        for match in self.pattern.finditer(text if markup is None else markup):
            if text.startswith(match[0], match.start()):
                parts += [text[done : match.start()], self.ids[match[0]]]
                done = match.end()
        return [part for part in (*parts, text[done:]) if part != ""]


class Vocabulary:
    """Special tokens are kept out of `words`, so that no text can merge into one."""

    def __init__(self, metadata: Metadata, sentencepiece: bool) -> None:
        self._metadata = metadata
        self.tokens: list[str] = list(required(metadata, "tokenizer.ggml.tokens"))
        self.types = self.per_token("token_type", TokenType.NORMAL)
        self._defaults = {"bos": 1, "eos": 2} if sentencepiece else {}
        self.bos = self.named("bos")
        stated = {i for name in _END_KEYS if (i := self.named(name)) is not None}
        stated.update(token_ids(metadata, "tokenizer.ggml.eos_token_ids", len(self.tokens)))
        self.end_ids = frozenset(self._without_reply_markup(stated | self._spelled_ends()))

        # Qwen's </s> is an HTML tag that its merges build, and stays one though it ends a reply.
        merges = set(metadata.get("tokenizer.ggml.merges", ())) if self.end_ids - stated else set()
        ends = {i for i in self.end_ids if i in stated or not self._is_merged(i, merges)}
        special, added_words, self.words = {}, {}, {}
        for i, (token, type_) in enumerate(zip(self.tokens, self.types, strict=True)):
            if i == self.bos or i in ends or _is_special(token, type_):
                special[token] = i
            elif type_ == TokenType.USER_DEFINED:
                added_words[token] = i
            else:
                self.words[token] = i
        self.special, self.added_words = Spellings(special), Spellings(added_words)

    def per_token(self, name: str, default: float) -> list[Any]:
        key, count = f"tokenizer.ggml.{name}", len(self.tokens)
        values: list[Any] = np.ravel(self._metadata.get(key, [default] * count)).tolist()
        if len(values) != count:
            raise ValueError(f"{key} has {len(values)} entries for {count} tokens")
        return values

    def named(self, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        given = {key: self._metadata.get(key, self._defaults.get(name, ()))}
        return next(iter(token_ids(given, key, len(self.tokens))), None)

    def _spelled_ends(self) -> set[int]:
        # Gemma 4 ends a reply where a tool's response would begin, and has </s> as a word.
        spellings = (
            _END_SPELLINGS - {"</s>"} if "<|tool_response>" in self.tokens else _END_SPELLINGS
        )
        return {i for i, token in enumerate(self.tokens) if token in spellings}

    def _without_reply_markup(self, ends: set[int]) -> set[int]:
        if not any(pair.issubset(self.tokens[i] for i in ends) for pair in _REPLY_ENDS):
            return ends
        markup = {i for i, token in enumerate(self.tokens) if token in _REPLY_MARKUP}
        for i in markup:
            self.types[i] = TokenType.USER_DEFINED  # So that decoding shows it.
        return ends - markup

    def _is_merged(self, token_id: int, merges: set[str]) -> bool:
        token = self.tokens[token_id]
        cuts = (f"{token[:cut]} {token[cut:]}" for cut in range(1, len(token)))
        return self.types[token_id] == TokenType.NORMAL and not merges.isdisjoint(cuts)


def _is_special(token: str, type_: int) -> bool:
    # "User-defined" covers both markup, such as <tool_call>, and plain words or runs of spaces.
    if type_ == TokenType.USER_DEFINED:
        return token[:1] + token[-1:] in ("<>", "[]")
    return type_ in (TokenType.CONTROL, TokenType.UNKNOWN)
