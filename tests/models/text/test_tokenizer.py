import jax.numpy as jnp
import pytest
from tiny_llama import (
    CONTROL,
    SPECIAL,
    UNUSED,
    USER_DEFINED,
    byte_level_vocabulary,
    sentencepiece_vocabulary,
)

from jaxggml.models import Tokenizer
from jaxggml.models._text.bpe import _UNSPELLABLE
from jaxggml.models._text.pretokenizers import PRE_TOKENIZERS

AWKWARD_TEXT = "Naïve  café\r\n\t日本語 🦙🦙 x² 12345 I'LL \x00\xad\u00a0   "


def pieces(tokenizer, text, **options):
    return [tokenizer._vocabulary.tokens[i] for i in tokenizer.encode(text, **options)]


def test_byte_level_merges_apply_in_order():
    assert pieces(Tokenizer(byte_level_vocabulary(["b c", "a b"])), "abc") == ["a", "bc"]
    assert pieces(Tokenizer(byte_level_vocabulary(["a b", "b c"])), "abc") == ["ab", "c"]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 aB ' S"),
        ("smollm", "1 2 3 4 aB ' S"),
        ("llama-bpe", "<s> 123 4 aB 'S"),
        ("dbrx", "123 4 aB 'S"),
        ("qwen2", "1 2 3 4 aB 'S"),
        ("tekken", "<s> 1 2 3 4 a B 'S"),
        ("gpt-4o", "123 4 a B 'S"),
    ],
)
def test_merges_stop_at_the_pre_tokenizers_word_ends(pre, expected):
    merges = ["1 2", "12 3", "123 4", "a B", "' S"]
    assert pieces(Tokenizer(byte_level_vocabulary(merges, pre=pre)), "1234aB'S") == expected.split()


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["abc"]), ("dbrx", ["a", "bc"])])
def test_llama_3_takes_a_known_word_whole(pre, expected):
    metadata = byte_level_vocabulary(["b c", "a b", "ab c"], pre=pre)
    assert pieces(Tokenizer(metadata | {"tokenizer.ggml.add_bos_token": False}), "abc") == expected


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_byte_level_round_trip(pre):
    tokenizer = Tokenizer(byte_level_vocabulary(["c a", "Ġ ca"], pre=pre))
    assert tokenizer.decode(tokenizer.encode(AWKWARD_TEXT)) == AWKWARD_TEXT


@pytest.mark.parametrize("pre", ["gpt-4o", "llama4", "tekken", "pixtral"])
@pytest.mark.parametrize("word", ["नमस्ते", "தமிழ்", "สวัสดี", "Привет"])
def test_combining_marks_stay_in_their_words(pre, word):
    metadata = byte_level_vocabulary(pre=pre) | {"tokenizer.ggml.add_bos_token": False}
    spelled = "".join(metadata["tokenizer.ggml.tokens"][byte] for byte in word.encode())
    metadata["tokenizer.ggml.tokens"] += [spelled]
    metadata["tokenizer.ggml.token_type"] += [1]
    # A word is looked up whole, and a capital after a small letter begins the next.
    twice = word * 2 if word == "Привет" else f"{word}\n{word}"
    assert [i for i in Tokenizer(metadata).encode(twice) if i != ord("\n")] == [260, 260]


@pytest.mark.parametrize(
    ("pre", "stated", "composes"),
    [("qwen2", None, True), ("qwen2", False, False), ("gpt-2", None, False), ("gpt-2", True, True)],
)
def test_accents_are_composed_where_the_model_does_so(pre, stated, composes):
    key = {} if stated is None else {"tokenizer.ggml.normalizer.nfc": stated}
    ids = Tokenizer(byte_level_vocabulary(pre=pre) | key).encode("cafe\u0301")
    assert bytes(ids).decode() == ("café" if composes else "cafe\u0301")


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("first", "<s> ▁a </s> a </s> ▁a"),
        ("always", "<s> ▁a </s> ▁a </s> ▁a"),
        ("never", "<s> a </s> a </s> ▁a"),
        (None, "<s> ▁a </s> ▁a </s> ▁ ▁a"),
    ],
)
def test_the_scheme_says_which_texts_get_a_space(scheme, expected):
    key = {"tokenizer.ggml.metaspace.prepend_scheme": scheme} if scheme else {}
    tokenizer = Tokenizer(sentencepiece_vocabulary({"▁": -1, "a": -2, "▁a": -3}) | key)
    assert pieces(tokenizer, "a</s>a</s> a", special=True) == expected.split()
    ids = tokenizer.encode("a</s>a</s> a", special=True)
    assert tokenizer.encode(tokenizer.decode(ids, special=True), special=True) == ids


def test_no_character_vanishes():
    metadata = byte_level_vocabulary()
    metadata["tokenizer.ggml.tokens"][4] = "other"
    with pytest.raises(ValueError, match=r"cannot spell '\\x04'"):
        Tokenizer(metadata).encode("a\x04b")
    with pytest.raises(ValueError, match="lone surrogate"):
        Tokenizer(metadata).encode("a\ud800b")
    metadata = sentencepiece_vocabulary({"▁": -1, "a": -2})
    metadata["tokenizer.ggml.tokens"][3 + ord("b")] = "<0x00>"
    assert pieces(Tokenizer(metadata), "aba") == ["<s>", "▁", "a", "<unk>", "a"]


@pytest.mark.parametrize("end", ["<|eot|>", "<eos>", "[EOS]", "[EOT]", "<turn|>"])
def test_end_tokens_go_by_their_spelling(end):
    assert 260 in Tokenizer(byte_level_vocabulary(extra=SPECIAL | {end: CONTROL})).end_ids


