"""This module gives every buffer one name, so that no language needs pointers."""

from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Buffer, Function, Kernel, Linear
from anygpu.ir.kernel.rewriter import Rewriter


def without_binds(kernel: Kernel) -> Kernel:
    return _Names().rewrite(kernel)


class _Names(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._bound: dict[Buffer, tuple[Buffer, Linear]] = {}

    def statement(self, statement: kn.Statement) -> None:
        if isinstance(statement, kn.Bind):
            self._bound[statement.buffer] = self.place(statement.base, statement.offset)
        elif isinstance(statement, kn.Let) and isinstance(statement.value, kn.Apply | kn.IndexOp | Linear):
            self.emit(statement)  # most are these, which name no buffer
        else:
            super().statement(statement)

    def place(self, buffer: Buffer, offset: Linear) -> tuple[Buffer, Linear]:
        if buffer not in self._bound:
            return buffer, offset
        base, start = self._bound[buffer]
        dtype = DType.I64 if base.size >= 2**31 and start != Linear() else offset.dtype
        return base, Linear((*start.terms, *offset.terms), start.constant + offset.constant, dtype)

    def callee(self, function: Function) -> Function:
        return function
