"""One block of a value, computed inside a region from the arrays that stand behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anygpu.compiler.passes.rewriting import Users
from anygpu.compiler.passes.views import Axes, as_view, weighted
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Shape, Value, ops
from anygpu.ir.graph.builder import GraphBuilder, Values, identity_axes
from anygpu.ir.graph.ops import Affine
from anygpu.ir.graph.patterns import constant_scalar

_MOST_OPERATIONS = 64


class Tiles:
    """Looks through views, element-wise operations and one product. What is behind those is `captured`.

    `inside` has each captured array's parameter in the region. A dry run without it finds out which they are.
    """

    def __init__(self, g: GraphBuilder, users: Users, inside: Mapping[Value, Value]) -> None:
        self.captured: dict[Value, None] = {}
        self.has_product = False
        self._g, self._users, self._inside = g, users, inside
        self._operations = 0

    def computed(self, x: Value, corner: Values, shape: Shape) -> Value:
        return self._read(x, identity_axes(x.rank), corner, shape, computes=True)

    def loaded(self, x: Value, labels: Sequence[int], cuts: Mapping[int, tuple[Value, int]]) -> Value:
        """`cuts` has a start and a length for some of the labels of its axes; the other axes stay whole."""
        zero = self._g.constant(0, DType.I32)
        spans = [cuts.get(label, (zero, length)) for label, length in zip(labels, x.shape, strict=True)]
        corner, shape = zip(*spans, strict=True)
        return self._read(x, identity_axes(x.rank), corner, shape, computes=False)

    def _read(self, x: Value, axes: Axes, corner: Values, shape: Shape, *, computes: bool) -> Value:
        g, op = self._g, x.op
        if (known := constant_scalar(x)) is not None:
            return g.full(shape, known, x.dtype)
        if (view := as_view(x)) and all(step > 0 for _, terms in view[1] for _, step in terms):
            inner = [weighted(axes, terms, offset) for offset, terms in view[1]]
            return self._read(view[0], inner, corner, shape, computes=computes)
        if computes and isinstance(op, ops.Elementwise | ops.Map) and self._operations < _MOST_OPERATIONS:
            self._operations += 1
            return g.value(op, [self._read(y, axes, corner, shape, computes=True) for y in x.inputs], x.dtype, shape)
        if computes and isinstance(op, ops.Dot) and self._is_worth_tiling(x, axes):
            return self._product(x, op, [terms[0][0] if terms else None for _, terms in axes], corner, shape)
        self.captured[x] = None
        starts = {axis: _start(g, terms, corner) for axis, (_, terms) in enumerate(axes) if terms}
        return g.gather(self._inside.get(x) or g.undefined(*x.type), shape, axes, starts)

    def _is_worth_tiling(self, product: Value, axes: Axes) -> bool:
        steps = [[step for _, step in terms] for _, terms in axes]
        is_permuted = steps == [[1] * (n > 1) for n in product.shape] and not any(offset for offset, _ in axes)
        is_largest = product.size >= max(x.size for x in product.inputs)
        return is_permuted and is_largest and len(self._users[product]) == 1 and not self.has_product

    def _product(self, x: Value, op: ops.Dot, axes: Sequence[int | None], corner: Values, shape: Shape) -> Value:
        self.has_product = True
        cuts = {label: (corner[a], shape[a]) for label, a in zip(op.result, axes, strict=True) if a is not None}
        left, right = self.loaded(x.inputs[0], op.left, cuts), self.loaded(x.inputs[1], op.right, cuts)
        # Its axes take the block's order, so that it is written the way it is read.
        order = sorted(range(x.rank), key=lambda axis: -1 if axes[axis] is None else axes[axis] or 0)
        product = self._g.dot(left, right, op.left, op.right, [op.result[axis] for axis in order], op.precision)
        return self._g.view(product, shape, [Affine() if (a := axes[i]) is None else Affine.axis(a) for i in order])


def _start(g: GraphBuilder, terms: Sequence[tuple[int, int]], corner: Values) -> Value:
    start = g.constant(0, DType.I32)
    for axis, step in terms:
        start = g.apply(Fn.ADD, start, g.apply(Fn.MUL, corner[axis], step))
    return start
