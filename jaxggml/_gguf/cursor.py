"""Bounds-checked reading of a header's bytes."""

import mmap
import struct

from jaxggml._gguf.layout import MAX_HEADER_BYTES, MAX_HEADER_ENTRIES, GGUFError

_LENGTH = struct.Struct("<Q")


class Cursor:
    """A position in a file's header. Every length is checked before anything is allocated."""

    def __init__(self, buffer: mmap.mmap | bytes, path: str) -> None:
        self.position = 0
        self._buffer = buffer
        self._path = path
        self._end = min(len(buffer), MAX_HEADER_BYTES)
        self._entries = 0

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self._path}: {cause}")

    def take(self, size: int, what: str) -> bytes:
        self._require(size, what)
        self.position += size
        return self._buffer[self.position - size : self.position]

    def uint32(self, what: str) -> int:
        return int.from_bytes(self.take(4, what), "little")

    def uint64(self, what: str) -> int:
        return int.from_bytes(self.take(8, what), "little")

    def string(self, what: str) -> str:
        # Vocabularies hold fragments of characters; surrogateescape gives those bytes back.
        return self.take(self.uint64(what), what).decode("utf-8", "surrogateescape")

    def strings(self, count: int, what: str) -> list[str]:
        """`string`, `count` times. Inlined, because vocabularies make this the hot loop."""
        self.expect_entries(count, _LENGTH.size, what)
        buffer, position, end = self._buffer, self.position, self._end
        strings = []
        for _ in range(count):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(buffer, position)[0] if start <= end else start
            if position > end:
                raise self._overrun(position, what)
            strings.append(buffer[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def expect_entries(self, count: int, least_bytes_each: int, what: str) -> None:
        """Refuses a count of Python objects that the file cannot hold or the limit forbids."""
        self._require(count * least_bytes_each, f"{what} ({count:,} entries)")
        self._entries += count
        if self._entries > MAX_HEADER_ENTRIES:
            raise self.error(
                f"{what} ({count:,} entries) takes the header past the limit of "
                f"{MAX_HEADER_ENTRIES:,} entries"
            )

    def _require(self, size: int, what: str) -> None:
        if self.position + size > self._end:
            raise self._overrun(self.position + size, what)

    def _overrun(self, end: int, what: str) -> GGUFError:
        if end > len(self._buffer):
            return self.error(describe_truncation(what, end, len(self._buffer)))
        return self.error(f"{what} takes the header past the limit of {MAX_HEADER_BYTES:,} bytes")


def describe_truncation(what: str, end: int, file_size: int) -> str:
    return (
        f"the file is truncated or damaged: {what} needs {end:,} bytes, "
        f"but the file has {file_size:,}"
    )
