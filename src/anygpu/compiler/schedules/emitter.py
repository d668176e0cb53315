"""Computes any value of a fused group at a symbolic position: the load and store hooks of every schedule."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from anygpu.compiler.groups import Group, Task, storage
from anygpu.compiler.schedules import index as ix
from anygpu.compiler.schedules.arithmetic import compute
from anygpu.compiler.schedules.choices import ceil_div, group_size
from anygpu.compiler.schedules.index import Index, Position, flatten, unflatten
from anygpu.compiler.schedules.kernel_builder import FALSE, TRUE, KernelBuilder
from anygpu.ir import kernel as kn
from anygpu.ir import ops
from anygpu.ir.builder import with_item
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, Node, Source, Value, reducer
from anygpu.ir.kernel import Buffer, Literal, Operand, Var
from anygpu.ir.plan import Origin
from anygpu.ir.target import Target

# Each addition waits for the one before it, so a longer unrolled sum is several side by side.
_TERMS_PER_CHAIN = 9
_MOST_SPANS = 4


class Emitter(KernelBuilder):
    """A KernelBuilder for one kernel of a group. Every kernel for a target has the same group size."""

    def __init__(self, fused: Group, target: Target, groups: int = 1) -> None:
        super().__init__(groups, group_size(target))
        self.fused, self.target = fused, target
        self.offsets: dict[Value, set[Index]] = {}  # where each input has been read
        self._memory: dict[Value, Buffer] = {}
        self._viewed: dict[Value, set[Value]] = {}  # for the profile: a slice or a gather reads only a part
        self._sources: dict[Source, None] = dict.fromkeys(node.source for node in fused.anchors)

    def buffer(self, value: Value) -> Buffer:
        """The memory of an input, an output, or scratch: a fresh `Value(dtype, shape)` that later kernels may read."""
        if value not in self._memory:
            self._memory[value] = Buffer(value.dtype, value.size)
            self.buffers.append(self._memory[value])
        return self._memory[value]

    def provide(self, value: Value, result: Operand) -> None:
        """To the end of the block, reading `value` anywhere gives `result`: how an anchor feeds its epilogue."""
        self.remember(value, result)

    def read(self, value: Value, position: Position) -> Operand:
        """One element, or a vector of them if the position differs by lane. A scalar stands for every lane."""
        result: Operand | None = self.recall(value) or self.recall((value, position))
        if result is None:
            if value.node is None or value in self.fused.inputs:
                offset = flatten(position, value.shape)
                self.offsets.setdefault(value, set()).add(offset)
                result = self.load(self.buffer(value), offset)
            else:
                self._sources[value.node.source] = None
                if isinstance(value.op, ops.View | ops.Gather):
                    self._viewed.setdefault(storage(value.inputs[0]), set()).add(value)
                result = _READERS[type(value.node.op)](self, value.node.op, value.node, position)
            self.remember((value, position), result)
        return result

    @staticmethod
    def aligned(value: Value, position: Position, shape: Sequence[int]) -> Position:
        """The position in `value` that has the same row-major offset as `position` has in `shape`."""
        return position if value.shape == tuple(shape) else unflatten(flatten(position, shape), value.shape)

    def read_aligned(self, value: Value, position: Position, shape: Sequence[int]) -> Operand:
        return self.read(value, self.aligned(value, position, shape))

    def write(self, outputs: Sequence[Value], position: Position, shape: Sequence[int]) -> None:
        """Compute and store one element of each output. All are read before any is written."""
        results = [self.read_aligned(value, position, shape) for value in outputs]
        offset = flatten(position, shape)
        for value, result in zip(outputs, results, strict=True):
            self.store(self.buffer(value), offset, result)

    def compute(self, fn: Fn, *operands: Operand) -> Operand:
        """Arithmetic within one type, with its full meaning."""
        return compute(self, self.target, fn, operands, operands[0].dtype)

    def call(self, region: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        """Inline a region of scalar operations, on scalars or vectors."""
        return _inline(self, self.target, region, arguments)

    def fold(self, body: Graph, total: Operand, value: Value, position: Position) -> Operand:
        """One more element of `value` reduced into `total`. A sum of products takes one multiply-add."""
        is_product = value.op == ops.Elementwise(Fn.MUL) and value not in self.fused.inputs
        if is_product and value.dtype.is_float and reducer(body) is Fn.ADD:
            return self.apply(Fn.FMA, *(self.read(x, position) for x in value.inputs), total)
        return self.call(body, [total, self.read(value, position)])[0]

    def task(
        self,
        name: str,
        flops: int = 0,
        updates: Sequence[tuple[Value, Value]] = (),
        overwrites: Sequence[tuple[Value, Value]] = (),
        bytes_moved: int | None = None,
    ) -> Task:
        values = tuple(self._memory)
        operations = ", ".join(dict.fromkeys(source.operation for source in self._sources if source.operation))
        location = next((source.location for source in self._sources if source.location), "")
        if bytes_moved is None:
            bytes_moved = sum(min(x.nbytes, sum(part.nbytes for part in self._viewed.get(x, [x]))) for x in values)
        origin = Origin(operations, location, flops, bytes_moved)
        return Task(self.kernel(name), values, origin, tuple(updates), tuple(overwrites))


def _scalar(k: KernelBuilder, target: Target, node: Node, operands: Sequence[Operand]) -> Operand:
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op, ops.Elementwise):
        return compute(k, target, op.fn, operands, dtype)
    if isinstance(op, ops.Map):
        lanes = max(x.lanes for x in operands)
        call = kn.Call(_function(op, target, lanes), tuple(operands))
        return k.let(call, dtype, lanes, share=not any(x.mutable for x in operands))
    assert isinstance(op, ops.Constant), f"{type(op).__name__} in a scalar region"
    return Literal(dtype, op.data)


def _inline(k: KernelBuilder, target: Target, region: Graph, arguments: Sequence[Operand]) -> list[Operand]:
    known = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        known[node.outputs[0]] = _scalar(k, target, node, [known[x] for x in node.inputs])
    return [known[x] for x in region.results]


@functools.lru_cache(maxsize=256)
def _function(op: ops.Map, target: Target, lanes: int) -> kn.Function:
    k = KernelBuilder()
    parameters = [Var(x.dtype, lanes) for x in op.body.parameters]
    return k.function(op.name, parameters, k.widen(_inline(k, target, op.body, parameters)[0], lanes))


def _elementwise(e: Emitter, op: ops.Op, node: Node, position: Position) -> Operand:
    return _scalar(e, e.target, node, [e.read(x, position) for x in node.inputs])


def _iota(e: Emitter, op: ops.Iota, node: Node, position: Position) -> Operand:
    return e.convert(e.value_of(position[0]), node.outputs[0].dtype)


def _reshape(e: Emitter, op: ops.Op, node: Node, position: Position) -> Operand:
    return e.read_aligned(node.inputs[0], position, node.outputs[0].shape)


def _viewed(axes: Sequence[ops.Affine], position: Position) -> list[Index]:
    return [
        position[terms[0][0]]
        if not offset and len(terms) == 1 and terms[0][1] == 1
        else ix.weighted_sum([(position[axis], step) for axis, step in terms], offset)
        for offset, terms in axes
    ]


def _view(e: Emitter, op: ops.View, node: Node, position: Position) -> Operand:
    return e.read(node.inputs[0], tuple(_viewed(op.axes, position)))


def clamped_start(e: KernelBuilder, start: Operand, limit: int) -> Index:
    """A run-time offset, clamped to `[0, limit]` in its own type before it is narrowed."""
    if isinstance(start, Literal) or not limit:
        return ix.of(min(max(int(start.value), 0), limit) if isinstance(start, Literal) else 0)
    if start.dtype.is_signed:
        start = e.apply(Fn.MAX, start, 0)
    return e.symbol(e.apply(Fn.MIN, start, min(limit, start.dtype.highest)), 0, limit)


def _gather(e: Emitter, op: ops.Gather, node: Node, position: Position) -> Operand:
    inner = _viewed(op.axes, position)
    for (axis, limit), start in zip(op.dynamic, node.inputs[1:], strict=True):
        inner[axis] += clamped_start(e, e.read(start, position), limit)
    return e.read(node.inputs[0], tuple(inner))


def _either(e: Emitter, condition: Operand, like: Value, lanes: int, *branches: Callable[[], Operand]) -> Operand:
    """Computes only the branch that is taken."""
    result, blocks = e.variable(_zero(like), lanes), []
    for branch in branches:
        with e.block() as block:
            e.assign([result], [branch()])
        blocks.append(tuple(block))
    e.emit(kn.If(condition, *blocks))
    return e.let(result, result.dtype, result.lanes)


def _by_spans(
    e: Emitter, node: Node, position: Position, axis: int, borders: Sequence[int], read: Callable[[Position], Operand]
) -> Operand:
    """A vector that may cross a border is read lane by lane. Most lie between two, and get a branch of their own."""
    index, lanes = position[axis], position[axis].lanes
    first = index.without_lane() if lanes > 1 else None
    spans = [(a, b) for a, b in itertools.pairwise(borders) if min(b, index.high + 1) - max(a, index.low) >= 3 * lanes]
    if first is None or len(spans) > _MOST_SPANS:
        return read(position)
    if all(isinstance(e.less(index, border), Literal) or index.split(border)[0] >= lanes for border in borders):
        return read(position)  # no vector crosses one

    def within_one_of(spans: Sequence[tuple[int, int]]) -> Operand:
        if not spans:
            return read(position)
        start, stop = spans[0]
        inside = with_item(position, axis, first.at_least(start).at_most(stop - lanes) + ix.lane_numbers(lanes))
        fits = e.within(first - start, stop - lanes + 1 - start)
        return _either(e, fits, node.outputs[0], lanes, lambda: read(inside), lambda: within_one_of(spans[1:]))

    return within_one_of(spans)


def _pad(e: Emitter, op: ops.Pad, node: Node, position: Position) -> Operand:
    axis = next((axis for axis, index in enumerate(position) if index.lanes > 1), 0)
    borders = () if op.interior[axis] else (op.low[axis], op.low[axis] + node.inputs[0].shape[axis])
    return _by_spans(e, node, position, axis, borders, functools.partial(_padded, e, op, node))


def _padded(e: Emitter, op: ops.Pad, node: Node, position: Position) -> Operand:
    x, fill = node.inputs
    inner: list[Index] = []
    conditions: list[Operand] = []
    for index, low, gap, length in zip(position, op.low, op.interior, x.shape, strict=True):
        span = (length - 1) * (gap + 1) + 1
        # An index's range may be wider than the values it takes, so unpadded axes are not tested.
        padded = low > 0 or low + span < node.outputs[0].shape[len(inner)]
        spot = (index - low).confined(span) if padded else index - low
        conditions += [e.within(index - low, span) if padded else TRUE, e.is_zero(spot % (gap + 1))]
        inner.append(spot // (gap + 1))
    inside = e.all(*conditions)
    if inside == FALSE:
        return e.read(fill, ())
    return e.apply(Fn.SELECT, inside, e.read(x, tuple(inner)), e.read(fill, ()))


def _concatenate(e: Emitter, op: ops.Concatenate, node: Node, position: Position) -> Operand:
    borders = [0, *itertools.accumulate(x.shape[op.axis] for x in node.inputs)]
    return _by_spans(e, node, position, op.axis, borders, functools.partial(_concatenated, e, op, node))


def _concatenated(e: Emitter, op: ops.Concatenate, node: Node, position: Position) -> Operand:
    def pick(parts: Sequence[Value], index: Index) -> Operand:
        if len(parts) == 1:
            return e.read(parts[0], with_item(position, op.axis, index.confined(parts[0].shape[op.axis])))
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        border = sum(x.shape[op.axis] for x in first)
        in_first = e.less(index, border)
        if isinstance(in_first, Literal):
            return pick(first, index) if in_first.value else pick(second, index - border)
        if in_first.lanes > 1:
            return e.apply(Fn.SELECT, in_first, pick(first, index), pick(second, index - border))
        lanes = max(i.lanes for i in position)
        return _either(e, in_first, parts[0], lanes, lambda: pick(first, index), lambda: pick(second, index - border))

    return pick(node.inputs, position[op.axis])


def _short_reduction(e: Emitter, op: ops.Reduce, node: Node, position: Position) -> Operand:
    """Fusion treats a reduction over a small window as an element-wise operation, and it is unrolled."""
    x, identity = node.inputs
    windows = list(itertools.product(*(range(x.shape[axis]) for axis in op.axes)))
    totals = [e.read(identity, ())] * ceil_div(len(windows), _TERMS_PER_CHAIN)
    for number, window in enumerate(windows):
        inner = list(position)
        for axis, step in zip(op.axes, window, strict=True):
            inner.insert(axis, ix.of(step))
        totals[number % len(totals)] = e.fold(op.body, totals[number % len(totals)], x, tuple(inner))
    return functools.reduce(lambda a, b: e.call(op.body, [a, b])[0], totals)


def _zero(like: Value) -> Literal:
    return Literal(like.dtype, bytes(like.dtype.nbytes))


_READERS: dict[type[ops.Op], Callable[[Emitter, Any, Node, Position], Operand]] = {
    ops.Constant: _elementwise,
    ops.Elementwise: _elementwise,
    ops.Map: _elementwise,
    ops.Undefined: lambda e, op, node, position: _zero(node.outputs[0]),
    ops.Iota: _iota,
    ops.Reshape: _reshape,
    ops.Store: _reshape,
    ops.View: _view,
    ops.Gather: _gather,
    ops.Pad: _pad,
    ops.Concatenate: _concatenate,
    ops.Reduce: _short_reduction,
}
