"""Running reductions: total each block, scan the totals, then scan each block from its predecessors' total.

No work-group waits for another, and no accumulator takes more than a block's terms in a row.
Operands keep their order, so the function need not commute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.compiler.choices import Choices, ceil_div
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.records import (
    Record,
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

Write = Callable[[Emitter, Position, Record], None]


@dataclass(frozen=True, slots=True)
class Scanning:
    """A scan along the middle one of three axes. `identity` need only be one on the left."""

    group: Group
    choices: Choices
    shape: tuple[int, int, int]
    dtypes: Sequence[DType]
    identity: Callable[[Emitter], Record]
    combine: Callable[[Emitter, Record, Record], Record]
    read: Callable[[Emitter, Position], Record]
    # Whether a GPU may give `read` and the last pass's `write` a position that differs by lane.
    takes_vectors: bool = False


@dataclass(frozen=True, slots=True)
class Pass:
    """What one kernel does with its blocks. Totals and `before` have the block's number as their middle axis."""

    write: Write
    before: Callable[[Emitter, Position], Record] | None = None
    totals_only: bool = False


# A family's way with a scan: the length of a block, and what makes the kernel of each pass.
Blocks = Callable[[Scanning], tuple[int, Callable[[Pass], Emitter]]]


def schedule_scan(blocks: Blocks, group: Group, choices: Choices) -> list[Task]:
    (node,) = group.anchors
    op, count, shape = node.op, len(node.outputs), node.outputs[0].shape
    assert isinstance(op, ops.Scan)
    scanning = Scanning(
        group,
        choices,
        around(shape, op.axis),
        [x.dtype for x in node.outputs],
        identity=lambda e: [e.read(x, ()) for x in node.inputs[count:]],
        combine=lambda e, a, b: e.call(op.body, [*a, *b]),
        read=lambda e, at: [e.read(x, unfold(at, shape, op.axis)) for x in node.inputs[:count]],
        takes_vectors=True,
    )
    return scan_tasks(blocks, scanning, _writer(node.outputs, scanning.shape))


def scan_tasks(blocks: Blocks, s: Scanning, write: Write) -> list[Task]:
    """Only the last of the tasks calls `write`."""
    outer, length, inner = s.shape
    span, kernel = blocks(s)

    def task(name: str, each: Pass) -> Task:
        return kernel(each).task(name, outer * length * inner)

    if length <= span:
        return [task("scan", Pass(write))]
    shape = (outer, ceil_div(length, span), inner)
    totals, running = ([Value(dtype, shape) for dtype in s.dtypes] for _ in range(2))
    of_totals = dataclasses.replace(s, shape=shape, read=lambda e, at: load(e, buffers(e, totals), flatten(at, shape)))

    def before(e: Emitter, at: Position) -> Record:
        previous = load(e, buffers(e, running), flatten((at[0], (at[1] - 1).at_least(0), at[2]), shape))
        return select(e, e.is_zero(at[1]), s.identity(e), previous)

    return [
        task("scan_totals", Pass(_writer(totals, shape), totals_only=True)),
        *scan_tasks(blocks, of_totals, _writer(running, shape)),
        task("scan", Pass(write, before)),
    ]


def _writer(values: Sequence[Value], shape: Sequence[int]) -> Write:
    return lambda e, at, record: store(e, buffers(e, values), flatten(at, shape), record)


def by_walking(s: Scanning, span: int, each: Pass) -> Emitter:
    """A work-item goes through a block in order. A CPU's vectors lie across lines if they can, else along one."""
    outer, length, inner = s.shape
    size = outer * length * inner
    lanes = s.choices.vector_lanes(size)
    across = Strips.covering(inner, inner, lanes)
    grid = (outer, ceil_div(length, span), across.count)
    # Overlapping vectors write some elements twice, so they stay with one CPU core.
    shared = grid[:2] if across.overlaps else grid
    jobs = outer * grid[1] * (across.count if shared == grid else 1)
    e = emitter_for(s.group, s.choices, jobs, size)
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
