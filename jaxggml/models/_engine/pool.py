"""Who uses each page of a pool, and which unused ones still hold something of value."""

import collections


class Pool:
    """A page that has a key keeps it after its last user has left, until it is taken again."""

    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}  # By their keys.
        self._keys: dict[int, bytes] = {}
        self._users: list[int] = []
        self._unused: collections.OrderedDict[int, None] = collections.OrderedDict()  # Next first.

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return len(self._unused)

    def grow(self, size: int) -> None:
        new = range(self.size, size)
        self._users += [1] * len(new)
        for page in reversed(new):
            self.release(page)

    def take(self) -> int:
        """An empty page, or else the one that has been unused for longest."""
        page, _ = self._unused.popitem(last=False)
        if page in self._keys:
            del self.pages[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int:
        page = self.pages[key]
        self._unused.pop(page, None)
        self._users[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self.pages:
            self.pages[key], self._keys[page] = page, key

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._unused[page] = None
            self._unused.move_to_end(page, last=page in self._keys)
