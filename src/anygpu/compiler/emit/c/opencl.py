"""OpenCL C 1.2. A vector of booleans is a vector of int32 masks."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from anygpu.compiler.emit.c.dialect import SCALAR_TYPES, Dialect
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import Space
from anygpu.ir.target import Target

_HALF_CONVERSION = re.compile(r"\b(half_to_float|float_to_half)(\d*)\(")
_HALF_FUNCTIONS = {
    "half_to_float": "static inline float{n} half_to_float{n}(ushort{n} x) {{ return vload_half{n}(0, (half *)&x); }}",
    "float_to_half": "static inline ushort{n} float_to_half{n}(float{n} x) "
    "{{ ushort{n} bits; vstore_half{n}_rte(x, 0, (half *)&bits); return bits; }}",
}
_UNALIGNED = re.compile(r"\bunaligned_(\w+)")


class OpenCL(Dialect):
    suffix = ".cl"
    function_names: ClassVar[Mapping[Fn, str]] = {
        Fn.ABS: "fabs",
        Fn.REM: "fmod",
        Fn.ROUND_EVEN: "rint",
        Fn.ROUND_AWAY: "round",
        Fn.COUNT_LEADING_ZEROS: "clz",
        Fn.MUL_HIGH: "mul_hi",
    }
    address_spaces: ClassVar[Mapping[Space, str]] = {space: f"__{space.value}" for space in Space}
    restrict = "restrict"
    group_number = "get_group_id(1) * get_num_groups(0) + get_group_id(0)"
    item_number = "get_local_id(0)"

    def __init__(self, *, on_cpu: bool = False, on_simulator: bool = False, has_barriers: bool = True) -> None:
        self._on_cpu, self._on_simulator, self._has_barriers = on_cpu, on_simulator, has_barriers

    def for_target(self, target: Target) -> Dialect:
        return OpenCL(on_cpu=target.is_cpu, on_simulator=target.is_simulator, has_barriers=target.family == "gpu")

    def prelude(self, source: str) -> str:
        lines = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if "double" in source else []
        for vector in sorted(set(_UNALIGNED.findall(source))):
            lines.append(f"typedef {vector} __attribute__((aligned(1), may_alias)) unaligned_{vector};")
        lines += [_HALF_FUNCTIONS[name].format(n=n) for name, n in sorted(set(_HALF_CONVERSION.findall(source)))]
        return "\n".join(lines)

    def signature(self, name: str, group_size: int, buffers: Sequence[str], scalars: Sequence[str]) -> str:
        # Told that a kernel has its own vectors, Intel's CPU driver does not make vectors of work-items. That
        # builds faster, and avoids a fault: it has miscompiled branches between barriers.
        hint = " __attribute__((vec_type_hint(float16)))" if self._on_cpu else ""
        parameters = ",".join(f"\n    {each}" for each in (*buffers, *(f"const int {scalar}" for scalar in scalars)))
        return f"__kernel __attribute__((reqd_work_group_size({group_size}, 1, 1))){hint}\nvoid {name}({parameters})"

    def barrier(self, orders_global_memory: bool) -> str:
        spaces = f"CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' if orders_global_memory else ''}"
        # Intel's CPU driver turns barriers into loops over work-items, then hoists loads past them. A fence stays.
        return f"barrier({spaces});{f' mem_fence({spaces});' if self._on_cpu else ''}"

    def bitcast(self, x: str, dtype: DType, lanes: int) -> str:
        return f"as_{self.type_name(dtype, lanes)}({x})"

    def type_name(self, dtype: DType, lanes: int = 1) -> str:
        if lanes == 1:
            return SCALAR_TYPES[dtype]
        return f"{SCALAR_TYPES[DType.I32 if dtype is DType.BOOL else dtype]}{lanes}"

    def private_array(self, dtype: DType, name: str, size: int) -> str:
        alignment = " __attribute__((aligned(64)))" if size > 64 else ""
        return f"{self.element_type(dtype)} {name}[{size}]{alignment};"

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        if fn in (Fn.HALF_TO_FLOAT, Fn.FLOAT_TO_HALF):
            return f"{fn}{lanes if lanes > 1 else ''}({operands[0]})"
        return super().call(fn, operands, dtype, lanes)

    def loop_pragmas(self, unroll: int) -> list[str]:
        if not self._on_cpu:
            return super().loop_pragmas(unroll)
        # The schedules have their own vectors, and Intel's loop vectoriser has given wrong sums.
        # Unrolling unasked takes a third of a CPU driver's build time, and gains nothing.
        return ["#pragma clang loop vectorize(disable)", *super().loop_pragmas(unroll or 1)]

    def negative(self, x: str, dtype: DType, lanes: int) -> str:
        if not (self._on_cpu and self._has_barriers):
            return super().negative(x, dtype, lanes)
        # Across a barrier, Intel's CPU driver keeps one negated float for all work-items. It finds negations in
        # `x * -1` too, so it must not see the sign at all. Our launches have no offset, but it cannot know that.
        sign = f"(({self.type_name(dtype.unsigned)})~get_global_offset(0) << {dtype.bits - 1})"
        return self.bitcast(f"{self.bitcast(x, dtype.unsigned, lanes)} ^ {sign}", dtype, lanes)

    def quotient(self, x: str, divisor: str) -> str:
        # LLVM pairs a quotient with its remainder by way of `freeze`, which Oclgrind cannot check. A call hides it.
        return super().quotient(f"max({x}, {x})" if self._on_simulator else x, divisor)

    def convert(self, x: str, source: DType, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return super().convert(x, source, dtype, lanes)
        return f"convert_{self.type_name(dtype, lanes)}({'-' if source is DType.BOOL else ''}{x})"

    def truth(self, comparison: str, compared: DType, lanes: int) -> str:
        return comparison if lanes == 1 or _is_mask_wide(compared) else f"convert_int{lanes}({comparison})"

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
        return f"*({self.address_spaces[space]} unaligned_{self.element_type(dtype)}{lanes} *)({address})"


def _is_mask_wide(dtype: DType) -> bool:
    return dtype is DType.BOOL or dtype.bits == 32
