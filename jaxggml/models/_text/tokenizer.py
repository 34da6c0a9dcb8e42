"""Text to token ids and back, from the vocabulary in a GGUF file."""

import codecs
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from jaxggml.models._metadata import Metadata, required
from jaxggml.models._text.bpe import SENTENCEPIECE_SPACE, Bpe
from jaxggml.models._text.chat import Chat, Message
from jaxggml.models._text.marked import markup_of
from jaxggml.models._text.vocabulary import NAMED_TOKENS, TokenType, Vocabulary

_TEMPLATE_KEY = "tokenizer.chat_template"
# SentencePiece's own rule, which has no name in files: a space before each text, whatever it is.
_EVERY_TEXT = "sentencepiece"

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
        ValueError: The vocabulary is incomplete, or its kind or one of its settings is unknown.
    """

    end_ids: frozenset[int]
    chat_template: str | None

    def __init__(self, metadata: Metadata) -> None:
        kind = required(metadata, "tokenizer.ggml.model")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(
                f"unsupported tokenizer {kind!r}: only 'gpt2' (byte-level BPE), "
                "'llama' (SentencePiece) and 'gemma4' are supported"
            )
        self._sentencepiece = kind != "gpt2"
        self._vocabulary = Vocabulary(metadata, self._sentencepiece)
        self._bpe = Bpe(metadata, self._vocabulary, self._sentencepiece)
        self._add_bos = bool(metadata.get("tokenizer.ggml.add_bos_token", self._bpe.adds_bos))
        self._spacing = _spacing(metadata, adds_space=kind == "llama")
        self._templates = {
            key.removeprefix(_TEMPLATE_KEY)[1:] or "default": source
            for key, source in metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE_KEY}.") and isinstance(source, str) and source
        }
        self.chat_template = self._templates.get("default")
        self.end_ids = self._vocabulary.end_ids

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The ids of a whole prompt, which begin with one BOS token if the model expects it.

        Args:
            text: The prompt.
            special: Read spellings such as `<|im_end|>` as special tokens. Only for trusted text.

        Raises:
            ValueError: The vocabulary cannot spell a character, and has no token for the unknown.
        """
        ids = self._encode_parts(self._vocabulary.special.split(text) if special else [text])
        bos = self._vocabulary.bos
        return [bos, *ids] if self._add_bos and bos is not None and ids[:1] != [bos] else ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The ids that ask for the next reply, as transformers' `apply_chat_template` has them.

        Special tokens come only from the template, and from the markup in the model's own replies.

        Args:
            messages: The conversation. Each has a "role", and a "content" or "tool_calls".
            chat_template: The name of another of the file's templates, or a template's source.
            continue_final_message: Whether to end within the last message, for the model to go on.
            **variables: What the template reads, such as `tools` or `enable_thinking=False`.

        Raises:
            ValueError: There is no template, or it fails, or it leaves out a message.
        """
        vocabulary, source = self._vocabulary, self._template(chat_template, variables.get("tools"))
        ids = {name: vocabulary.named(key) for name, key in NAMED_TOKENS.items()}
        named = {name: vocabulary.tokens[i] for name, i in ids.items() if i is not None}
        boundaries = [
            vocabulary.tokens[i] for i in (*self.end_ids, vocabulary.bos) if i is not None
        ]
        chat = Chat(
            source, vocabulary.special, boundaries, {"bos_token": "", "eos_token": ""} | named
        )
        prompt = chat.prompt(messages, variables, continue_final_message)
        return self._encode_parts(vocabulary.special.split(str.__str__(prompt), markup_of(prompt)))

    def decode(self, ids: Iterable[SupportsIndex], *, special: bool = False) -> str:
        """The text of these ids. Broken UTF-8 becomes U+FFFD.

        Args:
            ids: The tokens.
            special: Whether to spell control tokens too, as for a reply that goes back in a chat.
        """
        return "".join(self.decode_stream(ids, special=special))

    def decode_stream(
        self, ids: Iterable[SupportsIndex], *, special: bool = False
    ) -> Iterator[str]:
        """Yields that text as the ids arrive, holding back the bytes of an unfinished character."""
        return codecs.iterdecode(self._byte_stream(ids, special), "utf-8", errors="replace")

    def _template(self, asked: str | None, tools: Any) -> str:
        if asked is not None:
            if asked.isidentifier() and asked not in self._templates:
                raise ValueError(f"the model file has no chat template named {asked!r}")
            return self._templates.get(asked, asked)
        is_replaced = self.chat_template != self._templates.get("default")
        if tools is not None and "tool_use" in self._templates and not is_replaced:
            return self._templates["tool_use"]
        if self.chat_template is None:
            others = f" by default; name one of {', '.join(self._templates)}" * bool(
                self._templates
            )
            raise ValueError(f"the model file has no chat template{others}")
        return self.chat_template

    def _encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            for run in (
                [part] if isinstance(part, int) else self._vocabulary.added_words.split(part)
            ):
                ids += (
                    [run] if isinstance(run, int) else self._bpe.encode(self._spaced(run, not ids))
                )
        return ids

    def _spaced(self, text: str, is_first: bool) -> str:
        wanted = self._spacing == "always" or (self._spacing == "first" and is_first)
        lacking = wanted and not text.startswith((" ", SENTENCEPIECE_SPACE))
        return " " + text if lacking or self._spacing == _EVERY_TEXT else text

    def _byte_stream(self, ids: Iterable[SupportsIndex], special: bool) -> Iterator[bytes]:
        vocabulary, spaced = self._vocabulary, False
        for token_id in map(operator.index, ids):
            piece = self._bytes(token_id, special)
            yield piece.removeprefix(b" ") if spaced else piece
            # Whether `encode` would put a space here that was not in its text.
            if special:
                token = vocabulary.tokens[token_id]
                splits = token in vocabulary.special.ids or token in vocabulary.added_words.ids
                spaced = splits and self._spacing == _EVERY_TEXT
            else:
                spaced = token_id == vocabulary.bos and self._spacing != "never"

    def _bytes(self, token_id: int, special: bool) -> bytes:
        tokens = self._vocabulary.tokens
        if not 0 <= token_id < len(tokens):
            raise ValueError(f"token {token_id} is not in a vocabulary of {len(tokens)}")
        token, type_ = tokens[token_id], self._vocabulary.types[token_id]
        if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED):
            return token.encode() if special and type_ != TokenType.UNUSED else b""
        if type_ == TokenType.USER_DEFINED:
            return token.encode()
        if not self._sentencepiece:
            return b"".join(_BYTE_OF_CHAR.get(char, char.encode()) for char in token)
        if type_ == TokenType.BYTE:
            return bytes.fromhex(token[3:5])  # Spelled <0xNN>.
        return token.replace(SENTENCEPIECE_SPACE, " ").encode()


def _spacing(metadata: Metadata, adds_space: bool) -> str:
    """Which texts get a space before them: transformers' schemes add one only where it lacks."""
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    if key not in metadata:
        adds = metadata.get("tokenizer.ggml.add_space_prefix", adds_space)
        return _EVERY_TEXT if adds else "never"
    if not isinstance(scheme := metadata[key], str) or scheme not in ("never", "first", "always"):
        raise ValueError(f"{key} must be never, first or always, not {scheme!r:.60}")
    return scheme
