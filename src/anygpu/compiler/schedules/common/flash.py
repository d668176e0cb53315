"""This module sees a Flash as tiles of its table: what to compute and which tiles to visit, whoever computes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.problems import FlashShape
from anygpu.compiler.cost.work import Work
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.permutations import permutation_to
from anygpu.compiler.schedules.common.contraction import MatrixView, probe_reading
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Value
from anygpu.ir.graph.patterns import constant_scalar
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.builder import TRUE, literal
from anygpu.ir.kernel.index import Index, flatten
from anygpu.ir.kernel.nodes import Operand

# Whether a block of rows has work in the tile that is being visited.
Wanted = Callable[[Index], Operand]


class FlashProblem:
    def __init__(self, group: Group, costs: CostModel) -> None:
        (node,) = group.anchors
        self.op, self.group = cast(ops.Flash, node.op), group
        products, tables, values, self._is_needed = self.op.named(node.inputs)
        (batch, self.parts, rows), dtype = node.outputs[0].shape[:3], node.outputs[0].dtype

        def matrix(x: Value) -> MatrixView:
            return MatrixView(x, (0, 1, 2), ((0,), (1,), (2,)), probe_reading(group, costs, x), dtype)

        self.products = [(matrix(a), matrix(b)) for a, b in products]
        self.tables, self.values = list(map(matrix, tables)), list(map(matrix, values))
        depths, widths = (tuple((x.dtype, x.shape[2]) for x in xs) for xs in ([a for a, _ in products], values))
        self.shape = FlashShape(dtype, batch, rows, products[0][1].shape[1], depths, widths)
        statistics = 2 if self.op.is_softmax else 0
        self.statistics, self.weighted_values = (
            node.outputs[:statistics],
            node.outputs[statistics:],
        )
        # Fusion lets a value follow if it is a permutation of an output, or is made from each row's statistics.
        following = {x: permutation_to(x, node, group.inputs) for x in group.outputs if x.node is not node}
        self.epilogue = {x: found for x, found in following.items() if found}
        self._of_rows = [x for x, found in following.items() if not found]
        # What stands for the body's result in a column that does not exist.
        self.nothing = literal(-np.inf if self.op.is_softmax else 0, dtype)

    def task(self, e: Emitter, work: Work | None = None) -> Task:
        _, batch, rows, columns, products, values = self.shape
        return e.task("flash", 2 * batch * rows * columns * sum(n for _, n in (*products, *values)), work=work)

    def load_row(self, e: Emitter, position: Sequence[Index]) -> None:
        """Read back what has been stored of a row, for the epilogue."""
        for x in (*self.statistics, *self._of_rows) if self.epilogue else ():
            e.provide(x, e.load(e.buffer(x), flatten(position, self.statistics[0].shape)))

    def store(self, e: Emitter, output: Value, position: Sequence[Index], result: Operand) -> None:
        """Store an element if it is needed as it is, and what the epilogue makes of it and of its row's statistics."""
        if output in self.group.outputs:
            e.store(e.buffer(output), flatten(position, output.shape), result)
        if following := {x: found for x, found in self.epilogue.items() if found.source is output}:
            e.provide(output, result)
            for x, found in following.items():
                e.write([x], found.destination(tuple(position)), x.shape)

    def store_statistics(self, e: Emitter, position: Sequence[Index], row_max: Operand, total: Operand) -> None:
        """Store a row's maximum and sum. The maximum has overlooked any NaN, which the sum has not."""
        row_max = e.apply(Fn.SELECT, e.apply(Fn.NE, total, total), total, row_max)
        with e.scope():
            for output, result in zip(self.statistics, (row_max, total), strict=True):
                e.store(e.buffer(output), flatten(position, output.shape), result)
                e.provide(output, e.let(result, result.dtype, result.lanes))
            e.write(self._of_rows, tuple(position), self.statistics[0].shape)

    def divisor(self, e: Emitter, total: Operand) -> Operand:
        """Return what a row's weights are divided by to average the values. Only infinite scores are clamped."""
        at_least_one = e.apply(Fn.MAX_NUMBER, total, 1)
        most = e.convert(e.let(e.linear(self.shape.columns), DType.I32), total.dtype)  # a size, which may vary
        return e.apply(Fn.SELECT, e.apply(Fn.LT, most, total), most, at_least_one)

    @contextmanager
    def each_block(
        self,
        e: Emitter,
        batch: Index,
        part: Index,
        for_any: Callable[[Wanted], Operand],
        is_unsure: Callable[[], Operand],
    ) -> Iterator[tuple[Index, Wanted]]:
        """Yield the blocks of columns that a part visits for the blocks of rows that `for_any` asks about.

        A softmax may leave out masked scores only if a row has higher ones. So if it `is_unsure` of that after the
        blocks that are needed, one of its parts goes on to all the others.
        """
        blocks = self._is_needed.shape[2]
        # An equal group may have other contents in an input, so only a constant within the group counts.
        is_inside = not probe_reading(self.group, e.costs, self._is_needed).offsets
        turns, is_always_needed = ceil_div(blocks, self.parts), is_inside and constant_scalar(self._is_needed)

        def is_needed(block: Index, row_block: Index) -> Operand:
            return TRUE if is_always_needed else e.read(self._is_needed, (batch, row_block, block))

        if is_always_needed or not self.op.is_softmax:
            with e.loop(turns, unroll=1) as turn:
                block = (turn * self.parts + part).confined(blocks)
                wanted: Wanted = functools.partial(is_needed, block)
                with e.when(
                    e.all(e.less(turn * self.parts + part, blocks), TRUE if is_always_needed else for_any(wanted))
                ):
                    yield block, wanted
            return
        with e.loop(2, unroll=1) as sweep:
            is_first = e.is_zero(sweep)
            with e.loop(sweep * (blocks - turns) + turns, unroll=1) as turn:
                either = (e.convert(e.value_of(each), DType.I32) for each in (turn * self.parts + part, turn))
                number = e.symbol(e.apply(Fn.SELECT, is_first, *either), 0, turns * self.parts - 1)
                block = number.confined(blocks)

                def is_wanted(row_block: Index) -> Operand:
                    return e.apply(Fn.EQ, is_needed(block, row_block), is_first)

                with e.when(e.all(e.less(number, blocks), for_any(is_wanted))):
                    yield block, is_wanted
            e.break_unless(is_unsure())
            if self.parts > 1:
                first = _first(e, blocks, lambda block: for_any(functools.partial(is_needed, block)))
                e.break_unless(e.is_zero(first % self.parts - part))


