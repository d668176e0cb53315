"""This schedule is flash attention on a CPU. Vectors run down the table's rows, so a row's maximum and sum never cross
lanes.

The left operands are packed turned, once. Then both kinds of product are scalars times vectors, with no turning.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from anygpu.compiler.cost.cpu import MOST_ROW_BLOCKS
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.integers import ceil_div, power_of_two_above
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.contraction import MatrixView
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.flash import FlashProblem, Wanted, finite, is_low, larger, power
from anygpu.compiler.schedules.cpu.transpose import copy_turned
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph.nodes import Value
from anygpu.ir.graph.ops import FLASH_BLOCK
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import FALSE, TRUE, literal
from anygpu.ir.kernel.index import Index, unflatten
from anygpu.ir.kernel.nodes import Buffer, Operand


def schedule_flash(group: Group, costs: CostModel) -> list[Task]:
    problem = FlashProblem(group, costs)
    return [problem.task(_Flash(problem, costs).emit())]


class _Flash:
    """A work-item takes several bands of rows, each as high as a tile of sums in registers.

    Edges need no masks: a vector beyond the last row, and a block beyond the last column, are moved back to fit.
    """

    def __init__(self, problem: FlashProblem, costs: CostModel) -> None:
        self.problem, shape, has_many_registers = problem, problem.shape, costs.target.vector_lanes != 8
        self.lanes = min(max(costs.target.vector_lanes * 4 // shape.dtype.nbytes, 1), power_of_two_above(shape.rows))
        self.vectors = min(4 if has_many_registers else 2, power_of_two_above(ceil_div(shape.rows, self.lanes)))
        self.held = min((16 if has_many_registers else 12) // self.vectors, 8)  # the scalars of a tile of sums
        self.band, self.columns = self.vectors * self.lanes, min(FLASH_BLOCK, shape.columns)
        self.row_blocks = ceil_div(shape.rows, FLASH_BLOCK)
        enough = max(shape.batch * self.row_blocks // (2 * costs.busy_groups), 1)
        self.blocks = ceil_div(self.row_blocks, ceil_div(self.row_blocks, min(enough, MOST_ROW_BLOCKS)))
        self.bands = ceil_div(min(self.blocks * FLASH_BLOCK, shape.rows), self.band)
        grid = (shape.batch, problem.parts, ceil_div(self.row_blocks, self.blocks))
        self.e = e = Emitter(problem.group, costs, math.prod(grid))
        rest, self.first_block, self.own_blocks = e.cut(e.group, self.blocks, self.row_blocks)
        self.batch, self.part = unflatten(e.symbol(e.value_of(rest), 0, math.prod(grid[:2]) - 1), grid[:2])
        self.top, self.lane = self.first_block * FLASH_BLOCK, ix.lane_numbers(self.lanes)
        self.lefts = [self._array(self.bands * depth) for _, depth in shape.products]
        self.accumulators = [self._array(self.bands * self._padded(width)) for _, width in shape.values]
        self.row_maxima, self.totals, self.rescales = self._array(self.bands), self._array(self.bands), self._array(1)
        self.tiles = [
            self._array(self._padded(self.columns)) for _ in range(max(len(self.lefts), len(self.accumulators)))
        ]

    def _array(self, lines: int) -> Buffer:
        """Return a private array of so many lines, each with an element for each row of a band."""
        return self.e.private_array(self.problem.shape.dtype, lines * self.band)

    def _padded(self, count: int) -> int:
        return ceil_div(count, self.held) * self.held

    def _row(self, slot: Index) -> Index:
        rows = self.problem.shape.rows
        if rows < self.lanes:
            return slot.at_most(rows - 1)
        return (self.top + slot // self.lanes * self.lanes).at_most(rows - self.lanes) + slot % self.lanes

    def emit(self) -> Emitter:
        e, problem, shape = self.e, self.problem, self.problem.shape
        self._start()
        with problem.each_block(e, self.batch, self.part, self._for_any_block, self._is_unsure) as (block, is_wanted):
            left = (block * FLASH_BLOCK).at_most(shape.columns - self.columns)
            rights = [self._packed(right, left) for _, right in problem.products]
            values = [self._packed(each, left, block * FLASH_BLOCK - left) for each in problem.values]
            with e.loop(self.bands, unroll=1) as band:
                first_row = self.top + band * self.band
                row_block = (first_row // FLASH_BLOCK).at_most(self.row_blocks - 1)
                with e.when(e.all(e.less(first_row, shape.rows), is_wanted(row_block))):
                    self._score(band, rights)
                    self._weigh(band, left, block * FLASH_BLOCK - left)
                    self._multiply_values(band, values)
        self._finish()
        return e

    def _for_any_block(self, holds: Wanted) -> Operand:
        return self._any(self.own_blocks, lambda n: holds((self.first_block + n).at_most(self.row_blocks - 1)))

    def _any(self, count: Index, holds: Callable[[Index], Operand]) -> Operand:
        e = self.e
        found = e.variable(FALSE)
        with e.loop(count) as number:
            e.assign([found], [e.apply(Fn.OR, found, holds(number))])
        return found

    def _start(self) -> None:
        e, zero = self.e, literal(0, self.problem.shape.dtype)
        fills = dict.fromkeys(self.accumulators, zero)
        fills |= {self.row_maxima: self.problem.nothing, self.totals: zero} if self.problem.op.is_softmax else {}
        for array, fill in fills.items():
            with e.loop(array.size // self.lanes) as number:
                e.store(array, number * self.lanes + self.lane, fill)
        with e.loop(self.bands, unroll=1) as band:
            for (matrix, _), array in zip(self.problem.products, self.lefts, strict=True):
                self._turn(matrix, band, ix.ZERO, matrix.columns, array, band * matrix.columns)

    def _turn(self, matrix: MatrixView, band: Index, left: Index, count: int, array: Buffer, line: Index) -> None:
        """Copy so many of a band's columns, transposed, into lines of an array."""
        e = self.e

        def read(row: Index, column: Index) -> Operand:
            element = e.read(matrix.value, (self.batch, self._row(band * self.band + row), left + column))
            return e.convert(element, array.dtype)

        def write(row: Index, column: Index, x: Operand) -> None:
            e.store(array, (line + column) * self.band + row, x)

        copy_turned(e, (self.band, count), array.dtype, read, write)

    def _packed(self, matrix: MatrixView, first: Index, repeated: Index = ix.ZERO) -> Callable[[Index, Index], Operand]:
        """Return a reader of the block's keys or values, which are widened once and packed together.

        The first `repeated` of them are zero, since a weight of zero would not cancel an infinite value.
        """
        e, length, is_turned = self.e, matrix.columns, matrix.runs_down
        array = e.private_array(matrix.dtype, self.columns * length)
        lines, run = (length, self.columns) if is_turned else (self.columns, length)
        strips = Strips.covering(run, run, e.costs.target.vector_lanes)
        with e.loop(lines) as line, e.loop(strips.count) as number:
            along = strips.start(number) + strips.lane
            column, place = (along, line) if is_turned else (line, along)
            element = matrix.read(e, self.batch, first + column, place)
            e.store(array, line * run + along, e.apply(Fn.SELECT, self._is_new(column, repeated), element, 0))
        return lambda column, place: e.load(array, place * run + column if is_turned else column * run + place)

    def _is_new(self, column: Index, repeated: Index) -> Operand:
        return self.e.less(repeated - column, 1) if self.problem.shape.columns % FLASH_BLOCK else TRUE

    def _multiply(
        self,
        shape: tuple[int, int],
        scalar: Callable[[Index, Index], Operand],
        lines: tuple[Buffer, Index],
        write: Callable[[Index, Index, Operand], None],
    ) -> None:
        """Emit for each `i` the sum over `k` of `scalar(i, k)` times a line.

        `write` gets `i`, a place, and the sums.
        """
        e, (count, depth), (array, first_line) = self.e, shape, lines
        places = [self.lane + vector * self.lanes for vector in range(self.vectors)]
        with e.loop(ceil_div(count, self.held), unroll=1) as step:
            sums = [[e.variable(literal(0, array.dtype), self.lanes) for _ in places] for _ in range(self.held)]
            with e.loop(depth, unroll=2) as k:
                vectors = [e.load(array, (first_line + k) * self.band + place) for place in places]
                for i, totals in enumerate(sums):
                    x = scalar((step * self.held + i).at_most(count - 1), k)
                    for total, vector in zip(totals, vectors, strict=True):
                        e.assign([total], [e.apply(Fn.MULTIPLY_ADD, x, vector, total)])
            for i, totals in enumerate(sums):
                for total, place in zip(totals, places, strict=True):
                    write(step * self.held + i, place, total)

    def _score(self, band: Index, rights: Sequence[Callable[[Index, Index], Operand]]) -> None:
        def write(tile: Buffer, column: Index, place: Index, total: Operand) -> None:
            self.e.store(tile, column * self.band + place, total)

        for (_, depth), right, left, tile in zip(
            self.problem.shape.products, rights, self.lefts, self.tiles, strict=False
        ):
            self._multiply((self.columns, depth), right, (left, band * depth), functools.partial(write, tile))

    def _weigh(self, band: Index, left: Index, repeated: Index) -> None:
        """Turn the products in the tiles into weights. The block before has had the first `repeated` columns."""
        e, problem, is_softmax = self.e, self.problem, self.problem.op.is_softmax
        tables = [self._table(each, band, left) for each in problem.tables]
        with e.loop(self.vectors, unroll=1) as vector:
            place = vector * self.lanes + self.lane
            row_max = e.variable(problem.nothing, self.lanes)
            with e.loop(self.columns, unroll=2) as column:
                scores = [e.load(tile, column * self.band + place) for tile in self.tiles[: len(self.lefts)]]
                results = e.call(problem.op.body, [*scores, *(table(place, column) for table in tables)])
                results = [e.apply(Fn.SELECT, self._is_new(column, repeated), x, problem.nothing) for x in results]
                for tile, result in zip(self.tiles, results, strict=False):
                    e.store(tile, column * self.band + place, result)
                if is_softmax:
                    e.assign([row_max], [larger(e, row_max, results[0])])
            if is_softmax:
                self._exponentiate(band * self.band + place, place, row_max)

    def _table(self, matrix: MatrixView, band: Index, left: Index) -> Callable[[Index, Index], Operand]:
        """Return a reader of a table at places in a band and a column.

        One that is stored by rows is transposed first.
        """
        e, dtype = self.e, matrix.value.dtype
        if matrix.dry.contiguous_axis() != 2 or not matrix.dry.moves_along(1) or self.lanes == 1:
            return lambda place, column: e.read(
                matrix.value, (self.batch, self._row(band * self.band + place), left + column)
            )
        array = e.private_array(DType.I32 if dtype is DType.BOOL else dtype.widened, self.columns * self.band)
        self._turn(matrix, band, left, self.columns, array, ix.ZERO)
        return lambda place, column: e.convert(e.load(array, column * self.band + place), dtype)

    def _exponentiate(self, slot: Index, place: Index, highest: Operand) -> None:
        e, old = self.e, self.e.load(self.row_maxima, slot)
        row_max, total = larger(e, old, highest), e.variable(literal(0, old.dtype), self.lanes)
        shift = finite(e, row_max)
        with e.loop(self.columns, unroll=2) as column:
            weight = power(e, e.load(self.tiles[0], column * self.band + place), shift)
            e.store(self.tiles[0], column * self.band + place, weight)
            e.assign([total], [e.apply(Fn.ADD, total, weight)])
        rescale = power(e, finite(e, old), shift)
        earlier = e.apply(Fn.MUL, e.load(self.totals, slot), rescale)
        whole = e.apply(Fn.ADD, earlier, total)
        if self.problem.op.averages:
            rescale = e.apply(Fn.MUL, earlier, self._normalise(place, self.problem.divisor(e, whole)))
        e.store(self.rescales, place, rescale)
        e.store(self.totals, slot, whole)
        e.store(self.row_maxima, slot, row_max)

    def _normalise(self, place: Index, divisor: Operand) -> Operand:
        """Divide the weights, and return the reciprocal. Denormals would slow the product down, and are flushed."""
        e, tile = self.e, self.tiles[0]
        reciprocal, least = (
            e.apply(Fn.DIV, 1, divisor),
            e.apply(Fn.MUL, divisor, float(np.finfo(tile.dtype.numpy).tiny)),
        )
        with e.loop(self.columns, unroll=4) as column:
            weight = e.load(tile, column * self.band + place)
            kept = e.apply(Fn.SELECT, e.apply(Fn.LT, weight, least), 0, weight)
            e.store(tile, column * self.band + place, e.apply(Fn.MUL, kept, reciprocal))
        return reciprocal

    def _multiply_values(self, band: Index, values: Sequence[Callable[[Index, Index], Operand]]) -> None:
        e = self.e

        def add(sums: Buffer, first_line: Index, line: Index, place: Index, total: Operand) -> None:
            offset = (first_line + line) * self.band + place
            if self.problem.op.is_softmax:
                e.store(
                    sums, offset, e.apply(Fn.MULTIPLY_ADD, e.load(sums, offset), e.load(self.rescales, place), total)
                )
            else:
                e.store(sums, offset, e.apply(Fn.ADD, e.load(sums, offset), total))

        def turned(read: Callable[[Index, Index], Operand], place: Index, column: Index) -> Operand:
            return read(column, place)

        for (_, width), read, sums, tile in zip(
            self.problem.shape.values, values, self.accumulators, self.tiles, strict=False
        ):
            write = functools.partial(add, sums, band * self._padded(width))
            self._multiply((width, self.columns), functools.partial(turned, read), (tile, ix.ZERO), write)

    def _is_unsure(self) -> Operand:
        e, rows = self.e, (self.problem.shape.rows - self.top).at_most(self.bands * self.band)
        return self._any(rows, lambda row: is_low(e, e.load(self.row_maxima, self._slot(row))))

    def _slot(self, row: Index) -> Index:
        """Return the slot of a row that is counted from the top, which is the reverse of `_row`."""
        rows, lanes = self.problem.shape.rows, self.lanes
        if rows < lanes or not rows % lanes:
            return row
        moved_back = (self.top + row // lanes * lanes - (rows - lanes)).at_least(0).at_most(lanes - 1)
        return (row + moved_back).at_most(self.bands * self.band - 1)

    def _finish(self) -> None:
        e, problem = self.e, self.problem
        if problem.op.is_softmax:
            with e.loop((problem.shape.rows - self.top).at_most(self.bands * self.band)) as row:
                row_max, total = (e.load(array, self._slot(row)) for array in (self.row_maxima, self.totals))
                problem.store_statistics(e, (self.batch, self.part, self.top + row), row_max, total)
        with e.loop(self.bands, unroll=1) as band:
            for output, sums in zip(problem.weighted_values, self.accumulators, strict=True):
                self._store(output, sums, band)

    def _store(self, output: Value, sums: Buffer, band: Index) -> None:
        e, width = self.e, output.shape[3]

        def read(line: Index, place: Index) -> Operand:
            return e.load(sums, (band * self._padded(width) + line) * self.band + place)

        def write(line: Index, place: Index, total: Operand) -> None:
            slot = band * self.band + place
            row = self._row(slot)
            # A vector that was moved back holds rows of another, which may have visited other blocks.
            with e.when(e.less(self.top + slot // self.lanes * self.lanes - row, 1)):
                self.problem.store(e, output, (self.batch, self.part, row, line), total)

        copy_turned(e, (width, self.band), sums.dtype, read, write)
