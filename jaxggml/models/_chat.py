"""Turning a conversation into token ids with the chat template of a GGUF file."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxggml.models._tokenizer import Tokenizer

Message = Mapping[str, str]

_FIRST_SURROGATE = 0xD800


def encode_chat(tokenizer: Tokenizer, template: str, messages: Sequence[Message]) -> list[int]:
    """The ids that ask for a reply. Only the template can spell special tokens."""
    # While the template runs, each character that could begin a special token is swapped for a
    # lone surrogate, which valid text never holds. The template can still trim and join messages.
    initials = "".join({spelling[:1] for spelling in tokenizer.special})
    stand_ins = "".join(chr(_FIRST_SURROGATE + i) for i in range(len(initials)))
    hide, reveal = str.maketrans(initials, stand_ins), str.maketrans(stand_ins, initials)
    hidden = [{**message, "content": message["content"].translate(hide)} for message in messages]

    markup = _render(tokenizer, template, hidden)
    for i, message in enumerate(hidden):
        edited = [*hidden[:i], {**message, "content": message["content"] + "?"}, *hidden[i + 1 :]]
        if _render(tokenizer, template, edited) == markup:
            raise ValueError(f"the chat template ignores the {message['role']} message")

    parts = tokenizer.split_special(markup)
    return tokenizer.encode(*(p.translate(reveal) if isinstance(p, str) else p for p in parts))


def _render(tokenizer: Tokenizer, template: str, messages: Sequence[Message]) -> str:
    # Templates are written for the settings and helpers that Hugging Face transformers provides.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    try:
        return sandbox.from_string(template).render(
            messages=messages,
            add_generation_prompt=True,
            bos_token="" if tokenizer.bos is None else tokenizer.tokens[tokenizer.bos],
            eos_token="" if tokenizer.eos is None else tokenizer.tokens[tokenizer.eos],
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=_strftime_now,
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {str(error) or repr(error)}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, **options: Any) -> str:
    # Jinja's own filter escapes HTML and everything outside ASCII.
    options["ensure_ascii"] = False
    return json.dumps(value, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)
