"""How byte-level BPE vocabularies cut text into words.

A GGUF file gives only a name, `tokenizer.ggml.pre`, so the rules have to live here. They are those
of the models' own tokenizers, which llama.cpp's only approximate.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each one cuts the pieces left by the one before.
    whole_words: bool = False  # A word found in the vocabulary skips the merges.
    add_bos: bool = False  # This and the next are for files that do not say.
    nfc: bool = False  # Whether a letter and its accent are first composed into one character.


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CONTRACTION = f"(?i:{_CONTRACTION})"
GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# Letters without a case, and combining marks, count as both cases.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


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
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "granite-docling"): PreTokenizer((GPT2,)),
    ("mpt", "olmo"): PreTokenizer((GPT2,), nfc=True),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer((r"\p{N}", GPT2)),
    ("command-r",): PreTokenizer((r"\p{N}", GPT2), nfc=True),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(
        (_gpt4(r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_gpt4(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_gpt4(r"\p{N}"),), nfc=True),
    ("stablelm2", "megrez"): PreTokenizer((_gpt4(r"\p{N}"),)),
    ("tekken", "pixtral"): PreTokenizer((_cased(r"\p{N}"),), whole_words=True, add_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(
        (_cased(r"\p{N}{1,3}", f"{_ANY_CONTRACTION}?"),), whole_words=True
    ),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}

PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names}
