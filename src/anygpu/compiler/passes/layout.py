"""Which way arrays run in memory, and products that write their result the way it is read."""

from anygpu.compiler.passes.rewriting import CONTROL_FLOW, Rewriter, users_of
from anygpu.compiler.passes.simplify import RULES
from anygpu.ir import ops
from anygpu.ir.graph import Graph, Node, Value, map_regions

_LOOK_BACK = 4


def lay_out(graph: Graph) -> Graph:
    """A Dot that is only ever read transposed is computed transposed."""
    orders = {
        node: order
        for value, users in users_of(graph).items()
        if (node := value.node) and isinstance(node.op, ops.Dot) and (order := _wanted_order(node.op, value, users))
    }
    if not orders and not any(isinstance(node.op, CONTROL_FLOW) for node in graph.nodes):
        return graph
    g = Rewriter({kind: rules for kind, rules in RULES.items() if kind not in CONTROL_FLOW})
    copies = {x: g.parameter(*x.type) for x in graph.parameters}
    for node in graph.nodes:
        g.source, op, inputs = node.source, node.op, [copies[x] for x in node.inputs]
        if isinstance(op, ops.Dot) and (order := orders.get(node)):
            turned = g.dot(inputs[0], inputs[1], op.left, op.right, [op.result[axis] for axis in order])
            copies[node.outputs[0]] = g.transpose(turned, [order.index(axis) for axis in range(len(order))])
        else:
            op = map_regions(op, lay_out) if isinstance(op, CONTROL_FLOW) else op
            copies.update(zip(node.outputs, g.node(op, inputs, [x.type for x in node.outputs]), strict=True))
    return g.finish([copies[x] for x in graph.results])


def _wanted_order(op: ops.Dot, value: Value, users: list[Node | None]) -> list[int] | None:
    view = users[0].op if len(users) == 1 and users[0] and users[0].outputs[0].size == value.size else None
    long = [axis for axis, length in enumerate(value.shape) if length > 1]
    if not isinstance(view, ops.View) or not long:
        return None
    if any(view.axes[axis].offset or len(view.axes[axis].terms) != 1 for axis in long):
        return None
    order = sorted(long, key=lambda axis: view.axes[axis].terms)
    last = op.result[order[-1]]
    if last in op.left and last in op.right:
        return None  # a matmul's vectors cannot run along its batch
    return [*(axis for axis in range(value.rank) if axis not in long), *order]


def fastest_axis(value: Value) -> int | None:
    """The axis along which most of what `value` reads lies side by side in memory, as far as can be told early."""
    return _fastest(value, _LOOK_BACK)[1]


def _fastest(value: Value, depth: int) -> tuple[int, int | None]:
    """How many elements stand behind the value, and their axis."""
    op = value.op
    if depth and isinstance(op, ops.View | ops.Gather):
        size, inner = _fastest(value.inputs[0], depth - 1)
        along = [] if inner is None else [axis for axis, step in op.axes[inner].terms if abs(step) == 1]
        return min(size, value.size), max(along, key=lambda axis: value.shape[axis], default=None)
    if depth and isinstance(op, ops.Elementwise | ops.Map | ops.Pad):
        return max((_fastest(x, depth - 1) for x in value.inputs), key=lambda found: found[0])
    return value.size, max((axis for axis, length in enumerate(value.shape) if length > 1), default=None)
