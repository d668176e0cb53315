"""What the core has done in this process, for tests and benchmarks."""

from __future__ import annotations

import ctypes
import dataclasses
from dataclasses import dataclass

from anygpu.runtime.core.bridge import core


@dataclass(frozen=True, slots=True)
class Counters:
    """In the order of core/base/counters.h. Subtract an earlier reading to count what lies between."""

    executions: int
    launches: int
    uploads: int  # copies from the host to a device, for any reason
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    device_copies: int
    device_copied_bytes: int
    decisions: int  # scalars read to steer a loop or a branch; each is a download too
    host_steps: int
    exchanges: int
    programs_built: int  # from source
    kernels_built: int  # in those
    programs_loaded: int  # from a cached binary
    allocations: int  # that the pool passed on to the driver
    live_executables: int
    waits: int  # for the device, by the thread that enqueues
    submissions: int  # of command buffers, on Metal and Vulkan
    barriers: int  # between commands, on Vulkan
    slabs: int  # Vulkan's own allocations, which ours are cut from

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(a - b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)))


def read_counters() -> Counters:
    """Waits for all work that has been submitted."""
    core().anygpu_drain()
    return Counters(*(ctypes.c_int64 * len(dataclasses.fields(Counters))).from_address(core().anygpu_counters()))
