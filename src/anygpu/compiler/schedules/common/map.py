"""In a map or an in-place update, every element is computed on its own."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.compiler.cost.model import LEAST_TRANSPOSED_ELEMENTS, CostModel
from anygpu.compiler.groups import Group, Task, storage
from anygpu.compiler.schedules.common.access import Probe, probe
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.views import clamped_start
from anygpu.ir.graph.nodes import Shape, Value
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Position, flatten, unflatten
from anygpu.ir.kernel.nodes import Operand

Visit = Callable[[Emitter, Position], object]


class Maps(NamedTuple):
    """These are a family's two ways to visit every position."""

    # A kernel that visits all of the probe's shape, and whether it visits each position only once.
    for_each: Callable[[Probe, Visit], tuple[Emitter, bool]]
    # A kernel for a map whose inputs are contiguous along this axis, if the family has one that suits.
    transposing: Callable[[Probe, int], Emitter | None]


def schedule_map(maps: Maps, group: Group, costs: CostModel) -> list[Task]:
    outputs = group.outputs
    shape, size = outputs[0].shape, outputs[0].size

    def visit(e: Emitter, position: Position) -> None:
        e.write(outputs, position, shape)

    dry = probe(group, costs, shape, visit)
    if (across := _transposed_axis(dry)) is not None and (tiled := maps.transposing(dry, across)):
        return [tiled.task("transpose", size)]
    e, visits_once = maps.for_each(dry, visit)
    return [e.task("map", size * dry.operations, overwrites=dry.overwrites(outputs if visits_once else ()))]


def schedule_update(maps: Maps, group: Group, costs: CostModel) -> list[Task]:
    """Schedule updates whose blocks have one size, together with any values of that size that are stored whole."""
    shape, whole = group.anchors[0].inputs[1].shape, [x for x in group.outputs if x.node not in group.anchors]

    def visit(e: Emitter, position: Position) -> None:
        for node in group.anchors:
            (_, block, *starts), (result,) = node.inputs, node.outputs
            limits = [length - part for length, part in zip(result.shape, block.shape, strict=True)]
            corner = [clamped_start(e, e.read(s, ()), n) if n else ix.ZERO for s, n in zip(starts, limits, strict=True)]
            within = e.aligned(block, position, shape)
            offset = flatten([a + b for a, b in zip(corner, within, strict=True)], result.shape)
            e.store(e.buffer(result), offset, e.read(block, within))
        e.write(whole, position, shape)

    e, _ = maps.for_each(probe(group, costs, shape, visit), visit)
    updates = [(node.outputs[0], storage(node.inputs[0])) for node in group.anchors]
    nbytes = 2 * sum(x.nbytes for x in (*whole, *(node.inputs[1] for node in group.anchors)))
    return [e.task("update", math.prod(shape), updates=updates, bytes_moved=nbytes)]


def _transposed_axis(dry: Probe) -> int | None:
    """Return the axis along which the inputs are contiguous, if tiles could turn it."""
    axis, size = dry.contiguous_axis(), math.prod(dry.shape)
    if axis is None or size < LEAST_TRANSPOSED_ELEMENTS or dry.elements_along(axis) < size // 2:
        return None
    if len(dry.fused.outputs) * dry.fused.outputs[0].dtype.nbytes > 16:
        return None  # the tiles would not fit
    return axis


def read_outputs(e: Emitter, outputs: Sequence[Value], shape: Shape, axis: int, at: Position) -> list[Operand]:
    position = (*unflatten(at[0], shape[:axis]), at[1], *unflatten(at[2], shape[axis + 1 :]))
    return [e.read_aligned(value, position, shape) for value in outputs]
