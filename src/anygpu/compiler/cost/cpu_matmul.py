"""This module holds the configurations of the CPU's matmul, and the work of each."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.compiler.cost.cpu import CORE_CACHE_BYTES, STREAMED_TERMS, is_streamed
from anygpu.compiler.cost.model import LONGEST_CHAIN, CostModel
from anygpu.compiler.cost.problems import MatmulShape
from anygpu.compiler.cost.reductions import adding_parts
from anygpu.compiler.cost.work import Work
from anygpu.compiler.integers import ceil_div

# These rows and vectors of accumulators leave registers for the operands, among 16 and among 32.
_TILES_IN_16_REGISTERS = ((6, 2), (5, 2), (4, 3), (8, 1))
_TILES_IN_32_REGISTERS = ((6, 4), (8, 3), (8, 2), (12, 1))


class CpuGemmConfig(NamedTuple):
    """Registers hold `rows * vectors` accumulators, and a work-item takes `bands` packs of rows by `panels` such tiles.

    It goes through its terms in `k_blocks` blocks. With `split_k` above 1, so many work-items share the terms.
    """

    rows: int
    vectors: int
    bands: int
    panels: int
    k_blocks: int
    split_k: int = 1


class CpuGemm(NamedTuple):
    """A CpuGemm is a product whose `shape.n` counts vectors of `lanes`.

    The left operand is read `row_lanes` rows at a time.
    """

    shape: MatmulShape
    lanes: int
    row_lanes: int
    transposes_right: bool
    memory_bytes: int

    def configs(self, costs: CostModel) -> Iterator[CpuGemmConfig]:
        shape, units = self.shape, costs.compute_units
        # Cores with AVX2 have 16 registers, and most have a smaller cache too.
        is_avx2 = costs.target.vector_lanes == 8
        cache_bytes = CORE_CACHE_BYTES // 2 if is_avx2 else CORE_CACHE_BYTES
        vector_bytes, band_bytes = self.lanes * shape.dtype.nbytes, 24_576 if self.row_lanes > 1 else 16_384
        # Only a result that is too small to share out is worth the launch that adds the parts.
        is_small = shape.batch == 1 and shape.m * shape.n * self.lanes <= 4096 * units
        splits = dict.fromkeys([1, max(min(units, shape.k // LONGEST_CHAIN), 1) if is_small else 1])
        for most_rows, vectors in _TILES_IN_16_REGISTERS if is_avx2 else _TILES_IN_32_REGISTERS:
            rows = most_rows if self.row_lanes > 1 else ceil_div(shape.m, ceil_div(shape.m, most_rows))
            band = math.lcm(rows, self.row_lanes)
            shares = _shares(ceil_div(shape.m, band)), _shares(ceil_div(shape.n, vectors))
            for bands, panels, split_k in itertools.product(*shares, splits):
                # The right operand stays in the second-level cache, and a band of the left in the first.
                width, k = panels * vectors * vector_bytes, ceil_div(shape.k, split_k)
                deepest = min(cache_bytes // 2 // width, band_bytes // (band * shape.dtype.nbytes))
                depths = [deepest, min(deepest, STREAMED_TERMS)] if self.is_streamed else [deepest]
                for k_blocks in dict.fromkeys(ceil_div(k, max(depth, 1)) for depth in depths):
                    kept_rows = bands * band if k_blocks > 1 else band
                    if deepest >= min(k, 96) and kept_rows * width <= cache_bytes * 3 // 8:
                        yield CpuGemmConfig(rows, vectors, bands, panels, k_blocks, split_k)

    @property
    def is_streamed(self) -> bool:
        return is_streamed(self.shape.m, self.shape.k * self.shape.n * self.lanes)

    def work(self, config: CpuGemmConfig, costs: CostModel) -> list[Work]:
        shape, (rows, vectors, bands, panels, k_blocks, split_k) = self.shape, config
        band, k = math.lcm(rows, self.row_lanes), ceil_div(shape.k, split_k)
        height, width = bands * band, panels * vectors
        # A step is bound by its multiply-adds, its loads, or the latency of one accumulator.
        step = max(rows * vectors, (rows + vectors) / 0.7, 8) + 1.4
        multiplying = height / rows * panels * (k * step + k_blocks * rows * vectors * 4)
        packing = k * (height / self.lanes * 16 + width * (28 if self.transposes_right else 16) * (1 + 2 / width))
        # Later blocks are prefetched, and the first is waited for.
        packing += k / k_blocks * width * 16 if self.is_streamed else 0
        tiles = ceil_div(ceil_div(shape.m, band), bands) * ceil_div(ceil_div(shape.n, vectors), panels)
        work = Work(shape.batch * tiles * split_k, 1, multiplying + packing + 1000, memory_bytes=self.memory_bytes)
        result_bytes = shape.batch * shape.m * shape.n * self.lanes * shape.dtype.nbytes
        return [work, *adding_parts(split_k, result_bytes, costs)]


def _shares(count: int) -> list[int]:
    """Return sizes that cut `count` into nearly equal parts."""
    parts = [1, 2, 3, 4, 6, *(base << shift for shift in range(count.bit_length()) for base in (8, 12))]
    return sorted({ceil_div(count, n) for n in parts}, reverse=True)
