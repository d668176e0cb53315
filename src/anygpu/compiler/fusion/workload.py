"""How much work a region is, which decides whether a loop runs inside one kernel."""

import math
from typing import NamedTuple

from anygpu.compiler.choices import Choices
from anygpu.compiler.groups import is_opaque
from anygpu.ir.graph import Graph, Node, ops

_MOST_NODES = 3000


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
    if isinstance(op, ops.Flash):
        return 1 << 40  # its kernel needs a work-group to itself
    if isinstance(op, ops.Reduce | ops.Sort):
        return inputs[0].size * (16 if isinstance(op, ops.Sort) else 1)
    if isinstance(op, ops.View | ops.Reshape | ops.Store | ops.Constant | ops.Undefined):
        return 0  # whoever reads it is counted
    return node.outputs[0].size


def workload(graph: Graph, choices: Choices) -> Workload:
    views = [x.size for x in graph.results if isinstance(x.op, ops.View)]
    largest, total, nodes, is_bounded = max(views, default=0), sum(views), len(graph.nodes), True
    for node in graph.nodes:
        if is_opaque(node):
            is_bounded &= isinstance(node.op, ops.Repeat | ops.Case)
            for inner in (workload(region, choices) for region in node.op.regions):
                largest, nodes, is_bounded = (
                    max(largest, inner.largest),
                    nodes + inner.nodes,
                    is_bounded & inner.is_bounded,
                )
                total += inner.total * (node.op.count if isinstance(node.op, ops.Repeat) else 1)
        else:
            elements = _elements(node)
            repeats = len(node.op.body.nodes) if isinstance(node.op, ops.Map) else 1
            largest, total = max(largest, elements), total + (elements + choices.loop_limits.overhead) * repeats
    return Workload(largest, total, nodes, is_bounded)


def steps_per_launch(body: Graph, choices: Choices) -> int:
    """How many steps of a loop one kernel takes; 0 if the loop is better launched kernel by kernel."""
    load = workload(body, choices)
    if not load.is_bounded or load.largest > choices.loop_limits.largest_operation or load.nodes > _MOST_NODES:
        return 0
    return choices.loop_limits.work_per_launch // max(load.total, 64)
