"""What the compiler knows about a device: limits and features, as data."""

from dataclasses import dataclass
from typing import Literal

Dialect = Literal["opencl", "metal"]
Family = Literal["gpu", "cpu"]


@dataclass(frozen=True, slots=True)
class Target:
    """The defaults are the smallest GPU that we support."""

    name: str = "minimal GPU"
    driver_version: str = ""
    dialect: Dialect = "opencl"
    family: Family = "gpu"
    # Whether the device is a CPU, whichever family it runs.
    is_cpu: bool = False
    # Whether it only interprets kernels, to check them.
    is_simulator: bool = False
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
    # Whether f32 division and square root round correctly, with the driver's build options.
    exact_divide_sqrt: bool = False
