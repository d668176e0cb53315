"""From what each API tells of a device to the features of its Target."""

import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from anygpu.ir.dtypes import DType
from anygpu.ir.target import Dialect, Instruction, MatrixUnit, Target, Vendor

INTEL = 0x8086
_VENDORS: dict[int, Vendor] = {0x10DE: "nvidia", 0x1002: "amd", INTEL: "intel", 0x106B: "apple"}
_QUALCOMM = 0x5143
_AMD_OWN_DRIVERS = (1, 2)  # as a VkDriverId
# By VkComponentTypeKHR.
_COMPONENTS = {0: DType.F16, 1: DType.F32, 3: DType.I8, 5: DType.I32, 7: DType.U8, 9: DType.U32, 1000141000: DType.BF16}
_SUMS = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.F32: DType.F32, DType.I8: DType.I32, DType.U8: DType.U32}
# By VkShaderFloatControlsIndependence: the widths of float that must have one mode.
_TOGETHER: dict[int, list[tuple[int, ...]]] = {0: [(16, 64), (32,)], 1: [(16,), (32,), (64,)], 2: [(16, 32, 64)]}
# These Turing cards take the matrix instructions, and run them far more slowly than multiply-adds.
_WITHOUT_TENSOR_CORES = r"GTX 16\d\d|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b|\bTU11[67]"
# NVIDIA's OpenCL compiler adds a few bytes of its own to a kernel's local memory.
_NVIDIA_LOCAL_RESERVE = 64
_LARGEST_GROUP = 256


