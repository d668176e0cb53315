"""The element types that JAX programs have, and the machine types that hold and compute them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anygpu.ir.dtypes import DType

Kind = Literal["bool", "integer", "float", "complex", "token"]


@dataclass(frozen=True, slots=True, eq=False)
class Element:
    name: str  # NumPy's
    kind: Kind
    bits: int  # of one part, for complex numbers
    storage: DType
    compute: DType

    def __str__(self) -> str:
        return self.name

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_narrow(self) -> bool:
        """Whether no machine type is this one, so that it is held as bits."""
        return self.kind != "token" and (self.storage is not self.compute or self.bits < 8 * self.storage.nbytes)

    @property
    def part_count(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def widened(self) -> Element:
        """float32 for a narrow float, else this type: what sums accumulate in."""
        return element_of(self.compute) if self.kind == "float" else self


def _machine(dtype: DType) -> Element:
    kind: Kind = "float" if dtype.is_float else "integer" if dtype.is_integer else "bool"
    return Element(dtype.value, kind, dtype.bits, dtype, dtype)


def _narrow_float(mlir_name: str) -> Element:
    bits = int(mlir_name[1])
    return Element(f"float{bits}_{mlir_name[2:].lower()}", "float", bits, DType.U8, DType.F32)


_SMALL_FLOATS = (
    *("f8E3M4", "f8E4M3", "f8E5M2", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ", "f8E8M0FNU"),
    *("f6E2M3FN", "f6E3M2FN", "f4E2M1FN"),
)

TOKEN = Element("token", "token", 0, DType.U8, DType.U8)

BY_MLIR_NAME: dict[str, Element] = {
    "i1": _machine(DType.BOOL),
    **{f"i{n}": _machine(DType(f"int{n}")) for n in (8, 16, 32, 64)},
    **{f"ui{n}": _machine(DType(f"uint{n}")) for n in (8, 16, 32, 64)},
    **{f"i{n}": Element(f"int{n}", "integer", n, DType.U8, DType.I8) for n in (2, 4)},
    **{f"ui{n}": Element(f"uint{n}", "integer", n, DType.U8, DType.U8) for n in (2, 4)},
    "f32": _machine(DType.F32),
    "f64": _machine(DType.F64),
    "f16": Element("float16", "float", 16, DType.U16, DType.F32),
    "bf16": Element("bfloat16", "float", 16, DType.U16, DType.F32),
    **{name: _narrow_float(name) for name in _SMALL_FLOATS},
    "complex<f32>": Element("complex64", "complex", 32, DType.F32, DType.F32),
    "complex<f64>": Element("complex128", "complex", 64, DType.F64, DType.F64),
}

BY_NAME: dict[str, Element] = {element.name: element for element in (*BY_MLIR_NAME.values(), TOKEN)}


def element_of(dtype: DType) -> Element:
    return BY_NAME[dtype.value]
