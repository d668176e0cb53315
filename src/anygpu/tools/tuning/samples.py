"""Arrays to run a group on, and whether two of its results agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value

Array = NDArray[Any]

# Each set's scale, and whether it has negative numbers. A clip or a square root in the group may flatten some.
_SETS = ((1 / 16, False), (1 / 16, True), (1.0, True), (32.0, True))
_TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-11}


def sample_sets(values: Sequence[Value]) -> list[list[Array]]:
    """Flat arrays of numbers with few digits, so that most sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [[_sample(rng, x.dtype, x.size, scale, signed) for x in values] for scale, signed in _SETS]


def _sample(rng: np.random.Generator, dtype: DType, size: int, scale: float, signed: bool) -> Array:
    if dtype.is_float:
        numbers = [eighths * scale / 8 for eighths in range(-8 if signed else 1, 9) if eighths]
    elif dtype.is_signed:
        numbers = list(range(8))
    elif dtype.is_integer:
        # These may hold narrow floats, and in every format the two top bits alone mean 2 or -2.
        numbers = [top << (dtype.bits - 2) for top in ((0, 1, 3) if signed else (0, 1))]
    else:
        numbers = [False, True]
    return np.array(numbers, dtype.numpy)[rng.integers(len(numbers), size=size, dtype=np.uint8)]


def agree(result: Array, reference: Array) -> bool:
    if reference.dtype not in _TOLERANCES:
        return np.array_equal(result, reference)
    magnitudes = np.abs(reference[np.isfinite(reference) & (reference != 0)])
    tolerance, typical = _TOLERANCES[reference.dtype], np.median(magnitudes) if magnitudes.size else 0
    return np.allclose(result, reference, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def are_telling(results: Sequence[Array]) -> bool:
    """Whether one output's results could show a fault: a wrong kernel may well give all NaN or all zero too."""
    finite = np.concatenate([result[np.isfinite(result)] for result in results])
    return bool(finite.size and finite.min() != finite.max())
