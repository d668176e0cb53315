"""This module makes arguments of the sizes that cost a CPU's kernel nothing, so that it serves other shapes too.

Those are bounds, strides, and divisors that stay the same in an innermost loop. Tiles, unrolled loops and the short
steps of an innermost loop keep their constants. So a network's kernels serve another batch or sequence length, and
layers that differ only in their sizes share one kernel.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from anygpu.compiler.cost.launches import (
    LARGEST_KEPT_FACTOR,
    LARGEST_KEPT_OFFSET,
    LONGEST_KEPT_STEP,
    MOST_KEPT_KERNELS,
    pool_bytes,
)
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.integers import ceil_div
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import COMPARISONS, Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.names import without_binds
from anygpu.ir.kernel.nodes import Buffer, Function, Kernel, Linear, Operand, Space, Var
from anygpu.ir.kernel.rewriter import Rewriter, Uses

_CACHE_LINE = 64


@functools.lru_cache(maxsize=MOST_KEPT_KERNELS)
def for_any_outer_size(kernel: Kernel, costs: CostModel) -> tuple[Kernel, tuple[int, ...]]:
    """Return the kernel with its outer sizes as arguments, and the values of those arguments."""
    plain = without_binds(kernel) if any(isinstance(each, kn.Bind) for each in kn.walk(kernel.body)) else kernel
    rewriter = _OuterSizes(plain, costs)
    general = rewriter.rewrite(plain)
    if len(general.buffers) + len(general.scalars) > costs.target.max_kernel_arguments:
        return kernel, ()
    return general.with_body((*map(kn.Declare, rewriter.pools.values()), *general.body)), tuple(rewriter.sizes)


def reciprocal(divisor: int) -> tuple[int, int]:
    """Return a factor below `2**32` and a shift, with `x * factor >> shift == x // divisor` for `0 <= x < 2**31`.

    The factor is too large by less than 1, so the quotient is by less than `2**31 / 2**shift <= 1 / divisor`.
    """
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << shift, divisor), shift


class _OuterSizes(Rewriter):
    """Only uses of one role share an argument, since sizes that are equal here may differ for another shape."""

    def __init__(self, kernel: Kernel, costs: CostModel) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._arguments: dict[tuple[Hashable, int], Var] = {}
        self._offsets: dict[Buffer, list[int]] = defaultdict(list)
        self._survey, self._depth = _Survey(kernel), 0
        self._starts, self.pools = _pooled(self._survey.in_memory, costs)

    def statement(self, statement: kn.Statement) -> None:
        if isinstance(statement, kn.For):
            self._for(statement)
        elif isinstance(statement, kn.Let) and isinstance(statement.value, Linear):
            self.emit(kn.Let(statement.var, self._with_constant(statement.value)))
        elif isinstance(statement, kn.Let) and isinstance(statement.value, kn.IndexOp):
            self.emit(kn.Let(statement.var, self._index_op_with_size(statement.value)))
        elif not isinstance(statement, kn.Declare) or statement.buffer in self._survey.in_registers:
            super().statement(statement)

    def place(self, buffer: Buffer, offset: Linear) -> tuple[Buffer, Linear]:
        if buffer.dtype.bits < 8 and buffer.space is Space.GLOBAL:
            return buffer, offset  # unpacking is quick only where it is known that a vector starts a byte
        general = self._with_strides(offset, buffer)
        if buffer in self._starts:
            start = self._size(buffer, self._starts[buffer])
            return self.pools[buffer.dtype], replace(general, terms=((start, 1), *general.terms))
        is_near = abs(offset.constant) <= LARGEST_KEPT_OFFSET
        if is_near or buffer.space is not Space.GLOBAL or not self._is_general(offset):
            return buffer, general
        # Neighbours, such as a stencil's, keep their distances from one argument.
        earlier = self._offsets[buffer]
        base = next((x for x in earlier if abs(offset.constant - x) <= LARGEST_KEPT_OFFSET), offset.constant)
        earlier += [] if base in earlier else [base]
        return buffer, Linear(((self._size(("offset", buffer), base), 1), *general.terms), offset.constant - base)

    def callee(self, function: Function) -> Function:
        return function

    def _for(self, loop: kn.For) -> None:
        start, stop = loop.start, loop.stop
        if loop.unroll <= 1:
            start, stop = start if start == Linear() else self._with_constant(start), self._with_constant(stop)
        self._depth += 1
        self.emit(replace(loop, start=start, stop=stop, body=self.body(loop.body)))
        self._depth -= 1

    def _is_general(self, linear: Linear) -> bool:
        """Return whether an index is a plain scalar that no unrolling would make a constant."""
        return linear.dtype is DType.I32 and all(self._is_plain(var) for var, _ in linear.terms)

    def _is_plain(self, var: Var) -> bool:
        return var.dtype is DType.I32 and var.lanes == 1 and not var.mutable and var not in self._survey.unrolled

    def _index_op_with_size(self, op: kn.IndexOp) -> kn.Expression:
        fn, operand, constant = op.fn, op.operand, op.constant
        if not self._is_general(operand) or abs(constant) + abs(operand.constant) >= 2**31:
            return op
        if fn in COMPARISONS:
            operand, constant = Linear(operand.terms), constant - operand.constant
        divides, general = fn in (Fn.DIV, Fn.REM), self._with_constant(operand)
        if not constant or (divides and any(var in self._survey.inner for var, _ in operand.terms)):
            return kn.IndexOp(fn, general, constant)
        x = self.let(general, DType.I32, share=True)
        if not divides:
            return kn.Apply(fn, (x, self._size((fn, operand.terms), constant)))
        role = (self._depth or operand), constant  # the rows of a tile share their divisors
        quotient = self._quotient(x, constant, role)
        if fn is Fn.DIV:
            return quotient
        return kn.Apply(Fn.SUB, (x, self.apply(Fn.MUL, quotient, self._size(role, constant))))

    def _quotient(self, x: Var, divisor: int, role: Hashable) -> Operand:
        """Return a quotient by way of a product, which is how the driver's compiler would divide by a constant."""
        factor, shift = reciprocal(divisor)
        wide_factor = self.convert(self.bitcast(self._size(("factor", role), factor - 2**32), DType.U32), DType.U64)
        product = self.apply(Fn.MUL, self.convert(x, DType.U64), wide_factor)
        amount = self.convert(self._size(("shift", role), shift), DType.U64)
        return self.convert(self.apply(Fn.SHIFT_RIGHT, product, amount), DType.I32)

    def _with_strides(self, linear: Linear, array: Buffer | None = None) -> Linear:
        """Return an index with its factors as arguments, and its terms in the order in which they were defined."""
        if linear.dtype is not DType.I32:
            return linear
        terms, is_global = [], array is not None and array.space is Space.GLOBAL
        for var, factor in sorted(linear.terms, key=lambda term: self._survey.order.get(term[0], -1)):
            is_uneven = is_global and var in self._survey.clamped
            is_step = var in self._survey.inner and not (is_global and abs(factor) > LONGEST_KEPT_STEP)
            is_kept = (is_step or abs(factor) <= LARGEST_KEPT_FACTOR) and not is_uneven
            if is_kept or abs(factor) == 1 or not self._is_plain(var):
                terms.append((var, factor))
            else:
                product = kn.Apply(Fn.MUL, (var, self._size(array or var, factor)))
                terms.append((self.let(product, DType.I32, share=True), 1))
        return replace(linear, terms=tuple(terms))

    def _with_constant(self, linear: Linear) -> Linear:
        """Return an index that is no address with its constant as an argument too, unless that is a small offset."""
        if not self._is_general(linear):
            return linear
        general, constant = self._with_strides(linear), linear.constant
        # A piece's end is its start plus its length, which is also the factor of the piece's number.
        piece = next((var for var, factor in linear.terms if factor == constant > LARGEST_KEPT_FACTOR), None)
        if linear.terms and not piece and abs(constant) <= LARGEST_KEPT_OFFSET:
            return general
        return Linear((*general.terms, (self._size(piece or object(), constant), 1)))

    def _size(self, role: Hashable, number: int) -> Var:
        if (role, number) not in self._arguments:
            self.sizes.append(number)
            self._scalars.append(Var(DType.I32))
            self._arguments[role, number] = self._scalars[-1]
        return self._arguments[role, number]


