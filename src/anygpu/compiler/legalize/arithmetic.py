"""Gives each scalar function its full meaning, where the hardware's is undefined or differs."""

import math
from collections.abc import Callable, Sequence

from anygpu.compiler.legalize import elementary
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import Literal, Operand
from anygpu.ir.kernel.builder import KernelBuilder, literal
from anygpu.ir.target import Target


def compute(k: KernelBuilder, target: Target, fn: Fn, operands: Sequence[Operand], dtype: DType) -> Operand:
    source = operands[-1].dtype
    if fn is Fn.CONVERT and source.is_float and dtype.is_integer:
        return _saturate(k, operands[0], dtype)
    rule = (_FLOAT_RULES if source.is_float else _INTEGER_RULES).get(fn)
    if source is DType.F32 and not target.exact_divide_sqrt:
        rule = _REFINEMENTS.get(fn, rule)
    if source is DType.F32 and target.family == "cpu":
        rule = _WRITTEN_OUT.get(fn, rule)
    if fn is Fn.COS and target.is_cpu:
        rule = _cosine_apart
    return rule(k, fn, *operands) if rule else k.apply(fn, *operands, dtype=dtype)


def _saturate(k: KernelBuilder, x: Operand, dtype: DType) -> Operand:
    # Both bounds are powers of two (or zero), so floats hold them exactly.
    low, beyond = float(dtype.lowest), float(dtype.highest + 1)
    fits = k.all(k.apply(Fn.LE, low, x), k.apply(Fn.LT, x, beyond))
    result = k.convert(k.apply(Fn.SELECT, fits, x, 0), dtype)
    result = k.apply(Fn.SELECT, k.apply(Fn.LT, x, low), dtype.lowest, result)
    return k.apply(Fn.SELECT, k.apply(Fn.LE, beyond, x), dtype.highest, result)


def _integer_division(k: KernelBuilder, fn: Fn, a: Operand, b: Operand) -> Operand:
    if isinstance(b, Literal) and b.value not in (0, -1):
        return k.apply(fn, a, b)
    undefined = by_zero = k.apply(Fn.EQ, b, 0)
    if b.dtype.is_signed:
        undefined = k.apply(Fn.OR, by_zero, k.all(k.apply(Fn.EQ, a, a.dtype.lowest), k.apply(Fn.EQ, b, -1)))
    result = k.apply(fn, a, k.apply(Fn.SELECT, undefined, 1, b))
    return k.apply(Fn.SELECT, by_zero, a if fn is Fn.REM else -1, result)


def _shift(k: KernelBuilder, fn: Fn, x: Operand, count: Operand) -> Operand:
    bits = x.dtype.bits
    if isinstance(count, Literal) and 0 <= count.value < bits:
        return k.apply(fn, x, count)
    fits = k.apply(Fn.LT, k.convert(count, count.dtype.unsigned), bits)
    shifted = k.apply(fn, x, k.apply(Fn.SELECT, fits, count, bits - 1))
    return shifted if fn is Fn.SHIFT_RIGHT and x.dtype.is_signed else k.apply(Fn.SELECT, fits, shifted, 0)


def _integer_abs(k: KernelBuilder, fn: Fn, x: Operand) -> Operand:
    return k.apply(Fn.SELECT, k.apply(Fn.LT, x, 0), k.apply(Fn.NEG, x), x) if x.dtype.is_signed else x


def _float_extreme(k: KernelBuilder, fn: Fn, a: Operand, b: Operand) -> Operand:
    """NaN wins, and +0 counts as greater than -0."""
    if isinstance(a, Literal):
        a, b = b, a
    loser, winner = (a, b) if fn is Fn.MAX else (b, a)
    if isinstance(b, Literal) and not math.isnan(b.value):
        wins_ties = (math.copysign(1, b.value) > 0) == (fn is Fn.MAX)
        return k.apply(Fn.SELECT, k.apply(Fn.LE if wins_ties else Fn.LT, loser, winner), b, a)
    picked = k.apply(Fn.SELECT, k.apply(Fn.OR, k.apply(Fn.LT, loser, winner), k.apply(Fn.NE, b, b)), b, a)
    bits = [k.apply(Fn.BITCAST, x, dtype=a.dtype.unsigned) for x in (a, b)]
    tied = k.apply(Fn.BITCAST, k.apply(Fn.AND if fn is Fn.MAX else Fn.OR, *bits), dtype=a.dtype)
    return k.apply(Fn.SELECT, k.apply(Fn.EQ, a, b), tied, picked)


def _cosine_apart(k: KernelBuilder, fn: Fn, x: Operand) -> Operand:
    """Intel's CPU driver joins the sine and cosine of one operand, and crashes if one such pair feeds another."""
    return k.apply(fn, k.apply(Fn.NEG, k.apply(Fn.ABS, x)))


def _corrected(k: KernelBuilder, estimate: Operand, residual: Operand, slope: Operand) -> Operand:
    """One Newton step. Zeros, infinities and NaN need none, and would not survive one."""
    better = k.apply(Fn.ADD, estimate, k.apply(Fn.DIV, residual, slope))
    finite = k.apply(Fn.LT, k.apply(Fn.ABS, better), literal(math.inf, DType.F32))
    return k.apply(Fn.SELECT, k.all(finite, k.apply(Fn.NE, estimate, 0)), better, estimate)


def _refined_division(k: KernelBuilder, fn: Fn, a: Operand, b: Operand) -> Operand:
    quotient = k.apply(Fn.DIV, a, b)
    return _corrected(k, quotient, k.apply(Fn.FMA, k.apply(Fn.NEG, quotient), b, a), b)


def _refined_sqrt(k: KernelBuilder, fn: Fn, x: Operand) -> Operand:
    root = k.apply(Fn.SQRT, x)
    return _corrected(k, root, k.apply(Fn.FMA, k.apply(Fn.NEG, root), root, x), k.apply(Fn.ADD, root, root))


Rules = dict[Fn, Callable[..., Operand]]

_INTEGER_RULES: Rules = {
    Fn.DIV: _integer_division,
    Fn.REM: _integer_division,
    Fn.SHIFT_LEFT: _shift,
    Fn.SHIFT_RIGHT: _shift,
    Fn.ABS: _integer_abs,
}
_FLOAT_RULES: Rules = {Fn.MAX: _float_extreme, Fn.MIN: _float_extreme}
_WRITTEN_OUT: Rules = {Fn.EXP: elementary.exp, Fn.TANH: elementary.tanh}
_REFINEMENTS: Rules = {Fn.DIV: _refined_division, Fn.SQRT: _refined_sqrt}
