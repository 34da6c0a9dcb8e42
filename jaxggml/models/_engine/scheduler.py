"""Which requests run in the next step, and with which of their tokens."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator

from jaxggml.models._engine.buckets import Limits
from jaxggml.models._engine.memory import Memory
from jaxggml.models._engine.request import PAGE, Chunk, Request
from jaxggml.models._engine.states import SLOTS, States


@dataclasses.dataclass
class Stats:
    """Counts since the engine was made.

    Attributes:
        fed_tokens: Tokens of prompts that went through the model, again after a preemption.
        reused_tokens: Those that did not need to.
        preemptions: How often a request had to give up its pages.
        proposed_tokens: The guesses of speculative decoding.
        accepted_tokens: Those that were right.
        used_pages: The pages and recurrent states that requests hold now.
    """

    fed_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    used_pages: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted_tokens / max(self.proposed_tokens, 1)


class Scheduler:
    """First come, first served. When memory runs out, the latest to come gives way."""

    def __init__(
        self, memory: Memory, states: States, limits: Limits, ahead: int, is_lasting: bool
    ) -> None:
        self._memory, self._states, self._limits = memory, states, limits
        self._ahead = ahead  # The most positions that a step of decoding writes.
        self._is_lasting = is_lasting
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, None] = {}  # Oldest first.
        self._seats = list(reversed(range(limits.sequences)))
        self._wanted: collections.Counter[bytes] = collections.Counter()  # The waiting ones' keys.
        self._has_new = False
        # A call that has room for all its requests reads their prompts before it decodes. They then
        # end together, which spares it a tail of steps that are mostly padding.
        self._reads_first = False
        self.stats = Stats()

    def add(self, request: Request, first: bool = False) -> None:
        (self.waiting.appendleft if first else self.waiting.append)(request)
        self._wanted.update(request.page_keys())
        self._has_new = True

    def remove(self, request: Request) -> None:
        if request in self.running:
            del self.running[request]
            self._memory.publish(request)
            self._memory.release(request)
            self._seats.append(request.seat)
            return
        self.waiting.remove(request)
        for key in request.keys:
            self._wanted[key] -= 1
            if self._wanted[key] <= 0:
                del self._wanted[key]

    def restart(self) -> None:
        """After a step that failed, nothing on the device can be trusted."""
        for request in reversed(list(self.running)):
            self.remove(request)
            self.add(request, first=True)
        for request in self.waiting:
            request.pending, request.tables, request.slots = 0, {}, []
        self._memory.forget()
        self._has_new = True

    def schedule(self) -> list[Chunk]:
        if self._has_new and self.waiting:
            together = self._may_run_together()
            all_fit = self._memory.expect(together)
            all_fit &= len(together) == len(self.running) + len(self.waiting)
            self._reads_first = all_fit and not self._is_lasting
            self._has_new = False
        for request in self.running:
            if request.checkpoints[:1] == [request.fed]:
                self._memory.keep_state(request)
                del request.checkpoints[0]
        prompts = [r for r in self.running if not r.is_decoding and r.length < r.limit]
        if self._states.takes_ragged:
            most = self._limits.sequences
            first = self._fill(prompts, most) if self._reads_first and self.waiting else []
            return first or self._fill(list(self.running), most)
        # Then a prompt has its steps to itself.
        decoding = [r for r in self.running if r.is_decoding]
        return self._fill(prompts[:1], 1) or self._fill(decoding, 0)

    def _may_run_together(self) -> list[Request]:
        """No more than the prompts that can be read while one reply is written, as for scores."""
        room = self._limits.sequences - len(self.running)
        soon = sorted(itertools.islice(self.waiting, room), key=lambda request: -request.length)
        steps = 2 + max(0 if r.forced else r.limit - r.length for r in [*self.running, *soon])
        before = itertools.accumulate(itertools.islice(_unshared_tokens(soon), 1, None), initial=0)
        count = sum(tokens < steps * self._limits.shared_tokens for tokens in before)
        return [*self.running, *soon[: count + 1]]

    def _fill(self, running: list[Request], most: int) -> list[Chunk]:
        """Continues the `running` requests, and then admits others up to `most` chunks."""
        chunks: list[Chunk] = []
        tokens, rows = self._step_tokens(running), self._limits.rows
        preemptions = self.stats.preemptions
        queue = collections.deque(running)
        while tokens and rows:
            if queue:
                chunk = self._continue(queue.popleft(), tokens, rows)
            else:
                has_room = len(chunks) < most and self.stats.preemptions == preemptions
                if not (chunk := self._admit(tokens, rows) if has_room else None):
                    break
            if chunk:
                request = chunk.request
                self.stats.fed_tokens += 0 if chunk.is_decoding else len(chunk.tokens)
                request.fed += len(chunk.tokens)
                self._memory.publish(request)
                tokens, rows = tokens - len(chunk.tokens), rows - chunk.samples
                chunks.append(chunk)
        return chunks

    def _step_tokens(self, running: list[Request]) -> int:
        """A longer step is quicker for each token, unless it is padded or holds up a reply."""
        first = next(itertools.chain(running, self.waiting), None)
        is_long = first is not None and first.length - first.fed >= self._limits.tokens
        is_alone = is_long and not any(request.is_decoding for request in self.running)
        return self._limits.tokens if is_alone else self._limits.shared_tokens

    def _continue(self, request: Request, tokens: int, rows: int) -> Chunk | None:
        if request not in self.running or request.length == request.limit:
            return None
        chunk = _next_chunk(request, tokens, rows)
        while not self._reserve(chunk):
            self.remove(youngest := next(reversed(self.running)))
            self.add(youngest, first=True)
            self.stats.preemptions += 1
            if youngest is request:
                return None
        return chunk

    def _admit(self, tokens: int, rows: int) -> Chunk | None:
        # A preempted request may still have samples on their way.
        if not (self.waiting and self._seats) or (request := self.waiting[0]).pending:
            return None
        cached, seen = self._memory.cached_prefix(request)
        if self._will_be_cached(request, cached):
            return None
        request.checkpoints = self._checkpoints(request, cached, seen)
        self._memory.attach(request, cached)
        if not self._reserve(chunk := _next_chunk(request, tokens, rows)):
            self._memory.release(request)
            return None
        self.remove(request)
        self.running[request], request.seat = None, self._seats.pop()
        self.stats.reused_tokens += request.fed
        if request.features.penalties:
            self._states.set_history(request.seat, request.tokens)
        return chunk

    def _reserve(self, chunk: Chunk) -> bool:
        count = self._ahead if chunk.is_decoding else len(chunk.tokens)
        return self._memory.reserve(chunk.request, chunk.start + count)

    def _checkpoints(self, request: Request, cached: int, seen: int) -> list[int]:
        """A recurrent state cannot be cut, so it is kept wherever another request may branch off.

        That is where a waiting request does, where an earlier one did, and at the prompt's end.
        """
        if SLOTS not in self._memory.pools:
            return []
        keys = request.shareable_keys()
        sharers = [*(self._wanted[key] for key in keys), 1]  # It is waiting itself.
        ends = {i + 1 for i in range(len(keys)) if sharers[i] > sharers[i + 1]}
        ends |= {seen, len(keys)} if self._is_lasting else set()
        return sorted(PAGE * end for end in ends if end > cached)

    def _will_be_cached(self, request: Request, cached: int) -> bool:
        return any(
            cached * PAGE < end < len(request.tokens)
            and other.keys[end // PAGE - 1] == request.keys[end // PAGE - 1]
            for other in self.running
            for end in other.checkpoints
        )


def _unshared_tokens(requests: list[Request]) -> Iterator[int]:
    """How many each has to feed, after those before it."""
    seen: set[bytes] = set()
    for request in requests:
        shared = len(seen.intersection(request.shareable_keys()))
        seen.update(request.keys[shared:])
        yield request.length + len(request.forced) - PAGE * shared


def _next_chunk(request: Request, tokens: int, rows: int) -> Chunk:
    """With at most so many `tokens` and `rows` of logits."""
    start, last = request.fed, request.length - 1  # A sample follows the `last` token.
    done = request.length - request.prompt_length
    forced = request.forced[done : done + rows]
    end = min(last + max(len(forced), 1), start + tokens, *request.checkpoints[:1])
    known = request.tokens[start:end]
    unread = [-1] * (min(end, last + 1) - start - len(known))
    samples = max(end - last, 0)
    own = [*known, *unread, *forced[:samples][:-1]]
    return Chunk(request, start, own, samples, forced[:samples], request.is_decoding)
