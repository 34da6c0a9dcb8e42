"""The arrays that an engine keeps on the device: its models' pools, and its sequences' tokens."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml import QType
from jaxggml.models._engine.buckets import power_of_two
from jaxggml.models._engine.flat import Flat
from jaxggml.models._engine.request import PAGE
from jaxggml.models._model import Model
from jaxggml.models.layers import CacheRequest, Recurrent
from jaxggml.models.layers._states import Pages

# The kinds of pool, other than the sizes of windows: whole sequences, and recurrent states.
FULL, SLOTS = 0, -1
# The least room in a page table, in tokens: for one call, and for an engine that lasts.
_NARROWEST, _NARROWEST_LASTING = 512, 4096

Layers = tuple[Any, ...]


class States:
    """A draft model has the same pages and slots as its target, in arrays of its own.

    Attributes:
        layers: For each model, the states of its layers. It is empty until `resize`.
        history: `[seats, width]`: a step's samples go here, and the next step reads them.
        width: How many positions a page table has.
        bytes_each: For each kind of pool, the size of a page or a slot on one device.
        takes_ragged: Whether a step can have several sequences with more than a token each.
    """

    history: jax.Array

    def __init__(
        self, models: Sequence[Model], seats: int, types: tuple[QType | str | None, ...]
    ) -> None:
        self._models, self._seats = models, seats
        self._types = [tuple(map(model.config.cache_type, types)) for model in models]
        self.clear()
        self.bytes_each, self.takes_ragged = {FULL: 0}, True
        for model, own in zip(models, self._types, strict=True):
            for state in _empty_states.eval_shape(model, own, ()):
                if state is not None:
                    self.bytes_each[_kind(state)] = self.bytes_each.get(_kind(state), 0) + sum(
                        map(_bytes_on_a_device, jax.tree.leaves(state))
                    )
                    self.takes_ragged &= getattr(state, "takes_slots", True)

    def clear(self) -> None:
        self.layers: list[Flat[Layers]] = []
        self.width = self._history_width = 0

    def resize(self, sizes: Mapping[int, int]) -> None:
        """Keeps what the pools hold. Only one layer's is ever there twice."""
        old = [list(flat.tree()) for flat in self.layers]
        self.layers = []
        for index, (model, types) in enumerate(zip(self._models, self._types, strict=True)):
            if not old:
                states = self._placed(_empty_states(model, types, tuple(sizes.items())))
            else:
                states, request = old[index], _request(model, types, sizes)
                for i, layer in enumerate(model._recipe.decoder(model._weights).layers):
                    larger = self._placed(layer.empty_state(request))
                    states[i] = jax.tree.map(_starting_with, larger, states[i])
            self.layers.append(Flat.of(tuple(states)))

    def widen(self, tokens: int, is_lasting: bool) -> None:
        """Makes room for a sequence of so many tokens, in the history and in the page tables."""
        least = _NARROWEST_LASTING if is_lasting else _NARROWEST
        self.width = max(self.width, power_of_two(tokens), least)
        if self.width > self._history_width:
            parallel = self._models[0]._recipe.parallel
            device = parallel and parallel.replicated
            wider = self._placed(jnp.zeros((self._seats, self.width), jnp.int32, device=device))
            self.history = _starting_with(wider, self.history) if self._history_width else wider
            self._history_width = self.width

    def set_history(self, seat: int, tokens: list[int]) -> None:
        row = np.pad(np.array(tokens, np.int32), (0, self._history_width - len(tokens)))
        self.history = set_row(self.history, seat, row)

    def copy_slot(self, source: int | None, target: int) -> None:
        """Without a source, the target becomes a new sequence's state."""
        for index, flat in enumerate(self.layers):
            self.layers[index] = _copy_slot(flat, -1 if source is None else source, target)

    def _placed(self, arrays: Any) -> Any:
        """As a step will give them back. Otherwise the second step would be compiled again."""
        weight = jax.tree.leaves(next(iter(self._models[0]._weights.values())))[0]
        if self._models[0]._recipe.parallel or not weight.committed:
            return arrays
        return jax.device_put(arrays, weight.sharding)


def _request(model: Model, types: tuple[QType, ...], sizes: Mapping[int, int]) -> CacheRequest:
    keys, values = types
    parallel = model._recipe.parallel
    return CacheRequest(sizes.get(SLOTS, 1), PAGE, keys, values, True, parallel, _pages=sizes)


# Each call of `generate` makes an engine, and an eager call for each array would take as long as a
# prompt does. The weights are kept, so that it runs where they are.
@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _empty_states(
    model: Model, types: tuple[QType, ...], sizes: tuple[tuple[int, int], ...]
) -> list[Any]:
    """A pool that has no size gets one page or slot."""
    request = _request(model, types, collections.defaultdict(lambda: 1, sizes))
    return [layer.empty_state(request) for layer in model._recipe.decoder(model._weights).layers]


def _kind(state: Any) -> int:
    if not isinstance(state, Pages | Recurrent):
        raise TypeError(
            "to generate, a layer's state must be None, Recurrent or from request.key_values, "
            f"not {type(state).__name__}"
        )
    return state.window if isinstance(state, Pages) else SLOTS


def _bytes_on_a_device(x: jax.ShapeDtypeStruct) -> int:
    return int(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
    )


def beside(array: jax.Array, values: Any) -> Any:
    """Traced `values` from the host, on every device of the array's mesh if it has one."""
    mesh = jax.typeof(array).sharding.mesh
    return values if mesh.empty else jax.reshard(values, jax.NamedSharding(mesh, jax.P()))


@functools.partial(jax.jit, donate_argnums=0)
def _starting_with(larger: jax.Array, smaller: jax.Array) -> Any:
    return jax.lax.dynamic_update_slice(larger, smaller, [0] * larger.ndim)


@functools.partial(jax.jit, donate_argnums=0)
def set_row(array: jax.Array, index: int, row: Any) -> Any:
    return jax.lax.dynamic_update_index_in_dim(array, beside(array, row), index, 0)


@functools.partial(jax.jit, donate_argnums=0)
def _copy_slot(layers: Flat[Layers], source: int, target: int) -> Flat[Layers]:
    def copy(pool: jax.Array) -> Any:
        slot = jnp.where(source < 0, 0, jax.lax.dynamic_index_in_dim(pool, source))
        return jax.lax.dynamic_update_index_in_dim(pool, slot, target, 0)

    states = (jax.tree.map(copy, s) if isinstance(s, Recurrent) else s for s in layers.tree())
    return Flat.of(tuple(states))
