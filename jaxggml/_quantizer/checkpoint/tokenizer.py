"""GGUF's metadata for a Hugging Face checkpoint's tokenizer.json and the files beside it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxggml._files import read_text
from jaxggml._quantizer.checkpoint.added_tokens import read_vocabulary
from jaxggml.models._conversion import Conversion, Document
from jaxggml.models._text.bpe import SENTENCEPIECE_SPACE, build
from jaxggml.models._text.pretokenizers import GPT2, PRE_TOKENIZERS
from jaxggml.models._text.vocabulary import NAMED_TOKENS

Json = Mapping[str, Any]

_HARMLESS_OPTIONS = r"""
    _.* | .*_version | unsloth.* | backend | is_local | local_files_only | from_slow | use_fast
    | name_or_path | revision | trust_remote_code | .*_(class|file) | tokenizer_type | vocab_size
    # For batches, and for the class's other methods.
    | (model_)?max_len(gth)? | pad(ding)?_.* | padding | truncation.* | stride | model_input_names
    | errors | trim_offsets | response_(schema|template) | use_default_system_prompt | .*_token
    # Decoding here gives the text back as it was, and text never spells special tokens.
    | clean_up_tokenization_spaces | (spaces_between|split)_special_tokens | sanitize_control_tokens
    # tokenizer.json decides these.
    | legacy | fix_mistral_regex
