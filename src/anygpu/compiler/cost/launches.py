"""This module decides when launches are joined, enqueued ahead, or cut up."""

import math
from collections.abc import Sequence

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.work import Work
from anygpu.ir.plan.steps import Launch, Step, While
from anygpu.ir.plan.walk import walk

# A horizontally fused kernel has at most so many sections, of so many statements each, or it would build slowly.
MOST_SECTIONS, MOST_SECTION_STATEMENTS = 32, 400
# A notebook's line has so few launches, and building them takes longer than running them.
MOST_LAUNCHES_OF_ANY_SIZE = 3
# A process keeps so many kernels for later programs, which is enough for a few large ones.
MOST_KEPT_KERNELS = 256
# Offsets and factors up to these come from a tile or a window, and larger ones from a size.
LARGEST_KEPT_OFFSET, LARGEST_KEPT_FACTOR = 16, 8
# A step of so many elements through an array is within a few vectors, and an address holds it for nothing.
LONGEST_KEPT_STEP = 64
# With more launches in a loop's step, those that idle after its end would cost more than the reads that they save.
MOST_LAUNCHES_AHEAD = 32
# A second copy of a loop's state may take one part in so many of the device's memory.
SPARE_STATE_SHARE = 32
# Filling the table of addresses costs the device about two launches, which fewer than these would not repay.
_FEWEST_REPLAYED = 16


def is_worth_fusing_horizontally(work: Work, costs: CostModel) -> bool:
    """Return whether a kernel is so brief that its launch is much of its time."""
    return costs.busy_seconds(work) <= 2 * costs.launch_seconds


def pool_bytes(needed: Sequence[int], costs: CostModel) -> list[int]:
    """Return sizes for a kernel's pools of private arrays, rounded up so that other shapes have the same.

    Unused stack costs nothing, but a thread has little. So only the largest pool is rounded up far.
    """
    sizes = [max(each, costs.private_bytes // 64) for each in needed]
    if sizes and (largest := max(sizes)) > costs.private_bytes // 64:
        sizes[sizes.index(largest)] = max(largest, costs.private_bytes)
    return sizes


def rank(launches: Sequence[Work], costs: CostModel) -> float:
    """Return the seconds by which configurations are ranked: their own, and what they cost the rest of a program.

    A further launch takes the host's time too, and its scratch pushes as many bytes of other arrays out of the cache.
    A brief kernel with an unusual size of work-group cannot share a launch with its neighbours, as it otherwise might.
    """
    loners = [x for x in launches if x.group_size != costs.group_size and is_worth_fusing_horizontally(x, costs)]
    further = sum(costs.launch_seconds / 4 + costs.busy_seconds(each) for each in launches[1:])
    return sum(map(costs.seconds, launches)) + further + len(loners) * costs.launch_seconds / 2


def is_worth_repeating(prologue: Work, main: Work, costs: CostModel) -> bool:
    """Return whether every work-group of `main` doing `prologue` for itself beats a launch for each of the two."""
    return costs.seconds(main.after(prologue)) <= costs.seconds(prologue) + costs.seconds(main)


def parts_for_watchdog(work: Work, costs: CostModel) -> int:
    """Return into how many parts each work-group's sums must be split, so that one wave is a short enough launch."""
    share = min(costs.compute_units / work.groups, 1)
    wave = work._replace(
        groups=min(work.groups, costs.compute_units),
        cache_bytes=share * work.cache_bytes,
        memory_bytes=share * work.memory_bytes,
    )
    return max(math.ceil(costs.busy_seconds(wave) / costs.longest_launch), 1)


def groups_per_launch(groups: int, seconds: float, costs: CostModel) -> int:
    """Return how many of a kernel's work-groups one launch may have, so that no display's watchdog ends it."""
    if seconds <= costs.longest_launch:
        return groups
    share, units = max(int(groups * costs.longest_launch / seconds), 1), costs.compute_units
    return share // units * units or share  # in whole waves, so that none ends with most of the device idle


def longest_submission(costs: CostModel) -> float:
    """Return the seconds of work that go to the driver at once. Without a watchdog, Ctrl-C still waits for them."""
    return min(costs.longest_launch, 0.1)


def is_worth_replaying(steps: Sequence[Step], costs: CostModel) -> bool:
    """Return whether Vulkan should keep a Plan's command buffers, and find its arrays in a table of addresses."""
    counts = (
        _FEWEST_REPLAYED if isinstance(step, While) else times
        for step, times in walk(steps)
        if isinstance(step, Launch | While)
    )
    return costs.target.dialect == "vulkan" and sum(counts) >= _FEWEST_REPLAYED
