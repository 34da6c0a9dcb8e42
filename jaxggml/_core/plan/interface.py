"""Writes the native side of the interface: a C++ struct for each declaration that has kernels.

The build calls `write`. A digest of the same text is the interface's version, so the package, its
native modules and exported programs notice when they do not belong together.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxggml._core.declaration import Declaration
from jaxggml._core.fields import Axis, Kind, Operand, Result
from jaxggml._core.plan import encoding

# Raise it when the encoding, or the meaning of an attribute, changes with no declaration's text.
_REVISION = 4
_PREAMBLE = "// Generated from the declarations in jaxggml/_ops/.\n#pragma once\n\n"
_CPP_TYPES = {int: "int64_t", float: "float", bool: "bool", tuple: "Words"}


def declarations() -> list[type[Declaration]]:
    """Those that have kernels."""

    def below(base: type[Declaration]) -> Iterator[type[Declaration]]:
        for own in base.__subclasses__():
            yield own
            yield from below(own)

    found = {own for own in below(Declaration) if "name" in vars(own) and own.kernels}
    return sorted((own for own in found if own.__module__.startswith("jaxggml.")), key=_struct_name)


@functools.cache
def version() -> str:
    text = "".join([str(_REVISION), *map(_header, declarations())])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def write(folder: str) -> None:
    """Leaves alone the files that are up to date, so that a build recompiles only what changed."""
    files = {f"{own.name}.h": _header(own) for own in declarations()} | {"all.h": _list()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = Path(folder, name)
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")


def _struct_name(declaration: type[Declaration]) -> str:
    return f"{declaration.__name__}Step"


def _list() -> str:
    lines = [f'#include "steps/{own.name}.h"' for own in declarations()]
    lines += ["", "namespace jaxggml {", f'inline constexpr char kInterface[] = "{version()}";']
    for platform in ("cpu", "cuda"):
        names = (_struct_name(own) for own in declarations() if platform in own.kernels)
        lines.append(f"namespace {platform} {{ using Step = std::variant<{', '.join(names)}>; }}")
    return _PREAMBLE + "\n".join(["#include <variant>", "", *lines, "}", ""])


def _header(declaration: Any) -> str:
    struct = _struct_name(declaration)
    operands = {name: own for name, own in declaration.operands.items() if own.native}
    arrays: dict[str, Operand | Result] = {**operands, **declaration.results}
    attributes = {"_".join(p): t for p, t in encoding.native_attributes(declaration).items()}
    labels = dict.fromkeys(a.label for own in arrays.values() for a in own.axes if a.label != "1")

    members = [f'static constexpr std::string_view kName = "{declaration.name}";']
    members += [f"struct {{ {' '.join(f'Size {label};' for label in labels)} }} size;"]
    members += [f"{_array_type(own)} {name};" for name, own in arrays.items()]
    members += [f"{_CPP_TYPES[kind]} {name};" for name, kind in attributes.items()]
    visits = [_visit(name, own) for name, own in arrays.items()]
    visits += [f'visitor.attribute("{name}", {name});' for name in attributes]
    visits += [
        f'visitor.limit("{n}", size.{n}, {most});' for n, most in declaration.largest.items()
    ]
    if declaration.needs_workspace:
        members.append("Array workspace;")
        visits.append('visitor.result("workspace", workspace, Kind::kAny, {}, kOptional);')
    members.append(f"static constexpr bool kSharesLaunches = {int(declaration.shares_launches)};")
    if declaration.prepared_as:
        members.append(f"std::shared_ptr<const struct {declaration.prepared_as}> prepared;")
    members += ["", "void visit(auto& visitor) {", *(f"  {line}" for line in visits), "}"]

    lines = ['#include "plan/arrays.h"', "", "namespace jaxggml {", ""]
    for own in declaration.enums:
        names = ("".join(map(str.capitalize, member.name.split("_"))) for member in own)
        entries = ", ".join(f"k{name} = {x.value}" for name, x in zip(names, own, strict=True))
        lines.append(f"enum class {own.__name__} : uint8_t {{ {entries} }};")
    lines += [f"struct {struct} {{", *(f"  {line}".rstrip() for line in members), "};", ""]
    taken = f"std::span<const {struct}>" if declaration.shares_launches else f"const {struct}&"
    for platform in declaration.kernels:
        lines.append(f"namespace {platform} {{ void run({taken}, const Context&); }}")
    if declaration.prepared_as:
        lines.append(f"void prepare({struct}&);")
    if declaration.needs_workspace:
        lines.append(f"namespace cuda {{ size_t workspace_bytes(const {struct}&); }}")
    return _PREAMBLE + "\n".join([*lines, "}", ""])


def _array_type(declared: Operand | Result) -> str:
    if isinstance(declared, Operand) and declared.many:
        return "std::vector<Array>"
    is_update = isinstance(declared, Result) and declared.updates
    return "Blocks" if declared.kind is Kind.BLOCKS and not is_update else "Array"


def _visit(name: str, declared: Operand | Result) -> str:
    if isinstance(declared, Result) and declared.updates:
        flag = "kOptional" if declared.when else "0"
        return f'visitor.update("{name}", {name}, {declared.updates}, {flag});'
    if isinstance(declared, Operand):
        method, flags = (
            "operand",
            {"kOptional": declared.optional, "kActivation": declared.activation},
        )
    else:
        method, flags = "result", {"kOptional": declared.when is not None}
    axes = ", ".join(map(_axis, declared.axes))
    chosen = " | ".join(flag for flag, is_set in flags.items() if is_set) or "0"
    return f'visitor.{method}("{name}", {name}, Kind::{declared.kind.value}, {{{axes}}}, {chosen});'


def _axis(axis: Axis) -> str:
    size = "nullptr" if axis.label == "1" else f"&size.{axis.label}"
    return f"{{{size}, {str(axis.variadic).lower()}, {str(axis.broadcasts).lower()}}}"