class _Survey:
    """A Survey finds which integers change in an innermost loop, and which are constants once loops are unrolled."""

    def __init__(self, kernel: Kernel) -> None:
        self.inner: set[Var] = set()
        self.unrolled: set[Var] = set()
        # These are minima and maxima. They take no even steps, so their factors are multiplied out in any case.
        self.clamped: set[Var] = set()
        self.order = {var: number for number, var in enumerate((kernel.group, kernel.item, *kernel.scalars))}
        # These private arrays have an index that stays unknown, so registers cannot hold them.
        self.in_memory: dict[Buffer, None] = {}
        self.in_registers: set[Buffer] = set()
        for statement in kn.walk(kernel.body):
            if isinstance(statement, kn.For):
                self._note_loop(statement)
            elif isinstance(statement, kn.Let | kn.Store):
                self._note_access(statement)
        self.in_registers.difference_update(self.in_memory)

    def _note_loop(self, loop: kn.For) -> None:
        self.order[loop.var] = len(self.order)
        if loop.unroll > 1:
            self.unrolled.add(loop.var)
        if loop.unroll > 1 or not any(isinstance(each, kn.For) and each.unroll <= 1 for each in kn.walk(loop.body)):
            self.inner.add(loop.var)

    def _note_access(self, statement: kn.Let | kn.Store) -> None:
        access = statement.value if isinstance(statement, kn.Let) else statement
        if isinstance(access, kn.Load | kn.Store) and access.buffer.space is Space.PRIVATE:
            self.in_registers.add(access.buffer)
            if any(var not in self.unrolled for var, _ in access.offset.terms):
                self.in_memory[access.buffer] = None
        if isinstance(statement, kn.Let) and statement.var.dtype.is_integer:
            if isinstance(access, kn.IndexOp) and access.fn in (Fn.MIN, Fn.MAX):
                self.clamped.add(statement.var)
            self.order[statement.var], sources = len(self.order), Uses(statement).variables
            for marked in (self.inner, self.unrolled):
                marked.update([] if marked.isdisjoint(sources) else [statement.var])


def _pooled(arrays: Iterable[Buffer], costs: CostModel) -> tuple[dict[Buffer, int], dict[DType, Buffer]]:
    """Return where each array starts in a pool for its type, and the pools, which have one of a few sizes."""
    starts: dict[Buffer, int] = {}
    ends: dict[DType, int] = {}
    for array in arrays:
        starts[array], line = ends.get(array.dtype, 0), _CACHE_LINE // array.dtype.nbytes
        ends[array.dtype] = starts[array] + ceil_div(array.size, line) * line
    needed = [end * dtype.nbytes for dtype, end in ends.items()]
    sizes = {dtype: nbytes // dtype.nbytes for dtype, nbytes in zip(ends, pool_bytes(needed, costs), strict=True)}
    return starts, {dtype: Buffer(dtype, size, Space.PRIVATE) for dtype, size in sizes.items()}
