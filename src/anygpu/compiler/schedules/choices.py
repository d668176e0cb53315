"""All the guessing: tile sizes and shares of work, from a Target's limits or from tuning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygpu.compiler.groups import Group
from anygpu.ir.dtypes import DType
from anygpu.ir.target import Target

Candidate = tuple[int, ...]

# Below this many elements a CPU kernel is plain scalar loops, which build fastest and serve any size.
SCALAR_ELEMENTS = 512
# Elements that make it worth waking another CPU core.
ELEMENTS_PER_CPU_GROUP = 32_768
# The most terms that one accumulator adds up in a row, so that long sums stay accurate.
LONGEST_CHAIN = 4096
# What one CPU work-item may keep in private arrays: about a core's second-level cache.
CPU_PRIVATE_BYTES = 1 << 20
# A CPU's prefetcher loses its way between pieces of a large array's rows, unless this many are read at once.
STREAMS, STREAMED_ELEMENTS = 8, 1 << 18


class Offer(NamedTuple):
    """A decision as the tuner sees it: the candidates, the default first, and the groups that it was taken for."""

    candidates: Sequence[Candidate]
    groups: list[Group]


@dataclass(frozen=True, slots=True)
class Chooser:
    """Takes each tunable decision: the tuned candidate if there is one, else the first."""

    target: Target
    tuned: Mapping[str, Candidate] = field(default_factory=dict)
    # Filled as it goes, for the tuner, by each decision's key.
    offered: dict[str, Offer] = field(default_factory=dict)
    group: Group | None = None  # the one that is being scheduled

    def pick(self, key: str, candidates: Sequence[Candidate]) -> Candidate:
        if self.group:
            self.offered.setdefault(key, Offer(candidates, [])).groups.append(self.group)
        tuned = self.tuned.get(key)
        return tuned if tuned is not None and tuned in candidates else candidates[0]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def group_size(target: Target) -> int:
    """One size for every kernel, so that kernels can be joined side by side or one after another."""
    return 1 if target.family == "cpu" else min(256, 1 << (target.max_group_size.bit_length() - 1))


def busy_groups(target: Target) -> int:
    """How many work-groups keep the device busy."""
    if target.compute_units == 1:
        return 1
    return 4 * (max(target.compute_units, 8) if target.family == "gpu" else target.compute_units)


def one_group(target: Target) -> Target:
    """The target of code that runs within one work-group. Half of local memory is left for its values."""
    if target.compute_units == 1:
        return target
    return replace(target, compute_units=1, local_memory_bytes=target.local_memory_bytes // 2)


def most_reads(target: Target) -> int:
    """The arrays that one fused expression may read: the rest of a kernel's arguments are for outputs and scratch."""
    return min(24, target.max_kernel_arguments // 2 - 3)


def cpu_groups(elements: int, target: Target) -> int:
    groups = max(1, min(elements // ELEMENTS_PER_CPU_GROUP, busy_groups(target)))
    return groups - groups % target.compute_units if groups > target.compute_units else groups


def vector_lanes(elements: int, target: Target) -> int:
    """Code within one work-group is a loop's body, or a grid's, so it is worth vectors however small."""
    is_worth_it = elements >= SCALAR_ELEMENTS or target.compute_units == 1
    return target.vector_lanes if target.family == "cpu" and is_worth_it else 1


def keeps_rows_whole(rows: int, length: int, target: Target) -> bool:
    """Whether a reduction along rows gives each row to one work-group, so that more can follow in its kernel."""
    if length > LONGEST_CHAIN * (target.vector_lanes if target.family == "cpu" else group_size(target)):
        return False
    return rows >= busy_groups(target) or length <= 2 * ELEMENTS_PER_CPU_GROUP


def reduction_parts(kept: int, length: int, along_rows: bool, target: Target) -> int:
    """Into how many parts to cut a reduction: enough to keep the device busy and every sum short."""
    if target.family == "cpu":
        groups = cpu_groups(kept * length, target)
        lanes = target.vector_lanes if along_rows else 1
        # Columns are shared out only in blocks wide enough to stream.
        idle = ceil_div(groups, kept) if along_rows else min(groups, target.compute_units) // ceil_div(kept, 256)
        return min(max(idle, ceil_div(length, LONGEST_CHAIN * lanes)), ceil_div(length, 16))
    items = group_size(target)
    team = items if along_rows else max(items // 32, items // power_of_two_above(kept))
    idle = busy_groups(target) // ceil_div(kept * team, items)
    return max(1, min(idle, length // (16 * team)), ceil_div(length, LONGEST_CHAIN * team))


def reducing_items(kept: int, length: int, along_rows: bool, chooser: Chooser) -> int:
    """How many work-items of a GPU's group share one result."""
    items = group_size(chooser.target)
    most = min(items, power_of_two_above(length))
    plenty = kept >= busy_groups(chooser.target) * (8 if along_rows else items)
    if along_rows:
        team = max(32, power_of_two_above(length) // 8) if plenty else items
    else:
        team = 1 if plenty and length <= LONGEST_CHAIN else max(items // 32, items // power_of_two_above(kept))
    sizes = dict.fromkeys(min(size, most) for size in (team, 8, 32, 64, items) if size * LONGEST_CHAIN >= length)
    key = f"gpu reduce {kept}x{length} {'rows' if along_rows else 'columns'}"
    return chooser.pick(key, [(size,) for size in sizes or [most]])[0]


def sums_by_comparing(entries: int, columns: int, target: Target) -> bool:
    """Whether each of a scatter's updates may look through all the others for those that land with it."""
    return entries <= 4 or (entries <= 128 and entries**2 * columns <= (1 << 12 if target.family == "cpu" else 1 << 24))


def sums_densely(size: int, updates: Sequence[int], target: Target) -> bool:
    """Whether a scatter adds into a float64 copy of its whole result. Within a grid, others own parts of that."""
    count, window = updates[0], math.prod(updates[1:])
    if target.family != "cpu" or not target.has_f64 or target.compute_units == 1:
        return False
    return not sums_by_comparing(count, window, target) and size <= count * (8 * window if window < 32 else window // 2)


class MatmulShape(NamedTuple):
    dtype: DType
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.batch}x{self.m}x{self.n}x{self.k}"


def is_worth_tiling(shape: MatmulShape, target: Target) -> bool:
    """Tiles pay only where both operands are reread, and where there is enough to fill one."""
    return min(shape.m, shape.n) > 1 and shape.k > 2 and shape.m * shape.n * shape.k > 1024


class GpuTile(NamedTuple):
    """A group of `items_m * items_n` work-items, each with `rows * columns` sums, takes `depth` terms at a time."""

    items_m: int
    items_n: int
    rows: int
    columns: int
    depth: int


def gpu_tiles(shape: MatmulShape, target: Target) -> list[GpuTile]:
    """The best first: padded work, local-memory reads per multiply-add and idle compute units all cost."""
    items = group_size(target)
    most_sums = 64 if shape.dtype.nbytes <= 4 else 16

    def local_bytes(t: GpuTile) -> int:
        return t.depth * (t.items_m * t.rows + t.items_n * t.columns + 2) * shape.dtype.nbytes

    def cost(t: GpuTile) -> float:
        height, width = t.items_m * t.rows, t.items_n * t.columns
        groups = shape.batch * ceil_div(shape.m, height) * ceil_div(shape.n, width)
        per_term = t.rows * t.columns + t.rows + t.columns + 16 * (height + width) / items + 8 / t.depth
        crowding = 1.2 if t.rows * t.columns > 32 else 1
        return max(groups, target.compute_units, 16) * ceil_div(shape.k, t.depth) * t.depth * per_term * crowding

    tiles = [
        GpuTile(items // across, across, rows, columns, depth)
        for across in (16, 32, 8, 4, 64)
        for rows, columns in itertools.product((4, 8, 2, 1), repeat=2)
        for depth in (16, 8)
        if across <= items and rows * columns <= most_sums
    ]
    # Half of local memory at most, so that two groups fit a compute unit.
    return sorted((t for t in tiles if local_bytes(t) <= target.local_memory_bytes // 2), key=cost)[:12]


class CpuTile(NamedTuple):
    """Registers hold `rows * vectors` sums; a work-item takes `bands` packs of rows by `panels` such tiles."""

    rows: int
    vectors: int
    bands: int
    panels: int
    k_blocks: int


def cpu_tiles(shape: MatmulShape, lanes: int, row_lanes: int, transposes: bool, target: Target) -> list[CpuTile]:
    """The best first, by estimated cycles. `shape.n` counts vectors; `transposes` is how the right side packs."""
    registers = ((6, 4), (8, 3), (8, 2), (12, 1)) if target.vector_lanes != 8 else ((6, 2), (4, 3), (8, 1))
    vector_bytes = lanes * shape.dtype.nbytes
    costs: dict[CpuTile, float] = {}
    for most_rows, vectors in registers:
        rows = most_rows if row_lanes > 1 else ceil_div(shape.m, ceil_div(shape.m, most_rows))
        band = math.lcm(rows, row_lanes)
        all_bands, all_panels = ceil_div(shape.m, band), ceil_div(shape.n, vectors)
        step = max(rows * vectors / 2, (rows + vectors) / 1.4, 4) + 0.7
        for bands, panels in itertools.product(_shares(all_bands), _shares(all_panels)):
            height, width = bands * band, panels * vectors
            # The right side stays in the second-level cache, and a band of the left in the first.
            band_bytes = 24_576 if row_lanes > 1 else 16_384
            deepest = min(CPU_PRIVATE_BYTES // 2 // (width * vector_bytes), band_bytes // (band * shape.dtype.nbytes))
            k_blocks = ceil_div(shape.k, max(deepest, 1))
            kept_rows = height if k_blocks > 1 else band
            if deepest < min(shape.k, 96) or kept_rows * width * vector_bytes > CPU_PRIVATE_BYTES * 3 // 8:
                continue
            multiplying = height / rows * panels * (shape.k * step + k_blocks * rows * vectors * 2)
            packing = shape.k * (height / lanes * 8 + width * (14 if transposes else 8) * (1 + 2 / width))
            groups = shape.batch * ceil_div(all_bands, bands) * ceil_div(all_panels, panels)
            waking = 30_000 if groups > 1 else 0
            # Half a group of slack stands for cores that start late or run slower.
            rounds = ceil_div(groups, target.compute_units) + (0.05 if groups > 1 else 0)
            costs[CpuTile(rows, vectors, bands, panels, k_blocks)] = rounds * (multiplying + packing + 500) + waking
    ranked = sorted(costs, key=costs.__getitem__)
    return list(dict.fromkeys([*ranked[:6], *ranked[6:48:6], ranked[-1]]))


def _shares(count: int) -> list[int]:
    """Sizes that cut `count` into nearly equal parts."""
    parts = [1, 2, 3, 4, 6, *(base << shift for shift in range(count.bit_length()) for base in (8, 12))]
    return sorted({ceil_div(count, n) for n in parts}, reverse=True)


def packing_streams(shape: MatmulShape) -> int:
    """The right side's rows that a CPU packs at once. With few on the left, fetching takes longer than multiplying."""
    return STREAMS if shape.m <= 32 and shape.k * shape.n >= STREAMED_ELEMENTS else 1


def k_parts(shape: MatmulShape, target: Target) -> int:
    """Into how many partial products to split a long contraction that has too few tiles to go round."""
    if target.family == "cpu":
        too_small = shape.batch == 1 and shape.m * shape.n <= 4096 * target.compute_units
        return min(target.compute_units, shape.k // 4096) if too_small else 1
    tiles = shape.batch * ceil_div(shape.m, 64) * ceil_div(shape.n, 64)
    return max(min(busy_groups(target) // tiles, shape.k // 512), shape.k // (16 * LONGEST_CHAIN))


def attention_tile(rows: int, columns: int, width: int, score_bytes: int, target: Target) -> tuple[int, int] | None:
    """The scores that a work-group holds at once; None where storing them all is cheap, and the plain matmul faster."""
    most_rows, most_columns = (264, 512) if target.family == "cpu" else (64, 64)
    least_bytes = 4 * CPU_PRIVATE_BYTES if target.family == "cpu" else target.memory_bytes // 64
    if score_bytes < least_bytes or rows < 16 or columns < 2 * most_columns or width > 512:
        return None
    return ceil_div(rows, ceil_div(rows, most_rows)), most_columns
