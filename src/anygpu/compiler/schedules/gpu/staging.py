"""Brings a block of a matmul's operand into local memory."""

import math

from anygpu.compiler.schedules.common.contraction import Matrix
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import Buffer
from anygpu.ir.kernel.index import Index, unflatten


def stage(
    e: Emitter,
    matrix: Matrix,
    tile: Buffer,
    corner: tuple[Index, Index, Index],
    extent: tuple[int, int],
    pitches: tuple[int, int],
) -> None:
    """The group copies a block of an operand into local memory, with zeros beyond the operand's edges."""
    batch, top, side = corner
    with e.spread(math.prod(extent)) as cell:
        i, j = unflatten(cell, extent[::-1])[::-1] if matrix.runs_down else unflatten(cell, extent)
        row, column = top + i, side + j
        element = matrix.read(e, batch, row.confined(matrix.rows), column.confined(matrix.columns))
        inside = e.all(e.less(row, matrix.rows), e.less(column, matrix.columns))
        e.store(tile, i * pitches[0] + j * pitches[1], e.apply(Fn.SELECT, inside, element, 0))
