"""The Metal Shading Language, 2.3 and later. It has scalars only: no Metal device is a CPU."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from anygpu.compiler.emit.c.dialect import Dialect
from anygpu.compiler.emit.c.metal_maths import OWN_FUNCTIONS
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import Space

# Named in full, so that they stay accurate whatever the compiler's options come to mean.
_PRECISE = (Fn.SQRT, Fn.RSQRT, Fn.EXP, Fn.EXP2, Fn.LOG, Fn.LOG2, Fn.SIN, Fn.COS, Fn.TAN)
_POSITIONS = (
    "uint3 group_position [[threadgroup_position_in_grid]]",
    "uint3 group_counts [[threadgroups_per_grid]]",
    "uint item_position [[thread_index_in_threadgroup]]",
)


class Metal(Dialect):
    suffix = ".metal"
    function_names: ClassVar[Mapping[Fn, str]] = {
        Fn.ABS: "fabs",
        Fn.ROUND_EVEN: "rint",
        Fn.ROUND_AWAY: "round",
        Fn.COUNT_LEADING_ZEROS: "clz",
        Fn.MUL_HIGH: "mulhi",
        **{fn: f"precise::{fn}" for fn in _PRECISE},
        **{fn: f"own_{fn}" for fn in OWN_FUNCTIONS},
    }
    address_spaces: ClassVar[Mapping[Space, str]] = {
        Space.GLOBAL: "device",
        Space.LOCAL: "threadgroup",
        Space.PRIVATE: "thread",
    }
    restrict = ""  # buffers never alias in this language
    group_number = "group_position.y * group_counts.x + group_position.x"
    item_number = "item_position"

    def prelude(self, source: str) -> str:
        used = [text for fn, text in OWN_FUNCTIONS.items() if f"{self.function_names[fn]}(" in source]
        return "\n".join(["#include <metal_stdlib>", "using namespace metal;", *used])

    def signature(self, name: str, group_size: int, buffers: Sequence[str], scalars: Sequence[str]) -> str:
        arguments = (*buffers, *(f"constant int &{scalar}" for scalar in scalars))
        bound = (f"{argument} [[buffer({number})]]" for number, argument in enumerate(arguments))
        parameters = ",".join(f"\n    {each}" for each in (*bound, *_POSITIONS))
        # Told the size, the compiler leaves enough registers for that many threads.
        return f"[[kernel, max_total_threads_per_threadgroup({group_size})]]\nvoid {name}({parameters})"

    def barrier(self, orders_global_memory: bool) -> str:
        also = " | mem_flags::mem_device" if orders_global_memory else ""
        return f"threadgroup_barrier(mem_flags::mem_threadgroup{also});"

    def bitcast(self, x: str, dtype: DType, lanes: int) -> str:
        return f"as_type<{self.type_name(dtype)}>({x})"

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        if fn is Fn.HALF_TO_FLOAT:
            return f"(float)as_type<half>({operands[0]})"
        if fn is Fn.FLOAT_TO_HALF:
            return f"as_type<ushort>((half){operands[0]})"
        return super().call(fn, operands, dtype, lanes)

    def subgroup_exchange(self, x: str, dtype: DType, mask: int) -> str:
        name = self.type_name(dtype)
        if dtype.bits < 32:
            return f"({name})simd_shuffle_xor((uint){x}, {mask})"
        # The function takes no 64-bit type, and by the letter of the specification no float.
        return f"as_type<{name}>(simd_shuffle_xor(as_type<{'uint2' if dtype.bits == 64 else 'uint'}>({x}), {mask}))"

    def matrix_zero(self, matrix: str) -> str:
        return f"simdgroup_float8x8 {matrix} = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);"

    def matrix_load(self, matrix: str, address: str, pitch: int) -> str:
        return f"simdgroup_float8x8 {matrix}; simdgroup_load({matrix}, {address}, {pitch});"

    def matrix_multiply_add(self, total: str, left: str, right: str) -> str:
        return f"simdgroup_multiply_accumulate({total}, {left}, {right}, {total});"

    def matrix_store(self, matrix: str, address: str, pitch: int) -> str:
        return f"simdgroup_store({matrix}, {address}, {pitch});"
