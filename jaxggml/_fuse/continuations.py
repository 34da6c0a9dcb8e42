"""Marks the steps whose work the kernels of the launch before may do too; see ffi/cuda/chain.cc."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxggml._core import dispatch
from jaxggml._core.native import Target
from jaxggml._core.plan.steps import Sharing
from jaxggml._fuse.program import Call, Node, Program, step_of
from jaxggml._ops.flash_attn.operation import FlashAttn
from jaxggml._ops.moe.operation import Moe
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.rms_norm.operation import RmsNorm
from jaxggml._ops.rope_store.operation import RopeStore
from jaxggml._ops.route.operation import Route


def mark(program: Program, target: Target) -> Program:
    if target.platform != "cuda":
        return program
    rules = _attention, _stores, _routed_experts, _products_beside_experts, _sums, _norms
    steps = (step for rule in rules for step in rule(program))
    return program.replacing(
        {step: [dataclasses.replace(step, sharing=Sharing.CONTINUES)] for step in steps}
    )


def _in_a_row(program: Program, *declarations: type) -> Iterator[Sequence[Call]]:
    """Whole launches that follow each other, as their steps."""
    nodes: list[Any] = program.nodes
    for i, node in enumerate(nodes):
        if step_of(node, declarations[0]) and not node.sharing:
            end = i + len(declarations)
            steps, after = nodes[i:end], nodes[end : end + 1]
            is_whole = not any(isinstance(other, Call) and other.sharing for other in after)
            if (
                len(steps) == len(declarations)
                and all(map(step_of, steps, declarations))
                and is_whole
            ):
                yield steps


def _reads(reader: Node, step: Node) -> bool:
    return any(view.value is step.results[0].value for view in reader.operands)


def _attention(program: Program) -> Iterator[Call]:
    for store, attention in _in_a_row(program, RopeStore, FlashAttn):
        if attention.call.q.value is store.results[0].value and attention.call.q.shape[1] == 1:
            yield attention


def _stores(program: Program) -> Iterator[Call]:
    """The products' own results are then never written, so nothing else may need them."""
    for *products, store in _in_a_row(program, MulMat, MulMat, MulMat, RopeStore):
        is_sole_reader = all(program.users[own.results[0].value] == [store] for own in products)
        is_joint = products[0].call.eight_bits and all(own.sharing for own in products[1:])
        if is_sole_reader and is_joint and store.call.q.shape[1] > 1:
            yield store


def _routed_experts(program: Program) -> Iterator[Call]:
    """Their first launch then needs nothing from the route but each job's id."""
    for route, experts in _in_a_row(program, Route, Moe):
        ids, shares = (route.named_results[name] for name in ("ids", "weights"))
        reads = [
            name
            for name, view in experts.named_operands()
            if view.value in (ids.value, shares.value)
        ]
        if (
            experts.call.ids == ids
            and reads == ["weights", "ids"]
            and not experts.call.tensor_cores
        ):
            yield experts


def _products_beside_experts(program: Program) -> Iterator[Call]:
    """Such as a dense MLP that has a norm of its own, and so is no shared expert."""
    for experts, *products in _in_a_row(program, Moe, MulMat, MulMat):
        is_free = not any(own.sharing or _reads(own, experts) for own in products)
        if is_free and dispatch.run_beside_experts(experts.call, [own.call for own in products]):
            yield from products


def _sums(program: Program) -> Iterator[Call]:
    """The kernel that rounds the activations of the 8-bit GEMM adds the experts that give them."""
    for before, after in itertools.pairwise(program.nodes):
        experts, product = step_of(before, Moe), step_of(after, MulMat)
        if not (experts and product and experts.call.tensor_cores and product.call.eight_bits):
            continue
        y = experts.results[0]
        if product.call.x == y.reshape((1, *y.shape)):
            yield product


def _norms(program: Program) -> Iterator[Call]:
    """A thread block takes the same rows of each, so a norm can read the earlier ones' results."""
    chain: list[Call] = []
    for node in program.nodes:
        step = step_of(node, RmsNorm)
        if not step or step.call.gate:
            chain = []
            continue
        is_known = all(step.call.gain.value is not own.results[0].value for own in chain)
        if (
            0 < len(chain) < dispatch.MOST_JOINED_PRODUCTS
            and is_known
            and step.call.x.shape == chain[0].call.x.shape
        ):
            chain.append(step)
            yield step
        else:
            chain = [step]
