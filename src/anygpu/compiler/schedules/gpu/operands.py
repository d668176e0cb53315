"""A product's operands, as the tiles load them."""

import math

from anygpu.compiler.schedules.common.contraction import Matrix
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.gpu.choices import ACCESS_BITS, MOST_LANES, aligned_lanes
from anygpu.compiler.schedules.gpu.tiles.staging import Source
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel.index import Index


def lanes_of(matrix: Matrix, staged: DType) -> int:
    """How many of its elements come in one load."""
    most = min(ACCESS_BITS // staged.bits, MOST_LANES)
    shape, axis = (matrix.batches, matrix.rows, matrix.columns), 1 if matrix.runs_down else 2
    most = math.gcd(most, matrix.row_run if matrix.runs_down else matrix.column_run)
    return aligned_lanes(matrix.dry, shape, axis, most, lambda e, at: e.read(matrix.value, matrix.position(*at)))


def source_of(matrix: Matrix, batch: Index, lanes: int, *, k_is_row: bool) -> Source:
    def read(e: Emitter, place: Index, k: Index) -> Operand:
        return e.read(matrix.value, matrix.position(batch, *((k, place) if k_is_row else (place, k))))

    side, length = (matrix.columns, matrix.rows) if k_is_row else (matrix.rows, matrix.columns)
    return Source(read, side, length, matrix.runs_down == k_is_row, lanes)
