"""Joins the declaration of `flash_attn` to its form in plain JAX and its derivative."""

from __future__ import annotations

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives
from jaxggml._core.native import Target
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.flash_attn.derivative import attend_from_logsumexp
from jaxggml._ops.flash_attn.layouts import by_tiles, without_pages
from jaxggml._ops.flash_attn.plain import attend

_CUDA_PAGE_MULTIPLE = 16  # Its kernels read so many positions at a time.


class FlashAttn(Attention):
    name = "flash_attn"

    def local(self) -> Results:
        return self.bind()

    def plain(self) -> Results:
        if self.query_starts is not None:
            return by_tiles(self, lambda tiled, _: attend(tiled))
        return attend(self)

    def for_kernel(self, target: Target) -> Self | None:
        has_no_sequences = self.query_starts is not None and self.query_starts.shape == (1,)
        has_odd_pages = self.page_table is not None and self.k.shape[1] % _CUDA_PAGE_MULTIPLE != 0
        return None if has_no_sequences or (target.platform == "cuda" and has_odd_pages) else self

    def without_kernel(self, target: Target) -> Results:
        if self.query_starts is not None:
            return by_tiles(self, lambda tiled, _: tiled.bind())
        return self.plain() if self.page_table is None else without_pages(self).bind()

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        out, logsumexp = self.replace(gives_logsumexp=True).bind()
        assert logsumexp is not None
        base = lax.stop_gradient(jnp.where(logsumexp == -jnp.inf, 0, logsumexp))
        slopes = None, None
        if base.size:
            _, slopes = derivatives.push(functools.partial(_from_base, base), [self], [tangents])
        if self.gives_logsumexp:
            return (out, logsumexp), slopes
        return (out, None), (slopes[0], None)


def _from_base(base: jax.Array, a: Attention) -> Results:
    if a.query_starts is not None:
        with_both = a.replace(gives_logsumexp=True)
        return by_tiles(with_both, lambda tiled, tiles: _from_base(tiles.cut(base[0]), tiled))
    return attend_from_logsumexp(base, without_pages(a))
