"""Whole models beside llama-bench, in tokens per second, with our memory and start-up time."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

# Nothing here starts a JAX backend, so that each program has the card to itself.
from benchmarks import model_files, peer
from jaxggml import QType
from jaxggml.models._cache import empty
from jaxggml.models.layers import CacheRequest

Result = dict[str, Any]


class Run(NamedTuple):
    """One process of each program. llama-bench has no test of several sequences."""

    prompt: int = 0
    generated: int = 128
    depth: int = 0
    cache_type: str = "f16"
    sequences: int = 1

    def flags(self) -> list[object]:
        sizes = ["-p", self.prompt, "-n", self.generated, "-d", self.depth]
        return [*sizes, "-ctk", self.cache_type, "-ctv", self.cache_type]

    def cache_bytes(self, model: model_files.Model) -> int:
        """What its longest test fills. Spare room in the cache counts against us."""
        sizes = self.sequences, self.depth + max(self.prompt, self.generated)
        request = CacheRequest(*sizes, *[QType(self.cache_type)] * 2, False, None)
        cache = jax.eval_shape(lambda: empty(model.decoder()[0], request))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.layers))


RUNS = {
    "speed": Run(prompt=4096),
    "depth": Run(depth=8192, cache_type="q8_0"),
    "batch": Run(sequences=16),
}
PARTS = {"llama-3-8b": [*RUNS, "start"], "qwen3-30b-a3b": ["speed"]}
_USUAL_MODELS = list(PARTS)
PARTS["qwen3.5-27b"] = ["speed", "start"]
PARTS |= {
    name: ["speed"]
    for name in ("qwen3.5-27b-nvfp4", "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "glm-4.7-flash")
}
PARTS |= {"llama-3-8b-iq": ["speed"], "granite-1b-a400m": ["speed"]}

OUR_BENCH = (sys.executable, "-m", "jaxggml", "bench", "--json")
_PEER_FLAGS = ("-o", "json", "-fa", 1, "-ub", 4096, "-b", 4096)
_FIRST_PROMPT = 32


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parts = [*RUNS, "start"]
    parser.add_argument("--models", nargs="+", choices=list(PARTS), default=_USUAL_MODELS)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--folder", type=Path, help="keeps the model files for next time (default: a temporary one)"
    )
    parser.add_argument("--repetitions", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--no-peer", action="store_true", help="skip llama-bench")
    other.add_argument("--llama-bench", type=Path, metavar="PATH", help="default: build the peer's")
    return parser.parse_args(argv)


def call_program(*command: object, **environment: str) -> tuple[list[Result], float]:
    """A program's JSON, and the seconds until it began to print it."""
    words, start = list(map(str, command)), time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        assert process.stdout
        text = process.stdout.read(1)
        seconds = time.perf_counter() - start
        text += process.stdout.read()
    if process.returncode:
        raise SystemExit(f"status {process.returncode} from {' '.join(words)}")
    return json.loads(text), seconds


def model_file(name: str, model: model_files.Model, folder: Path) -> Path:
    path = folder / f"{name}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")  # So that an interrupted file is never reused.
        model_files.write(model, partial)
        partial.rename(path)
    return path


def _speed(program: str, row: Result, run: Run) -> Result:
    test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
    test += f" @ d{run.depth}, {run.cache_type.upper()} cache" if run.depth else ""
    test += f" x {run.sequences} sequences" if run.sequences > 1 else ""
    return {"test": test, "program": program, "value": row["avg_ts"], "unit": "tokens/s", **row}


def _measure(name: str, path: Path, run: Run, arguments: argparse.Namespace) -> Iterator[Result]:
    flags = ["-m", path, "-r", arguments.repetitions, *run.flags()]
    rows, _ = call_program(*OUR_BENCH, *flags, "-np", run.sequences)
    ours = [_speed("jaxggml", row, run) for row in rows]
    yield from ours
    # The peak is that of the whole process. The CPU reports none.
    if peak := rows[-1]["peak_bytes_in_use"]:
        file, cache = path.stat().st_size, run.cache_bytes(model_files.MODELS[name])
        yield {
            "test": f"peak beyond file and cache, {' and '.join(row['test'] for row in ours)}",
            "program": "jaxggml",
            "value": (peak - file - cache) / 1e9,
            "unit": "GB",
            "peak_bytes_in_use": peak,
            "file_bytes": file,
            "cache_bytes": cache,
        }
    if arguments.llama_bench and run.sequences == 1:
        rows, _ = call_program(arguments.llama_bench, *_PEER_FLAGS, *flags, GGML_CUDA_GRAPH_OPT="1")
        yield from (_speed("llama.cpp", row, run) for row in rows)


def _start(path: Path) -> Iterator[Result]:
    """`generate` needs a vocabulary, so this times a `bench` that samples a first token twice."""
    with tempfile.TemporaryDirectory() as compiled:
        for state in ("cold", "warm"):
            _, seconds = call_program(
                *OUR_BENCH,
                *("-m", path, "-p", _FIRST_PROMPT, "-n", 0, "-r", 1),
                JAX_ENABLE_COMPILATION_CACHE="true",
                JAX_COMPILATION_CACHE_DIR=compiled,
                # As the command sets it for its own folder.
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            )
            test = f"first token, {state}"
            yield {"test": test, "program": "jaxggml", "value": seconds, "unit": "s"}


def _results(arguments: argparse.Namespace, folder: Path) -> Iterator[Result]:
    for name in arguments.models:
        for part in filter(arguments.only.__contains__, PARTS[name]):
            path = model_file(name, model_files.MODELS[name], folder)
            found = _start(path) if part == "start" else _measure(name, path, RUNS[part], arguments)
            yield from ({"model": name, **result} for result in found)


def main(argv: list[str] | None = None) -> None:
    arguments, results = _arguments(argv), []
    if not (arguments.no_peer or arguments.llama_bench):
        arguments.llama_bench = peer.build("llama-bench") / "llama-bench"
    print("| Model | Test | Program | Result |\n|---|---|---|--:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        for result in _results(arguments, arguments.folder or Path(temporary)):
            spread = f" ± {result['stddev_ts']:.2f}" if "stddev_ts" in result else ""
            row = "| {model} | {test} | {program} | {value:,.2f}{0} {unit} |"
            print(row.format(spread, **result), flush=True)
            results.append(result)
            if arguments.json:  # Each time, so that a run cut short keeps what it has.
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
