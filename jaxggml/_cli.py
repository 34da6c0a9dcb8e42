"""The `jaxggml` command."""

import argparse
import itertools
import secrets
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jax

from jaxggml.models import load, stream

_CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _generate(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ValueError, OSError, ImportError, jax.errors.JaxRuntimeError) as error:
        print("jaxggml: error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


def _generate(args: argparse.Namespace) -> None:
    try:
        from jaxggml.models._convert import default_model
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]"
        ) from error

    path = args.model or default_model()
    # Nothing is left to clean up, so these can end the process at once, even while XLA compiles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    model, tokenizer = load(path, precision="highest" if args.precision == "highest" else None)
    if tokenizer is None:
        raise ValueError("the model file has no tokenizer")
    template = None if args.no_conversation else tokenizer.chat_template
    if template:
        turns = {"system": args.system_prompt, "user": args.prompt}
        messages = [{"role": r, "content": text} for r, text in turns.items() if text is not None]
        prompt = tokenizer.encode_chat(messages)
    elif args.system_prompt is None:
        prompt = tokenizer.encode(args.prompt)
    else:
        raise ValueError("--system-prompt needs a chat template, and the model file has none")

    context = args.ctx_size or model.config.context_length
    steps = stream(
        model,
        [prompt],
        max_tokens=None if args.n_predict == -1 else args.n_predict,
        context=context,
        stop_tokens=tokenizer.end_ids,
        min_p=0.05,
        temperature=args.temp,
        seed=secrets.randbits(32) if args.seed == -1 else args.seed,
        key_type=args.cache_type_k,
        value_type=args.cache_type_v,
    )
    shown, counted = itertools.tee(token for (token,) in steps if token is not None)
    for i, text in enumerate(tokenizer.decode_stream(shown)):
        # SentencePiece puts a space before a reply's first word.
        _write(text.removeprefix(" ") if template and i == 0 else text)
    _write("\n")
    count = len(list(counted))
    if len(prompt) + count == context and count != args.n_predict:
        print(f"jaxggml: stopped: the context of {context} tokens is full", file=sys.stderr)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxggml: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxggml", description="Run GGUF models in JAX.", allow_abbrev=False)
    summary = "Stream text from a Llama or Granite GGUF file."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "generate", help=summary, description=summary, allow_abbrev=False
    )
    command.add_argument("prompt", type=_text, help="the user's message, or the text to continue")
    command.add_argument(
        "-m",
        "--model",
        type=Path,
        metavar="FILE",
        help="the GGUF file (default: download and quantize SmolLM2-135M-Instruct)",
    )
    command.add_argument(
        "-n",
        "--n-predict",
        type=_number(int, -1),
        default=-1,
        metavar="N",
        help="stop after N tokens (default: -1, no limit)",
    )
    command.add_argument(
        "-c",
        "--ctx-size",
        type=_number(int, 0),
        default=0,
        metavar="N",
        help="most tokens in the prompt and the output together (default: 0, the model's limit)",
    )
    command.add_argument(
        "--temp",
        type=_number(float, 0),
        default=0.8,
        metavar="T",
        help="sampling temperature; 0 takes the likeliest token (default: 0.8)",
    )
    command.add_argument(
        "-s",
        "--seed",
        type=_number(int, -1),
        default=-1,
        metavar="N",
        help="seed for sampling (default: -1, a random one)",
    )
    mode = command.add_mutually_exclusive_group()
    mode.add_argument(
        "-sys", "--system-prompt", type=_text, metavar="TEXT", help="the system message"
    )
    mode.add_argument(
        "-no-cnv",
        "--no-conversation",
        action="store_true",
        help="continue the prompt as it is, without the chat template",
    )
    command.add_argument(
        "--precision",
        choices=["default", "highest"],
        default="default",
        help="'highest' never rounds activations, and is slower",
    )
    for letter, part in (("k", "keys"), ("v", "values")):
        command.add_argument(
            f"-ct{letter}",
            f"--cache-type-{letter}",
            type=str.lower,
            choices=_CACHE_TYPES,
            metavar="TYPE",
            help=f"the type of the cached {part}: %(choices)s "
            "(default: f16, or f32 with --precision highest)",
        )
    return parser


def _number(kind: type[int] | type[float], minimum: int) -> Callable[[str], float]:
    maximum = 2**32 - 1

    def number(text: str) -> float:
        value = kind(text)
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"{text} is not between {minimum} and {maximum}")
        return value

    return number


def _text(argument: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("not valid UTF-8") from None
    return argument
