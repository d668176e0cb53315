"""A CPU reduces on vectors: along rows, or over a block of columns that stays in cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from anygpu.compiler.cost.cpu import (
    CACHED_PER_ROW,
    STREAMED_ELEMENTS,
    STREAMS,
    UNROLLED_COLUMN_VECTORS,
    VECTORS_PER_BLOCK,
    is_worth_a_vector_epilogue,
    reduction_parts,
)
from anygpu.compiler.cost.model import SCALAR_ELEMENTS
from anygpu.compiler.cost.reductions import ReduceConfig
from anygpu.compiler.cost.work import Work
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.schedules.common.access import Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.reduce_schedule import ReduceSchedule
from anygpu.compiler.schedules.common.reduction import Cascade, Reduction, RowCache, Sweep, SweepProbe, Totals, carries
from anygpu.ir.functions import Fn
from anygpu.ir.graph.nodes import Value
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, unflatten
from anygpu.ir.kernel.nodes import Var


class CpuReduce(ReduceSchedule):
    def configs(self) -> list[ReduceConfig]:
        reduction = self.reduction
        may_split = len(reduction.sweeps) == 1
        return [
            ReduceConfig(
                reduction_parts(self.costs, reduction.kept, reduction.length, self.along_rows) if may_split else 1
            )
        ]

    def own_work(self, config: ReduceConfig) -> Work:
        size, nbytes = self.reduction.kept * self.reduction.length, self.dry.bytes_moved
        groups = self.costs.groups_for(size, size * self.dry.work)
        instructions = size / groups / self.costs.vector_lanes(size) * sum(self.dry.sweep_instructions)
        return Work(groups, 1, instructions, cache_bytes=nbytes, memory_bytes=nbytes)

    def emit(self, reduction: Reduction, config: ReduceConfig) -> Emitter:
        dry = self.dry
        if self.along_rows:
            return _rows(reduction, dry, [x for x in dry.reread if x not in dry.fused.inputs])
        return _columns(reduction, dry)


def _rows(problem: Reduction, dry: SweepProbe, reread: Sequence[Value]) -> Emitter:
    """Emit a kernel whose vectors run along the reduced axes. Their lanes are combined at the end of each sweep."""
    size, costs = problem.kept * problem.length, dry.costs
    most_lanes = costs.vector_lanes(size)
    strips = Strips.covering(problem.length, dry.run(problem.axes) if most_lanes > 1 else problem.length, most_lanes)
    # Several accumulators hide the latency of each, but repeat the code.
    chains = 4 if strips.lanes > 1 and strips.run % (16 * strips.lanes) == 0 else 1
    rows = _rows_for_epilogue(problem, dry)
    units = problem.parts * rows.count
    e = Emitter(dry.fused, costs, costs.groups_for(units, size * dry.work))
    cache = RowCache(e, problem, reread[: CACHED_PER_ROW // problem.length], problem.length)

    def swept(sweep: Sweep, kept: Index, part: Index) -> Totals:
        def accumulate(totals: Totals, step: Index) -> None:
            with cache.at(sweep, problem.position(kept, step), step) as position:
                problem.accumulate(e, sweep, totals, position)

        count = chains if sweep.anchors and dry.sweep_work[sweep] <= 2 else 1
        terms = _terms(problem, dry)
        vectors = [Cascade(e, sweep, terms // (count * strips.lanes), strips.lanes) for _ in range(count)]
        # An output may take an input's place, so a sweep that stores must visit each element once.
        scalars = Cascade(e, sweep, terms) if strips.overlaps and sweep.outputs else None
        for steps, taken, is_rest in _along_row(e, strips, count, part, problem.parts, is_once=bool(scalars)):
            if is_rest and not scalars:
                _add_new_lanes(e, vectors[0], strips, functools.partial(accumulate, step=steps[0]))
                continue
            cascades = [scalars] if is_rest and scalars else vectors
            for step, cascade in zip(steps, cascades, strict=True):
                accumulate(cascade.first, step)
            for cascade in cascades:
                cascade.carry(taken)
        totals = functools.reduce(functools.partial(sweep.join, e), (each.total() for each in vectors))
        totals = _across_lanes(e, sweep, totals, strips.lanes)
        return sweep.join(e, totals, scalars.total()) if scalars else totals

    with e.share(units, e.group, e.groups) as unit:
        number, part = unflatten(unit, (rows.count, problem.parts))
        first = rows.start(number)
        for sweep in problem.sweeps:
            sweep.provide(e, _for_each_lane(e, sweep, first, rows.lanes, functools.partial(swept, sweep, part=part)))
        problem.finish(e, first + rows.lane, part)
    return e


def _rows_for_epilogue(problem: Reduction, dry: SweepProbe) -> Strips:
    """Return the rows in strips, each of which goes through the epilogue as one vector."""
    kept, (sweep, *later) = problem.kept, problem.sweeps
    rows = Strips.covering(kept, dry.run(problem.kept_axes), dry.costs.vector_lanes(kept * problem.length))
    epilogue = dry.instructions()[1] - dry.sweep_instructions[1]
    suits = is_worth_a_vector_epilogue(kept, rows.count * rows.lanes, problem.length, epilogue, dry.costs)
    return rows if suits and not (later or sweep.outputs or problem.parts > 1) else Strips(kept, kept, 1)


def _for_each_lane(e: Emitter, sweep: Sweep, first: Index, lanes: int, totals_of: Callable[[Index], Totals]) -> Totals:
    """Return vectors of the totals of so many rows, which are reduced one after another."""
    if lanes == 1:
        return totals_of(first)
    arrays = {anchor: [e.private_array(x.dtype, lanes) for x in anchor.outputs] for anchor in sweep.anchors}
    with e.loop(lanes) as lane:
        for anchor, totals in totals_of(first + lane).items():
            for array, total in zip(arrays[anchor], totals, strict=True):
                e.store(array, lane, total)
    return {anchor: [e.load(array, ix.lane_numbers(lanes)) for array in each] for anchor, each in arrays.items()}


def _add_new_lanes(e: Emitter, cascade: Cascade, strips: Strips, accumulate: Callable[[Totals], None]) -> None:
    """Take in a run's last vector, but for the lanes that the one before it has had."""
    before = {anchor: [e.let(x, x.dtype, x.lanes) for x in xs] for anchor, xs in cascade.first.items()}
    accumulate(cascade.first)
    is_old = e.less(strips.lane, -strips.run % strips.lanes)
    for anchor, totals in cascade.first.items():
        kept = [e.apply(Fn.SELECT, is_old, old, new) for old, new in zip(before[anchor], totals, strict=True)]
        e.assign(cast(Sequence[Var], totals), kept)


