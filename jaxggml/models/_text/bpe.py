"""Ordinary text to ids: byte-level BPE and SentencePiece, on the `tokenizers` library."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxggml.models._metadata import Metadata, required
from jaxggml.models._text.pretokenizers import PRE_TOKENIZERS
from jaxggml.models._text.vocabulary import TokenType, Vocabulary

SENTENCEPIECE_SPACE = "\u2581"
# Without a token for what it cannot spell, the library drops it. No text matches this one, because
# every pre-tokenizer cuts it in two.
_UNSPELLABLE = "no token"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# Keys that would change the ids, and that no supported model turns on.
_UNSUPPORTED = (
    *("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"),
    *("precompiled_charsmap", "dna_auto_tags"),
)

Pairs = list[tuple[str, str]]


class Bpe:
    adds_bos: bool  # Whether a text begins with BOS, where the file does not say.

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, sentencepiece: bool) -> None:
        for key in (f"tokenizer.ggml.{name}" for name in _UNSUPPORTED):
            if key in metadata and any(np.ravel(metadata[key])):
                raise ValueError(f"unsupported tokenizer setting: {key}")
        words, self._size = vocabulary.words, len(vocabulary.tokens)
        stand_ins = [_UNSPELLABLE]  # They get the ids after the vocabulary's own.
        types = vocabulary.types
        self._unknown = types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None
        model = {"type": "BPE", "unk_token": _UNSPELLABLE, "fuse_unk": True}
        spec: dict[str, Any]
        if sentencepiece:
            spec, self.adds_bos, nfc = {"pre_tokenizer": None}, True, False
            merges = _usable(metadata.get("tokenizer.ggml.merges", ()), words)
            merges = merges or _merges_by_score(words, vocabulary.per_token("scores", 0.0))
            model |= {"byte_fallback": True}
            # The library wants a token for every byte, or for none.
            if len(lacking := [token for token in _BYTE_TOKENS if token not in words]) < 256:
                stand_ins += lacking
        else:
            name = required(metadata, "tokenizer.ggml.pre")
            if name not in PRE_TOKENIZERS:
                supported = ", ".join(sorted(PRE_TOKENIZERS))
                raise ValueError(f"unsupported pre-tokenizer {name!r}: supported are {supported}")
            rules = PRE_TOKENIZERS[name]
            spec = {"pre_tokenizer": _byte_level(rules.patterns)}
            self.adds_bos, nfc = rules.add_bos, rules.nfc
            merges = _usable(required(metadata, "tokenizer.ggml.merges"), words)
            model |= {"ignore_merges": rules.whole_words}
        steps = [{"type": "NFC"}] if metadata.get("tokenizer.ggml.normalizer.nfc", nfc) else []
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SENTENCEPIECE_SPACE}
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps + [spaces] * sentencepiece}
        spec["model"] = model | {
            "vocab": words | {token: i for i, token in enumerate(stand_ins, self._size)},
            "merges": merges,
        }
        self._library = build(spec)

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text has the lone surrogate {text[error.start]!r}") from None
        ids: list[int] = self._library.encode(text).ids
        if self._are_known(ids):
            return ids
        if self._unknown is not None:
            return [i if i < self._size else self._unknown for i in ids]
        encode = self._library.encode
        lacking = (c for c in dict.fromkeys(text) if not self._are_known(encode(c).ids))
        raise ValueError(f"the model's vocabulary cannot spell {next(lacking, text[:60])!r}")

    def _are_known(self, ids: list[int]) -> bool:
        return max(ids, default=-1) < self._size


def build(spec: Mapping[str, Any]) -> Any:
    """The library's tokenizer for the contents of a tokenizer.json."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **spec}))
    except Exception as error:  # Before 1.0, tokenizers raises nothing more specific.
        raise ValueError(f"the model file's tokens or merges are damaged: {error}") from None
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _byte_level(patterns: Iterable[str]) -> dict[str, Any]:
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    steps.append(
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    )
    return {"type": "Sequence", "pretokenizers": steps}


def _usable(merges: Iterable[str], words: Mapping[str, int]) -> Pairs:
    pairs = (merge.partition(" ")[::2] for merge in merges)
    return [(a, b) for a, b in pairs if a in words and b in words and a + b in words]


def _merges_by_score(words: Mapping[str, int], scores: Sequence[float]) -> Pairs:
    # SentencePiece joins the neighbours that make the best-scoring token, which is BPE with every
    # cut of every token as a merge. It breaks ties leftwards, so a long left half goes first.
    merges = [
        (token[:cut], token[cut:])
        for token in words
        for cut in range(1, len(token))
        if token[:cut] in words and token[cut:] in words
    ]
    return sorted(merges, key=lambda pair: (-scores[words[pair[0] + pair[1]]], -len(pair[0])))
