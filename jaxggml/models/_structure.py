"""Checks a model's settings and the shapes of its tensors, before any tensor is read."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import NamedSharding

from jaxggml import QType
from jaxggml._core.qtype import CACHE_TYPES
from jaxggml.models._metadata import Metadata, refuse_unused, token_ids
from jaxggml.models._parallel import Parallel
from jaxggml.models._registry import Build
from jaxggml.models._unread import refuse_unread
from jaxggml.models.layers import Attention, Decoder, Experts, LatentAttention, Source
from jaxggml.models.layers._source import Record
from jaxggml.models.layers._step import Precision

Shapes = Mapping[str, tuple[int, ...]]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """What `model.config` shows. Where layers differ, it has the first one's."""

    layers: int
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    experts: int
    experts_used: int
    precision: Precision
    # What divides the size of every layer's heads.
    _head_divisor: int = dataclasses.field(repr=False)

    def cache_type(self, asked: QType | str | None) -> QType:
        """The type that `model.cache` gives for `asked`, or a `ValueError`."""
        default = "F32" if self.precision == "highest" else "F16"
        qtype = QType(default if asked is None else asked)
        if qtype not in CACHE_TYPES:
            known = ", ".join(map(str, CACHE_TYPES))
            raise ValueError(f"a cache cannot be {qtype}: its types are {known}")
        if self._head_divisor % qtype.block_size:
            raise ValueError(
                f"a {qtype} cache needs heads of a multiple of {qtype.block_size} values, "
                f"but the model's have {self._head_divisor}"
            )
        return qtype


class Structure(NamedTuple):
    decoder: Decoder  # With shapes for its tensors.
    sizes: Sizes
    suppressed: tuple[int, ...]  # Tokens that are never sampled.
    record: Record

    def sharding(self, parallel: Parallel, name: str) -> NamedSharding:
        """A tensor that is not used, or not as a whole, is on every device."""
        if (use := self.record.uses.get(name)) is None:
            return parallel.replicated
        return parallel.sharding(use.shape, use.split)


def parts(tree: Any, kinds: type[T] | tuple[type[T], ...]) -> Iterator[T]:
    """The layers of these kinds, wherever they are within others."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return (leaf for leaf in leaves if isinstance(leaf, kinds))


def read_structure(
    build: Build,
    metadata: Metadata,
    shapes: Shapes,
    precision: Precision = None,
    parallel: Parallel | None = None,
) -> Structure:
    """Raises a `ValueError` for all that the model would run wrongly."""
    source = Source(metadata, {n: jax.ShapeDtypeStruct(s, "float32") for n, s in shapes.items()})
    if not isinstance(decoder := build(source), Decoder):
        raise TypeError(f"an architecture must give a Decoder, not {decoder!r:.80}")
    record = source._record
    attentions: list[Any] = list(parts(decoder, (Attention, LatentAttention)))
    experts = next(parts(decoder, Experts), None)
    context = source.size("context_length")
    refuse_unread(
        metadata,
        source,
        experts=experts is not None,
        windows=any(layer.window for layer in parts(decoder, Attention)),
        yarn=any(layer.rope.ramp for layer in attentions),
    )
    refuse_unused("tensor", shapes.keys() - record.uses.keys() - record.skipped)
    suppressed = token_ids(metadata, "tokenizer.ggml.suppress_tokens", source.vocabulary)
    if len(suppressed) == source.vocabulary:
        raise ValueError("tokenizer.ggml.suppress_tokens leaves no token to choose")
    if parallel:
        parallel.check_heads(record.heads)
        merged = [name for name in record.uses if name.endswith("ffn_gate_up_exps.weight")]
        if merged and parallel.splits_each_expert:
            raise ValueError(
                f"{merged[0]} splits only by expert, so expert_axis must be the tensor_axis"
            )

    first = attentions[0] if attentions else None
    sizes = Sizes(
        layers=len(decoder.layers),
        vocabulary=source.vocabulary,
        width=source.width,
        heads=getattr(first, "heads", 0),
        kv_heads=getattr(first, "kv_heads", 1 if first else 0),
        head_size=getattr(first, "head_size", 0),
        context_length=context,
        experts=experts.router.weight.shape[0] if experts else 0,
        experts_used=experts.used if experts else 0,
        precision=precision,
        _head_divisor=math.gcd(
            *(layer.head_size for layer in attentions),
            *(layer.head_size - layer.rope.columns for layer in parts(decoder, LatentAttention)),
        ),
    )
    return Structure(decoder, sizes, suppressed, record)
