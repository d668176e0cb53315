"""The Emitter computes any value of a fused group at a symbolic position. Schedules load and store through it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from anygpu.compiler.cost.fusion import LONGEST_UNROLLED
from anygpu.compiler.cost.library import TERMS_PER_CHAIN
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.pairs import UNROLLED_TERMS
from anygpu.compiler.cost.work import Work
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.schedules.common.views import VIEW_READERS, Reader
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Graph, Node, Value
from anygpu.ir.graph.patterns import reducer
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.builder import KernelBuilder, literal
from anygpu.ir.kernel.index import Index, Position, flatten, unflatten
from anygpu.ir.kernel.nodes import Buffer, Literal, Operand, Var
from anygpu.ir.kernel.rewriter import Uses
from anygpu.ir.plan.steps import Origin


class Emitter(Reader):
    """An Emitter is a KernelBuilder for one kernel of a group."""

    def __init__(self, fused: Group, costs: CostModel, groups: int = 1, group_size: int | None = None) -> None:
        super().__init__(groups, group_size or costs.group_size)
        self.fused, self.costs = fused, costs
        self.offsets: dict[Value, set[Index]] = {}  # where each input has been read
        self._memory: dict[Value, Buffer] = {}
        self._viewed: dict[Value, set[Value]] = {}  # for the profile: a slice or a gather reads only a part
        self._narrowest: Value | None = None  # of the views through which a read is under way

    def buffer(self, value: Value) -> Buffer:
        """Return the memory of an input, an output, or scratch: a fresh `Value(dtype, shape)` that later kernels may
        read.
        """
        if value not in self._memory:
            self._memory[value] = Buffer(value.dtype, value.size)
            self.buffers.append(self._memory[value])
        return self._memory[value]

    def provide(self, value: Value, result: Operand) -> None:
        """Make `value` read as `result` to the end of the block, which is how an anchor feeds its epilogue."""
        self.remember(value, result)

    def read(self, value: Value, position: Position) -> Operand:
        """Return one element, or a vector of them if the position differs by lane. A scalar stands for every lane."""
        result: Operand | None = self.recall(value) or self.recall((value, position))
        if result is None:
            if value.node is None or value in self.fused.inputs:
                result = self.load_input(value, flatten(position, value.shape))
            else:
                outer, self._narrowest = self._narrowest, self._narrowest_within(value)
                result = _READERS[type(value.node.op)](self, value.node.op, value.node, position)
                self._narrowest = outer
            self.remember((value, position), result)
        return result

    def _narrowest_within(self, value: Value) -> Value | None:
        outer = self._narrowest
        if isinstance(value.op, ops.View | ops.Gather):
            return value if outer is None or value.size <= outer.size else outer
        return None if isinstance(value.op, ops.Reduce) else outer

    def load_input(self, value: Value, offset: Index) -> Operand:
        """Return an element of an input, which is loaded only once in a block."""
        result: Operand | None = self.recall((value, offset))
        if result is None:
            self.offsets.setdefault(value, set()).add(offset)
            self._viewed.setdefault(value, set()).add(self._narrowest or value)
            self.remember((value, offset), result := self._load_spaced(self.buffer(value), offset))
        return result

    def _load_spaced(self, buffer: Buffer, offset: Index) -> Var:
        """Load a vector. If its elements lie evenly and close together, pick them out of the vectors that span them."""
        first, step = offset.progression() or (offset, 1)
        if step == 1 or not self.costs.picks_from_vectors(buffer.dtype, offset.lanes, step):
            return self.load(buffer, offset)
        lanes, reach = offset.lanes, (offset.lanes - 1) * step
        lowest, span = min(reach, 0), abs(reach) + 1
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]  # the last ends with the last element
        vectors = [self.load(buffer, first + lowest + start + ix.lane_numbers(lanes)) for start in starts]
        places = (lane * step - lowest for lane in range(lanes))
        return self.shuffle(vectors, [place + place // lanes * lanes - starts[place // lanes] for place in places])

    def has(self, value: Value, position: Position) -> bool:
        """Return whether reading it computes nothing."""
        return value in self.fused.inputs or bool(self.recall(value) or self.recall((value, position)))

    def write(self, outputs: Sequence[Value], position: Position, shape: Sequence[int]) -> None:
        """Compute and store one element of each output. All are read before any is written."""
        results = [self.read_aligned(value, position, shape) for value in outputs]
        offset = flatten(position, shape)
        for value, result in zip(outputs, results, strict=True):
            self.store(self.buffer(value), offset, result)

    def cut(self, number: Index, length: int, total: int) -> tuple[Index, Index, Index]:
        """Cut `range(total)` into pieces of `length`, and take the one that is the last digit of `number`.

        Return the other digits, and the piece's start and length. Where sizes may become arguments, the statements are
        the same however the pieces fall, and the ranges tell nothing from which later ones could be simplified.
        """
        pieces = ceil_div(total, length)
        if not self.costs.takes_sizes or total == 1:
            first = number % pieces * length
            return number // pieces, first, (total - first).at_most(length) if total % length else ix.of(length)
        size, end = (self.let(kn.Linear((), n), DType.I32) for n in (length, total))
        rest, digit = (self.let(kn.IndexOp(fn, self.linear(number), pieces), DType.I32) for fn in (Fn.DIV, Fn.REM))
        start = self.apply(Fn.MUL, digit, size)
        taken = self.apply(Fn.MIN, size, self.apply(Fn.SUB, end, start))
        return self.symbol(rest, 0, number.high), self.symbol(start, 0, total - 1), self.symbol(taken, 1, total)

    def share(self, count: int, part: Index, parts: int) -> AbstractContextManager[Index]:
        """Where sizes may become arguments, the last piece's end is clamped even if it need not be."""
        if (length := ceil_div(count, parts)) == 1 or not (self.costs.takes_sizes and part.terms):
            return super().share(count, part, parts)
        end = self.let(kn.IndexOp(Fn.MIN, linear := self.linear(part * length + length), count), linear.dtype)
        return self.loop(self.symbol(end, 0, count), part * length, most_steps=length)

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Turn the reads in a block into prefetches, as far as their addresses follow from indices alone."""
        with self.block() as reading:
            yield
        unknown: set[Var] = set()
        for let in (each for each in reading if isinstance(each, kn.Let)):
            is_known = unknown.isdisjoint(Uses(let).variables)
            if is_known and isinstance(let.value, kn.Linear | kn.IndexOp):
                self.emit(let)
                continue
            unknown.add(let.var)
            if is_known and isinstance(load := let.value, kn.Load) and load.buffer.dtype.bits >= 8:
                self.emit(kn.Prefetch(load.buffer, load.offset))

    def call(self, region: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        """Inline a region of scalar operations, on scalars or vectors."""
        return _inline(self, region, arguments)

    def fold(self, body: Graph, total: Operand, value: Value, position: Position) -> Operand:
        """Return one more element of `value` reduced into `total`. A sum of products takes one multiply-add."""
        is_product = value.op == ops.Elementwise(Fn.MUL) and value not in self.fused.inputs
        if is_product and value.dtype.is_float and reducer(body) is Fn.ADD:
            return self.apply(Fn.MULTIPLY_ADD, *(self.read(x, position) for x in value.inputs), total)
        return self.call(body, [total, self.read(value, position)])[0]

    def task(
        self,
        name: str,
        flops: int = 0,
        updates: Sequence[tuple[Value, Value]] = (),
        overwrites: Sequence[tuple[Value, Value]] = (),
        bytes_moved: int | None = None,
        work: Work | None = None,
    ) -> Task:
        """Return the finished kernel as a task. Unless its `work` is given, that is counted from its statements."""
        kernel, bytes_moved = self.kernel(name), self.bytes_moved if bytes_moved is None else bytes_moved
        work = work or self.costs.work_of(kernel, bytes_moved)
        floor = self.costs.floor_seconds(flops, bytes_moved, is_on_units=work.matrix_terms > 0)
        origin = Origin(
            flops=flops, bytes_moved=bytes_moved, seconds=self.costs.busy_seconds(work), floor_seconds=floor
        )
        return Task(kernel, tuple(self._memory), origin, work, tuple(updates), tuple(overwrites))

    @property
    def bytes_moved(self) -> int:
        """This counts each array that has been touched once, or only its part that a slice or a gather takes."""
        shares = {x: sum(part.size for part in self._viewed.get(x, [x])) for x in self._memory}
        return sum(min(x.nbytes, ceil_div(size * x.dtype.bits, 8)) for x, size in shares.items())


def _scalar(k: KernelBuilder, node: Node, operands: Sequence[Operand]) -> Operand:
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op, ops.Elementwise):
        return k.apply(op.fn, *operands, dtype=dtype)
    if isinstance(op, ops.Map):
        lanes = max(x.lanes for x in operands)
        call = kn.Call(_function(op, lanes), tuple(operands))
        return k.let(call, dtype, lanes, share=not any(x.mutable for x in operands))
    assert isinstance(op, ops.Constant), f"{type(op).__name__} in a scalar region"
    return Literal(dtype, op.data)


def _inline(k: KernelBuilder, region: Graph, arguments: Sequence[Operand]) -> list[Operand]:
    known = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        known[node.outputs[0]] = _scalar(k, node, [known[x] for x in node.inputs])
    return [known[x] for x in region.results]


@functools.lru_cache(maxsize=256)
def _function(op: ops.Map, lanes: int) -> kn.Function:
    k = KernelBuilder()
    parameters = [Var(x.dtype, lanes) for x in op.body.parameters]
    return k.function(op.name, parameters, k.widen(_inline(k, op.body, parameters)[0], lanes))


def _elementwise(e: Emitter, op: ops.Op, node: Node, position: Position) -> Operand:
    """Return an element of a chain of element-wise operations. Fusion lets it be of any length, so nothing recurses."""
    path = [(node, list[Operand]())]
    while True:
        node, operands = path[-1]
        if len(operands) < len(node.inputs):
            x = node.inputs[len(operands)]
            if x.node and isinstance(x.op, ops.Elementwise | ops.Map) and not e.has(x, position):
                path.append((x.node, []))
            else:
                operands.append(e.read(x, position))
            continue
        result = _scalar(e, *path.pop())
        if not path:
            return result
        e.remember((node.outputs[0], position), result)
        path[-1][1].append(e.read(node.outputs[0], position))  # probes watch every read


def _iota(e: Emitter, op: ops.Iota, node: Node, position: Position) -> Operand:
    return e.convert(e.value_of(position[0]), node.outputs[0].dtype)


def _inner_reduction(e: Emitter, op: ops.Reduce, node: Node, position: Position) -> Operand:
    """Return an element of a reduction that fusion treats as element-wise: over a small window, or within a pair."""
    x, identity = node.inputs
    window = [x.shape[axis] for axis in op.axes]

    def total_of(first: Index, count: int) -> Operand:
        totals = [e.read(identity, ())] * ceil_div(count, TERMS_PER_CHAIN)
        for number in range(count):
            inner = list(position)
            for axis, step in zip(op.axes, unflatten(first + number, window), strict=True):
                inner.insert(axis, step)
            totals[number % len(totals)] = e.fold(op.body, totals[number % len(totals)], x, tuple(inner))
        return functools.reduce(lambda a, b: e.call(op.body, [a, b])[0], totals)

    if (length := math.prod(window)) <= LONGEST_UNROLLED:
        return total_of(ix.ZERO, length)
    pieces, rest = divmod(length, UNROLLED_TERMS)
    last = total_of(ix.of(length - rest), rest) if rest else e.read(identity, ())
    total = e.variable(last, max((index.lanes for index in position), default=1))
    with e.loop(pieces, unroll=1) as piece:
        e.assign([total], e.call(op.body, [total, total_of(piece * UNROLLED_TERMS, UNROLLED_TERMS)]))
    return e.let(total, total.dtype, total.lanes)


def _unrolled(e: Emitter, op: ops.Unrolled, node: Node, position: Position) -> Operand:
    """Return one element of a row, all of which is computed once. Registers cannot be indexed, so they are chosen."""
    row, column = position
    results: list[Operand] | None = e.recall((node, row))
    if results is None:
        elements = [e.read(x, (row, ix.of(number))) for x in node.inputs for number in range(x.shape[1])]
        e.remember((node, row), results := e.call(op.body, elements))
    first, *others = range(max(column.low, 0), min(column.high + 1, len(results)))
    return functools.reduce(
        lambda x, n: e.apply(Fn.SELECT, e.is_zero(column - n), results[n], x), others, results[first]
    )


_READERS: dict[type[ops.Op], Callable[[Emitter, Any, Node, Position], Operand]] = {
    ops.Constant: _elementwise,
    ops.Elementwise: _elementwise,
    ops.Map: _elementwise,
    ops.Undefined: lambda e, op, node, position: literal(0, node.outputs[0].dtype),
    ops.Iota: _iota,
    **VIEW_READERS,
    ops.Reduce: _inner_reduction,
    ops.Unrolled: _unrolled,
}
