"""What an architecture reads: a model's settings and tensors."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxggml import QuantizedArray
from jaxggml.models._metadata import Metadata, has_tokenizer, required
from jaxggml.models.layers._settings import Settings

Weight = QuantizedArray | jax.Array
Adapter = tuple[jax.Array, jax.Array]  # LoRA's down and up matrices.
# What an axis of a tensor counts, if a mesh may split it. A "hidden" axis is an MLP's, and an
# "expert_hidden" one a routed expert's.
Axis = Literal["heads", "key_heads", "hidden", "experts", "expert_hidden", "vocabulary"] | None

_MOST_LAYERS = 65_536


@dataclasses.dataclass(frozen=True)
class Use:
    """How the architecture wants a tensor."""

    shape: tuple[int, ...]
    split: tuple[Axis, ...]
    is_float32: bool


@dataclasses.dataclass
class Record:
    """What an architecture has asked of its source."""

    uses: dict[str, Use] = dataclasses.field(default_factory=dict)
    skipped: set[str] = dataclasses.field(default_factory=set)
    # For a tensor that the file has as some rows of another: that one, and the first row.
    parts: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)
    # The matrices that a file may hold as one: for that one's name, each part's number of rows.
    mergeable: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    adaptable: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    heads: set[tuple[int, int]] = dataclasses.field(default_factory=set)  # Of queries and of keys.


class Source(Settings):
    """A model's settings and tensors. Whatever an architecture leaves unread is then refused.

    Attributes:
        layers: How many there are, without the blocks that predict further tokens.
        width: The size of the residual stream.
        vocabulary: The number of tokens.
    """

    def __init__(
        self,
        metadata: Metadata,
        tensors: Mapping[str, Any],
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        super().__init__(metadata)
        self._tensors, self._adapters, self._record = dict(tensors), adapters or {}, Record()
        self._scope = ""
        if has_tokenizer(metadata):
            self.vocabulary = len(required(metadata, "tokenizer.ggml.tokens"))
        else:
            self.vocabulary = self.size("vocab_size")
        self.width, blocks = self.size("embedding_length"), self.size("block_count")
        if blocks > _MOST_LAYERS:
            raise ValueError(
                f"{self.key('block_count')} is {blocks:,}, past the limit of {_MOST_LAYERS:,}"
            )
        self.layers = blocks - self.size("nextn_predict_layers", 0)
        if self.layers < 1:
            raise ValueError(f"{self.key('nextn_predict_layers')} leaves none of {blocks} layers")
        predicting = tuple(f"blk.{i}." for i in range(self.layers, blocks))
        self._record.skipped.update(name for name in tensors if name.startswith(predicting))

    def block(self, index: int) -> Source:
        """The source of one layer, whose tensors' names leave out `blk.N.`."""
        block = copy.copy(self)
        block.index, block._scope = index, f"blk.{index}."
        return block

    def whole(self) -> Source:
        """The source of the model, from that of a layer."""
        whole = copy.copy(self)
        whole.index, whole._scope = None, ""
        return whole

    def has(self, name: str) -> bool:
        return self._scope + name in self._tensors

    def tensor(self, name: str, *shape: int, split: tuple[Axis, ...] = ()) -> Any:
        """As the file has it, which may be in blocks. `split` names its first axes."""
        return self._take(self._scope + name, Use(shape, split, is_float32=False))

    def floats(self, name: str, *shape: int, split: tuple[Axis, ...] = ()) -> Any:
        """In float32, to which it is converted once, on loading."""
        return self._take(self._scope + name, Use(shape, split, is_float32=True))

    def optional(self, name: str, *shape: int, split: tuple[Axis, ...] = ()) -> Any:
        """`floats`, or None if the file lacks the tensor."""
        return self.floats(name, *shape, split=split) if self.has(name) else None

    def skip(self, *names: str) -> None:
        """Accepts tensors that have no effect."""
        self._record.skipped.update(self._scope + name for name in names)

    def unmerge(self, merged: str, **rows: int) -> None:
        """If the file has the matrix `merged`, it becomes several, with so many of its rows each.

        So does its bias. The model then holds only the parts.
        """
        self._may_merge(merged, **rows)
        for kind, columns in ((".weight", (self.width,)), (".bias", ())):
            if not self.has(merged + kind):
                continue
            whole, first = self._scope + merged + kind, 0
            self.tensor(merged + kind, sum(rows.values()), *columns)
            del self._tensors[whole]
            for part, count in rows.items():
                if (name := self._scope + part + kind) in self._tensors:
                    raise ValueError(f"the model file has both {whole} and {name}")
                self._tensors[name] = jax.ShapeDtypeStruct((count, *columns), "float32")
                self._record.parts[name], first = (whole, first), first + count

    def heads(self, queries: int, keys: int) -> None:
        """States a layer's numbers of heads, which a mesh must then divide."""
        if queries % keys:
            raise ValueError(f"{queries} attention heads cannot share {keys} key heads evenly")
        self._record.heads.add((queries, keys))

    def adapter(
        self, name: str, rows: int, columns: int, matrices: int | None = None
    ) -> Adapter | None:
        """Lets the tensor `name.weight` take an adapter, and gives the model's if it has one.

        For a stack, such as that of a layer's experts, `matrices` says how many it has.
        """
        shape = (rows, columns) if matrices is None else (matrices, rows, columns)
        self._record.adaptable[self._scope + name] = shape
        return self._adapters.get(self._scope + name)

    def _may_merge(self, merged: str, **rows: int) -> None:
        """An adapter may then be for either form, whichever the model has."""
        self._record.mergeable[self._scope + merged] = {self._scope + n: rows[n] for n in rows}

    def _take(self, name: str, use: Use) -> Any:
        if name not in self._tensors:
            raise ValueError(f"the model file has no tensor {name}")
        # Converters differ on whether a matrix of one row is a vector.
        shape, is_vector = self._tensors[name].shape, use.is_float32 and len(use.shape) == 1
        if shape != use.shape and not (is_vector and shape == (1, *use.shape)):
            raise ValueError(f"{name} has shape {shape}, but the metadata implies {use.shape}")
        self._record.uses[name] = use
        # An input scale tells how to round activations to FP8 or FP4, which the decoder never does.
        self._record.skipped.add(name.removesuffix(".weight") + ".input_scale")
        return self._tensors[name]
