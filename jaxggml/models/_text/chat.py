"""From a chat to its prompt, in which only the template and the model's own markup are special."""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxggml.models._text.marked import Marked, as_markup, hidden, joined
from jaxggml.models._text.sandbox import render
from jaxggml.models._text.vocabulary import Spellings

Message = Mapping[str, Any]

# Templates build tokens such as <|user|> from a role. Any other role is text.
_ROLES = (
    "system",
    "developer",
    "user",
    "assistant",
    "model",
    "tool",
    "function",
    "ipython",
    "observation",
)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Templates put these around a reply's reasoning, and mention them in instructions.
_REASONING_TOKEN = re.compile(r"think|thought|reason|channel", re.IGNORECASE)
# A vocabulary may know these turns from other templates than its own.
_TURN_TOKEN = re.compile(
    r"system|developer|user|assistant|observation|role|header|im_(start|end)|(?<![a-z])(turn|inst)(?![a-z])"
    r"|tool.?(response|result|output)",
    re.IGNORECASE,
)
# Digits pass through whatever a template does to a message's case or quotes.
_TAG = "5830274916"


@dataclasses.dataclass(frozen=True)
class Chat:
    source: str
    special: Spellings
    boundaries: Collection[str]  # The tokens that begin or end a text.
    named_tokens: Mapping[str, str]  # Such as `bos_token`.

    def prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], continues: bool
    ) -> str:
        """A `Marked` string."""
        chat = [_checked(i, message) for i, message in enumerate(_plain(messages))]
        if not chat:
            raise ValueError("a chat needs at least one message")
        given = _plain(variables)
        if not all(isinstance(tool, dict) for tool in given.get("tools") or ()):
            raise ValueError("each of the tools must be a mapping that holds its JSON schema")
        context = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        context |= {name: as_markup(token) for name, token in self.named_tokens.items()} | given

        turn_tokens = functools.cache(lambda: self._turn_tokens(context))
        chat = [self._with_markup(message, turn_tokens) for message in chat]
        text = self._continued(chat, context) if continues else render(self.source, chat, context)
        self._check_nothing_is_dropped(chat, context)
        return text

    def _with_markup(
        self, message: dict[str, Any], turn_tokens: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        """The model's own text keeps its special tokens, but for those that make turns."""

        def mark(text: str) -> str:
            runs = self.special.pattern.split(text)
            kept = (
                r if i % 2 and r not in turn_tokens() else hidden(r) for i, r in enumerate(runs)
            )
            return Marked(text, "".join(kept))

        if message["role"] in ("assistant", "model"):
            own = message.keys() & {"content", *_REASONING_KEYS}
            message = message | {key: _plain(message[key], mark) for key in own}
        return (
            message | {"role": as_markup(role)} if (role := message["role"]) in _ROLES else message
        )

    def _turn_tokens(self, context: Mapping[str, Any]) -> set[str]:
        """Those that the template puts around messages, found by giving it a few short chats."""

        def tokens(*messages: Message, **variables: Any) -> Counter[str]:
            with contextlib.suppress(ValueError):  # Not every template takes every role.
                text = render(self.source, messages, {**context, "documents": None, **variables})
                return Counter(self.special.pattern.findall(text))
            return Counter()

        system, user, reply = ({"role": r, "content": "a"} for r in ("system", "user", "assistant"))
        plain = {"tools": None, "add_generation_prompt": True}
        found = tokens(user, reply, user, **plain) + tokens(system, user, **plain)
        if not found:
            found = Counter(self.special.pattern.findall(self.source))

        # What a tool's result adds to its call. The tokens of the call are the model's own.
        schema = {
            "name": "f",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        calling = user, {**reply, "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": "a"}
        tooled = {
            "tools": [{"type": "function", "function": schema}],
            "add_generation_prompt": False,
        }
        found += tokens(*calling, result, **tooled) - tokens(*calling, **tooled)

        turns = {*found, *filter(_TURN_TOKEN.search, self.special.ids)}
        return {token for token in turns if not _REASONING_TOKEN.search(token)} | {*self.boundaries}

    def _continued(self, chat: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text."""
        if context["add_generation_prompt"]:
            raise ValueError("continue_final_message and add_generation_prompt exclude each other")
        text = render(self.source, [*chat[:-1], _tagged(chat[-1], f"{_TAG} ")], context)
        if (end := text.rfind(_TAG)) < 0:
            raise ValueError("the last message has no text in the prompt that could be continued")
        # A template that trims the tag's space would have trimmed the message's own.
        return text[:end] if text.startswith(f"{_TAG} ", end) else text[:end].rstrip()

    def _check_nothing_is_dropped(
        self, chat: list[dict[str, Any]], context: Mapping[str, Any]
    ) -> None:
        """Templates drop parts of the model's own turns on purpose, but not what it was told."""
        told = [i for i, message in enumerate(chat) if message["role"] in ("system", "user")]
        tagged = list(chat)
        for i in told:
            tagged[i] = _tagged(chat[i], f" {_TAG}-{i}.")
        try:
            shown = set(re.findall(rf"{_TAG}-(\d+)\.", render(self.source, tagged, context)))
        except ValueError:
            return  # It took offence at a tag, so it reads the messages.
        for i in told:
            if str(i) not in shown and tagged[i] != chat[i]:
                raise ValueError(f"the chat template ignores the {chat[i]['role']} message")


def _plain(value: Any, convert: Callable[[str], str] = str.__str__) -> Any:
    """A copy as JSON-like data, with `convert` applied to the strings that are not keys."""
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, np.generic):
        return _plain(value.item(), convert)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), convert)
    if hasattr(value, "model_dump"):  # Pydantic's models, as in OpenAI's client.
        return _plain(value.model_dump(), convert)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item, convert) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [_plain(item, convert) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _checked(index: int, message: Any) -> dict[str, Any]:
    """As in transformers, None means absent, and reasoning goes by each name that templates use."""
    pairs = message.items() if isinstance(message, dict) else ()
    message = {key: value for key, value in pairs if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or (role in ("system", "user") and len(message) == 1):
        raise ValueError(f"message {index} must be a mapping with a 'role' and a 'content'")
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return dict(message)


def _tagged(message: dict[str, Any], tag: str) -> dict[str, Any]:
    """With `tag` at the end of its text, if it has any."""
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": joined([content, tag])}
    parts = list(content) if isinstance(content, list | tuple) else []
    for i, part in reversed(list(enumerate(parts))):
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            parts[i] = part | {"text": joined([part["text"], tag])}
            return message | {"content": parts}
    return message
