"""`exp` and `tanh` of f32 written out, for CPUs: a call to the driver's own spills every vector register."""

import math
from collections.abc import Sequence

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel.builder import KernelBuilder, literal

# Minimax fits, lowest power first. That of exp is within 4e-9 up to ln(2) / 2.
_EXP = (1, 1, 0.499999934, 0.166665205, 0.0416683899, 0.00836873576, 0.001381456)
# tanh(x) / x is their quotient, in x * x. It is within 2e-8 up to where tanh rounds to 1.
_TANH_NUMERATOR = (1, 0.13403215, 0.0035219386, 2.104376e-05, 1.3962079e-08)
_TANH_DENOMINATOR = (1, 0.46736538, 0.025977224, 0.00033287567, 8.023893e-07)
_TANH_SATURATES = 8.7

# Between these, exp is a normal number.
_EXP_LOWEST, _EXP_HIGHEST = -87.33654, 88.72283
# Adding it leaves a float's nearest integer in its lowest bits.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact


def exp(k: KernelBuilder, fn: Fn, x: Operand) -> Operand:
    """`2**n * exp(r)` with a small `r`. A denormal result is zero, as on JAX's CPU."""
    shifted = k.apply(Fn.FMA, x, 1 / math.log(2), _ROUNDER)
    n = k.apply(Fn.SUB, shifted, _ROUNDER)
    r = k.apply(Fn.FMA, n, _LN2_HIGH - math.log(2), k.apply(Fn.FMA, n, -_LN2_HIGH, x))
    mantissa, exponent = (k.apply(Fn.BITCAST, each, dtype=DType.U32) for each in (_polynomial(k, r, _EXP), shifted))
    scaled = k.apply(Fn.BITCAST, k.apply(Fn.ADD, mantissa, k.apply(Fn.SHIFT_LEFT, exponent, 23)), dtype=DType.F32)
    result = k.apply(Fn.SELECT, k.apply(Fn.LT, x, _EXP_LOWEST), 0, scaled)
    # NaN fails this test too, and survives the addition.
    return k.apply(Fn.SELECT, k.apply(Fn.LE, x, _EXP_HIGHEST), result, k.apply(Fn.ADD, x, math.inf))


def tanh(k: KernelBuilder, fn: Fn, x: Operand) -> Operand:
    x = _clamp(k, x, _TANH_SATURATES)
    square = k.apply(Fn.MUL, x, x)
    numerator = k.apply(Fn.MUL, x, _polynomial(k, square, _TANH_NUMERATOR))
    return _clamp(k, k.apply(Fn.DIV, numerator, _polynomial(k, square, _TANH_DENOMINATOR)), 1)


def _polynomial(k: KernelBuilder, x: Operand, coefficients: Sequence[float]) -> Operand:
    total: Operand = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = k.apply(Fn.FMA, total, x, coefficient)
    return total


def _clamp(k: KernelBuilder, x: Operand, bound: float) -> Operand:
    """NaN passes through."""
    x = k.apply(Fn.SELECT, k.apply(Fn.LT, bound, x), bound, x)
    return k.apply(Fn.SELECT, k.apply(Fn.LT, x, -bound), -bound, x)
