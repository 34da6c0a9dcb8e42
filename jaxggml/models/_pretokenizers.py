"""How byte-level BPE vocabularies cut text into words.

A GGUF file gives only a name, `tokenizer.ggml.pre`, so the rules have to live here.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each one cuts the pieces left by the one before.
    whole_words: bool = False  # A word found in the vocabulary skips the merges.
    add_bos: bool = False  # For files that do not say.


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CONTRACTION = "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in llama.cpp, a letter outside ASCII counts as both cases, and a combining mark as neither.
_UPPER = r"[^\P{L}a-z]"
_LOWER = r"[^\P{L}A-Z]"
_CJK = "(?:(?!\\s)[\u0800-\u9fa5\uac00-\ud7ff])+"


def _gpt4(number: str) -> str:
    word = _WORD_LEAD + r"\p{L}+"
    return "|".join([_ANY_CONTRACTION, word, number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased(number: str, suffix: str = "") -> str:
    """Also cuts where a capital follows a small letter."""
    words = [
        f"{_WORD_LEAD}{case}{suffix}" for case in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_FAMILIES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"): PreTokenizer(
        (_gpt4(r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_gpt4(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"): PreTokenizer((_gpt4(r"\p{N}"),)),
    ("tekken",): PreTokenizer((_cased(r"\p{N}"),), whole_words=True, add_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer((_cased(r"\p{N}{1,3}", f"(?:{_ANY_CONTRACTION})?"),)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}

PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names}

# How tokenizer.json spells parts of the patterns above.
_SPELLINGS = {
    f"(?i:{_CONTRACTION})?": f"(?:{_ANY_CONTRACTION})?",
    f"(?i:{_CONTRACTION})": _ANY_CONTRACTION,
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": _UPPER,
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": _LOWER,
}


def name_of_steps(steps: Sequence[Mapping[str, Any]], whole_words: bool) -> str:
    """A name for the pre-tokenizer that has these steps in tokenizer.json."""
    patterns = tuple(filter(None, map(_pattern_of, steps)))
    names = [name for name, rules in PRE_TOKENIZERS.items() if rules.patterns == patterns]
    if not names:
        raise ValueError(f"unsupported pre-tokenizer in tokenizer.json: {json.dumps(steps)}")
    return min(names, key=lambda name: PRE_TOKENIZERS[name].whole_words != whole_words)


def _pattern_of(step: Mapping[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    pattern: str = step.get("pattern", {}).get("Regex", step["type"])
    for theirs, ours in _SPELLINGS.items():
        pattern = pattern.replace(theirs, ours)
    return pattern
