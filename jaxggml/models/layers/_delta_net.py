"""The gated delta net, with the convolution before it and the gated norm after it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._source import Source
from jaxggml.models.layers._states import CacheRequest, Recurrent
from jaxggml.models.layers._step import Step

_L2_EPSILON = 1e-6


class DeltaNet(NamedTuple):
    """On a mesh, every device convolves all channels, since its value heads need all key heads."""

    norm: Norm
    qkv: Linear
    gate: Linear
    alpha: Linear
    beta: Linear
    convolution: jax.Array  # [channels, taps]
    decay: jax.Array  # [heads]: times softplus(alpha + alpha_bias), it is the decay's logarithm.
    alpha_bias: jax.Array
    head_norm: Norm
    output: Linear
    key_heads: int
    key_size: int
    heads: int
    head_size: int

    @classmethod
    def read(cls, block: Source) -> DeltaNet:
        key_heads, key_size = block.size("ssm.group_count"), block.size("ssm.state_size")
        heads, values = block.size("ssm.time_step_rank"), block.size("ssm.inner_size")
        if heads % key_heads or values % heads:
            raise ValueError(
                f"a delta net cannot have {values} values in {heads} heads, "
                f"on {key_heads} key heads"
            )
        block.heads(heads, 1)
        channels, width = 2 * key_heads * key_size + values, block.width
        block.unmerge("attn_qkv_gate", attn_qkv=channels, attn_gate=values)
        block.unmerge("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        linear = functools.partial(Linear.read, block, adaptable=True)
        return cls(
            Norm.read(block, "attn_norm"),
            linear("attn_qkv", channels, width),
            linear("attn_gate", values, width, ("heads",)),
            linear("ssm_alpha", heads, width),
            linear("ssm_beta", heads, width),
            block.floats("ssm_conv1d.weight", channels, block.size("ssm.conv_kernel")),
            block.floats("ssm_a", heads),
            block.floats("ssm_dt.bias", heads),
            Norm.read(block, "ssm_norm", values // heads),
            linear("ssm_out", width, values, (None, "heads")),
            *(key_heads, key_size, heads, values // heads),
        )

    def empty_state(self, request: CacheRequest) -> Recurrent:
        channels, taps = self.convolution.shape
        state = request.zeros(self.heads, self.key_size, self.head_size, split=("heads",))
        history = request.zeros(taps - 1, channels)
        return Recurrent((history, state), request.capacity, takes_slots=True)

    def __call__(self, x: jax.Array, state: Recurrent, step: Step) -> tuple[jax.Array, Recurrent]:
        normed, (history, memory) = step.tokens(self.norm(x, step.dtype)), state.arrays
        tokens = normed.shape[:-1]
        sequences: dict[str, Any] = step.extents | {"slots": step.paging and step.paging.slots}
        qkv = self.qkv(normed, step, step.dtype)
        gate = self.gate.heads(normed, step, self.head_size)
        alpha, beta = self.alpha(normed, step), self.beta(normed, step)
        mixed, history = jg.ssm_conv(qkv, self.convolution, history, **sequences)
        keys = self.key_heads * self.key_size
        q, k, v = jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], -1)
        # Scaling to a length of 1 is an RMS norm with this gain.
        gain = np.full(self.key_size, self.key_size**-0.5, np.float32)
        unit = functools.partial(jg.rms_norm, gain=gain, eps=_L2_EPSILON / self.key_size)
        decay, bias = (
            jnp.expand_dims(w, range(len(tokens))) for w in (self.decay, self.alpha_bias)
        )
        y, memory = jg.gated_delta_net(
            unit(q.reshape(*tokens, -1, self.key_size)),
            unit(k.reshape(*tokens, -1, self.key_size)),
            v.reshape(*tokens, -1, self.head_size),
            decay * jax.nn.softplus(alpha + bias),
            jax.nn.sigmoid(beta),
            memory,
            tiled_heads=True,
            precision=step.precision,
            **sequences,
        )
        gated = (self.head_norm(y) * jax.nn.silu(gate)).reshape(*tokens, -1)
        return self.output(gated, step).reshape(x.shape), dataclasses.replace(
            state, arrays=(history, memory)
        )
