"""The matmul for matrix units: each subgroup multiplies whole 8 by 8 matrices, out of tiles in local memory."""

import itertools
import math
from typing import NamedTuple

from anygpu.compiler.choices import Choices, MatmulShape, ceil_div
from anygpu.compiler.schedules.common.contraction import Contraction
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.gpu.staging import stage
from anygpu.ir import kernel as kn
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import MATRIX_ORDER, Buffer, Space
from anygpu.ir.kernel.index import unflatten

# Keeps the rows of a tile off a single memory bank, and aligned to 16 bytes.
_PADDING = 4


class UnitTile(NamedTuple):
    """`subgroups_m * subgroups_n` subgroups, each with `rows * columns` matrices of sums, take `depth` terms a time."""

    subgroups_m: int
    subgroups_n: int
    rows: int
    columns: int
    depth: int

    @property
    def height(self) -> int:
        return self.subgroups_m * self.rows * MATRIX_ORDER

    @property
    def width(self) -> int:
        return self.subgroups_n * self.columns * MATRIX_ORDER

    @property
    def left_elements(self) -> int:
        return self.height * (self.depth + _PADDING)

    @property
    def local_elements(self) -> int:
        """The sums leave by the memory that the operands came through."""
        return max(self.left_elements + self.depth * (self.width + _PADDING), self.height * self.width)


def unit_tiles(shape: MatmulShape, choices: Choices) -> list[UnitTile]:
    """The best first, or none if matrix units do not suit. Padded work, loads and idle compute units all cost."""
    subgroups = (
        choices.group_size // choices.target.subgroup_size
        if choices.target.has_matrix_units and choices.target.subgroup_size
        else 0
    )
    if shape.dtype is not DType.F32 or min(shape.m, shape.n, shape.k) < MATRIX_ORDER:
        return []

    def cost(t: UnitTile) -> float:
        groups = shape.batch * ceil_div(shape.m, t.height) * ceil_div(shape.n, t.width)
        per_term = t.rows * t.columns + t.rows + t.columns + (t.height + t.width) / 4 + 32 / t.depth
        return max(groups, choices.compute_units) * ceil_div(shape.k, t.depth) * t.depth * per_term

    tiles = [
        UnitTile(subgroups // across, across, rows, columns, depth)
        for across in (2, 4, 1, 8)
        for rows, columns in itertools.product((2, 4, 1), repeat=2)
        for depth in (16, 8)
        if across <= subgroups
    ]
    # Half of local memory at most, so that two groups fit a compute unit.
    fitting = (t for t in tiles if t.local_elements * shape.dtype.nbytes <= choices.local_bytes // 2)
    return sorted(fitting, key=cost)[:12]


def unit_matmul(product: Contraction, tile: UnitTile, choices: Choices) -> Emitter:
    shape, height, width, depth = product.shape, tile.height, tile.width, tile.depth
    grid = (shape.batch, ceil_div(shape.m, height), ceil_div(shape.n, width))
    e = Emitter(product.group, choices, math.prod(grid))
    batch, tile_row, tile_column = unflatten(e.group, grid)
    top, side = tile_row * height, tile_column * width
    y, x = unflatten(e.item // choices.target.subgroup_size, (tile.subgroups_m, tile.subgroups_n))
    rows = [(y * tile.rows + i) * MATRIX_ORDER for i in range(tile.rows)]
    columns = [(x * tile.columns + j) * MATRIX_ORDER for j in range(tile.columns)]

    left_pitch, right_pitch = depth + _PADDING, width + _PADDING
    left_tile = results = e.local_array(shape.dtype, tile.local_elements)
    right_tile = Buffer(shape.dtype, depth * right_pitch, Space.LOCAL)
    e.emit(kn.Bind(right_tile, left_tile, e.linear(tile.left_elements)))
    sums = {cell: kn.Matrix() for cell in itertools.product(range(tile.rows), range(tile.columns))}
    e.emit(*map(kn.MatrixZero, sums.values()))
    with e.loop(ceil_div(shape.k, depth)) as block:
        stage(e, product.left, left_tile, (batch, top, block * depth), (height, depth), (left_pitch, 1))
        stage(e, product.right, right_tile, (batch, block * depth, side), (depth, width), (right_pitch, 1))
        e.barrier()
        with e.loop(depth, step=MATRIX_ORDER, unroll=True) as k:
            lefts = [kn.MatrixLoad(kn.Matrix(), left_tile, e.linear(i * left_pitch + k), left_pitch) for i in rows]
            rights = [
                kn.MatrixLoad(kn.Matrix(), right_tile, e.linear(k * right_pitch + j), right_pitch) for j in columns
            ]
            e.emit(*lefts, *rights)
            e.emit(*(kn.MatrixMultiplyAdd(total, lefts[i].matrix, rights[j].matrix) for (i, j), total in sums.items()))
        e.barrier()

    # Which work-item holds which element of a matrix is not specified, so the epilogue reads the sums from memory.
    for (i, j), total in sums.items():
        e.emit(kn.MatrixStore(total, results, e.linear(rows[i] * width + columns[j]), width))
    e.barrier()
    with e.spread(height * width) as cell:
        down, across = unflatten(cell, (height, width))
        with e.when(e.all(e.less(top + down, shape.m), e.less(side + across, shape.n))):
            product.store(e, batch, top + down, side + across, e.load(results, cell))
    return e
