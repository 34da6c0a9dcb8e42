"""A small call of every public operation, for a batch of any size."""

import jax
import jax.numpy as jnp
import numpy as np
from cases import normal, unit_weights

import jaxggml as jg


def _gated(w, gate, x, bias):
    return jg.mul_mat(w, x, bias=bias, gate=gate)


def _block(x, weights, ids, experts, shared):
    mlp = {"shared_gate": shared, "shared_up": shared, "shared_down": shared}
    routed = {"gate": experts, "up": experts, "down": experts}
    return jg.moe(x, weights, ids, **routed, **mlp, shared_weight=weights[:, 0])


def _fp8(w, experts, x, ids):
    dense = [jg.fp8_matmul(w, x, x_scale=scale) for scale in ("token", "tensor")]
    return dense + [
        jg.fp8_matmul(experts, x, x_scale=s, ids=ids) for s in (None, 1 + x[:, :1] ** 2)
    ]


def _store(q, cache, angles, offset, gain):
    turn = {"cos": jnp.cos(angles), "sin": jnp.sin(angles)}
    return jg.rope_store(q, q, q, cache, cache, **turn, offset=offset, q_norm=gain)


def _paged(q, pool, table):
    return jg.flash_attn(q, pool, None, value_size=16, page_table=table)


def _delta_net(q, v, gates, state, lengths):
    return jg.gated_delta_net(q, q[:, ::-1], v, -abs(gates), gates, state, lengths=lengths)


@jg.fuse
def _residual(w, x):
    return x + jg.mul_mat(w, jg.rms_norm(x))


def calls(batch):
    """For each name, a function and its operands."""
    w, experts, fp8 = (
        unit_weights(qtype, shape)[0]
        for qtype, shape in [("Q4_0", (32, 32)), ("Q8_0", (4, 32, 32)), ("F8_E4M3", (32, 32))]
    )
    x, row, q = normal((batch, 32)), normal(32, 2), normal((batch, 3, 2, 32))
    cache = jax.tree.map(lambda a: a[:batch], unit_weights("Q8_0", (40, 6, 2, 32))[0])
    ids = np.int32(np.arange(2 * batch).reshape(batch, 2) * 3 % 5)
    sizes, offsets = np.int32([1, 0, 2, 1]), ids[:, 1] % 4
    return {
        "mul_mat": (_gated, w, fp8, x, row),
        "operators": (lambda w, x: (w @ x.T).T @ w, w, x),
        "mul_mat_id": (jg.mul_mat_id, experts, x, ids),
        "route": (lambda x, bias: jg.route(x, 3, bias=bias, groups=4, top_groups=2), x, row),
        "moe": (_block, x, x[:, :2], ids, experts, w),
        "ragged_dot": (
            lambda x, w, sizes: (jg.ragged_dot(x, w.mT, sizes), jg.ragged_dot(x, w, sizes)),
            *(x, experts, sizes),
        ),
        "fp8_matmul": (_fp8, fp8, unit_weights("F8_E4M3", (4, 32, 32))[0], x, ids),
        "quantize": (lambda x: jg.quantize(x, "F8_E4M3").dequantize(), q),
        "empty_cache": (lambda q: q + jg.empty_cache(q.shape, "Q4_1").dequantize(), q),
        "dequantize": (jg.dequantize, cache),
        "get_rows": (jg.get_rows, w, ids),
        "set_rows": (lambda *a: jg.set_rows(*a, axis=1), cache, ids, q[:, :2]),
        "rms_norm": (jg.rms_norm, x, row),
        "soft_max": (
            lambda x, mask, sinks: jg.soft_max(x, mask=mask, sinks=sinks),
            *(q, row > 0, row[:3]),
        ),
        "flash_attn": (
            lambda q, cache, offset: jg.flash_attn(
                q, cache, cache, q_offset=offset, is_causal=True
            ),
            *(q, cache, offsets),
        ),
        "rope_store": (_store, q, cache, normal((3, 8)), offsets, row),
        "pages": (_paged, q, unit_weights("Q8_0", (4, 16, 1, 32))[0], ids),
        "rope": (lambda q, angles: jg.rope(q, angles, angles / 2, start=4), q, normal((3, 8))),
        "ssm_conv": (
            lambda x, weight, state, lengths: jg.ssm_conv(x, weight, state, lengths=lengths),
            *(q[:, :, 0], normal((32, 3)), normal((batch, 2, 32), 2), offsets),
        ),
        "gated_delta_net": (
            _delta_net,
            *(q[:, :, :1] / 6, q[..., :8], q[..., 0] / 2, normal((batch, 2, 32, 8), 2), offsets),
        ),
        "fuse": (_residual, w, x),
    }


FUNCTIONS = {name: call[0] for name, call in calls(1).items()}


def operands(batch):
    return {name: call[1:] for name, call in calls(batch).items()}


def everything(operands):
    """All the calls in one program, which is quicker to compile than one for each."""
    return {name: FUNCTIONS[name](*own) for name, own in operands.items()}


def gradients(operands):
    """Those of each call with respect to its float32 operands, except where it encodes them."""
    operands = {
        k: v for k, v in operands.items() if k not in ("quantize", "set_rows", "rope_store")
    }
    leaves, tree = jax.tree.flatten(operands)

    def loss(floats):
        results = everything(tree.unflatten([floats.get(i, x) for i, x in enumerate(leaves)]))
        return sum(jnp.square(y.astype(float)).sum() for y in jax.tree.leaves(results))

    return jax.grad(loss)({i: x for i, x in enumerate(leaves) if x.dtype == np.float32})


def with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")

    def spec(one, two):
        shape = [a if a == b else batch for a, b in zip(one.shape, two.shape, strict=True)]
        return jax.ShapeDtypeStruct(shape, one.dtype)

    return jax.tree.map(spec, operands(1), operands(2))
