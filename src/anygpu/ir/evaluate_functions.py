"""This module evaluates the scalar functions in NumPy, with the meanings that `functions.py` gives them."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn

Array = NDArray[Any]


def evaluate_function(fn: Fn, dtype: DType, *operands: Array) -> Array:
    """Return a function of arrays, whose result has the type `dtype`."""
    with np.errstate(all="ignore"):
        if fn is Fn.CONVERT:
            return _convert(operands[0], dtype)
        if fn is Fn.BITCAST:
            return operands[0].view(dtype.numpy)
        return np.asarray(_FUNCTIONS[fn](*operands)).astype(dtype.numpy, copy=False)


def _convert(x: Array, dtype: DType) -> Array:
    x = x.astype(DType.of(x.dtype).widened.numpy, copy=False)
    if dtype.is_float and dtype.is_narrow:
        return _rounded_to_odd(x).astype(dtype.numpy)
    if x.dtype.kind == "f" and dtype.is_integer:
        wide = dtype.widened.numpy
        above, below = x >= float(dtype.highest + 1), x <= float(dtype.lowest)
        inside = np.where(above | below | np.isnan(x), 0, x).astype(wide)
        x = np.where(above, wide.type(dtype.highest), np.where(below, wide.type(dtype.lowest), inside))
    return x.astype(dtype.widened.numpy).astype(dtype.numpy, copy=False)


def _rounded_to_odd(x: Array) -> Array:
    """Return `x` as float32, rounded to odd. NumPy narrows by way of float32, and would otherwise round twice."""
    nearest = x.astype(np.float32)
    if x.dtype == np.float32 or x.itemsize < 4:
        return nearest
    back = _convert(nearest, DType.of(x.dtype))
    overshot = np.where(x > 0, back > x, back < x)
    return np.asarray((_unsigned(nearest) - overshot) | (back != x), np.uint32).view(np.float32)


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _extreme(pick: np.ufunc, sign_of_zero: np.ufunc) -> Callable[[Array, Array], Any]:
    def function(a: Array, b: Array) -> Any:
        if a.dtype.kind != "f":
            return pick(a, b)
        return np.where(a == b, sign_of_zero(_unsigned(a), _unsigned(b)).view(a.dtype), pick(a, b))

    return function


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _shift(shift: np.ufunc) -> Callable[[Array, Array], Any]:
    def function(x: Array, count: Array) -> Any:
        last = 8 * x.dtype.itemsize - 1
        shifted = shift(x, np.minimum(_unsigned(count), last).astype(x.dtype))
        return np.where(_unsigned(count) > last, shift(shifted, x.dtype.type(1)), shifted)

    return function


def _exactly(function: Callable[..., Any], *operands: Array) -> Array:
    """Apply `function` to Python's own numbers, element by element."""
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Any:
    if a.dtype == np.float32:
        # The product is exact in float64. Rounding the sum to odd makes the second rounding harmless.
        product, addend = a.astype(float) * b, c.astype(float)
        total = np.asarray(product + addend)
        part = total - product
        error = (product - (total - part)) + (addend - part)
        nudge = np.isfinite(total) & (error != 0) & (_unsigned(total) & 1 == 0)
        return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)

    def exact(x: float, y: float, z: float) -> float:
        rough = x * y + z
        return float(Fraction(x) * Fraction(y) + Fraction(z)) if math.isfinite(rough) and x and y else rough

    return _exactly(exact, a, b, c)


def _pair(dtype: DType) -> Callable[[Array, Array], Any]:
    def function(*both: Array) -> Any:
        low, high = (_unsigned(x.astype(dtype.numpy)).astype(np.uint32) for x in both)
        return low | high << 16

    return function


def _dot(left: DType, right: DType) -> Callable[[Array, Array, Array], Any]:
    def function(a: Array, b: Array, total: Array) -> Any:
        x, y = (word[..., None].copy().view(term.numpy).astype(total.dtype) for word, term in ((a, left), (b, right)))
        for product in np.moveaxis(x * y, -1, 0)[::-1]:
            total = total + product
        return total

    return function


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(x.astype(float) for x in operands))


_FUNCTIONS: dict[Fn, Callable[..., Any]] = {
    Fn.ADD: np.add,
    Fn.SUB: np.subtract,
    Fn.MUL: np.multiply,
    Fn.DIV: _divide,
    Fn.REM: _remainder,
    Fn.NEG: np.negative,
    Fn.ABS: np.abs,
    Fn.MAX: _extreme(np.maximum, np.bitwise_and),
    Fn.MIN: _extreme(np.minimum, np.bitwise_or),
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
    Fn.NOT: np.invert,
    Fn.SHIFT_LEFT: _shift(np.left_shift),
    Fn.SHIFT_RIGHT: _shift(np.right_shift),
    Fn.POPCOUNT: lambda x: np.bitwise_count(_unsigned(x)),
    Fn.COUNT_LEADING_ZEROS: lambda x: _exactly(lambda v: 8 * x.itemsize - v.bit_length(), _unsigned(x)),
    Fn.DOT_I16: _dot(DType.I16, DType.I16),
    Fn.DOT_BYTES: _dot(DType.U8, DType.I8),
    Fn.DOT_BF16: _dot(DType.BF16, DType.BF16),
    Fn.MUL_HIGH: lambda a, b: _exactly(lambda x, y: x * y >> 8 * a.itemsize, a, b),
    Fn.EQ: np.equal,
    Fn.NE: np.not_equal,
    Fn.LT: np.less,
    Fn.LE: np.less_equal,
    Fn.SELECT: np.where,
    Fn.HALF_TO_FLOAT: lambda bits: bits.view(np.float16),
    Fn.FLOAT_TO_HALF: lambda x: x.astype(np.float16).view(np.uint16),
    Fn.HALF_PAIR: _pair(DType.F16),
    Fn.BFLOAT_PAIR: _pair(DType.BF16),
    Fn.FMA: _fused_multiply_add,
    Fn.MAD: lambda a, b, c: a * b + c,
    Fn.MULTIPLY_ADD: lambda a, b, c: _fused_multiply_add(a, b, c) if a.dtype == np.float32 else a * b + c,
    Fn.MAX_NUMBER: np.fmax,
    Fn.FLOOR: np.floor,
    Fn.CEIL: np.ceil,
    Fn.ROUND_EVEN: np.rint,
    Fn.ROUND_AWAY: lambda x: np.copysign(np.trunc(np.abs(x)) + np.where(np.abs(x - np.trunc(x)) >= 0.5, 1, 0), x),
    Fn.SQRT: np.sqrt,
    Fn.RSQRT: _in_double(lambda x: 1 / np.sqrt(x)),
    Fn.CBRT: _in_double(np.cbrt),
    Fn.EXP: _in_double(np.exp),
    Fn.ROUGH_EXP: _in_double(np.exp),
    Fn.EXP2: _in_double(np.exp2),
    Fn.EXPM1: _in_double(np.expm1),
    Fn.LOG: _in_double(np.log),
    Fn.LOG2: _in_double(np.log2),
    Fn.LOG1P: _in_double(np.log1p),
    Fn.SIN: _in_double(np.sin),
    Fn.COS: _in_double(np.cos),
    Fn.TAN: _in_double(np.tan),
    Fn.TANH: _in_double(np.tanh),
    Fn.ERF: lambda x: _exactly(math.erf, x),
    Fn.ATAN2: _in_double(np.arctan2),
    Fn.POW: _in_double(np.power),
}
