"""The GPU family's guesses, from a Target's limits."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.choices import LONGEST_CHAIN, Choices, LoopLimits, MatmulShape, ceil_div, power_of_two_above
from anygpu.compiler.groups import Scope
from anygpu.compiler.schedules.common.access import Probe
from anygpu.ir.dtypes import WORD_BITS

_ACCESS_BITS, _MOST_LANES = 128, 16
# Fewer elements would not fill the device if each work-item took several.
_WIDE_ELEMENTS = 1 << 14
# Each lane repeats the code, which pays only while memory is the limit.
_MOST_WORK = 48


class GpuChoices(Choices):
    loop_limits = LoopLimits(8192, 1 << 24, 64)
    factorisation = (32, 2048, 1 << 16)
    small_launch_bytes = 1 << 22
    # A third of a second on a slow integrated GPU: Windows resets one that is busy for two.
    most_flops_per_launch = 1 << 35
    private_bytes = 0

    @property
    def group_size(self) -> int:
        return min(256, 1 << (self.target.max_group_size.bit_length() - 1))

    @property
    def busy_groups(self) -> int:
        return 4 * max(self.compute_units, 8) if self.scope is Scope.DEVICE else 1

    def groups_for(self, jobs: int, elements: int) -> int:
        return ceil_div(jobs, self.group_size)

    def vector_lanes(self, elements: int) -> int:
        return 1

    def reduction_parts(self, kept: int, length: int, along_rows: bool) -> int:
        items = self.group_size
        team = items if along_rows else max(items // 32, items // power_of_two_above(kept))
        idle = self.busy_groups // ceil_div(kept * team, items)
        return max(1, min(idle, length // (16 * team)), ceil_div(length, LONGEST_CHAIN * team))

    def k_parts(self, shape: MatmulShape) -> int:
        tiles = shape.batch * ceil_div(shape.m, 64) * ceil_div(shape.n, 64)
        return max(min(self.busy_groups // tiles, shape.k // 512), shape.k // (16 * LONGEST_CHAIN))

    def attention_limits(self) -> tuple[int, int, int]:
        return 64, 64, self.target.memory_bytes // 64

    def sums_by_comparing(self, entries: int, columns: int) -> bool:
        return entries <= 4 or (entries <= 128 and entries**2 * columns <= 1 << 24)


def access_lanes(dry: Probe, axes: Sequence[int], size: int) -> int:
    """How many neighbours at the end of `axes` one work-item takes, so that it loads and stores 128 bits at a time."""
    if size < _WIDE_ELEMENTS or dry.choices.scope is Scope.WORK_GROUP:
        return 1
    run, along = dry.run(axes), dry.contiguous_axis()
    streamed = [x for x in (*dry.offsets, *dry.fused.outputs) if x.size >= size // 4]
    bits = min((x.dtype.bits for x in streamed), default=32)
    lanes = min(_ACCESS_BITS // bits, _MOST_LANES, power_of_two_above(_MOST_WORK // dry.work + 1) // 2)
    if along is not None and (along not in axes or math.prod(dry.shape[axis] for axis in axes if axis > along) >= run):
        lanes = 1  # the inputs run another way
    # Less than a word of a packed output would have to be written atomically.
    lanes = max(lanes, 1, *(WORD_BITS // x.dtype.bits for x in dry.fused.outputs if x.dtype.is_packed))
    return lanes if run == size else math.gcd(lanes, run)


def reducing_items(kept: int, length: int, along_rows: bool, choices: Choices) -> int:
    """How many work-items of a GPU's group share one result."""
    items = choices.group_size
    most = min(items, power_of_two_above(length))
    plenty = kept >= choices.busy_groups * (8 if along_rows else items)
    if along_rows:
        team = max(32, power_of_two_above(length) // 8) if plenty else items
    else:
        team = 1 if plenty and length <= LONGEST_CHAIN else max(items // 32, items // power_of_two_above(kept))
    sizes = dict.fromkeys(min(size, most) for size in (team, 8, 32, 64, items) if size * LONGEST_CHAIN >= length)
    key = f"gpu reduce {kept}x{length} {'rows' if along_rows else 'columns'}"
    return choices.pick(key, [(size,) for size in sizes or [most]])[0]


class GpuTile(NamedTuple):
    """A group of `items_m * items_n` work-items, each with `rows * columns` sums, takes `depth` terms at a time."""

    items_m: int
    items_n: int
    rows: int
    columns: int
    depth: int


def gpu_tiles(shape: MatmulShape, choices: Choices) -> list[GpuTile]:
    """The best first: padded work, local-memory reads per multiply-add and idle compute units all cost."""
    items = choices.group_size
    most_sums = 64 if shape.dtype.nbytes <= 4 else 16

    def local_bytes(t: GpuTile) -> int:
        return t.depth * (t.items_m * t.rows + t.items_n * t.columns + 2) * shape.dtype.nbytes

    def cost(t: GpuTile) -> float:
        height, width = t.items_m * t.rows, t.items_n * t.columns
        groups = shape.batch * ceil_div(shape.m, height) * ceil_div(shape.n, width)
        per_term = t.rows * t.columns + t.rows + t.columns + 16 * (height + width) / items + 8 / t.depth
        crowding = 1.2 if t.rows * t.columns > 32 else 1
        return max(groups, choices.compute_units, 16) * ceil_div(shape.k, t.depth) * t.depth * per_term * crowding

    tiles = [
        GpuTile(items // across, across, rows, columns, depth)
        for across in (16, 32, 8, 4, 64)
        for rows, columns in itertools.product((4, 8, 2, 1), repeat=2)
        for depth in (16, 8)
        if across <= items and rows * columns <= most_sums
    ]
    # Half of local memory at most, so that two groups fit a compute unit.
    return sorted((t for t in tiles if local_bytes(t) <= choices.local_bytes // 2), key=cost)[:12]
