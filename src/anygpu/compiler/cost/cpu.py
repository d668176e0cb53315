"""This module holds the model of a CPU, and the sizes that its schedules work with.

Those were timed on an x86 core with AVX2.
"""

from anygpu.compiler.cost.architectures import Architecture, cpu_architecture
from anygpu.compiler.cost.library import Factorisation
from anygpu.compiler.cost.model import LONGEST_CHAIN, SCALAR_ELEMENTS, CostModel, Scope
from anygpu.compiler.cost.problems import FlashShape
from anygpu.compiler.integers import ceil_div
from anygpu.ir.dtypes import DType
from anygpu.ir.graph.ops import FLASH_BLOCK

# A core's second-level cache holds about this much.
CORE_CACHE_BYTES = 1 << 20
# The prefetcher loses its way between pieces of the rows of an array this large, unless so many are read at once.
STREAMS, STREAMED_ELEMENTS = 8, 1 << 18
# A streamed operand comes in blocks of so many terms, each fetched while the one before is multiplied.
STREAMED_TERMS = 128
# A reduction keeps so many elements of a row for a later sweep, and so many vectors of totals down columns, in cache.
CACHED_PER_ROW, VECTORS_PER_BLOCK = 65_536, 256
# So few vectors of totals down columns stay in registers.
UNROLLED_COLUMN_VECTORS = 4
# So many blocks of attention's rows share each packed block of columns, and still stay in cache.
MOST_ROW_BLOCKS = 4
# In a window of so few vectors, finding each tap takes longer than reading it, unless the reads are unrolled.
MOST_UNROLLED_READS = 24

# With so many lanes any shuffle is one instruction, so a transpose's rounds stay a loop, which builds far quicker.
LOOPED_SHUFFLE_LANES = 16
# A work-item sorts this much by itself. It needs twice that, which stays in the second-level cache.
SORTED_BLOCK_BYTES = 128 * 1024
# Sorting an element costs as much as copying so many.
SORTING_WORK = 16
# Counting the smaller keys is quadratic, and at this many vectors of keys in a row, merging takes as long.
MOST_RANKED_VECTORS = 64
# In a radix sort, shorter rows spend their time on the counters, and fewer elements do not repay its many kernels.
SHORTEST_RADIX_ROW, FEWEST_RADIX_ELEMENTS = 512, 1 << 16
# Every core reads every start of a scatter, which pays only with a window this large.
SHARED_WINDOW = 16
# Cores own ranges of this many elements in turn, which spreads crowded neighbourhoods.
OWNED_RANGE = 1024


class CpuCosts(CostModel):
    private_bytes = CORE_CACHE_BYTES
    instructions_per_element, elements_per_operation, elements_per_launch, steps_ahead = 8, 4, 1 << 26, 1
    factorisation = Factorisation(block=48, complex_block=24, triangle=48, slab=384, share=4096, largest_share=1 << 17)

    @property
    def architecture(self) -> Architecture:
        return cpu_architecture()

    @property
    def subgroup_size(self) -> int:
        return 1

    @property
    def group_size(self) -> int:
        return 1

    @property
    def takes_sizes(self) -> bool:
        return self.scope is Scope.DEVICE and self.target.vector_lanes > 1

    @property
    def busy_groups(self) -> int:
        return 1 if self.compute_units == 1 else 4 * self.compute_units

    def groups_for(self, jobs: int, elements: int) -> int:
        """Return the work-groups for these jobs.

        An element takes about a cycle, and each group must repay waking a core.
        """
        groups = max(1, min(elements // self.architecture.waking, self.busy_groups))
        return min(jobs, groups - groups % self.compute_units if groups > self.compute_units else groups)

    def vector_lanes(self, elements: int) -> int:
        """Return the width of vectors.

        Code within one work-group is a loop's body, or a grid's, so it is worth vectors however small.
        """
        return self.target.vector_lanes if elements >= SCALAR_ELEMENTS or self.scope is Scope.WORK_GROUP else 1

    def flash_parts(self, shape: FlashShape) -> int:
        groups = shape.batch * ceil_div(shape.rows, FLASH_BLOCK)
        return max(min(self.compute_units // groups, shape.columns // (8 * FLASH_BLOCK)), 1)

    def loops_per_group(self, loops: int, elements: int) -> int:
        """Return how many loops share a work-group.

        Few stay together, to fill vectors and keep an outer loop in one kernel.
        """
        if loops * elements <= self.largest_operation_in_a_group // 4:
            return loops
        return max(min(self.target.vector_lanes, self.largest_operation_in_a_group // elements), 1)

    def fft_lines(self, lines: int, length: int, dtype: DType, *, is_strided: bool = False) -> int:
        lanes = min(max(self.target.vector_lanes * 4 // dtype.nbytes, 1), 1 << (lines.bit_length() - 1))
        return lanes if lines >= 4 and 4 * length * lanes * dtype.nbytes <= CORE_CACHE_BYTES // 2 else 0

    def sums_by_comparing(self, entries: int, columns: int) -> bool:
        return entries <= 4 or entries**2 * columns <= 1 << 12

    def sums_densely(self, size: int, count: int, window: int) -> bool:
        if not self.target.has_f64 or self.sums_by_comparing(count, window):
            return False
        return size <= count * (8 * window if window < 32 else window // 2)


def reduction_parts(costs: CostModel, kept: int, length: int, along_rows: bool) -> int:
    """Return into how many parts a reduction is cut, so that every core has one and every sum is short."""
    groups = costs.groups_for(kept * length, kept * length)
    lanes = costs.target.vector_lanes if along_rows else 1
    # Columns are shared out only in blocks that are wide enough to stream.
    idle = ceil_div(groups, kept) if along_rows else min(groups, costs.compute_units) // ceil_div(kept, 256)
    return min(max(idle, ceil_div(length, LONGEST_CHAIN * lanes)), ceil_div(length, 16))


def is_worth_a_vector_epilogue(rows: int, padded_rows: int, length: int, epilogue: float, costs: CostModel) -> bool:
    """Return whether rows should wait for their neighbours, to share an epilogue of so many instructions.

    It must be a good part of a row's time. Few rows may be reduced twice, and every core must keep its share.
    """
    lanes = costs.target.vector_lanes
    is_shared_evenly = rows >= 4 * lanes * costs.compute_units
    return epilogue >= max(length / lanes / 2, 8) and 8 * (padded_rows - rows) <= rows and is_shared_evenly


def is_streamed(rows: int, elements: int) -> bool:
    """Return whether fetching a product's right operand of so many elements is as slow as multiplying by it."""
    return rows <= 64 and elements >= STREAMED_ELEMENTS
