"""What each kind of layer keeps between calls, and how that is made, written and cut.

Every array of a state has the sequences along its first axis. A state has a `capacity` in tokens,
and `truncated` takes it back to shorter lengths. An engine's states are pools instead, whose first
axis counts pages or slots.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxggml as jg
from jaxggml.models._parallel import Parallel
from jaxggml.models.layers._source import Axis, Weight
from jaxggml.models.layers._step import Step

_PAGE = 64
# A window's ring has at least this many positions to spare. So that many tokens can be written in
# place at once, or taken back.
_SPARE = 128


class Entries(NamedTuple):
    """Where `flash_attn` finds the keys and values, those of the current call included."""

    keys: Weight
    values: Weight | None
    offset: jax.Array
    page_table: jax.Array | None = None

    def attend(self, q: jax.Array, step: Step, **keywords: Any) -> jax.Array:
        """Causal attention, with further keywords of `flash_attn`."""
        extents = step.extents
        result: jax.Array = jg.flash_attn(
            step.tokens(q),
            self.keys,
            self.values,
            page_table=self.page_table,
            q_offset=self.offset,
            query_seq_lengths=extents.get("lengths"),
            query_starts=extents.get("query_starts"),
            is_causal=True,
            hadamard=True,
            precision=step.precision,
            **keywords,
        )
        return result.reshape(*q.shape[:3], -1)


# Writes a call's keys and values where `Entries` says. Gives the queries, and the new entries.
Store = Callable[[Entries], tuple[jax.Array, Entries]]


def _store(step: Step, heads: Any, keywords: dict[str, Any], at: Entries) -> tuple[Any, Entries]:
    q, k, v, cos, sin = jax.tree.map(step.tokens, (*heads, keywords["cos"], keywords["sin"]))
    keywords = keywords | step.extents | {"cos": cos, "sin": sin, "hadamard": True}
    q, keys, values = jg.rope_store(
        q, k, v, at.keys, at.values, offset=at.offset, page_table=at.page_table, **keywords
    )
    return q.reshape(heads[0].shape), at._replace(keys=keys, values=values)


def append(
    state: KeyValues | Window | Pages,
    step: Step,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array | None,
    **keywords: Any,
) -> tuple[jax.Array, Entries, Any]:
    """`rope_store` into any state of attention, with its `keywords`, such as `cos` and `sin`.

    Returns:
        The new queries, what they attend to, and the new state.
    """
    store = functools.partial(_store, step, (q, k, v), keywords)
    if isinstance(state, Window):
        write = _in_place if step.real.shape[1] <= _SPARE else _unrolled
        q, entries, (keys, values) = write(state, store, step)
        return q, entries, dataclasses.replace(state, keys=keys, values=values)
    if step.paging and isinstance(state, Pages):
        table = step.paging.tables[state.window]
        q, entries = store(Entries(state.keys, state.values, step.starts, table))
        return q, entries, Pages(entries.keys, entries.values, state.window)
    q, entries = store(Entries(state.keys, state.values, step.starts))
    return q, entries, KeyValues(entries.keys, entries.values)


def gather(array: jax.Array, *index: jax.Array) -> jax.Array:
    """Along the first axes, which a mesh does not split."""
    return array.at[index].get(mode="clip", out_sharding=_sharding_of(array))


def _sharding_of(array: jax.Array) -> Any:
    own = jax.typeof(array).sharding
    return None if own.mesh.empty else own


class KeyValues(NamedTuple):
    """Every position's keys and values, `[B, capacity, Hkv, D]`. Latent keys have no values."""

    keys: Weight
    values: Weight | None

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    def truncated(self, before: jax.Array, after: jax.Array) -> tuple[KeyValues, jax.Array]:
        """The state for the lengths `after`, and the sequences for which there is none."""
        return self, jnp.zeros_like(after, bool)


def _static(**keywords: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **keywords)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """An engine's pool of keys and values, `[pages, page_size, Hkv, D]`."""

    keys: Weight
    values: Weight | None
    window: int = _static()  # 0 for none.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The latest keys and values, in a ring `[B, R, Hkv, D]` that has position p in row p % R."""

    keys: Weight
    values: Weight
    longest: jax.Array  # [B]: the length that a sequence had before it was truncated.
    size: int = _static()  # How many tokens a query sees.
    capacity: int = _static()

    def __iter__(self) -> Iterator[Weight]:
        return iter((self.keys, self.values))

    def truncated(self, before: jax.Array, after: jax.Array) -> tuple[Window, jax.Array]:
        longest = jnp.where(after == 0, 0, jnp.maximum(self.longest, before))
        is_lost = jnp.maximum(after - self.size + 1, 0) < longest - self.keys.shape[1]
        return dataclasses.replace(self, longest=longest), is_lost


