"""The size of a region decides whether a loop or a grid runs inside one kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.cost.gemv import gemv_of
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.problems import matmul_shape
from anygpu.compiler.cost.work import Work
from anygpu.compiler.integers import ceil_div, power_of_two_above
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Graph, Node, all_nodes
from anygpu.ir.graph.patterns import is_opaque

# A driver would take minutes to build a kernel of more operations.
_MOST_NODES = 12_000
# A kernel asks for its host steps by one byte, so each counts as enough operations to keep them below 256.
_NODES_PER_HOST_STEP = 50
# On tiles, so many of a product's multiply-adds take as long as one element of anything else.
_TERMS_PER_ELEMENT = 8
# An element counts as about so many instructions, with its load and its store.
_INSTRUCTIONS_OF_AN_ELEMENT = 4
# A counted loop that takes less than one part in so many of a launch's budget runs without stopping.
UNSTOPPED_SHARE = 16
# A driver keeps an array of so few elements in registers, unless it is used again for another value.
REGISTER_ARRAY_ELEMENTS = 16
# A kernel within the kernel costs as much as so many operations, however small it is.
OPERATIONS_PER_KERNEL = 8


# An unrolled loop of so many operations still fuses into one kernel, which builds in well under a second.
_MOST_UNROLLED_NODES = 1000
# Lanes that are neighbours in memory are taken so many together at least, or most of each load would be wasted.
_FEWEST_NEIGHBOURS = 8
# Arithmetic takes so many times as long on a work-group's small tiles, between barriers, as in a kernel of its own.
_SLOWNESS_IN_A_GROUP = 3
# A core waits for about this long at each short piece of a row, which its prefetcher does not foresee.
_INSTRUCTIONS_OF_A_PIECE = 64


class Workload(NamedTuple):
    """This is the size of a region, in which a loop of unknown length counts as one step."""

    largest: int = 0  # the elements of one operation
    total: int = 0  # in elements, with what each operation costs however small
    flops: int = 0
    nodes: int = 0
    is_bounded: bool = True  # it has no such loop, and no host step
    obstacle: str = ""  # to running in one kernel, at any size


def _elements(node: Node) -> int:
    op, inputs = node.op, node.inputs
    if isinstance(op, ops.Update | ops.Scatter):
        return inputs[len(node.outputs)].size
    if isinstance(op, ops.Dot):
        return matmul_shape(node).terms // (1 if gemv_of(node) else _TERMS_PER_ELEMENT)
    if isinstance(op, ops.Unrolled):
        return inputs[0].shape[0] * len(op.body.nodes) // _TERMS_PER_ELEMENT
    if isinstance(op, ops.Fft):
        return 2 * inputs[0].size
    if isinstance(op, ops.Reduce | ops.Sort):
        return inputs[0].size * (16 if isinstance(op, ops.Sort) else 1)
    if isinstance(op, ops.View | ops.Reshape | ops.Store | ops.Constant | ops.Undefined):
        return 0  # whoever reads it is counted
    return node.outputs[0].size


def workload(graph: Graph, costs: CostModel, *, is_rare: bool = False) -> Workload:
    """Return the size of a region. A kernel can stop for a host step that `is_rare`, which is one behind a branch."""
    views = [x.size for x in graph.results if isinstance(x.op, ops.View)]
    loads = [Workload(max(views, default=0), sum(views), 0, len(graph.nodes))]
    loads += (_of_node(node, costs, is_rare) for node in graph.nodes)
    return _together(loads)


def _together(loads: Sequence[Workload]) -> Workload:
    largest, total, flops, nodes, is_bounded, obstacles = zip(*loads, strict=True)
    obstacle = next(filter(None, obstacles), "")
    return Workload(max(largest), sum(total), sum(flops), sum(nodes), all(is_bounded), obstacle)


def _of_node(node: Node, costs: CostModel, is_rare: bool) -> Workload:
    op = node.op
    if isinstance(op, ops.While | ops.Repeat | ops.Case):
        is_rare = is_rare or isinstance(op, ops.Case)
        inner = _together([workload(region, costs, is_rare=is_rare) for region in op.regions])
        times, is_bounded = op.count if isinstance(op, ops.Repeat) else 1, not isinstance(op, ops.While)
        return inner._replace(
            total=inner.total * times, flops=inner.flops * times, is_bounded=inner.is_bounded and is_bounded
        )
    if isinstance(op, ops.Grid):
        inner, points = workload(op.body, costs), math.prod(op.shape)
        if inner.is_bounded or points == 1:  # others are independent loops, which have been spread on purpose
            return inner._replace(
                largest=inner.largest * points, total=inner.total * points, flops=inner.flops * points
            )
    if isinstance(op, ops.Host) and is_rare:
        return Workload(nodes=_NODES_PER_HOST_STEP, is_bounded=False)
    if is_opaque(node) or isinstance(op, ops.Flash | ops.BoundedDot):
        what = "calls the host" if isinstance(op, ops.Host) else "needs a launch of its own"
        place = " at ".join(filter(None, node.source[:2]))
        return Workload(is_bounded=False, obstacle=f"{place} {what} at every step")
    elements, repeats = _elements(node), len(op.body.nodes) if isinstance(op, ops.Map) else 1
    if any(costs.is_emulated(x.dtype) for x in node.inputs) and isinstance(op, ops.Elementwise | ops.Map | ops.Reduce):
        repeats *= costs.slowness_of(DType.F64) // _INSTRUCTIONS_OF_AN_ELEMENT
    flops = 2 * matmul_shape(node).terms if isinstance(op, ops.Dot) else elements * repeats
    return Workload(elements, (elements + costs.elements_per_operation) * repeats, flops)


def obstacle_to_one_kernel(load: Workload, costs: CostModel) -> str:
    """Return why a loop with such a body is better launched kernel by kernel, or nothing if it is not."""
    if load.obstacle:
        return load.obstacle
    if load.largest > costs.largest_operation_in_a_group:
        return f"an operation on {load.largest:,} elements is work for the whole device"
    return f"its {load.nodes:,} operations are too many for one kernel" if load.nodes > _MOST_NODES else ""


def is_too_wide_for_a_group(body: Graph, costs: CostModel) -> bool:
    """Return whether only the size of its arrays keeps a loop out of one kernel."""
    load = workload(body, costs)
    calls_the_host = any(isinstance(node.op, ops.Host) for node in all_nodes(body))
    is_too_wide = load.largest > costs.largest_operation_in_a_group
    return is_too_wide and not (calls_the_host or obstacle_to_one_kernel(load._replace(largest=0), costs))


def is_worth_unrolling(loop: ops.Repeat, costs: CostModel) -> bool:
    """Return whether a loop is short, and other work-items can run while one waits on its long chain of steps."""
    return costs.architecture.resident_items > 1 and loop.count * len(loop.body.nodes) <= _MOST_UNROLLED_NODES


def lanes_per_group(lanes: int, load: Workload, costs: CostModel, *, are_neighbours: bool) -> int:
    """Return how many of a loop's lanes a work-group takes. A number that divides them saves cutting the results."""
    most = costs.loops_per_group(lanes, ceil_div(load.largest, lanes))
    most = min(power_of_two_above(most), max(costs.largest_operation_in_a_group * lanes // load.largest, 1))
    most = max(most, _FEWEST_NEIGHBOURS) if are_neighbours else most
    return next((block for block in range(most, most // 2, -1) if lanes % block == 0), most)


def is_worth_splitting(body: Graph, tile: Graph, tiles: int, pieces: int, costs: CostModel) -> bool:
    """Return whether a step is quicker on so many tiles of lanes, each in a work-group, than as launches.

    The tiles save the launches and the state's way through memory. But each reads all of a product's weights,
    and lies in so many `pieces` of memory.
    """
    whole, part, items = workload(body, costs), workload(tile, costs), costs.group_size
    if obstacle_to_one_kernel(part._replace(largest=max(part.largest, *(x.size for x in tile.results))), costs):
        return False
    anchors = [node for node in all_nodes(tile) if isinstance(node.op, ops.Dot | ops.Reduce | ops.Scan | ops.Sort)]
    operand_bytes = sum(x.nbytes for node in anchors if isinstance(node.op, ops.Dot) for x in node.inputs)
    stored_bytes = tiles * sum(x.nbytes for x in (*tile.results, *(x for node in anchors for x in node.outputs)))
    kernels, per_item = 1 + len(anchors), 1 / (items * costs.target.vector_lanes)
    instructions = _SLOWNESS_IN_A_GROUP * part.flops * per_item
    instructions += pieces * _INSTRUCTIONS_OF_A_PIECE if costs.architecture.resident_items == 1 else 0
    split = Work(tiles, items, instructions, waits=kernels, barriers=kernels, cache_bytes=tiles * operand_bytes)
    groups, spills = costs.groups_for(whole.largest, whole.largest), 2 * stored_bytes > costs.cache_capacity
    launched = Work(groups, items, whole.flops * per_item / groups, cache_bytes=2 * stored_bytes)
    launched = launched._replace(memory_bytes=launched.cache_bytes if spills else 0)
    return costs.busy_seconds(split) <= kernels * costs.launch_seconds + costs.busy_seconds(launched)


def place_loop(body: Graph, costs: CostModel) -> ops.Placement:
    load = workload(body, costs)
    if obstacle := obstacle_to_one_kernel(load, costs):
        return ops.Placement(obstacle=obstacle)
    steps = costs.elements_per_launch // max(load.total, 64) if load.is_bounded else 0
    return ops.Placement(steps, is_resumable=not steps)


def place_grid(grid: ops.Grid, costs: CostModel) -> ops.Placement:
    """Return a placement that can stop anywhere, unless the whole grid is surely brief enough for one launch."""
    load, items = workload(grid.body, costs), costs.group_size
    work = Work(math.prod(grid.shape), items, instructions=load.flops / items)
    is_long = not load.is_bounded or costs.busy_seconds(work) > costs.longest_launch
    return ops.Placement(is_resumable=True) if is_long else ops.Placement(steps_per_launch=1)
