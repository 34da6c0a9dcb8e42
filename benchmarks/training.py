"""LoRA training steps with Adam in bfloat16: tokens per second, memory and compile time."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

# Only `measure` starts a JAX backend. Each case has a process, and so a peak of memory, of its own.
import jaxggml as jg
from benchmarks import model_files
from benchmarks.models import Result, call_program, model_file
from benchmarks.tables import print_header


class Case(NamedTuple):
    model: str
    matrices: str
    remat: bool = False

    def __str__(self) -> str:
        return f"{self.model}, {self.matrices}" + ", remat" * self.remat


MATRICES = {"attention": "attn_", "attention and experts": "attn_|_exps", "all matrices": ""}
CASES = [
    Case("llama-3-8b", "attention"),
    Case("llama-3-8b", "all matrices"),
    Case("llama-3-8b", "all matrices", remat=True),
    Case("qwen3-30b-a3b", "attention"),
    Case("qwen3-30b-a3b", "attention and experts"),
    Case("qwen3-30b-a3b", "attention and experts", remat=True),
    Case("smollm2-135m", "all matrices"),
    Case("smollm2-135m", "all matrices", remat=True),
]
_COLUMNS = {
    "tokens_per_second": "Tokens/s",
    "planned_gb": "GB beyond the weights: planned",
    "peak_gb": "At the peak",
    "trace_seconds": "Seconds to trace",
    "compile_seconds": "To compile",
}
# With its default order of work, XLA's CPU backend undoes what `remat` saves.
_REMAT_ON_CPU = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--only", default="llama|qwen", metavar="REGEX", help="the rows (default: %(default)s)")
    add("--tokens", type=int, default=2048, help="in a step's one sequence (default: %(default)s)")
    add("--rank", type=int, default=16, help="default: %(default)s")
    add("--steps", type=int, default=5, help="those that are timed (default: %(default)s)")
    add("--layers", type=int, metavar="N", help="default: as in the real model")
    add(
        "--folder", type=Path, help="keeps the model files for next time (default: a temporary one)"
    )
    add("--peft", metavar="PYTHON", help="also time each Llama in this Python's PEFT")
    add("--json", type=Path, metavar="PATH", help="also write the results here")
    add("--measure", nargs=2, help=argparse.SUPPRESS)  # A file and a case, for a process to run.
    return parser.parse_args(argv)


def measure(path: Path, case: Case, arguments: argparse.Namespace) -> Result:
    model, _ = jg.models.load(path, dtype="bfloat16")
    pattern = re.compile(MATRICES[case.matrices])
    shapes = {name: shape for name, shape in model.adapter_shapes().items() if pattern.search(name)}
    adapters = jg.models.init_adapters(jax.random.key(0), shapes, arguments.rank)
    optimizer, (device, *_) = optax.adam(1e-4), jax.devices()
    state = jax.jit(optimizer.init)(adapters)
    text = np.random.default_rng(0).integers(
        model.config.vocabulary, size=(1, arguments.tokens + 1)
    )

    def loss(adapters: Any, model: jg.models.Model, text: jax.Array) -> jax.Array:
        adapted = model.with_adapters(adapters)
        return adapted.cross_entropy(text[:, :-1], text[:, 1:], remat=case.remat).mean()

    def step(adapters: Any, state: Any, model: jg.models.Model, text: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(adapters, model, text)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(adapters, updates), state, value

    start = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(adapters, state, model, text)
    traced = time.perf_counter()
    compiled = lowered.compile(_REMAT_ON_CPU if case.remat and device.platform == "cpu" else None)
    times, losses = [time.perf_counter()], []
    for _ in range(2 + arguments.steps):  # The first two are not timed.
        adapters, state, value = jax.block_until_ready(compiled(adapters, state, model, text))
        times.append(time.perf_counter())
        losses.append(float(value))
    if not np.isfinite(losses).all():
        raise SystemExit(f"the loss is not finite: {losses}")

    weights, plan = sum(x.nbytes for x in jax.tree.leaves(model)), compiled.memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    planned = plan.argument_size_in_bytes + results + plan.temp_size_in_bytes
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")  # The CPU reports none.
    return {
        "device": device.device_kind,
        "tokens_per_second": arguments.tokens / statistics.median(np.diff(times)[2:]),
        "planned_gb": (planned - weights) / 1e9,
        "peak_gb": peak and (peak - weights) / 1e9,
        "trace_seconds": traced - start,
        "compile_seconds": times[0] - traced,
        "losses": losses,
    }


def _results(arguments: argparse.Namespace, folder: Path) -> Iterator[Result]:
    sizes = [f"--{name}={getattr(arguments, name)}" for name in ("tokens", "rank", "steps")]
    for case in (case for case in CASES if re.search(arguments.only, str(case))):
        name, model = case.model, model_files.MODELS[case.model]
        if layers := arguments.layers:
            name, model = f"{name}-{layers}-layers", dataclasses.replace(model, layers=layers)
        ours = sys.executable, "-m", "benchmarks.training", "--measure"
        path = model_file(name, model, folder)
        (row,), _ = call_program(*ours, path, case, *sizes, JAX_ENABLE_COMPILATION_CACHE="false")
        yield {"case": str(case), **row}
        if arguments.peft and model.architecture == "llama":
            keys = {"block_count": model.layers, "vocab_size": model.vocabulary, **model.keys}
            flags = ["--attention"] * (case.matrices == "attention") + ["--remat"] * case.remat
            script = Path(__file__).with_name("training_peft.py")
            # -P keeps this folder's modules from hiding those that transformers imports.
            (row,), _ = call_program(arguments.peft, "-P", script, json.dumps(keys), *sizes, *flags)
            yield {"case": f"{case}: PEFT on bfloat16 weights", **row}


def main(argv: list[str] | None = None) -> None:
    arguments, results = _arguments(argv), []
    if arguments.measure:
        path, name = arguments.measure
        case = next(case for case in CASES if str(case) == name)
        return print(json.dumps([measure(Path(path), case, arguments)]))
    print_header(["Device", *_COLUMNS.values()], title="Case")
    with tempfile.TemporaryDirectory() as temporary:
        for result in _results(arguments, arguments.folder or Path(temporary)):
            cells = [f"{result[key]:,.2f}" if result.get(key) else "" for key in _COLUMNS]
            print("|", " | ".join([result["case"], result["device"], *cells]), "|", flush=True)
            results.append(result)
            if arguments.json:  # Each time, so that a run cut short keeps what it has.
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
