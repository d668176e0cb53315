"""Reductions, alone, side by side or chained along rows, with whatever is fused around them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.choices import (
    STREAMED_ELEMENTS,
    STREAMS,
    Chooser,
    ceil_div,
    cpu_groups,
    reducing_items,
    reduction_parts,
    vector_lanes,
)
from anygpu.compiler.schedules.common.access import Probe, Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.reduction import (
    Reduction,
    RowCache,
    Sweep,
    SweepProbe,
    Totals,
    dry_run,
    reduction_of,
)
from anygpu.compiler.schedules.gpu.subgroup_reduce import across_subgroups, has_subgroups
from anygpu.ir.graph import Node, Value
from anygpu.ir.kernel import Buffer, Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, unflatten

_CACHED_PER_CPU_ROW = 65_536
_CACHED_PER_GPU_ITEM = 32
_VECTORS_PER_CPU_BLOCK = 256


def schedule_reduce(group: Group, chooser: Chooser) -> list[Task]:
    return _schedule(reduction_of(group), group, chooser)


def _schedule(problem: Reduction, group: Group, chooser: Chooser) -> list[Task]:
    target = chooser.target
    dry = dry_run(problem, group, target)
    contiguous = dry.contiguous_axis()
    along_rows = len(problem.sweeps) > 1 or problem.kept == 1 or contiguous is None or contiguous in problem.axes
    parts = reduction_parts(problem.kept, problem.length, along_rows, target) if len(problem.sweeps) == 1 else 1
    problem, rest = problem.split(parts) if parts > 1 else (problem, None)
    if target.family == "gpu":
        e = _on_gpu(problem, dry, dry.reread, along_rows, chooser)
    elif along_rows:
        e = _rows_on_cpu(problem, dry, [x for x in dry.reread if x not in group.inputs])
    else:
        e = _columns_on_cpu(problem, dry)
    # Along rows, every element is visited once a sweep, so the last sweep may write over what it has read.
    last = problem.sweeps[-1].outputs if along_rows else ()
    first = e.task("reduce", problem.kept * problem.length * dry.operations, overwrites=dry.overwrites(last))
    if rest is None:
        return [first]
    later = _schedule(rest, group, chooser)
    return [first, *(replace(task, origin=replace(task.origin, flops=problem.kept * parts)) for task in later)]


def _on_gpu(problem: Reduction, dry: Probe, reread: Sequence[Value], along_rows: bool, chooser: Chooser) -> Emitter:
    """A team of work-items shares each result. Neighbours in memory go to neighbouring work-items."""
    length = ceil_div(problem.length, problem.parts)
    team = reducing_items(problem.kept, length, along_rows, chooser)
    teams = dry.group_size // team
    blocks = ceil_div(problem.kept, teams)
    e = Emitter(dry.fused, dry.target, problem.parts * blocks)
    part, block = unflatten(e.group, (problem.parts, blocks))
    which, member = unflatten(e.item, (teams, team)) if along_rows else unflatten(e.item, (team, teams))[::-1]
    kept = block * teams + which
    active = e.less(kept, problem.kept)
    turns = ceil_div(length, team)
    cache = RowCache(e, problem, reread[: _CACHED_PER_GPU_ITEM // turns], turns)
    shared: dict[tuple[object, int], Buffer] = {}
    for sweep in problem.sweeps:
        totals = sweep.start(e)
        with e.when(active), e.loop(turns, unroll=bool(cache.arrays)) as turn:
            step = (part * turns + turn) * team + member
            with e.when(e.less(step, problem.length)), cache.at(sweep, problem.position(kept, step), turn) as position:
                problem.accumulate(e, sweep, totals, position)
        if totals and along_rows and has_subgroups(e.target, e.group_size):
            totals = across_subgroups(e, sweep, totals, shared, team)
        elif team > 1 and totals:
            totals = _across_team(e, sweep, totals, shared, member, team, 1 if along_rows else teams)
        sweep.provide(e, totals)
    with e.when(e.all(active, e.is_zero(member))):
        problem.finish(e, kept, part)
    return e


def _across_team(
    e: Emitter,
    sweep: Sweep,
    totals: Totals,
    shared: dict[tuple[object, int], Buffer],
    member: Index,
    team: int,
    spacing: int,
) -> Totals:
    """A tree in local memory; every member gets the result. `shared` lets all sweeps use the same arrays."""
    if shared:
        e.barrier()
    arrays = sweep.local_arrays(e, shared, e.group_size)
    for anchor, each in arrays.items():
        for array, total in zip(each, totals[anchor], strict=True):
            e.store(array, e.item, total)

    def load(at: Index) -> Totals:
        return {anchor: [e.load(array, at) for array in each] for anchor, each in arrays.items()}

    while team := team // 2:
        e.barrier()
        with e.when(e.less(member, team)):
            for anchor, joined in sweep.join(e, load(e.item), load(e.item + team * spacing)).items():
                for array, total in zip(arrays[anchor], joined, strict=True):
                    e.store(array, e.item, total)
    e.barrier()
    return load(e.item - member * spacing)


def _rows_on_cpu(problem: Reduction, dry: SweepProbe, reread: Sequence[Value]) -> Emitter:
    """Vectors run along the reduced axes; their lanes are combined at the end of each sweep."""
    size, target = problem.kept * problem.length, dry.target
    most_lanes = vector_lanes(size, target)
    strips = Strips.covering(problem.length, dry.run(problem.axes) if most_lanes > 1 else problem.length, most_lanes)
    # Several accumulators hide the latency of each, but repeat the code.
    chains = 4 if strips.lanes > 1 and strips.run % (16 * strips.lanes) == 0 else 1
    units = problem.parts * problem.kept
    e = Emitter(dry.fused, target, min(cpu_groups(size * dry.work, target), units))
    cache = RowCache(e, problem, reread[: _CACHED_PER_CPU_ROW // problem.length], problem.length)
    with e.share(units, e.group, e.groups) as unit:
        kept, part = unflatten(unit, (problem.kept, problem.parts))
        for sweep in problem.sweeps:
            count = chains if sweep.anchors and dry.sweep_work[sweep] <= 2 else 1
            vectors = [sweep.start(e, strips.lanes) for _ in range(count)]
            scalars = sweep.start(e) if strips.overlaps else {}
            for step, chain in _along_row(e, strips, count, part, problem.parts):
                with cache.at(sweep, problem.position(kept, step), step) as position:
                    problem.accumulate(e, sweep, scalars if chain is None else vectors[chain], position)
            totals = vectors[0]
            for other in vectors[1:]:
                totals = sweep.join(e, totals, other)
            totals = _across_lanes(e, sweep, totals, strips.lanes)
            sweep.provide(e, sweep.join(e, totals, scalars) if scalars else totals)
        problem.finish(e, kept, part)
    return e


def _along_row(e: Emitter, strips: Strips, chains: int, part: Index, parts: int) -> Iterator[tuple[Index, int | None]]:
    """One part's positions, each with the accumulator that takes it: None for the scalars after a run's vectors."""
    runs, stride = strips.size // strips.run, chains * strips.lanes
    whole = strips.run // stride
    by_runs = runs >= parts
    with e.share(runs, part, parts) if by_runs else e.loop(runs) as run:
        with e.loop(whole) if by_runs else e.share(whole, part, parts) as number:
            for chain in range(chains):
                yield run * strips.run + number * stride + chain * strips.lanes + strips.lane, chain
        if strips.overlaps:
            with e.when(e.is_zero(ix.ZERO if by_runs else part)), e.loop(strips.run, whole * stride) as step:
                yield run * strips.run + step, None


def _across_lanes(e: Emitter, sweep: Sweep, totals: Totals, lanes: int) -> Totals:
    def pick(picks: range, width: int) -> Totals:
        return {anchor: [e.shuffle([e.widen(x, width)], picks) for x in xs] for anchor, xs in totals.items()}

    while lanes > 1:
        totals = sweep.join(e, pick(range(lanes // 2), lanes), pick(range(lanes // 2, lanes), lanes))
        lanes //= 2
    return totals


def _in_streams(e: Emitter, problem: Reduction, streams: int, part: Index) -> Iterator[list[Index]]:
    """One part's rows, `streams` distant ones at a time; then, for the first part, those that are left over."""
    spacing = problem.length // streams
    if spacing:
        with e.share(spacing, part, problem.parts) as step:
            yield [step + stream * spacing for stream in range(streams)]
    if problem.length % streams:
        with e.when(e.is_zero(part)), e.loop(problem.length, streams * spacing) as step:
            yield [step]


