"""Stream text from a model, chat with it, or answer a file of requests."""

from __future__ import annotations

import argparse
import dataclasses
import sys

from jaxggml._cli import loading, options, output
from jaxggml._cli.replies import Replier
from jaxggml._cli.requests import answer_requests
from jaxggml.models import Completion, Engine
from jaxggml.models._engine.engine import OneCall


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument(
        "prompt", nargs="?", type=options.text, help="the user's message, or the text to continue"
    )
    prompt.add_argument(
        "-f",
        "--file",
        type=options.file_text,
        dest="file_text",
        metavar="FILE",
        help="read the prompt from a UTF-8 file",
    )
    prompt.add_argument(
        "-i", "--interactive", action="store_true", help="chat, with a message on each line"
    )
    prompt.add_argument(
        "--requests",
        type=options.file_text,
        metavar="FILE",
        help="answer each line of a JSON Lines file",
    )
    parser.add_argument(
        "--stop",
        type=options.text,
        action="append",
        default=[],
        metavar="TEXT",
        help="end the reply before this text; may be repeated",
    )
    parser.add_argument(
        "-n",
        "--n-predict",
        type=options.number(int, -1),
        default=-1,
        metavar="N",
        help="stop after N tokens (default: -1, no limit)",
    )
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=options.number(int, 0),
        default=0,
        metavar="N",
        help="most tokens in the prompt and the output together (default: 0, the model's limit)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "-sys", "--system-prompt", type=options.text, metavar="TEXT", help="the system message"
    )
    mode.add_argument(
        "-no-cnv",
        "--no-conversation",
        action="store_true",
        help="continue the prompt as it is, without the chat template",
    )
    options.add_model(parser)
    options.add_sampling(parser)
    options.add_speculation(parser)
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    if args.interactive and (args.json or args.no_conversation):
        raise ValueError("--interactive takes neither --json nor --no-conversation")
    replier = _replier(args)
    if args.interactive:
        _chat(replier)
    elif args.requests is not None:
        answer_requests(replier, args.requests, args.json)
    else:
        prompt = replier.encode(args.file_text if args.prompt is None else args.prompt)
        reply = _stream(replier, prompt, is_shown=not args.json)
        if args.json:
            output.write_json(replier.result(prompt, replier.sampling, reply) | _guesses(replier))
    if (stats := replier.engine.stats).proposed_tokens:
        counts = f"{stats.accepted_tokens:,} of {stats.proposed_tokens:,}"
        output.note(f"accepted {counts} guesses ({stats.acceptance_rate:.0%})")


def _replier(args: argparse.Namespace) -> Replier:
    file = loading.open_model(args)
    model, tokenizer = loading.load_for_text(file, args)
    is_chat = tokenizer.chat_template is not None and not args.no_conversation
    if not is_chat and (args.interactive or args.system_prompt is not None):
        option = "--interactive" if args.interactive else "--system-prompt"
        raise ValueError(f"{option} needs a chat template, and the model file has none")
    context = args.ctx_size or model.config.context_length
    loading.warn_of_context(model, context)
    engine = (Engine if args.interactive else OneCall)(
        model,
        tokenizer,
        draft=loading.draft(args),
        draft_tokens=args.draft_max,
        context=context,
        max_sequences=1 if args.requests is None else None,
        **options.cache_types(args),
    )
    limit = None if args.n_predict == -1 else args.n_predict
    sampling = options.sampling(args, file.metadata)
    sampling = dataclasses.replace(sampling, max_tokens=limit, stop=args.stop)
    return Replier(engine, tokenizer, sampling, is_chat, args.system_prompt)


def _guesses(replier: Replier) -> dict[str, int]:
    stats = replier.engine.stats
    counts = {"proposed_tokens": stats.proposed_tokens, "accepted_tokens": stats.accepted_tokens}
    return counts if stats.proposed_tokens else {}


def _chat(replier: Replier) -> None:
    messages = replier.opening()
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = _stream(replier, replier.tokenizer.encode_chat(asked), is_shown=True)
        except ValueError as error:  # Such as a message that is too long. The chat is as it was.
            output.note(f"error: {error}")
            continue
        # The text lacks the reply's markup, but the tokens go on into a stop string.
        marked = replier.tokenizer.decode(reply.tokens, special=True)
        content = reply.text if replier.sampling.stop else marked
        messages = [*asked, {"role": "assistant", "content": replier.trimmed(content)}]


def _stream(replier: Replier, prompt: list[int], is_shown: bool) -> Completion:
    engine, limit = replier.engine, replier.sampling.max_tokens
    reply, before = engine.add(prompt, replier.sampling), engine.stats
    with output.progress(None, "Prompt", "token", len(prompt)) as bar:
        while not (reply.tokens or reply.finish_reason):
            engine.step()
            done = engine.stats.fed_tokens + engine.stats.reused_tokens
            bar.update(done - before.fed_tokens - before.reused_tokens - bar.n)
    if is_shown:
        _show(replier, reply)
    else:
        with output.progress(None, "Generating", "token", limit) as bar:
            while not reply.finish_reason:
                engine.step()
                bar.update(len(reply.tokens) - bar.n)
    if reply.error:
        raise ValueError(reply.error)
    if is_shown and replier.result(prompt, replier.sampling, reply)["stop"] == "context":
        output.note(f"stopped: the context of {len(prompt) + len(reply.tokens)} tokens is full")
    return reply


def _show(replier: Replier, reply: Completion) -> None:
    shown = 0
    while True:
        text = replier.trimmed(reply.text)
        output.write(text[shown:])
        shown = len(text)
        if reply.finish_reason:
            break
        replier.engine.step()
    if shown or not reply.error:
        output.write("\n")
