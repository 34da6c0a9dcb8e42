"""A mixture of experts, with its router and any shared expert."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxggml as jg
from jaxggml.models.layers._adapted_moe import adapted_moe
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._mlp import check_activation
from jaxggml.models.layers._source import Adapter, Axis, Source
from jaxggml.models.layers._step import Routing, Step

_SCORINGS = {1: "softmax", 2: "sigmoid"}  # By GGUF's expert_gating_func.


class Experts(NamedTuple):
    """Takes the residual stream, and gives what to add to it."""

    norm: Norm
    router_norm: Norm
    router: Linear
    used: int
    routing: dict[str, Any]  # Keywords of `route`.
    operands: dict[str, Any]  # Weights and biases, by their keywords in `moe`.
    glu: str = "swiglu"
    shared_router: jax.Array | None = None  # [width]: gives the shared expert's logit.
    # Those of the matrices in `operands`, under the same keys, and that of "shared_router".
    adapters: dict[str, Adapter] | None = None
    logit_scale: float = 1.0  # Multiplies the router's results.

    @classmethod
    def read(
        cls,
        block: Source,
        *,
        norm: str = "ffn_norm",
        glu: str = "swiglu",
        biased: bool = False,
        scoring: str = "softmax",
        normalize: bool = True,
        shared: int = 0,
    ) -> Experts:
        """`scoring`, `normalize` and `shared`, a hidden size, are for files that do not say."""
        check_activation(block, glu)
        count, used = block.size("expert_count"), block.size("expert_used_count")
        width = block.width
        # Files keep the size in either key, and may lack the other.
        hidden = block.size("expert_feed_forward_length", 0) or block.size("feed_forward_length")

        def take(
            name: str, *shape: int, split: tuple[Axis, ...] = (), biased: bool = biased
        ) -> Linear:
            weight = block.tensor(f"ffn_{name}.weight", *shape, split=split)
            rows = split[: len(shape) - 1]
            return Linear(
                weight,
                block.floats(f"ffn_{name}.bias", *shape[:-1], split=rows) if biased else None,
                block.adapter(f"ffn_{name}", *shape[-2:], *shape[:-2]),
            )

        routing = _read_routing(block, count, used, scoring, normalize)
        router = take("gate_inp", count, width)
        merged = block.has("ffn_gate_up_exps.weight")
        block._may_merge("ffn_gate_up_exps", ffn_gate_exps=hidden, ffn_up_exps=hidden)
        rows = {"gate_up": 2 * hidden} if merged else {"gate": hidden, "up": hidden}
        by_row: tuple[Axis, ...] = "experts", "expert_hidden"
        stacks = {
            name: take(f"{name}_exps", count, n, width, split=by_row) for name, n in rows.items()
        }
        stacks["down"] = take(
            "down_exps", count, width, hidden, split=("experts", None, "expert_hidden")
        )
        operands: dict[str, Any] = {f"{name}_bias": stack.bias for name, stack in stacks.items()}
        if shared := block.size("expert_shared_feed_forward_length", shared):
            unbiased = functools.partial(take, biased=False)
            for name in ("gate", "up"):
                stacks[f"shared_{name}"] = unbiased(
                    f"{name}_shexp", shared, width, split=("hidden",)
                )
            stacks["shared_down"] = unbiased("down_shexp", width, shared, split=(None, "hidden"))
        operands |= {name: stack.weight for name, stack in stacks.items()}
        offered = {name: stack.adapter for name, stack in stacks.items()}
        own_norm = Norm.read(block, norm)
        shared_router = block.optional("ffn_gate_inp_shexp.weight", width) if shared else None
        if shared_router is not None:
            offered["shared_router"] = block.adapter("ffn_gate_inp_shexp", 1, width)
        adapters = {name: pair for name, pair in offered.items() if pair is not None}
        return cls(
            own_norm, own_norm, router, used, routing, operands, glu, shared_router, adapters
        )

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        # The router is small, and rounding here would change which experts run.
        exactly, normed = step._replace(precision="highest"), self.router_norm(x, jnp.float32)
        logits, shared_weight, adapters = self.router(normed, exactly), None, self.adapters or {}
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if self.shared_router is not None:
            own = Linear(self.shared_router[None], None, adapters.get("shared_router"))
            shared_weight = jax.nn.sigmoid(own(normed, exactly))

        def default(logits: jax.Array) -> Routing:
            return jg.route(logits, self.used, **self.routing)

        weights, ids = step.router(logits, default) if step.router else default(logits)
        if step.lengths is not None:
            ids = jnp.where(step.real[..., None], ids, -1)  # Padding runs no expert.
        step.capture(router_logits=logits, expert_ids=ids, expert_weights=weights)
        keywords = self.operands | {"shared_weight": shared_weight, "glu": self.glu}
        return adapted_moe(self.norm(x, step.dtype), weights, ids, keywords, adapters, step)


def _read_routing(
    block: Source, count: int, used: int, scoring: str, normalize: bool
) -> dict[str, Any]:
    if used > count:
        raise ValueError(
            f"{block.key('expert_used_count')} is {used}, but there are only {count} experts"
        )
    if (function := block.size("expert_gating_func", 0)) not in (0, *_SCORINGS):
        raise ValueError(f"unsupported routing: {block.key('expert_gating_func')} is {function}")
    routing = {
        "scoring": (scoring := _SCORINGS.get(function, scoring)),
        "normalize": block.flag("expert_weights_norm", normalize),
        "scale": block.number("expert_weights_scale", 1.0),
        "bias": block.optional("exp_probs_b.bias", count),
    }
    if (groups := block.size("expert_group_count", 0)) <= 1:
        return routing
    # DeepSeek-V2 ranks a group by its best score, and V3 by its two best.
    best, top = 2 if scoring == "sigmoid" else 1, block.size("expert_group_used_count")
    if count % groups or top > groups or top * (count // groups) < used or count // groups < best:
        raise ValueError(
            f"unsupported routing: {block.key('expert_group_count')} is {groups}, and {top} of "
            f"those groups cannot give {used} of {count} experts"
        )
    return routing | {"groups": groups, "top_groups": top, "group_top": best}
