"""`generate --requests`: a result for each line of a JSON Lines file, in their order."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxggml._cli import output
from jaxggml._cli.replies import Replier
from jaxggml.models import Completion, Sampling

_SETTINGS = {field.name for field in dataclasses.fields(Sampling)} - {"logits_function"}
_OTHERS = {"id", "prompt", "messages", "tools"}


class _Line(NamedTuple):
    labels: dict[str, Any]
    prompt: list[int]
    sampling: Sampling
    reply: Completion


def answer_requests(replier: Replier, text: str, as_one_document: bool) -> None:
    """A bad line has a result with an `error`, and the command fails once the others are done."""
    # Not `splitlines`, since a JSON string may hold other separators as they are.
    numbered = [(i, line) for i, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not numbered:
        raise ValueError("the file has no requests")
    lines = [_added(replier, *line) for line in output.progress(numbered, "Reading", "request")]
    if as_one_document:
        output.write_json(list(_results(replier, lines)))
    else:
        for result in _results(replier, lines):
            output.write_json_line(result)
    if failed := [line for line in lines if line.reply.error]:
        raise ValueError(
            f"{len(failed):,} of {len(lines):,} requests failed; the first is on line "
            f"{failed[0].labels['line']}: {failed[0].reply.error}"
        )


def _results(replier: Replier, lines: list[_Line]) -> Iterator[dict[str, Any]]:
    engine = replier.engine
    with output.progress(None, "Generating", "request", len(lines)) as bar:
        for line in lines:
            while not line.reply.finish_reason:
                engine.step()
                bar.update(len(lines) - engine.unfinished - bar.n)
            yield line.labels | replier.result(line.prompt, line.sampling, line.reply)


def _added(replier: Replier, number: int, line: str) -> _Line:
    labels: dict[str, Any] = {"line": number}
    # So that equal lines get different samples.
    sampling = dataclasses.replace(
        replier.sampling, seed=(replier.sampling.seed + number - 1) % 2**32
    )
    try:
        request = _parsed(line)
        labels |= {"id": request["id"]} if "id" in request else {}
        if unknown := request.keys() - _SETTINGS - _OTHERS:
            raise ValueError(
                f"{min(unknown)!r} is none of {', '.join(sorted(_SETTINGS | _OTHERS))}"
            )
        settings = {key: _whole(request[key]) for key in request.keys() & _SETTINGS}
        sampling, prompt = dataclasses.replace(sampling, **settings), _prompt(replier, request)
        return _Line(labels, prompt, sampling, replier.engine.add(prompt, sampling))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        return _Line(labels, [], sampling, Completion(finish_reason="error", error=str(error)))


def _parsed(line: str) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} in column {error.colno}") from None
    if not isinstance(request, dict):
        raise ValueError(f"a request must be a JSON object, not {line.strip():.60}")
    json.dumps(request.get("id"), allow_nan=False)  # It has to be written again.
    # Tables that are exported as JSON Lines have nulls for what a row lacks.
    return {key: value for key, value in request.items() if value is not None}


def _whole(value: Any) -> Any:
    """Such a table also has floats throughout a column of integers that has a null."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _prompt(replier: Replier, request: dict[str, Any]) -> list[int]:
    if ("prompt" in request) == ("messages" in request):
        raise ValueError("a request needs either a prompt or messages")
    if "messages" in request:
        messages = request["messages"]
        tools = {"tools": request["tools"]} if "tools" in request else {}
        if not (isinstance(messages, list) and all(isinstance(own, dict) for own in messages)):
            raise TypeError(f"messages must be a list of objects, not {messages!r:.60}")
        if not isinstance(request.get("tools", []), list):
            raise TypeError(f"tools must be a list, not {request['tools']!r:.60}")
        has_system = any(message.get("role") == "system" for message in messages)
        opening = [] if has_system else replier.opening()
        return replier.tokenizer.encode_chat([*opening, *messages], **tools)
    if "tools" in request:
        raise ValueError("tools need messages")
    prompt = request["prompt"]
    return replier.encode(prompt) if isinstance(prompt, str) else prompt
