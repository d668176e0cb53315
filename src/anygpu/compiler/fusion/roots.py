"""The first half of fusion finds which values are computed once, and which again wherever they are read.

A root is computed once, by one group. It reaches memory only if something outside that group reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from anygpu.compiler.cost import fusion
from anygpu.compiler.cost.gemv import gemv_of
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.cost.problems import matmul_shape
from anygpu.compiler.cost.work import LIBRARY_CALL, instructions_of
from anygpu.compiler.groups import storage, updated_inputs
from anygpu.compiler.passes.layout import fastest_axis
from anygpu.compiler.passes.rewriting import Users, users_of
from anygpu.compiler.passes.views import trailing_repeats
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Graph, Node, Value
from anygpu.ir.graph.patterns import arrays_of, has_windows, is_opaque, is_over_pairs

# How element `i` reads a root: at `i // n`, or with IRREGULAR in any other way.
ALIGNED, IRREGULAR = 1, 0
DEEPEST = 48  # schedules recurse

_VIEWS = (ops.View, ops.Reshape, ops.Gather, ops.Pad, ops.Concatenate)
_PRODUCTS = (ops.Dot, ops.BoundedDot, ops.Flash)
_ANCHORS = (
    ops.Reduce,
    ops.Dot,
    ops.BoundedDot,
    ops.Fft,
    ops.Flash,
    ops.Unrolled,
    ops.Scan,
    ops.Sort,
    ops.Update,
    ops.Scatter,
)


@dataclass(frozen=True, slots=True)
class Recipe:
    """A Recipe is what it takes to compute one element from the nearest roots."""

    reads: Mapping[Value, int] = field(default_factory=dict)
    statements: int = 0  # which the driver has to build
    instructions: int = 0  # which the device has to run
    depth: int = 0
    nesting: int = 0  # the steps between it and a root that are not element-wise
    reshapes: int = 0  # those between views, each of which nests the index arithmetic once more


@dataclass(frozen=True, slots=True)
class Roots:
    recipes: dict[Node, Recipe]  # of the nodes that make roots, in the graph's order
    reasons: dict[Node, object]  # why each is a root, for the dump
    users: Users
    anchors: set[Node]
    vectors: set[Value]  # that a GEMV multiplies
    ends: dict[Value, Value | None]  # the value in which all of a value's element-wise readers meet, if they do


def _is_anchor(node: Node) -> bool:
    return isinstance(node.op, _ANCHORS) and not _is_unrolled(node)


def _is_unrolled(node: Node) -> bool:
    """Return whether a reduction is so short that it is treated as element-wise, as pooling is."""
    if not isinstance(node.op, ops.Reduce) or len(node.outputs) > 1 or node.op.over_pairs:
        return False
    length = node.inputs[0].size // node.outputs[0].size
    return length <= fusion.ALWAYS_UNROLLED or (
        length <= fusion.LONGEST_UNROLLED and fastest_axis(node.inputs[0]) not in node.op.axes
    )


def _tables_of_pairs(graph: Graph) -> set[Node]:
    """Return the nodes between each reduction over pairs and the arrays that it reads."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or is_over_pairs(node):
            found.update(x.node for x in arrays_of(node) if x.node and not isinstance(x.op, ops.Store))
    return found


def _kept_in_registers(graph: Graph, users: Users) -> set[Node]:
    """Return each Unrolled that serves only one later one, with the nodes between the two, as in a tiny inverse."""
    serves: dict[Node | None, Node] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, (ops.Unrolled, ops.Elementwise, *_VIEWS)):
            served = {serves.get(each) for each in users[node.outputs[0]]}
            last = served.pop() if len(served) == 1 else None
            is_unrolled = isinstance(node.op, ops.Unrolled)
            if last and (not is_unrolled or last.outputs[0].shape[0] == node.outputs[0].shape[0]):
                serves[node] = last
            elif is_unrolled:
                serves[node] = node
    kept: set[Node] = set()
    for node in (node for node in graph.nodes if serves.get(node, node) is not node):
        if isinstance(node.op, ops.Unrolled) or any(x.node in kept for x in node.inputs):
            kept.add(node)
    return kept


