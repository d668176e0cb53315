"""Kernels as one program's source text, in any C-like dialect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from anygpu.compiler.emit.c.dialect import Dialect
from anygpu.compiler.emit.c.expressions import Expressions
from anygpu.compiler.emit.c.metal import Metal
from anygpu.compiler.emit.c.opencl import OpenCL
from anygpu.ir import kernel as kn
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import Buffer, Kernel, Space
from anygpu.ir.target import Target

DIALECTS: dict[str, Dialect] = {"opencl": OpenCL(), "metal": Metal()}

MOST_GROUPS_PER_AXIS = 65_535
_NAME = "NAME"


class Rendered(NamedTuple):
    name: str
    sizes: tuple[int, ...]  # arguments that follow the kernel's own scalars


class Source:
    """Collects kernels. Names come last and labels stay out of the text, so equal kernels are built once."""

    def __init__(self, target: Target) -> None:
        self._target, self._dialect = target, DIALECTS[target.dialect].for_target(target)
        self._names: dict[str, str] = {}  # by text
        self._functions: dict[kn.Function, str] = {}
        self._labels: dict[str, dict[str, None]] = {}

    def add(self, kernel: Kernel, label: str = "", *, any_size: bool = False) -> Rendered:
        """With `any_size`, sizes become arguments, so that one binary serves every shape."""
        room = self._target.max_kernel_arguments - len(kernel.buffers) - len(kernel.scalars)
        writer = _Writer(self._dialect, self._name_function, room if any_size else 0)
        name = self._name(kernel.name, writer.kernel(kernel))
        self._labels.setdefault(name, {})[label] = None
        return Rendered(name, tuple(writer.sizes))

    def text(self, *, labelled: bool = False) -> str:
        parts = []
        for text, name in self._names.items():
            labels = "".join(f"// {label}\n" for label in self._labels.get(name, ()) if label and labelled)
            parts.append(labels + text.replace(_NAME, name, 1))
        body = "\n\n".join(parts)
        return f"{self._dialect.prelude(body)}\n\n{body}\n".lstrip()

    def _name(self, stem: str, text: str) -> str:
        return self._names.setdefault(text, f"{re.sub(r'[^0-9A-Za-z]+', '_', stem)}_{len(self._names)}")

    def _name_function(self, function: kn.Function) -> str:
        if function not in self._functions:
            text = _Writer(self._dialect, self._name_function, 0).function(function)
            self._functions[function] = self._name(f"fn_{function.name}", text)
        return self._functions[function]


class _Writer(Expressions):
    def __init__(self, dialect: Dialect, name_function: Callable[[kn.Function], str], most_sizes: int) -> None:
        super().__init__(dialect, name_function)
        self.sizes: list[int] = []
        self._most_sizes = most_sizes
        self._lines: list[str] = []
        self._indent = ""

    def number(self, value: int, dtype: DType) -> str:
        if len(self.sizes) >= self._most_sizes or dtype is not DType.I32 or not value:
            return super().number(value, dtype)
        self.sizes.append(value)
        return f"size{len(self.sizes) - 1}"

    def kernel(self, kernel: Kernel) -> str:
        dialect = self.dialect
        # `restrict` would promise that no other work-item changes a buffer during a barrier.
        shared = kernel.written if kn.Barrier(orders_global_memory=True) in kn.walk(kernel.body) else frozenset()
        buffers = [
            f"{self._pointer(buffer, Space.GLOBAL, buffer not in kernel.written)}"
            f"{'' if buffer in shared else dialect.restrict} {self.name(buffer, 'b')}"
            for buffer in kernel.buffers
        ]
        scalars = [self.name(var, "n") for var in kernel.scalars]
        with self._braces(""):
            for array in kernel.local_arrays:
                space, element = dialect.address_spaces[Space.LOCAL], dialect.element_type(array.dtype)
                self._line(f"{space} {element} {self.name(array, 'shared')}[{array.size}];")
            self._line(f"const int {self.name(kernel.group, 'group')} = {dialect.group_number};")
            if kernel.groups > MOST_GROUPS_PER_AXIS:
                self._line(f"if ({self.name(kernel.group)} >= {kernel.groups}) return;")
            self._line(f"const int {self.name(kernel.item, 'item')} = {dialect.item_number};")
            self._block(kernel.body)
        scalars += [f"size{number}" for number in range(len(self.sizes))]
        return dialect.signature(_NAME, kernel.group_size, buffers, scalars) + "\n".join(self._lines)

    def function(self, function: kn.Function) -> str:
        parameters = ", ".join(f"{self._type(var)} {self.name(var, 'x')}" for var in function.parameters)
        with self._braces(f"static inline {self._type(function.result)} {_NAME}({parameters})"):
            self._block(function.body)
            self._line(f"return {self.operand(function.result)};")
        return "\n".join(self._lines)

    def _type(self, x: kn.Operand) -> str:
        return self.dialect.type_name(x.dtype, x.lanes)

    def _pointer(self, buffer: Buffer, space: Space, constant: bool = False) -> str:
        element = self.dialect.element_type(buffer.dtype)
        return f"{self.dialect.address_spaces[space]} {'const ' if constant else ''}{element} *"

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self._line("}")

    def _block(self, block: Sequence[kn.Statement]) -> None:
        for statement in block:
            self._STATEMENTS[type(statement)](self, statement)

    def _let(self, let: kn.Let) -> None:
        value = self.expression(let.value, let.var)
        self._line(f"{self._type(let.var)} {self.name(let.var)} = {value};")

    def _assign(self, assign: kn.Assign) -> None:
        self._line(f"{self.name(assign.var)} = {self.operand(assign.value, assign.var.lanes)};")

    def _store(self, store: kn.Store) -> None:
        buffer, offset, lanes = store.buffer, store.offset, store.lanes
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

    def _bind(self, bind: kn.Bind) -> None:
        self.spaces[bind.buffer] = self.spaces.get(bind.base, bind.base.space)
        pointer = self._pointer(bind.buffer, self.spaces[bind.buffer])
        self._line(f"{pointer}{self.name(bind.buffer, 'b')} = ({pointer})&{self.place(bind.base, bind.offset, 1)};")

    def _pragmas(self, unroll: int) -> None:
        for pragma in self.dialect.loop_pragmas(unroll):
            self._line(pragma)

    def _for(self, loop: kn.For) -> None:
        # A loop that is unrolled keeps its bounds in the text.
        most_sizes, self._most_sizes = self._most_sizes, 0 if loop.unroll else self._most_sizes
        name, start, stop = self.name(loop.var, "i"), self.linear(loop.start), self.linear(loop.stop)
        self._most_sizes = most_sizes
        # Code for any size is for small arrays: unrolling it would only slow the build.
        self._pragmas(loop.unroll or (1 if most_sizes else 0))
        with self._braces(f"for ({self._type(loop.var)} {name} = {start}; {name} < {stop}; {name} += {loop.step})"):
            self._block(loop.body)

    def _loop(self, loop: kn.Loop) -> None:
        self._pragmas(0)
        with self._braces("while (true)"):
            self._block(loop.body)

    def _if(self, branch: kn.If) -> None:
        with self._braces(f"if ({self.operand(branch.condition)})"):
            self._block(branch.body)
        if branch.otherwise:
            with self._braces("else"):
                self._block(branch.otherwise)

    def _matrix_access(self, access: kn.MatrixLoad | kn.MatrixStore) -> None:
        spell = self.dialect.matrix_load if isinstance(access, kn.MatrixLoad) else self.dialect.matrix_store
        self._line(
            spell(self.name(access.matrix, "m"), f"&{self.place(access.buffer, access.offset, 1)}", access.pitch)
        )

    def _matrix_multiply_add(self, step: kn.MatrixMultiplyAdd) -> None:
        self._line(self.dialect.matrix_multiply_add(*map(self.name, (step.total, step.left, step.right))))

    _STATEMENTS: ClassVar[dict[type, Callable[[_Writer, Any], None]]] = {
        kn.Let: _let,
        kn.Assign: _assign,
        kn.Store: _store,
        kn.Declare: _declare,
        kn.Bind: _bind,
        kn.For: _for,
        kn.Loop: _loop,
        kn.If: _if,
        kn.MatrixZero: lambda self, statement: self._line(self.dialect.matrix_zero(self.name(statement.matrix, "m"))),
        kn.MatrixLoad: _matrix_access,
        kn.MatrixMultiplyAdd: _matrix_multiply_add,
        kn.MatrixStore: _matrix_access,
        kn.Break: lambda self, statement: self._line("break;"),
        kn.Barrier: lambda self, statement: self._line(self.dialect.barrier(statement.orders_global_memory)),
    }
