"""This module holds the model of a device: how long a launch takes, and the questions that both families of schedules
answer.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar, Self

from anygpu.compiler.cost.architectures import Architecture
from anygpu.compiler.cost.library import Factorisation
from anygpu.compiler.cost.problems import FlashShape
from anygpu.compiler.cost.work import KernelCounter, Work
from anygpu.compiler.integers import ceil_div
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.target import Target

# Below this many elements a kernel is plain scalar code, which builds fastest and serves any size.
SCALAR_ELEMENTS = 512
# A smaller transpose stays in the first cache however it is walked.
LEAST_TRANSPOSED_ELEMENTS = 1024
# A work-item takes at most so many terms of one sum. Longer sums are split, which keeps launches short too.
LONGEST_CHAIN = 4096
# A float accumulator takes so many terms, and is then added to another. So errors grow with the length's logarithm.
CASCADE = 16
# A row this long is reduced by one work-group even if that leaves others idle, since it saves storing the row.
_SHORT_ROW = 65_536
# What is not the bottleneck is never wholly hidden behind it, and this share of it shows.
_UNHIDDEN = 1 / 16
# Whatever passes the cache delays every other load, so this share of its time shows whatever the bottleneck.
_CONTENTION = 1 / 6
# A compute unit holds no more work-groups than this, however small they are.
_MOST_RESIDENT_GROUPS = 16
# Where the driver does not say how many work-items run together, most GPUs have this many.
USUAL_SUBGROUP_SIZE = 32
# An operation on f64 takes about so many 32-bit instructions where it is done in integers.
_SOFT_F64_INSTRUCTIONS = 250


class Scope(Enum):
    """A region is run by the whole device, or by one work-group inside a single kernel."""

    DEVICE = auto()
    WORK_GROUP = auto()


@dataclass(frozen=True)
class CostModel(ABC):
    """A CostModel is a target as a scope sees it. A single work-group has one compute unit, and launches for free."""

    target: Target
    scope: Scope = Scope.DEVICE

    # A work-item may keep this much in private arrays, if that is where a loop's kernel keeps its values.
    private_bytes: ClassVar[int]
    # One work-group spends so many of its unit's instructions on an element of a small array, its waits included.
    instructions_per_element: ClassVar[int]
    # Any operation inside a loop's kernel costs as much as so many elements, however small it is.
    elements_per_operation: ClassVar[int]
    # A loop's kernel stops after so many elements, far below a display's watchdog and soon enough for Ctrl-C.
    elements_per_launch: ClassVar[int]
    # A large loop is enqueued so many steps at a time, between reads of its flag.
    steps_ahead: ClassVar[int]
    factorisation: ClassVar[Factorisation]
    # A product with at most so many rows reads each element of its other operand once, so that need not be stored.
    rows_of_one_tile: ClassVar[int] = 0
    # These say which schedules the family has: an epilogue for attention, and tiles for filters and for all pairs.
    has_flash_epilogue: ClassVar[bool] = False
    has_tiled_filters: ClassVar[bool] = False
    has_tiled_pairs: ClassVar[bool] = False

    @property
    @abstractmethod
    def architecture(self) -> Architecture: ...

    def within_group(self) -> Self:
        return replace(self, scope=Scope.WORK_GROUP)

    # Time

    def seconds(self, work: Work) -> float:
        """Return the time from one launch's start to the next one's, if that depends on it."""
        return self.launch_seconds + self.busy_seconds(work)

    def busy_seconds(self, work: Work) -> float:
        """Return the time of the slowest among a compute unit's pipes, the chain of waits, the cache and memory.

        Work-groups come in whole waves: 129 of them on 128 units take as long as 256.
        """
        arch, units = self.architecture, self.compute_units
        items = ceil_div(work.group_size, self.subgroup_size) * self.subgroup_size
        issue = items * work.instructions / arch.instructions
        matrices = items * work.matrix_terms / arch.matrix_terms if work.matrix_terms else 0
        loads = items * work.local_words / arch.local_words
        one_group = _overlapped(issue, matrices, loads)
        waves = ceil_div(work.groups, units)
        # Groups that are resident together hide one another's waits, but none is done before its own chain is.
        alone = max(one_group, work.instructions if items > 1 else 0)
        waiting = work.waits * arch.memory_latency
        chain = _overlapped(alone, waiting) if work.prefetches else alone + waiting
        chain += work.barriers * arch.barrier_latency
        latency = max(waves / self._resident_groups(work), 1) * chain
        cache, memory = work.cache_bytes / arch.cache_bytes, work.memory_bytes / arch.memory_bytes
        cycles = _overlapped(max(waves * one_group, latency), cache / units, memory / self.target.compute_units)
        cycles += _CONTENTION * cache / units
        if work.groups > 1 and units > 1 and arch.waking:
            cycles += arch.waking + one_group / 20  # for a core that starts late, or runs slower
        return cycles / (arch.gigahertz * 1e9)

    def floor_seconds(self, flops: int, memory_bytes: int, *, is_on_units: bool = False) -> float:
        """Return the time of so much arithmetic or of so many bytes at the device's peak, whichever is longer."""
        arch = self.architecture
        terms = arch.matrix_terms if is_on_units else arch.instructions * self.target.vector_lanes
        cycles = max(flops / 2 / terms, memory_bytes / arch.memory_bytes) / self.target.compute_units
        return cycles / (arch.gigahertz * 1e9)

    def _resident_groups(self, work: Work) -> int:
        if self.scope is Scope.WORK_GROUP:
            return 1
        arch = self.architecture
        by_items = min(arch.resident_items, arch.registers // work.registers) // work.group_size
        by_local_memory = max(arch.local_capacity, self.target.local_memory_bytes) // max(work.local_bytes, 1)
        return max(min(by_items, by_local_memory, _MOST_RESIDENT_GROUPS), 1)

    def work_of(self, kernel: Kernel, memory_bytes: int, scalars: Sequence[int] = ()) -> Work:
        """Return the work of a kernel that has been built, given the values of its scalar arguments."""
        counter = KernelCounter(self.target.vector_lanes, self.subgroup_size, self.slowness_of(DType.F64))
        return counter.work_of(kernel, memory_bytes, scalars)

    @property
    def takes_sizes(self) -> bool:
        """This says whether a kernel is as fast with its outer sizes as arguments.

        A GPU's is not: every work-item would compute its addresses, and no load could be proved to be aligned.
        """
        return False

    @property
    def launch_seconds(self) -> float:
        return self.architecture.launch_seconds if self.scope is Scope.DEVICE else 0

    @property
    def longest_launch(self) -> float:
        """A launch that would take more seconds than this is cut up, for a display's watchdog."""
        return self.architecture.longest_launch

    def slowness_of(self, dtype: DType) -> int:
        """Return how many instructions on f32 take as long as one on this type."""
        if dtype is not DType.F64:
            return 1
        return self.architecture.f64_slowness if self.target.has_f64 else _SOFT_F64_INSTRUCTIONS

    def is_emulated(self, dtype: DType) -> bool:
        """Return whether its arithmetic is done in integers. Tiles then save nothing, and would take long to build."""
        return dtype is DType.F64 and not self.target.has_f64

    def operations_per_byte(self, footprint: int) -> float:
        """Return how many operations on elements take as long as moving a byte of an array of this size."""
        arch = self.architecture
        bandwidth = arch.cache_bytes if footprint <= self.cache_capacity else arch.memory_bytes
        if self.scope is Scope.WORK_GROUP:
            bandwidth = max(4 * arch.local_words, bandwidth) if self.group_size > 1 else arch.cache_bytes
        return arch.instructions * self.target.vector_lanes / bandwidth

    # Capacities

    @functools.cached_property
    def compute_units(self) -> int:
        return self.target.compute_units if self.scope is Scope.DEVICE else 1

    @property
    def cache_capacity(self) -> int:
        return self.architecture.cache_capacity * self.target.compute_units

    @property
    def local_bytes(self) -> int:
        """A kernel may use this much local memory. Within a work-group, half is left for the region's values."""
        whole = self.target.local_memory_bytes
        return whole if self.scope is Scope.DEVICE else whole // 2

    @property
    def most_reads(self) -> int:
        """One fused expression may read so many arrays. A kernel's other arguments are for outputs and scratch."""
        return min(24, self.target.max_kernel_arguments // 2 - 3)

    @property
    @abstractmethod
    def subgroup_size(self) -> int:
        """So many work-items take as long as one."""

    @property
    @abstractmethod
    def group_size(self) -> int:
        """A kernel has this size of work-group unless it chooses another, and within a work-group always."""

    @property
    @abstractmethod
    def busy_groups(self) -> int:
        """So many work-groups keep the scope busy."""

    # Shares of work

    @abstractmethod
    def groups_for(self, jobs: int, elements: int) -> int:
        """Return the work-groups for independent jobs, each one work-item's, that touch `elements` in all."""

    @abstractmethod
    def vector_lanes(self, elements: int) -> int:
        """Return the width of the vectors for arithmetic on this many elements."""

    def picks_from_vectors(self, dtype: DType, lanes: int, step: int) -> bool:
        """Return whether a few whole vectors and a shuffle are quicker than loading each of these lanes alone."""
        return dtype.bits >= 8 and 4 * abs(step) <= lanes <= self.target.vector_lanes

    def keeps_rows_whole(self, rows: int, length: int) -> bool:
        """Return whether each row of a reduction may go to one work-group, so that more can follow in its kernel."""
        is_short_enough = length <= LONGEST_CHAIN * self.group_size * self.target.vector_lanes
        return is_short_enough and (rows >= self.busy_groups or length <= _SHORT_ROW)

    @abstractmethod
    def flash_parts(self, shape: FlashShape) -> int:
        """Return among how many work-groups attention shares the columns of a row of scores."""

    def prefers_flash(self, shape: FlashShape, computations: int) -> bool:
        """Return whether computing a table of scores so many times is faster than storing it."""
        stays_in_cache = shape.table_bytes < min(self.cache_capacity, 4 << 20)  # beside everything else
        return shape.is_tileable and not self.is_emulated(shape.dtype) and (computations == 1 or not stays_in_cache)

    @property
    def largest_operation_in_a_group(self) -> int:
        """One work-group does an operation on so many elements in the time that a launch for it would take."""
        arch = self.architecture
        instructions = arch.launch_seconds * arch.gigahertz * 1e9 * arch.instructions * self.target.vector_lanes
        return 1 << (int(instructions / self.instructions_per_element).bit_length() - 1)

    @abstractmethod
    def loops_per_group(self, loops: int, elements: int) -> int:
        """Return how many independent loops share a work-group, if each one's largest operation has `elements`."""

    @abstractmethod
    def fft_lines(self, lines: int, length: int, dtype: DType, *, is_strided: bool = False) -> int:
        """Return how many lines a work-group takes through their butterflies, or 0 if products suit them better."""

    @abstractmethod
    def sums_by_comparing(self, entries: int, columns: int) -> bool:
        """Return whether each of a scatter's updates may look through all the others for those that land with it."""

    def sums_densely(self, size: int, count: int, window: int) -> bool:
        """Return whether a scatter should add into a float64 copy of its whole result."""
        return False


def _overlapped(*cycles: float) -> float:
    most = max(cycles)
    return most + _UNHIDDEN * (sum(cycles) - most)
