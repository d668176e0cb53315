"""How much work a region is, which decides whether a loop runs inside one kernel."""

import math
from typing import NamedTuple

from anygpu.compiler.groups import is_opaque
from anygpu.ir.graph import Graph, Node, ops, regions
from anygpu.ir.target import Target

# In elements. Beyond this, one operation is better spread over the device than spared a launch.
_LARGEST_OPERATION = {"cpu": 32_768, "gpu": 8192}
# One launch stays far below a display driver's watchdog, and short enough for Ctrl-C.
_WORK_PER_LAUNCH = {"cpu": 1 << 26, "gpu": 1 << 24}
_MOST_NODES = 3000
# What any operation costs, however small: a barrier, on a GPU.
_OVERHEAD = {"cpu": 4, "gpu": 64}


class Workload(NamedTuple):
    largest: int
    total: int
    nodes: int
    is_bounded: bool  # no host step, collective or loop of unknown length


def _elements(node: Node) -> int:
    op, inputs = node.op, node.inputs
    if isinstance(op, ops.Update | ops.Scatter):
        return inputs[len(node.outputs)].size
    if isinstance(op, ops.Dot):
        summed = [n for label, n in zip(op.left, inputs[0].shape, strict=True) if label not in op.result]
        return node.outputs[0].size * math.prod(summed) // 8
    if isinstance(op, ops.Reduce | ops.Sort):
        return inputs[0].size * (16 if isinstance(op, ops.Sort) else 1)
    if isinstance(op, ops.View | ops.Reshape | ops.Store | ops.Constant | ops.Undefined):
        return 0  # whoever reads it is counted
    return node.outputs[0].size


def workload(graph: Graph, target: Target) -> Workload:
    views = [x.size for x in graph.results if isinstance(x.op, ops.View)]
    largest, total, nodes, is_bounded = max(views, default=0), sum(views), len(graph.nodes), True
    for node in graph.nodes:
        if is_opaque(node):
            is_bounded &= isinstance(node.op, ops.Repeat | ops.Case)
            for inner in (workload(region, target) for region in regions(node.op)):
                largest, nodes, is_bounded = (
                    max(largest, inner.largest),
                    nodes + inner.nodes,
                    is_bounded & inner.is_bounded,
                )
                total += inner.total * (node.op.count if isinstance(node.op, ops.Repeat) else 1)
        else:
            elements = _elements(node)
            repeats = len(node.op.body.nodes) if isinstance(node.op, ops.Map) else 1
            largest, total = max(largest, elements), total + (elements + _OVERHEAD[target.family]) * repeats
    return Workload(largest, total, nodes, is_bounded)


def steps_per_launch(body: Graph, target: Target) -> int:
    """How many steps of a loop one kernel takes; 0 if the loop is better launched kernel by kernel."""
    load = workload(body, target)
    if not load.is_bounded or load.largest > _LARGEST_OPERATION[target.family] or load.nodes > _MOST_NODES:
        return 0
    return _WORK_PER_LAUNCH[target.family] // max(load.total, 64)