def larger(e: Emitter, a: Operand, b: Operand) -> Operand:
    """Return the larger of two in one instruction, which keeps `a` if `b` is NaN."""
    return e.apply(Fn.SELECT, e.apply(Fn.LT, a, b), b, a)


def finite(e: Emitter, row_max: Operand) -> Operand:
    """Return a row's maximum, clamped so that it can be subtracted. The difference of two infinities would be NaN."""
    most = float(np.finfo(row_max.dtype.numpy).max)
    above = larger(e, literal(-most, row_max.dtype), row_max)
    return e.apply(Fn.SELECT, e.apply(Fn.LT, most, above), most, above)


def power(e: Emitter, score: Operand, shift: Operand) -> Operand:
    return e.apply(Fn.ROUGH_EXP, e.apply(Fn.SUB, score, shift))


def is_low(e: Emitter, row_max: Operand) -> Operand:
    """Return whether masked scores could still count beside this one."""
    return e.apply(Fn.LE, row_max, ops.MASKED_SCORE / 2)


def _first(e: Emitter, count: int, holds: Callable[[Index], Operand]) -> Index:
    """Return the first number below `count` for which a condition holds, or 0 if there is none."""
    first = e.variable(literal(0, DType.I32))
    with e.loop(count, unroll=1) as number, e.when(holds(number)):
        e.assign([first], [e.value_of(number)])
        e.emit(kn.Break())
    return e.symbol(first, 0, count - 1)
