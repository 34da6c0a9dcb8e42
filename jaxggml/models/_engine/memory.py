"""Which pages and recurrent states each request has, and the prefixes that requests share.

Layers with the same window use the same ids of pages, so there is a pool for each window. The one
for attention without a window exists even if no layer has that: it remembers the prefixes.

The device runs its work in the order that it is given. So a page can be shared as soon as the step
that writes it is scheduled, and be taken again while earlier steps still read it.
"""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Sequence

from jaxggml._core.symbolic import ceil_div
from jaxggml.models._engine.buckets import Limits, power_of_two, rounded_size
from jaxggml.models._engine.pool import Pool
from jaxggml.models._engine.request import PAGE, Request
from jaxggml.models._engine.states import FULL, SLOTS, States

# The room that is made at once for a reply without a limit. Growing costs a compilation.
_HEADROOM = 2048
# An engine that lasts starts with this share of its budget, for the prefixes of earlier requests.
_FIRST_SHARE, _MOST_FIRST_PAGES = 1 / 16, 2**13


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE)


class Memory:
    """Gives requests their pages and slots.

    Args:
        states: The arrays, which grow with the pools.
        limits: Those of a step.
        tokens: The size of the pool of whole sequences, or None to grow within the budget.
        at_least: The tokens that one request may have, even if that takes more than the budget.
        is_lasting: Whether to keep prefixes for requests that have not come yet.
        backups: How many copies of its recurrent state a request needs.
    """

    def __init__(
        self,
        states: States,
        limits: Limits,
        tokens: int | None,
        at_least: int,
        is_lasting: bool,
        backups: int,
    ) -> None:
        self._states, self._limits, self._is_lasting = states, limits, is_lasting
        self._slots_each = 1 + backups
        self.pools = {kind: Pool() for kind in states.bytes_each}
        self.windows = [kind for kind in self.pools if kind != SLOTS]
        budget = limits.memory / max(sum(map(bool, states.bytes_each.values())), 1)
        most = {kind: int(budget / max(size, 1)) for kind, size in states.bytes_each.items()}
        self._first = min(int(most[FULL] * _FIRST_SHARE), _MOST_FIRST_PAGES) * is_lasting
        if tokens is not None:
            self._first = most[FULL] = pages_for(tokens)
        self.capacity = max(most[FULL], pages_for(at_least), 1) * PAGE  # Tokens, in one request.
        for window in filter(None, self.windows):
            needed = pages_for(window + limits.tokens) + 2
            most[window] = min(max(most[window], needed), self.capacity // PAGE)
        if SLOTS in most:
            most[SLOTS] = max(most[SLOTS], self._slots_each + 1)
        self._most = most

    def expect(self, requests: Sequence[Request]) -> bool:
        """Grows at once to what these will need together, and says whether it could."""
        lengths = [min(request.limit, request.length + _HEADROOM) for request in requests]
        self._states.widen(max(lengths), self._is_lasting)
        pages = sum(pages_for(length - 1) for length in lengths)  # The last token is never fed.
        count = power_of_two(len(requests))
        shared = 0
        if pages > self.pools[FULL].size and self.pools[FULL].size < self._most[FULL]:
            keys = [key for request in requests for key in request.shareable_keys()]
            shared = len(keys) - len(set(keys))
        # What is kept for later requests needs as much room again.
        spare = 2 if self._is_lasting or shared else 1
        wanted = {FULL: max(rounded_size(pages - shared), self._first)}
        for window in filter(None, self.windows):
            own = count * (pages_for(window) + 2) + pages_for(self._limits.tokens)
            wanted[window] = min(spare * own, wanted[FULL])
        if SLOTS in self.pools:
            wanted[SLOTS] = count * self._slots_each + (spare - 1) * (count + 1)
        self._grow(wanted)
        return all(self.pools[kind].size >= size for kind, size in wanted.items())

    def cached_prefix(self, request: Request) -> tuple[int, int]:
        """In pages: the longest prefix that it can continue from, and the longest ever seen."""
        keys = request.shareable_keys()
        seen = len(list(itertools.takewhile(self.pools[FULL].pages.__contains__, keys)))

        def has_the_rest(pages: int) -> bool:
            """A recurrent state is that after the last page, and a window needs its own pages."""
            for kind in self.pools.keys() - {FULL}:
                first = pages - 1 if kind == SLOTS else _first_page(kind, pages * PAGE)
                if not all(keys[i] in self.pools[kind].pages for i in range(first, pages)):
                    return False
            return True

        return next(filter(has_the_rest, range(seen, 0, -1)), 0), seen

    def attach(self, request: Request, pages: int) -> None:
        """Lets it continue from a cached prefix of so many pages."""
        request.fed, request.published = pages * PAGE, pages
        for window in self.windows:
            first = _first_page(window, request.fed)
            shared = map(self.pools[window].share, request.keys[first:pages])
            request.tables[window] = array.array("i", [*[-1] * first, *shared])

    def reserve(self, request: Request, end: int) -> bool:
        """Makes room for its positions up to `end`, or says that there is none."""
        end = min(end, request.limit - 1)
        whole = pages_for(max(end, len(request.tokens)))
        if whole > self._most[FULL]:
            self._most[FULL] = rounded_size(whole)
        for window, table in request.tables.items():
            pool = self.pools[window]
            for index in reversed(range(_first_page(window, request.fed))):
                if table[index] < 0:
                    break
                pool.release(table[index])
                table[index] = -1
            # A prompt begins only if all of it fits, or it might be preempted halfway.
            wanted = (pages_for(end) if window else whole) - len(table)
            if not self._has(window, wanted):
                return False
            table.extend(pool.take() for _ in range(wanted))
        if SLOTS in self.pools and not request.slots and not self._start_state(request):
            return False
        self._states.widen(max(end + 1, whole * PAGE), self._is_lasting)
        return True

    def publish(self, request: Request) -> None:
        """Lets later requests find its whole pages."""
        whole = min(request.fed, len(request.tokens)) // PAGE
        if whole <= request.published:
            return
        keys = request.page_keys()
        for window, table in request.tables.items():
            for index in range(request.published, whole):
                if table[index] >= 0:
                    self.pools[window].publish(table[index], keys[index])
        request.published = whole

    def keep_state(self, request: Request) -> None:
        """The same for its recurrent state, which must be that at the end of a page."""
        pool, key = self.pools[SLOTS], request.keys[request.fed // PAGE - 1]
        if key not in pool.pages and self._has(SLOTS, 1):
            self._states.copy_slot(request.slots[0], slot := pool.take())
            pool.publish(slot, key)
            pool.release(slot)

    def release(self, request: Request) -> None:
        for window, table in request.tables.items():
            # The end goes first, since it is of no use without the beginning.
            for page in reversed(table):
                if page >= 0:
                    self.pools[window].release(page)
        for slot in request.slots:
            self.pools[SLOTS].release(slot)
        request.tables, request.slots, request.fed = {}, [], 0

    def forget(self) -> None:
        """Starts again with nothing. No request may be running."""
        self.pools = {kind: Pool() for kind in self.pools}
        self._states.clear()

    def _start_state(self, request: Request) -> bool:
        pool = self.pools[SLOTS]
        source = pool.share(request.keys[request.fed // PAGE - 1]) if request.fed else None
        if self._has(SLOTS, self._slots_each):
            request.slots = [pool.take() for _ in range(self._slots_each)]
            self._states.copy_slot(source, request.slots[0])
        if source is not None:
            pool.release(source)
        return bool(request.slots)

    def _has(self, kind: int, count: int) -> bool:
        pool = self.pools[kind]
        if pool.available < count:
            self._grow({kind: rounded_size(max(pool.size + count, math.ceil(1.5 * pool.size)))})
        return pool.available >= count

    def _grow(self, wanted: dict[int, int]) -> None:
        old = {kind: pool.size for kind, pool in self.pools.items()}
        sizes = {k: max(size, min(wanted.get(k, 0), self._most[k])) for k, size in old.items()}
        if sizes != old:
            self._states.resize(sizes)
            for kind, pool in self.pools.items():
                pool.grow(sizes[kind])


def _first_page(window: int, position: int) -> int:
    """The first that a query at `position` sees."""
    return max(position - window + 1, 0) // PAGE if window else 0
