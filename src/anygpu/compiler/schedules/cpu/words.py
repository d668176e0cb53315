"""This module sees a product of narrow numbers as one of fewer terms, each a word that holds two or four of them.

A CPU multiplies two such words and adds up the products in one instruction.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.compiler.schedules.common.contraction import Contraction, MatrixView
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index
from anygpu.ir.kernel.nodes import Operand
from anygpu.ir.target import Target

_SIGN_BITS = int.from_bytes(b"\x80" * 4, signed=True)
# The instructions for bytes and for bf16 are spelt only for vectors of this many words.
_WIDEST = 16


@dataclass(frozen=True, slots=True)
class _Words(MatrixView):
    """An element holds neighbouring terms, which are in a row of the left operand and a column of the right."""

    is_left: bool
    term: DType

    @property
    def flips(self) -> int:
        """These bits are inverted, since the instruction for bytes takes one signed operand and one unsigned."""
        return _SIGN_BITS if self.is_left and self.count == 4 else 0

    @property
    def count(self) -> int:
        return 32 // self.term.bits

    def read(self, e: Emitter, batch: Index, row: Index, column: Index) -> Operand:
        word, count = column if self.is_left else row, self.count

        def terms(k: Index) -> Operand:
            place = (row, k) if self.is_left else (k, column)
            return e.bitcast(e.convert(MatrixView.element(self, e, batch, *place), self.term), self.term.unsigned)

        bits: Operand
        if word.lanes > 1 and (first := word.without_lane()) is not None:
            lanes = max(word.lanes, count)
            starts = range(0, count * word.lanes, lanes)
            runs = [e.widen(terms(count * first + start + ix.lane_numbers(lanes)), lanes) for start in starts]
            parts = [e.widen(e.bitcast(run, DType.I32), lanes // count) for run in runs]
            bits = e.vector(parts) if lanes == count else e.shuffle(parts, range(word.lanes))
        else:
            bits = e.convert(terms(count * word), DType.I32)
            for number in range(1, count):
                term = e.convert(terms(count * word + number), DType.I32)
                bits = e.apply(Fn.OR, bits, e.apply(Fn.SHIFT_LEFT, term, number * self.term.bits))
        return e.bitcast(e.apply(Fn.XOR, bits, self.flips) if self.flips else bits, self.dtype)

    def element(self, e: Emitter, batch: Index, row: Index, column: Index) -> Operand:
        """Return the first of a word's terms."""
        place = (row, self.count * column) if self.is_left else (self.count * row, column)
        return MatrixView.element(self, e, batch, *place)

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def row_run(self) -> int:
        return self.dry.run(self._axes(self.folds[1])) // (1 if self.is_left else self.count)

    @property
    def column_run(self) -> int:
        return self.dry.run(self._axes(self.folds[2])) // (self.count if self.is_left else 1)


@dataclass(frozen=True, slots=True)
class WordContraction(Contraction):
    """Each of its `k` terms is a word."""

    left: _Words
    right: _Words

    @property
    def share_of_terms(self) -> float:
        return self.right.count

    @property
    def offset(self) -> int:
        """This is the word that stands for zeros in the left operand. Its product must be taken off every sum."""
        return self.left.flips

    def multiply_add(self, e: Emitter, a: Operand, b: Operand, total: Operand) -> Operand:
        if self.right.term is DType.I16:
            return e.apply(Fn.DOT_I16, a, b, total)
        if self.right.term is DType.BF16:
            return e.apply(Fn.DOT_BF16, a, b, total)
        return e.apply(Fn.DOT_BYTES, *((a, b) if self.right.term is DType.I8 else (b, a)), total)


def in_words(product: Contraction, lanes: int, target: Target) -> Contraction:
    """Return a product in words, if its operands fit and its terms come in whole words. Else return it.

    Its sums are kept in vectors of `lanes`.
    """
    if type(product) is not Contraction:
        return product
    left, right = product.left, product.right
    for term in _term_types(product, lanes, target):
        count = 32 // term.bits
        if left.column_run % count == right.row_run % count == 0:
            both = (_Words(x.value, x.labels, x.folds, x.dry, x.dtype, x is left, term) for x in (left, right))
            shape = product.shape._replace(k=product.shape.k // count)
            return WordContraction(product.group, shape, next(both), next(both), product.result)
    return product


def _term_types(product: Contraction, lanes: int, target: Target) -> Iterator[DType]:
    """Yield the types in which the target could take the terms, the narrowest first."""
    dtype, sums = product.left.value.dtype, product.shape.dtype
    if target.multiplies_bfloats and lanes == _WIDEST and (dtype, sums) == (DType.BF16, DType.F32):
        yield dtype
    if target.multiplies_bytes and lanes == _WIDEST and dtype in (DType.I8, DType.U8) and sums is DType.I32:
        yield dtype
    fits_halves = dtype is DType.I16 or (dtype.is_integer and dtype.bits < 16)
    if target.multiplies_pairs and fits_halves and sums is DType.I32:
        yield DType.I16
