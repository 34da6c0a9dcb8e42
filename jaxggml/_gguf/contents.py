"""The bytes of an open file, which are read into memory of their own or mapped."""

import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

from jaxggml._gguf.layout import GGUFError

# XLA's CPU client uses host memory in place at this alignment, and copies it at any other.
_ZERO_COPY_ALIGNMENT = 64


class Contents:
    """Stays with the file that was opened, also if its name is removed or given to another."""

    def __init__(self, path: str, descriptor: int, mapping: mmap.mmap | None) -> None:
        self.path, self._mapping, self._descriptor = path, mapping, os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """Bytes that XLA's CPU client need not copy: a mapping's if it can, and else new ones."""
        if self._mapping is not None and start % _ZERO_COPY_ALIGNMENT == 0:
            data = np.frombuffer(self._mapping, np.uint8)[start : start + size]
        else:
            padded = np.empty(size + _ZERO_COPY_ALIGNMENT, np.uint8)
            data, done = padded[-padded.ctypes.data % _ZERO_COPY_ALIGNMENT :][:size], 0
            while count := os.preadv(self._descriptor, [data[done:].data], start + done):
                done += count
        if self._current_version() != self._version:
            raise GGUFError(f"{self.path}: the file has changed since it was opened; open it again")
        return data

    def release(self, start: int, size: int) -> None:
        """Unmaps the pages until they are next touched. The page cache keeps their contents."""
        if self._mapping is not None and size:
            before = start % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, start - before, before + size)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
