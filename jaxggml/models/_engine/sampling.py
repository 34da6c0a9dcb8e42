"""What a request asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxggml.models import _checks

_LARGEST_PENALTY = 1e6  # So that a penalized logit stays finite.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen, and when it ends.

    The logits go through `logits_function`, the penalties, top-k, top-p, min-p and the temperature,
    in that order.

    Attributes:
        max_tokens: Most new tokens. By default, only the context limits them.
        temperature: 0 takes the likeliest token.
        top_k: Keeps this many of the likeliest tokens, or all if it is 0.
        top_p: Of those, keeps the fewest whose share of the probability reaches this.
        min_p: Drops tokens less likely than this share of the likeliest one.
        seed: From 0 to 2**32 - 1. With the prompt, it decides the random numbers.
        stop_tokens: Each ends the reply, and is left out of it. By default they are the
            tokenizer's `end_ids`, if the engine has one.
        stop: Strings that end the reply, and are left out of its text.
        logprobs: Asks for each token's log-probability, and for those of this many of the best.
        repetition_penalty: Divides the positive logits of tokens that the prompt or the reply has,
            and multiplies their negative ones.
        repetition_window: How many of the latest tokens that looks at; by default all.
        presence_penalty: Is taken from the logits of tokens that the reply has.
        frequency_penalty: The same, for each time that it has them.
        logits_function: `function(reply, logits)` gives new logits, with minus infinity for tokens
            that it forbids. It runs on the host, with a list and a NumPy vector.
    """

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stop_tokens: Iterable[int] | None = None
    stop: str | Iterable[str] = ()
    logprobs: int | None = None
    repetition_penalty: float = 1.0
    repetition_window: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logits_function: Callable[[list[int], NDArray[np.float32]], ArrayLike] | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "logprobs", "repetition_window"):
            if getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name), 0)
        _checks.number("temperature", self.temperature, 0)
        _checks.integer("top_k", self.top_k, 0)
        _checks.number("top_p", self.top_p, 0, 1)
        _checks.number("min_p", self.min_p, 0, 1)
        _checks.integer("seed", self.seed, 0, 2**32 - 1)
        most = _LARGEST_PENALTY
        _checks.number("repetition_penalty", self.repetition_penalty, 1 / most, most)
        _checks.number("presence_penalty", self.presence_penalty, -most, most)
        _checks.number("frequency_penalty", self.frequency_penalty, -most, most)
        if not (self.logits_function is None or callable(self.logits_function)):
            raise TypeError(f"logits_function must be a function, not {self.logits_function!r:.60}")
        if self.stop_tokens is not None:
            ids = _checks.token_ids("stop_tokens", self.stop_tokens)
            object.__setattr__(self, "stop_tokens", tuple(ids))
        object.__setattr__(self, "stop", _stop_strings(self.stop))


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings: tuple[Any, ...] = () if stop is None else (stop,)
    if isinstance(stop, Iterable) and not isinstance(stop, str):
        strings = tuple(stop)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop must be a string or a list of them, not {stop!r:.60}")
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    return strings
