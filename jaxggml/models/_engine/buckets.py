"""The sizes of steps. Each shape is a compiled program, so there are only a few."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

_CPU_MEMORY = 2**32
_SMALL_MODEL_BYTES, _SMALL_GPU_MODEL_BYTES = 2**28, 2**31
_AMPLE_MEMORY = 2**35  # Beside this, the logits of a thousand sequences are small.
_MOST_WASTE = 1 / 8


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def rounded_size(at_least: int) -> int:
    """A power of two, or three quarters of one, and at least 32."""
    whole = power_of_two(max(at_least, 32))
    return whole * 3 // 4 if 32 < at_least <= whole * 3 // 4 else whole


class Limits(NamedTuple):
    tokens: int  # In a step. They share a pass over the weights, but their activations take memory.
    shared_tokens: int  # The same, unless one prompt fills the step while no request decodes.
    fewest_tokens: int  # In a step with a prompt; a smaller one would be no quicker.
    sequences: int
    rows: int  # Of logits, in a step.
    steps: int  # Of decoding, in one call.
    memory: int  # Bytes on each device, for all states together.

    @classmethod
    def of(cls, weights: Sequence[Any]) -> Limits:
        """They depend on nothing that could differ between the processes of a mesh."""
        shards = [weight.addressable_shards[0] for weight in weights]
        device, size = shards[0].device, sum(shard.data.nbytes for shard in shards)
        # Passing a model's buffers to a call takes the host about as long as a step takes a GPU. On
        # a CPU that shows only with a small model, and a large one's tokens would come in bursts.
        if device.platform == "cpu":
            return cls(256, 256, 16, 64, 128, 1 if size > _SMALL_MODEL_BYTES else 4, _CPU_MEMORY)
        total = (device.memory_stats() or {}).get("bytes_limit", size + 2 * _CPU_MEMORY)
        sequences = 1024 if total - size >= _AMPLE_MEMORY else 512
        steps = 4 if size > _SMALL_GPU_MODEL_BYTES else 8
        return cls(4096, 4096, 32, sequences, sequences, steps, (total - size) // 2)

    def for_at_most(self, sequences: int) -> Limits:
        """A shared step needs to be the longest only if decoding can take a good part of it."""
        sequences = min(sequences, self.sequences)
        shared = min(self.tokens, max(2048, 4 * sequences))
        return self._replace(sequences=sequences, shared_tokens=shared)


class Shape(NamedTuple):
    tokens: int  # 0 for one token from each sequence.
    sequences: int
    rows: int

    @property
    def cost(self) -> int:
        return self.tokens or self.sequences

    def holds(self, other: Shape) -> bool:
        return bool(self.tokens) == bool(other.tokens) and all(map(int.__ge__, self, other))


class Buckets:
    """Pads a step to a shape that is in use already, as long as that adds little to all the work.

    The choice never depends on what the process has compiled before, since a result's last bits may
    depend on the shape.
    """

    def __init__(self) -> None:
        self._used: set[Shape] = set()
        self._allowance = 0.0

    def choose(self, needed: Shape) -> Shape:
        self._allowance += _MOST_WASTE * needed.cost
        shape = min((own for own in self._used if own.holds(needed)), default=needed)
        if shape.cost - needed.cost > self._allowance:
            shape = needed
        self._allowance -= shape.cost - needed.cost
        self._used.add(shape)
        return shape
