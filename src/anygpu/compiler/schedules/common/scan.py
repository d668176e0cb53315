"""Running reductions: total each block, scan the totals, then scan each block from its predecessors' total.

No work-group waits for another, and no accumulator takes more than a block's terms in a row.
Operands keep their order, so the function need not commute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.choices import (
    LONGEST_CHAIN,
    Chooser,
    busy_groups,
    ceil_div,
    group_size,
    power_of_two_above,
    vector_lanes,
)
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.records import (
    Record,
    Tiling,
    around,
    buffers,
    each_job,
    emitter_for,
    load,
    select,
    store,
    unfold,
)
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value, ops
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, Position, flatten, unflatten
from anygpu.ir.target import Target

# On a GPU, this many lines side by side read memory well with a work-item each.
_COALESCED_LINES = 16
# A GPU work-item walks a line this short by itself, and never takes a shorter block of a longer one.
_SHORT_WALK = 32

Write = Callable[[Emitter, Position, Record], None]


@dataclass(frozen=True, slots=True)
class Scanning:
    """A scan along the middle one of three axes. `identity` need only be one on the left."""

    group: Group
    target: Target
    shape: tuple[int, int, int]
    dtypes: Sequence[DType]
    identity: Callable[[Emitter], Record]
    combine: Callable[[Emitter, Record, Record], Record]
    read: Callable[[Emitter, Position], Record]


def schedule_scan(group: Group, chooser: Chooser) -> list[Task]:
    (node,) = group.anchors
    op, count, shape = node.op, len(node.outputs), node.outputs[0].shape
    assert isinstance(op, ops.Scan)
    scanning = Scanning(
        group,
        chooser.target,
        around(shape, op.axis),
        [x.dtype for x in node.outputs],
        identity=lambda e: [e.read(x, ()) for x in node.inputs[count:]],
        combine=lambda e, a, b: e.call(op.body, [*a, *b]),
        read=lambda e, at: [e.read(x, unfold(at, shape, op.axis)) for x in node.inputs[:count]],
    )
    return scan_tasks(scanning, _writer(node.outputs, scanning.shape))


def scan_tasks(s: Scanning, write: Write) -> list[Task]:
    """Only the last of the tasks calls `write`."""
    outer, length, inner = s.shape
    tiling = _choose_tiling(s)
    span = tiling.span if tiling else _choose_walk(s)

    def task(name: str, each: _Pass) -> Task:
        e = _in_tiles(s, tiling, each) if tiling else _by_walking(s, span, each)
        return e.task(name, outer * length * inner)

    if length <= span:
        return [task("scan", _Pass(write))]
    shape = (outer, ceil_div(length, span), inner)
    totals, running = ([Value(dtype, shape) for dtype in s.dtypes] for _ in range(2))
    of_totals = dataclasses.replace(s, shape=shape, read=lambda e, at: load(e, buffers(e, totals), flatten(at, shape)))

    def before(e: Emitter, at: Position) -> Record:
        previous = load(e, buffers(e, running), flatten((at[0], (at[1] - 1).at_least(0), at[2]), shape))
        return select(e, e.is_zero(at[1]), s.identity(e), previous)

    return [
        task("scan_totals", _Pass(_writer(totals, shape), totals_only=True)),
        *scan_tasks(of_totals, _writer(running, shape)),
        task("scan", _Pass(write, before)),
    ]


def _choose_tiling(s: Scanning) -> Tiling | None:
    outer, length, inner = s.shape
    if s.target.family == "cpu" or inner >= _COALESCED_LINES or length <= _SHORT_WALK:
        return None
    return Tiling.fitting(outer * inner, length, sum(dtype.nbytes for dtype in s.dtypes), s.target)


def _choose_walk(s: Scanning) -> int:
    """How many elements of a line one work-item takes."""
    outer, length, inner = s.shape
    if s.target.family == "cpu":
        return min(length, LONGEST_CHAIN)
    blocks = ceil_div(busy_groups(s.target) * group_size(s.target), outer * inner)
    span = max(_SHORT_WALK, power_of_two_above(ceil_div(length, blocks)))
    return length if length <= min(4 * span, LONGEST_CHAIN) else min(span, LONGEST_CHAIN)


@dataclass(frozen=True, slots=True)
class _Pass:
    """What one kernel does with its blocks. Totals and `before` have the block's number as their middle axis."""

    write: Write
    before: Callable[[Emitter, Position], Record] | None = None
    totals_only: bool = False


def _writer(values: Sequence[Value], shape: Sequence[int]) -> Write:
    return lambda e, at, record: store(e, buffers(e, values), flatten(at, shape), record)


