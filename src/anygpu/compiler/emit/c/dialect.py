"""A Dialect is what sets one C-like kernel language apart from another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Kernel, Space
from anygpu.ir.target import MatrixUnit

SCALAR_TYPES = {
    DType.BOOL: "bool",
    DType.I8: "char",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long",
    DType.U8: "uchar",
    DType.U16: "ushort",
    DType.U32: "uint",
    DType.U64: "ulong",
    DType.F32: "float",
    DType.F64: "double",
}


class Dialect(ABC):
    """A Dialect only spells things. Each adds the vectors or subgroups that its devices have."""

    # Functions that are not called by their own name in lower case.
    function_names: ClassVar[Mapping[Fn, str]]
    address_spaces: ClassVar[Mapping[Space, str]]
    restrict: ClassVar[str]
    # The work-group's number, when groups are laid out along two axes; and the work-item's.
    group_number: ClassVar[str]
    item_number: ClassVar[str]

    # What stands before every kernel, and what a kernel that has f64 needs too.
    prelude: ClassVar[str]
    f64_prelude: ClassVar[str] = ""
    hidden_zero: ClassVar[str] = "0UL"
    varying_zero: ClassVar[str] = "0UL"
    # Whether each block starts with a label, after which clang does not mark variables' lifetimes with calls.
    labels_blocks: ClassVar[bool] = False

    def __init__(self, subgroup_size: int = 0) -> None:
        self.subgroup_size = subgroup_size
        self.helpers: dict[str, None] = {}  # definitions that what has been spelt so far needs

    @abstractmethod
    def signature(self, name: str, kernel: Kernel, buffers: Sequence[str], scalars: Sequence[str]) -> str:
        """Return the kernel's header. `buffers` are whole declarations, and `scalars` the names of int32 arguments."""

    @abstractmethod
    def fence(self, orders_global_memory: bool) -> str: ...

    @abstractmethod
    def atomic(self, fn: Fn, address: str, value: str, space: Space, dtype: DType) -> str: ...

    @abstractmethod
    def barrier(self, orders_global_memory: bool) -> str: ...

    @abstractmethod
    def bitcast(self, x: str, dtype: DType, lanes: int) -> str: ...

    def type_name(self, dtype: DType, lanes: int = 1) -> str:
        if dtype is DType.F64:
            self.helpers[self.f64_prelude] = None
        return (
            f"{SCALAR_TYPES[DType.I32 if dtype is DType.BOOL else dtype]}{lanes}" if lanes > 1 else SCALAR_TYPES[dtype]
        )

    def element_type(self, dtype: DType) -> str:
        """Return the name of an element's type in memory, where a boolean is a byte."""
        return self.type_name(DType.U8 if dtype is DType.BOOL else dtype)

    def private_array(self, dtype: DType, name: str, size: int) -> str:
        return f"{self.element_type(dtype)} {name}[{size}];"

    def local_array(self, dtype: DType, name: str, size: int) -> str:
        space = self.address_spaces[Space.LOCAL]
        return f"{space} {self.element_type(dtype)} {name}[{size}] __attribute__((aligned(16)));"

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        """Return a call of a library function on operands of type `dtype`."""
        return f"{self.function_names.get(fn, str(fn))}({', '.join(operands)})"

    def convert(self, x: str, source: DType, dtype: DType, lanes: int) -> str:
        return f"({self.type_name(dtype)}){x}"

    def truth(self, comparison: str, compared: DType, lanes: int) -> str:
        """Return a comparison's result as a boolean."""
        return comparison

    def select(self, condition: str, yes: str, no: str, dtype: DType, lanes: int) -> str:
        """Return the text of a select whose condition has so many `lanes`."""
        return f"{condition} ? {yes} : {no}"

    @abstractmethod
    def vector(self, elements: Sequence[str], dtype: DType, lanes: int) -> str:
        """Return a vector made of all its elements, or of one element in every lane."""

    @abstractmethod
    def shuffle(self, operands: Sequence[str], picks: Sequence[int], dtype: DType, lanes: int) -> str:
        """Return a vector of the picked lanes, from operands that have so many `lanes`."""

    def words_at(self, address: str, space: Space, count: int, is_written: bool) -> str:
        name = f"words{count}"
        self.helpers[f"typedef {self.type_name(DType.U32, count)} __attribute__((may_alias)) {name};"] = None
        return f"*({self.address_spaces[space]} {'' if is_written else 'const '}{name} *){address}"

    def vector_at(self, address: str, space: Space, dtype: DType, lanes: int) -> str:
        """Return consecutive elements in memory, to read or assign to."""
        raise NotImplementedError("this dialect has no vectors")

    def prefetch(self, address: str) -> str:
        return ""

    def pause(self) -> str:
        return ""

    def subgroup_exchange(self, word: str, mask: int) -> str:
        raise NotImplementedError("this dialect has no subgroups")

    # Matrices. Each of these gives a statement, but for `matrix_element`.

    def read_in_order(self, kernel: Kernel) -> frozenset[kn.Buffer]:
        """Return the arguments whose loads must stay on their side of a barrier, and so are not `restrict`."""
        return frozenset()

    def matrix_zero(self, name: str, matrix: kn.Fragment) -> str:
        raise NotImplementedError("this dialect has no matrices")

    def matrix_load(self, name: str, address: str, load: kn.MatrixLoad) -> str:
        raise NotImplementedError("this dialect loads no matrices")

    def matrix_of_words(self, name: str, words: Sequence[str], matrix: kn.Fragment) -> str:
        raise NotImplementedError("this dialect's matrices are opaque")

    def matrix_multiply_add(self, total: str, left: str, right: str, unit: MatrixUnit) -> str:
        raise NotImplementedError("this dialect has no matrices")

    def matrix_element(self, name: str, number: int) -> str:
        return f"{name}.s{number}"

    def matrix_store(self, name: str, address: str, store: kn.MatrixStore) -> str:
        raise NotImplementedError("this dialect stores no matrices")

    def matrix_scale(self, name: str, address: str, scale: kn.MatrixScale) -> str:
        raise NotImplementedError("this dialect scales no matrices")