"""
_DECODERS = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SENTENCEPIECE_SPACE}
_PREFIX = {"type": "Prepend", "prepend": SENTENCEPIECE_SPACE}


def tokenizer_metadata(folder: Path, conversion: Conversion, size: int) -> dict[str, Any]:
    """For a model that has embeddings for `size` tokens, which may be more than there are."""
    settings, tokenizer = conversion.config, Document.read(folder / "tokenizer.json")
    options = Document.read(folder / "tokenizer_config.json", optional=True)
    model = tokenizer.within("model")
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"unsupported tokenizer: {model['type']}, not BPE")
    tokens, types, named = read_vocabulary(folder, tokenizer, model, options, size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    normalizers = list(_steps(tokenizer.get("normalizer")))
    values: dict[str, Any] = {
        "tokens": tokens,
        "token_type": types,
        "merges": list(map(" ".join, merges)),
        "normalizer.nfc": {"type": "NFC"} in normalizers,
    }
    normalizers = [step for step in normalizers if step != {"type": "NFC"}]
    steps = list(_steps(tokenizer.get("pre_tokenizer")))
    if model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in steps):
        values |= _sentencepiece(
            tokens, merges, _spacing(normalizers, steps, options, settings, tokens)
        )
        values["model"], whole_words = conversion.tokenizer_model, False
    else:
        if normalizers:
            tokenizer.refuse("normalizer", "not NFC or none")
        options.expect("add_prefix_space", False, None)
        name = _pre_tokenizer(steps, bool(model.get("ignore_merges")))
        values |= {"model": "gpt2", "pre": name}
        whole_words = PRE_TOKENIZERS[name].whole_words
    if bool(model.get("ignore_merges")) != whole_words and not _merges_reach_all(model, merges):
        model.refuse("ignore_merges", "which no GGUF tokenizer of this kind can say")

    if "bos_token" not in named and (bos := settings.get("bos_token_id")) in range(size):
        named["bos_token"] = bos
    values |= _framing(tokenizer, named)
    values |= {f"{NAMED_TOKENS[name]}_token_id": id_ for name, id_ in named.items()}
    templates = _templates(folder, options)

    if any(step["type"] not in _DECODERS for step in _steps(tokenizer.get("decoder"))):
        tokenizer.refuse("decoder", "which is neither byte-level nor SentencePiece's")
    tokenizer.refuse_unread("version | truncation | padding")
    model.refuse_unread("fuse_unk")
    options.refuse_unread(_HARMLESS_OPTIONS)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | templates


def _steps(stage: Json | None) -> Iterator[Json]:
    """Of a stage such as the normalizer, which may be a sequence of others."""
    if stage and stage["type"] == "Sequence":
        for name in ("normalizers", "pretokenizers", "processors", "decoders"):
            for inner in stage.get(name, ()):
                yield from _steps(inner)
    elif stage:
        yield stage


def _sentencepiece(
    tokens: Sequence[str], merges: Sequence[Any], scheme: str | None
) -> dict[str, Any]:
    # llama.cpp reads no merges here, but orders them by the scores of what they make.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
    values = {"scores": scores, "add_space_prefix": scheme != "never"}
    return values | ({"metaspace.prepend_scheme": scheme} if scheme else {})


def _spacing(
    normalizers: list[Json],
    steps: list[Json],
    options: Document,
    settings: Document,
    tokens: Sequence[str],
) -> str | None:
    """Metaspace's scheme, or None for SentencePiece's own space before every text."""
    scheme: str | None
    match normalizers, steps:
        case _, [{"type": "Metaspace"} as step] if normalizers in ([], [_SPACES]):
            metaspace = Document("the pre-tokenizer", step)
            metaspace.expect("replacement", SENTENCEPIECE_SPACE)
            if step.get("split", True) and any(
                SENTENCEPIECE_SPACE in token[1:] for token in tokens
            ):
                metaspace.refuse("split", "so no token may span a space, but some do")
            scheme = step.get(
                "prepend_scheme", "always" if step.get("add_prefix_space", True) else "never"
            )
        # Gemma's cuts at spaces, but its normalizer has replaced them all.
        case _, [{"type": "Split", "pattern": {"String": " "}}] if normalizers == [_SPACES]:
            scheme = "never"
        case _, [] if normalizers in ([_SPACES], [_PREFIX, _SPACES], [_SPACES, _PREFIX]):
            scheme = None if _PREFIX in normalizers else "never"
        case _:
            raise ValueError(
                f"unsupported steps in tokenizer.json: {json.dumps(normalizers + steps)}"
            )
    # Only for Llama does transformers build this part anew from tokenizer_config.json.
    adds, is_llamas = options.get("add_prefix_space"), settings.get("model_type") == "llama"
    if is_llamas and (options.get("tokenizer_class") or "").startswith("LlamaTokenizer"):
        return "never" if adds is False else "always" if options.get("legacy") else "first"
    return scheme


def _pre_tokenizer(steps: Sequence[Json], whole_words: bool) -> str:
    """A name that has these steps, and if there is one, this setting."""
    ends_in_bytes = [step["type"] == "ByteLevel" for step in steps] == [False] * (
        len(steps) - 1
    ) + [True]
    patterns = tuple(filter(None, map(_pattern_of, steps)))
    names = [name for name, rules in PRE_TOKENIZERS.items() if rules.patterns == patterns]
    if not names or not ends_in_bytes:
        raise ValueError(f"unsupported pre-tokenizer in tokenizer.json: {json.dumps(steps)}")
    return min(names, key=lambda name: PRE_TOKENIZERS[name].whole_words != whole_words)


def _pattern_of(step: Json) -> str | None:
    """None if the step cuts nothing. What no name stands for gives a pattern that none has."""
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            cut = step.get("behavior", "Isolated"), step.get("invert", False)
            # A pattern that ends so matches everything, and then to keep its matches is the same.
            if cut == ("Isolated", False) or (
                cut == ("Removed", True) and pattern.endswith(r"|\s+")
            ):
                return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return json.dumps(step)


def _merges_reach_all(model: Document, merges: Sequence[Any]) -> bool:
    """Whether a word in the vocabulary is that one token also without being looked up whole."""
    words, made = model["vocab"], {left + right for left, right in merges}
    bpe = build({"model": {"type": "BPE", "vocab": words, "merges": merges}})
    # Special tokens are in some vocabularies too, but the pre-tokenizer cuts their spellings up.
    candidates = (
        word for word in words if word in made or not re.fullmatch(r"[<\[].*\w.*[>\]]", word)
    )
    return all(bpe.encode(word).ids == [words[word]] for word in candidates)


def _framing(tokenizer: Document, named: dict[str, int]) -> dict[str, bool]:
    """Whether the post-processor puts BOS before a text and EOS after it. It may name them."""
    before, after = [], []
    for step in _steps(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            ids = [piece and step["special_tokens"][piece]["ids"] for piece in pieces]
            before += [i for each in ids[: ids.index(None)] for i in each]
            after += [i for each in ids[ids.index(None) + 1 :] for i in each or [-1]]
        elif step["type"] != "ByteLevel":
            tokenizer.refuse("post_processor", "not a template")
    for name, added in (("bos_token", before), ("eos_token", after)):
        if added and added != [named.setdefault(name, added[0])]:
            tokenizer.refuse("post_processor", f"which adds another token than the {name}")
    return {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _templates(folder: Path, options: Document) -> dict[str, Any]:
    """As in transformers, templates in files of their own replace those in the JSON files."""
    of_processor = Document.read(folder / "chat_template.json", optional=True).get("chat_template")
    given = options.get("chat_template") or of_processor or {}
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (path := folder / "chat_template.jinja").exists():
        paths["default"] = path
    sources = {name: read_text(path) for name, path in paths.items()}
    sources = sources or ({"default": given} if isinstance(given, str) else given)

    named = {
        re.sub(r"\W", "_", name): source for name, source in sources.items() if name != "default"
    }
    metadata: dict[str, Any] = {f"tokenizer.chat_template.{n}": s for n, s in named.items()}
    if named:
        metadata["tokenizer.chat_templates"] = list(named)
    if "default" in sources:
        metadata["tokenizer.chat_template"] = sources["default"]
    for name, token in options.items():
        is_own = (
            name.endswith("_token") and name not in NAMED_TOKENS and isinstance(token, str | dict)
        )
        if is_own and any(re.search(rf"\b{re.escape(name)}\b", s) for s in sources.values()):
            options.refuse(name, "and the chat template reads it, but GGUF has no key for it")
    return metadata
