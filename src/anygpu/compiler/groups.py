"""What passes between fusion, scheduling and planning."""

from dataclasses import dataclass

from anygpu.ir.graph import Node, Value, ops
from anygpu.ir.kernel import Kernel
from anygpu.ir.plan import Origin


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """Operations that run as one: all that stands between `inputs`, which are in memory, and `outputs`.

    It has no anchor, one, or several reductions over the same elements. Outputs line up with the
    anchors' results element for element, or with what the reductions read.
    """

    anchors: tuple[Node, ...]
    inputs: frozenset[Value]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """A kernel and the value behind each of its buffers. A value that no Graph has is scratch."""

    kernel: Kernel
    values: tuple[Value, ...]
    origin: Origin
    # Pairs of an output and the array whose contents it starts with.
    updates: tuple[tuple[Value, Value], ...] = ()
    # Pairs of an output and an input that it may overwrite, as each element is read before it is written.
    overwrites: tuple[tuple[Value, Value], ...] = ()

    @property
    def written(self) -> list[Value]:
        return [x for x, buffer in zip(self.values, self.kernel.buffers, strict=True) if buffer in self.kernel.written]


_OPAQUE = (ops.While, ops.Repeat, ops.Case, ops.Grid, ops.Host, ops.Exchange, ops.Custom, ops.DeviceIndex, ops.Migrate)


def is_opaque(node: Node) -> bool:
    """Whether a node is a step of its own, with all that it reads and makes in memory."""
    return isinstance(node.op, _OPAQUE)


def storage(value: Value) -> Value:
    """The value whose memory holds this one: reshaping moves nothing."""
    while value.node and isinstance(value.node.op, ops.Reshape | ops.Store):
        value = value.node.inputs[0]
    return value


def updated_inputs(node: Node) -> tuple[Value, ...]:
    """The inputs that a node's first outputs start from, and take the place of if they can."""
    if isinstance(node.op, ops.Update | ops.Scatter | ops.While | ops.Repeat | ops.Grid | ops.Exchange):
        return node.inputs[: len(node.outputs)]
    return node.inputs[: node.op.updated] if isinstance(node.op, ops.Custom) else ()
