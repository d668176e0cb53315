"""This is the GPU's one kernel of flash attention, on register tiles, with the paper's online softmax.

A work-group keeps its rows' left operands in local memory, and their accumulators in registers, while the columns'
operands stream past. Each is fetched while the one before it is multiplied. Where the matrix unit says which work-item
holds which score, the scores stay in registers from one product to the next. Elsewhere each change of layout goes
through an area of local memory, and that is the only difference.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.work import Work
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.schedules.common.contraction import MatrixView
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.flash import FlashProblem, Wanted, finite, is_low, power
from anygpu.compiler.schedules.common.schedule import Schedule
from anygpu.compiler.schedules.gpu.flash.configs import FlashConfig, FlashTiles, Product, flash_tiles
from anygpu.compiler.schedules.gpu.operands import lanes_of, source_of
from anygpu.compiler.schedules.gpu.tiles.accumulator import Accumulator
from anygpu.compiler.schedules.gpu.tiles.loading import Corner, Loader, Prefetch
from anygpu.compiler.schedules.gpu.tiles.register_tile import RegisterTile, layout_by_teams
from anygpu.compiler.schedules.gpu.tiles.scratch import Hazards, Scratch
from anygpu.compiler.schedules.gpu.tiles.staging import WORDS_AT_ONCE, StagedBlock
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph.nodes import Value
from anygpu.ir.graph.ops import FLASH_BLOCK
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.builder import TRUE, literal
from anygpu.ir.kernel.index import Index, unflatten
from anygpu.ir.kernel.nodes import Operand


class GpuFlash(Schedule[FlashConfig]):
    def __init__(self, group: Group, costs: CostModel) -> None:
        self._flash, self._costs = FlashProblem(group, costs), costs
        self._tiles, self.problem = flash_tiles(self._flash.shape, costs), f"flash {self._flash.shape}"

    def configs(self) -> Sequence[FlashConfig]:
        return list(self._tiles)

    def shortlist(self) -> Sequence[FlashConfig]:
        return [config for config, tiles in self._tiles.items() if not tiles.is_crowded(self._costs)] or self.configs()

    def work(self, config: FlashConfig) -> Sequence[Work]:
        return [self._tiles[config].work(self._flash.shape, self._flash.parts)]

    def build(self, config: FlashConfig) -> list[Task]:
        return [self._flash.task(_Kernel(self._flash, self._tiles[config], self._costs).emit(), *self.work(config))]


class _Kernel:
    def __init__(self, problem: FlashProblem, tiles: FlashTiles, costs: CostModel) -> None:
        self.problem, self.tiles, self.areas = problem, tiles, tiles.local_map
        rows, self.columns, items, self.in_registers = tiles.config
        grid = (problem.shape.batch, problem.parts, ceil_div(problem.shape.rows, rows))
        self.e = e = Emitter(problem.group, costs, math.prod(grid), items)
        self.batch, self.part, number = unflatten(e.group, grid)
        self.top = (grid[2] - 1 - number) * rows  # under a causal mask, the longest start first
        self.memory, self.hazards = e.local_array(DType.U32, self.areas.end), Hazards(e)
        self.lefts = [
            self._resident(matrix, product, start)
            for (matrix, _), product, start in zip(
                problem.products, tiles.score_products, self.areas.lefts, strict=True
            )
        ]
        self.count = ceil_div(problem.shape.columns, self.columns)
        keys = zip((keys for _, keys in problem.products), tiles.score_products, strict=True)
        self.prefetches = [
            *(self._prefetch(*each, k_is_row=False) for each in keys),
            *(self._prefetch(*each, k_is_row=True) for each in zip(problem.values, tiles.value_products, strict=True)),
        ]
        self.fetched = e.variable(literal(-1, DType.I32))  # the tile whose operands are on their way
        mma, tile = tiles.score_products[0]
        fragment = mma.fragment_layout(tile) if self.in_registers else None
        self.layout = mma.grid(tile).of(fragment) if fragment else layout_by_teams(rows, self.columns, items)
        self.accumulators = [Accumulator(e, *product) for product in tiles.value_products]
        # All who share a row have its maximum. Each has its own part of its sum, unless the softmax averages.
        self.row_max, self.row_sum = (
            RegisterTile(e, self.layout, [[e.variable(first)] for _ in range(self.layout.held[0])])
            for first in (problem.nothing, literal(0, DType.F32))
        )

    def emit(self) -> Emitter:
        e, problem = self.e, self.problem
        with (
            problem.each_block(e, self.batch, self.part, self._for_its_block, self._is_unsure) as (block, _),
            e.loop(FLASH_BLOCK // self.columns, unroll=1) as number,
        ):
            tile = block * (FLASH_BLOCK // self.columns) + number
            with e.when(e.less(tile, self.count)):
                self._one_tile(tile)
        self._finish()
        return e

    def _one_tile(self, tile: Index) -> None:
        left, rights, arriving = tile * self.columns, self._rights(tile.confined(self.count)), []
        for number, (product, resident) in enumerate(zip(self.tiles.score_products, self.lefts, strict=True)):
            keys = next(rights)
            self._await(resident, keys)
            scores = Accumulator(self.e, *product)
            scores.multiply_add(resident, keys)
            arriving.append(scores.to_layout(self.layout, self._tile_scratch(number)))
        tables, rescale = self._through_body(left, [arrived() for arrived in arriving]), None
        if self.problem.op.is_softmax:
            tables[0], by_row = self._online_softmax(tables[0])
            for accumulator in self.accumulators:
                rescale = accumulator.factors_from(by_row, self._scratch(self.areas.rescales, self.tiles.rescale_pitch))
        operands = [
            accumulator.operand_from(weights, self._tile_scratch(number))
            for number, (accumulator, weights) in enumerate(zip(self.accumulators, tables, strict=False))
        ]
        for accumulator, weights, values in zip(self.accumulators, operands, rights, strict=False):
            self._await(weights, values)
            if rescale:
                accumulator.scale_rows(rescale)
            accumulator.multiply_add(weights, values)

    def _online_softmax(self, scores: RegisterTile) -> tuple[RegisterTile, RegisterTile]:
        """Return the tile's weights, and the factor by which each row's earlier sums are rescaled."""
        e, clamped, exp_less = self.e, functools.partial(finite, self.e), functools.partial(power, self.e)
        tile_max = scores.reduce_rows(Fn.MAX_NUMBER, self._scratch(self.areas.row_maxima))
        new_max = self.row_max.map(Fn.MAX_NUMBER, tile_max)
        shift = new_max.map(clamped)
        rescale = self.row_max.map(clamped).map(exp_less, shift)
        weights = scores.map(exp_less, shift)
        earlier = self.row_sum.map(Fn.MUL, rescale)
        if self.problem.op.averages:
            new_sum = earlier.map(Fn.ADD, weights.reduce_rows(Fn.ADD, self._scratch(self.areas.row_sums)))
            reciprocal = new_sum.map(lambda total: e.apply(Fn.DIV, 1, self.problem.divisor(e, total)))
            rescale, weights = earlier.map(Fn.MUL, reciprocal), weights.map(Fn.MUL, reciprocal)
        else:
            new_sum = earlier.map(Fn.ADD, weights.reduce_own(Fn.ADD))
        self.row_max.assign(new_max)
        self.row_sum.assign(new_sum)
        return weights, rescale

    def _through_body(self, left: Index, products: Sequence[RegisterTile]) -> list[RegisterTile]:
        """Return a tile for each result of the operation's body: scores for a softmax, and else weights."""
        e, problem, shape, like = self.e, self.problem, self.problem.shape, products[0]

        def results_at(row: Index, column: Index, *own: Operand) -> list[Operand]:
            position = self.batch, (self.top + row).confined(shape.rows), (left + column).confined(shape.columns)
            results = e.call(problem.op.body, [*own, *(e.read(each.value, position) for each in problem.tables)])
            exists = e.less(left + column, shape.columns) if shape.columns % self.columns else TRUE
            return [e.apply(Fn.SELECT, exists, x, problem.nothing) for x in results]

        by_place = [
            [results_at(row, column, *(each.table[i][j] for each in products)) for j, column in enumerate(like.columns)]
            for i, row in enumerate(like.rows)
        ]
        numbers = range(len(problem.op.body.results))
        return [like._replace(table=[[each[n] for each in row] for row in by_place]) for n in numbers]

    # Local memory

    def _scratch(self, start: int, pitch: int = 1) -> Scratch | None:
        return None if self.in_registers else Scratch(self.hazards, self.memory, start, pitch)

    def _tile_scratch(self, number: int) -> Scratch | None:
        return None if self.in_registers else self._scratch(self.areas.tiles[number], self.tiles.score_pitch)

    def _await(self, *operands: StagedBlock | RegisterTile) -> None:
        self.hazards.before_reading(*(each.start.constant for each in operands if isinstance(each, StagedBlock)))

    def _loader(self, matrix: MatrixView, product: Product, side: int, *, k_is_row: bool) -> Loader:
        source = source_of(matrix, self.batch, lanes_of(matrix, product.mma.operands), k_is_row=k_is_row)
        return Loader(self.e, source, product.stagings(source.runs_along_k, source.runs_along_k)[side])

    def _resident(self, matrix: MatrixView, product: Product, start: int) -> StagedBlock:
        loader = self._loader(matrix, product, 0, k_is_row=False)
        self.hazards.before_writing(start)
        loader.load((self.top, ix.ZERO), block := StagedBlock(loader.staging, self.memory, ix.of(start)))
        return block

    def _prefetch(self, matrix: MatrixView, product: Product, *, k_is_row: bool) -> Prefetch:
        def corner_of(tile: Index) -> Corner:
            return (ix.ZERO, tile * self.columns) if k_is_row else (tile * self.columns, ix.ZERO)

        return Prefetch(self._loader(matrix, product, 1, k_is_row=k_is_row), self.count, corner_of)

    def _rights(self, tile: Index) -> Iterator[StagedBlock]:
        """Yield the keys and then the values of one tile. Each is staged when it is asked for, and a later one fetched.

        The next tile is guessed to be the usual one. Where a mask skips that, its operands are fetched again.
        """
        e, prefetches, ahead = self.e, self.prefetches, self.tiles.operands_ahead(self.e.costs)
        per_block = FLASH_BLOCK // self.columns
        following = tile + 1 + (tile % per_block + 1) // per_block * per_block * (self.problem.parts - 1)
        following = following.at_most(self.count - 1)
        with e.when(e.apply(Fn.NE, self.fetched, e.convert(e.value_of(tile), DType.I32))):
            for prefetch in prefetches[:ahead]:
                prefetch.fetch(tile)
        e.assign([self.fetched], [e.convert(e.value_of(following), DType.I32)])
        starts = list(itertools.islice(itertools.cycle(self.areas.rights), len(prefetches)))
        # Any other area is written only after a barrier of this tile's own.
        self.hazards.assume_read(starts[-1:])
        for number, (prefetch, start) in enumerate(zip(prefetches, starts, strict=True)):
            self.hazards.before_writing(start)
            prefetch.stage(tile, block := StagedBlock(prefetch.loader.staging, self.memory, ix.of(start)))
            if not e.costs.architecture.fetches_before_barrier:
                self._await(block)
            is_of_next_tile, later = divmod(number + ahead, len(prefetches))
            prefetches[later].fetch(following if is_of_next_tile else tile)
            # Without a pause, AMD's compiler moves those loads down past the products. With one, a gradient spills.
            if len(self.lefts) == 1:
                e.emit(kn.Pause())
            yield block

    # The end of a row

    def _for_its_block(self, holds: Wanted) -> Operand:
        return holds(self.top // FLASH_BLOCK)

    def _is_unsure(self) -> Operand:
        e, vote = self.e, self.areas.vote
        self.hazards.barrier()
        with e.when(e.is_zero(e.item)):
            e.store(self.memory, vote, literal(0, DType.U32))
        e.barrier()
        with e.when(functools.reduce(functools.partial(e.apply, Fn.OR), (is_low(e, x) for x in self.row_max.by_row))):
            e.emit(kn.Atomic(Fn.OR, self.memory, e.linear(vote), literal(1, DType.U32)))
        e.barrier()
        return e.apply(Fn.NE, e.load(self.memory, vote), 0)

    def _finish(self) -> None:
        e, problem, row_sum = self.e, self.problem, self.row_sum
        self.hazards.barrier()
        if problem.op.is_softmax:
            if not problem.op.averages:
                row_sum = row_sum.reduce_rows(Fn.ADD, self._scratch(self.areas.row_sums))
            is_first = e.is_zero(self.layout.column(e.item, 0))
            for row, highest, total in zip(row_sum.rows, self.row_max.by_row, row_sum.by_row, strict=True):
                with e.when(e.all(is_first, e.less(self.top + row, problem.shape.rows))):
                    problem.store_statistics(e, (self.batch, self.part, self.top + row), highest, total)
            e.barrier(orders_global_memory=bool(problem.epilogue))  # which reads them back
        for accumulator, output in zip(self.accumulators, problem.weighted_values, strict=True):
            lanes = math.gcd(WORDS_AT_ONCE, output.shape[3])
            spare = None if self.in_registers else self.memory
            accumulator.store(functools.partial(self._write, output), lanes, spare, self._begin_row)

    def _begin_row(self, row: Index) -> None:
        self.problem.load_row(self.e, (self.batch, self.part, (self.top + row).confined(self.problem.shape.rows)))

    def _write(self, output: Value, row: Index, column: Index, total: Operand) -> None:
        e = self.e
        with e.when(e.all(e.less(self.top + row, output.shape[2]), e.less(column, output.shape[3]))):
            place = (self.top + row).confined(output.shape[2]), column.confined(output.shape[3])
            self.problem.store(e, output, (self.batch, self.part, *place), total)
