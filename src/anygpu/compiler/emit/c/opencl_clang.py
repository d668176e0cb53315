"""This dialect is OpenCL C with few calls: clang's own built-in functions stand in for the library's."""

from collections.abc import Sequence

from anygpu.compiler.emit.c.opencl import OpenCL
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn

# Each is exact, so it gives what the library's function gives. Only integers reach MIN and MAX, and only floats ABS.
_ELEMENTWISE = {Fn.FMA: "fma", Fn.MULTIPLY_ADD: "fma", Fn.MIN: "min", Fn.MAX: "max", Fn.ABS: "abs"}
_IF_BUILT_IN = """\
#if __has_builtin({built_in})
#define {name} {built_in}
#else
#define {name} {otherwise}
#endif"""


class Clang(OpenCL):
    """An older clang that lacks one of them calls the library."""

    labels_blocks = True

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        if fn not in _ELEMENTWISE:
            return super().call(fn, operands, dtype, lanes)
        name, built_in = _ELEMENTWISE[fn].upper(), f"__builtin_elementwise_{_ELEMENTWISE[fn]}"
        otherwise = self.function_names.get(fn, str(fn))
        self.helpers[_IF_BUILT_IN.format(name=name, built_in=built_in, otherwise=otherwise)] = None
        return f"{name}({', '.join(operands)})"

    def convert(self, x: str, source: DType, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return super().convert(x, source, dtype, lanes)
        return f"__builtin_convertvector({'-' if source is DType.BOOL else ''}{x}, {self.type_name(dtype, lanes)})"

    def prefetch(self, address: str) -> str:
        return f"__builtin_prefetch((const void *)(size_t){address}, 0, 2);"
