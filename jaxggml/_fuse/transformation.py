"""The transformation, and the primitive that carries a function to where its platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, Var, jaxpr_as_fun, primitives
from jax.interpreters import ad, batching, mlir, xla

from jaxggml import _native
from jaxggml._autodiff import rules
from jaxggml._fuse import reader, rewrites, sequences
from jaxggml._ops.primitive import OPERATIONS, Kernels
from jaxggml._sharding import warning_of_gathers

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with each unbroken run of jaxggml operations in it made into one call.

    Within a call, a kernel starts while the one before it ends, and some operations merge:
    `rms_norm` into the matvecs that read it, `residual + factor * y` into the `mul_mat` or `moe`
    that gives `y`, and matvecs of the same token into one launch. Results differ only by rounding.

    Reshapes keep a run going. Any other JAX operation on one of its results ends it. A function
    with side effects or collectives is left unfused.

    Args:
        function: Traced as by `jax.jit`, so its arguments are pytrees of arrays.
    """
    if not callable(function):
        raise TypeError(f"fuse: needs a function, got {function!r}")

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return _bind(lambda: function(*args, **kwargs))

    return jax.jit(fused, inline=True)


def _bind(thunk: Callable[[], Result]) -> Result:
    """Every array that `thunk` closes over becomes an operand."""
    closed, shapes = jax.make_jaxpr(thunk, return_shape=True)()

    def evaluate(operands: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, operands)

    operands = list(closed.consts)
    if closed.effects:  # Joining calls moves other operations past them.
        results = evaluate(operands)
    else:
        results = fuse_p.bind(*operands, body=jax.make_jaxpr(evaluate)(operands))
    result: Result = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return result


def _unfused(body: ClosedJaxpr, *operands: jax.Array) -> list[jax.Array]:
    return list(jaxpr_as_fun(body)(*operands))


def _lower(platform: str | None, *operands: jax.Array, body: ClosedJaxpr) -> Sequence[jax.Array]:
    # A run's memory is laid out here, which takes known sizes.
    unsized = any(jax.export.is_symbolic_dim(x.size) for x in operands)
    if unsized or platform is None or (path := _native.path(platform)) == _native.PLAIN:
        return _unfused(body, *operands)
    program = reader.read(body, operands, platform, inlined=fuse_p)
    return sequences.evaluate(rewrites.rewrite(program), Kernels(platform, path))


def _has_operations(body: ClosedJaxpr) -> bool:
    """Whether it makes calls of its own. Those in a shard_map or a loop lower by themselves."""
    inlined = {primitives.jit_p: "jaxpr", fuse_p: "body"}
    return any(
        _has_operations(equation.params[inlined[equation.primitive]])
        if equation.primitive in inlined
        else equation.primitive in OPERATIONS
        for equation in body.eqns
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
    return _bind(lambda: function(*operands)), out_axes


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[Any]]:
    """Differentiates the unfused body. Zeros stay symbolic, so constant parts need no rules."""
    function = functools.partial(_unfused, body)
    return rules.to_jax(*rules.push(function, list(operands), rules.from_jax(tangents)))


def _transpose(cotangents: Sequence[Any], *operands: Any, body: ClosedJaxpr) -> list[Any]:
    return rules.transpose(functools.partial(_unfused, body), cotangents, operands)


fuse_p = Primitive("jaxggml_fuse")
fuse_p.multiple_results = True
fuse_p.def_impl(functools.partial(xla.apply_primitive, fuse_p))
fuse_p.def_abstract_eval(lambda *avals, body: body.out_avals)
batching.primitive_batchers[fuse_p] = _batch
ad.primitive_jvps[fuse_p] = _jvp
ad.primitive_transposes[fuse_p] = _transpose
for _platform in (None, "cpu", "cuda"):
    _rule = mlir.lower_fun(functools.partial(_lower, _platform), multiple_results=True)
    _rule = warning_of_gathers("fuse", _rule, _has_operations)
    mlir.register_lowering(fuse_p, _rule, platform=_platform)
