"""On a CPU, a map is a loop over vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anygpu.compiler.integers import ceil_div
from anygpu.compiler.schedules.common.access import Probe, Strips
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.map import Maps, Visit, read_outputs
from anygpu.compiler.schedules.common.records import around
from anygpu.compiler.schedules.cpu.transpose import transposed
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, flatten, unflatten


def _for_each(dry: Probe, visit: Visit) -> tuple[Emitter, bool]:
    shape, costs, size = dry.shape, dry.costs, math.prod(dry.shape)
    lanes = costs.vector_lanes(size)
    strips = Strips.covering(size, dry.run(range(len(shape))) if lanes > 1 else size, lanes)
    groups = costs.groups_for(size, size * dry.work)
    rows = size // strips.run
    if rows == 1:
        e = Emitter(dry.fused, costs, min(groups, size // strips.lanes))
        for flat in _one_run(e, strips):
            visit(e, unflatten(flat, shape))
        return e, True
    pieces = min(strips.per_row, ceil_div(groups, rows))
    e = Emitter(dry.fused, costs, min(groups, rows) * pieces)
    band, piece = unflatten(e.group, (e.groups // pieces, pieces))
    with e.share(rows, band, e.groups // pieces) as row, e.share(strips.per_row, piece, pieces) as number:
        visit(e, unflatten(row * strips.run + strips.column(number) + strips.lane, shape))
    return e, not strips.overlaps


def _one_run(e: Emitter, strips: Strips) -> Iterator[Index]:
    """Yield whole vectors, and then the rest one by one. Without overlap, an output can take an input's place."""
    whole = strips.size // strips.lanes
    with e.share(whole, e.group, e.groups) as number:
        yield number * strips.lanes + strips.lane
    if strips.overlaps:
        with e.when(e.is_zero(e.group)), e.loop(strips.size, whole * strips.lanes) as flat:
            yield flat


def _transposing(dry: Probe, axis: int) -> Emitter | None:
    """Emit a transpose of squares of vectors, in registers."""
    group, costs, shape = dry.fused, dry.costs, dry.shape
    outer, height, width = folded = around(shape, axis)
    lanes = costs.target.vector_lanes
    if 1 < width <= lanes // 4 and lanes <= height:
        return _interleaving(dry, axis)
    if not 1 < lanes <= min(height, width):
        return None
    down, across = Strips(height, height, lanes), Strips(width, width, lanes)
    grid = (outer, down.count, across.count)
    e = Emitter(group, costs, costs.groups_for(math.prod(grid), math.prod(shape)))
    squares = [e.private_array(x.dtype, lanes * lanes) for x in group.outputs]
    with e.share(math.prod(grid), e.group, e.groups) as number:
        plane, i, j = unflatten(number, grid)
        top, left = down.start(i), across.start(j)
        with e.loop(lanes) as column:
            elements = read_outputs(e, group.outputs, shape, axis, (plane, top + down.lane, left + column))
            for square, element in zip(squares, elements, strict=True):
                e.store(square, column * lanes + down.lane, element)
        for square, value in zip(squares, group.outputs, strict=True):
            columns = [e.load(square, down.lane + column * lanes) for column in range(lanes)]
            for row, vector in enumerate(transposed(e, columns)):
                e.store(e.buffer(value), flatten((plane, top + row, left + across.lane), folded), vector)
    return e


def _interleaving(dry: Probe, axis: int) -> Emitter:
    """Emit a map whose rows are much shorter than a vector: compute a vector of each column, and shuffle them."""
    group, costs, shape, lanes = dry.fused, dry.costs, dry.shape, dry.costs.target.vector_lanes
    outer, height, width = around(shape, axis)
    down, size = Strips(height, height, lanes), math.prod(shape)
    e = Emitter(group, costs, costs.groups_for(outer * down.count, size * dry.work))
    with e.share(outer * down.count, e.group, e.groups) as number:
        plane, strip = unflatten(number, (outer, down.count))
        top = down.start(strip)
        columns = [
            read_outputs(e, group.outputs, shape, axis, (plane, top + down.lane, ix.of(j))) for j in range(width)
        ]
        for value, elements in zip(group.outputs, zip(*columns, strict=True), strict=True):
            vectors = [e.widen(x, lanes) for x in elements]
            for first in range(0, width * lanes, lanes):
                picks = [place % width * lanes + place // width for place in range(first, first + lanes)]
                e.store(e.buffer(value), (plane * height + top) * width + first + down.lane, e.shuffle(vectors, picks))
    return e


MAPS = Maps(_for_each, _transposing)
