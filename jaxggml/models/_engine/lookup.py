"""Guessing the next tokens from what followed the latest ones before."""

import itertools

_SIZES = (4, 3, 2)  # Of the n-grams, in the order that they are tried.


class Lookup:
    """An index of one sequence, which grows with it."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        self._indexed = 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends.update((tuple(tokens[end - n : end]), end) for n in _SIZES if n <= end)
        self._indexed = len(tokens)
        for size in _SIZES:
            if end := self._ends.get(tuple(tokens[-size:]), 0):
                # A short match says less, and a wrong guess costs time.
                count = most if size == _SIZES[0] else min(most, 2 * size - 3)
                # A match that runs into the end is a loop, which may go on.
                return list(itertools.islice(itertools.cycle(tokens[end : end + count]), count))
        return []
