"""One tensor's bytes in a file, and how they reach a device without being held twice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from jaxggml._gguf.contents import Contents
from jaxggml._gguf.layout import GGUFError, TensorInfo

_CHUNK_BYTES = 2**24


def spread(values: NDArray[Any], sharding: Sharding) -> jax.Array:
    """Places only this process's parts. device_put would compare the whole between processes."""
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


@dataclass(frozen=True)
class StoredTensor:
    info: TensorInfo
    file: Contents
    start: int
    # Why the tensor cannot be read. It is kept for later so that the rest of the file is usable.
    problem: str | None

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.file.path}: tensor {self.info.name!r} {cause}")

    def check(self) -> None:
        if self.problem:
            raise self.error(self.problem)

    def read(self) -> NDArray[Any]:
        self.check()
        return self._read(0, self.info.data_shape)

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes in pieces, each of which leaves resident memory once it has been used."""
        self.check()
        for begin in range(0, self.info.nbytes, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, self.info.nbytes - begin)
            yield self.file.read(self.start + begin, size)
            self.file.release(self.start + begin, size)

    def matrices(self) -> Iterator[NDArray[Any]]:
        """One matrix at a time. A vector is a matrix of one row."""
        self.check()
        *leading, rows, columns = 1, 1, *self.info.data_shape
        for index in range(math.prod(leading)):
            yield self._read(index, (rows, columns))

    def to_device(self, sharding: Sharding | None) -> jax.Array:
        array: jax.Array
        if sharding is None:
            array = jax.device_put(self.read())
        else:
            array = jax.make_array_from_callback(self.info.data_shape, sharding, self._part)
        # An accelerator has its own copy after this; the CPU maps the pages again as it reads.
        jax.block_until_ready(array)
        self.file.release(self.start, self.info.nbytes)
        return array

    def _part(self, index: tuple[slice, ...] | None) -> NDArray[Any]:
        """Reads only the entries of the first axis that a device has."""
        if not index:
            return self.read()
        size, *rest = self.info.data_shape
        first, end, _ = index[0].indices(size)
        entries = self._read(first, tuple(rest), end - first)
        return np.ascontiguousarray(entries[:, *index[1:]])

    def _read(self, first: int, shape: tuple[int, ...], *count: int) -> NDArray[Any]:
        """Of the arrays of `shape` that the tensor consists of, one, or a stack of `count`."""
        size = math.prod(shape) * self.info.data_dtype.itemsize
        data = self.file.read(self.start + first * size, size * math.prod(count))
        return data.view(self.info.data_dtype).reshape((*count, *shape))