def _terms(problem: Reduction, dry: SweepProbe) -> int:
    """Return how many terms a part has. A scalar kernel serves any size, so it is made for the largest."""
    is_scalar = dry.costs.vector_lanes(problem.kept * problem.length) == 1
    return max(ceil_div(problem.length, problem.parts), SCALAR_ELEMENTS if is_scalar else 0)


def _along_row(
    e: Emitter, strips: Strips, chains: int, part: Index, parts: int, *, is_once: bool
) -> Iterator[tuple[list[Index], Index, bool]]:
    """Yield one part's positions, one for each chain, with a count of such steps and whether they are the rest.

    The rest of a run after its whole vectors is one more that overlaps them, or scalars if each is to be visited once.
    """
    runs, stride = strips.size // strips.run, chains * strips.lanes
    whole, left_over = divmod(strips.run, stride)
    by_runs = runs >= parts
    with e.share(runs, part, parts) if by_runs else e.loop(runs) as run:
        with e.loop(whole) if by_runs else e.share(whole, part, parts) as number:
            first = run * strips.run + number * stride + strips.lane
            yield [first + chain * strips.lanes for chain in range(chains)], run * whole + number + 1, False
        if strips.overlaps:
            with e.when(e.is_zero(ix.ZERO if by_runs else part)), e.loop(left_over if is_once else 1) as step:
                within = whole * stride + step if is_once else strips.run - strips.lanes + strips.lane
                yield [run * strips.run + within], run * left_over + step + 1, True


