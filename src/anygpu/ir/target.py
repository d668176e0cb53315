"""A Target is what the compiler knows about a device: limits and features, as data."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from anygpu.ir.dtypes import DType

Dialect = Literal["opencl", "metal", "vulkan"]
Family = Literal["gpu", "cpu"]
Vendor = Literal["", "amd", "apple", "intel", "nvidia"]
Instruction = Literal["cooperative", "simdgroup", "mma.sync", "wmma", "wmma.gfx12", "dpas"]


class Fault(Enum):
    """A Fault is what a driver's compiler does wrongly or slowly, and we keep it from seeing."""

    VECTORISES_WRONGLY = auto()
    MOVES_LOADS_PAST_BARRIERS = auto()
    SHARES_NEGATIONS_ACROSS_BARRIERS = auto()
    HOISTS_UNIFORM_LOADS = auto()
    LOADS_FOR_IDLE_LANES = auto()
    JOINS_SINE_AND_COSINE = auto()
    CANNOT_CHECK_QUOTIENTS = auto()
    CANNOT_CHECK_WIDE_STORES = auto()  # it stores an undefined vector first, and reports that
    LACKS_ROTATIONS = auto()  # which its own optimiser makes of two shifts
    UNROLLS_SLOWLY = auto()
    BUILDS_CALLS_SLOWLY = auto()  # it compiles a dozen regular expressions for each call in the source


class MatrixUnit(NamedTuple):
    """A subgroup adds the product of an `m` by `k` and a `k` by `n` matrix to its sums."""

    instruction: Instruction
    operands: DType
    accumulator: DType
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.operands} matrices"

    @property
    def is_opaque(self) -> bool:
        """This says whether it is left unsaid which work-item holds which element."""
        return self.instruction in ("cooperative", "simdgroup")


@dataclass(frozen=True, slots=True)
class Target:
    """A Target's defaults are those of the smallest GPU that we support."""

    name: str = "minimal GPU"
    driver_version: str = ""
    dialect: Dialect = "opencl"
    family: Family = "gpu"
    # Whose GPU it is. On OpenCL, only if the compiler is that vendor's too.
    vendor: Vendor = ""
    faults: tuple[Fault, ...] = ()
    compute_units: int = 8
    max_group_size: int = 256
    local_memory_bytes: int = 32 * 1024
    memory_bytes: int = 1 << 30
    max_buffer_bytes: int = 1 << 28
    # On Vulkan, a kernel that has a larger buffer reaches all of its buffers by their addresses.
    max_bound_bytes: int = 1 << 62
    # The most that one load or store moves; 0 if each element goes alone.
    widest_access_bytes: int = 16
    # Buffers and scalars that one kernel can be given.
    max_kernel_arguments: int = 31
    # 32-bit lanes in one of a CPU's vector registers; 1 on a GPU.
    vector_lanes: int = 1
    # Work-items that run together; 0 where unknown or not fixed.
    subgroup_size: int = 0
    # Whether a subgroup's work-items can read one another's values.
    has_exchanges: bool = True
    matrix_units: tuple[MatrixUnit, ...] = ()
    has_f64: bool = False
    has_f16: bool = False
    # Whether it converts between f16 and f32 by itself, to nearest even.
    converts_f16: bool = True
    # Whether a multiply-add is one instruction that rounds once.
    fuses_multiply_add: bool = True
    # Whether Fn.DOT_I16, Fn.DOT_BYTES and Fn.DOT_BF16 are quick on it. No other target is given them.
    multiplies_pairs: bool = False
    multiplies_bytes: bool = False
    multiplies_bfloats: bool = False
    # Whether its own exponential of an f32 is as good as Fn.ROUGH_EXP asks.
    has_rough_exp: bool = False
    # Whether f32 division and square root round correctly, with the driver's build options.
    exact_divide_sqrt: bool = False
    # The float controls that a Vulkan kernel asks for, each with a width of float.
    float_modes: tuple[tuple[str, int], ...] = ()

    @property
    def exchange_width(self) -> int:
        return self.subgroup_size if self.has_exchanges else 0

    @property
    def advice_on_large_arrays(self) -> str:
        is_capped = (self.vendor, self.dialect) == ("nvidia", "opencl")
        return (
            " NVIDIA's OpenCL allows a quarter of the memory; ANYGPU_DEVICE=vulkan may allow more." if is_capped else ""
        )

    @property
    def kind_of_kernels(self) -> str:
        """This names the dialect and the family, such as `opencl-gpu`."""
        return f"{self.dialect}-{self.family}"
