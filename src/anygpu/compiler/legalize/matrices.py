"""Loads and stores of matrices, as each work-item's own, where the vendor says who holds which element."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.ir import kernel as kn
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import Arrangement, Buffer, Kernel, Linear, Operand, Role
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index
from anygpu.ir.kernel.rewriter import LocalRewriter
from anygpu.ir.target import Instruction, Target

Places = Sequence[tuple[Index, Index]]


class LaneLayout(NamedTuple):
    """What each of a lane's registers holds.

    For an operand, given its side and its words of k: a place on the side, and a word. For sums: a row and a column.
    """

    operand: Callable[[Index, int, int], Places] | None  # None if the subgroup reads it as one block
    sums: Callable[[Index], Places]


LAYOUTS: dict[Instruction, LaneLayout] = {
    "mma.sync": LaneLayout(
        lambda lane, side, words: [
            (lane // 4 + i, lane % 4 + k) for k in range(0, words, 4) for i in range(0, side, 8)
        ],
        lambda lane: [(lane // 4 + i, lane % 4 * 2 + j) for i in (0, 8) for j in (0, 1)],
    ),
    "wmma": LaneLayout(
        lambda lane, side, words: [(lane % 16, ix.of(k)) for k in range(words)],
        lambda lane: [(lane // 16 + 2 * i, lane % 16) for i in range(8)],
    ),
    # Which half of k a lane takes does not matter, since both operands agree.
    "wmma.gfx12": LaneLayout(
        lambda lane, side, words: [(lane % 16, lane // 16 * (words // 2) + k) for k in range(words // 2)],
        lambda lane: [(lane // 16 * 8 + i, lane % 16) for i in range(8)],
    ),
    "dpas": LaneLayout(None, lambda lane: [(ix.of(i), lane) for i in range(8)]),
}


def by_lanes(kernel: Kernel, target: Target) -> Kernel:
    return _Lanes(target.subgroup_size).rewrite(kernel)


class _Lanes(LocalRewriter):
    def __init__(self, subgroup_size: int) -> None:
        super().__init__()
        self._subgroup_size = subgroup_size

    def statement(self, statement: kn.Statement) -> None:
        if isinstance(statement, kn.MatrixLoad) and (operand := LAYOUTS[statement.matrix.unit.instruction].operand):
            self._load(statement, operand)
        elif isinstance(statement, kn.MatrixStore):
            self._store(statement)
        elif isinstance(statement, kn.MatrixScale):
            self._scale(statement)
        else:
            super().statement(statement)

    def _load(self, load: kn.MatrixLoad, layout: Callable[[Index, int, int], Places]) -> None:
        unit = load.matrix.unit
        side, words = unit.m if load.matrix.role is Role.LEFT else unit.n, unit.k * unit.operands.nbytes // 4
        places = layout(self.item % self._subgroup_size, side, words)
        lines = places if load.arrangement is Arrangement.ALONG_K else [place[::-1] for place in places]
        offsets = [line * load.pitch + word for line, word in lines]
        if offsets == [offsets[0] + number for number in range(len(offsets))]:
            whole = self._words(load.buffer, load.offset, offsets[0], len(offsets))
            loaded = [self.lane(whole, number) for number in range(len(offsets))]
        else:
            loaded = [self._words(load.buffer, load.offset, offset, 1) for offset in offsets]
        self.emit(kn.MatrixOfWords(load.matrix, tuple(loaded)))

    def _store(self, store: kn.MatrixStore) -> None:
        places = LAYOUTS[store.matrix.unit.instruction].sums(self.item % self._subgroup_size)
        for number, (row, column) in enumerate(places):
            word = self.bitcast(self.let(kn.MatrixElement(store.matrix, number), store.matrix.dtype), DType.U32)
            self.emit(kn.Store(store.buffer, self._further(store.offset, row * store.pitch + column), word, 1))

    def _scale(self, scale: kn.MatrixScale) -> None:
        rows = [row for row, _ in LAYOUTS[scale.matrix.unit.instruction].sums(self.item % self._subgroup_size)]
        words = {row: self._words(scale.buffer, scale.offset, row * scale.pitch, 1) for row in dict.fromkeys(rows)}
        self.emit(kn.MatrixMultiplyElements(scale.matrix, tuple(self.bitcast(words[row], DType.F32) for row in rows)))

    def _words(self, buffer: Buffer, corner: Linear, offset: Index, count: int) -> Operand:
        return self.let(kn.Load(buffer, self._further(corner, offset)), DType.U32, count)

    def _further(self, corner: Linear, offset: Index) -> Linear:
        more = self.linear(offset)
        return Linear((*corner.terms, *more.terms), corner.constant + more.constant, corner.dtype)
