"""From a caller's prompts and settings to requests, or to an error that says what is wrong."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxggml.models import _checks
from jaxggml.models._engine.completion import Completion, Detokenizer
from jaxggml.models._engine.request import Request
from jaxggml.models._engine.sampler import Features, Settings
from jaxggml.models._engine.sampling import Sampling

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int
    capacity: int  # The pool's, in tokens.

    def requests(
        self, prompts: Iterable[Prompt], sampling: Sampling | Iterable[Sampling] | None
    ) -> list[Request]:
        if isinstance(prompts, str):
            raise TypeError(f"prompts must be a list of prompts, not the string {prompts!r:.60}")
        prompts, is_shared = list(prompts), not isinstance(sampling, Iterable)
        each = (
            list(sampling)
            if isinstance(sampling, Iterable)
            else [sampling or Sampling()] * len(prompts)
        )
        if wrong := [own for own in each if not isinstance(own, Sampling)]:
            raise TypeError(f"sampling must be a Sampling or a list of them, not {wrong[0]!r:.60}")
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(each)} samplings")
        requests: list[Request] = []
        equal = collections.defaultdict[tuple[int, ...], list[Request]](list)
        for i, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            name = f"prompt {i}" if len(prompts) > 1 else "the prompt"
            # Samples of a prompt are usually one object, which is checked and hashed once.
            is_repeated = i > 0 and prompt is prompts[i - 1]
            tokens = requests[-1].tokens.copy() if is_repeated else self._tokens(name, prompt)
            earlier = equal[tuple(tokens)]
            request = self._request(name, tokens, own, len(earlier) * is_shared)
            request.keys = earlier[0].page_keys().copy() if earlier else []
            earlier.append(request)
            requests.append(request)
        return requests

    def scores(
        self, prefixes: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]]
    ) -> list[Request]:
        if len(prefixes) != len(continuations):
            raise ValueError(
                f"there are {len(prefixes)} prefixes, but {len(continuations)} continuations"
            )
        requests = []
        for i, (prefix, continuation) in enumerate(zip(prefixes, continuations, strict=True)):
            tokens = self._tokens(f"prefix {i}", prefix)
            forced = _checks.token_ids(f"continuation {i}", continuation, self.vocabulary)
            if len(tokens) + len(forced) > self.context:
                raise ValueError(
                    f"prefix {i} and its continuation have {len(tokens) + len(forced)} tokens, "
                    f"more than the context of {self.context}"
                )
            sampling = Sampling(len(forced), stop_tokens=(), logprobs=0)
            requests.append(self._request(f"prefix {i}", tokens, sampling, 0))
            requests[-1].forced = forced
        return requests

    def _tokens(self, name: str, prompt: Prompt) -> list[int]:
        ids = (
            self.tokenizer.encode(prompt) if self.tokenizer and isinstance(prompt, str) else prompt
        )
        if not (tokens := _checks.token_ids(name, ids, self.vocabulary)):  # type: ignore[arg-type]
            raise ValueError(f"{name} is empty")
        return tokens

    def _request(self, name: str, tokens: list[int], sampling: Sampling, repeat: int) -> Request:
        length, tokenizer = len(tokens), self.tokenizer
        if length >= self.context:
            raise ValueError(
                f"{name} of {length} tokens leaves no room in a context of {self.context} tokens"
            )
        most = sampling.max_tokens
        limit = min(
            max(self.capacity, length + 1) if most is None else length + int(most), self.context
        )
        if limit > self.capacity:
            raise ValueError(
                f"{name} and its reply need room for {limit} tokens, but the pool holds "
                f"{self.capacity}: raise cache_tokens"
            )
        if sampling.stop and not tokenizer:
            raise ValueError("stop strings need an engine with a tokenizer")
        ends = tokenizer.end_ids if tokenizer else ()
        stops = ends if sampling.stop_tokens is None else sampling.stop_tokens
        completion = Completion(text="" if tokenizer else None)
        if sampling.logprobs is not None:
            completion.logprobs, completion.top_logprobs = [], []
        return Request(
            *(tokens, length, limit, sampling),
            Settings.pack(sampling, tokens, repeat, self.vocabulary),
            Features.of(sampling, self.vocabulary),
            frozenset(_checks.token_ids("stop_tokens", stops, self.vocabulary)),
            completion,
            Detokenizer(tokenizer, sampling.stop) if tokenizer else None,
        )