def _across_lanes(e: Emitter, sweep: Sweep, totals: Totals, lanes: int) -> Totals:
    def pick(picks: range, width: int) -> Totals:
        return {anchor: [e.shuffle([e.widen(x, width)], picks) for x in xs] for anchor, xs in totals.items()}

    while lanes > 1:
        totals = sweep.join(e, pick(range(lanes // 2), lanes), pick(range(lanes // 2, lanes), lanes))
        lanes //= 2
    return totals


def _in_streams(e: Emitter, problem: Reduction, streams: int, part: Index) -> Iterator[list[Index]]:
    """Yield one part's rows, `streams` distant ones at a time; then, for the first part, those that are left over."""
    spacing = problem.length // streams
    if spacing:
        with e.share(spacing, part, problem.parts) as step:
            yield [step + stream * spacing for stream in range(streams)]
    if problem.length % streams:
        with e.when(e.is_zero(part)), e.loop(problem.length, streams * spacing) as step:
            yield [step]


def _columns(problem: Reduction, dry: SweepProbe) -> Emitter:
    """Emit a kernel whose vectors run along the kept axes.

    A block of totals stays in cache while rows stream past it.
    """
    (sweep,), size, costs = problem.sweeps, problem.kept * problem.length, dry.costs
    most_lanes = costs.vector_lanes(size)
    strips = Strips.covering(problem.kept, dry.run(problem.kept_axes) if most_lanes > 1 else problem.kept, most_lanes)
    groups, rows = costs.groups_for(size, size * dry.work), problem.kept // strips.run
    cores = min(groups, costs.compute_units)
    pieces = min(ceil_div(cores, rows * problem.parts), strips.per_row)
    pieces *= ceil_div(strips.per_row, pieces * VECTORS_PER_BLOCK)
    width = ceil_div(strips.per_row, pieces)
    grid = (problem.parts, rows, ceil_div(strips.per_row, width))
    units = grid[0] * grid[1] * grid[2]
    e = Emitter(dry.fused, costs, min(groups, units))
    streams = (
        STREAMS if size >= STREAMED_ELEMENTS and width > UNROLLED_COLUMN_VECTORS and dry.sweep_work[sweep] <= 1 else 1
    )
    capacity = width * strips.lanes if most_lanes > 1 else VECTORS_PER_BLOCK
    levels = [
        {anchor: [e.private_array(x.dtype, capacity) for x in anchor.outputs] for anchor in sweep.anchors}
        for _ in range(sweep.levels(_terms(problem, dry) // streams))
    ]

    def load(level: int, slot: Index) -> Totals:
        return {anchor: [e.load(array, slot) for array in each] for anchor, each in levels[level].items()}

    def store(level: int, slot: Index, totals: Totals) -> None:
        for anchor, each in levels[level].items():
            for array, total in zip(each, totals[anchor], strict=True):
                e.store(array, slot, total)

    with e.share(units, e.group, e.groups) as unit:
        part, row, piece = unflatten(unit, grid)

        def columns() -> Iterator[tuple[Index, Index]]:
            with e.loop(width, unroll=most_lanes > 1 and width <= UNROLLED_COLUMN_VECTORS) as number:
                column = strips.column((piece * width + number).at_most(strips.per_row - 1))
                yield row * strips.run + column + strips.lane, number * strips.lanes + strips.lane

        for _, slot in columns():
            for level in range(len(levels)):
                store(level, slot, sweep.identities(e))
        for steps in _in_streams(e, problem, streams, part):
            for kept, slot in columns():
                totals = load(0, slot) if len(steps) == 1 else sweep.identities(e)
                for step in steps:
                    totals = problem.step(e, sweep, totals, problem.position(kept, step))
                store(0, slot, totals if len(steps) == 1 else sweep.join(e, load(0, slot), totals))
            for level in carries(e, steps[0] + 1, len(levels) if len(steps) == streams else 1):
                for _, slot in columns():
                    store(level + 1, slot, sweep.join(e, load(level + 1, slot), load(level, slot)))
                    store(level, slot, sweep.identities(e))
        for kept, slot in columns():
            parts = (load(level, slot) for level in range(len(levels)))
            sweep.provide(e, functools.reduce(functools.partial(sweep.join, e), parts))
            problem.finish(e, kept, part)
    return e
