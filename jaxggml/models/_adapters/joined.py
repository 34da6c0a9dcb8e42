"""Adapters of matrices that some files join into one, such as Q, K and V in `attn_qkv`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jaxggml.models._conversion.stored import Array
from jaxggml.models.layers._source import Record

Pair = tuple[Array, Array]  # An adapter in NumPy.
Rows = Mapping[str, int]  # How many each part has, in their order.


def fitted(adapters: Mapping[str, Pair], record: Record) -> dict[str, Pair]:
    """Splits or joins adapters so that they are for the matrices that the model has."""
    result = dict(adapters)
    for whole, rows in record.mergeable.items():
        if whole in result and rows.keys() & result.keys():
            part = min(rows.keys() & result.keys())
            raise ValueError(f"there are adapters for both {whole} and its part {part}")
        if whole in record.adaptable:
            result = with_parts_joined(result, whole, rows)
        elif whole in result:
            result |= _parts(whole, result.pop(whole), rows)
    return result


def with_parts_joined(adapters: Mapping[str, Pair], whole: str, rows: Rows) -> dict[str, Pair]:
    """Each part's `up` fills its own rows and columns, and the rest is zero."""
    parts = {name: adapters[name] for name in rows if name in adapters}
    if not parts:
        return dict(adapters)
    downs, ups, total = [down for down, _ in parts.values()], [], sum(rows.values())
    for name, (down, up) in parts.items():
        if up.shape[:-1] != (*downs[0].shape[:-2], rows[name]) or down.ndim != downs[0].ndim:
            raise ValueError(f"the adapter of {name} must have {rows[name]} rows, got {up.shape}")
        ups.append(np.zeros((*up.shape[:-2], total, up.shape[-1]), up.dtype))
        ups[-1][..., _places(rows)[name], :] = up
    if all(np.array_equal(down, downs[0]) for down in downs):  # They were one adapter before.
        pair = downs[0], np.sum(ups, 0)
    else:
        pair = np.concatenate(downs, -2), np.concatenate(ups, -1)
    return {name: own for name, own in adapters.items() if name not in parts} | {whole: pair}


def _parts(whole: str, pair: Pair, rows: Rows) -> dict[str, Pair]:
    (down, up), total = pair, sum(rows.values())
    if up.shape[-2] != total:
        raise ValueError(f"the adapter of {whole} must have {total} rows, got {up.shape}")
    parts = {}
    for name, place in _places(rows).items():
        own = up[..., place, :]
        # Leaves out the zeros that joining adds. An untrained adapter is all zeros, and stays.
        is_used = own.reshape(-1, own.shape[-1]).any(0) | ~up.any()
        if is_used.any():
            parts[name] = down[..., is_used, :], own[..., is_used]
    return parts


def _places(rows: Rows) -> dict[str, slice]:
    ends = np.cumsum(list(rows.values())).tolist()
    return {name: slice(end - rows[name], end) for name, end in zip(rows, ends, strict=True)}
