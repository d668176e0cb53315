"""What the compiler knows about a device: limits and features, as data."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

Dialect = Literal["opencl", "metal", "vulkan"]
Family = Literal["gpu", "cpu"]


class Fault(Enum):
    """What a driver's compiler gets wrong, and legalisation keeps it from seeing."""

    VECTORISES_WRONGLY = auto()
    MOVES_LOADS_PAST_BARRIERS = auto()
    SHARES_NEGATIONS_ACROSS_BARRIERS = auto()
    JOINS_SINE_AND_COSINE = auto()
    CANNOT_CHECK_QUOTIENTS = auto()


@dataclass(frozen=True, slots=True)
class Target:
    """The defaults are the smallest GPU that we support."""

    name: str = "minimal GPU"
    driver_version: str = ""
    dialect: Dialect = "opencl"
    family: Family = "gpu"
    faults: tuple[Fault, ...] = ()
    compute_units: int = 8
    max_group_size: int = 256
    local_memory_bytes: int = 32 * 1024
    memory_bytes: int = 1 << 30
    max_buffer_bytes: int = 1 << 28
    # Buffers and scalars that one kernel can be given.
    max_kernel_arguments: int = 31
    # 32-bit lanes in one of a CPU's vector registers; 1 on a GPU.
    vector_lanes: int = 1
    # Work-items that reduce together without local memory; 0 where unknown or not fixed.
    subgroup_size: int = 0
    has_matrix_units: bool = False
    has_f64: bool = False
    has_f16: bool = False
    # Whether it converts between f16 and f32 by itself, to nearest even.
    converts_f16: bool = True
    # Whether a multiply-add is one instruction that rounds once.
    fuses_multiply_add: bool = True
    # Whether f32 division and square root round correctly, with the driver's build options.
    exact_divide_sqrt: bool = False

    @property
    def kind_of_kernels(self) -> str:
        """Such as `opencl-gpu`."""
        return f"{self.dialect}-{self.family}"
