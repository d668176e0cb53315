"""What scans, sorts and scatters share: tuples of elements, positions that move, and lines cut into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from anygpu.compiler.groups import Group
from anygpu.compiler.schedules.choices import ceil_div, cpu_groups, group_size, power_of_two_above
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Shape, Value
from anygpu.ir.kernel import Buffer, Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import Offset
from anygpu.ir.kernel.index import Index, Position, unflatten
from anygpu.ir.target import Target

# One element of each of several arrays.
Record = Sequence[Operand]

# Odd, so that work-items walking their own stretches of local memory fall on different banks.
_MOST_PER_ITEM = 7


def buffers(e: Emitter, values: Sequence[Value]) -> list[Buffer]:
    return [e.buffer(value) for value in values]


def load(e: Emitter, arrays: Sequence[Buffer], offset: Offset) -> Record:
    return [e.load(array, offset) for array in arrays]


def store(e: Emitter, arrays: Sequence[Buffer], offset: Offset, record: Record) -> None:
    for array, element in zip(arrays, record, strict=True):
        e.store(array, offset, element)


def select(e: Emitter, condition: Operand, if_true: Record, if_false: Record) -> Record:
    return [e.apply(Fn.SELECT, condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def position_dtype(limit: int) -> DType:
    return DType.I32 if limit < 2**31 else DType.I64


def smaller(a: Index, b: Index) -> Index:
    return (a - b).at_most(0) + b if b.terms else a.at_most(b.constant)


class Cursor:
    """A variable that holds a position between 0 and `limit`."""

    def __init__(self, e: Emitter, initial: Offset, limit: int) -> None:
        self._e, self._limit = e, limit
        self._var = e.variable(self._operand(initial))

    def get(self) -> Index:
        return self._e.symbol(self._var, 0, self._limit)

    def set(self, position: Offset) -> None:
        self._e.assign([self._var], [self._operand(position)])

    def set_if(self, condition: Operand, position: Offset) -> None:
        self._e.assign([self._var], [self._e.apply(Fn.SELECT, condition, self._operand(position), self._var)])

    def _operand(self, position: Offset) -> Operand:
        return self._e.convert(self._e.value_of(position), position_dtype(self._limit))


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """A shape as three axes: all before `axis`, itself, and all after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def unfold(at: Position, shape: Shape, axis: int) -> Position:
    """The position in `shape` of one in `around(shape, axis)`."""
    return (*unflatten(at[0], shape[:axis]), at[1], *unflatten(at[2], shape[axis + 1 :]))


def emitter_for(group: Group, target: Target, jobs: int, elements: int) -> Emitter:
    """For `jobs` independent pieces of work, one work-item's each, that touch `elements` in all."""
    if target.family == "cpu":
        return Emitter(group, target, min(jobs, cpu_groups(elements, target)))
    return Emitter(group, target, ceil_div(jobs, group_size(target)))


@contextmanager
def each_job(e: Emitter, jobs: int) -> Iterator[Index]:
    """Visits this work-item's share of the jobs of `emitter_for`."""
    if e.target.family == "cpu":
        with e.share(jobs, e.group, e.groups) as job:
            yield job
    else:
        job = e.group * e.group_size + e.item
        with e.when(e.less(job, jobs)):
            yield job


class Cell(NamedTuple):
    """An element of a tile: its place in local memory, its line, its block of that line, and its place in the line."""

    slot: Index
    line: Index
    block: Index
    along: Index


class Tiling(NamedTuple):
    """GPU lines cut into blocks, in which `items` work-items take `per_item` neighbouring elements each.

    A work-group's tile of local memory holds one block of a long line, or several short lines.
    """

    lines: int
    length: int
    items: int
    per_item: int
    group_size: int

    @staticmethod
    def fitting(lines: int, length: int, record_bytes: int, target: Target) -> Tiling | None:
        """None if the records are too large. Room is left for one more of them per work-item."""
        size = group_size(target)
        most = min(_MOST_PER_ITEM, target.local_memory_bytes // 2 // (size * record_bytes) - 1)
        if most < 1:
            return None
        items = min(size, power_of_two_above(ceil_div(length, most)))
        return Tiling(lines, length, items, min(most, ceil_div(length, items)), size)

    @property
    def span(self) -> int:
        return self.items * self.per_item

    @property
    def blocks(self) -> int:
        return ceil_div(self.length, self.span)

    @property
    def groups(self) -> int:
        return ceil_div(self.lines * self.blocks * self.items, self.group_size)

    @property
    def slots(self) -> int:
        return self.group_size * self.per_item

    def cell(self, e: Emitter, slot: Index) -> tuple[Cell, Operand]:
        """What belongs in a slot of this work-group's tile, and whether there is such an element."""
        number = e.group * (self.group_size // self.items) + slot // self.span
        line, block = unflatten(number, (self.lines, self.blocks))
        along = block * self.span + slot % self.span
        exists = e.all(e.less(number, self.lines * self.blocks), e.less(along, self.length))
        return Cell(slot, line, block, along), exists

    @contextmanager
    def each_cell(self, e: Emitter) -> Iterator[Cell]:
        """Neighbouring work-items visit neighbouring elements."""
        with e.spread(self.slots) as slot:
            cell, exists = self.cell(e, slot)
            with e.when(exists):
                yield cell

    @contextmanager
    def each_doubling(self, e: Emitter) -> Iterator[Index]:
        """A loop over 1, 2, 4, ... below `items`, which must be at least 2."""
        with e.loop(self.items.bit_length() - 1) as level:
            yield (
                e.symbol(e.apply(Fn.SHIFT_LEFT, 1, e.value_of(level)), 1, self.items // 2) if level.terms else ix.of(1)
            )
