"""Element types, and the arrays that generated programs are given."""

import math

import jax.numpy as jnp
import numpy as np

INTEGERS = ("int32", "uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64")
# Each with the bound up to which it holds every whole number.
FLOATS = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8, "float64": 2**53}
# Programs move these and convert them, and do no arithmetic in them.
ONLY_MOVED = {"complex64": "float32", "float8_e5m2": "float32", "float8_e4m3fn": "float32", "int4": "int8"}
NEED_X64 = ("int64", "uint64", "float64")

SMALL = 7
_AWKWARD_FLOATS = (0.5, -1.5, 2.5, -0.0, 255, 256, -129, 2.0**15, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 1e-30)


def array(number, dtype, shape, kind="small"):
    """`kind` is "small" whole numbers, those with some "nan" and infinities or "extreme" values, or a range."""
    random, dtype = np.random.default_rng([number, *shape]), jnp.dtype(dtype)
    low = 0 if dtype.kind in "ub" else -SMALL
    numbers = kind if isinstance(kind, range) else range(low, 2 if dtype.kind == "b" else SMALL + 1)
    values = random.integers(numbers.start, numbers.stop, math.prod(shape))
    values = (values + 1j * random.permutation(values) if dtype.kind == "c" else values).astype(dtype)
    if kind == "nan" and values.size:
        values[random.integers(values.size, size=3)] = random.permutation([np.nan, np.inf, -np.inf])
    if kind == "extreme":
        chosen = random.random(values.size) < 0.3
        values[chosen] = random.choice(_extremes(dtype), chosen.sum())
    return values.reshape(shape)


def _extremes(dtype):
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.bits], dtype)
    largest = float(jnp.finfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.array([np.nan, np.inf, -np.inf, largest, -largest, *_AWKWARD_FLOATS]).astype(dtype)