def _reads_element_by_element(node: Node, x: Value) -> bool:
    is_a_start = isinstance(node.op, ops.Gather) and x is not node.inputs[0]
    return is_a_start or isinstance(node.op, ops.Elementwise | ops.Map) or _is_pair(node)


def _is_pair(node: Node | None) -> bool:
    """Return whether a node sets two arrays side by side along a new last axis, as the parts of a complex one lie."""
    if not (node and isinstance(node.op, ops.Concatenate)):
        return False
    return node.op.axis == node.outputs[0].rank - 1 and [x.shape[-1] for x in node.inputs] == [1, 1]


def _is_costly_conversion(op: ops.Elementwise, node: Node) -> bool:
    """Return whether an operation rounds to a narrow float, or unpacks one of less than 16 bits."""
    source, result = node.inputs[0].dtype, node.outputs[0].dtype
    return op.fn is Fn.CONVERT and ((result.is_float and result.is_narrow) or (source.is_float and source.bits < 16))


def _is_widening(node: Node) -> bool:
    """Return whether a node only puts each element into a wider type, which its readers do as they load it."""
    if node.op != ops.Elementwise(Fn.CONVERT):
        return False
    source, result = node.inputs[0].dtype, node.outputs[0].dtype
    return 16 <= source.bits < result.bits


def find_roots(graph: Graph, costs: CostModel) -> Roots:
    finder = _Finder(graph, costs)
    while (recipes := finder.sweep()) is None:
        pass
    return Roots(recipes, finder.reasons, finder.users, finder.anchors, finder.vectors, finder.ends)


def _needed_in_memory(node: Node) -> Iterable[Value]:
    return node.inputs if is_opaque(node) or isinstance(node.op, ops.Store) else updated_inputs(node)


def _updates_without_vectors(node: Node, costs: CostModel) -> Iterable[Value]:
    """Return the many updates of a scatter whose windows are too short for the vectors that a map would have."""
    updates = node.inputs[len(node.outputs) : 2 * len(node.outputs)] if isinstance(node.op, ops.Scatter) else ()
    lanes = costs.target.vector_lanes
    many = (storage(x) for x in updates if x.size > fusion.SMALL_GROUP and 4 * x.size <= lanes * x.shape[0])
    return [storage(x.inputs[0]) if x.node and _is_widening(x.node) else x for x in many]


