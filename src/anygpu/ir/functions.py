"""This module defines the scalar functions that Graph and Kernel share. They mean what StableHLO and XLA mean.

Integers wrap. `x / 0` has all bits set, `x % 0` is `x`, and `INT_MIN / -1` is `INT_MIN`. A shift by
the width or more gives 0 or the sign. Float to integer saturates and NaN gives 0. `MAX` and `MIN`
propagate NaN. Booleans take only the logical functions, comparisons, `SELECT` and `CONVERT`. Narrow types take
only `SELECT`, `CONVERT`, which rounds once and to nearest even, and `BITCAST`.
"""

from enum import Enum, auto

from anygpu.ir.dtypes import DType


class Fn(Enum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()  # with the sign of the dividend
    NEG = auto()
    ABS = auto()
    MAX = auto()
    MIN = auto()

    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()  # arithmetic on signed types, logical on unsigned ones
    POPCOUNT = auto()
    COUNT_LEADING_ZEROS = auto()
    MUL_HIGH = auto()  # the upper half of the double-width product
    # These add the dot product of two words to a third operand, in whose type the words are held.
    DOT_I16 = auto()
    DOT_BYTES = auto()  # the first word's are unsigned, and the second's signed

    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()  # condition, if true, if false

    CONVERT = auto()
    BITCAST = auto()  # between types of one width, bool aside
    # What legalisation makes of f16's conversions, where the hardware has them: between f32 and u16 bits.
    HALF_TO_FLOAT = auto()
    FLOAT_TO_HALF = auto()
    # And of two such conversions, where one instruction makes a u32 of them, the first in its low half.
    HALF_PAIR = auto()
    BFLOAT_PAIR = auto()

    FMA = auto()  # rounded once
    MULTIPLY_ADD = auto()  # rounded once or twice, whichever is faster
    MAD = auto()  # what legalisation makes of that for an OpenCL driver whose `fma` may be slow or wrong
    DOT_BF16 = auto()  # like DOT_I16. It rounds twice, and may flush denormals.
    MAX_NUMBER = auto()  # it overlooks a NaN, and gives either of two zeros
    FLOOR = auto()
    CEIL = auto()
    ROUND_EVEN = auto()
    ROUND_AWAY = auto()
    SQRT = auto()
    RSQRT = auto()
    CBRT = auto()
    EXP = auto()
    ROUGH_EXP = auto()  # it may err by as much as rounding its operand would, and flush a denormal
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    TANH = auto()
    ERF = auto()
    ATAN2 = auto()
    POW = auto()  # floats only

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name.lower()


COMPARISONS = frozenset({Fn.EQ, Fn.NE, Fn.LT, Fn.LE})
# Library calls and divisions: worth storing rather than computing twice.
COSTLY = frozenset({Fn.DIV, Fn.REM, *(fn for fn in Fn if fn.value >= Fn.SQRT.value)})

_FIXED_RESULTS = {
    Fn.HALF_TO_FLOAT: DType.F32,
    Fn.FLOAT_TO_HALF: DType.U16,
    **dict.fromkeys((Fn.HALF_PAIR, Fn.BFLOAT_PAIR), DType.U32),
    **dict.fromkeys(COMPARISONS, DType.BOOL),
}


_MOVES = frozenset({Fn.SELECT, Fn.CONVERT, Fn.BITCAST})
_LOGICAL = frozenset({Fn.AND, Fn.OR, Fn.XOR, Fn.NOT})
_OF_INTEGERS = _LOGICAL | {
    Fn.SHIFT_LEFT,
    Fn.SHIFT_RIGHT,
    Fn.POPCOUNT,
    Fn.COUNT_LEADING_ZEROS,
    Fn.MUL_HIGH,
    Fn.DOT_I16,
    Fn.DOT_BYTES,
    Fn.HALF_TO_FLOAT,
}
_OF_FLOATS = frozenset(fn for fn in Fn if fn.value >= Fn.FLOAT_TO_HALF.value)


def is_defined_on(fn: Fn, dtype: DType) -> bool:
    """Return whether a function takes a last operand of this type."""
    if dtype.is_narrow:
        return fn in _MOVES
    if dtype is DType.BOOL:
        return fn in _LOGICAL | COMPARISONS | {Fn.SELECT, Fn.CONVERT}
    return fn not in (_OF_INTEGERS if dtype.is_float else _OF_FLOATS)


def result_dtype(fn: Fn, last_operand: DType) -> DType:
    """Return the type of any function's result, but `CONVERT` and `BITCAST`, which are told theirs."""
    return _FIXED_RESULTS.get(fn, last_operand)
