"""Reductions over whole axes and over sliding windows, and cumulative ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from anygpu.compiler.frontend.indices import Window, sliding_windows
from anygpu.compiler.frontend.operation import Operation
from anygpu.compiler.frontend.regions import apply_region, monoids
from anygpu.compiler.frontend.registry import rule
from anygpu.compiler.frontend.tensor import Tensor, convert, flatten, unflatten
from anygpu.ir.builder import GraphBuilder, Values, binary_body, identity_of, trace
from anygpu.ir.dtypes import DType
from anygpu.ir.evaluate import evaluate
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, Shape, TensorType, Value, constant_scalar

# `combine(arrays, identities, body)` is a Reduce or a Scan, with any views around it.
Combine = Callable[[Values, Values, Graph], Values]


@rule("reduce")
def reduce(op: Operation, *operands: Tensor) -> list[Tensor]:
    axes = op.integers("dimensions")
    # A Reduce of one element is no Reduce, and never meets the identities.
    meets_identities = math.prod(operands[0].shape[axis] for axis in axes) != 1
    return _fold(op, operands, lambda xs, ids, body: op.g.reduce(xs, ids, axes, body), meets_identities)


@rule("reduce_window")
def reduce_window(op: Operation, *operands: Tensor) -> list[Tensor]:
    g, shape = op.g, operands[0].shape
    windows = read_windows(op, op.results[0].shape)

    def pool(xs: Values, identities: Values, body: Graph) -> Values:
        patches = [sliding_windows(g, x, identity, windows) for x, identity in zip(xs, identities, strict=True)]
        return g.reduce(patches, identities, range(len(shape), patches[0].rank), body)

    moving = [axis for axis, window in enumerate(windows) if window != Window(shape[axis])]
    if len(moving) != 1 or windows[moving[0]] not in _cumulative_windows(shape[moving[0]]):
        return _fold(op, operands, pool)
    backwards = [] if windows[moving[0]].low else moving

    def scan(xs: Values, identities: Values, body: Graph) -> Values:
        running = g.scan([g.reverse(x, backwards) for x in xs], identities, moving[0], body)
        return [g.reverse(x, backwards) for x in running]

    return _fold(op, operands, scan)


def _cumulative_windows(length: int) -> tuple[Window, Window]:
    return Window(length, length, low=length - 1), Window(length, length)


def read_windows(op: Operation, outputs: Shape) -> list[Window]:
    ones = [1] * len(outputs)
    sizes = [op.integers(name) or ones for name in ("window_dimensions", "window_strides", "window_dilations")]
    low = op.integers("padding")[::2] or [0] * len(outputs)
    return list(map(Window, outputs, *sizes, low, op.integers("base_dilations") or ones))


def _fold(op: Operation, operands: Sequence[Tensor], combine: Combine, meets_identities: bool = False) -> list[Tensor]:
    """Combine in the widened types, apply the initial values exactly once, and round once."""
    g, results = op.g, op.results
    elements = [result.element.widened for result in results]
    body = op.scalar_region(0, elements * 2, widen=True)
    values = flatten(convert(g, x, element) for x, element in zip(operands, elements * 2, strict=True))
    arrays, initial = values[: len(values) // 2], values[len(values) // 2 :]
    if functions := monoids(body):
        totals = [_fold_monoid(g, *each, combine) for each in zip(functions, arrays, initial, strict=True)]
    elif _is_idempotent(body, initial):
        totals = list(combine(arrays, initial, body))
        if not meets_identities:
            totals = apply_region(g, body, [*initial, *totals])
    else:
        totals = _fold_without_identity(g, body, arrays, initial, combine)
    return [convert(g, x, result.element) for x, result in zip(unflatten(totals, elements), results, strict=True)]


def _fold_monoid(g: GraphBuilder, fn: Fn, array: Value, initial: Value, combine: Combine) -> Value:
    identity = identity_of(fn, array.dtype)
    (total,) = combine([array], [g.constant(identity, array.dtype)], binary_body(fn, array.dtype))
    return total if constant_scalar(initial) == identity else g.apply(fn, initial, total)


def _is_idempotent(body: Graph, initial: Values) -> bool:
    """Whether meeting the initial values many times is the same as meeting them once."""
    known = [constant_scalar(x) for x in initial]
    return all(x is not None for x in known) and all(map(np.array_equal, evaluate(body, known * 2), known))


def _fold_without_identity(
    g: GraphBuilder, body: Graph, arrays: Values, initial: Values, combine: Combine
) -> list[Value]:
    """Make an identity: one more array says which elements are real."""

    def merge(g: GraphBuilder, *values: Value) -> Values:
        (*a, has_a), (*b, has_b) = values[: len(values) // 2], values[len(values) // 2 :]
        choices = zip(a, b, apply_region(g, body, [*a, *b]), strict=True)
        merged = [g.apply(Fn.SELECT, has_a, g.apply(Fn.SELECT, has_b, both, x), y) for x, y, both in choices]
        return [*merged, g.apply(Fn.OR, has_a, has_b)]

    flagged = trace(merge, [*(x.type for x in initial), TensorType(DType.BOOL)] * 2, g.source)
    nothing = [*(g.constant(0, x.dtype) for x in initial), g.constant(False)]
    totals = combine([*arrays, g.full(arrays[0].shape, True, DType.BOOL)], nothing, flagged)
    return apply_region(g, flagged, [*initial, g.constant(True), *totals])[:-1]


@rule("map")
def map_elements(op: Operation, *operands: Tensor) -> Tensor:
    body = op.scalar_region(0, [x.element for x in operands])
    return Tensor(op.result.element, tuple(apply_region(op.g, body, flatten(operands))))
