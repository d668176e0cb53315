"""Graph: tensors of static shape, the operations between them, and regions for control flow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.plan import ArraySpec, Partitioning

Shape = tuple[int, ...]


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Source(NamedTuple):
    """The JAX operation that a node came from, and the user's line (`model.py:88`)."""

    operation: str = ""
    location: str = ""


class Value:
    """A tensor: an output of `node`, or without one a graph's parameter. Compared by identity."""

    __slots__ = ("dtype", "node", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape, node: Node | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size: int = math.prod(shape)
        self.node = node

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.nbytes

    @property
    def op(self) -> ops.Op | None:
        return self.node.op if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__ if self.node else 'parameter'} {self.type}>"


class Node:
    __slots__ = ("inputs", "op", "outputs", "source")

    def __init__(self, op: ops.Op, inputs: tuple[Value, ...], types: Iterable[TensorType], source: Source) -> None:
        self.op = op
        self.inputs = inputs
        self.outputs = tuple(Value(dtype, shape, self) for dtype, shape in types)
        self.source = source


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Graph:
    """Nodes stand in an order in which they can run, and read only parameters and one another."""

    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    has_effects: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_effects", any(has_effects(node.op) for node in self.nodes))


@dataclass(frozen=True, slots=True)
class Program:
    """A Graph with its signature. Parameters and results have the same bytes as the arrays that JAX sees."""

    name: str
    graph: Graph
    arguments: tuple[ArraySpec, ...]
    results: tuple[ArraySpec, ...]
    donated: tuple[int, ...] = ()
    partitioning: Partitioning = field(default_factory=Partitioning)


_REGION_FIELDS = ("test", "body", "less")
_WITH_EFFECTFUL_REGIONS = (ops.While, ops.Repeat, ops.Case)


def regions(op: ops.Op) -> tuple[Graph, ...]:
    if isinstance(op, ops.Case):
        return op.branches
    return tuple(region for name in _REGION_FIELDS if (region := getattr(op, name, None)))


def map_regions(op: ops.Op, transform: Callable[[Graph], Graph]) -> ops.Op:
    if isinstance(op, ops.Case):
        return ops.Case(tuple(map(transform, op.branches)))
    changes: dict[str, Any] = {name: transform(body) for name in _REGION_FIELDS if (body := getattr(op, name, None))}
    return dataclasses.replace(op, **changes) if changes else op


def has_effects(op: ops.Op) -> bool:
    """Whether an operation must run even if unused, and in its place among others that must."""
    if isinstance(op, _WITH_EFFECTFUL_REGIONS):
        return any(region.has_effects for region in regions(op))
    return isinstance(op, ops.Exchange) or (isinstance(op, ops.Host) and op.has_effects)


def live_nodes(nodes: Sequence[Node], results: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that the results or an effect need, in their order."""
    needed = {value.node for value in results}
    live = []
    for node in reversed(nodes):
        if node in needed or has_effects(node.op):
            live.append(node)
            needed.update(value.node for value in node.inputs)
    return tuple(reversed(live))


def constant_scalar(value: Value) -> Any:
    """The one NumPy scalar that fills `value`, or None."""
    while isinstance(value.op, ops.View | ops.Reshape):
        value = value.inputs[0]
    return value.op.array()[0] if isinstance(value.op, ops.Constant) and value.size == 1 else None


def reducer(body: Graph | None) -> Fn | None:
    """The function `fn` if `body` is just `fn(a, b)` of its two parameters, else None."""
    if body is None or len(body.nodes) != 1 or len(body.parameters) != 2:
        return None
    (node,) = body.nodes
    plain = isinstance(node.op, ops.Elementwise) and node.inputs == body.parameters and node.outputs == body.results
    return getattr(node.op, "fn", None) if plain else None
