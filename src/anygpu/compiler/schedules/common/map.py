"""Groups without an anchor, and in-place updates: every element is computed on its own."""

import math
from collections.abc import Callable, Iterator, Sequence

from anygpu.compiler.groups import Group, Task, storage
from anygpu.compiler.schedules.choices import Chooser, ceil_div, cpu_groups, group_size, vector_lanes
from anygpu.compiler.schedules.common.access import Probe, Strips, probe, transposed
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.views import clamped_start
from anygpu.ir.graph import Shape, Value
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, Position, flatten, unflatten
from anygpu.ir.target import Target

Visit = Callable[[Emitter, Position], object]

_GPU_TILE = 32


def schedule_map(group: Group, chooser: Chooser) -> list[Task]:
    target, outputs = chooser.target, group.outputs
    shape, size = outputs[0].shape, outputs[0].size

    def visit(e: Emitter, position: Position) -> None:
        e.write(outputs, position, shape)

    dry = probe(group, target, shape, visit)
    if (across := _transposed_axis(dry)) is not None:
        tiled = _transpose_on_cpu if target.family == "cpu" else _transpose_on_gpu
        return [tiled(group, target, shape, across).task("transpose", size)]
    e, visits_once = for_each(dry, visit)
    return [e.task("map", size * dry.operations, overwrites=dry.overwrites(outputs if visits_once else ()))]


def schedule_update(group: Group, chooser: Chooser) -> list[Task]:
    (node,) = group.anchors
    (operand, block, *starts), (result,) = node.inputs, node.outputs

    def visit(e: Emitter, position: Position) -> None:
        room = [whole - part for whole, part in zip(result.shape, block.shape, strict=True)]
        corner = [clamped_start(e, e.read(s, ()), n) if n else ix.ZERO for s, n in zip(starts, room, strict=True)]
        offset = flatten([a + b for a, b in zip(corner, position, strict=True)], result.shape)
        e.store(e.buffer(result), offset, e.read(block, position))

    e, _ = for_each(probe(group, chooser.target, block.shape, visit), visit)
    return [e.task("update", block.size, updates=[(result, storage(operand))], bytes_moved=2 * block.nbytes)]


def for_each(dry: Probe, visit: Visit) -> tuple[Emitter, bool]:
    """A kernel that visits every position of the probe's shape, and whether it visits each only once."""
    shape, target, size = dry.shape, dry.target, math.prod(dry.shape)
    if target.family == "gpu":
        e = Emitter(dry.fused, target, ceil_div(size, group_size(target)))
        flat = e.group * e.group_size + e.item
        with e.when(e.less(flat, size)):
            visit(e, unflatten(flat, shape))
        return e, True
    lanes = vector_lanes(size, target)
    strips = Strips.covering(size, dry.run(range(len(shape))) if lanes > 1 else size, lanes)
    groups = cpu_groups(size * dry.work, target)
    rows = size // strips.run
    if rows == 1:
        e = Emitter(dry.fused, target, min(groups, size // strips.lanes))
        for flat in _one_run(e, strips):
            visit(e, unflatten(flat, shape))
        return e, True
    pieces = min(strips.per_row, ceil_div(groups, rows))
    e = Emitter(dry.fused, target, min(groups, rows) * pieces)
    band, piece = unflatten(e.group, (e.groups // pieces, pieces))
    with e.share(rows, band, e.groups // pieces) as row, e.share(strips.per_row, piece, pieces) as number:
        visit(e, unflatten(row * strips.run + strips.column(number) + strips.lane, shape))
    return e, not strips.overlaps


def _one_run(e: Emitter, strips: Strips) -> Iterator[Index]:
    """Whole vectors, then the rest one by one: without overlap, an output can take an input's place."""
    whole = strips.size // strips.lanes
    with e.share(whole, e.group, e.groups) as number:
        yield number * strips.lanes + strips.lane
    if strips.overlaps:
        with e.when(e.is_zero(e.group)), e.loop(strips.size, whole * strips.lanes) as flat:
            yield flat


def _transposed_axis(dry: Probe) -> int | None:
    """The axis along which the inputs are contiguous, if that is not the outputs' and both are long enough."""
    axis, size = dry.contiguous_axis(), math.prod(dry.shape)
    least = dry.target.vector_lanes if dry.target.family == "cpu" else 8
    if axis is None or least == 1 or size < 1024 or all(x.size < size // 2 for x in dry.offsets):
        return None
    if len(dry.fused.outputs) * dry.fused.outputs[0].dtype.nbytes > 16:
        return None  # the tiles would not fit
    return axis if min(dry.shape[axis], math.prod(dry.shape[axis + 1 :])) >= least else None


def _around(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _read_all(e: Emitter, outputs: Sequence[Value], shape: Shape, axis: int, at: Position) -> list[Operand]:
    position = (*unflatten(at[0], shape[:axis]), at[1], *unflatten(at[2], shape[axis + 1 :]))
    return [e.read_aligned(value, position, shape) for value in outputs]


def _transpose_on_gpu(group: Group, target: Target, shape: Shape, axis: int) -> Emitter:
    """Through a tile of local memory, so that reads and writes both fall on neighbouring addresses."""
    outer, height, width = folded = _around(shape, axis)
    side = _GPU_TILE if sum(x.dtype.nbytes for x in group.outputs) <= 8 else _GPU_TILE // 2
    grid = (outer, ceil_div(height, side), ceil_div(width, side))
    e = Emitter(group, target, math.prod(grid))
    plane, tile_row, tile_column = unflatten(e.group, grid)
    pitch = side + 1  # an odd pitch spreads a column over all memory banks
    tiles = [e.local_array(x.dtype, side * pitch) for x in group.outputs]
    for reading in (True, False):
        with e.spread(side * side) as cell:
            i, j = (cell % side, cell // side) if reading else (cell // side, cell % side)
            at = (plane, tile_row * side + i, tile_column * side + j)
            with e.when(e.all(e.less(at[1], height), e.less(at[2], width))):
                if reading:
                    for tile, element in zip(tiles, _read_all(e, group.outputs, shape, axis, at), strict=True):
                        e.store(tile, i * pitch + j, element)
                else:
                    for tile, value in zip(tiles, group.outputs, strict=True):
                        e.store(e.buffer(value), flatten(at, folded), e.load(tile, i * pitch + j))
        if reading:
            e.barrier()
    return e


def _transpose_on_cpu(group: Group, target: Target, shape: Shape, axis: int) -> Emitter:
    """Squares of vectors, turned in registers."""
    outer, height, width = folded = _around(shape, axis)
    lanes = target.vector_lanes
    down, across = Strips(height, height, lanes), Strips(width, width, lanes)
    grid = (outer, down.count, across.count)
    e = Emitter(group, target, min(cpu_groups(math.prod(shape), target), math.prod(grid)))
    squares = [e.private_array(x.dtype, lanes * lanes) for x in group.outputs]
    with e.share(math.prod(grid), e.group, e.groups) as number:
        plane, i, j = unflatten(number, grid)
        top, left = down.start(i), across.start(j)
        with e.loop(lanes) as column:
            elements = _read_all(e, group.outputs, shape, axis, (plane, top + down.lane, left + column))
            for square, element in zip(squares, elements, strict=True):
                e.store(square, column * lanes + down.lane, element)
        for square, value in zip(squares, group.outputs, strict=True):
            columns = [e.load(square, down.lane + column * lanes) for column in range(lanes)]
            for row, vector in enumerate(transposed(e, columns)):
                e.store(e.buffer(value), flatten((plane, top + row, left + across.lane), folded), vector)
    return e
