"""The element types that devices compute with.

Narrow floats, sub-byte integers and complex numbers are gone before a Graph exists: the front end
holds them as their storage bits, or as pairs of reals.
"""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F32 = "float32"
    F64 = "float64"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(name)
        self.nbytes: int = self.numpy.itemsize
        self.bits: int = 8 * self.nbytes
        self.is_float: bool = self.numpy.kind == "f"
        self.is_signed: bool = self.numpy.kind == "i"
        self.is_integer: bool = self.numpy.kind in "iu"

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are hashed constantly

    def __str__(self) -> str:
        return self.name.lower()

    @staticmethod
    def of(dtype: Any) -> DType:
        return DType(np.dtype(dtype).name)

    def encode(self, number: Any) -> bytes:
        """The bytes of one element; integers wrap."""
        if self.is_integer:
            return (int(number) % (1 << self.bits)).to_bytes(self.nbytes, "little")
        return bytes(np.array(number, self.numpy).tobytes())

    def decode(self, data: bytes) -> Any:
        return np.frombuffer(data, self.numpy)[0].item()

    @property
    def unsigned(self) -> DType:
        """The unsigned integer type of the same width."""
        return DType(f"uint{self.bits}")

    @property
    def signed(self) -> DType:
        """The signed integer type of the same width."""
        return DType(f"int{self.bits}")

    @property
    def lowest(self) -> int | float:
        return -np.inf if self.is_float else int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> int | float:
        return np.inf if self.is_float else int(np.iinfo(self.numpy).max) if self.is_integer else True
