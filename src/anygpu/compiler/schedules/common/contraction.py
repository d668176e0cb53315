"""Any Dot as a batch of matrix products, with hooks that load its operands and store its result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from anygpu.compiler.groups import Group
from anygpu.compiler.schedules.choices import MatmulShape
from anygpu.compiler.schedules.common.access import Probe, probe
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Value, ops
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel.builder import literal
from anygpu.ir.kernel.index import ZERO, Index, Position, unflatten
from anygpu.ir.target import Target

Labels = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A tensor seen as `[batch, row, column]`, each of which stands for some of its axes."""

    value: Value
    labels: Labels
    folds: tuple[Labels, Labels, Labels]
    dry: Probe

    def position(self, batch: Index, row: Index, column: Index) -> Position:
        position = [ZERO] * self.value.rank
        for flat, fold in zip((batch, row, column), self.folds, strict=True):
            axes = self._axes(fold)
            for axis, index in zip(axes, unflatten(flat, [self.value.shape[axis] for axis in axes]), strict=True):
                position[axis] = index
        return tuple(position)

    def read(self, e: Emitter, batch: Index, row: Index, column: Index) -> Operand:
        return e.read(self.value, self.position(batch, row, column))

    @property
    def rows(self) -> int:
        return math.prod(self.value.shape[axis] for axis in self._axes(self.folds[1]))

    @property
    def columns(self) -> int:
        return math.prod(self.value.shape[axis] for axis in self._axes(self.folds[2]))

    @property
    def runs_down(self) -> bool:
        """Whether neighbours in memory are in one column, rather than in one row."""
        return self.dry.contiguous_axis() in self._axes(self.folds[1])

    @property
    def is_plain(self) -> bool:
        """Whether each row lies in memory as it is, so that reading an element is one load."""
        return self.dry.is_plain_load and not self.runs_down and self.column_run == self.columns

    @property
    def row_run(self) -> int:
        return self.dry.run(self._axes(self.folds[1]))

    @property
    def column_run(self) -> int:
        return self.dry.run(self._axes(self.folds[2]))

    def _axes(self, fold: Labels) -> list[int]:
        return [self.labels.index(label) for label in fold]


@dataclass(frozen=True, slots=True)
class Contraction:
    """`result[b, m, n] = sum over k of left[b, m, k] * right[b, k, n]`, with the result's last axis in `n`."""

    group: Group
    shape: MatmulShape
    left: Matrix
    right: Matrix
    result: Matrix

    def store(self, e: Emitter, batch: Index, row: Index, column: Index, total: Operand) -> None:
        e.provide(self.result.value, total)
        e.write(self.group.outputs, self.result.position(batch, row, column), self.result.value.shape)

    def multiply_add(self, e: Emitter, a: Operand, b: Operand, total: Operand) -> Operand:
        if total.dtype.is_float:
            return e.apply(Fn.FMA, a, b, total)
        return e.apply(Fn.ADD, e.apply(Fn.MUL, a, b), total)


def contraction_of(group: Group, target: Target) -> Contraction:
    (node,) = group.anchors
    op, (result,) = cast(ops.Dot, node.op), node.outputs
    sides = list(zip(node.inputs, (op.left, op.right), strict=True))
    sizes = {label: n for value, labels in sides for label, n in zip(labels, value.shape, strict=True)}
    free = [label for label in op.result if sizes[label] > 1 and (label in op.left) != (label in op.right)]
    if free and free[-1] in op.left:
        sides.reverse()
    (a, left), (b, right) = sides
    dry_a, dry_b = (_probe_reading(group, target, value) for value in (a, b))

    def visit(e: Emitter, position: Position) -> None:
        e.provide(result, literal(0, result.dtype))
        e.write(group.outputs, position, result.shape)

    batch = tuple(label for label in op.result if label in left and label in right)
    m = tuple(label for label in op.result if label not in right)
    n = tuple(label for label in op.result if label not in left)
    # The axis that is contiguous in memory goes last, where vectors and neighbouring work-items run.
    contiguous = [
        labels[axis] for dry, labels in ((dry_b, right), (dry_a, left)) if (axis := dry.contiguous_axis()) is not None
    ]
    k = _ending_in(contiguous, [label for label in left if label not in op.result])
    m = _ending_in(contiguous, m)
    return Contraction(
        group,
        MatmulShape(result.dtype, *(_size(fold, sizes) for fold in (batch, m, n, k))),
        Matrix(a, left, (batch, m, k), dry_a),
        Matrix(b, right, (batch, k, n), dry_b),
        Matrix(result, op.result, (batch, m, n), probe(group, target, result.shape, visit)),
    )


def _probe_reading(group: Group, target: Target, value: Value) -> Probe:
    return probe(group, target, value.shape, lambda e, position: e.read(value, position))


def _ending_in(last: Sequence[int], labels: Sequence[int]) -> Labels:
    rank = {label: number for number, label in enumerate(last)}
    return tuple(sorted(labels, key=lambda label: rank.get(label, -1)))


def _size(fold: Labels, sizes: Mapping[int, int]) -> int:
    return math.prod(sizes[label] for label in fold)
