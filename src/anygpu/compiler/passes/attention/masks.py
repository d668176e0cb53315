"""Which blocks of a table a mask empties, by arithmetic on each block's lowest and highest values.

That arithmetic is part of the program, so lengths and offsets that are known only at run time count too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from anygpu.compiler.choices import ceil_div
from anygpu.compiler.passes.attention.formulas import Array, Formulas
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Value, ops
from anygpu.ir.graph.builder import GraphBuilder, Operand, identity_of
from anygpu.ir.graph.ops import FLASH_BLOCK, MASKED_SCORE
from anygpu.ir.graph.patterns import constant_scalar

# For each block, or for all. False means "not known to be so".
Fact = Value | bool
# Integers are i64, and floats f32 or f64.
Bounds = tuple[Value, Value]
# Whatever else is in a sum, a term this low masks it.
_MASKING_TERM = -1e8
# Below this many elements, looking through a stored mask would take longer than it saves.
_WORTH_A_LOOK = 1 << 20
_SAFE_TO_ADD = 1 << 61


class Masks:
    """`order` has the table's axes with the rows and the columns last. `spread` gives an array along some of them."""

    def __init__(
        self, g: GraphBuilder, formulas: Formulas, order: Sequence[int], spread: Callable[[Array, Sequence[int]], Value]
    ) -> None:
        self._g, self._formulas, self._order, self._spread = g, formulas, order, spread
        self._lengths = [formulas.table.shape[axis] for axis in order]
        self.shape = [*self._lengths[:-2], *(ceil_div(n, FLASH_BLOCK) for n in self._lengths[-2:])]
        self._bounds, self._always = functools.cache(self._find_bounds), functools.cache(self._is_always)
        self.is_zero, self.is_below = functools.cache(self._is_zero), functools.cache(self._is_below)

    def all(self, *facts: Fact) -> Fact:
        unknown = [x for x in facts if x is not True]
        return all(unknown) and (not unknown or functools.reduce(functools.partial(self._g.apply, Fn.AND), unknown))

    def any(self, *facts: Fact) -> Fact:
        unknown = [x for x in facts if x is not False]
        return True in unknown or (bool(unknown) and functools.reduce(functools.partial(self._g.apply, Fn.OR), unknown))

    def _either_way(self, select: Value, holds: Callable[[Value], Fact]) -> Fact:
        condition, a, b = select.inputs
        return self.all(
            self.any(self._always(condition, False), holds(a)), self.any(self._always(condition, True), holds(b))
        )

    def _is_below(self, x: Value, limit: float) -> Fact:
        fn = _function(x)
        if (known := constant_scalar(x)) is not None:
            return float(known) <= limit
        if fn is Fn.SELECT:
            return self._either_way(x, lambda each: self.is_below(each, limit))
        if fn is Fn.CONVERT and x.inputs[0].dtype.is_float:
            return self.is_below(x.inputs[0], limit * 1.01)
        if fn is Fn.MUL and (scale := constant_scalar(x.inputs[1])) is not None and scale > 0:
            return self.is_below(x.inputs[0], limit / float(scale))
        if fn in (Fn.ADD, Fn.SUB):
            terms = x.inputs if fn is Fn.ADD else x.inputs[:1]
            return self.any(*(self.is_below(each, min(limit, _MASKING_TERM)) for each in terms))
        bounds = self._bounds(x)
        return bounds is not None and self._g.apply(Fn.LE, bounds[1], limit)

    def _is_zero(self, x: Value) -> Fact:
        fn = _function(x)
        if (known := constant_scalar(x)) is not None:
            return bool(known == 0)
        if x.dtype is DType.BOOL:
            return self._always(x, False)
        if power := self._formulas.as_power(x):
            return self._is_far_below(*power)
        if fn is Fn.SELECT:
            return self._either_way(x, self.is_zero)
        if fn in (Fn.NEG, Fn.CONVERT, Fn.DIV):
            return self.is_zero(x.inputs[0])
        if fn in (Fn.MUL, Fn.ADD, Fn.SUB):
            return (self.any if fn is Fn.MUL else self.all)(*map(self.is_zero, x.inputs))
        return False

    def _is_far_below(self, score: Value, other: Value) -> Fact:
        is_masked = self.is_below(score, MASKED_SCORE)
        bounds = self._bounds(other) if is_masked else None
        return bounds is not None and self.all(is_masked, self._g.apply(Fn.LT, MASKED_SCORE / 2, bounds[0]))

    def _is_always(self, x: Value, truth: bool) -> Fact:
        g, fn = self._g, _function(x)
        if (known := constant_scalar(x)) is not None:
            return bool(known) == truth
        if fn is Fn.NOT:
            return self._always(x.inputs[0], not truth)
        if fn in (Fn.AND, Fn.OR):
            return (self.all if (fn is Fn.AND) == truth else self.any)(
                *(self._always(each, truth) for each in x.inputs)
            )
        if fn is Fn.SELECT:
            return self._either_way(x, lambda each: self._always(each, truth))
        if fn is Fn.EQ and not truth and x.inputs[0] in self._formulas.scores:
            return self._is_far_below(*x.inputs)
        if fn in (Fn.LT, Fn.LE, Fn.EQ, Fn.NE):
            a, b = map(self._bounds, x.inputs)
            return a is not None and b is not None and self._compared(fn, a, b, truth)
        if x in self._formulas.arrays and (bounds := self._of_array(self._formulas.arrays[x])):
            return bounds[0] if truth else g.apply(Fn.NOT, bounds[1])
        return False

    def _compared(self, fn: Fn, a: Bounds, b: Bounds, truth: bool) -> Fact:
        g = self._g
        if fn in (Fn.LT, Fn.LE):
            return g.apply(fn, a[1], b[0]) if truth else g.apply(Fn.LE if fn is Fn.LT else Fn.LT, b[1], a[0])
        if (fn is Fn.EQ) == truth:
            return self.all(g.apply(Fn.LE, a[1], b[0]), g.apply(Fn.LE, b[1], a[0]))
        return self.any(g.apply(Fn.LT, a[1], b[0]), g.apply(Fn.LT, b[1], a[0]))

    def _find_bounds(self, x: Value) -> Bounds | None:
        g, fn, dtype = self._g, _function(x), x.dtype.widened if x.dtype.is_float else DType.I64
        if x.dtype is DType.U64:
            return None
        if (known := constant_scalar(x)) is not None:
            return g.constant(known, dtype), g.constant(known, dtype)
        if x.dtype is DType.BOOL:
            low, zero = (g.convert(self.as_value(self._always(x, truth)), dtype) for truth in (True, False))
            return low, g.apply(Fn.SUB, 1, zero)
        if x in self._formulas.arrays:
            bounds = self._of_array(self._formulas.arrays[x])
            return bounds and (g.convert(bounds[0], dtype), g.convert(bounds[1], dtype))
        operands = x.inputs[1:] if fn is Fn.SELECT else x.inputs
        inputs = list(filter(None, map(self._bounds, operands)))
        if not fn or len(inputs) < len(operands) or not (bounds := self._applied(fn, x, inputs)):
            return None
        return bounds if x.dtype.is_float else self._unless_wrapped(bounds, inputs, x.dtype)

    def _applied(self, fn: Fn, x: Value, inputs: Sequence[Bounds]) -> Bounds | None:
        g, (a, b) = self._g, (inputs[0], inputs[-1])
        if fn is Fn.CONVERT and (x.dtype.is_float or not x.inputs[0].dtype.is_float):
            low, high = (
                g.convert(g.convert(each, x.dtype), x.dtype.widened) if x.dtype.is_float else each for each in a
            )
            return low, high
        if fn in (Fn.ADD, Fn.MAX, Fn.MIN):
            return g.apply(fn, a[0], b[0]), g.apply(fn, a[1], b[1])
        if fn is Fn.SUB:
            return g.apply(fn, a[0], b[1]), g.apply(fn, a[1], b[0])
        if fn is Fn.NEG:
            return g.apply(fn, a[1]), g.apply(fn, a[0])
        if fn is Fn.ABS:
            low, high = g.apply(Fn.MAX, a[0], g.apply(Fn.NEG, a[1])), g.apply(Fn.MAX, a[1], g.apply(Fn.NEG, a[0]))
            return g.apply(Fn.MAX, low, 0), high
        if fn is Fn.SELECT:
            return g.apply(Fn.MIN, a[0], b[0]), g.apply(Fn.MAX, a[1], b[1])
        if fn is Fn.MUL and (x.dtype.is_float or (x.dtype.is_signed and x.dtype.bits <= 32)):
            corners = [g.apply(fn, p, q) for p in a for q in b]
            low, high = (functools.reduce(functools.partial(g.apply, each), corners) for each in (Fn.MIN, Fn.MAX))
            return low, high
        return None

    def _unless_wrapped(self, bounds: Bounds, inputs: Sequence[Bounds], dtype: DType) -> Bounds:
        """Those of the type, if the integers may have wrapped, or the bounds themselves."""
        g = self._g
        pairs: list[tuple[Operand, Operand]] = [(dtype.lowest, bounds[0]), (bounds[1], dtype.highest)]
        if dtype.bits == 64:
            pairs = [pair for low, high in inputs for pair in ((-_SAFE_TO_ADD, low), (high, _SAFE_TO_ADD))]
        fits = self.as_value(self.all(*(g.apply(Fn.LE, *pair) for pair in pairs)))
        return g.apply(Fn.SELECT, fits, bounds[0], dtype.lowest), g.apply(Fn.SELECT, fits, bounds[1], dtype.highest)

    def _of_array(self, array: Array) -> Bounds | None:
        g, order, size = self._g, self._order, math.prod(self._lengths)
        varies = [axis in array.axes for axis in order]
        if isinstance(array.value.op, ops.Iota) and array.value.dtype.bits >= 32 and not array.is_inverted:
            return self._of_iota(array)
        is_cheap = not all(varies[-2:]) or (
            size >= _WORTH_A_LOOK and array.value.dtype.array_bytes(min(array.value.size, size)) <= size
        )
        if not is_cheap:
            return None
        x = self._spread(array, [axis for axis in order if axis in array.axes])
        x = g.reshape(
            g.convert(x, x.dtype.widened), [n if is_in else 1 for n, is_in in zip(self._lengths, varies, strict=True)]
        )
        low, high = (self._by_blocks(x, fn) for fn in ((Fn.AND, Fn.OR) if x.dtype is DType.BOOL else (Fn.MIN, Fn.MAX)))
        return low, high

    def _by_blocks(self, x: Value, fn: Fn) -> Value:
        g, (*batch, rows, columns) = self._g, x.shape
        cuts = [(ceil_div(n, FLASH_BLOCK), min(n, FLASH_BLOCK)) for n in (rows, columns)]
        extra = [count * length - n for (count, length), n in zip(cuts, (rows, columns), strict=True)]
        padded = g.pad(x, identity_of(fn, x.dtype), [0] * x.rank, [*([0] * len(batch)), *extra])
        return g.reduce_with(fn, g.reshape(padded, [*batch, *cuts[0], *cuts[1]]), [len(batch) + 1, len(batch) + 3])

    def _of_iota(self, array: Array) -> Bounds:
        g, ((offset, terms),) = self._g, array.place
        ends = [g.constant(offset, DType.I64)] * 2
        for axis, step in terms:
            number = self._order.index(axis)
            first = last = g.iota([n if i == number else 1 for i, n in enumerate(self.shape)], number, DType.I64)
            if number >= len(self._order) - 2:
                first = g.apply(Fn.MUL, first, FLASH_BLOCK)
                last = g.apply(Fn.MIN, g.apply(Fn.ADD, first, FLASH_BLOCK - 1), self._lengths[number] - 1)
            moves = (first, last) if step > 0 else (last, first)
            ends = [g.apply(Fn.ADD, end, g.apply(Fn.MUL, move, step)) for end, move in zip(ends, moves, strict=True)]
        return g.convert(ends[0], array.value.dtype), g.convert(ends[1], array.value.dtype)

    def as_value(self, fact: Fact) -> Value:
        return self._g.constant(fact, DType.BOOL) if isinstance(fact, bool) else fact


def _function(x: Value) -> Fn | None:
    return x.op.fn if isinstance(x.op, ops.Elementwise) else None
