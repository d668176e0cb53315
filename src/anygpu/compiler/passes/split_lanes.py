"""A counted loop whose lanes are independent becomes one kernel over the whole device.

A selective scan has 2,048 steps on a state of `[batch, channel, 16]`, and no channel reads another. So each work-group
takes a few channels through all the steps. Their state stays in its local memory, and it reads and writes only its own
part of each row of the inputs and the outputs. A short loop of element-wise steps, such as a binary search, is instead
unrolled, which lets it fuse with what is around it.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import cast

from anygpu.compiler.cost import loops
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.passes.loop_analysis import filled_stacks
from anygpu.compiler.passes.rewriting import Rewriter, Types, Users, users_of
from anygpu.compiler.passes.tiling import NotTileableError, TiledAxis, Tiler, TileSpec
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.builder import GraphBuilder, Values, trace, with_item
from anygpu.ir.graph.nodes import Graph, Node, Value, all_nodes
from anygpu.ir.graph.patterns import constant_scalar


def split_lanes(graph: Graph, costs: CostModel) -> Graph:
    if not any(isinstance(node.op, ops.Repeat) for node in all_nodes(graph)):
        return graph
    g, users = Rewriter(graph), users_of(graph)

    def replacement(node: Node) -> Values:
        op, inputs = node.op, list(map(g.copy_of, node.inputs))
        if isinstance(op, ops.Repeat) and loops.is_too_wide_for_a_group(op.body, costs):
            if _is_elementwise(op) and loops.is_worth_unrolling(op, costs):
                state, captures = inputs[: len(node.outputs)], inputs[len(node.outputs) :]
                for _ in range(op.count):
                    state = list(g.inline(op.body, [*state, *captures]))
                return state
            if lanes := _best_lanes(node, users, costs):
                return lanes.as_grid(g, inputs)
        return g.copy_with(node, op.map_regions(functools.partial(split_lanes, costs=costs)))

    nested = (node for node in graph.nodes if isinstance(node.op, ops.While | ops.Repeat | ops.Case))
    g.replacements = dict.fromkeys(nested, replacement)
    return g.rewritten()


def _is_elementwise(loop: ops.Repeat) -> bool:
    """Return whether each element of the next state needs only the same element of this one, and scalars."""
    changing = {x for x in loop.body.parameters[: len(loop.body.results)] if x.size > 1}
    for node in loop.body.nodes:
        if isinstance(node.op, ops.View | ops.Gather):
            if node.inputs[0] in changing:
                return False
        elif not isinstance(node.op, ops.Elementwise | ops.Map | ops.Reshape | ops.Constant | ops.Iota):
            return False
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
    return True


def _best_lanes(node: Node, users: Users, costs: CostModel) -> "_Lanes | None":
    """Return the split along the longest axis of the largest state that allows one, if it beats launching each step."""
    op = cast(ops.Repeat, node.op)
    stacks, load = filled_stacks(op, node.inputs), loops.workload(op.body, costs)
    of_a_step = [x.inputs[1] if n in stacks else x for n, x in enumerate(op.body.results)]
    if any(isinstance(x.op, ops.Update | ops.Scatter) and x.size > load.largest for x in of_a_step):
        return None  # an array that is changed in place would be copied into the tiles, and back
    largest = max(range(len(of_a_step)), key=lambda n: (of_a_step[n].size, n not in stacks))
    for axis, length in sorted(enumerate(of_a_step[largest].shape), key=lambda each: -each[1]):
        are_neighbours = math.prod(of_a_step[largest].shape[axis + 1 :]) == 1
        if (block := loops.lanes_per_group(length, load, costs, are_neighbours=are_neighbours)) < length:
            with contextlib.suppress(NotTileableError):
                lanes = _Lanes(node, users, stacks, Tiler(length, block), (largest, axis))
                pieces = math.prod(of_a_step[largest].shape[:axis])
                if loops.is_worth_splitting(op.body, lanes.one_step, lanes.tiles, pieces, costs):
                    return lanes
    return None


class _Lanes:
    """This is a loop cut into tiles of lanes. `axes` says along which axis each of its state is cut, if any."""

    def __init__(self, node: Node, users: Users, stacks: Sequence[int], tiler: Tiler, first: TileSpec) -> None:
        self._loop, self._stacks, self._tiler = cast(ops.Repeat, node.op), stacks, tiler
        body, count = self._loop.body, len(node.outputs)
        self.tiles = ceil_div(tiler.length, tiler.block)
        self._carried = [n for n in range(count) if n not in stacks]
        self._kept = [n for n, x in enumerate(node.outputs) if users[x] or n in stacks]
        # A step gives each stack's new row in its place, and then the rows' numbers.
        rows = [x.inputs[1] if n in stacks else x for n, x in enumerate(body.results)]
        self._step = Graph(body.parameters, body.nodes, (*rows, *(body.results[n].inputs[2] for n in stacks)))
        self.axes: dict[int, TiledAxis] = self._closure({}, first)
        for number in range(count):
            self._settle(number)
        wanted = [*sorted(self.axes.items()), *((count + n, None) for n in range(len(stacks)))]
        read = tiler.operand_tiles(self._step, wanted)
        self._captured = [(n, axis) for n, axis in read if n >= count]
        given = [*((n, self.axes[n]) for n in self._carried), *self._captured]
        if not set(read) <= set(given) or any(self.axes[n] is None for n in stacks):
            raise NotTileableError
        self.one_step = tiler.tiled(self._step, given, wanted)

    def _closure(self, axes: dict[int, TiledAxis], new: TileSpec) -> dict[int, TiledAxis]:
        """Return the cuts with a new one, and with those that it needs of the state. Each array may have only one."""
        axes, waiting = dict(axes), [new]
        while waiting:
            number, axis = waiting.pop()
            if number not in axes:
                axes[number] = axis
                read = self._tiler.operand_tiles(self._step, [(number, axis)])
                waiting += (spec for spec in read if spec[0] < len(self._loop.body.results))
            elif axes[number] != axis:
                raise NotTileableError
        return axes

    def _settle(self, number: int) -> None:
        """Find a cut of one array that agrees with the others'."""
        cuts = [axis for axis, n in enumerate(self._step.results[number].shape) if n == self._tiler.length]
        for axis in (*cuts, None):
            with contextlib.suppress(NotTileableError):
                self.axes = self._closure(self.axes, (number, axis))
                return
        raise NotTileableError

    def as_grid(self, g: GraphBuilder, inputs: Values) -> Values:
        """Return the loop's results. The last tile overlaps the one before it, so each has a place of its own."""
        tiler, kept = self._tiler, self._kept
        shapes = {
            n: (self.tiles, *x.shape) if axis is None else with_item(x.shape, axis, self.tiles * tiler.block)
            for n, x, axis in ((n, inputs[n], self.axes[n]) for n in kept)
        }
        read = [n for n in (*self._carried, *(n for n, _ in self._captured)) if constant_scalar(inputs[n]) is None]
        captures = list(dict.fromkeys(inputs[n] for n in read))

        def one_tile(g: GraphBuilder, number: Value, *arrays: Value) -> Values:
            wholes, inside = (
                dict(zip(kept, arrays, strict=False)),
                dict(zip(captures, arrays[len(kept) :], strict=True)),
            )
            return self._one_tile(g, number, wholes, [inside.get(x) or _filled_like(g, x) for x in inputs])

        wholes = g.grid([self.tiles], [g.undefined(inputs[n].dtype, shapes[n]) for n in kept], captures, one_tile)
        results = dict(zip(kept, wholes, strict=True))
        return [
            self._result(g, results[n], n) if n in kept else g.undefined(*inputs[n].type) for n in sorted(self.axes)
        ]

    def _result(self, g: GraphBuilder, whole: Value, number: int) -> Value:
        if (axis := self.axes[number]) is None:  # which every tile has computed
            return g.reshape(g.slice_axis(whole, 0, 0, 1), whole.shape[1:])
        return self._tiler.without_overlap(g, whole, axis)

    def _one_tile(self, g: GraphBuilder, number: Value, wholes: dict[int, Value], inputs: Values) -> Values:
        tiler, carried, stacks, axes = self._tiler, self._carried, self._stacks, self.axes
        place = g.apply(Fn.MUL, number, tiler.block)
        start = g.apply(Fn.MIN, place, tiler.length - tiler.block)

        def step(g: GraphBuilder, *arrays: Value) -> Values:
            state, stacked = arrays[: len(carried)], arrays[len(carried) : len(axes)]
            *captures, start, place = arrays[len(axes) :]
            tiles = [tiler.take_tile(g, x, axis, start) for x, (_, axis) in zip(captures, self._captured, strict=True)]
            made = g.inline(self.one_step, [*state, *tiles, start])
            return [
                *(made[n] for n in carried),
                *(
                    g.update(x, made[n], with_item([row, *[0] * (x.rank - 1)], cast(int, axes[n]), place))
                    for n, x, row in zip(stacks, stacked, made[len(axes) :], strict=True)
                ),
            ]

        state = [*(tiler.take_tile(g, inputs[n], axes[n], start) for n in carried), *(wholes[n] for n in stacks)]
        given = [*state, *(inputs[n] for n, _ in self._captured), start, place]
        body = Rewriter(trace(step, [x.type for x in given], g.source), {ops.Gather: [_through_a_tile]}).rewritten()
        final = g.node(ops.Repeat(self._loop.count, body), given, [x.type for x in state])
        results = dict(zip((*carried, *stacks), final, strict=True))

        def put(whole: Value, x: Value, axis: TiledAxis) -> Value:
            if axis is None:
                return g.update(whole, g.reshape(x, (1, *x.shape)), [number, *[0] * x.rank])
            return g.update(whole, x, with_item([0] * x.rank, axis, place))

        return [results[n] if n in stacks else put(whole, results[n], axes[n]) for n, whole in wholes.items()]


def _filled_like(g: GraphBuilder, x: Value) -> Value:
    known = constant_scalar(x)
    return g.undefined(*x.type) if known is None else g.full(x.shape, known, x.dtype)


def _through_a_tile(g: Rewriter, op: ops.Gather, inputs: Values, types: Types) -> Values | None:
    """Take a row of an array's tile from the array itself, so that the tile is never made."""
    tile = inputs[0]
    if not isinstance(tile.op, ops.Gather) or len(tile.inputs) != 2 or tile.rank != tile.inputs[0].rank:
        return None
    (source, starts), ((axis, limit),) = tile.inputs, tile.op.dynamic
    is_a_slice = tile.op.axes == tuple(ops.Affine.axis(a) if n > 1 else ops.Affine() for a, n in enumerate(tile.shape))
    if not (is_a_slice and isinstance(starts.op, ops.View) and not starts.inputs[0].rank) or axis in dict(op.dynamic):
        return None
    start = g.broadcast_to(starts.inputs[0], types[0].shape)
    return g.keep(ops.Gather(op.axes, (*op.dynamic, (axis, limit))), [source, *inputs[1:], start], types)
