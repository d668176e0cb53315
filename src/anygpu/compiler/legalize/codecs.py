"""Between the bits of narrow types and the machine types that compute with them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from anygpu.compiler.frontend.elements import Element
from anygpu.compiler.library.maths import Expr, apply, clamp, is_nan, round_even, scalar_function, where
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn

_F32_MANTISSA_BITS = 23
_F32_BIAS = 127


@dataclass(frozen=True, slots=True)
class FloatFormat:
    """The codes are those of magnitudes, which count up from zero."""

    sign: int  # the sign bit's mask
    mantissa_bits: int
    bias: int
    largest: int
    overflow: int  # what too large a number becomes: infinity, else NaN, else the largest
    nan: int
    has_infinity: bool

    @property
    def has_negative_zero(self) -> bool:
        return self.overflow != self.sign

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


@functools.cache
def float_format(element: Element) -> FloatFormat:
    dtype = np.dtype(element.name)
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        limits = np.array([float(info.max), math.inf, math.nan]).astype(dtype)
    largest, overflow, nan = limits.view(f"u{dtype.itemsize}").tolist()
    has_infinity = float(limits[1]) == math.inf
    return FloatFormat(1 << (element.bits - 1), info.nmant, 1 - info.minexp, largest, overflow, nan, has_infinity)


def from_bits(bits: Expr, element: Element) -> Expr:
    """The value of a narrow element, in its compute type."""
    if element.kind == "integer":
        spare = 8 - element.bits
        return (bits << spare).bitcast(element.compute) >> spare
    if element.name in _OWN_CODECS:
        return _OWN_CODECS[element.name][0](bits)
    return _small_float_to_float(bits, form=float_format(element))


def to_bits(x: Expr, element: Element) -> Expr:
    """Any machine type as a narrow element: floats round to nearest even, integers wrap, float to integer saturates."""
    if element.kind == "integer":
        if x.dtype.is_float:
            limits = ml_dtypes.iinfo(element.name)
            x = clamp(x.convert(element.compute), int(limits.min), int(limits.max))
        return x.convert(DType.U8) & ((1 << element.bits) - 1)
    exact = x.dtype is DType.F32 or x.dtype.bits <= 16
    x = x.convert(DType.F32) if exact else _round_to_odd(x)
    if element.name in _OWN_CODECS:
        return _OWN_CODECS[element.name][1](x)
    return _float_to_small_float(x, form=float_format(element))


def round_off_bits(bits: Expr, count: int) -> Expr:
    """Add what makes dropping the lowest `count` bits round to nearest even."""
    return bits + (((bits >> count) & 1) + ((1 << (count - 1)) - 1))


@scalar_function
def _round_to_odd(x: Expr) -> Expr:
    """A float32 that rounds to any narrower float as `x` does: truncated, with the last bit set if inexact."""
    nearest = x.convert(DType.F32)
    back = nearest.convert(x.dtype)
    overshot = where(x > 0, back > x, back < x)
    bits = nearest.bitcast(DType.U32) - overshot.convert(DType.U32)
    return (bits | back.ne(x).convert(DType.U32)).bitcast(DType.F32)


def _bfloat16_to_float(bits: Expr) -> Expr:
    return (bits.convert(DType.U32) << 16).bitcast(DType.F32)


@scalar_function
def _float_to_bfloat16(x: Expr) -> Expr:
    bits = x.bitcast(DType.U32)
    return (where(is_nan(x), bits | 0x400000, round_off_bits(bits, 16)) >> 16).convert(DType.U16)


@scalar_function
def _small_float_to_float(bits: Expr, *, form: FloatFormat) -> Expr:
    code = bits.convert(DType.U32)
    magnitude = code & (form.sign - 1)
    rebiased = magnitude + ((_F32_BIAS - form.bias) << form.mantissa_bits)
    normal = (rebiased << (_F32_MANTISSA_BITS - form.mantissa_bits)).bitcast(DType.F32)
    size = where(magnitude < (1 << form.mantissa_bits), magnitude.convert(DType.F32) * form.smallest, normal)
    size = where(magnitude > form.largest, math.nan, size)
    if form.has_infinity:
        size = where(magnitude.eq(form.overflow), math.inf, size)
    value = where((code & form.sign).ne(0), -size, size)
    return value if form.has_negative_zero else where(code.eq(form.nan), math.nan, value)


@scalar_function
def _float_to_small_float(x: Expr, *, form: FloatFormat) -> Expr:
    size, dropped = abs(x), _F32_MANTISSA_BITS - form.mantissa_bits
    rounded = round_off_bits(size.bitcast(DType.U32), dropped) >> dropped
    normal = rounded - ((_F32_BIAS - form.bias) << form.mantissa_bits)
    subnormal = round_even(size * (1 / form.smallest)).convert(DType.U32)
    magnitude = where(size < 2.0 ** (1 - form.bias), subnormal, normal)
    magnitude = where(is_nan(x), form.nan, where(magnitude > form.largest, form.overflow, magnitude))
    signed = magnitude | ((x.bitcast(DType.U32) >> 31) * form.sign)
    return (signed if form.has_negative_zero else where(magnitude.eq(0), 0, signed)).convert(DType.U8)


@scalar_function
def _exponent_to_float(bits: Expr) -> Expr:
    """float8_e8m0fnu is a bare exponent: it has no sign, zero or infinity."""
    code = bits.convert(DType.U32)
    value = where(code.eq(0), 1 << (_F32_MANTISSA_BITS - 1), code << _F32_MANTISSA_BITS).bitcast(DType.F32)
    return where(code.eq(0xFF), math.nan, value)


@scalar_function
def _float_to_exponent(x: Expr) -> Expr:
    bits, half = x.bitcast(DType.U32), 1 << (_F32_MANTISSA_BITS - 1)
    code = where(bits < half + half // 2, 0, (bits + half) >> _F32_MANTISSA_BITS)
    return where(bits.eq(0) | (bits >= 0x7F800000), 0xFF, code).convert(DType.U8)


_OWN_CODECS: dict[str, tuple[Callable[[Expr], Expr], Callable[[Expr], Expr]]] = {
    "float16": (functools.partial(apply, Fn.HALF_TO_FLOAT), functools.partial(apply, Fn.FLOAT_TO_HALF)),
    "bfloat16": (_bfloat16_to_float, _float_to_bfloat16),
    "float8_e8m0fnu": (_exponent_to_float, _float_to_exponent),
}
