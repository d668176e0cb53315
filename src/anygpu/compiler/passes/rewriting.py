"""Passes as tables of rules, applied while a Graph is copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygpu.ir.graph import Graph, Node, TensorType, Value, ops
from anygpu.ir.graph.builder import GraphBuilder, Values

Types = Sequence[TensorType]
# `rule(builder, op, inputs, types)` gives what to use instead of the operation, or None to keep it.
Rule = Callable[["Rewriter", Any, Values, Types], Values | None]
Users = Mapping[Value, Sequence[Node | None]]
# `replacement(builder, node, copies, users)`: `copies` has the new graph's value for each of the old one's so far.
Replacement = Callable[[GraphBuilder, Node, Mapping[Value, Value], Users], Value | None]

CONTROL_FLOW = (ops.While, ops.Repeat, ops.Case, ops.Grid)


class Rewriter(GraphBuilder):
    """A builder that offers each new node to its rules, those that the rules themselves make too."""

    def __init__(self, rules: Mapping[type[ops.Op], Sequence[Rule]]) -> None:
        super().__init__()
        self.rules = rules

    def node(self, op: ops.Op, inputs: Values, types: Types) -> tuple[Value, ...]:
        for rule in self.rules.get(type(op), ()):
            if (replacement := rule(self, op, inputs, types)) is not None:
                return tuple(replacement)
        return self.keep(op, inputs, types)

    def keep(self, op: ops.Op, inputs: Values, types: Types) -> tuple[Value, ...]:
        """Add a node that no rule sees."""
        return super().node(op, inputs, types)

    def fresh(self) -> Rewriter:
        """A builder for a region, with the same rules."""
        return Rewriter(self.rules)

    def rewrite(self, graph: Graph) -> Graph:
        g = self.fresh()
        return g.finish(g.inline(graph, [g.parameter(*x.type) for x in graph.parameters]))


def replace_nodes(graph: Graph, kind: type[ops.Op], replacement: Replacement) -> Graph:
    """For a pass that must know who reads a value: offers it every node of one kind, in loops and branches too."""
    if not any(isinstance(node.op, (kind, *CONTROL_FLOW)) for node in graph.nodes):
        return graph
    g, users = GraphBuilder(), users_of(graph)
    copies = {x: g.parameter(*x.type) for x in graph.parameters}
    for node in graph.nodes:
        g.source, op = node.source, node.op
        if isinstance(op, kind) and (replaced := replacement(g, node, copies, users)):
            copies[node.outputs[0]] = replaced
            continue
        if isinstance(op, CONTROL_FLOW) and not isinstance(op, ops.Grid):
            op = op.map_regions(lambda region: replace_nodes(region, kind, replacement))
        outputs = g.node(op, [copies[x] for x in node.inputs], [x.type for x in node.outputs])
        copies.update(zip(node.outputs, outputs, strict=True))
    return g.finish([copies[x] for x in graph.results])


def users_of(graph: Graph) -> Users:
    """Each value's readers, in order and once each. None stands for the graph's results."""
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    for value in dict.fromkeys(graph.results):
        users[value].append(None)
    return users
