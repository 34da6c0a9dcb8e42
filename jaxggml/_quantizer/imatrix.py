"""The files of llama-imatrix: for each weight, the mean square of each of its inputs."""

import dataclasses
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxggml._gguf.splits import open_model

Squares = dict[str, NDArray[np.float32]]

_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclasses.dataclass(frozen=True)
class Imatrix:
    path: Path
    squares: Squares  # Flat, with one expert after another.

    def importance(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32] | None:
        """`[matrices, K]` for the weight `name`, or None if the file lacks it."""
        if (squares := self.squares.get(name)) is None:
            return None
        if squares.size * shape[-2] != np.prod(shape):
            raise ValueError(
                f"{self.path} is for another model: it has {squares.size} values for {name}, "
                f"whose shape is {shape}"
            )
        return squares.reshape(-1, shape[-1])


def read_imatrix(path: Path) -> Imatrix:
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    squares = _read_gguf(path) if is_gguf else _read_dat(path)
    if not squares:
        raise ValueError(f"{path} is not an imatrix file: it has no entries")
    for name, values in squares.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"{path}: {name} has a value that is negative or not finite")
    return Imatrix(path, squares)


def _read_gguf(path: Path) -> Squares:
    _, tensors = open_model(str(path))
    squares = {}
    for name in (key.removesuffix(_SUMS) for key in tensors if key.endswith(_SUMS)):
        if name + _COUNTS not in tensors:
            raise ValueError(f"{path} has sums for {name}, but no counts")
        sums, counts = (np.ravel(tensors[name + end].read()) for end in (_SUMS, _COUNTS))
        if not counts.size or sums.size % counts.size:
            raise ValueError(f"{path}: {name} has {sums.size} sums for {counts.size} counts")
        tokens = np.repeat(counts, sums.size // counts.size)
        # An expert that no token chose has no favourite inputs.
        ones = np.ones(sums.size, np.float32)
        squares[name] = np.divide(sums, tokens, out=ones, where=tokens > 0)
    return squares


def _read_dat(path: Path) -> Squares:
    """A count of entries. Each has a name, a count of calls, and its means times that count."""
    rest, squares = memoryview(path.read_bytes()), {}

    def take(size: int) -> memoryview:
        nonlocal rest
        if size > len(rest):
            raise ValueError(f"{path} is not an imatrix file, or has been cut short")
        taken, rest = rest[:size], rest[size:]
        return taken

    def number() -> int:
        return int.from_bytes(take(4), "little")

    for _ in range(number()):
        name, calls = bytes(take(number())).decode(errors="replace"), number()
        squares[name] = np.frombuffer(take(4 * number()), np.float32) / np.float32(max(calls, 1))
    return squares
