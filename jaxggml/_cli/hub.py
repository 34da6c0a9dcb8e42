"""Files from the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub

from jaxggml._gguf.splits import shard_paths

_USUAL_QUANTIZATION = "Q4_K_M"
# Files that go with a model: vision encoders, drafts for speculation, and importance matrices. A
# model that was quantized with one of those may say "imatrix" too, but then also names its format.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|^(?!.*(?i:q\d|fp?\d)).*(?i:imatrix)")
# Elsewhere in a name, these mark a draft or a model that has one built in.
_PERHAPS_A_DRAFT = re.compile(r"[-._](mtp|eagle3|dflash|dspark)[-.]")


def download_gguf(repository: str, name: str | None) -> Path:
    """Fetches a model with all its shards, from `OWNER/NAME[@REVISION][:QUANTIZATION]`."""
    repository, _, quantization = repository.partition(":")
    repository, _, revision = repository.partition("@")
    name = name or _choose(repository, revision or None, quantization)
    return download_files(repository, shard_paths(name), revision or None)


def download_files(repository: str, names: Iterable[str], revision: str | None) -> Path:
    """The path of the first file. The others lie beside it."""
    with _reaching(repository):
        paths = [huggingface_hub.hf_hub_download(repository, n, revision=revision) for n in names]
    return Path(paths[0])


def _choose(repository: str, revision: str | None, quantization: str) -> str:
    with _reaching(repository):
        files = huggingface_hub.list_repo_files(repository, revision=revision)
    models = sorted({shard_paths(f)[0] for f in files if f.endswith(".gguf")})
    models = [name for name in models if not _COMPANION.search(Path(name).name)]
    models = [name for name in models if not _PERHAPS_A_DRAFT.search(name)] or models
    if not models:
        raise ValueError(f"{repository} has no GGUF file")
    if len(models) == 1 and not quantization:
        return models[0]
    wanted = quantization or _USUAL_QUANTIZATION
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    if len(matches) != 1:
        raise ValueError(
            f"{repository} has {len(matches) or 'no'} {wanted} files: "
            f"name one of {', '.join(matches or models)}"
        )
    return matches[0]


@contextlib.contextmanager
def _reaching(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub passes on its HTTP client's errors, which share no base.
        raise OSError(f"could not download {repository}: {error}") from error
