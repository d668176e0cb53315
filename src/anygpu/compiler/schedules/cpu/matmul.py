"""In the CPU's matmul, each work-item packs its operands into cache and keeps a tile of accumulators in registers."""

import functools
import math
from collections.abc import Iterable, Sequence

from anygpu.compiler.cost.cpu import MOST_UNROLLED_READS, STREAMS
from anygpu.compiler.cost.cpu_matmul import CpuGemm, CpuGemmConfig
from anygpu.compiler.cost.launches import rank
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.work import Work
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.bounded import any_contraction_of
from anygpu.compiler.schedules.common.contraction import Contraction, GemmSchedule, multiply_add
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.records import only_if, smaller
from anygpu.compiler.schedules.cpu.reduce import CpuReduce
from anygpu.compiler.schedules.cpu.transpose import transposed
from anygpu.compiler.schedules.cpu.words import WordContraction, in_words
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import TRUE, literal
from anygpu.ir.kernel.index import Index, unflatten
from anygpu.ir.kernel.nodes import Buffer, Operand


class CpuGemmSchedule(GemmSchedule[CpuGemmConfig]):
    reduce = CpuReduce

    def __init__(self, group: Group, costs: CostModel) -> None:
        product = any_contraction_of(group, costs)
        shape, right = product.shape, product.right
        lanes = max(1, costs.target.vector_lanes * 4 // max(shape.dtype.nbytes, 4))
        column_run = min(product.result.column_run, shape.n if right.runs_down else right.column_run)
        n = Strips.covering(shape.n, column_run, lanes)
        product = in_words(product, n.lanes, costs.target)
        super().__init__(product, costs)
        shape, left, right = product.shape, product.left, product.right
        m = (
            Strips.covering(shape.m, left.row_run if shape.m == left.rows else shape.m, lanes)
            if left.runs_down
            else Strips(shape.m, shape.m, 1)
        )
        k_runs = [] if left.runs_down or left.is_plain else [left.column_run]
        k_runs += [right.row_run] if right.runs_down else []
        k = Strips.covering(shape.k, min(k_runs), lanes) if k_runs else Strips(shape.k, shape.k, 1)
        counted = shape._replace(m=m.count * m.lanes, n=n.count, k=k.count * k.lanes)
        self._strips, self._gemm = (m, n, k), CpuGemm(counted, n.lanes, m.lanes, right.runs_down, product.memory_bytes)

    def configs(self) -> Iterable[CpuGemmConfig]:
        return self._gemm.configs(self.costs)

    def shortlist(self) -> Sequence[CpuGemmConfig]:
        return _shortlist(self._gemm, self.costs)

    def work(self, config: CpuGemmConfig) -> Sequence[Work]:
        return self._gemm.work(config, self.costs)

    def parts(self, config: CpuGemmConfig) -> int:
        return ceil_div(_blocks_of_k(self._strips[2], config)[1], config.k_blocks)

    def build(self, config: CpuGemmConfig) -> list[Task]:
        product = self.split(self.parts(config))
        matmul = _PackedMatmul(product, config, self._strips, self.costs, is_streamed=self._gemm.is_streamed)
        return [product.task(matmul.emit(), self.work(config)[0])]


@functools.lru_cache(maxsize=256)
def _shortlist(gemm: CpuGemm, costs: CostModel) -> list[CpuGemmConfig]:
    return sorted(gemm.configs(costs), key=lambda config: rank(gemm.work(config, costs), costs))[:48]


def _blocks_of_k(k: Strips, config: CpuGemmConfig) -> tuple[int, int]:
    """Return the vectors in a block of terms, and the number of blocks in all the parts together."""
    strips = ceil_div(k.count, config.k_blocks * config.split_k)
    return strips, ceil_div(k.count, strips)


class _PackedMatmul:
    """For each block of k, this packs the right side into panels, and then packs and multiplies each band of rows.

    Edges need no masks: the last band is moved back to fit, and other rows and vectors beyond the last repeat it.
    """

    def __init__(
        self,
        product: Contraction,
        tile: CpuGemmConfig,
        strips: tuple[Strips, ...],
        costs: CostModel,
        *,
        is_streamed: bool,
    ) -> None:
        self.tile, self.is_streamed = tile, is_streamed
        self.m, self.n, self.k = m, n, k = strips
        self.band = math.lcm(tile.rows, m.lanes)
        self.panel_width = tile.vectors * n.lanes
        self.all_bands, all_panels = ceil_div(m.count * m.lanes, self.band), ceil_div(n.count, tile.vectors)
        self.block_strips, self.all_blocks = _blocks_of_k(k, tile)
        self.blocks = min(tile.k_blocks, self.all_blocks)  # in each part
        parts = ceil_div(self.all_blocks, self.blocks)
        grid = (parts, product.shape.batch, ceil_div(all_panels, tile.panels), ceil_div(self.all_bands, tile.bands))
        self.e = e = Emitter(product.group, costs, math.prod(grid))
        rest, self.first_band, self.bands = e.cut(e.group, tile.bands, self.all_bands)
        rest, first_panel, self.panels = e.cut(rest, tile.panels, all_panels)
        self.part, self.batch = unflatten(e.symbol(e.value_of(rest), 0, math.prod(grid[:2]) - 1), grid[:2])
        self.product = product.within(e, self.batch)
        self.extent = self.product.extent
        self.first_vector = first_panel * tile.vectors
        # A block's first vector may overlap the block before it.
        self.margin = k.lanes if k.overlaps and (self.all_blocks > 1 or self.extent) else 0
        depth = self.block_strips * k.lanes + self.margin
        # Pitches of an odd number of cache lines keep rows from evicting one another.
        self.panel_pitch = depth * self.panel_width + n.lanes
        self.left_pitches = (1, self.band) if m.lanes > 1 else ((ceil_div(depth, 16) | 1) * 16, 1)
        dtype = product.shape.dtype
        self.left = e.private_array(dtype, self.band * (depth if m.lanes > 1 else self.left_pitches[0]))
        self.right = e.private_array(dtype, tile.panels * self.panel_pitch)
        # These hold a band's sums over one block of terms, and those of every band over the blocks so far.
        self.sums = e.private_array(dtype, tile.panels * self.band * self.panel_width)
        self.offset = product.offset if isinstance(product, WordContraction) else 0
        self.starts = e.private_array(dtype, tile.panels * self.panel_width) if self.offset else None
        self.earlier = e.private_array(dtype, tile.bands * self.sums.size) if self.blocks > 1 else None

    def emit(self) -> Emitter:
        e, tile, first_band = self.e, self.tile, self.first_band
        blocks = ix.of(self.blocks)
        if self.all_blocks % self.blocks:
            blocks = (self.all_blocks - self.part * self.blocks).at_most(self.blocks)
        end_band = first_band + self.bands
        if self.extent:
            end_band = smaller(
                end_band, self._vectors_up_to(self.extent.end_row, self.m) * self.m.lanes // self.band + 1
            )
            needed = (self._vectors_up_to(self.extent.end_term, self.k) + (self.block_strips - 1)) // self.block_strips
            blocks = smaller(blocks, (needed - self.part * self.blocks).at_least(1))
        with e.loop(blocks) as block:
            self._enter_block(block, first_band)
            self._pack_right()
            if self.starts:
                self._cancel_offset(self.starts)
            with e.loop(end_band - first_band) as band:
                first_row = self._first_row(first_band + band)
                is_needed = self._needs(first_row, self.band)
                if not self.product.left.is_plain:
                    with e.when(is_needed):
                        self._pack_left(first_row)
                depth = only_if(e, is_needed, self.depth) if self.extent else self.depth
                with e.loop(self.panels) as panel:
                    if self.blocks > 1 and self.is_streamed and not self.extent:
                        self._prefetch_right(band, panel)
                    with e.loop(self.band // tile.rows) as part:
                        self._multiply(first_row, part * tile.rows, panel, depth)
                if self.earlier:
                    self._add_earlier(self.earlier, band, block)
                with e.when(e.is_zero(block - (blocks - 1))):
                    self._store(first_row)
        return e

    def _first_row(self, band: Index) -> Index:
        """Return where a band starts. The last is moved back to fit if it can be, and then no row needs a clamp."""
        m, vectors = self.m, self.band // self.m.lanes
        if self.extent or m.count < vectors:
            return band * self.band
        return (band * vectors).at_most(m.count - vectors) * m.lanes

    def _below(self, index: Index, end: int) -> Index:
        """Return an index that is known to be in `range(end)`. One that seemed to pass that would need more work."""
        return index if index.high < end else self.e.symbol(self.e.value_of(index), 0, end - 1)

    @staticmethod
    def _vectors_up_to(end: Index, strips: Strips) -> Index:
        return (end + (strips.lanes - 1)) // strips.lanes

    def _needs(self, first_row: Index, rows: int) -> Operand:
        """Return whether any of these rows of the work-item's columns is needed. A last vector may start earlier."""
        if not self.extent:
            return TRUE
        end_column, slack = (self.first_vector + self.tile.panels * self.tile.vectors) * self.n.lanes, self.m.lanes - 1
        return self.extent.needs(self.e, first_row - slack, rows + slack, end_column)

    def _enter_block(self, block: Index, first_band: Index) -> None:
        first, end = ix.ZERO, ix.of(self.k.count)
        if self.all_blocks > 1:
            _, first, count = self.e.cut(self.part * self.blocks + block, self.block_strips, self.k.count)
            end = self.e.symbol(self.e.value_of(first + count), 1, self.k.count)
        if self.extent:
            first += (self.extent.first_term // self.k.lanes - first).at_least(0)
            count = (smaller(end, self._vectors_up_to(self.extent.end_term, self.k)) - first).at_least(0)
            is_needed = self._needs(first_band * self.band, self.tile.bands * self.band)
            first = self.e.symbol(self.e.value_of(first.at_most(self.k.count - 1)), 0, self.k.count - 1)
            end = (first + only_if(self.e, is_needed, count.at_most(self.block_strips))).at_most(self.k.count)
        self.first_strip, self.end_strip, self.first_k = first, end, self.k.covered(first)
        self.depth = self.k.covered(end) - self.first_k

    def _row(self, number: Index) -> Index:
        return self.m.start(number // self.m.lanes) + number % self.m.lanes

    def _slot(self, k: Index) -> Index:
        return k - self.first_k + self.margin

    def _k(self, step: Index) -> Index:
        return self._below(self.first_k + step, self.k.size)

    def _pack_left(self, first_row: Index) -> None:
        e, matrix, m, k = self.e, self.product.left, self.m, self.k
        if m.lanes > 1:
            with e.loop(self.depth) as step, e.loop(self.band // m.lanes, unroll=True) as number:
                element = matrix.read(e, self.batch, m.start(first_row // m.lanes + number) + m.lane, self._k(step))
                e.store(self.left, (step + self.margin) * self.band + number * m.lanes + m.lane, element)
            return
        # In a window of few channels, finding each tap takes longer than reading it.
        unroll = self.all_blocks == 1 and not self.extent and k.count <= MOST_UNROLLED_READS
        with e.loop(self.band) as row:
            for column in k.walk(e, self.first_strip, self.end_strip, unroll=unroll):
                element = matrix.read(e, self.batch, self._row(first_row + row), column + k.lane)
                e.store(self.left, row * self.left_pitches[0] + self._slot(column) + k.lane, element)

    def _pack_right(self) -> None:
        e, matrix, n, k = self.e, self.product.right, self.n, self.k

        def start(panel: Index, vector: Index) -> Index:
            number = self.first_vector + panel * self.tile.vectors + vector
            return n.start(number if n.count % self.tile.vectors else self._below(number, n.count))

        def place(panel: Index, vector: Index, slot: Index) -> Index:
            return panel * self.panel_pitch + slot * self.panel_width + vector * n.lanes + n.lane

        if not (matrix.runs_down and k.lanes == n.lanes > 1):
            streams = STREAMS if self.is_streamed else 1
            with e.loop(self.depth, step=streams) as first, e.loop(self.panels) as panel:
                count = (self.depth - first).at_most(streams) if streams > 1 else 1
                with e.loop(count) as stream, e.loop(self.tile.vectors) as vector:
                    step = first + stream
                    element = matrix.read(e, self.batch, self._k(step), start(panel, vector) + n.lane)
                    e.store(self.right, place(panel, vector, step + self.margin), element)
            return
        square = e.private_array(self.right.dtype, n.lanes * n.lanes)
        with e.loop(self.panels) as panel, e.loop(self.tile.vectors, unroll=1) as vector:
            for row in k.walk(e, self.first_strip, self.end_strip):
                with e.loop(n.lanes) as column:
                    element = matrix.read(e, self.batch, row + k.lane, start(panel, vector) + column)
                    e.store(square, column * n.lanes + k.lane, element)
                columns = [e.load(square, k.lane + column * n.lanes) for column in range(n.lanes)]
                for below, turned in enumerate(transposed(e, columns)):
                    e.store(self.right, place(panel, vector, self._slot(row) + below), turned)

    def _cancel_offset(self, starts: Buffer) -> None:
        """Work out where each column's sums must start, since the left operand's words are off by a constant."""
        e, n, vectors = self.e, self.n, self.tile.vectors
        with e.loop(self.panels) as panel:
            totals = [e.variable(literal(0, starts.dtype), n.lanes) for _ in range(vectors)]
            with e.loop(self.depth + self.margin, self.margin) as step:
                for total, vector in zip(totals, self._right_vectors(panel, step), strict=True):
                    e.assign([total], [self._multiply_add(literal(self.offset, starts.dtype), vector, total)])
            for j, total in enumerate(totals):
                e.store(starts, panel * self.panel_width + j * n.lanes + n.lane, e.apply(Fn.NEG, total))

    def _right_vectors(self, panel: Index, slot: Index) -> list[Operand]:
        first = panel * self.panel_pitch + slot * self.panel_width + self.n.lane
        return [self.e.load(self.right, first + j * self.n.lanes) for j in range(self.tile.vectors)]

    def _prefetch_right(self, band: Index, panel: Index) -> None:
        """Fetch a band's share of the panel's next block, which then arrives while this one is multiplied."""
        e, matrix, n, vectors = self.e, self.product.right, self.n, self.tile.vectors
        strips = ceil_div(self.block_strips * self.k.lanes, n.lanes)
        share = ceil_div(strips * n.lanes * vectors, self.tile.bands)
        with e.loop(share) as step:
            number = band * share + step
            if matrix.runs_down:
                column, term = number // strips, number % strips * n.lanes
            else:
                column, term = number % vectors * n.lanes, number // vectors
            k = (self.first_k + self.depth + term).at_most(self.k.size - 1)
            first_column = n.start(self.first_vector + panel * vectors)
            with e.prefetching():
                matrix.element(e, self.batch, k, (first_column + column).at_most(n.size - 1))

    def _left_element(self, first_row: Index, row: Index, slot: Index) -> Operand:
        """Return an element of the left operand.

        Rows that lie ready in memory are not packed, since multiplies hide the wait.
        """
        if self.product.left.is_plain:
            return self.product.left.read(self.e, self.batch, self._row(first_row + row), self._k(slot - self.margin))
        return self.e.load(self.left, row * self.left_pitches[0] + slot * self.left_pitches[1])

    def _multiply(self, first_row: Index, row: Index, panel: Index, depth: Index) -> None:
        e, tile, n = self.e, self.tile, self.n
        cells = [(i, j) for i in range(tile.rows) for j in range(tile.vectors)]
        starts = [
            e.load(self.starts, panel * self.panel_width + j * n.lanes + n.lane)
            if self.starts
            else literal(0, self.sums.dtype)
            for j in range(tile.vectors)
        ]
        accumulators = [e.variable(starts[j], n.lanes) for _, j in cells]
        with e.loop(depth + self.margin, self.margin) as step:
            right = self._right_vectors(panel, step)
            for i in range(tile.rows):
                left = self._left_element(first_row, row + i, step)
                for total, vector in zip(accumulators[i * tile.vectors :], right, strict=False):
                    e.assign([total], [self._multiply_add(left, vector, total)])
        for total, (i, j) in zip(accumulators, cells, strict=True):
            e.store(self.sums, self._sum_at(panel, row + i, ix.of(j)), total)

    def _multiply_add(self, a: Operand, b: Operand, total: Operand) -> Operand:
        if isinstance(self.product, WordContraction):
            return self.product.multiply_add(self.e, a, b, total)
        return multiply_add(self.e, a, b, total)

    def _add_earlier(self, earlier: Buffer, band: Index, block: Index) -> None:
        """Add a band's sums from the blocks before. A loop of its own builds quicker than a copy for each register."""
        e, lanes = self.e, self.n.lanes
        with e.loop(self.panels * (self.band * self.tile.vectors)) as vector:
            place = vector * lanes + self.n.lane
            total = e.variable(e.load(self.sums, place))
            with e.when(e.less(0 - block, 0)):
                e.assign([total], [e.apply(Fn.ADD, total, e.load(earlier, band * self.sums.size + place))])
            e.store(earlier, band * self.sums.size + place, total)
            e.store(self.sums, place, total)

    def _sum_at(self, panel: Index, row: Index, vector: Index) -> Index:
        """Return the place of a vector of sums. Those of one panel lie together."""
        return (panel * self.band + row) * self.panel_width + vector * self.n.lanes + self.n.lane

    def _store(self, first_row: Index) -> None:
        e, m, n = self.e, self.m, self.n
        rows = (m.count * m.lanes - first_row).at_most(self.band)
        vectors = self.panels * self.tile.vectors
        if n.count % self.tile.vectors:
            vectors = smaller(vectors, n.count - self.first_vector)
        with e.loop(rows) as row, e.loop(vectors) as vector:
            panel, within = vector // self.tile.vectors, vector % self.tile.vectors
            total = e.load(self.sums, self._sum_at(panel, row, within))
            place, column = (
                self._row(first_row + row),
                n.start(self._below(self.first_vector + vector, n.count)) + n.lane,
            )
            with e.when(e.less(place - self.extent.end_row, 0) if self.extent else TRUE):
                self.product.store(e, self.part, self.batch, place, column, total)
