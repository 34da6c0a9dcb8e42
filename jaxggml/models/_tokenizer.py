"""Text to token ids and back, from the vocabulary in a GGUF file."""

import codecs
import enum
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import tokenizers

from jaxggml.models._chat import Mask, Message, render_chat
from jaxggml.models._metadata import Metadata, required
from jaxggml.models._pretokenizers import PRE_TOKENIZERS, PreTokenizer


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# gpt-oss's format, Harmony, ends a reply with an answer or with a call to a tool.
_HARMONY_ENDS = frozenset({"<|return|>", "<|call|>"})
_HARMONY_MARKUP = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"})
# Files often name only one of their end tokens in the metadata; the others go by spelling.
_END_SPELLINGS = _HARMONY_ENDS | {
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_turn|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|EOT|>",
    "<EOT>",
    "\u2581<EOT>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # Models for code end a file with these.
    "<|fim_pad|>",
    "<fim_pad>",
    "<PAD>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
}

_SENTENCEPIECE_SPACE = "\u2581"

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + i): bytes([byte]) for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Tokenizer:
    """The byte-level BPE or SentencePiece vocabulary in a GGUF file's metadata.

    Attributes:
        end_ids: The tokens that end a text or a reply.
        chat_template: The file's Jinja template for conversations, or None.

    Raises:
        ValueError: The vocabulary is incomplete, or its kind or pre-tokenizer is unknown.
    """

    end_ids: frozenset[int]
    chat_template: str | None

    def __init__(self, metadata: Metadata) -> None:
        kind = required(metadata, "tokenizer.ggml.model")
        if kind not in ("gpt2", "llama"):
            raise ValueError(
                f"unsupported tokenizer {kind!r}: only 'gpt2' (byte-level BPE) "
                "and 'llama' (SentencePiece) are supported"
            )
        self._sentencepiece = kind == "llama"
        self._tokens: list[str] = list(required(metadata, "tokenizer.ggml.tokens"))
        self._types = _per_token(metadata, "token_type", TokenType.NORMAL)
        self._bos = _token_id(metadata, "bos", 1 if self._sentencepiece else None)
        self._eos = _token_id(metadata, "eos", 2 if self._sentencepiece else None)
        self.chat_template = metadata.get("tokenizer.chat_template") or None

        ends = {self._eos, *(_token_id(metadata, name) for name in _END_KEYS)}
        ends |= {i for i, token in enumerate(self._tokens) if token in _END_SPELLINGS}
        if _HARMONY_ENDS.issubset(self._tokens):
            # A reply is several messages, and their markup alone tells thoughts from the answer.
            for i, token in enumerate(self._tokens):
                if token in _HARMONY_MARKUP:
                    ends.discard(i)
                    self._types[i] = TokenType.USER_DEFINED
        self.end_ids = frozenset(i for i in ends if i is not None)

        # Special tokens are kept out of the merging model, so no text can turn into one.
        self._special: dict[str, int] = {}
        self._added_words: dict[str, int] = {}
        vocab: dict[str, int] = {}
        for i, (token, type_) in enumerate(zip(self._tokens, self._types, strict=True)):
            if i == self._bos or i in self.end_ids or _is_special(token, type_):
                self._special[token] = i
            elif type_ == TokenType.USER_DEFINED:
                self._added_words[token] = i
            else:
                vocab[token] = i
        self._special_pattern = _any_of(self._special)
        self._added_word_pattern = _any_of(self._added_words)

        if self._sentencepiece:
            spec = _sentencepiece_spec(vocab, _per_token(metadata, "scores", 0.0))
            add_bos = True
        else:
            rules = _pre_tokenizer(metadata)
            spec = _byte_level_spec(vocab, required(metadata, "tokenizer.ggml.merges"), rules)
            add_bos = rules.add_bos
        self._bpe = _build(spec)
        self._add_bos = bool(metadata.get("tokenizer.ggml.add_bos_token", add_bos))
        self._add_space = bool(metadata.get("tokenizer.ggml.add_space_prefix", self._sentencepiece))

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The ids of a whole prompt, which begin with one BOS token if the model expects it.

        Args:
            text: The prompt.
            special: Read spellings such as `<|im_end|>` as special tokens. Only for trusted text.
        """
        return self._encode_parts(self._split_special(text) if special else [text])

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The ids that ask for the next reply. Only the template can spell special tokens.

        Args:
            messages: The conversation, each turn with a "role" and a "content".
            **variables: Settings that the template reads, such as `enable_thinking=False`.

        Raises:
            ValueError: There is no template, or it fails, or it leaves out a message.
        """
        if self.chat_template is None:
            raise ValueError("the model file has no chat template")
        ids = {"bos_token": self._bos, "eos_token": self._eos}
        spellings = {name: "" if i is None else self._tokens[i] for name, i in ids.items()}
        mask = Mask(self._special)
        markup = render_chat(
            self.chat_template, mask.hide(messages), spellings | mask.hide(variables)
        )
        parts = self._split_special(markup)
        return self._encode_parts(mask.reveal(p) if isinstance(p, str) else p for p in parts)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of these ids, without control tokens. Broken UTF-8 becomes U+FFFD."""
        return "".join(self.decode_stream(ids))

    def decode_stream(self, ids: Iterable[SupportsIndex]) -> Iterator[str]:
        """Yields that text as the ids arrive, holding back the bytes of an unfinished character."""
        return codecs.iterdecode(self._byte_stream(ids), "utf-8", errors="replace")

    def _split_special(self, markup: str) -> list[str | int]:
        return _split(markup, self._special_pattern, self._special)

    def _encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += [part] if isinstance(part, int) else self._encode_text(part)
        if self._add_bos and self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return ids

    def _encode_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for run in _split(text, self._added_word_pattern, self._added_words):
            if isinstance(run, int):
                ids.append(run)
            else:
                ids += self._bpe.encode(" " + run if self._add_space else run).ids
        return ids

    def _byte_stream(self, ids: Iterable[SupportsIndex]) -> Iterator[bytes]:
        opening = False
        for token_id in map(operator.index, ids):
            piece = self._bytes(token_id)
            yield piece.removeprefix(b" ") if opening else piece
            opening = self._add_space and token_id == self._bos  # `encode` put a space here.

    def _bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < len(self._tokens):
            raise ValueError(f"token {token_id} is not in a vocabulary of {len(self._tokens)}")
        token, type_ = self._tokens[token_id], self._types[token_id]
        if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED):
            return b""
        if type_ == TokenType.USER_DEFINED:
            return token.encode()
        if not self._sentencepiece:
            return b"".join(_BYTE_OF_CHAR.get(char, char.encode()) for char in token)
        if type_ == TokenType.BYTE:
            return bytes.fromhex(token[3:5])  # Spelled <0xNN>.
        return token.replace(_SENTENCEPIECE_SPACE, " ").encode()


def _is_special(token: str, type_: int) -> bool:
    # "User-defined" covers both markup, such as <tool_call>, and plain words or runs of spaces.
    if type_ == TokenType.USER_DEFINED:
        return token[:1] + token[-1:] in ("<>", "[]")
    return type_ in (TokenType.CONTROL, TokenType.UNKNOWN)


def _per_token(metadata: Metadata, name: str, default: float) -> list[Any]:
    count = len(metadata["tokenizer.ggml.tokens"])
    values: list[Any] = np.ravel(metadata.get(f"tokenizer.ggml.{name}", [default] * count)).tolist()
    if len(values) != count:
        raise ValueError(f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens")
    return values


def _token_id(metadata: Metadata, name: str, default: int | None = None) -> int | None:
    token_id = metadata.get(f"tokenizer.ggml.{name}_token_id", default)
    # Converters write -1, or its unsigned form, for a token that the model lacks.
    if token_id is None or not 0 <= token_id < len(metadata["tokenizer.ggml.tokens"]):
        return None
    return int(token_id)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    never = "(?!)"
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or never})")


def _split(text: str, pattern: re.Pattern[str], ids: Mapping[str, int]) -> list[str | int]:
    return [ids[run] if i % 2 else run for i, run in enumerate(pattern.split(text)) if run]


def _pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = required(metadata, "tokenizer.ggml.pre")
    if name not in PRE_TOKENIZERS:
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise ValueError(f"unsupported pre-tokenizer {name!r}: supported are {supported}")
    return PRE_TOKENIZERS[name]


def _byte_level_spec(
    vocab: dict[str, int], merges: Sequence[str], rules: PreTokenizer
) -> dict[str, Any]:
    pairs = (merge.partition(" ")[::2] for merge in merges)
    usable = [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    steps.append(
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    )
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": usable,
            "ignore_merges": rules.whole_words,
        },
    }


def _sentencepiece_spec(vocab: dict[str, int], scores: Sequence[float]) -> dict[str, Any]:
    # SentencePiece joins the neighbours that make the best-scoring token, which is BPE with every
    # cut of every token as a merge. It breaks ties leftwards, so a long left half goes first.
    merges = [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    merges.sort(key=lambda pair: (-scores[vocab[pair[0] + pair[1]]], -len(pair[0])))
    return {
        "normalizer": {
            "type": "Replace",
            "pattern": {"String": " "},
            "content": _SENTENCEPIECE_SPACE,
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
    }


def _build(spec: dict[str, Any]) -> Any:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **spec}))
    except Exception as error:  # Before 1.0, tokenizers raises nothing more specific.
        raise ValueError(f"the model file's tokens or merges are damaged: {error}") from None
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
