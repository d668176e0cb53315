"""Which way arrays run in memory, and products that write their result the way it is read."""

from collections.abc import Mapping, Sequence

from anygpu.compiler.passes.rewriting import Users, replace_nodes
from anygpu.ir import ops
from anygpu.ir.builder import GraphBuilder
from anygpu.ir.graph import Graph, Node, Value

_LOOK_BACK = 4


def lay_out(graph: Graph) -> Graph:
    """A Dot that is only ever read transposed is computed transposed. The two transposes then cancel."""
    return replace_nodes(graph, ops.Dot, _turned)


def _turned(g: GraphBuilder, node: Node, copies: Mapping[Value, Value], users: Users) -> Value | None:
    op, (a, b), (result,) = node.op, node.inputs, node.outputs
    assert isinstance(op, ops.Dot)
    if not (order := _wanted_order(op, result, users[result])):
        return None
    turned = g.dot(copies[a], copies[b], op.left, op.right, [op.result[axis] for axis in order])
    return g.transpose(turned, [order.index(axis) for axis in range(len(order))])


def _wanted_order(op: ops.Dot, value: Value, users: Sequence[Node | None]) -> list[int] | None:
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
