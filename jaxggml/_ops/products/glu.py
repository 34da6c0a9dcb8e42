"""The gated linear units that a product can end in."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

# In the order of the native `GluKind`.
KINDS = ("reglu", "geglu", "swiglu", "swiglu_oai", "geglu_erf", "geglu_quick", "swiglu_clamp")

# The constants that each kind has, with their defaults. None must be given by the caller.
_CONSTANTS: dict[str, dict[str, float | None]] = {
    "swiglu_oai": {"alpha": 1.702, "limit": 7.0},
    "swiglu_clamp": {"limit": None},
}


class Glu(NamedTuple):
    number: int = KINDS.index("swiglu")
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def kind(self) -> str:
        return KINDS[self.number]

    @classmethod
    def parse(cls, op: str, kind: str, **given: float | None) -> Glu:
        if kind not in KINDS:
            raise ValueError(f"{op}: unknown glu {kind!r}; known: {', '.join(KINDS)}")
        defaults, constants = _CONSTANTS.get(kind, {}), {}
        for name, value in given.items():
            if name not in defaults and value is not None:
                raise ValueError(f"{op}: glu {kind!r} has no glu_{name}")
            if name in defaults:
                if (value := defaults[name] if value is None else value) is None:
                    raise ValueError(f"{op}: glu {kind!r} needs glu_{name}")
                constants[name] = float(value)
        if not constants.get("limit", 1) > 0:
            raise ValueError(f"{op}: glu_limit must be positive, got {constants['limit']}")
        return cls(KINDS.index(kind), **constants)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.kind in ("swiglu_oai", "swiglu_clamp"):
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        match self.kind:
            case "reglu":
                return jnp.maximum(gate, 0) * up
            case "geglu" | "geglu_erf":
                return jax.nn.gelu(gate, approximate=self.kind == "geglu") * up
            case "geglu_quick":
                return gate * jax.nn.sigmoid(1.702 * gate) * up
            case "swiglu_oai":
                return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)
            case _:
                return jax.nn.silu(gate) * up