def _columns_on_cpu(problem: Reduction, dry: SweepProbe) -> Emitter:
    """Vectors run along the kept axes. A wide block of totals stays in cache while rows stream past it."""
    (sweep,), size, target = problem.sweeps, problem.kept * problem.length, dry.target
    most_lanes = vector_lanes(size, target)
    strips = Strips.covering(problem.kept, dry.run(problem.kept_axes) if most_lanes > 1 else problem.kept, most_lanes)
    groups, rows = cpu_groups(size * dry.work, target), problem.kept // strips.run
    cores = min(groups, target.compute_units)
    pieces = min(ceil_div(cores, rows * problem.parts), strips.per_row)
    pieces *= ceil_div(strips.per_row, pieces * _VECTORS_PER_CPU_BLOCK)
    width = ceil_div(strips.per_row, pieces)
    grid = (problem.parts, rows, ceil_div(strips.per_row, width))
    units = grid[0] * grid[1] * grid[2]
    e = Emitter(dry.fused, target, min(groups, units))
    streams = STREAMS if size >= STREAMED_ELEMENTS and width > 4 and dry.sweep_work[sweep] <= 1 else 1
    capacity = width * strips.lanes if most_lanes > 1 else _VECTORS_PER_CPU_BLOCK
    arrays = {anchor: [e.private_array(x.dtype, capacity) for x in anchor.outputs] for anchor in sweep.anchors}

    def load(slot: Index) -> Totals:
        return {anchor: [e.load(array, slot) for array in each] for anchor, each in arrays.items()}

    def store(slot: Index, totals: dict[Node, Sequence[Operand]]) -> None:
        for anchor, each in arrays.items():
            for array, total in zip(each, totals[anchor], strict=True):
                e.store(array, slot, total)

    with e.share(units, e.group, e.groups) as unit:
        part, row, piece = unflatten(unit, grid)

        def columns() -> Iterator[tuple[Index, Index]]:
            with e.loop(width, unroll=most_lanes > 1 and width <= 4) as number:
                column = strips.column((piece * width + number).at_most(strips.per_row - 1))
                yield row * strips.run + column + strips.lane, number * strips.lanes + strips.lane

        for _, slot in columns():
            store(slot, sweep.identities(e))
        for steps in _in_streams(e, problem, streams, part):
            for kept, slot in columns():
                totals = load(slot)
                for step in steps:
                    totals = problem.step(e, sweep, totals, problem.position(kept, step))
                store(slot, totals)
        for kept, slot in columns():
            sweep.provide(e, load(slot))
            problem.finish(e, kept, part)
    return e
