"""This module reads how a program's arguments and results are stored: the order of their axes, and the memory that
holds them.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from jaxlib.mlir import ir

from anygpu.compiler.frontend.parsing import functions_of
from anygpu.compiler.frontend.tensor import LogicalType, Tensor, pack, unpack
from anygpu.errors import UnsupportedError
from anygpu.ir.graph import ops
from anygpu.ir.graph.builder import GraphBuilder
from anygpu.ir.graph.nodes import Graph, Node, Value
from anygpu.ir.plan.steps import MEMORY_KINDS, ArraySpec

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


class Storage(NamedTuple):
    """A Storage has an array's order of axes and its kind of memory, as an ArraySpec does."""

    layout: tuple[int, ...] = ()
    memory: str = "device"
    is_ours_to_choose: bool = False

    def for_result(self, x: Tensor) -> Storage:
        """Return this storage. If the order of axes is ours to choose, a transposed array stays as it lies."""
        value = x.parts[0]
        if not (self.is_ours_to_choose and isinstance(value.op, ops.View) and value.size == value.inputs[0].size):
            return self
        order = [axis for _, terms in value.op.axes for axis, _ in terms]
        is_turned = order != sorted(order) == list(range(value.rank))
        return self._replace(layout=tuple(order)) if is_turned else self

    def spec(self, of: LogicalType) -> ArraySpec:
        return dataclasses.replace(of.spec, layout=self.layout, memory=self.memory)


class Signature(NamedTuple):
    name: str
    donated: tuple[int, ...]
    arguments: dict[int, Storage]
    results: dict[int, Storage]


def read_signature(module: ir.Module) -> Signature:
    main = functions_of(module)["main"]
    return Signature(
        _module_name(module), _donated_arguments(main), _storages(main, "arg_attrs"), _storages(main, "res_attrs")
    )


def _module_name(module: ir.Module) -> str:
    attributes = module.operation.attributes
    return str(attributes["sym_name"].value) if "sym_name" in attributes else "main"


def _donated_arguments(main: ir.Operation) -> tuple[int, ...]:
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    return tuple(i for i, each in enumerate(marks) if any(mark in each for mark in _DONATION_MARKS))


def _storages(main: ir.Operation, attribute: str) -> dict[int, Storage]:
    """Return each storage by position, from the function's `arg_attrs` or `res_attrs`."""
    marks = main.attributes[attribute] if attribute in main.attributes else ()  # noqa: SIM401
    return defaultdict(Storage, enumerate(map(_storage, marks)))


def _storage(marks: ir.DictAttr) -> Storage:
    texts = {each.name: each.attr.value for each in marks if each.name in ("mhlo.layout_mode", "mhlo.memory_kind")}
    mode, memory = texts.get("mhlo.layout_mode", "default"), texts.get("mhlo.memory_kind") or "device"
    if memory not in MEMORY_KINDS:
        raise UnsupportedError(f"anygpu has no {memory} memory. It has {', '.join(MEMORY_KINDS)}.")
    if mode in ("default", "auto"):
        return Storage((), memory, is_ours_to_choose=mode == "auto")
    fastest_first, _, details = mode.strip("{}").partition(":")
    if "T(" in details:
        raise UnsupportedError(f"Cannot store an array in the tiled layout {mode}. Give Layout only an order of axes.")
    order = [int(axis) for axis in reversed(fastest_first.split(",")) if axis]
    return Storage(() if order == sorted(order) else tuple(order), memory)


def take_argument(g: GraphBuilder, of: LogicalType, storage: Storage) -> Tensor:
    """Add one parameter, and return it as the program sees it."""
    order = storage.layout or range(len(of.shape))
    value = g.parameter(*LogicalType(of.element, tuple(of.shape[axis] for axis in order)).packed)
    if storage.memory != "device":
        value = g.value(ops.Migrate(to_host=False), [value], *value.type)
    stored = unpack(g, value, of.element)
    return stored.map(lambda part: g.transpose(part, [order.index(axis) for axis in range(len(order))]))


def give_result(g: GraphBuilder, x: Tensor, storage: Storage) -> Value:
    value = pack(g, x.map(lambda part: g.transpose(part, storage.layout)) if storage.layout else x)
    return value if storage.memory == "device" else g.value(ops.Migrate(to_host=True), [value], *value.type)


def with_brief_stays(graph: Graph) -> Graph:
    """Return a graph that fetches arrays from the host just before their first use, and sends them there at once."""
    if not any(isinstance(node.op, ops.Migrate) for node in graph.nodes):
        return graph
    leaving: dict[Node | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == ops.Migrate(to_host=True):
            leaving[_behind_views(node.inputs[0]).node].append(node)
    order: dict[Node, None] = {}

    def place(node: Node | None) -> None:
        if node and node not in order:
            for x in node.inputs:
                place(x.node)
            order[node] = None
            for departure in leaving.pop(node, ()):
                place(departure)

    arriving = {n for n in graph.nodes if n.outputs and _behind_views(n.outputs[0]).op == ops.Migrate(to_host=False)}
    for node in sorted(graph.nodes, key=arriving.__contains__):
        place(node)
    return Graph(graph.parameters, tuple(order), graph.results)


def _behind_views(x: Value) -> Value:
    while isinstance(x.op, ops.View | ops.Reshape):
        x = x.inputs[0]
    return x
