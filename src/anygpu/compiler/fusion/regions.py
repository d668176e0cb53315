"""Fuses a Graph and the regions within it, and decides which loops run inside one kernel."""

from collections.abc import Iterator

from anygpu.compiler.choices import Choices
from anygpu.compiler.fusion.grouping import group_nodes
from anygpu.compiler.fusion.workload import steps_per_launch
from anygpu.compiler.groups import Group, Opaque, Region, Scope, storage, touched
from anygpu.errors import UnsupportedError
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Node, Value, ops


def fuse(graph: Graph, choices: Choices) -> Region[Group]:
    steps = (_opaque(step, choices) if isinstance(step, Node) else step for step in group_nodes(graph, choices))
    return Region(graph, choices.scope, tuple(steps))


def _opaque(node: Node, choices: Choices) -> Opaque[Group]:
    op = node.op
    if isinstance(op, ops.Case):
        return Opaque(node, tuple(fuse(branch, choices) for branch in op.branches))
    if isinstance(op, ops.While | ops.Repeat):
        return _loop(node, op.body, choices)
    if choices.scope is Scope.WORK_GROUP:
        where = f" at {node.source.location}" if node.source.location else ""
        raise UnsupportedError(f"Cannot run {node.source.operation or 'this operation'}{where} inside a kernel.")
    return Opaque(node, (fuse(op.body, choices.within_group()),) if isinstance(op, ops.Grid) else ())


def _loop(node: Node, body: Graph, choices: Choices) -> Opaque[Group]:
    if choices.scope is Scope.DEVICE and (steps := steps_per_launch(body, choices)):
        region = fuse(body, choices.within_group())
        # The kernel takes the loop's inputs, its constants, scratch of any type, and a count.
        values = set(_in_memory(region))
        constants = {x.op for x in values if isinstance(x.op, ops.Constant)}
        dtypes = {DType.I32, *(x.dtype for x in values)}
        if len(node.inputs) + len(constants) + len(dtypes) < choices.target.max_kernel_arguments:
            return Opaque(node, (region,), steps)
    return Opaque(node, (fuse(body, choices),))


def _in_memory(region: Region[Group]) -> Iterator[Value]:
    yield from map(storage, region.graph.results)
    for step in region.steps:
        yield from touched(step)
        for inner in step.regions if isinstance(step, Opaque) else ():
            yield from _in_memory(inner)
