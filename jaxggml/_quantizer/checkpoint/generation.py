"""GGUF's metadata for how a checkpoint says to generate: where to stop, and how to sample."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxggml.models._conversion.document import Document

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# These change nothing at 1. Other settings that GGUF has no key for must be empty, zero or false.
_ONES = (
    "num_beams",
    "num_beam_groups",
    "typical_p",
    "encoder_repetition_penalty",
    "guidance_scale",
)
# How long, how many and how fast are the caller's business.
_HARMLESS = r"""
    _.* | .*_version | do_sample | max_(length|new_tokens|time|cache_len) | num_return_sequences
    | (bos|pad|decoder_start)_token_id | output_.* | return_dict.* | use_(cache|mtp) | cache_.*
    | .*compile.* | .*assistant.* | .*_lookbehind | prompt_lookup_num_tokens | prefill_chunk_size
    | low_memory | renormalize_logits | remove_invalid_values | chat_format | trust_remote_code
    # For beams alone.
    | length_penalty | early_stopping
"""


def generation_metadata(
    folder: Path, configs: Iterable[Document], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Old checkpoints have these in config.json, which generation_config.json overrides."""
    generation = Document.read(folder / "generation_config.json", optional=True)
    size = len(metadata["tokenizer.ggml.tokens"])
    values: dict[str, Any] = {}
    ends = [metadata[key] for key in ["tokenizer.ggml.eos_token_id"] if key in metadata]
    for document in (*configs, generation):
        for name in _ONES:
            document.expect(name, 1, None)
        for name, key in _SAMPLING.items():
            if (value := document.get(name)) is not None:
                if not isinstance(value, int | float) or value < (-1 if name == "top_k" else 0):
                    document.refuse(name, "not a number from 0 up")
                values[f"general.sampling.{key}"] = int(value) if name == "top_k" else float(value)
        if suppressed := _ids(document, "suppress_tokens", size):
            values["tokenizer.ggml.suppress_tokens"] = suppressed
        ends += _ids(document, "eos_token_id", size)
    generation.refuse_unread(_HARMLESS)

    ends = list(dict.fromkeys(ends))
    # llama.cpp has three keys for them. Ollama's list takes any number.
    values |= {
        f"tokenizer.ggml.{name}_token_id": i
        for name, i in zip(("eos", "eot", "eom"), ends, strict=False)
    }
    if len(ends) > 3:
        values["tokenizer.ggml.eos_token_ids"] = ends
    return values


def _ids(document: Document, key: str, size: int) -> list[int]:
    given = document.get(key)
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(i, int) for i in ids):
        document.refuse(key, "not token ids")
    return [i for i in ids if 0 <= i < size]  # The model can give no other.
