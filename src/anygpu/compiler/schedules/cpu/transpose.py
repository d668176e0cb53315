"""Turning a square of vectors in registers."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.kernel import Var


def transposed(e: Emitter, rows: Sequence[Var]) -> list[Var]:
    """The columns of a square of vectors: each round of shuffles moves one bit from lane number to row number."""
    lanes = len(rows)
    vectors = list(rows)
    for _ in range(lanes.bit_length() - 1):
        pairs = [vectors[i : i + 2] for i in range(0, lanes, 2)]
        vectors = [e.shuffle(pair, range(parity, 2 * lanes, 2)) for parity in (0, 1) for pair in pairs]
    return vectors
