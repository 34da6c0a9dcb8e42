"""The vocabulary of a checkpoint, with the tokens that its several files add and name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxggml.models._conversion.document import Document
from jaxggml.models._text.vocabulary import NAMED_TOKENS, TokenType

_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")


def read_vocabulary(
    folder: Path, tokenizer: Document, model: Document, options: Document, size: int
) -> tuple[list[str], list[int], dict[str, int]]:
    """`size` tokens and their types, and the ids of those that have a name, such as `eos_token`."""
    entries = {id_: (token, TokenType.NORMAL) for token, id_ in model["vocab"].items()}
    # transformers reads the two old files only where tokenizer_config.json lacks their successor.
    is_old = "added_tokens_decoder" not in options
    for id_, added in _added(folder, tokenizer, options, is_old):
        token, described = added["content"], Document(f"the token {added['content']!r}", added)
        described.refuse_unread("id | content | special | normalized | __type")
        is_control = added.get("special") or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token)
        if entries.get(id_) != (token, TokenType.CONTROL):
            entries[id_] = token, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(entries, default=0) >= size:
        raise ValueError(f"the tokenizer has the id {max(entries)}, but vocab_size is {size}")

    old = Document.read(folder / "special_tokens_map.json", True) if is_old else Document("", {})
    named, ids = {}, {token: id_ for id_, (token, _) in entries.items()}
    for name, token in (*_special(options), *_special(old)):
        id_ = ids.setdefault(token, max(entries, default=-1) + 1)  # transformers appends it.
        if id_ < size:
            entries[id_], named[name] = (token, TokenType.CONTROL), id_
        elif name in ("bos_token", "eos_token"):
            raise ValueError(f"the {name} {token!r} is not in the tokenizer's vocabulary")
    old.refuse_unread(".*_token")

    tokens, types = [], []
    for id_ in range(size):
        token, type_ = entries.get(id_, (f"[PAD{id_}]", TokenType.UNUSED))
        if token == model.get("unk_token"):
            type_ = TokenType.UNKNOWN
        elif model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            type_ = TokenType.BYTE
        tokens.append(token)
        types.append(int(type_))
    return tokens, types, {name: id_ for name, id_ in named.items() if name in NAMED_TOKENS}


def _added(
    folder: Path, tokenizer: Document, options: Document, is_old: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    if is_old and (path := folder / "added_tokens.json").exists():
        yield from ((id_, {"content": token}) for token, id_ in Document.read(path).items())
    yield from ((added["id"], added) for added in tokenizer.get("added_tokens") or ())
    for id_, added in (options.get("added_tokens_decoder") or {}).items():
        yield int(id_), added


def _special(document: Document) -> Iterator[tuple[str, str]]:
    found = [(name, document.get(name)) for name in NAMED_TOKENS]
    for name in _LISTS:
        tokens = document.get(name) or ()
        found += [
            (name, token) for token in (tokens.values() if isinstance(tokens, dict) else tokens)
        ]
    for name, token in found:
        if token:
            yield name, token["content"] if isinstance(token, dict) else token
