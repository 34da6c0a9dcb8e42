"""The gated delta net, with the convolution before it and the gated norm after it."""

from __future__ import annotations

import functools
from typing import NamedTuple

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
        return Recurrent((request.zeros(taps - 1, channels), state), request.capacity)

    def __call__(self, x: jax.Array, state: Recurrent, step: Step) -> tuple[jax.Array, Recurrent]:
        normed, tokens, (history, memory) = self.norm(x, step.dtype), x.shape[:2], state.arrays
        qkv = self.qkv(normed, step, step.dtype)
        gate = self.gate.heads(normed, step, self.head_size)
        alpha, beta = self.alpha(normed, step), self.beta(normed, step)
        mixed, history = jg.ssm_conv(qkv, self.convolution, history, lengths=step.lengths)
        keys = self.key_heads * self.key_size
        q, k, v = jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], -1)
        # Scaling to a length of 1 is an RMS norm with this gain.
        gain = np.full(self.key_size, self.key_size**-0.5, np.float32)
        unit = functools.partial(jg.rms_norm, gain=gain, eps=_L2_EPSILON / self.key_size)
        y, memory = jg.gated_delta_net(
            unit(q.reshape(*tokens, -1, self.key_size)),
            unit(k.reshape(*tokens, -1, self.key_size)),
            v.reshape(*tokens, -1, self.head_size),
            self.decay[None, None] * jax.nn.softplus(alpha + self.alpha_bias[None, None]),
            jax.nn.sigmoid(beta),
            memory,
            lengths=step.lengths,
            tiled_heads=True,
            precision=step.precision,
        )
        update = self.output((self.head_norm(y) * jax.nn.silu(gate)).reshape(*tokens, -1), step)
        return update, Recurrent((history, memory), state.capacity)
