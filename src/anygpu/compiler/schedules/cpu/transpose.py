"""This module transposes a square of vectors in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from anygpu.compiler.cost.cpu import LOOPED_SHUFFLE_LANES
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel.index import Index
from anygpu.ir.kernel.nodes import Operand, Var


def transposed(e: Emitter, rows: Sequence[Var]) -> list[Var]:
    """Return the columns of a square of vectors. Each round of shuffles moves one bit from lane to row."""
    lanes, rounds = len(rows), len(rows).bit_length() - 1

    def shuffled(vectors: Sequence[Var]) -> list[Var]:
        pairs = [vectors[i : i + 2] for i in range(0, lanes, 2)]
        return [e.shuffle(pair, range(parity, 2 * lanes, 2)) for parity in (0, 1) for pair in pairs]

    if lanes < LOOPED_SHUFFLE_LANES:
        return functools.reduce(lambda vectors, _: shuffled(vectors), range(rounds), list(rows))
    vectors = [e.variable(row) for row in rows]
    with e.loop(rounds, unroll=1):
        e.assign(vectors, shuffled(vectors))
    return vectors


def copy_turned(
    e: Emitter,
    shape: tuple[int, int],
    dtype: DType,
    read: Callable[[Index, Index], Operand],
    write: Callable[[Index, Index, Operand], None],
) -> None:
    """Copy a matrix, reading vectors along its rows and writing vectors down its columns."""
    lanes = min(e.costs.target.vector_lanes, 1 << (min(shape).bit_length() - 1))
    down, across = (Strips(n, n, lanes) for n in shape)
    square, lane = e.private_array(dtype, lanes * lanes), down.lane
    with e.loop(down.count, unroll=1) as i, e.loop(across.count, unroll=1) as j:
        top, left = down.start(i), across.start(j)
        with e.loop(lanes) as row:
            e.store(square, row * lanes + lane, read(top + row, left + lane))
        for column, vector in enumerate(transposed(e, [e.load(square, lane + row * lanes) for row in range(lanes)])):
            e.store(square, lane + column * lanes, vector)
        with e.loop(lanes) as number:
            write(top + lane, left + number, e.load(square, number * lanes + lane))