def test_a_word_that_is_spelled_like_an_end_stays_a_word():
    tokenizer = Tokenizer(
        byte_level_vocabulary(["< /", "s >", "</ s>"], extra={"<b>": CONTROL, "<e>": CONTROL})
    )
    assert pieces(tokenizer, "</s>", special=True) == ["</", "s", ">"]


def test_sentencepiece_joins_the_best_score_first():
    letters = dict.fromkeys("▁abc", -9)
    tokenizer = Tokenizer(sentencepiece_vocabulary(letters | {"ab": -2, "bc": -1, "▁a": -3}))
    assert pieces(tokenizer, "abc ab") == ["<s>", "▁a", "bc", "▁", "ab"]


def test_sentencepiece_breaks_ties_leftwards():
    tokenizer = Tokenizer(sentencepiece_vocabulary({"▁" * n: -1e9 for n in range(1, 6)}))
    assert pieces(tokenizer, " " * 7) == ["<s>", "▁▁▁▁▁", "▁▁▁"]


def test_sentencepiece_falls_back_to_bytes():
    tokenizer = Tokenizer(sentencepiece_vocabulary({"▁": -1, "a": -2}))
    assert pieces(tokenizer, "aé") == ["<s>", "▁", "a", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode(AWKWARD_TEXT)) == AWKWARD_TEXT
    assert tokenizer.decode(tokenizer.encode("a")[1:]) == " a"


def test_metadata_turns_off_the_leading_token_and_space():
    switches = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_space_prefix": False}
    tokenizer = Tokenizer(sentencepiece_vocabulary({"▁": -1, "a": -2}) | switches)
    assert pieces(tokenizer, "a a") == ["a", "▁", "a"]


def test_merges_never_build_a_special_token():
    tokenizer = Tokenizer(sentencepiece_vocabulary(dict.fromkeys(["▁", "<", "s", ">", "<s"], -1)))
    assert pieces(tokenizer, "<s>") == ["<s>", "▁", "<s", ">"]


def test_added_words_match_in_text_but_added_markup_does_not():
    extra = SPECIAL | {"  ": USER_DEFINED, "   ": USER_DEFINED, "<b>": USER_DEFINED}
    tokenizer = Tokenizer(byte_level_vocabulary(extra=extra))
    assert pieces(tokenizer, "a   <b>") == ["a", "   ", "<", "b", ">"]
    assert pieces(tokenizer, "a   <b>", special=True) == ["a", "   ", "<b>"]


def test_decoding_streams_whole_characters():
    consumed = []

    def ids():
        for byte in "a🦙b".encode():
            consumed.append(byte)
            yield byte

    stream = Tokenizer(byte_level_vocabulary()).decode_stream(ids())
    assert [(text, len(consumed)) for text in stream] == [("a", 1), ("🦙", 5), ("b", 6)]


def test_decoding_replaces_broken_characters():
    tokenizer = Tokenizer(byte_level_vocabulary())
    assert tokenizer.decode(b"\xffa\xf0\x9f") == "\ufffda\ufffd"


def test_decoding_hides_control_tokens_and_shows_added_ones():
    extra = SPECIAL | {"[PAD7]": UNUSED, "<think>": USER_DEFINED, "é": USER_DEFINED}
    tokenizer = Tokenizer(byte_level_vocabulary(extra=extra))
    assert tokenizer.decode(jnp.arange(256, 256 + len(extra))) == "<think>é"


def test_every_end_of_turn_token_is_known():
    extra = SPECIAL | dict.fromkeys(["<|eot_id|>", "<over>", "<out>", "<other>"], CONTROL)
    named = {"tokenizer.ggml.eot_token_id": 261, "tokenizer.ggml.eom_token_id": 262}
    tokenizer = Tokenizer(byte_level_vocabulary(extra=extra) | named)
    ends = {tokenizer._vocabulary.tokens[i] for i in tokenizer.end_ids}
    assert ends == {"</s>", "<|im_end|>", "<|eot_id|>", "<over>", "<out>"}


def test_a_harmony_reply_shows_its_markup_and_goes_on_after_a_message():
    names = ["<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    tokenizer = Tokenizer(byte_level_vocabulary(extra=SPECIAL | dict.fromkeys(names, CONTROL)))
    ids = tokenizer.encode("".join(names), special=True)
    assert [i in tokenizer.end_ids for i in ids] == [False, False, False, True, True]
    assert tokenizer.decode(ids) == "<|channel|><|message|><|end|>"
    assert tokenizer.encode("<|end|>") == list(b"<|end|>")


@pytest.mark.parametrize("token", [-1, 260])
def test_an_id_outside_the_vocabulary_is_named(token):
    with pytest.raises(ValueError, match=f"token {token} is not in a vocabulary of 260"):
        Tokenizer(byte_level_vocabulary()).decode([token])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "bert", "unsupported tokenizer 'bert'"),
        ("pre", "viking", "unsupported pre-tokenizer 'viking'"),
        ("pre", None, "no tokenizer.ggml.pre"),
        ("merges", None, "no tokenizer.ggml.merges"),
        ("token_type", [1, 1], "token_type has 2 entries for 260 tokens"),
    ],
)
def test_unusable_vocabularies_are_named(key, value, message):
    metadata = byte_level_vocabulary() | {f"tokenizer.ggml.{key}": value}
    with pytest.raises(ValueError, match=message):
        Tokenizer({k: v for k, v in metadata.items() if v is not None})


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS))
def test_the_stand_in_for_unknown_text_matches_no_text(name):
    tokenizer = Tokenizer(byte_level_vocabulary() | {"tokenizer.ggml.pre": name})
    for text in (_UNSPELLABLE, f"a {_UNSPELLABLE} ", " "):
        assert tokenizer.decode(tokenizer.encode(text)) == text
