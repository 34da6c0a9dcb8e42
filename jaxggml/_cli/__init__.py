"""The `jaxggml` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from jaxggml._cli import bench, generate, info, perplexity, quantize

_COMMANDS = {
    "generate": generate,
    "info": info,
    "perplexity": perplexity,
    "bench": bench,
    "quantize": quantize,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ModuleNotFoundError as error:
        # The commands import these libraries late, so that `info` and `--help` work without.
        return _fail(f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]")
    except (ValueError, OSError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
        return _fail(str(error) or repr(error))
    return 0


def _fail(message: str) -> int:
    print("jaxggml: error:", *message.split(), file=sys.stderr)
    return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxggml", description="Run GGUF models in JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
