"""This dialect is OpenCL C 1.2. A vector of booleans is a vector of int32 masks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

from anygpu.compiler.emit.c.dialect import Dialect
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel.nodes import Kernel, Space

# They need no extension, unlike arithmetic on `half`.
_HALF_FUNCTIONS = {
    Fn.HALF_TO_FLOAT: "static inline float{n} half_to_float_{lanes}(ushort{n} x) "
    "{{ return vload_half{n}(0, (half *)&x); }}",
    Fn.FLOAT_TO_HALF: "static inline ushort{n} float_to_half_{lanes}(float{n} x) "
    "{{ ushort{n} bits; vstore_half{n}_rte(x, 0, (half *)&bits); return bits; }}",
}
_DOT_I16 = """\
static inline int{n} dot_i16_{lanes}(int{n} a, int{n} b, int{n} total) {{
  typedef short halves __attribute__((ext_vector_type({twice})));
  typedef int wide __attribute__((ext_vector_type({twice})));
  const wide x = __builtin_convertvector(__builtin_astype(a, halves), wide);
  const wide products = x * __builtin_convertvector(__builtin_astype(b, halves), wide);
  return as_int{n}(as_uint{n}(products.even) + as_uint{n}(products.odd) + as_uint{n}(total));
}}"""
# No C leads LLVM to these two instructions, so they are asked for by their intrinsics' names.
_DOT_BYTES = """\
typedef char bytes __attribute__((ext_vector_type(64)));
int16 vpdpbusd(int16, bytes, bytes) __asm("llvm.x86.avx512.vpdpbusd.512");
#define dot_bytes_16(a, b, total) vpdpbusd(total, __builtin_astype(a, bytes), __builtin_astype(b, bytes))"""
_DOT_BF16 = """\
typedef __bf16 bfloats __attribute__((ext_vector_type(32)));
float16 vdpbf16ps(float16, bfloats, bfloats) __asm("llvm.x86.avx512bf16.dpbf16ps.512");
#define dot_bf16_16(a, b, total) vdpbf16ps(total, __builtin_astype(a, bfloats), __builtin_astype(b, bfloats))"""
_HELPERS = {**_HALF_FUNCTIONS, Fn.DOT_I16: _DOT_I16, Fn.DOT_BYTES: _DOT_BYTES, Fn.DOT_BF16: _DOT_BF16}


class OpenCL(Dialect):
    function_names: ClassVar[Mapping[Fn, str]] = {
        Fn.ABS: "fabs",
        Fn.REM: "fmod",
        Fn.MULTIPLY_ADD: "fma",
        Fn.MAX_NUMBER: "fmax",
        Fn.ROUGH_EXP: "native_exp",
        Fn.ROUND_EVEN: "rint",
        Fn.ROUND_AWAY: "round",
        Fn.COUNT_LEADING_ZEROS: "clz",
        Fn.MUL_HIGH: "mul_hi",
    }
    address_spaces: ClassVar[Mapping[Space, str]] = {space: f"__{space.value}" for space in Space}
    restrict = "restrict"
    group_number = "get_group_id(1) * get_num_groups(0) + get_group_id(0)"
    item_number = "get_local_id(0)"

    prelude = ""
    f64_prelude = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
    hidden_zero = "get_global_offset(0)"  # our launches have no offset
    varying_zero = "get_global_offset(0) & get_local_id(0)"

    def signature(self, name: str, kernel: Kernel, buffers: Sequence[str], scalars: Sequence[str]) -> str:
        # Told that a kernel has its own vectors, Intel's CPU driver does not make vectors of work-items.
        hint = "" if kernel.may_be_vectorised else " __attribute__((vec_type_hint(float16)))"
        parameters = ",".join(f"\n    {each}" for each in (*buffers, *(f"const int {scalar}" for scalar in scalars)))
        size = f"__attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))"
        return f"__kernel {size}{hint}\nvoid {name}({parameters})"

    def barrier(self, orders_global_memory: bool) -> str:
        return f"barrier({_fenced(orders_global_memory)});"

    def fence(self, orders_global_memory: bool) -> str:
        return f"mem_fence({_fenced(orders_global_memory)});"

    def atomic(self, fn: Fn, address: str, value: str, space: Space, dtype: DType) -> str:
        return f"atomic_{fn}({address}, {value});"

    def prefetch(self, address: str) -> str:
        return f"prefetch({address}, 1);"

    def bitcast(self, x: str, dtype: DType, lanes: int) -> str:
        return f"as_{self.type_name(dtype, lanes)}({x})"

    def private_array(self, dtype: DType, name: str, size: int) -> str:
        alignment = " __attribute__((aligned(64)))" if size > 64 else ""
        return f"{self.element_type(dtype)} {name}[{size}]{alignment};"

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        suffix = lanes if lanes > 1 else ""
        if fn not in _HELPERS:
            return super().call(fn, operands, dtype, lanes)
        self.helpers[_HELPERS[fn].format(n=suffix, lanes=lanes, twice=2 * lanes)] = None
        return f"{fn}_{lanes}({', '.join(operands)})"

    def convert(self, x: str, source: DType, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return super().convert(x, source, dtype, lanes)
        return f"convert_{self.type_name(dtype, lanes)}({'-' if source is DType.BOOL else ''}{x})"

    def truth(self, comparison: str, compared: DType, lanes: int) -> str:
        return (
            comparison
            if lanes == 1 or _is_mask_wide(compared)
            else self.convert(comparison, compared.signed, DType.I32, lanes)
        )

    def select(self, condition: str, yes: str, no: str, dtype: DType, lanes: int) -> str:
        if lanes > 1 and not _is_mask_wide(dtype):
            condition = self.convert(condition, DType.I32, dtype.signed, lanes)
        return super().select(condition, yes, no, dtype, lanes)

    def vector(self, elements: Sequence[str], dtype: DType, lanes: int) -> str:
        if dtype is DType.BOOL:
            elements = [f"-(int){x}" for x in elements]
        return f"(({self.type_name(dtype, lanes)})({', '.join(elements)}))"

    def shuffle(self, operands: Sequence[str], picks: Sequence[int], dtype: DType, lanes: int) -> str:
        parts = []
        for operand, run in itertools.groupby(picks, lambda pick: pick // lanes):
            digits = "".join(f"{pick % lanes:x}" for pick in run)
            while digits:
                length = 1 << (len(digits).bit_length() - 1)  # a swizzle must have the length of a vector type
                parts.append(f"{operands[operand]}.s{digits[:length]}")
                digits = digits[length:]
        return parts[0] if len(parts) == 1 else f"({self.type_name(dtype, len(picks))})({', '.join(parts)})"

    def vector_at(self, address: str, space: Space, dtype: DType, lanes: int) -> str:
        vector = f"{self.element_type(dtype)}{lanes}"
        self.helpers[f"typedef {vector} __attribute__((aligned(1), may_alias)) unaligned_{vector};"] = None
        return f"*({self.address_spaces[space]} unaligned_{vector} *)({address})"


def _fenced(orders_global_memory: bool) -> str:
    return f"CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' if orders_global_memory else ''}"


def _is_mask_wide(dtype: DType) -> bool:
    return dtype is DType.BOOL or dtype.bits == 32
