"""Stream text from a model."""

from __future__ import annotations

import argparse
import itertools
from typing import TYPE_CHECKING

from jaxggml import models
from jaxggml._cli import loading, options, output

if TYPE_CHECKING:
    from jaxggml.models import Tokenizer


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
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    file = loading.open_model(args)
    model, tokenizer = loading.load_for_text(file, args)
    chat = tokenizer.chat_template is not None and not args.no_conversation
    prompt = _encode(args, tokenizer, chat)
    limit = None if args.n_predict == -1 else args.n_predict
    context = args.ctx_size or model.config.context_length
    loading.warn_of_context(model, context)
    sampling = options.sampling(args, file.metadata)
    with output.meter("Prompt", "token") as progress:
        steps = models.stream(
            model,
            [prompt],
            max_tokens=limit,
            context=context,
            stop_tokens=tokenizer.end_ids,
            progress=progress,
            **sampling,
            **options.cache_types(args),
        )
        # The first step feeds the prompt, and the bar must be gone before the text begins.
        steps = itertools.chain(list(itertools.islice(steps, 1)), steps)
    if args.json:
        steps = output.progress(steps, "Generating", "token", limit)
    shown, kept = itertools.tee(token for (token,) in steps if token is not None)
    # SentencePiece puts a space before a reply's first word.
    pieces = (
        piece.removeprefix(" ") if chat and i == 0 else piece
        for i, piece in enumerate(tokenizer.decode_stream(shown))
    )
    if not args.json:
        for piece in itertools.chain(pieces, "\n"):
            output.write(piece)
    text, tokens = "".join(pieces), list(kept)

    full = len(prompt) + len(tokens) == context
    stop = "limit" if len(tokens) == limit else "context" if full else "end"
    if args.json:
        ids = {"tokens": tokens, "prompt_tokens": prompt}
        output.write_json({"text": text, "stop": stop, "seed": sampling["seed"], **ids})
    elif stop == "context":
        output.note(f"stopped: the context of {context} tokens is full")


def _encode(args: argparse.Namespace, tokenizer: Tokenizer, chat: bool) -> list[int]:
    text = args.file_text if args.prompt is None else args.prompt
    if chat:
        turns = {"system": args.system_prompt, "user": text}
        messages = [{"role": role, "content": t} for role, t in turns.items() if t is not None]
        return tokenizer.encode_chat(messages)
    if args.system_prompt is not None:
        raise ValueError("--system-prompt needs a chat template, and the model file has none")
    return tokenizer.encode(text)
