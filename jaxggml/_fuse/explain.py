"""`explain`: the native calls that a function makes, as a table."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from jaxggml._core import native
from jaxggml._core.jaxprs import open_jaxpr
from jaxggml._core.native import Target
from jaxggml._core.operation import call_in, is_operation, result_avals
from jaxggml._core.plan.plan import Plan
from jaxggml._core.plan.steps import Sharing, Step
from jaxggml._core.sharding.mapped import mapped_p
from jaxggml._fuse import nested, transformation
from jaxggml._ops.products.base import Product
from jaxggml._ops.rms_norm.operation import RmsNorm


@dataclasses.dataclass(frozen=True)
class NativeCall:
    """One FFI call.

    Attributes:
        steps: Their names, with what each has taken in, such as "norm+mul_mat+residual".
        ended_by: Why the call has no more steps.
    """

    steps: tuple[str, ...]
    ended_by: str
    _details: tuple[tuple[str, str], ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table. A call in the body of a loop is listed once."""

    calls: tuple[NativeCall, ...]

    def __repr__(self) -> str:
        rows: list[tuple[str, ...] | str] = [("Call", "Step", "Result", "How")]
        for number, call in enumerate(self.calls, 1):
            for i, (step, details) in enumerate(zip(call.steps, call._details, strict=True)):
                rows.append(("" if i else str(number), step, *details))
            rows.append(f"      Ended by {call.ended_by}")
        columns = zip(*(row for row in rows if isinstance(row, tuple)), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = (r if isinstance(r, str) else "  ".join(map(str.ljust, r, widths)) for r in rows)
        return "\n".join(map(str.rstrip, lines)) if self.calls else "No native calls"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The native calls that `function(*args, **kwargs)` makes. Nothing is compiled or run.

    Args:
        function: Any function that `jax.jit` takes. It shows what `fuse` does only if it is fused,
            or calls a function that is.
        args: Arrays or `jax.ShapeDtypeStruct`s, in any pytrees. So are the `kwargs`.
    """
    if not callable(function):
        raise TypeError(f"explain: needs a function, got {function!r}")
    body = jax.make_jaxpr(lambda args, kwargs: function(*args, **kwargs))(args, kwargs)
    target = native.target(_platform(jax.tree.leaves((args, kwargs, body.consts))))
    plans = () if target is None else _plans_in(body, target)
    return Explanation(tuple(map(_describe, plans)))


def _platform(leaves: Sequence[Any]) -> str | None:
    """Where `jax.jit` would run it, if there can be kernels there."""
    arrays = (x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    placed = [device for x in arrays if x.committed for device in x.devices()]
    (device,) = placed[:1] or jax.numpy.zeros(()).devices()
    if device.platform == "cpu":
        return "cpu"
    return "cuda" if "cuda" in device.client.platform_version.lower() else None


def _plans_in(body: Any, target: Target) -> Iterator[Plan]:
    """Lowers each of jaxggml's primitives as XLA will see it, but only to another jaxpr."""
    for equation in open_jaxpr(body).eqns:
        if equation.primitive is _plan_p:
            yield equation.params["plan"]
        elif lowering := _lowering(equation, target):
            types = [atom.aval for atom in equation.invars]
            yield from _plans_in(nested.traced_at(equation, lowering, types), target)
        elif equation.primitive.name == "shard_map":
            yield from _plans_on_each_device(equation, target)
        else:
            for inner in nested.bodies(equation):
                yield from _plans_in(inner, target)


def _plans_on_each_device(equation: JaxprEqn, target: Target) -> list[Plan]:
    """Collectives and varying types can be traced only inside a `shard_map` like the equation's."""
    params, plans = equation.params, list[Plan]()
    for first in open_jaxpr(params["jaxpr"]).eqns[:1]:
        with first.ctx.manager:
            manual = {*jax.sharding.get_abstract_mesh().manual_axes}
        with equation.ctx.manager:
            inside = jax.shard_map(
                lambda: plans.extend(_plans_in(params["jaxpr"], target)),
                mesh=params["mesh"],
                in_specs=(),
                out_specs=None,
                axis_names=manual - {*jax.sharding.get_abstract_mesh().manual_axes},
                check_vma=params["check_vma"],
            )
            jax.eval_shape(inside)
    return plans


def _lowering(equation: JaxprEqn, target: Target) -> Callable[..., Any] | None:
    if equation.primitive is transformation.fuse_p:
        return functools.partial(transformation.lower, target, launch=_mark, **equation.params)
    if equation.primitive is mapped_p:
        return lambda *operands: equation.params["mapped"](*operands)
    if is_operation(equation):
        return lambda *operands: call_in(equation, operands).lower(target, _mark)
    return None


def _mark(plan: Plan, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    results: list[jax.Array] = _plan_p.bind(*operands, plan=plan)
    return results


_plan_p = Primitive("jaxggml_plan")  # Marks a native call in a jaxpr that is never lowered.
_plan_p.multiple_results = True
_plan_p.def_abstract_eval(
    lambda *avals, plan: result_avals(jax.typeof(0.0), plan.memory.result_types())
)


_SHARING = {
    Sharing.JOINS: "in the same launch as the step above",
    Sharing.CONTINUES: "may share a kernel with the step above",
}


def _describe(plan: Plan) -> NativeCall:
    details = []
    for step in plan.steps:
        how = [getattr(step.call, "primitives", "")]
        if isinstance(step.call, Product) and plan.target.platform == "cuda":
            cores = "8-bit tensor cores" if step.call.eight_bits else "tensor cores"
            how.append(cores if step.call.tensor_cores else "matvec")
        how.append(_SHARING.get(step.sharing, ""))
        y = step.results[0]
        details.append((f"{y.dtype}{list(y.shape)}", "; ".join(filter(None, how))))
    return NativeCall(tuple(map(_name, plan.steps)), plan.ended_by(), tuple(details))


def _name(step: Step) -> str:
    call, operands = step.call, dict(step.named_operands())
    norms = {"gain"} if isinstance(call, Product) else {"q_gain", "k_gain"}
    words = ["norm"] * bool(norms & {*operands}) + [call.name]
    words += ["softplus"] * ("g_gain" in operands)
    words += ["sigmoid"] * getattr(call, "beta_is_logit", False)
    words += ["silu"] * getattr(call, "silu", False)
    words += ["gate"] * (isinstance(call, RmsNorm) and "gate" in operands)
    if "w" in operands:
        words += ["bias"] * any(name.endswith("_bias") for name in operands)
        words += [call.glu.kind] if "gate" in operands else []
    return "+".join(words + ["residual"] * ("residual" in operands))
