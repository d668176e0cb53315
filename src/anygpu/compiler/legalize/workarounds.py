"""This module hides from drivers' compilers what they get wrong. docs/architecture.md has the table of faults."""

import math
from dataclasses import replace

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.builder import KernelBuilder, literal
from anygpu.ir.kernel.nodes import Kernel, Linear, Literal, Operand, Var
from anygpu.ir.kernel.rewriter import LocalRewriter, Rewriter
from anygpu.ir.kernel.terms import Term, apply
from anygpu.ir.target import Fault

# A driver that unrolls slowly takes seconds over more statements than this.
_MOST_UNROLLED_STATEMENTS = 400
# A term with this factor leaves an offset aligned for the widest access to the smallest elements.
_ALIGNED = 64


def around_faults(kernel: Kernel, faults: tuple[Fault, ...], has_barriers: bool) -> Kernel:
    kernel = _Workarounds(faults).rewrite(kernel)
    if has_barriers and Fault.SHARES_NEGATIONS_ACROSS_BARRIERS in faults:
        kernel = _HiddenSigns().rewrite(kernel)
    if has_barriers and Fault.HOISTS_UNIFORM_LOADS in faults:
        kernel = _with_hidden_group(kernel)
    if Fault.LOADS_FOR_IDLE_LANES in faults:
        kernel = _VaryingOffsets().rewrite(kernel)
    # Our schedules have their own vectors, and a kernel builds faster without the driver's.
    return replace(kernel, may_be_vectorised=Fault.VECTORISES_WRONGLY not in faults)


def _with_hidden_group(kernel: Kernel) -> Kernel:
    """Make the work-group's number seem to differ by work-item, if a branch guards a barrier.

    The driver takes a load that a whole work-group shares across a barrier to the kernel's start, out of its branch.
    """
    branches = (block for each in kn.walk(kernel.body) if isinstance(each, kn.If) for block in each.blocks)
    if not any(isinstance(each, kn.Barrier) for block in branches for each in kn.walk(block)):
        return kernel
    k, group = KernelBuilder(), Var(DType.I32)
    zero = k.convert(k.let(kn.HiddenZero(seems_to_vary=True), DType.U64), DType.I32)
    k.emit(kn.Let(kernel.group, kn.Apply(Fn.OR, (group, zero))))
    return replace(kernel, group=group, body=(*k.kernel(kernel.name).body, *kernel.body))


class _Workarounds(LocalRewriter):
    def __init__(self, faults: tuple[Fault, ...]) -> None:
        super().__init__(faults)
        self._faults = faults

    def statement(self, statement: kn.Statement) -> None:
        if (
            isinstance(statement, kn.For | kn.Loop)
            and not statement.unroll
            and Fault.VECTORISES_WRONGLY in self._faults
        ):
            # Unrolling unasked takes a third of such a driver's build time, and gains nothing.
            statement = replace(statement, unroll=1)
        if isinstance(statement, kn.For) and Fault.UNROLLS_SLOWLY in self._faults and self.group_size > 1:
            is_long = statement.unroll * sum(1 for _ in kn.walk(statement.body)) > _MOST_UNROLLED_STATEMENTS
            statement = replace(statement, unroll=1) if is_long else statement
        super().statement(statement)
        if isinstance(statement, kn.Barrier) and Fault.MOVES_LOADS_PAST_BARRIERS in self._faults:
            self.emit(kn.Fence(statement.orders_global_memory))

    def replacement(self, value: kn.Expression, var: Var) -> Operand | None:
        if not isinstance(value, kn.Apply | kn.IndexOp):
            return None
        if isinstance(value, kn.Apply) and value.fn is Fn.COS and Fault.JOINS_SINE_AND_COSINE in self._faults:
            return apply(Fn.COS, -abs(Term(self, value.operands[0]))).operand
        if value.fn is Fn.DIV and var.dtype.is_integer and Fault.CANNOT_CHECK_QUOTIENTS in self._faults:
            return self._apart_from_its_remainder(value, var)
        is_or = value.fn is Fn.OR and var.dtype.is_integer
        if is_or and isinstance(value, kn.Apply) and Fault.LACKS_ROTATIONS in self._faults:
            first, second = value.operands
            return self.apply(Fn.OR, self.apply(Fn.MAX, first, first), second)  # a call, which it cannot see through
        return None

    def _apart_from_its_remainder(self, quotient: kn.Apply | kn.IndexOp, var: Var) -> Operand:
        """Return a quotient through a call, so that LLVM cannot pair it with its remainder by way of `freeze`."""
        if isinstance(quotient, kn.Apply):
            dividend, divisor = quotient.operands
            return self.apply(Fn.DIV, self.apply(Fn.MAX, dividend, dividend), divisor)
        index = self.let(quotient.operand, var.dtype, var.lanes)
        hidden = Linear(((self.widen(self.apply(Fn.MAX, index, index), var.lanes), 1),), 0, var.dtype)
        return self.let(kn.IndexOp(Fn.DIV, hidden, quotient.constant), var.dtype, var.lanes)


class _HiddenSigns(Rewriter):
    """This hides signs from a driver that finds negations even in `x * -1`."""

    def statement(self, statement: kn.Statement) -> None:
        if (
            isinstance(statement, kn.Let)
            and isinstance(value := statement.value, kn.Apply)
            and value.fn is Fn.NEG
            and statement.var.dtype.is_float
        ):
            self.emit(kn.Let(statement.var, self._negated(self.operand(value.operands[0]))))
        else:
            super().statement(statement)

    def operand(self, x: Operand) -> Operand:
        if isinstance(x, Literal) and x.dtype.is_float and math.isfinite(x.value) and math.copysign(1, x.value) < 0:
            return self._negated(literal(-x.value, x.dtype))
        return x

    def _negated(self, x: Operand) -> Operand:
        zero = Term(self, self.let(kn.HiddenZero(), DType.U64, share=True))
        sign = ~zero.convert(x.dtype.unsigned) << x.dtype.bits - 1
        return (Term(self, x).bits ^ sign).bitcast(x.dtype).operand


class _VaryingOffsets(LocalRewriter):
    """This makes the offset of each load in a branch or a loop seem to differ by work-item.

    The driver makes a load that all its lanes share even if none of them is running, and so reads out of bounds.
    """

    _depth = 0

    def body(self, block: kn.Block) -> kn.Block:
        self._depth += 1
        rewritten = super().body(block)
        self._depth -= 1
        return rewritten

    def statement(self, statement: kn.Statement) -> None:
        if (
            self._depth > 1
            and isinstance(statement, kn.Let)
            and isinstance(load := statement.value, kn.Load | kn.LoadWords)
            and load.buffer.space is not kn.Space.PRIVATE
        ):
            statement = kn.Let(statement.var, replace(load, offset=self._varying(load.offset)))
        super().statement(statement)

    def _varying(self, offset: Linear) -> Linear:
        zero = self.convert(self.let(kn.HiddenZero(seems_to_vary=True), DType.U64, share=True), DType.I32)
        assert isinstance(zero, Var)
        return replace(offset, terms=(*offset.terms, (zero, _ALIGNED)))
