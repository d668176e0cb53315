"""Reductions by teams of work-items, with trees in local memory or in subgroups."""

from __future__ import annotations

from anygpu.compiler.choices import ceil_div
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.reduction import Reduction, RowCache, Sweep, SweepProbe, Totals
from anygpu.compiler.schedules.gpu.choices import reducing_items
from anygpu.compiler.schedules.gpu.subgroup_reduce import across_subgroups, has_subgroups
from anygpu.ir.kernel import Buffer
from anygpu.ir.kernel.index import Index, unflatten

_CACHED_PER_ITEM = 32


def tiled_reduction(problem: Reduction, dry: SweepProbe, along_rows: bool) -> Emitter:
    """A team of work-items shares each result. Neighbours in memory go to neighbouring work-items."""
    length = ceil_div(problem.length, problem.parts)
    team = reducing_items(problem.kept, length, along_rows, dry.choices)
    teams = dry.group_size // team
    blocks = ceil_div(problem.kept, teams)
    e = Emitter(dry.fused, dry.choices, problem.parts * blocks)
    part, block = unflatten(e.group, (problem.parts, blocks))
    which, member = unflatten(e.item, (teams, team)) if along_rows else unflatten(e.item, (team, teams))[::-1]
    kept = block * teams + which
    active = e.less(kept, problem.kept)
    turns = ceil_div(length, team)
    cache = RowCache(e, problem, dry.reread[: _CACHED_PER_ITEM // turns], turns)
    shared: dict[tuple[object, int], Buffer] = {}
    for sweep in problem.sweeps:
        totals = sweep.start(e)
        with e.when(active), e.loop(turns, unroll=bool(cache.arrays)) as turn:
            step = (part * turns + turn) * team + member
            with e.when(e.less(step, problem.length)), cache.at(sweep, problem.position(kept, step), turn) as position:
                problem.accumulate(e, sweep, totals, position)
        if totals and along_rows and has_subgroups(e.choices, e.group_size):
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
