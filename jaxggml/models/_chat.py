"""Running the chat template of a GGUF file, so that the messages stay plain text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, Any]

_FIRST_SURROGATE = 0xD800


class Mask:
    """Swaps each character that could begin a special token for a lone surrogate.

    Valid text never holds one. A template can still trim and join the masked messages.
    """

    def __init__(self, special: Iterable[str]) -> None:
        initials = "".join({spelling[:1] for spelling in special})
        stand_ins = "".join(chr(_FIRST_SURROGATE + i) for i in range(len(initials)))
        self._hide = str.maketrans(initials, stand_ins)
        self._reveal = str.maketrans(stand_ins, initials)

    def hide(self, value: Any) -> Any:
        """Masks every string in JSON-like data."""
        if isinstance(value, str):
            return value.translate(self._hide)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        return text.translate(self._reveal)


def render_chat(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The markup that asks for a reply to `messages`."""
    conversations = [messages]
    roles = []
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise ValueError(f"message {i} must be a mapping with a 'role' and a 'content'")
        # Templates drop parts of the model's own turns on purpose, but these must all show.
        if message["role"] in ("system", "user") and isinstance(message["content"], str):
            edited = {**message, "content": message["content"] + "?"}
            conversations.append([*messages[:i], edited, *messages[i + 1 :]])
            roles.append(message["role"])

    markup, *changed = _render(template, conversations, variables)
    if markup in changed:
        raise ValueError(f"the chat template ignores the {roles[changed.index(markup)]} message")
    return markup


def _render(
    template: str, conversations: Iterable[Sequence[Message]], variables: Mapping[str, Any]
) -> list[str]:
    # Templates are written for the settings and helpers that Hugging Face transformers provides.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    defaults = {
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
    }
    try:
        program = sandbox.from_string(template, globals=defaults)
        return [program.render(variables, messages=messages) for messages in conversations]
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
