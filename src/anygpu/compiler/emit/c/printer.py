"""This module prints a Kernel as source text, in any dialect."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from anygpu.compiler.emit.c.dialect import Dialect
from anygpu.compiler.emit.c.expressions import Expressions
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Buffer, Kernel, Space
from anygpu.ir.kernel.text import fingerprint
from anygpu.ir.plan.steps import Code


def print_kernel(kernel: Kernel, name: str, dialect: type[Dialect], subgroup_size: int) -> Code:
    printer = _Printer(dialect(subgroup_size))
    text = printer.kernel(kernel, name)
    return Code(name, tuple(filter(None, (dialect.prelude, *printer.dialect.helpers, text))))


@functools.lru_cache(maxsize=256)
def _print_function(function: kn.Function, dialect: type[Dialect]) -> tuple[str, tuple[str, ...]]:
    """Return a function's name, and its text after that of its callees.

    Equal functions get one name in every kernel.
    """
    name = f"{re.sub('[^0-9A-Za-z]+', '_', function.name)}_{fingerprint(function)[:10]}"
    printer = _Printer(dialect())
    text = printer.function(function, name)
    return name, (*printer.dialect.helpers, text)


class _Printer(Expressions):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect, self._called)
        self._may_be_vectorised = True
        self._lines: list[str] = []
        self._indent = ""

    def _called(self, function: kn.Function) -> str:
        name, parts = _print_function(function, type(self.dialect))
        self.dialect.helpers.update(dict.fromkeys(parts))
        return name

    def kernel(self, kernel: Kernel, name: str) -> str:
        dialect, self._may_be_vectorised = self.dialect, kernel.may_be_vectorised
        # `restrict` would promise that no other work-item changes a buffer during a barrier.
        is_shared = any(isinstance(each, kn.Barrier) and each.orders_global_memory for each in kn.walk(kernel.body))
        ordered = dialect.read_in_order(kernel) | (kernel.written if is_shared else frozenset())
        buffers = [
            f"{self._pointer(buffer, buffer not in kernel.written)}"
            f"{'' if buffer in ordered else dialect.restrict} {self.name(buffer, 'b')}"
            for buffer in kernel.buffers
        ]
        scalars = [self.name(var, "n") for var in kernel.scalars]
        with self._braces(""):
            for array in kernel.local_arrays:
                self._line(dialect.local_array(array.dtype, self.name(array, "shared"), array.size))
            self._line(f"const int {self.name(kernel.group, 'group')} = {dialect.group_number};")
            self._line(f"const int {self.name(kernel.item, 'item')} = {dialect.item_number};")
            self._block(kernel.body)
        return dialect.signature(name, kernel, buffers, scalars) + "\n".join(self._lines)

    def function(self, function: kn.Function, name: str) -> str:
        parameters = ", ".join(f"{self._type(var)} {self.name(var, 'x')}" for var in function.parameters)
        with self._braces(f"static inline {self._type(function.result)} {name}({parameters})"):
            self._block(function.body)
            self._line(f"return {self.operand(function.result)};")
        return "\n".join(self._lines)

    def _type(self, x: kn.Operand) -> str:
        return self.dialect.type_name(x.dtype, x.lanes)

    def _pointer(self, buffer: Buffer, constant: bool) -> str:
        element = self.dialect.element_type(buffer.dtype)
        return f"{self.dialect.address_spaces[Space.GLOBAL]} {'const ' if constant else ''}{element} *"

    def _line(self, text: str) -> None:
        self._lines += [self._indent + text] if text else []

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self._line("}")

    def _block(self, block: Sequence[kn.Statement]) -> None:
        if self.dialect.labels_blocks and any(isinstance(each, kn.Let | kn.For) for each in block):
            # Arrays stand before the label, so that those of different blocks can still share the stack.
            for array in (each for each in block if isinstance(each, kn.Declare)):
                self._declare(array)
            self._line(f"block{len(self._lines)}:;")
            block = [each for each in block if not isinstance(each, kn.Declare)]
        for statement in block:
            self._STATEMENTS[type(statement)](self, statement)

    def _let(self, let: kn.Let) -> None:
        if isinstance(let.value, kn.Load) and let.value.offset.lanes > 1:
            let = replace(let, value=replace(let.value, offset=self._named(let.value.offset)))
        value = self.expression(let.value, let.var)
        self._line(f"{self._type(let.var)} {self.name(let.var)} = {value};")

    def _named(self, offset: kn.Linear) -> kn.Linear:
        """Return an offset, by a name if it differs by lane. Otherwise each lane's access would spell it out again."""
        if offset.lanes == 1:
            return offset
        self._let(kn.Let(var := kn.Var(offset.dtype, offset.lanes), offset))
        return kn.Linear(((var, 1),), 0, offset.dtype)

    def _assign(self, assign: kn.Assign) -> None:
        self._line(f"{self.name(assign.var)} = {self.operand(assign.value, assign.var.lanes)};")

    def _store(self, store: kn.Store) -> None:
        buffer, offset, lanes = store.buffer, self._named(store.offset), store.lanes
        value, stored = self.operand(store.value, lanes), buffer.dtype
        if stored is DType.BOOL:
            value, stored = self.dialect.convert(value, DType.BOOL, DType.U8, lanes), DType.U8
        if offset.lanes == 1:
            self._line(f"{self.place(buffer, offset, lanes)} = {value};")
            return
        for number in range(lanes):
            self._line(f"{self.lane_place(buffer, offset, number)} = {self.lane(value, number, stored, lanes)};")

    def _declare(self, declare: kn.Declare) -> None:
        array = declare.buffer
        self._line(self.dialect.private_array(array.dtype, self.name(array, "array"), array.size))

    def _store_words(self, store: kn.StoreWords) -> None:
        words, count = list(map(self.operand, store.words)), len(store.words)
        value = self.dialect.vector(words, DType.U32, count) if count > 1 else words[0]
        self._line(f"{self.words(store.buffer, store.offset, count, is_written=True)} = {value};")

    def _atomic(self, atomic: kn.Atomic) -> None:
        buffer, address = atomic.buffer, f"&{self.place(atomic.buffer, atomic.offset, 1)}"
        call = self.dialect.atomic(atomic.fn, address, self.operand(atomic.value), buffer.space, buffer.dtype)
        self._line(f"{self.name(atomic.earlier)} = {call}" if atomic.earlier else call)

    def _pragmas(self, unroll: int) -> None:
        if not self._may_be_vectorised:
            self._line("#pragma clang loop vectorize(disable)")
        if unroll:
            self._line(f"#pragma unroll {unroll}")

    def _for(self, loop: kn.For) -> None:
        name, start, stop = self.name(loop.var, "i"), self.linear(loop.start), self.linear(loop.stop)
        counter = f"{self._type(loop.var)} {name}"
        if self.dialect.labels_blocks:  # a loop's own scope has no label
            self._line(f"{counter};")
            counter = name
        self._pragmas(loop.unroll)
        with self._braces(f"for ({counter} = {start}; {name} < {stop}; {name} += {loop.step})"):
            self._block(loop.body)

    def _loop(self, loop: kn.Loop) -> None:
        self._pragmas(loop.unroll)
        with self._braces("while (true)"):
            self._block(loop.body)

    def _if(self, branch: kn.If) -> None:
        with self._braces(f"if ({self.operand(branch.condition)})"):
            self._block(branch.body)
        if branch.otherwise:
            with self._braces("else"):
                self._block(branch.otherwise)

    def _matrix_zero(self, zero: kn.MatrixZero) -> None:
        self._line(self.dialect.matrix_zero(self.name(zero.matrix, "m"), zero.matrix))

    def _matrix_load(self, load: kn.MatrixLoad) -> None:
        address = f"&{self.place(load.buffer, load.offset, 1)}"
        self._line(self.dialect.matrix_load(self.name(load.matrix, "m"), address, load))

    def _matrix_of_words(self, made: kn.MatrixOfWords) -> None:
        words = list(map(self.operand, made.words))
        self._line(self.dialect.matrix_of_words(self.name(made.matrix, "m"), words, made.matrix))

    def _matrix_store(self, store: kn.MatrixStore) -> None:
        address = f"&{self.place(store.buffer, store.offset, 1)}"
        self._line(self.dialect.matrix_store(self.name(store.matrix), address, store))

    def _matrix_scale(self, scale: kn.MatrixScale) -> None:
        address = f"&{self.place(scale.buffer, scale.offset, 1)}"
        self._line(self.dialect.matrix_scale(self.name(scale.matrix), address, scale))

    def _matrix_multiply_elements(self, step: kn.MatrixMultiplyElements) -> None:
        for number, factor in enumerate(step.factors):
            self._line(f"{self.dialect.matrix_element(self.name(step.matrix), number)} *= {self.operand(factor)};")

    def _matrix_multiply_add(self, step: kn.MatrixMultiplyAdd) -> None:
        total, left, right = map(self.name, (step.total, step.left, step.right))
        self._line(self.dialect.matrix_multiply_add(total, left, right, step.total.unit))

    _STATEMENTS: ClassVar[dict[type, Callable[[_Printer, Any], None]]] = {
        kn.Let: _let,
        kn.Assign: _assign,
        kn.Store: _store,
        kn.Declare: _declare,
        kn.StoreWords: _store_words,
        kn.Atomic: _atomic,
        kn.Fence: lambda self, statement: self._line(self.dialect.fence(statement.orders_global_memory)),
        kn.For: _for,
        kn.Loop: _loop,
        kn.If: _if,
        kn.MatrixZero: _matrix_zero,
        kn.MatrixLoad: _matrix_load,
        kn.MatrixOfWords: _matrix_of_words,
        kn.MatrixMultiplyAdd: _matrix_multiply_add,
        kn.MatrixStore: _matrix_store,
        kn.MatrixScale: _matrix_scale,
        kn.MatrixMultiplyElements: _matrix_multiply_elements,
        kn.Prefetch: lambda self, x: self._line(self.dialect.prefetch(f"&{self.place(x.buffer, x.offset, 1)}")),
        kn.Pause: lambda self, statement: self._line(self.dialect.pause()),
        kn.Break: lambda self, statement: self._line("break;"),
        kn.Barrier: lambda self, statement: self._line(self.dialect.barrier(statement.orders_global_memory)),
    }
