"""This module prints Kernels as text: for dumps and people, and to tell whether two have the same structure."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Buffer, Kernel, Linear, Literal, Space, Var

_fingerprints: weakref.WeakKeyDictionary[Kernel | kn.Function, str] = weakref.WeakKeyDictionary()


def format_kernels(kernels: Iterable[Kernel]) -> str:
    """Return kernels as text. Each function that they call is printed once, after them."""
    functions: dict[kn.Function, None] = {}
    parts = ["\n".join(_Printer(functions).kernel(kernel)) for kernel in kernels]
    printed = 0
    while printed < len(functions):
        parts.append("\n".join(_Printer(functions).function(list(functions)[printed])))
        printed += 1
    return "\n\n".join(parts) + "\n"


def fingerprint(code: Kernel | kn.Function) -> str:
    """Return a key that is equal for kernels that differ only in their number of groups and their arguments' sizes."""
    if code not in _fingerprints:
        printer = _Printer({}, is_for_people=False)
        lines = printer.kernel(code) if isinstance(code, Kernel) else printer.function(code)
        _fingerprints[code] = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    return _fingerprints[code]


class _Printer:
    def __init__(self, functions: dict[kn.Function, None], is_for_people: bool = True) -> None:
        self._functions, self._is_for_people = functions, is_for_people
        self._names: dict[Var | Buffer | kn.Fragment, str] = {}

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        parameters = [f"{'written ' if x in kernel.written else ''}{self._declare(x)}" for x in kernel.buffers]
        parameters += map(self._declare, kernel.scalars)
        self._names |= {kernel.group: "group", kernel.item: "item"}
        groups = f"group < {kernel.groups}, " if self._is_for_people else ""
        hint = "" if kernel.may_be_vectorised else ", not vectorised"
        yield f"kernel {kernel.name}({', '.join(parameters)}) for {groups}item < {kernel.group_size}{hint}:"
        yield from (f"  local {self._declare(array)}" for array in kernel.local_arrays)
        yield from self._block(kernel.body)

    def function(self, function: kn.Function) -> Iterator[str]:
        yield f"function {function.name}({', '.join(map(self._declare, function.parameters))}):"
        yield from self._block(function.body)
        yield f"  return {self._text(function.result)}"

    def _block(self, block: kn.Block) -> Iterator[str]:
        for statement in block:
            yield f"  {self._text(statement)}"
            for number, inner in enumerate(statement.blocks):
                if number and inner:
                    yield "  else:"
                yield from (f"  {line}" for line in self._block(inner))

    def _text(self, thing: object) -> str:
        return self._RULES[type(thing)](self, thing)

    def _list(self, things: Iterable[object]) -> str:
        return ", ".join(map(self._text, things))

    def _name(self, thing: Var | Buffer | kn.Fragment) -> str:
        return self._names.setdefault(thing, f"{'@' if isinstance(thing, Buffer) else '%'}{len(self._names)}")

    def _declare(self, thing: Var | Buffer) -> str:
        if isinstance(thing, Buffer):
            size = thing.size if self._is_for_people or thing.space is not Space.GLOBAL else ""
            return f"{self._name(thing)}: {thing.dtype}[{size}]"
        return f"{'var ' * thing.mutable}{self._name(thing)}: {thing.dtype}{_times(thing.lanes)}"

    def _linear(self, linear: Linear) -> str:
        terms = [self._name(var) if factor == 1 else f"{factor}*{self._name(var)}" for var, factor in linear.terms]
        text = " + ".join([*terms, str(linear.constant)] if linear.constant or not terms else terms)
        return text if linear.dtype is DType.I32 else f"{linear.dtype}({text})"

    def _literal(self, x: Literal) -> str:
        return str(x.value) if self._is_for_people else f"{x.dtype}:{x.data.hex()}"

    def _place(self, buffer: Buffer, offset: Linear) -> str:
        return f"{self._name(buffer)}[{self._linear(offset)}]"

    def _matrix(self, matrix: kn.Fragment) -> str:
        return f"{self._name(matrix)}: {matrix.role.value} of {matrix.unit}"

    def _rows(self, access: kn.MatrixAccess) -> str:
        return f"{self._place(access.buffer, access.offset)} pitch {access.pitch}"

    def _call(self, call: kn.Call) -> str:
        self._functions[call.function] = None
        name = call.function.name if self._is_for_people else fingerprint(call.function)
        return f"call {name}({self._list(call.operands)})"

    def _for(self, loop: kn.For) -> str:
        bounds = self._list([loop.start, loop.stop]) + (f", {loop.step}" if loop.step != 1 else "")
        return f"for {self._name(loop.var)} in range({bounds}){f' unroll {loop.unroll}' if loop.unroll else ''}:"

    _RULES: ClassVar[dict[type, Callable[[_Printer, Any], str]]] = {
        Var: _name,
        Literal: _literal,
        Linear: _linear,
        kn.IndexOp: lambda self, x: f"{x.fn}({self._linear(x.operand)}, {x.constant})",
        kn.Apply: lambda self, x: f"{x.fn}({self._list(x.operands)})",
        kn.Call: _call,
        kn.Load: lambda self, x: self._place(x.buffer, x.offset),
        kn.Shuffle: lambda self, x: f"shuffle({self._list(x.operands)}) {list(x.picks)}",
        kn.LoadWords: lambda self, x: f"words at {self._place(x.buffer, x.offset)}",
        kn.Vector: lambda self, x: f"<{self._list(x.elements)}>",
        kn.HiddenZero: lambda self, x: "hidden zero",
        kn.SubgroupExchange: lambda self, x: f"{self._text(x.value)} of item ^ {x.mask}",
        kn.Fragment: _name,
        kn.MatrixZero: lambda self, x: f"{self._matrix(x.matrix)} = 0",
        kn.MatrixLoad: lambda self, x: f"{self._matrix(x.matrix)} = {self._rows(x)} {x.arrangement.value}",
        kn.MatrixOfElements: lambda self, x: f"{self._matrix(x.matrix)} = rounded({self._list(x.elements)})",
        kn.MatrixOfWords: lambda self, x: f"{self._matrix(x.matrix)} = {self._list(x.words)}",
        kn.MatrixElement: lambda self, x: f"element {x.number} of {self._name(x.matrix)}",
        kn.MatrixMultiplyAdd: lambda self, x: f"{self._name(x.total)} += product({self._list([x.left, x.right])})",
        kn.MatrixScale: lambda self, x: f"{self._name(x.matrix)} *= rows of {self._rows(x)}",
        kn.MatrixMultiplyElements: lambda self, x: f"{self._name(x.matrix)} *= {self._list(x.factors)}",
        kn.MatrixStore: lambda self, x: f"{self._rows(x)} = {self._name(x.matrix)}",
        kn.Let: lambda self, x: f"{self._declare(x.var)} = {self._text(x.value)}",
        kn.Assign: lambda self, x: f"{self._name(x.var)} = {self._text(x.value)}",
        kn.Store: lambda self, x: f"{self._place(x.buffer, x.offset)}{_times(x.lanes)} = {self._text(x.value)}",
        kn.StoreWords: lambda self, x: f"words at {self._place(x.buffer, x.offset)} = {self._list(x.words)}",
        kn.Atomic: lambda self, x: (
            (f"{self._name(x.earlier)} = " if x.earlier else "")
            + f"atomic {x.fn}({self._place(x.buffer, x.offset)}, {self._text(x.value)})"
        ),
        kn.Fence: lambda self, x: f"fence {'global' if x.orders_global_memory else 'local'}",
        kn.Declare: lambda self, x: f"private {self._declare(x.buffer)}",
        kn.Bind: lambda self, x: f"bind {self._declare(x.buffer)} at {self._place(x.base, x.offset)}",
        kn.For: _for,
        kn.Loop: lambda self, x: f"loop{f' unroll {x.unroll}' if x.unroll else ''}:",
        kn.Prefetch: lambda self, x: f"prefetch {self._place(x.buffer, x.offset)}",
        kn.Pause: lambda self, x: "pause",
        kn.Break: lambda self, x: "break",
        kn.If: lambda self, x: f"if {self._text(x.condition)}:",
        kn.Barrier: lambda self, x: f"barrier {'global' if x.orders_global_memory else 'local'}",
    }


def _times(lanes: int) -> str:
    return f"x{lanes}" if lanes > 1 else ""