class Features:
    """The words that core/drivers/driver.h describes."""

    def __init__(self, text: str) -> None:
        self._values: dict[str, list[str]] = defaultdict(list)
        for name, _, value in (word.partition("=") for word in text.split()):
            self._values[name].append(value)

    def has(self, *names: str) -> bool:
        return all(name in self._values for name in names)

    def values(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def forget(self, name: str) -> None:
        self._values.pop(name, None)

    def number(self, name: str, default: int = 0) -> int:
        return next(map(int, self.values(name)), default)


def with_features(target: Target, features: Features) -> Target:
    """`target` has what every API tells."""
    target = _BY_DIALECT[target.dialect](target, features)
    return replace(target, has_rough_exp=target.vector_lanes == 1)


def with_dot_products(target: Target) -> Target:
    """Return the target of a driver that can reach this processor's instructions for dot products of words."""
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__.get
    is_wide = target.vector_lanes == 16
    return replace(
        target,
        multiplies_pairs=True,
        multiplies_bytes=is_wide and has("AVX512VNNI", False),
        # Intel's cores are reported to run the instruction no quicker than the two multiply-adds.
        multiplies_bfloats=is_wide and has("AVX512BF16", False) and "AMD" in target.name,
    )


def _units(instruction: Instruction, m: int, n: int, depths: dict[DType, int]) -> tuple[MatrixUnit, ...]:
    return tuple(MatrixUnit(instruction, dtype, _SUMS[dtype], m, n, k) for dtype, k in depths.items())


def _of_metal(target: Target, features: Features) -> Target:
    if not features.has("apple7"):
        return target
    # We ask for the language that has bfloat from macOS 15 on.
    has_bfloat = any(int(major) >= 15 for major in re.findall(r"(\d+)\.\d", target.driver_version)[:1])
    dtypes = [DType.F32, DType.F16, DType.BF16] if has_bfloat else [DType.F32, DType.F16]
    return replace(
        target, vendor="apple", subgroup_size=32, matrix_units=_units("simdgroup", 8, 8, dict.fromkeys(dtypes, 8))
    )


def _of_opencl(target: Target, features: Features) -> Target:
    """Only a vendor's own compiler takes that vendor's instructions, and only it has the vendor's extensions."""
    if target.vector_lanes > 1:  # a CPU, whose driver need not own to its `fma`: the self-test finds out
        return target
    target, vendor = replace(target, fuses_multiply_add=features.has("fma")), _VENDORS.get(features.number("vendor"))
    usual = {DType.F16: 16, DType.BF16: 16, DType.I8: 32}
    if vendor == "nvidia" and (capability := features.number("sm")) >= 50:
        depths = usual if capability >= 80 else {DType.F16: 8} if capability >= 75 else {}
        units = () if re.search(_WITHOUT_TENSOR_CORES, target.name) else _units("mma.sync", 16, 8, depths)
        local_bytes = target.local_memory_bytes - _NVIDIA_LOCAL_RESERVE
        return replace(target, vendor=vendor, subgroup_size=32, matrix_units=units, local_memory_bytes=local_bytes)
    if vendor == "amd" and features.has("wavefront"):
        instructions: dict[str, Instruction] = {"gfx11": "wmma", "gfx12": "wmma.gfx12"}
        instruction = instructions.get(target.name[:5]) if features.number("wavefront") == 32 else None
        units = _units(instruction, 16, 16, dict.fromkeys(usual, 16)) if instruction else ()
        return replace(target, vendor=vendor, subgroup_size=32, matrix_units=units)  # or half of a wider wave
    if vendor == "intel" and features.has("cl_intel_subgroups") and "16" in features.values("subgroup"):
        # The narrowest is a register's width. A wider one spills a tile, and the matrix instructions refuse it.
        width = min(map(int, features.values("subgroup")))
        has_units = features.has("cl_intel_subgroup_matrix_multiply_accumulate", "cl_intel_subgroup_local_block_io")
        units = _units("dpas", 8, width, usual) if has_units else ()
        return replace(target, vendor=vendor, subgroup_size=width, matrix_units=units)
    return target


def _of_vulkan(target: Target, features: Features) -> Target:
    vendor, most = (
        _VENDORS.get(features.number("vendor"), ""),
        features.number("maxComputeWorkgroupSubgroups", _LARGEST_GROUP),
    )
    widths = [
        width for width in map(int, features.values("subgroup")) if width * most >= _LARGEST_GROUP and 4 <= width <= 64
    ]
    width = min(widths, key=lambda each: abs(each - (16 if vendor == "intel" else 32)), default=0)
    return replace(
        target,
        family="gpu",
        vendor=vendor,
        max_bound_bytes=min(features.number("maxStorageBufferRange"), 2**31 - 1) // 16 * 16,
        vector_lanes=1,
        subgroup_size=width,
        matrix_units=tuple(_cooperative_units(target, features)) if width and _has_real_units(target, features) else (),
        converts_f16=target.has_f16 and features.has("shaderSignedZeroInfNanPreserveFloat16"),
        exact_divide_sqrt=False,
        float_modes=tuple(_float_modes(target, features)),
    )


def _has_real_units(target: Target, features: Features) -> bool:
    """Arc A, Radeons before RDNA 3 and Adreno list matrices that are reported to be slow or wrong."""
    if features.number("driverID") in _AMD_OWN_DRIVERS:
        return bool(re.search(r"\b(RX [79]\d{3}|W7\d{3}|R9\d{3}|[78][4-9]0M|80[456]0S)", target.name))
    is_arc_a = _VENDORS.get(features.number("vendor")) == "intel" and "8" in features.values("subgroup")
    return not (is_arc_a or features.number("vendor") == _QUALCOMM or re.search(_WITHOUT_TENSOR_CORES, target.name))


def _cooperative_units(target: Target, features: Features) -> Iterator[MatrixUnit]:
    """The largest shape for each type."""
    shapes = [tuple(map(int, each.split(","))) for each in features.values("matrix")]
    is_usable = {DType.F16: target.has_f16, DType.BF16: features.has("shaderBFloat16CooperativeMatrix")}
    for operands, sums in _SUMS.items():
        fitting = [
            MatrixUnit("cooperative", operands, sums, m, n, k)
            for a, c, m, n, k in shapes
            if (_COMPONENTS.get(a), _COMPONENTS.get(c)) == (operands, sums) and all(x in (8, 16, 32) for x in (m, n, k))
        ]
        if fitting and is_usable.get(operands, True):
            yield max(fitting, key=lambda unit: (unit.m * unit.n, unit.k))


def _float_modes(target: Target, features: Features) -> Iterator[tuple[str, int]]:
    widths = {16: features.has("shaderSignedZeroInfNanPreserveFloat16"), 32: True, 64: target.has_f64}
    yield from (("SignedZeroInfNanPreserve", width) for width, is_asked in widths.items() if is_asked)
    for mode, independence, unwanted in (
        ("RoundingModeRTE", "roundingMode", 0),
        ("DenormPreserve", "denormBehavior", 32),
    ):
        for group in _TOGETHER[features.number(f"{independence}Independence", 2)]:
            together = [width for width in group if width != 64 or target.has_f64]
            if unwanted not in together and features.has(*(f"shader{mode}Float{width}" for width in together)):
                yield from ((mode, width) for width in together)


_BY_DIALECT: dict[Dialect, Callable[[Target, Features], Target]] = {
    "opencl": _of_opencl,
    "metal": _of_metal,
    "vulkan": _of_vulkan,
}
