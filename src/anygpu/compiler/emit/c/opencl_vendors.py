"""Each vendor's OpenCL compiler spells subgroups and matrix instructions in its own way."""

from collections import Counter
from collections.abc import Sequence

from anygpu.compiler.emit.c.opencl import OpenCL
from anygpu.compiler.emit.c.opencl_clang import Clang
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.target import Fault, MatrixUnit, Target, Vendor

_AMD_PAUSE = """\
#ifdef __has_builtin
#if __has_builtin(__builtin_amdgcn_sched_barrier)
#define PAUSE __builtin_amdgcn_sched_barrier(0)
#endif
#endif
#ifndef PAUSE
#define PAUSE
#endif"""
# With more matrices of sums, or more stages that each keep their addresses through a loop, an Intel GPU's thread
# needs more than its usual 128 registers. A GPU that has no more ignores the request.
_MOST_IN_FEW_REGISTERS = {kn.MatrixZero: 8, kn.Barrier: 24}
_PTX_PAIRS = {
    Fn.HALF_PAIR: "{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }",
    Fn.BFLOAT_PAIR: "cvt.rn.bf16x2.f32 %0, %2, %1;",
}


class _WithMatrices(OpenCL):
    """In this dialect a matrix is a vector of each work-item's part: words for an operand, and elements for sums."""

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        if fn is Fn.HALF_PAIR:
            return f"as_uint({super().call(Fn.FLOAT_TO_HALF, [self.vector(operands, dtype, 2)], dtype, 2)})"
        return super().call(fn, operands, dtype, lanes)

    def matrix_zero(self, name: str, matrix: kn.Fragment) -> str:
        vector = self.type_name(matrix.dtype, matrix.unit.m * matrix.unit.n // self.subgroup_size)
        return f"{vector} {name} = ({vector})(0);"

    def matrix_of_words(self, name: str, words: Sequence[str], matrix: kn.Fragment) -> str:
        vector = self.type_name(DType.U32, len(words))
        return f"{vector} {name} = ({vector})({', '.join(words)});"


class Nvidia(_WithMatrices):
    """NVIDIA's dialect uses inline PTX."""

    def read_in_order(self, kernel: Kernel) -> frozenset[kn.Buffer]:
        """Return the arguments that are prefetched: loaded in a loop that has a barrier, and held in registers.

        To save registers, the assembler moves the load of a `restrict` constant down past barriers and products.
        """
        loops = (list(kn.walk(each.body)) for each in kn.walk(kernel.body) if isinstance(each, kn.For))
        scopes = (
            x for body in loops if any(isinstance(x, kn.Barrier) for x in body) for x in body if isinstance(x, kn.If)
        )
        fetches = (
            x for x in scopes if any(isinstance(s, kn.Store) and s.buffer.space is kn.Space.PRIVATE for s in x.body)
        )
        values = (each.value for fetch in fetches for each in kn.walk(fetch.body) if isinstance(each, kn.Let))
        return frozenset(each.buffer for each in values if isinstance(each, kn.Load | kn.LoadWords))

    def call(self, fn: Fn, operands: Sequence[str], dtype: DType, lanes: int) -> str:
        if fn is Fn.ROUGH_EXP:
            return _ptx_value("float", "ex2.approx.ftz.f32 %0, %1;", f"{operands[0]} * M_LOG2E_F")
        if fn in _PTX_PAIRS:
            return _ptx_value("uint", _PTX_PAIRS[fn], *operands)
        return super().call(fn, operands, dtype, lanes)

    def subgroup_exchange(self, word: str, mask: int) -> str:
        shuffle = f'__asm__ volatile("shfl.sync.bfly.b32 %0, %1, {mask}, 31, -1;" : "=r"(theirs) : "r"({word}));'
        return f"({{ uint theirs; {shuffle} theirs; }})"

    def matrix_load(self, name: str, address: str, load: kn.MatrixLoad) -> str:
        """Return an `ldmatrix`, which loads blocks of 8 lines by 16 bytes. Each work-item gives the address of a line.

        A fragment's blocks go along its side first, and then along k.
        """
        unit, is_transposed = load.matrix.unit, load.arrangement is kn.Arrangement.ACROSS_K
        down = (unit.m if load.matrix.role is kn.Role.LEFT else unit.n) // 8
        count, lane = down * unit.k * unit.operands.nbytes // 16, "(uint)get_local_id(0)"
        on_side, along_k = f"{lane} / 8 % {down}", f"{lane} / {8 * down} % {count // down}"
        lines, words = (along_k, on_side) if is_transposed else (on_side, along_k)
        line = f"{address} + ({lines} * 8 + {lane} % 8) * {load.pitch} + {words} * 4"
        registers = ", ".join(f"%{i}" for i in range(count))
        shape = f"m8n8.x{count}{'.trans' if is_transposed else ''}"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{{registers}}}, [%{count}];"
        outputs = ", ".join(f'"=r"({name}.s{i})' for i in range(count)) if count > 1 else f'"=r"({name})'
        statement = f'__asm__ volatile("{text}" : {outputs} : "r"((uint)(size_t)({line})) : "memory");'
        return f"{self.type_name(DType.U32, count)} {name}; {statement}"

    def matrix_multiply_add(self, total: str, left: str, right: str, unit: MatrixUnit) -> str:
        operands = {DType.I8: "s8", DType.U8: "u8"}.get(unit.operands, str(unit.operands))
        sums, kind = ("f32", "f") if unit.accumulator.is_float else ("s32", "r")
        words = unit.k * unit.operands.nbytes // 16  # of the right side; the left has twice as many
        inputs = [f"{left}.s{i}" for i in range(2 * words)] + ([f"{right}.s0", f"{right}.s1"] if words > 1 else [right])
        c, a, b = (
            "{" + ", ".join(f"%{i}" for i in range(*span)) + "}"
            for span in ((0, 4), (4, 4 + 2 * words), (4 + 2 * words, 4 + 3 * words))
        )
        text = f"mma.sync.aligned.m16n8k{unit.k}.row.col.{sums}.{operands}.{operands}.{sums} {c}, {a}, {b}, {c};"
        outputs = ", ".join(f'"+{kind}"({total}.s{i})' for i in range(4))
        given = ", ".join(f'"r"({each})' for each in inputs)
        return f'__asm__ volatile("{text}" : {outputs} : {given});'