def _in_place(window: Window, store: Store, step: Step) -> tuple[jax.Array, Entries, Any]:
    """The ring is a pool of pages. Positions count from the first page that a query still sees."""
    batch, pages = window.keys.shape[0], window.keys.shape[1] // _PAGE

    def addresses() -> tuple[jax.Array, jax.Array]:
        dropped = jnp.maximum(step.starts - (window.size - 1), 0) // _PAGE
        firsts = pages * jnp.arange(batch, dtype=jnp.int32)[:, None]
        turns = dropped[:, None] + jnp.arange(pages, dtype=jnp.int32)[None]
        return step.starts - dropped * _PAGE, firsts + turns % pages

    def regrouped(caches: Any, *leading: int) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(*leading, *x.shape[2:], out_sharding=_sharding_of(x)), caches
        )

    keys, values = regrouped(tuple(window), batch * pages, _PAGE)
    offset, table = step.once(f"ring {window.size}", addresses)
    q, entries = store(Entries(keys, values, offset, table))
    return q, entries, regrouped(entries[:2], batch, pages * _PAGE)


def _unrolled(window: Window, store: Store, step: Step) -> tuple[jax.Array, Entries, Any]:
    """So many tokens would overwrite what the first of them see. They go after a copy of it."""
    ring, (batch, tokens) = window.keys.shape[1], step.real.shape
    sequences = jnp.arange(batch, dtype=jnp.int32)[:, None]
    rows = jnp.arange(ring + tokens, dtype=jnp.int32)[None]

    def taken(caches: Any, index: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: gather(leaf, sequences, index), caches)

    origin = jnp.maximum(step.starts - ring, 0)
    keys, values = taken(tuple(window), (origin[:, None] + rows) % ring)
    q, entries = store(Entries(keys, values, step.starts - origin))
    last = jnp.maximum(step.starts + step.real.sum(1, dtype=jnp.int32), ring)[:, None] - 1
    return q, entries, taken(entries[:2], last - (last - rows[:, :ring]) % ring - origin[:, None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Arrays that sum up all earlier tokens, and that are zero for a new sequence."""

    arrays: tuple[jax.Array, ...]
    capacity: int = _static()
    # Whether the layer reads `step.extents` and `step.paging.slots`. If not, an engine gathers its
    # sequences' arrays for it, and never gives it ragged tokens.
    takes_slots: bool = _static(default=False)

    def truncated(self, before: jax.Array, after: jax.Array) -> tuple[Recurrent, jax.Array]:
        def reset(x: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(after == 0, range(1, x.ndim)), 0, x)

        is_lost = (after != 0) & (after != before)
        return dataclasses.replace(self, arrays=tuple(map(reset, self.arrays))), is_lost


@dataclasses.dataclass(frozen=True)
class CacheRequest:
    """Makes a layer's empty state, as `model.cache` was asked to."""

    batch: int
    capacity: int
    _key_type: jg.QType
    _value_type: jg.QType
    _is_full: bool
    _parallel: Parallel | None
    _shapes_only: bool = False
    # An engine's numbers of pages, by their window. `capacity` is then the size of a page.
    _pages: Mapping[int, int] | None = None

    def key_values(
        self,
        heads: int,
        size: int,
        window: int | None = None,
        scales: tuple[jax.Array | None, jax.Array | None] = (None, None),
        latent: bool = False,
    ) -> KeyValues | Window | Pages:
        """`scales` are those of the keys and values in FP8. Latent keys need no values."""
        ring = window and -(-(window + _SPARE) // _PAGE) * _PAGE + _PAGE
        rows = ring if ring and ring < self.capacity and not self._is_full else self.capacity
        batch = self.batch if self._pages is None else self._pages[window or 0]

        def empty(qtype: jg.QType, scale: jax.Array | None) -> Any:
            scale = scale if qtype == jg.QType.F8_E4M3 else None
            return self._empty((batch, rows, heads, size), qtype, (None, "key_heads"), scale)

        keys = empty(self._key_type, scales[0])
        values: Any = None if latent else empty(self._value_type, scales[1])
        if self._pages is not None:
            return Pages(keys, values, window or 0)
        if window and rows < self.capacity:
            return Window(keys, values, self._lengths(), window, self.capacity)
        return KeyValues(keys, values)

    def zeros(self, *shape: int, split: tuple[Axis, ...] = ()) -> Any:
        """`float32[B, *shape]`, for a `Recurrent` state."""
        return self._empty((self.batch, *shape), jg.QType.F32, split)

    def _lengths(self) -> Any:
        if self._shapes_only:
            return jax.ShapeDtypeStruct((self.batch,), jnp.int32)
        zeros = jnp.zeros(self.batch, jnp.int32)
        return jax.device_put(zeros, self._parallel.replicated) if self._parallel else zeros

    def _empty(
        self,
        shape: tuple[int, ...],
        qtype: jg.QType,
        split: tuple[Axis, ...],
        scale: jax.Array | None = None,
    ) -> Any:
        if self._shapes_only:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        sharding = self._parallel.sharding(shape, (None, *split)) if self._parallel else None
        return jg.empty_cache(shape, qtype, scale=scale, sharding=sharding)


jax.export.register_namedtuple_serialization(KeyValues, serialized_name="jaxggml.KeyValues")
for _kind in (Window, Recurrent):
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jaxggml.{_kind.__name__}",
        serialize_auxdata=lambda sizes: json.dumps(sizes).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
