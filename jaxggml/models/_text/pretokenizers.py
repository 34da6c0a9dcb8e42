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
# The letters that have a case, as DeepSeek-V2's tokenizer lists them.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    r"\s?[!-/:-~" "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _gpt4(number: str, marks: bool = False) -> str:
    """With `marks`, combining marks stay in their words."""
    word = _WORD_LEAD + (r"[\p{L}\p{M}]+" if marks else r"\p{L}+")
    signs = r" ?[^\s\p{L}" + r"\p{M}" * marks + r"\p{N}]+[\r\n]*"
    return "|".join([_ANY_CONTRACTION, word, number, signs, _SPACES])


def _kimi() -> str:
    """Cuts as `_cased` does, but keeps Han characters apart from all other letters."""
    upper, lower = (case[:-1] + r"&&[^\p{Han}]]" for case in (_UPPER, _LOWER))
    words = [
        f"{_WORD_LEAD}{case}{_ANY_CONTRACTION}?"
        for case in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    ]
    return "|".join([r"[\p{Han}]+", *words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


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
    ("glm4", "glm5"): PreTokenizer((_gpt4(r"\p{N}{1,3}"),), whole_words=True),
    ("dbrx", "smaug-bpe"): PreTokenizer((_gpt4(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_gpt4(r"\p{N}"),), nfc=True),
    ("qwen35",): PreTokenizer((_gpt4(r"\p{N}", marks=True),)),
    ("stablelm2", "megrez"): PreTokenizer((_gpt4(r"\p{N}"),)),
    ("tekken", "pixtral"): PreTokenizer((_cased(r"\p{N}"),), whole_words=True, add_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(
        (_cased(r"\p{N}{1,3}", f"{_ANY_CONTRACTION}?"),), whole_words=True
    ),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_V2),
    ("deepseek-v3",): PreTokenizer(_DEEPSEEK_V3),
    ("kimi-k2",): PreTokenizer((_kimi(),), whole_words=True),
}

PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names}
