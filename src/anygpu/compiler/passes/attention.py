"""`softmax(scores) @ values`, where the scores come from a product, without ever storing them whole.

Each work-group takes a block of rows and walks the columns tile by tile. It keeps every row's running
maximum, and rescales what it has summed so far whenever that maximum grows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from anygpu.compiler.choices import Choices, ceil_div
from anygpu.compiler.passes.rewriting import CONTROL_FLOW, Users, replace_nodes
from anygpu.compiler.passes.tiles import Tiles
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, Node, Shape, TensorType, Value, ops
from anygpu.ir.graph.builder import GraphBuilder, Values, trace, with_item
from anygpu.ir.graph.ops import Affine
from anygpu.ir.graph.patterns import reducer


@dataclass(frozen=True, slots=True)
class _Attention:
    scores: Value
    values: Value
    op: ops.Dot  # its left side is the softmax
    row_axis: int
    column_axis: int


def fuse_attention(graph: Graph, choices: Choices) -> Graph:
    if not any(node.op == ops.Elementwise(Fn.EXP) or isinstance(node.op, CONTROL_FLOW) for node in graph.nodes):
        return graph
    return replace_nodes(graph, ops.Dot, functools.partial(_fused, choices))


def _operands(x: Value, fn: Fn) -> Values:
    return x.inputs if x.op == ops.Elementwise(fn) else ()


def _row_total(x: Value, fn: Fn, of: Value, users: Users) -> int | None:
    """The axis, if `x` is `of` reduced with `fn` along one axis and broadcast back, and serves nothing else."""
    if not isinstance(x.op, ops.View) or len(users[x]) > 1:
        return None
    total = x.inputs[0]
    op = total.op
    if not isinstance(op, ops.Reduce) or reducer(op.body) is not fn or len(op.axes) > 1 or len(users[total]) > 1:
        return None
    kept = [Affine.axis(axis) if n > 1 else Affine() for axis, n in enumerate(of.shape) if axis != op.axes[0]]
    return op.axes[0] if total.inputs[0] is of and list(x.op.axes) == kept else None


def _match(node: Node, users: Users) -> _Attention | None:
    assert isinstance(node.op, ops.Dot)
    turned = ops.Dot(node.op.right, node.op.left, node.op.result)
    for op, (weights, values) in ((node.op, node.inputs), (turned, node.inputs[::-1])):
        powers, total = _operands(weights, Fn.DIV) or (weights, weights)
        (shifted,) = _operands(powers, Fn.EXP) or (powers,)
        scores, peak = _operands(shifted, Fn.SUB) or (shifted, shifted)
        axis = _row_total(total, Fn.ADD, powers, users)
        if axis is None or powers is shifted or axis != _row_total(peak, Fn.MAX, scores, users):
            continue
        if [len(users[x]) for x in (weights, powers, shifted, scores)] != [1, 2, 1, 2]:
            continue  # a gradient reads them, so they are stored anyway
        rows = [a for a, label in enumerate(op.left) if label not in op.right]
        if rows and [label for label in op.left if label not in op.result] == [op.left[axis]]:
            return _Attention(scores, values, op, max(rows, key=scores.shape.__getitem__), axis)
    return None


def _fused(choices: Choices, g: GraphBuilder, node: Node, copies: Mapping[Value, Value], users: Users) -> Value | None:
    if not (found := _match(node, users)):
        return None
    scores, (result,) = found.scores, node.outputs
    rows, columns = scores.shape[found.row_axis], scores.shape[found.column_axis]
    width = result.size * columns // scores.size
    if not (tile := _tile_for(rows, columns, width, scores.nbytes, choices)):
        return None
    shape = with_item(with_item([1] * scores.rank, found.row_axis, tile[0]), found.column_axis, tile[1])
    dry = Tiles(scrap := GraphBuilder(), users, {})
    _tile(found, dry, [scrap.constant(0, DType.I32)] * scores.rank, shape)
    if not dry.has_product or len(dry.captured) > choices.most_reads:
        return None

    # The last block of rows overlaps the one before it. It is written to a place of its own, and cut afterwards.
    grid = with_item([ceil_div(n, m) for n, m in zip(scores.shape, shape, strict=True)], found.column_axis, 1)
    axis, padded = found.op.result.index(found.op.left[found.row_axis]), grid[found.row_axis] * tile[0]
    empty = g.undefined(result.dtype, with_item(result.shape, axis, padded))
    body = functools.partial(_block_of_rows, found, shape, users, list(dry.captured))
    (whole,) = g.grid(grid, [empty], [copies[x] for x in dry.captured], body)
    if not (rest := rows % tile[0]):
        return whole
    return g.concatenate(
        [g.slice_axis(whole, axis, 0, rows - rest), g.slice_axis(whole, axis, padded - rest, rest)], axis
    )


def _tile_for(rows: int, columns: int, width: int, score_bytes: int, choices: Choices) -> tuple[int, int] | None:
    """The scores that a work-group holds at once; None where storing them all is cheap, and the plain matmul faster."""
    most_rows, most_columns, least_bytes = choices.attention_limits()
    if score_bytes < least_bytes or rows < 16 or columns < 2 * most_columns or width > 512:
        return None
    return ceil_div(rows, ceil_div(rows, most_rows)), most_columns


def _tile(found: _Attention, tiles: Tiles, corner: Values, shape: Shape) -> tuple[Value, Value]:
    """Some scores, and the values that they weigh."""
    cuts = dict(zip(found.op.left, zip(corner, shape, strict=True), strict=True))
    return tiles.computed(found.scores, corner, shape), tiles.loaded(found.values, found.op.right, cuts)


def _block_of_rows(
    found: _Attention, shape: Shape, users: Users, captured: Values, g: GraphBuilder, *parameters: Value
) -> Values:
    op, whole, across, dtype = found.op, found.scores.shape, found.column_axis, found.scores.dtype
    position, (output, *arrays) = parameters[: len(shape)], parameters[len(shape) :]
    place = {label: g.apply(Fn.MUL, number, n) for label, number, n in zip(op.left, position, shape, strict=True)}
    corner = [g.apply(Fn.MIN, place[label], n - m) for label, n, m in zip(op.left, whole, shape, strict=True)]
    cuts = dict(zip(op.left, shape, strict=True))
    block = [cuts.get(label, n) for label, n in zip(op.result, output.shape, strict=True)]
    kept = [axis for axis in range(len(shape)) if axis != across]
    in_block = [op.result.index(op.left[axis]) for axis in kept]

    def step(g: GraphBuilder, number: Value, peak: Value, total: Value, mixed: Value, *fixed: Value) -> Values:
        first = g.apply(Fn.MUL, number, shape[across])
        start = g.apply(Fn.MIN, first, whole[across] - shape[across])
        tiles = Tiles(g, users, dict(zip(captured, fixed[len(shape) :], strict=True)))
        scores, values = _tile(found, tiles, with_item(fixed[: len(shape)], across, start), shape)
        if whole[across] % shape[across]:
            is_new = g.apply(Fn.LE, g.apply(Fn.SUB, first, start), g.iota(shape, across))
            scores = g.apply(Fn.SELECT, is_new, scores, g.constant(-math.inf, dtype))
        scores = g.store(scores)
        # It may overlook a NaN, which is quicker: the NaN still reaches the sums.
        larger = trace(lambda g, a, b: [g.apply(Fn.SELECT, g.apply(Fn.LT, a, b), b, a)], [TensorType(dtype)] * 2)
        (highest,) = g.reduce([scores], [g.constant(-math.inf, dtype)], [across], larger)
        new_peak = g.apply(Fn.MAX, peak, highest)
        powers = g.apply(Fn.EXP, g.apply(Fn.SUB, scores, g.broadcast(new_peak, shape, kept)))
        fading = g.apply(Fn.EXP, g.apply(Fn.SUB, peak, new_peak))
        total = g.apply(Fn.MULTIPLY_ADD, total, fading, g.reduce_with(Fn.ADD, powers, [across]))
        added = g.dot(powers, values, op.left, op.right, op.result)
        return [new_peak, total, g.apply(Fn.MULTIPLY_ADD, mixed, g.broadcast(fading, block, in_block), added)]

    rows = [shape[axis] for axis in kept]
    # The peak starts finite, since the difference of two infinities is NaN.
    state = [g.full(rows, np.finfo(dtype.numpy).min, dtype), g.full(rows, 0, dtype), g.full(block, 0, dtype)]
    _, total, mixed = g.for_loop(ceil_div(whole[across], shape[across]), state, [*corner, *arrays], step)
    averaged = g.apply(Fn.DIV, mixed, g.broadcast(total, block, in_block))
    return [g.update(output, averaged, [place.get(label, 0) for label in op.result])]
