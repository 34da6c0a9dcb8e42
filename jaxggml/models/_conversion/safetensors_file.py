"""The tensors of one safetensors file."""

import functools
from pathlib import Path

import safetensors

from jaxggml._files import mistaken_download
from jaxggml.models._conversion.stored import Array, Stored


def tensors_of(file: Path) -> dict[str, Stored]:
    def read(name: str) -> Array:
        # Opened anew, so that the pages of earlier tensors do not stay resident.
        with safetensors.safe_open(file, "numpy") as opened:
            tensor: Array = opened.get_tensor(name)
        return tensor

    with file.open("rb") as opened:
        if mistake := mistaken_download(opened.read(256)):
            raise ValueError(f"{file} is not a safetensors file: {mistake}")
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            headers = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {
                name: Stored(tuple(h.get_shape()), h.get_dtype(), functools.partial(read, name))
                for name, h in headers.items()
            }
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file}: {error}") from None
