"""One tensor's bytes in a mapped file, and how they reach a device without being held twice."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from jaxggml._gguf.layout import GGUFError, TensorInfo

# XLA's CPU client uses host memory in place at this alignment, and copies it at any other.
_ZERO_COPY_ALIGNMENT = 64
_CHUNK_BYTES = 2**24


def spread(values: NDArray[Any], sharding: Sharding) -> jax.Array:
    """Reads only this process's parts. device_put would compare the whole between processes."""
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


@dataclass(frozen=True)
class StoredTensor:
    info: TensorInfo
    path: str
    mapping: mmap.mmap
    start: int
    # Why the tensor cannot be read. It is kept for later so that the rest of the file is usable.
    problem: str | None

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.path}: tensor {self.info.name!r} {cause}")

    def check(self) -> None:
        if self.problem:
            raise self.error(self.problem)

    def view(self) -> NDArray[Any]:
        """The data in place, read-only."""
        self.check()
        return self._typed(self._bytes())

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes in pieces, each of which leaves resident memory once it has been used."""
        self.check()
        data = self._bytes()
        for begin in range(0, data.size, _CHUNK_BYTES):
            yield data[begin : begin + _CHUNK_BYTES]
            self._release_pages()

    def matrices(self) -> Iterator[NDArray[Any]]:
        """The same, one matrix at a time. A vector is a matrix of one row."""
        data = np.atleast_2d(self.view())
        for index in np.ndindex(data.shape[:-2]):
            yield data[index]
            self._release_pages()

    def to_device(self, sharding: Sharding | None) -> jax.Array:
        array = self._to_default_device() if sharding is None else spread(self.view(), sharding)
        # An accelerator has its own copy after this; the CPU maps the pages again as it reads.
        jax.block_until_ready(array)
        self._release_pages()
        return array

    def _to_default_device(self) -> jax.Array:
        on_cpu = jax.device_put(np.uint8(0)).device.platform == "cpu"
        misaligned = on_cpu and self.start % _ZERO_COPY_ALIGNMENT
        array: jax.Array = jax.device_put(self._aligned_copy() if misaligned else self.view())
        return array

    def _bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.mapping, np.uint8)[self.start : self.start + self.info.nbytes]

    def _typed(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        return data.view(self.info.data_dtype).reshape(self.info.data_shape)

    def _aligned_copy(self) -> NDArray[Any]:
        """XLA would copy too, but with all the tensor's pages resident beside the copy."""
        self.check()
        padded = np.empty(self.info.nbytes + _ZERO_COPY_ALIGNMENT, np.uint8)
        begin = end = -padded.ctypes.data % _ZERO_COPY_ALIGNMENT
        for chunk in self.chunks():
            padded[end : end + chunk.size] = chunk
            end += chunk.size
        return self._typed(padded[begin:end])

    def _release_pages(self) -> None:
        """Unmaps the pages until they are next touched. The page cache keeps their contents."""
        if self.info.nbytes:
            before = self.start % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start - before, before + self.info.nbytes)