def _ptx_value(type: str, instruction: str, *floats: str) -> str:
    kind, given = "f" if type == "float" else "r", ", ".join(f'"f"({x})' for x in floats)
    return f'({{ {type} result; __asm__("{instruction}" : "={kind}"(result) : {given}); result; }})'


class Amd(_WithMatrices):
    """AMD's dialect uses LLVM's built-in functions."""

    def pause(self) -> str:
        self.helpers[_AMD_PAUSE] = None
        return "PAUSE;"

    def subgroup_exchange(self, word: str, mask: int) -> str:
        # The pattern keeps all five bits of the lane's number, and then flips those of the mask.
        return f"(uint)__builtin_amdgcn_ds_swizzle((int){word}, {mask << 10 | 31:#x})"

    def matrix_multiply_add(self, total: str, left: str, right: str, unit: MatrixUnit) -> str:
        is_rdna4 = unit.instruction == "wmma.gfx12"
        count, suffix = (8, "w32_gfx12") if is_rdna4 else (16, "w32")
        if unit.accumulator.is_float:
            self.helpers["#pragma OPENCL EXTENSION cl_khr_fp16 : enable"] = None
            cast = f"as_{'half' if unit.operands is DType.F16 else 'short'}{count}"
            call = f"f32_16x16x16_{unit.operands}_{suffix}({cast}({left}), {cast}({right}), {total})"
            return f"{total} = __builtin_amdgcn_wmma_{call};"
        a, b = (f"{str(unit.operands.is_signed).lower()}, as_int{count // 4}({x})" for x in (left, right))
        return f"{total} = __builtin_amdgcn_wmma_i32_16x16x16_iu8_{suffix}({a}, {b}, {total}, false);"


class Intel(_WithMatrices):
    """Intel's dialect uses cl_intel_subgroups, and the extensions for matrices and for block reads of local memory."""

    def signature(self, name: str, kernel: Kernel, buffers: Sequence[str], scalars: Sequence[str]) -> str:
        counts = Counter(map(type, kn.walk(kernel.body)))
        # Left to itself, its compiler runs some tiles of multiply-adds 32 wide, and spills.
        width = self.subgroup_size if kernel.uses_subgroups or counts[kn.Pause] else 0
        attributes = f"__attribute__((intel_reqd_sub_group_size({width})))\n" if width else ""
        if any(counts[kind] > most for kind, most in _MOST_IN_FEW_REGISTERS.items()):
            attributes += '__attribute__((annotate("num-thread-per-eu 4")))\n'
        return attributes + super().signature(name, kernel, buffers, scalars)

    def subgroup_exchange(self, word: str, mask: int) -> str:
        return f"intel_sub_group_shuffle_xor({word}, {mask}u)"

    def matrix_load(self, name: str, address: str, load: kn.MatrixLoad) -> str:
        """Return a block read of a matrix.

        Eight lines lie one after another, and each work-item takes an equal part of each.
        """
        element, suffix = ("int", "") if load.pitch == self.subgroup_size else ("short", "_us")
        pointer = f"(const {self.address_spaces[load.buffer.space]} u{element} *){address}"
        return f"{element}8 {name} = as_{element}8(intel_sub_group_block_read{suffix}8({pointer}));"

    def matrix_of_words(self, name: str, words: Sequence[str], matrix: kn.Fragment) -> str:
        return f"int8 {name} = as_int8((uint8)({', '.join(words)}));"

    def matrix_multiply_add(self, total: str, left: str, right: str, unit: MatrixUnit) -> str:
        function = f"intel_sub_group_{unit.operands}_{unit.operands}_matrix_mad_k{unit.k}"
        return f"{total} = {function}({left}, {right}, {total});"


def opencl_of(target: Target) -> type[OpenCL]:
    dialects: dict[Vendor, type[OpenCL]] = {"nvidia": Nvidia, "amd": Amd, "intel": Intel}
    return dialects.get(target.vendor, Clang if Fault.BUILDS_CALLS_SLOWLY in target.faults else OpenCL)
