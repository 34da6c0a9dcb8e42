"""Joins the declaration of `flash_attn` to its form in plain JAX and its derivative."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.flash_attn.derivative import attend_from_logsumexp
from jaxggml._ops.flash_attn.plain import attend


class FlashAttn(Attention):
    name = "flash_attn"

    def local(self) -> Results:
        return self.bind()

    def plain(self) -> Results:
        return attend(self)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        out, logsumexp = self.replace(gives_logsumexp=True).bind()
        assert logsumexp is not None
        base = lax.stop_gradient(jnp.where(logsumexp == -jnp.inf, 0, logsumexp))
        slopes = None, None
        if base.size:
            form = functools.partial(attend_from_logsumexp, base)
            _, slopes = derivatives.push(form, [self], [tangents])
        if self.gives_logsumexp:
            return (out, logsumexp), slopes
        return (out, None), (slopes[0], None)
