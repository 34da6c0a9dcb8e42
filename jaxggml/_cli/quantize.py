"""Quantize a GGUF file or a Hugging Face checkpoint into a new GGUF file."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import math
import re
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import jax
import numpy as np

from jaxggml._cli import output
from jaxggml._core.qtype import QType
from jaxggml._gguf.header import ALIGNMENT_KEY
from jaxggml._gguf.layout import TensorInfo
from jaxggml._gguf.splits import shard_paths, under_shard_name
from jaxggml._gguf.writer import write_gguf
from jaxggml._quantizer.imatrix import read_imatrix
from jaxggml._quantizer.mixes import MIXES, Mix

if TYPE_CHECKING:
    from jaxggml._quantizer.stream import Stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="a GGUF file, or a folder with safetensors")
    add("output", type=Path, metavar="OUT", help="the GGUF file to write")
    add("type", type=str.upper, choices=MIXES, metavar="TYPE", help="one of %(choices)s")
    add("--imatrix", type=Path, metavar="FILE", help="importances from llama-imatrix")
    for flag, meaning in (
        ("--pure", "give every matrix the mix's main format"),
        ("--allow-requantize", "accept tensors that are quantized already"),
        ("--leave-output-tensor", "copy output.weight as it is"),
        ("--dry-run", "show the result's types and size, and write nothing"),
    ):
        add(flag, action="store_true", help=meaning)
    add("--output-tensor-type", type=_format, metavar="FORMAT", help="for the output matrix")
    add("--token-embedding-type", type=_format, metavar="FORMAT", help="for the embeddings")
    add(
        "--tensor-type",
        type=_override,
        action="append",
        default=[],
        metavar="REGEX=FORMAT",
        help="for the matrices whose names contain a match; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    from jaxggml._quantizer.checkpoint import read_checkpoint
    from jaxggml._quantizer.plan import Recipe, plan
    from jaxggml._quantizer.stream import Stream, read_gguf

    mix = MIXES[args.type]
    if mix.needs_imatrix and args.imatrix is None and not args.dry_run:
        raise ValueError(f"{args.type} needs --imatrix: without one, so few bits ruin a model")
    is_checkpoint = args.input.is_dir() or args.input.suffix == ".safetensors"
    metadata, tensors = (read_checkpoint if is_checkpoint else read_gguf)(args.input)
    _check_output(args.output, args.input, args.imatrix, is_checkpoint)
    imatrix = args.imatrix and read_imatrix(args.imatrix)
    if imatrix and not imatrix.squares.keys() & tensors.keys():
        raise ValueError(f"{args.imatrix} is for another model: it names none of these tensors")
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)[1:]}
    changes = plan(tensors, metadata, Recipe(mix, **options), has_imatrix=bool(imatrix))
    stream = Stream(tensors, changes, imatrix)
    if mix.needs_imatrix and imatrix:
        _check_importances(changes, stream, args.imatrix)
    if not args.dry_run:
        write(args.output, stream, mix, _new_metadata(metadata, args.imatrix, stream))
    _report(stream.infos, len(stream.importances), args.json)


def _format(name: str) -> QType:
    try:
        qtype = QType(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if qtype in (QType.F8_E4M3, QType.NVFP4):
        raise argparse.ArgumentTypeError(f"{qtype} needs a scale tensor, which this does not write")
    return qtype


def _override(text: str) -> tuple[re.Pattern[str], QType]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text} is not of the form REGEX=FORMAT")
    try:
        return re.compile(pattern, re.IGNORECASE), _format(name)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{pattern} is no regular expression: {error}") from None


def _check_output(path: Path, source: Path, imatrix: Path | None, is_checkpoint: bool) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if is_checkpoint:
        folder = source if source.is_dir() else source.parent
        inputs = [file for file in folder.iterdir() if file.suffix != ".gguf"]
    else:
        inputs = list(map(Path, shard_paths(under_shard_name(str(source)))))
    if any(file and file.exists() and path.samefile(file) for file in (*inputs, imatrix)):
        raise ValueError(f"cannot write {path}: it is one of the inputs")


def _check_importances(changes: Mapping[str, QType], stream: Stream, imatrix: Path) -> None:
    """llama-imatrix leaves out the embeddings and the head, which the mixes give more bits."""
    for name, qtype in changes.items():
        has_few_bits = 8 * qtype.block_bytes / qtype.block_size < 3.25
        if has_few_bits and name.startswith("blk.") and name not in stream.importances:
            raise ValueError(
                f"{imatrix} lacks {name}, which {qtype} would ruin without it; "
                "give it more bits with --tensor-type"
            )


def _new_metadata(
    metadata: Mapping[str, Any], imatrix: Path | None, stream: Stream
) -> dict[str, Any]:
    kept = {k: v for k, v in metadata.items() if not k.startswith("quantize.imatrix.")}
    kept.pop(ALIGNMENT_KEY, None)  # llama-quantize would keep the key, but not the alignment.
    if imatrix:
        kept["quantize.imatrix.file"] = imatrix.name
        kept["quantize.imatrix.entries_count"] = np.uint32(len(stream.importances))
    return kept


def write(path: Path, stream: Stream, mix: Mix, metadata: Mapping[str, Any]) -> None:
    """Quantizes on the CPU, under a progress bar, and notes the mix in the metadata."""
    of_mix = {
        "general.file_type": np.uint32(mix.file_type),
        "general.quantization_version": np.uint32(gguf.GGML_QUANT_VERSION),
    }
    total = sum(math.prod(info.shape) for info in stream.infos)
    with (
        _unwinding_on_sigterm(),
        jax.default_device(jax.devices("cpu")[0]),
        output.progress(None, "Quantizing", " weights", total) as bar,
    ):
        bar.unit_scale = True
        stream.progress = bar.update
        write_gguf(path, stream, {**metadata, **of_mix})


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that the unfinished file is removed, as it is after Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _report(infos: Sequence[TensorInfo], weighted: int, as_json: bool) -> None:
    groups = collections.defaultdict(list)
    for info in sorted(infos, key=lambda info: -info.nbytes):
        groups[_type_name(info)].append(info)
    size, weights = sum(i.nbytes for i in infos), sum(math.prod(i.shape) for i in infos)
    if as_json:
        types = {info.name: _type_name(info) for info in infos}
        output.write_json(
            {"bytes": size, "weights": weights, "with_importance": weighted, "tensors": types}
        )
        return
    rows = [
        (name, str(len(group)), f"{sum(info.nbytes for info in group) / 2**20:,.1f}")
        for name, group in [*groups.items(), ("all", list(infos))]
    ]
    output.write_table([("type", "tensors", "MiB"), *rows], numeric=(1, 2))
    bits = 8 * size / max(weights, 1)
    output.write(f"{bits:.2f} bits per weight; {weighted} tensors have an importance\n")


def _type_name(info: TensorInfo) -> str:
    return QType(info.type_id).name if info.type_id in set(QType) else info.data_dtype.name
