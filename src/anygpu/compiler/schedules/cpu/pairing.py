"""This module sees a product of narrow integers as one of half as many terms, each a pair of 16-bit halves."""

from dataclasses import dataclass

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.schedules.common.contraction import Contraction, MatrixView
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index
from anygpu.ir.kernel.nodes import Operand


@dataclass(frozen=True, slots=True)
class _Pairs(MatrixView):
    """An element holds two neighbouring terms, which are in a row of the left operand and a column of the right."""

    is_left: bool

    def read(self, e: Emitter, batch: Index, row: Index, column: Index) -> Operand:
        pair = column if self.is_left else row

        def terms(k: Index) -> Operand:
            place = (row, k) if self.is_left else (k, column)
            return e.convert(MatrixView.element(self, e, batch, *place), self.dtype)

        if pair.lanes > 1 and (first := pair.without_lane()) is not None:
            lanes = pair.lanes
            both = [e.widen(terms(2 * first + start + ix.lane_numbers(lanes)), lanes) for start in (0, lanes)]
            low, high = (e.shuffle(both, range(parity, 2 * lanes, 2)) for parity in (0, 1))
            return _joined(e, low, high)
        return _joined(e, terms(2 * pair), terms(2 * pair + 1))

    def element(self, e: Emitter, batch: Index, row: Index, column: Index) -> Operand:
        """Return the first of a pair."""
        return MatrixView.element(self, e, batch, *((row, 2 * column) if self.is_left else (2 * row, column)))

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def row_run(self) -> int:
        return self.dry.run(self._axes(self.folds[1])) // (1 if self.is_left else 2)

    @property
    def column_run(self) -> int:
        return self.dry.run(self._axes(self.folds[2])) // (2 if self.is_left else 1)


@dataclass(frozen=True, slots=True)
class PairedContraction(Contraction):
    """Each of its `k` terms stands for two."""

    @property
    def share_of_terms(self) -> float:
        return 2


def paired(product: Contraction, costs: CostModel) -> Contraction:
    """Return a product in pairs if its operands fit their halves, and its terms come in even runs. Else return it."""
    left, right = product.left, product.right
    fits = all(
        x.value.dtype.is_integer and (x.value.dtype.bits < 16 or x.value.dtype is DType.I16) for x in (left, right)
    )
    is_even = left.column_run % 2 == right.row_run % 2 == 0
    if not (
        costs.target.multiplies_pairs
        and type(product) is Contraction
        and product.shape.dtype is DType.I32
        and fits
        and is_even
    ):
        return product
    left, right = (_Pairs(x.value, x.labels, x.folds, x.dry, x.dtype, x is left) for x in (left, right))
    return PairedContraction(product.group, product.shape._replace(k=product.shape.k // 2), left, right, product.result)


def _joined(e: Emitter, low: Operand, high: Operand) -> Operand:
    return e.apply(Fn.OR, e.apply(Fn.AND, low, 0xFFFF), e.apply(Fn.SHIFT_LEFT, high, 16))
