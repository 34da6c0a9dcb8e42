"""Compiles an equation, with the elementwise ones that lead to it, into one elementwise step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.plan.steps import Value, View
from jaxggml._core.stack import DType, is_kernel_float
from jaxggml._fuse.elementwise import indices, updates
from jaxggml._fuse.elementwise.indices import Divide, Index, Loop, ravel, strides_of, unravel
from jaxggml._fuse.elementwise.instructions import LAYOUTS, REDUCTIONS, translate
from jaxggml._fuse.program import Call, Equation, Given, Node
from jaxggml._ops.elementwise.operation import (
    Access,
    Elementwise,
    Instruction,
    Most,
    Opcode,
    Part,
    Reduction,
    Rounding,
)

# Gives the equation that computes a value, if that is to be done again rather than loaded.
Inlined = Callable[[Value], Equation | None]

# How long a chain of equations a step may take. It gets the first of these that fits.
_DEPTHS = (32, 16, 8, 4, 2, 0)
_MOST_PARTS = 16
_ROUNDINGS = {jnp.dtype(jnp.float16): Rounding.FLOAT16, jnp.dtype(jnp.bfloat16): Rounding.BFLOAT16}


class _TooLarge(Exception):
    pass


def compile_step(root: Equation, inlined: Inlined) -> list[Node] | None:
    """The nodes that take the place of `root`, or None if it must stay with XLA."""
    update = updates.update_of(root) if root.name in updates.NAMES else None
    if root.name in updates.NAMES and update is None:
        return None
    for depth in _DEPTHS:
        try:
            step = _Compiler(root, update, inlined, depth).step()
        except _TooLarge:
            continue
        return [*(update.nodes if update else ()), step]
    return None


class _Compiler:
    def __init__(
        self, root: Equation, update: updates.Update | None, inlined: Inlined, depth: int
    ) -> None:
        self._root, self._update, self._inlined, self._depth = root, update, inlined, depth
        self._reduction = REDUCTIONS.get(root.name, Reduction.NONE)
        self._kept_axes = int(self._reduction is not Reduction.NONE)
        self._looped = (
            update.values if update else root.operands[0] if self._kept_axes else root.results[0]
        )
        self._inputs: dict[Value, int] = {}
        self._primitives: dict[str, None] = {}

    def step(self) -> Call:
        loops, parts = [Loop.over(self._looped.shape)], []
        while loops:
            loop = loops.pop(0)
            try:
                parts.append(self._part(loop))
            except Divide as division:
                if division.axis >= len(loop.sizes) - self._kept_axes:
                    raise _TooLarge from None
                loops[:0] = division.loops
            if len(loops) + len(parts) > _MOST_PARTS:
                raise _TooLarge
        call = Elementwise(
            inputs=tuple(View(value, value.shape) for value in self._inputs),
            table=self._update and self._update.table,
            program=tuple(int(word) for part in parts for word in part.words()),
            place_unit=self._update.unit if self._update else 1,
            primitives=" ".join(self._primitives | {self._root.name: None}),
        )
        return Call(call, {"y": self._root.results[0]}, source=self._root.source)

    def _part(self, loop: Loop) -> Part:
        assembler = _Assembler(loop, self._inlined)
        result: _Register | None
        if self._update or self._kept_axes:
            result = assembler.value(self._looped, loop.flat, self._depth)
        else:
            result = assembler.computed(self._root, loop.flat, self._depth)
        if result is None:
            raise _TooLarge
        instructions = assembler.finish(result)

        accesses = [*assembler.loads, *self._stores(loop)]
        sizes, merged = indices.merged(
            loop.sizes, [index for _, index in accesses], self._kept_axes
        )
        if len(sizes) > Most.AXES:
            axis = next(axis for axis, size in enumerate(loop.sizes) if size > 1)
            raise Divide(axis, loop.cut(axis, 1))
        if any(high - low > MAX_INDEX for low, high in (index.bounds(sizes) for index in merged)):
            raise _TooLarge
        padding = Most.AXES - len(sizes)
        encoded = [
            Access(self._number_of(value), index.start, (0,) * padding + index.strides)
            for (value, _), index in zip(accesses, merged, strict=True)
        ]
        count = len(assembler.loads)
        store, *places = encoded[count:]
        self._primitives |= assembler.primitives
        return Part(
            (1,) * padding + sizes,
            tuple(encoded[:count]),
            tuple(assembler.constants),
            instructions,
            self._reduction,
            store,
            places[0] if places else None,
        )

    def _number_of(self, value: Value | None) -> int:
        return 0 if value is None else self._inputs.setdefault(value, len(self._inputs))

    def _stores(self, loop: Loop) -> list[tuple[Value | None, Index]]:
        """Where the results go and, if an update has them, where its places are."""
        update, shape = self._update, self._looped.shape
        if not (update or self._kept_axes):
            return [(None, loop.flat)]
        if (along := unravel(loop.flat, shape, loop)) is None:
            raise _TooLarge
        if update is None:
            return [(None, ravel(along, (*strides_of(shape[:-1]), 0), loop))]
        store = None, ravel(along, update.strides, loop).times(1, plus=update.start)
        if update.places is None:
            return [store]
        return [store, (update.places.value, ravel(along, update.place_strides, loop))]


class _Register(NamedTuple):
    kind: str  # Its number among those of its kind is all that is known until the part is whole.
    number: int


class _Assembler:
    """Collects the loads, constants and instructions of one part, each of them once."""

    def __init__(self, loop: Loop, inlined: Inlined) -> None:
        self._loop, self._inlined = loop, inlined
        self.loads: dict[tuple[Value | None, Index], _Register] = {}
        self.constants: dict[int, _Register] = {}
        self.primitives: dict[str, None] = {}
        self._instructions: dict[tuple[int, Rounding, tuple[_Register, ...]], _Register] = {}
        self._known: dict[tuple[Value, Index], _Register] = {}

    def emit(self, opcode: str, *operands: _Register, dtype: DType | None = None) -> _Register:
        instruction = Opcode[opcode], _ROUNDINGS.get(dtype, Rounding.NONE), operands
        return _allocate(self._instructions, instruction, "result", Most.INSTRUCTIONS)

    def constant(self, number: Any, dtype: Any) -> _Register:
        bits = np.asarray(
            number, np.float32 if is_kernel_float(np.dtype(dtype)) else np.int32
        ).view(np.uint32)
        return _allocate(self.constants, int(bits), "constant", Most.CONSTANTS)

    def value(self, view: View, index: Index, depth: int) -> _Register:
        """The element `index` of `view`, counted in row-major order."""
        value = view.value
        if isinstance(value, Given) and value.number is not None:
            return self.constant(value.number, value.dtype)
        if (value, index) not in self._known:
            node = self._inlined(value) if depth else None
            register = node and self.computed(node, index, depth - 1)
            self._known[value, index] = register or _allocate(
                self.loads, (value, index), "load", Most.LOADS
            )
        return self._known[value, index]

    def computed(self, node: Equation, index: Index, depth: int) -> _Register | None:
        """The same for an equation's result, or None if the index cannot be followed through it."""
        shape, size = node.results[0].shape, node.results[0].size
        along: list[Index] | None = []
        if node.name in LAYOUTS or any(x.size not in (1, size) for x in node.operands):
            along = unravel(index, shape, self._loop)
        if along is None:
            return None
        if node.name in LAYOUTS:
            source, moved = _through_layout(node, along, self._loop)
            register = self._at(source, moved, depth)
        else:
            operands = [
                self.value(x, index, depth) if x.size == size else self._at(x, along, depth)
                for x in node.operands
            ]
            register = translate(node, self, operands)
        self.primitives[node.name] = None
        return register

    def _at(self, view: View, along: list[Index], depth: int) -> _Register:
        """By an index for each axis, where those of size 1 broadcast."""
        if view.size == 1:
            return self.value(view, ravel([], [], self._loop), depth)
        steps = (
            step * (size > 1) for step, size in zip(strides_of(view.shape), view.shape, strict=True)
        )
        return self.value(view, ravel(along, steps, self._loop), depth)

    def finish(self, result: _Register) -> tuple[Instruction, ...]:
        """The instructions, of which the last gives `result`."""
        if result != _Register("result", len(self._instructions) - 1):
            self.emit("COPY", result)
        firsts = {
            "load": 0,
            "constant": len(self.loads),
            "result": len(self.loads) + len(self.constants),
        }
        return tuple(
            Instruction(opcode, rounding, tuple(firsts[kind] + number for kind, number in operands))
            for opcode, rounding, operands in self._instructions
        )


def _allocate(registers: dict[Any, _Register], key: Any, kind: str, most: int) -> _Register:
    if key not in registers and len(registers) == most:
        raise _TooLarge
    return registers.setdefault(key, _Register(kind, len(registers)))


def _through_layout(node: Equation, along: list[Index], loop: Loop) -> tuple[View, list[Index]]:
    """The operand that an element of the result comes from, and its index along each axis there."""
    x, params, moved = node.operands[0], node.params, list(along)
    if node.name == "slice":
        steps = params["strides"] or [1] * len(along)
        moved = [
            i.times(s, plus=f)
            for i, s, f in zip(along, steps, params["start_indices"], strict=True)
        ]
    elif node.name == "broadcast_in_dim":
        moved = [along[axis] for axis in params["broadcast_dimensions"]]
    elif node.name == "transpose":
        moved = [along[params["permutation"].index(axis)] for axis in range(len(along))]
    elif node.name == "rev":
        for axis in params["dimensions"]:
            moved[axis] = along[axis].times(-1, plus=x.shape[axis] - 1)
    else:
        axis = params["dimension"]
        piece, moved[axis] = indices.piece_of(
            along[axis], [x.shape[axis] for x in node.operands], loop
        )
        x = node.operands[piece]
    return x, moved
