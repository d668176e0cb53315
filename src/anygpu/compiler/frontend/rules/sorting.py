"""Sorting, and picking the k largest elements without sorting all of them."""

from __future__ import annotations

import functools

from anygpu.compiler.frontend.indices import index_dtype
from anygpu.compiler.frontend.maths import Expr
from anygpu.compiler.frontend.operation import Operation
from anygpu.compiler.frontend.registry import custom_call, rule
from anygpu.compiler.frontend.rules.elementwise import order_key
from anygpu.compiler.frontend.tensor import Tensor, convert, flatten, unflatten
from anygpu.ir.builder import GraphBuilder, Values, identity_axes, trace, with_item
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, TensorType, Value
from anygpu.ir.ops import Affine

# One pass over a row for each of the k elements beats a sort while k is this small and the row this much longer.
_MOST_PASSES = 8
_ELEMENTS_PER_PASS = 64
_SHORTEST_CHUNK = 256


@rule("sort")
def sort(op: Operation, *operands: Tensor) -> list[Tensor]:
    elements = [x.element for x in operands]
    paired = [element for element in elements for _ in range(2)]
    less = op.scalar_region(0, paired)
    # StableHLO alternates the two sides' arguments; Sort takes one side, then the other.
    arguments = unflatten(less.parameters, paired)
    less = Graph(tuple(flatten(arguments[::2] + arguments[1::2])), less.nodes, less.results)
    return unflatten(op.g.sort(flatten(operands), op.integer("dimension", -1) % operands[0].rank, less), elements)


@rule("chlo.top_k", "mhlo.topk")
def top_k(op: Operation, x: Tensor) -> list[Tensor]:
    largest = bool(op.integer("largest", 1))
    places = _extreme_places(op.g, x, x.rank - 1, op.integer("k"), largest)
    return [_take(op.g, x, places, x.rank - 1), convert(op.g, Tensor.of(places), op.results[1].element)]


@custom_call("ApproxTopK")
def approx_top_k(op: Operation, x: Tensor, labels: Tensor, *_initial: Tensor) -> list[Tensor]:
    """The exact answer, which meets any recall that was asked for."""
    axis = op.config["reduction_dim"] % x.rank
    comparator = op.context.functions[op.attribute("called_computations")[0].value]
    largest = "stablehlo.compare GT" in " ".join(str(comparator).split())
    places = _extreme_places(op.g, x, axis, op.results[0].shape[axis], largest)
    return [_take(op.g, each, places, axis) for each in (x, labels)]


def _take(g: GraphBuilder, x: Tensor, places: Value, axis: int) -> Tensor:
    positions = with_item(identity_axes(x.rank), axis, Affine())
    return x.map(lambda part: g.gather(part, places.shape, positions, {axis: places}))


def _extreme_places(g: GraphBuilder, x: Tensor, axis: int, k: int, largest: bool) -> Value:
    """Where the `k` largest or smallest elements are along `axis`, in order; of equal ones, the earlier first."""
    length = x.shape[axis]
    if not x.size or not k:
        return g.undefined(DType.I32, with_item(x.shape, axis, k))
    key = order_key(g, x)
    key = key.convert(DType.U8) if key.dtype is DType.BOOL else key
    order = [*(a for a in range(x.rank) if a != axis), axis]
    keys = g.transpose((~key if largest else key).value, order)
    places = g.iota(keys.shape, x.rank - 1, index_dtype(length))
    few = k == 1 or (k <= _MOST_PASSES and length >= k * _ELEMENTS_PER_PASS)
    first = (_first_by_passes if few else _first_by_sorting)(g, keys, places, k)
    return g.transpose(first, [order.index(a) for a in range(x.rank)])


def _precedes(key: Expr, place: Expr, other_key: Expr, other_place: Expr) -> Expr:
    return (key < other_key) | (key.eq(other_key) & (place < other_place))


@functools.cache
def _earlier_of_two(key_dtype: DType, place_dtype: DType) -> Graph:
    def body(g: GraphBuilder, *values: Value) -> Values:
        first = _precedes(*(Expr(g, value) for value in values)).value
        return [g.apply(Fn.SELECT, first, a, b) for a, b in zip(values[:2], values[2:], strict=True)]

    return trace(body, [TensorType(key_dtype), TensorType(place_dtype)] * 2)


def _first_by_passes(g: GraphBuilder, keys: Value, places: Value, k: int) -> Value:
    """Each pass finds the least pair of key and place that follows the last one found."""
    axis, pair, found = keys.rank - 1, [Expr(g, keys), Expr(g, places)], []
    last = [g.constant(x.dtype.highest, x.dtype) for x in pair]
    remaining = [keys, places]
    for _ in range(k):
        least = g.reduce(remaining, last, [axis], _earlier_of_two(keys.dtype, places.dtype))
        columns = [Expr(g, g.reshape(x, (*x.shape, 1))) for x in least]
        found.append(columns[1].value)
        is_later = _precedes(*columns, *pair)
        remaining = [g.apply(Fn.SELECT, is_later.value, x.value, x.dtype.highest) for x in pair]
    return g.concatenate(found, axis)


def _first_by_sorting(g: GraphBuilder, keys: Value, places: Value, k: int) -> Value:
    """A long row is sorted in chunks, of which only the first `k` elements go on to the next round."""
    *rows, length = keys.shape
    less = trace(lambda g, a, _, b, __: [g.apply(Fn.LT, a, b)], [TensorType(keys.dtype), TensorType(places.dtype)] * 2)
    chunk = max(_SHORTEST_CHUNK, 1 << (8 * k - 1).bit_length())
    pair, axis = [keys, places], len(rows)
    while length >= 4 * chunk:
        count = -(-length // chunk)
        after = [*[0] * axis, count * chunk - length]
        chunks = [g.reshape(g.pad(x, x.dtype.highest, [0] * x.rank, after), [*rows, count, chunk]) for x in pair]
        length = count * k
        pair = [g.reshape(g.slice_axis(x, axis + 1, 0, k), [*rows, length]) for x in g.sort(chunks, axis + 1, less)]
    return g.slice_axis(g.sort(pair, axis, less)[1], axis, 0, k)
