"""The transformation, and the primitive that carries a function to where its platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, Var
from jax.interpreters import ad, batching, mlir, xla

from jaxggml._core import derivatives, native
from jaxggml._core.jaxprs import open_jaxpr
from jaxggml._core.native import Target
from jaxggml._core.operation import is_operation
from jaxggml._core.plan.plan import Launch, Plan
from jaxggml._core.sharding.gathers import warning_of_gathers
from jaxggml._fuse import meshes, nested, reader
from jaxggml._fuse.evaluation import Arrays
from jaxggml._fuse.passes import optimize
from jaxggml._fuse.program import Call
from jaxggml._fuse.schedule import Run, in_runs

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with its jaxggml operations and the JAX between them in few native calls.

    Within a call, each kernel starts while the one before it ends. Norms, biases, GLUs and residual
    sums merge into the products beside them, whether they are jaxggml's or written in `jax.numpy`.
    Other elementwise work, RoPE and cache updates become steps of the same call. Results differ
    only by rounding. `explain` shows what a function became.

    Args:
        function: Traced as by `jax.jit`, so its arguments are pytrees of arrays. One with side
            effects is left unfused.
    """
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return _fused(lambda: function(*args, **kwargs))

    return jax.jit(fused, inline=True)


def _fused(thunk: Callable[[], Result]) -> Result:
    """Every array that `thunk` closes over becomes an operand."""
    closed, shapes = jax.make_jaxpr(thunk, return_shape=True)()

    def evaluate(operands: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, operands)

    operands = list(closed.consts)
    # Joining calls moves other work past them. Of all effects, only collectives allow that.
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if all(getattr(effect, "name", None) in manual for effect in closed.effects):
        results = fuse_p.bind(*operands, body=jax.make_jaxpr(evaluate)(operands))
    else:
        results = evaluate(operands)
    result: Result = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return result


def _unfused(body: Any, *operands: jax.Array) -> list[jax.Array]:
    return list(jax.core.eval_jaxpr(open_jaxpr(body), getattr(body, "consts", ()), *operands))


def lower(
    target: Target | None, *operands: jax.Array, body: Any, launch: Launch = Plan.launch
) -> list[jax.Array]:
    # A run's memory is laid out here, which takes known sizes.
    if target is None or nested.has_symbolic_sizes(body):
        return _unfused(body, *operands)
    program = reader.read(body, operands)

    def fused_body(inner: Any, operands: list[Any]) -> Any:
        return fuse_p.bind(*operands, body=inner)

    arrays = Arrays(lambda node: nested.with_bodies(node.source, fused_body))
    if (mesh := meshes.mesh_of(program)) is not None:
        meshes.evaluate(program, mesh, arrays, _fused)
    else:
        program = optimize(program, target)
        for item in in_runs(program, lambda node: isinstance(node, Call)):
            if isinstance(item, Run):
                arrays.launch(item, program, target, launch)
            else:
                arrays.evaluate(item)
    return list(map(arrays.typed, program.results, _result_types(body)))


def _result_types(body: Any) -> list[Any]:
    return [atom.aval for atom in open_jaxpr(body).outvars]


def _lower_for(platform: str | None, *operands: jax.Array, body: Any) -> list[jax.Array]:
    target = native.target(platform) if nested.has_operations(body) else None
    return lower(target, *operands, body=body)


def _calls_kernels(body: Any) -> bool:
    """Whether it makes calls of its own. Those in a shard_map or a loop lower by themselves."""
    return any(
        is_operation(each)
        or ((inner := reader.inlined(each)) is not None and _calls_kernels(inner))
        for each in open_jaxpr(body).eqns
    )


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[int | None]]:
    """Results that no mapped operand reaches get no batch axis."""
    jaxpr = body.jaxpr
    mapped = {var for var, axis in zip(jaxpr.invars, axes, strict=True) if axis is not None}

    def is_mapped(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in mapped

    for equation in jaxpr.eqns:
        if any(map(is_mapped, equation.invars)):
            mapped.update(equation.outvars)
    out_axes = [0 if is_mapped(atom) else None for atom in jaxpr.outvars]
    function = jax.vmap(functools.partial(_unfused, body), tuple(axes), out_axes)
    return _fused(lambda: function(*operands)), out_axes


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[Any]]:
    """Differentiates the unfused body. Zeros stay symbolic, so constant parts need no rules."""
    function = functools.partial(_unfused, body)
    pushed = derivatives.push(function, list(operands), derivatives.from_jax(tangents))
    return derivatives.to_jax(*pushed)


def _transpose(cotangents: Sequence[Any], *operands: Any, body: ClosedJaxpr) -> list[Any]:
    return derivatives.transpose(functools.partial(_unfused, body), cotangents, operands)


fuse_p = Primitive("jaxggml_fuse")
fuse_p.multiple_results = True
fuse_p.def_impl(functools.partial(xla.apply_primitive, fuse_p))
fuse_p.def_effectful_abstract_eval(
    lambda *avals, body: (_result_types(body), open_jaxpr(body).effects)
)
batching.primitive_batchers[fuse_p] = _batch
ad.primitive_jvps[fuse_p] = _jvp
ad.primitive_transposes[fuse_p] = _transpose
for _platform in (None, "cpu", "cuda"):
    _rule = mlir.lower_fun(functools.partial(_lower_for, _platform), multiple_results=True)
    mlir.register_lowering(
        fuse_p, warning_of_gathers("fuse", _rule, _calls_kernels), platform=_platform
    )