def _by_walking(s: Scanning, span: int, each: _Pass) -> Emitter:
    """A work-item goes through a block in order. A CPU's vectors lie across lines if they can, else along one."""
    outer, length, inner = s.shape
    size = outer * length * inner
    lanes = vector_lanes(size, s.target)
    across = Strips.covering(inner, inner, lanes)
    grid = (outer, ceil_div(length, span), across.count)
    # Overlapping vectors write some elements twice, so they stay with one CPU core.
    shared = grid[:2] if s.target.family == "cpu" and across.overlaps else grid
    jobs = outer * grid[1] * (across.count if shared == grid else 1)
    e = emitter_for(s.group, s.target, jobs, size)
    with each_job(e, jobs) as job, e.loop(1 if shared == grid else across.count) as turn:
        plane, block, *strip = unflatten(job, shared)
        column = across.column(strip[0] if strip else turn) + across.lane
        before = each.before(e, (plane, block, column)) if each.before else None
        total = [e.variable(x, across.lanes) for x in s.identity(e)]
        count = (length - block * span).at_most(span)

        def advance(step: Index, part: Record, part_total: Record) -> None:
            if not each.totals_only:
                running = s.combine(e, total, part)
                result = s.combine(e, before, running) if before else running
                each.write(e, (plane, block * span + step, column), result)
            e.assign(total, s.combine(e, total, part_total))

        in_vectors = inner == 1 and 1 < lanes <= span
        if in_vectors:
            with e.loop(count // lanes) as number:
                step = number * lanes + ix.lane_numbers(lanes)
                part = _scan_lanes(e, s, s.read(e, (plane, block * span + step, column)), lanes)
                advance(step, part, [e.shuffle([e.widen(x, lanes)], [lanes - 1]) for x in part])
        if not in_vectors or length % lanes:
            with e.loop(count, count // lanes * lanes if in_vectors else 0) as step:
                part = s.read(e, (plane, block * span + step, column))
                advance(step, part, part)
        if each.totals_only:
            each.write(e, (plane, block, column), total)
    return e


def _scan_lanes(e: Emitter, s: Scanning, vectors: Record, lanes: int) -> Record:
    for level in range(lanes.bit_length() - 1):
        picks = range(lanes - (1 << level), 2 * lanes - (1 << level))
        pairs = zip(s.identity(e), vectors, strict=True)
        vectors = s.combine(e, [e.shuffle([e.widen(x, lanes) for x in pair], picks) for pair in pairs], vectors)
    return vectors


def _in_tiles(s: Scanning, tiling: Tiling, each: _Pass) -> Emitter:
    """Each work-item scans its stretch of the tile, and the stretches' totals are scanned by doubling."""
    outer, _, inner = s.shape
    e = Emitter(s.group, s.target, tiling.groups)
    tile, totals = ([e.local_array(dtype, size) for dtype in s.dtypes] for size in (tiling.slots, e.group_size))

    def position(line: Index, middle: Index) -> Position:
        plane, column = unflatten(line, (outer, inner))
        return plane, middle, column

    with tiling.each_cell(e) as cell:
        store(e, tile, cell.slot, s.read(e, position(cell.line, cell.along)))
    e.barrier()

    total = [e.variable(x) for x in s.identity(e)]
    with e.loop(tiling.per_item) as step:
        cell, exists = tiling.cell(e, e.item * tiling.per_item + step)
        with e.when(exists):
            e.assign(total, s.combine(e, total, load(e, tile, cell.slot)))
            store(e, tile, cell.slot, total)
    store(e, totals, e.item, total)
    e.barrier()

    with tiling.each_doubling(e) as distance:
        with e.when(e.less(distance - e.item % tiling.items, 1)):
            e.assign(total, s.combine(e, load(e, totals, e.item - distance), total))
        e.barrier()
        store(e, totals, e.item, total)
        e.barrier()

    if each.totals_only:
        with e.when(e.is_zero(e.item - (tiling.items - 1))):
            cell, _ = tiling.cell(e, ix.ZERO)
            each.write(e, position(cell.line, cell.block), total)
        return e
    with tiling.each_cell(e) as cell:
        item = cell.slot // tiling.per_item
        earlier = select(e, e.is_zero(item % tiling.items), s.identity(e), load(e, totals, (item - 1).at_least(0)))
        running = s.combine(e, earlier, load(e, tile, cell.slot))
        if each.before:
            running = s.combine(e, each.before(e, position(cell.line, cell.block)), running)
        each.write(e, position(cell.line, cell.along), running)
    return e
