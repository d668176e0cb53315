"""Flash attention on register tiles. A work-group keeps its rows' left operands in local memory, and their sums in
registers, while the columns' operands stream past: each is fetched while the one before it is multiplied.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from anygpu.compiler.choices import Choices, ceil_div
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.contraction import Matrix
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.flash import FlashProblem, finite, is_low, larger, power
from anygpu.compiler.schedules.gpu.flash_sizes import FlashTiling, Product, flash_tilings
from anygpu.compiler.schedules.gpu.operands import lanes_of, source_of
from anygpu.compiler.schedules.gpu.tiles.rows import Pieces, RowTeams
from anygpu.compiler.schedules.gpu.tiles.staging import WORDS_AT_ONCE, Block, Feed
from anygpu.compiler.schedules.gpu.tiles.sums import Rows
from anygpu.ir import kernel as kn
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Value
from anygpu.ir.graph.ops import FLASH_BLOCK
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import TRUE, literal
from anygpu.ir.kernel.index import Index, unflatten

_OFFERED = 8


def schedule_flash(group: Group, choices: Choices) -> list[Task]:
    problem = FlashProblem(group, choices)
    tilings = {tiling[:3]: tiling for tiling in flash_tilings(problem.shape, choices)}
    rows, columns, items = choices.pick(f"gpu flash {problem.shape}", list(tilings)[:_OFFERED], list(tilings))
    return [problem.task(_Flash(problem, tilings[rows, columns, items], choices).emit())]


class _Flash:
    def __init__(self, problem: FlashProblem, tiling: FlashTiling, choices: Choices) -> None:
        self.problem, self.tiling, self.rooms = problem, tiling, tiling.rooms
        grid = (problem.shape.batch, problem.parts, ceil_div(problem.shape.rows, tiling.rows))
        self.e = e = Emitter(problem.group, choices, math.prod(grid), tiling.items)
        self.batch, self.part, number = unflatten(e.group, grid)
        self.top = (grid[2] - 1 - number) * tiling.rows  # under a causal mask, the longest start first
        self.memory = e.local_array(DType.U32, self.rooms.end)
        self.teams = RowTeams(e, tiling.rows, tiling.columns)
        self.scratch = Rows(self.memory, self.rooms.peaks, 1)
        self.factors = Rows(self.memory, self.rooms.factors, tiling.factor_pitch)
        self.lefts = [
            self._stage_left(matrix, product, start)
            for (matrix, _), product, start in zip(problem.products, tiling.scoring, self.rooms.lefts, strict=True)
        ]
        self.sums = [multiplier.zeros(e, tile) for multiplier, tile in tiling.mixing]
        # The whole team has its row's peak, and each member its own part of the total.
        self.peak, self.total = e.variable(problem.nothing), e.variable(literal(0, DType.F32))

    def _feed(self, matrix: Matrix, product: Product, side: int, first: Index, *, k_is_row: bool) -> tuple[Feed, Block]:
        """It has started on its way. `first` is the first of the matrix's rows."""
        source = source_of(matrix, self.batch, lanes_of(matrix, product.multiplier.operands), k_is_row=k_is_row)
        staging = product.stagings(source.runs_along_k, source.runs_along_k)[side]
        feed = Feed(self.e, source, staging, ix.ZERO if k_is_row else first)
        feed.fetch(first if k_is_row else ix.ZERO)
        return feed, Block(staging, self.memory, ix.of(self.rooms.right))

    def _stage_left(self, matrix: Matrix, product: Product, start: int) -> Block:
        feed, block = self._feed(matrix, product, 0, self.top, k_is_row=False)
        feed.stage(block := block._replace(start=ix.of(start)))
        return block

    def emit(self) -> Emitter:
        e, problem, columns = self.e, self.problem, self.tiling.columns
        with (
            problem.each_block(e, self.batch, self.part, [self.top // FLASH_BLOCK], self._is_unsure) as (block, _),
            e.loop(FLASH_BLOCK // columns, unroll=1) as number,
        ):
            left = block * FLASH_BLOCK + number * columns
            with e.when(e.less(left, problem.shape.columns)):
                self._one_tile(left)
        self._finish()
        return e

    def _one_tile(self, left: Index) -> None:
        e, problem, tiling = self.e, self.problem, self.tiling
        operands = [
            *((right, product, False) for (_, right), product in zip(problem.products, tiling.scoring, strict=True)),
            *((values, product, True) for values, product in zip(problem.values, tiling.mixing, strict=True)),
        ]
        feeds = (self._feed(matrix, product, 1, left, k_is_row=k_is_row) for matrix, product, k_is_row in operands)
        coming = [next(feeds)]

        def stage_next() -> Block:
            feed, block = coming.pop()
            e.barrier()
            feed.stage(block)
            coming.extend(itertools.islice(feeds, 1))
            return block

        spilt = [Rows(self.memory, start, tiling.score_pitch) for start in self.rooms.tiles[: len(self.lefts)]]
        for (multiplier, tile), resident, rows in zip(tiling.scoring, self.lefts, spilt, strict=True):
            right = stage_next()
            e.barrier()
            scores = multiplier.zeros(e, tile)
            scores.multiply_add(resident, right)
            scores.spill(rows)
        if not self.sums:
            e.barrier()
            self._weights(left, spilt)
            return
        right = stage_next()
        weights = [
            Block(product.stagings(True, True)[0], self.memory, ix.of(start))
            for product, start in zip(tiling.mixing, self.rooms.tiles, strict=False)
        ]
        for pieces, block in zip(self._weights(left, spilt), weights, strict=True):
            self.teams.stage(pieces, block)
        for number, (sums, block) in enumerate(zip(self.sums, weights, strict=True)):
            right = stage_next() if number else right
            e.barrier()
            if problem.op.is_softmax:
                sums.scale(self.factors)
            sums.multiply_add(block, right)

    def _weights(self, left: Index, spilt: Sequence[Rows]) -> list[Pieces]:
        """Afterwards, everyone has read the scores."""
        e, problem, teams, shape = self.e, self.problem, self.teams, self.problem.shape

        def weigh(column: Index, scores: Sequence[Operand]) -> list[Operand]:
            position = self.batch, (self.top + teams.row).confined(shape.rows), (left + column).confined(shape.columns)
            results = e.call(problem.op.body, [*scores, *(e.read(table.value, position) for table in problem.tables)])
            exists = e.less(left + column, shape.columns) if shape.columns % self.tiling.columns else TRUE
            return [e.apply(Fn.SELECT, exists, x, problem.nothing) for x in results]

        results = teams.map(weigh, *map(teams.load, spilt))
        if not problem.op.is_softmax:
            e.barrier()
            return results
        highest = functools.partial(larger, e)
        peak = teams.reduce(highest, teams.fold(highest, self.peak, results[0]), self.scratch)
        shift = finite(e, peak)
        fading = power(e, finite(e, self.peak), shift)
        teams.share(fading, self.factors)
        results = teams.map(lambda _, scores: [power(e, scores[0], shift)], results[0])
        added = teams.fold(functools.partial(e.apply, Fn.ADD), literal(0, DType.F32), results[0])
        e.assign([self.peak, self.total], [peak, e.apply(Fn.MULTIPLY_ADD, self.total, fading, added)])
        return results

    def _is_unsure(self) -> Operand:
        e, vote = self.e, self.rooms.vote
        e.barrier()
        with e.when(e.is_zero(e.item)):
            e.store(self.memory, vote, literal(0, DType.U32))
        e.barrier()
        with e.when(is_low(e, self.peak)):
            e.emit(kn.Atomic(Fn.OR, self.memory, e.linear(vote), literal(1, DType.U32)))
        e.barrier()
        return e.apply(Fn.NE, e.load(self.memory, vote), 0)

    def _finish(self) -> None:
        e, problem, row = self.e, self.problem, self.top + self.teams.row
        e.barrier()
        if problem.op.is_softmax:
            total = self.teams.reduce(functools.partial(e.apply, Fn.ADD), self.total, self.scratch)
            with e.when(e.all(e.is_zero(self.teams.member), e.less(row, problem.shape.rows))):
                problem.store_statistics(e, (self.batch, self.part, row), self.peak, total)
            e.barrier()
        for output, sums in zip(problem.mixed, self.sums, strict=True):
            sums.store(functools.partial(self._write, output), math.gcd(WORDS_AT_ONCE, output.shape[3]), self.memory)

    def _write(self, output: Value, row: Index, column: Index, total: Operand) -> None:
        e = self.e
        with e.when(e.all(e.less(self.top + row, output.shape[2]), e.less(column, output.shape[3]))):
            self.problem.store(e, output, (self.batch, self.part, self.top + row, column), total)
