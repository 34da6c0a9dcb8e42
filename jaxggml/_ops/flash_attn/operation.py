"""Joins the declaration of `flash_attn` to its form in plain JAX and its derivative."""

from __future__ import annotations

import functools
from typing import Any, Self

from jaxggml._core import derivatives
from jaxggml._core.fields import FLOAT32S, FLOATS, Result
from jaxggml._core.native import Target
from jaxggml._ops.flash_attn import backward
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.flash_attn.derivative import attend_again
from jaxggml._ops.flash_attn.layouts import by_tiles, without_pages
from jaxggml._ops.flash_attn.plain import attend

_CUDA_PAGE_MULTIPLE = 16  # Its kernels read so many positions at a time.


class FlashAttn(Attention):
    name = "flash_attn"

    out = Result(FLOATS, "rows T heads value_size")
    logsumexp = Result(FLOAT32S, "rows T heads", when="gives_logsumexp")

    kernels = ("cpu", "cuda")
    needs_workspace = True

    def local(self) -> Any:
        return self.bind()

    def plain(self) -> Results:
        if self.query_starts is not None:
            return by_tiles(self, lambda tiled, _: attend(tiled))
        return attend(self)

    def for_kernel(self, target: Target) -> Self | None:
        has_no_sequences = self.query_starts is not None and self.query_starts.shape == (1,)
        has_odd_pages = self.page_table is not None and self.k.shape[1] % _CUDA_PAGE_MULTIPLE != 0
        return None if has_no_sequences or (target.platform == "cuda" and has_odd_pages) else self

    def without_kernel(self, target: Target) -> Any:
        if self.query_starts is not None:
            return by_tiles(self, lambda tiled, _: tiled.bind())
        return self.plain() if self.page_table is None else without_pages(self).bind()

    def workspace_is_capped(self) -> bool:
        return True

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        out, logsumexp = self.replace(gives_logsumexp=True).bind()
        slopes: Any = None, None
        if out.size and self.k.data.size and backward.suits_kernel(self):
            slopes = backward.tangents_of(self, tangents, out, logsumexp)
        elif logsumexp.size:
            again = functools.partial(attend_again, logsumexp)
            _, slopes = derivatives.push(again, [self], [tangents])
        if self.gives_logsumexp:
            return (out, logsumexp), slopes
        return (out, None), (slopes[0], None)
