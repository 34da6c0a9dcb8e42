"""Merges small operations into the products beside them."""

from __future__ import annotations

import jax.numpy as jnp

from jaxggml._fuse.program import Call, Equation, Node, Program, Use, Value, View

_PRODUCTS = ("mul_mat", "mul_mat_id", "moe")
# The matvec stages this many activations at once on every card; see kOnePassColumns.
_MOST_NORMED_COLUMNS = 8192
# Where an operation that can add a residual has its result.
_RESIDUAL_RESULTS = {"mul_mat": 0, "moe": -1}
# Their first result may have any float type.
_ANY_RESULT_TYPE = ("rms_norm", "mul_mat", "mul_mat_id", "flash_attn")


def rewrite(program: Program) -> Program:
    for step in (_norms_as_prologues, _without_dead_nodes, _residuals_as_epilogues, _narrowed):
        program = step(program)
    return program


def _activations_of(use: Use, *, tensor_cores: bool) -> Call | None:
    """The product that reads its activations in `use`, if it is of that kind."""
    call = use.node
    if isinstance(call, Call) and call.name in _PRODUCTS and use.position == 0:
        return call if call.attributes["tensor_cores"] == tensor_cores else None
    return None


def _norms_as_prologues(program: Program) -> Program:
    """A matvec that normalizes its own activations does not wait for a kernel that does."""
    uses = program.uses()
    for norm in program.nodes:
        if not (isinstance(norm, Call) and norm.name == "rms_norm"):
            continue
        (x, gain), (normed,) = norm.operands, norm.results
        for use in uses[normed.value]:
            call = _activations_of(use, tensor_cores=False)
            if call and call.operands[0].shape[-1] == x.shape[-1] <= _MOST_NORMED_COLUMNS:
                call.operands[0] = View(x.value, call.operands[0].shape)
                call.attributes.update(norm.attributes, gain_at=len(call.operands))
                call.operands.append(gain)
    return program


def _without_dead_nodes(program: Program) -> Program:
    needed, kept = {view.value for view in program.results}, []
    for node in reversed(program.nodes):
        if any(view.value in needed for view in node.results):
            needed.update(view.value for view in node.operands)
            kept.append(node)
    return Program(kept[::-1], program.results)


def _residuals_as_epilogues(program: Program) -> Program:
    """In `residual + factor * product`, the product takes the place of the sum."""
    uses = program.uses()
    makers: dict[Value, Node] = {}  # Of the values that have just one use.
    nodes: dict[Node, None] = {}
    for node in program.nodes:
        if _is(node, "add") and node.operands[0].shape == node.operands[1].shape:
            for residual, update in (node.operands, node.operands[::-1]):
                scaling = makers.get(update.value)
                factor, product = _as_multiple(scaling) or (1.0, update)
                call = makers.get(product.value)
                if isinstance(call, Call) and _add_residual(call, product, factor, residual, node):
                    for merged in {call, scaling or call}:
                        del nodes[merged]
                    node = call
                    break
        nodes[node] = None
        makers.update({view.value: node for view in node.results if len(uses[view.value]) == 1})
    return Program([*nodes], program.results)


def _is(node: Node | None, primitive: str) -> bool:
    return isinstance(node, Equation) and node.source.primitive.name == primitive


def _as_multiple(node: Node | None) -> tuple[float, View] | None:
    """The operands of a multiplication by a constant scalar."""
    if node is None or not _is(node, "mul"):
        return None
    for factor, other in (node.operands, node.operands[::-1]):
        if factor.value.is_literal and other.value.dtype == node.results[0].value.dtype:
            return float(factor.value.given), other
    return None


def _add_residual(call: Call, product: View, factor: float, residual: View, total: Node) -> bool:
    """Makes `call` give the result of `total` in place of `product`, if it can."""
    index = _RESIDUAL_RESULTS.get(call.name)
    if index is None or "residual_at" in call.attributes:
        return False
    value, shape = call.results[index]
    if value is not product.value:
        return False
    call.attributes.update(residual_at=len(call.operands), factor=factor)
    call.operands.append(View(residual.value, shape))
    call.results[index] = View(total.results[0].value, shape)
    return True


def _narrowed(program: Program) -> Program:
    """What only the tensor cores read is stored in bfloat16, to which they would round it."""
    uses = program.uses()
    for call in program.nodes:
        if isinstance(call, Call) and call.name in _ANY_RESULT_TYPE:
            value = call.results[0].value
            if value.dtype == jnp.float32 and all(
                _activations_of(use, tensor_cores=True) for use in uses[value]
            ):
                value.dtype = jnp.dtype(jnp.bfloat16)
    return program
