"""`Operation`: a declaration that is a JAX primitive."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxggml._core import derivatives, native, symbolic
from jaxggml._core.batching import batch_size, batched
from jaxggml._core.native import Target
from jaxggml._core.plan.plan import Launch, Plan, call_alone
from jaxggml._core.sharding.gathers import warning_of_gathers
from jaxggml._core.sharding.mapped import over_batch, vary_together
from jaxggml._core.sharding.partition import Partitioned
from jaxggml._core.stack import Stack

Results = TypeVar("Results")

_PRIMITIVES: set[Primitive] = set()


class Operation(Partitioned[Results], Generic[Results]):
    """Calling an instance computes it. A subclass that has a `name` must define `plain`.

    On its way to a kernel, a call is split over the mesh, if there is one. Then `local` brings each
    device's part to the form in which the primitive is bound, and the other methods see that form.
    """

    # Where vmap may put its axis, best first. Each entry has the labels that take it together.
    batch: ClassVar[tuple[str, ...]] = ()
    # Whether `fuse` may pass floats from before a cast. Tangents must have their operands' types.
    widens_operands: ClassVar[bool] = True

    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            cls.primitive = _define_primitive(cls.name)

    def plain(self) -> Results:
        """The results in plain JAX, for any platform."""
        raise NotImplementedError

    def local(self) -> Results:
        """By default, the primitive is bound with one axis for each variadic label."""
        results = jax.tree.leaves(self.folded().bind())
        pairs = zip(results, self.result_types().values(), strict=True)
        packed: Results = self.packed([y.reshape(own.shape) for y, own in pairs])
        return packed

    def for_kernel(self, target: Target) -> Self | None:
        """The call as its kernel takes it, or None to compute it with `without_kernel`."""
        return self

    def without_kernel(self, target: Target) -> Results:
        """The results on a platform that has kernels, but none for this call."""
        return self.plain()

    def batch_choices(self, size: int) -> tuple[str, ...]:
        return self.batch

    def differentiable(self) -> Results:
        """The results in a form that JAX can differentiate."""
        return self.plain()

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        """The results and their tangents. `tangents` is a call too, with None for each zero."""
        _, tangent = derivatives.push(type(self).differentiable, [self], [tangents])
        return self.bind(), tangent

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        """The cotangent of the one operand that is only a type here, in any float type."""
        raise TypeError(f"{self.name} is not linear, so it has no transpose")

    def cotangents(self, of_results: Sequence[jax.Array | None]) -> list[jax.Array | None]:
        """The general form of `transpose`, with an entry for each array and None for zeros."""
        operands, cotangent = jax.tree.leaves(self), of_results[0]
        if sum(map(derivatives.is_type, operands)) != 1:
            raise TypeError(f"{self.name} is linear in one operand at a time")
        if cotangent is None or any(0 in x.shape for x in (cotangent, *operands)):
            return [None] * len(operands)
        return [self.transpose(cotangent) if derivatives.is_type(x) else None for x in operands]

    def bind(self) -> Results:
        """Binds the primitive to operands that are already in its form."""
        leaves, tree = jax.tree.flatten(self)
        results: Results = self.packed(self.primitive.bind(*vary_together(leaves), call=tree))
        return results

    def kernel_call(self, target: Target | None) -> Self | None:
        """What `for_kernel` gives, if the declaration allows a kernel at all."""
        if target is None or target.platform not in self.kernels:
            return None
        if any(0 in x.shape for x in jax.tree.leaves(self)):
            return None
        if any(isinstance(w, Stack) and w.qtype is None for _, _, w in self.given()):
            return None
        sizes = self.sizes() if self.largest else {}
        limited = (
            (sizes[label][0], most) for label, most in self.largest.items() if label in sizes
        )
        if any(symbolic.exceeds(size, most) for size, most in limited):
            return None
        return self.for_kernel(target)

    def in_jax(self, target: Target | None) -> list[jax.Array]:
        """The results, for a call that has no `kernel_call`."""
        types = self.result_types().values()
        if all(0 in own.shape for own in types):
            return [jnp.zeros(own.shape, own.dtype) for own in types]
        read = (name for name, _, w in self.given() if isinstance(w, Stack))
        call = self.replace(**{n: getattr(self, n).as_bytes() for n in {*read} - self.updated()})
        if target is None or any(0 in x.shape for x in jax.tree.leaves(self)):
            return jax.tree.leaves(call.plain())
        return jax.tree.leaves(call.without_kernel(target))

    def lower(self, target: Target | None, launch: Launch = Plan.launch) -> list[jax.Array]:
        call = self.kernel_call(target)
        if target is None or call is None:
            return self.in_jax(target)
        return call_alone(call, target, launch)


def is_operation(equation: JaxprEqn) -> bool:
    return equation.primitive in _PRIMITIVES


def call_in(equation: JaxprEqn, operands: Sequence[Any]) -> Operation[Any]:
    """The call that an operation's equation stands for, with these operands."""
    call: Operation[Any] = equation.params["call"].unflatten(operands)
    return call


def result_avals(operand: Any, types: Iterable[jax.ShapeDtypeStruct]) -> list[Any]:
    """Made by updating an operand's type, to keep its varying axes, which shard_map relies on."""

    def aval(own: jax.ShapeDtypeStruct) -> Any:
        sharding = operand.sharding.update(spec=PartitionSpec(*[None] * own.ndim))
        return operand.update(own.shape, own.dtype, weak_type=False, sharding=sharding)

    return list(map(aval, types))


def _define_primitive(name: str) -> Primitive:
    """Its one parameter, `call`, is the structure of the call's tree, which has the attributes."""
    primitive = Primitive(f"jaxggml_{name}")
    _PRIMITIVES.add(primitive)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = functools.partial(_batch, name)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    for platform in (None, "cpu", "cuda"):
        rule = warning_of_gathers(name, mlir.lower_fun(functools.partial(_lower, platform)))
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def _abstract_eval(*avals: Any, call: Any) -> list[Any]:
    return result_avals(avals[0], call.unflatten(avals).result_types().values())


def _lower(platform: str | None, *operands: jax.Array, call: Any) -> Any:
    return call.unflatten(operands).lower(native.target(platform))


def _batch(
    name: str, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Any
) -> tuple[list[jax.Array], list[int]]:
    pairs = zip(operands, axes, strict=True)
    fronted = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    is_mapped = [axis is not None for axis in axes]

    def compute(*operands: jax.Array) -> list[jax.Array]:
        own, marks = call.unflatten(operands), call.unflatten(is_mapped)
        return batched(type(own).local, own, marks, own.batch_choices(batch_size(own, marks)))

    results = over_batch(name, compute, fronted, is_mapped)
    return results, [0] * len(results)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: Any) -> Any:
    moved = call.unflatten(derivatives.from_jax(tangents))
    return derivatives.to_jax(*call.unflatten(operands).jvp(moved))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    given = [x.aval if mark else x for x, mark in zip(operands, linear, strict=True)]
    results = call.unflatten(given).cotangents(derivatives.from_jax(cotangents))
    triples = zip(results, given, linear, strict=True)
    return [y.astype(x.dtype) if mark and y is not None else None for y, x, mark in triples]