class _Finder:
    def __init__(self, graph: Graph, costs: CostModel) -> None:
        self.graph, self.costs, self.most_reads, self.users = graph, costs, costs.most_reads, users_of(graph)
        self.reasons: dict[Node, object] = {}
        self.number = {node: number for number, node in enumerate(graph.nodes)}
        self.tables = _tables_of_pairs(graph) | _kept_in_registers(graph, self.users)
        self.anchors = {node for node in graph.nodes if _is_anchor(node) and node not in self.tables}
        self.forced = {storage(x) for node in graph.nodes for x in _needed_in_memory(node)}
        self.forced.update(map(storage, graph.results))
        self.updated_at: dict[Value, int] = {}
        for node, number in self.number.items():
            changed = node.inputs[1:] if isinstance(node.op, ops.Case) else updated_inputs(node)
            self.updated_at.update(dict.fromkeys(map(storage, changed), number))
        self.reuse: dict[Value, float] = defaultdict(float)  # how often each element is read
        self.expanded: set[Value] = set()  # read many times over by one reader
        self.windowed: set[Value] = set()  # likewise, and not by a plain broadcast that a compiler can hoist
        self.vectors: set[Value] = set()
        self.staged_once: set[Value] = set()  # by a product whose other side fits one tile
        self.scattered = {x for node in graph.nodes for x in _updates_without_vectors(node, costs)}
        self.ends: dict[Value, Value | None] = {}
        for node in reversed(graph.nodes):
            self._note_reads(node)
            self.ends.update({x: self._meeting_of_readers(x) for x in node.outputs})

    def _meeting_of_readers(self, value: Value) -> Value | None:
        readers = [each for each in self.users[value] if each and self._keeps_places(each, value)]
        if value in self.forced or len(readers) < len(self.users[value]):
            return None
        if any(_is_widening(each) and not self.ends[each.outputs[0]] for each in readers):
            return None  # whoever reads that reads this
        ends = {self.ends[each.outputs[0]] or each.outputs[0] for each in readers}
        return ends.pop() if len(ends) == 1 else None

    def _keeps_places(self, reader: Node, value: Value) -> bool:
        is_to_pair = isinstance(reader.op, ops.Reshape) and all(map(_is_pair, self.users[reader.outputs[0]]))
        return is_to_pair or _reads_element_by_element(reader, value)

    def _note_reads(self, node: Node) -> None:
        op, gemv = node.op, gemv_of(node)
        if gemv:
            self.vectors.add(gemv.vectors)
        for x in dict.fromkeys(node.inputs):
            is_passed_on = isinstance(op, _VIEWS) or _is_widening(node)
            if not is_passed_on or (isinstance(op, ops.Gather) and x is not node.inputs[0]):
                self.reuse[x] += 1
                if not gemv and self._is_staged_once(node, x):
                    self.staged_once.add(x)
                elif isinstance(op, _PRODUCTS) and (not gemv or x is gemv.vectors):  # its matrix is read once
                    self.expanded.add(x)
                continue
            (result,) = node.outputs
            share = result.size / x.size if isinstance(op, ops.View | ops.Gather) else 1
            if result in self.vectors and share == 1 and isinstance(op, ops.View | ops.Reshape | ops.Elementwise):
                self.vectors.add(x)
            is_stored = result in self.forced
            self.reuse[x] += share * (1 if is_stored else self.reuse[result])
            if share > 1 or (result in self.expanded and not is_stored):
                self.expanded.add(x)
            if result in self.staged_once and not is_stored:
                self.staged_once.add(x)
            slides = isinstance(op, ops.View) and share > 1 and has_windows(op)
            if slides or (result in self.windowed and not is_stored):
                self.windowed.add(x)

    def _is_staged_once(self, node: Node, x: Value) -> bool:
        """Return whether `x` is the larger operand of a product with so few rows that one tile has them all."""
        if isinstance(node.op, ops.RaggedRows):
            return x is node.inputs[1] and node.inputs[2].size <= 2 * x.shape[0]
        if not isinstance(node.op, ops.Dot) or x.size <= min(each.size for each in node.inputs):
            return False
        shape = matmul_shape(node)
        return min(shape.m, shape.n) <= self.costs.rows_of_one_tile

    def sweep(self) -> dict[Node, Recipe] | None:
        """Return the roots' recipes, or None if a value became a root after something had been built on its recipe."""
        known = {x: Recipe({x: ALIGNED}) for x in self.graph.parameters}
        recipes, settled = {}, True
        for node in self.graph.nodes:
            recipe = self._recipe(node, known)
            if len(recipe.reads) > self.most_reads and not is_opaque(node):
                for x in sorted(node.inputs, key=lambda x: -len(known[x].reads)):
                    if len(recipe.reads) > self.most_reads and len(known[x].reads) > 1:
                        self.forced.add(storage(x))
                        known[x], settled = Recipe({storage(x): ALIGNED}), False
                        recipe = self._recipe(node, known)
            if isinstance(node.op, ops.Store) and isinstance(node.inputs[0].op, ops.Constant):
                is_root, recipe = False, Recipe({node.inputs[0]: ALIGNED})  # which a scalar is not by itself
            elif isinstance(node.op, ops.Constant | ops.Undefined):
                is_root = isinstance(node.op, ops.Constant) and node.outputs[0].size > 1
            elif is_root := bool(reason := self._reason_for_root(node, recipe)):
                recipes[node], self.reasons[node] = recipe, reason
            known.update({x: Recipe({x: ALIGNED}) if is_root else recipe for x in node.outputs})
        return recipes if settled else None

    def _recipe(self, node: Node, known: Mapping[Value, Recipe]) -> Recipe:
        op, reads, statements, instructions, depth, reshapes = node.op, dict[Value, int](), 0, 0, 0, 0
        for position, x in enumerate(node.inputs):
            inner, repeats = known[x], self._repeats(node, position)
            for root, access in inner.reads.items():
                reads[root] = access * repeats if reads.get(root, access * repeats) == access * repeats else IRREGULAR
            if not position or x is not node.inputs[position - 1]:
                statements, instructions = statements + inner.statements, instructions + inner.instructions
            depth, reshapes = max(depth, inner.depth), max(reshapes, inner.reshapes)
        if isinstance(op, ops.Elementwise):
            own = LIBRARY_CALL if _is_costly_conversion(op, node) else instructions_of(op.fn)
            statements, instructions = (
                statements + own,
                instructions + own * self.costs.slowness_of(node.inputs[-1].dtype),
            )
        elif isinstance(op, ops.Map):
            statements += min(len(op.body.nodes), fusion.LARGEST_CALL)
            instructions += 2 * len(op.body.nodes) * self.costs.slowness_of(node.inputs[-1].dtype)  # some are calls
        elif isinstance(op, ops.Reduce) and node not in self.anchors:
            length = node.inputs[0].size // node.outputs[0].size
            statements, instructions = ((each + 2 + depth // 2) * length for each in (statements, instructions))
        elif isinstance(op, ops.Pad | ops.Concatenate) and statements + depth > fusion.FREE_PADDING:
            # Nested ones double the positions that are read, so they cannot all be free.
            statements, instructions = statements + 1, instructions + 1
        if isinstance(op, ops.Reshape) and isinstance(node.inputs[0].op, _VIEWS):
            reshapes += 1
        nesting = max((known[x].nesting for x in node.inputs if known[x].reads), default=0)
        if not isinstance(op, ops.Elementwise | ops.Map):
            nesting += 1
        return Recipe(reads, statements, instructions, depth + 1, nesting, reshapes)

    def _repeats(self, node: Node, position: int) -> int:
        op = node.op
        if isinstance(op, ops.View):
            return trailing_repeats(op.axes, node.inputs[0].shape, node.outputs[0].shape)
        if isinstance(op, ops.Reduce):
            return ALIGNED if node in self.anchors and position < len(node.outputs) else IRREGULAR
        if isinstance(op, ops.Gather | ops.Update):  # by a gather's starts, and by an update's block
            return ALIGNED if position == 1 or (position and isinstance(op, ops.Gather)) else IRREGULAR
        return ALIGNED if isinstance(op, ops.Elementwise | ops.Map | ops.Reshape) else IRREGULAR

    def _reason_for_root(self, node: Node, recipe: Recipe) -> object:
        """Return why a node's result is computed once, or None if its readers may each compute it."""
        if is_opaque(node) or node in self.anchors:
            return "it has a schedule of its own"
        (value,) = node.outputs
        if isinstance(node.op, ops.Reshape | ops.Store):
            return None  # it has no memory of its own
        if value in self.forced:
            return "it is needed in memory"
        if node in self.tables:
            return None
        if self._outlives_its_source(node, recipe):
            return "its source changes in place before it is read"
        is_broadcast = isinstance(node.op, ops.View) and value.size > node.inputs[0].size
        if is_broadcast or _is_widening(node):
            return None  # its input was weighed already, and is smaller
        is_large = recipe.depth >= DEEPEST or recipe.statements >= fusion.LARGEST_EXPRESSION
        if is_large or recipe.reshapes > fusion.MOST_DIVIDING_RESHAPES:
            return "its expression would be too large to build"
        if self._narrows_an_anchor(node):
            return "it takes fewer bytes than its source, whose own kernel computes it"
        if value in self.staged_once and recipe.statements > fusion.LARGEST_PROLOGUE:
            return "a product would lay it out again for each element of a block"
        if value in self.scattered and recipe.instructions >= LIBRARY_CALL:
            return "a scatter would compute it one element at a time"
        is_reread = self.reuse[value] > 1 or value in self.expanded
        return self._reason_to_store(node, recipe) if recipe.statements and is_reread else None

    def _narrows_an_anchor(self, node: Node) -> bool:
        """Return whether a node rounds a product, and nothing else needs that unrounded."""
        if node.op != ops.Elementwise(Fn.CONVERT) or node.outputs[0].dtype.bits >= node.inputs[0].dtype.bits:
            return False
        x = node.inputs[0]
        while isinstance(x.op, ops.Reshape) and len(self.users[x]) == 1:
            x = x.inputs[0]
        return isinstance(x.op, ops.Dot | ops.BoundedDot) and len(self.users[x]) == 1

    def _reason_to_store(self, node: Node, recipe: Recipe) -> object:
        """Return why a value that is read several times is better stored than computed again, or None."""
        (value,), is_expanded = node.outputs, node.outputs[0] in self.expanded
        follows_anchor = any(how == ALIGNED and root.node in self.anchors for root, how in recipe.reads.items())
        if follows_anchor and is_expanded:
            return "its source's own kernel computes it for nothing, and its reader would do so many times"
        hidden = fusion.HIDDEN_INSTRUCTIONS
        if value.size == 1:
            hidden = LIBRARY_CALL if is_expanded else fusion.HIDDEN_FOR_A_SCALAR
            return "it is too costly for every work-item to compute" if recipe.statements > hidden else None
        is_prepared = value in self.vectors and len(recipe.reads) > 1
        if value in self.windowed or is_prepared or (is_expanded and recipe.statements > hidden):
            return "its reader would compute each element many times"
        # Each of several kernels would be built anew, with the look-up in it.
        if isinstance(node.op, ops.Gather) and self.reuse[value] > 2 and value.size < node.inputs[0].size:
            if sum(root.size > 1 for root in recipe.reads) > 1:
                return "several kernels read these looked-up rows"
        elif sum(root.size >= value.size for root in recipe.reads) > 1:
            return "computing it again would keep several arrays alive in place of one"
        if recipe.statements <= hidden:
            return None
        if not is_expanded and self.ends[value]:
            return "all its readers are in one element-wise expression, which can share it"
        source_bytes = sum(min(root.nbytes, root.dtype.nbytes * value.size) for root in recipe.reads) / value.size
        sizes = value.dtype.nbytes, source_bytes, recipe.instructions, self.reuse[value], value.size
        saving = fusion.weigh_storing(*sizes, self.costs)
        return saving if saving.stored < saving.recomputed else None

    def _outlives_its_source(self, node: Node, recipe: Recipe) -> bool:
        """Return whether a value is a part of an array that changes in place.

        Keeping the part saves copying the whole.
        """
        (value,) = node.outputs
        changes = [self.updated_at[x] for x in recipe.reads if x in self.updated_at and x.size > value.size]
        return any(self.number[node] < change <= self._last_read(value) for change in changes)

    def _last_read(self, value: Value) -> int:
        """Return the number of a value's last reader.

        Those of its reshapes and broadcasts count, as these are never kept.
        """
        last = 0
        for user in filter(None, self.users[value]):
            passes_on = isinstance(user.op, ops.Reshape | ops.View) and user.outputs[0].size >= value.size
            last = max(last, self._last_read(user.outputs[0]) if passes_on else self.number[user])
        return last
