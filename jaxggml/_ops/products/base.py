"""What the declarations of the products share, and the checks of their weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._core import checks, symbolic
from jaxggml._core.checks import MAX_INDEX, Weights
from jaxggml._core.dispatch import Method
from jaxggml._core.fields import FLOATS, operand
from jaxggml._core.operation import Operation
from jaxggml._core.sharding.split import Split
from jaxggml._core.stack import FLOAT32, DType, Stack
from jaxggml._ops.products.glu import Glu

# The keywords of every product that are not operands.
STATIC_KEYWORDS = "glu", "glu_alpha", "glu_limit", "precision", "preferred_element_type"


class Product(Operation[jax.Array]):
    glu: Glu = Glu()
    exact: bool  # Whether the activations must stay unrounded.
    dtype: DType
    tensor_cores: bool = False  # `for_kernel` sets these two.
    eight_bits: bool = False
    # Only `fuse` sets these, for a kernel to apply `rms_norm` to its activations first.
    gain: jax.Array | None = operand(FLOATS, "K", default=None)
    epsilon: float = 0.0

    kernels: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    rounds_to_fp8: ClassVar[bool] = False  # Those that do have an operand `x_scale`.
    groups_jobs: ClassVar[bool] = False  # Whether its tensor cores take jobs grouped by expert.
    needs_workspace = True

    def workspace_is_capped(self) -> bool:
        return self.tensor_cores

    def kept_dtype(self) -> DType:
        """For the sums that a derivative keeps. Those of bfloat16 activations are rounded alike."""
        own: DType = vars(self)["x"].dtype
        return own if own == jnp.bfloat16 and not self.exact else FLOAT32

    def by(self, method: Method) -> Self | None:
        """The call for the kernel that has this method."""
        if method is Method.DENSE:
            return None
        return self.replace(
            tensor_cores=method is not Method.MATVEC, eight_bits=method is Method.EIGHT_BITS
        )


class Gated(Product):
    """A product with the operands `w` and `gate`, which give `glu(x @ gate.T, x @ w.T)`."""

    def in_halves(self, compute: Callable[[Self], jax.Array], dtype: DType = FLOAT32) -> jax.Array:
        """Applies the GLU to two products without a gate, whose results have this type."""
        gate, up = (
            compute(self.replace(w=vars(self)[name], gate=None, dtype=dtype)).astype(FLOAT32)
            for name in ("gate", "w")
        )
        return self.glu(gate, up).astype(self.dtype)

    def on_device(self, split: Split) -> Any:
        if vars(self)["gate"] is None or not split.axes("K"):
            return super().on_device(split)
        return self.in_halves(lambda half: half.on_device(split))  # A GLU needs whole sums.


def as_stacks(
    op: str,
    w: Weights,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    name: str = "w",
) -> tuple[Stack, Stack | None]:
    """The checked weights and gate of a product. `name` is what the operation calls `w`."""
    up = checks.as_weights(op, name, w)
    shape = up.shape
    if len(shape) < 2:
        raise ValueError(f"{op}: {name} must have two axes or more, got shape {shape}")
    if any(symbolic.exceeds(size, MAX_INDEX // 8) for size in shape):
        raise ValueError(f"{op}: each axis of {name} must be shorter than 2**28, got {shape}")

    def as_bias(keyword: str, value: ArrayLike | None) -> jax.Array | None:
        if value is None:
            return None
        array = checks.as_floats(op, keyword, value)
        if array.shape not in (shape[:-1], shape[-2:-1]):
            raise ValueError(
                f"{op}: {keyword} must have shape {shape[:-1]} for {name} of shape {shape}, "
                f"got {array.shape}"
            )
        return array

    checked = Stack.of(up, as_bias("bias" if name == "w" else f"{name}_bias", bias))
    if gate is None:
        if gate_bias is not None:
            raise ValueError(f"{op}: gate_bias needs a gate")
        return checked, None
    checked_gate = checks.as_weights(op, "gate", gate)
    if checked_gate.shape != shape:
        raise ValueError(f"{op}: gate has shape {checked_gate.shape}, but {name} has {shape}")
    return checked, Stack.of(checked_gate, as_bias("gate_bias", gate_bias))


def as_glu(op: str, gated: bool, kind: str, alpha: float | None, limit: float | None) -> Glu:
    unit = Glu.parse(op, kind, alpha=alpha, limit=limit)
    if not gated and unit != Glu():
        raise ValueError(f"{op}: glu {kind!r} needs a gate")
    return unit
