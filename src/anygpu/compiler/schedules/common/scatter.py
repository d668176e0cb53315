"""Scatters. Updates that meet at an element are combined in a fixed order, so no atomics are needed.

A CPU core takes the updates that fall in its own ranges, in order. A GPU goes through a few updates
in order, in parallel over the window; it sorts many by where they land, and combines the neighbours.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from anygpu.compiler.groups import Group, Task, storage
from anygpu.compiler.schedules.choices import (
    Chooser,
    busy_groups,
    ceil_div,
    cpu_groups,
    group_size,
    sums_by_comparing,
    vector_lanes,
)
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.merge_sort import Sorting, merge_sort
from anygpu.compiler.schedules.common.records import (
    Cursor,
    Record,
    buffers,
    each_job,
    emitter_for,
    load,
    position_dtype,
    select,
    store,
)
from anygpu.compiler.schedules.common.scan import Scanning, scan_tasks
from anygpu.compiler.schedules.cpu.radix_sort import radix_sort, suits_radix_sort
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Graph, Shape, Value, ops
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import TRUE, literal
from anygpu.ir.kernel.index import Index, Position, flatten, unflatten
from anygpu.ir.target import Target

# How many updates a GPU work-item goes through in order: always, and when the window alone fills the device.
_FEW_UPDATES = 128
_FEW_UPDATES_OF_WIDE_WINDOWS = 4096
# Every CPU core reads every start, which pays only with this much to do per update.
_SHARED_WINDOW = 16
# CPU cores own ranges of this many elements in turn, which spreads crowded neighbourhoods.
_OWNED_RANGE = 1024

# For each function of an element and an update, the one that joins two updates ahead of it.
_JOINS = {Fn.SUB: Fn.ADD} | {fn: fn for fn in (Fn.ADD, Fn.MUL, Fn.MIN, Fn.MAX, Fn.AND, Fn.OR, Fn.XOR)}


@dataclass(frozen=True, slots=True)
class _Scattering:
    """A window's axes are `moving` if its start along them varies. Windows collide only through those.

    An entry is one update at one position along the moving axes; a column is a position along the others.
    """

    group: Group
    target: Target
    op: ops.Scatter
    results: Sequence[Value]
    updates: Sequence[Value]
    starts: Sequence[Value]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def count(self) -> int:
        return self.updates[0].shape[0]

    @property
    def window(self) -> Shape:
        return self.updates[0].shape[1:]

    def is_moving(self, axis: int) -> bool:
        return axis in self.op.axes and self.window[axis] < self.shape[axis]

    def extents(self, *, moving: bool) -> Shape:
        return tuple(n if self.is_moving(axis) == moving else 1 for axis, n in enumerate(self.window))

    @property
    def entries(self) -> int:
        return self.count * math.prod(self.extents(moving=True))

    @property
    def columns(self) -> int:
        return math.prod(self.extents(moving=False))

    def locate(self, entry: Index, column: Index) -> tuple[Index, Position]:
        """The update's number, and the position in its window."""
        update, *moving = unflatten(entry, (self.count, *self.extents(moving=True)))
        return update, tuple(a + b for a, b in zip(moving, unflatten(column, self.extents(moving=False)), strict=True))

    def corner(self, e: Emitter, update: Index) -> tuple[Operand, Index]:
        """Whether an update's window fits, and if so the offset of its first element."""
        fits: Operand = TRUE
        corner = [ix.ZERO] * len(self.shape)
        for axis, starts in zip(self.op.axes, self.starts, strict=True):
            start, room = e.read(starts, (update,)), self.shape[axis] - self.window[axis]
            room = min(room, int(start.dtype.highest))
            # As unsigned, a negative start is too large.
            fits = e.all(fits, e.apply(Fn.LE, e.convert(start, start.dtype.unsigned), room))
            corner[axis] = e.symbol(start, 0, room)
        return fits, flatten(corner, self.shape)

    def key(self, e: Emitter, entry: Index) -> Operand:
        """The offset that an entry's column 0 lands at, or the result's size if it is dropped."""
        size = self.results[0].size
        update, within = self.locate(entry, ix.ZERO)
        fits, corner = self.corner(e, update)
        key = e.variable(literal(size, position_dtype(size)))
        with e.when(fits):
            e.assign([key], [e.convert(e.value_of(corner + flatten(within, self.shape)), key.dtype)])
        return e.let(key, key.dtype)

    def offset(self, e: Emitter, key: Operand, column: Index) -> Index:
        return e.symbol(key, 0, self.results[0].size - 1) + flatten(self.locate(ix.ZERO, column)[1], self.shape)

    def read(self, e: Emitter, update: Index, within: Position) -> Record:
        return [e.read(x, (update, *within)) for x in self.updates]

    def combine(self, e: Emitter, old: Record, new: Record) -> Record:
        return e.call(self.op.body, [*old, *new]) if self.op.body else new

    def apply(self, e: Emitter, offset: Index, new: Record) -> None:
        arrays = buffers(e, self.results)
        store(e, arrays, offset, self.combine(e, load(e, arrays, offset), new) if self.op.body else new)

    def place(self, e: Emitter, update: Index, within: Position) -> None:
        fits, corner = self.corner(e, update)
        with e.when(fits):
            self.apply(e, corner + flatten(within, self.shape), self.read(e, update, within))

    def task(self, e: Emitter) -> Task:
        return e.task("scatter", self.updates[0].size, bytes_moved=3 * sum(x.nbytes for x in self.updates))


def schedule_scatter(group: Group, chooser: Chooser) -> list[Task]:
    (node,) = group.anchors
    op, count = node.op, len(node.outputs)
    assert isinstance(op, ops.Scatter)
    s = _Scattering(group, chooser.target, op, node.outputs, node.inputs[count : 2 * count], node.inputs[2 * count :])
    if op.sums:
        tasks = [_sum_by_comparing(s)] if sums_by_comparing(s.entries, s.columns, s.target) else _sorted(s)
    elif s.target.family == "cpu":
        tasks = [_on_cpu(s)]
    elif op.unique:
        tasks = [_all_at_once(s)]
    else:
        wide = s.columns >= busy_groups(s.target) * group_size(s.target)
        tasks = [_in_order(s)] if s.entries <= (_FEW_UPDATES_OF_WIDE_WINDOWS if wide else _FEW_UPDATES) else _sorted(s)
    updates = tuple(zip(node.outputs, map(storage, node.inputs[:count]), strict=True))
    return [*tasks[:-1], dataclasses.replace(tasks[-1], updates=updates)]


def _on_cpu(s: _Scattering) -> Task:
    size, window_size = s.updates[0].size, math.prod(s.window)
    if s.op.unique:
        groups = min(s.count, cpu_groups(size, s.target))
    else:
        # Windows that are either equal or apart have one owner: that of their first element.
        shareable = s.entries == s.count and window_size >= _SHARED_WINDOW
        groups = min(cpu_groups(size, s.target), s.target.compute_units) if shareable else 1
    e = Emitter(s.group, s.target, groups)
    with e.share(s.count, e.group, groups) if s.op.unique else e.loop(s.count) as update:
        fits, corner = s.corner(e, update)
        owned_range = window_size * max(1, _OWNED_RANGE // window_size)
        with e.when(fits), e.when(TRUE if s.op.unique else e.is_zero(corner // owned_range % groups - e.group)):
            for within in _each_vector(e, s, s.window):
                s.apply(e, corner + flatten(within, s.shape), s.read(e, update, within))
    return s.task(e)


def _each_vector(e: Emitter, s: _Scattering, window: Shape) -> Iterator[Position]:
    """Visits each position of a window once: whole vectors along what is contiguous in the result, then the rest."""
    split = max((axis for axis, n in enumerate(window) if n < s.shape[axis]), default=0)
    run = math.prod(window[split:])
    lanes = min(vector_lanes(s.updates[0].size, s.target), 1 << (run.bit_length() - 1))
    with e.loop(math.prod(window[:split])) as row:
        leading = unflatten(row, window[:split])
        with e.loop(run // lanes) as number:
            yield (*leading, *unflatten(number * lanes + ix.lane_numbers(lanes), window[split:]))
        if run % lanes:
            with e.loop(run, run - run % lanes) as rest:
                yield (*leading, *unflatten(rest, window[split:]))


def _all_at_once(s: _Scattering) -> Task:
    size = s.updates[0].size
    e = emitter_for(s.group, s.target, size, size)
    with each_job(e, size) as flat:
        update, *within = unflatten(flat, s.updates[0].shape)
        s.place(e, update, tuple(within))
    return s.task(e)


def _in_order(s: _Scattering) -> Task:
    e = emitter_for(s.group, s.target, s.columns, s.updates[0].size)
    with each_job(e, s.columns) as column, e.loop(s.entries) as entry:
        s.place(e, *s.locate(entry, column))
    return s.task(e)


def _sum_by_comparing(s: _Scattering) -> Task:
    """The first of the entries that land together adds them all."""
    jobs = s.entries * s.columns
    e = emitter_for(s.group, s.target, jobs, s.entries * jobs)
    with each_job(e, jobs) as job:
        entry, column = unflatten(job, (s.entries, s.columns))
        key = s.key(e, entry)
        total, is_first = (
            e.variable(literal(-0.0, s.updates[0].dtype)),
            e.variable(e.apply(Fn.LT, key, s.results[0].size)),
        )
        with e.loop(s.entries) as other, e.when(e.apply(Fn.EQ, key, s.key(e, other))):
            e.assign([total], [e.apply(Fn.ADD, total, *s.read(e, *s.locate(other, column)))])
            e.assign([is_first], [e.all(is_first, e.less(entry - other, 1))])
        with e.when(is_first):
            s.apply(e, s.offset(e, key, column), [total])
    return s.task(e)


@dataclass(frozen=True, slots=True)
class _Order:
    """The entries, sorted by their keys."""

    s: _Scattering
    keys: Value
    entries: Value

    def key(self, e: Emitter, rank: Index) -> Operand:
        return e.load(e.buffer(self.keys), rank)

    def read(self, e: Emitter, rank: Index, column: Index) -> Record:
        return self.s.read(e, *self.s.locate(self.entry(e, rank), column))

    def lands_alone(self, e: Emitter, key: Operand, neighbour: Index) -> Operand:
        """Whether a key is not dropped, and the entry at rank `neighbour`, if there is one, lands elsewhere."""
        count = self.s.entries
        shared = e.all(e.within(neighbour, count), e.apply(Fn.EQ, key, self.key(e, neighbour.confined(count))))
        return e.all(e.apply(Fn.LT, key, self.s.results[0].size), e.apply(Fn.NOT, shared))

    def entry(self, e: Emitter, rank: Index) -> Index:
        return e.symbol(e.load(e.buffer(self.entries), rank), 0, self.s.entries - 1)

    @contextmanager
    def each_with_key(self, e: Emitter, first: Index, key: Operand) -> Iterator[Index]:
        """A loop over the ranks from `first` on, for as long as they have this key."""
        cursor = Cursor(e, first, self.s.entries)
        with e.forever():
            rank = cursor.get()
            e.break_unless(e.less(rank, self.s.entries))
            e.break_unless(e.apply(Fn.EQ, key, self.key(e, rank)))
            yield rank
            cursor.set(rank + 1)


def _sorted(s: _Scattering) -> list[Task]:
    size = s.results[0].size
    order = _Order(s, Value(position_dtype(size), (s.entries,)), Value(position_dtype(s.entries), (s.entries,)))

    def keyed(e: Emitter, _: Index, entry: Index) -> Record:
        return s.key(e, entry), e.convert(e.value_of(entry), order.entries.dtype)

    def less(e: Emitter, _: Index, a: Record, b: Record) -> Operand:
        return e.apply(Fn.LT, a[0], b[0])

    sorting = Sorting(s.group, s.target, 1, s.entries, keyed, less, [order.keys, order.entries])
    if suits_radix_sort(sorting):
        tasks = radix_sort(sorting, lambda e, _, record: record[0], ceil_div(size.bit_length(), 8))
    else:
        tasks = merge_sort(sorting)
    if s.op.sums:
        return [*tasks, *([_sum_neighbours(order)] if s.target.family == "cpu" else _join_neighbours(order, [Fn.ADD]))]
    if s.op.body and (joins := _joins(s.op.body)):
        return [*tasks, *_join_neighbours(order, joins)]
    return [*tasks, _apply_neighbours(order)]


def _joins(body: Graph) -> list[Fn] | None:
    """If each result is a function of its own element and update that lets updates be joined first: the joins."""
    count, joins = len(body.results), []
    for i, result in enumerate(body.results):
        if not isinstance(result.op, ops.Elementwise) or result.inputs != body.parameters[i::count]:
            return None
        if result.op.fn not in _JOINS:
            return None
        joins.append(_JOINS[result.op.fn])
    return joins


def _join_neighbours(order: _Order, joins: Sequence[Fn]) -> list[Task]:
    """A scan that starts afresh at each new key, so that any number of updates to an element stay parallel."""
    s = order.s

    def combine(e: Emitter, a: Record, b: Record) -> Record:
        joined = [e.compute(fn, x, y) for fn, x, y in zip(joins, a[1:], b[1:], strict=True)]
        return b[0], *select(e, e.apply(Fn.EQ, a[0], b[0]), joined, b[1:])

    def write(e: Emitter, at: Position, record: Record) -> None:
        with e.when(order.lands_alone(e, record[0], at[1] + 1)):
            s.apply(e, s.offset(e, record[0], at[2]), record[1:])

    scanning = Scanning(
        s.group,
        s.target,
        (1, s.entries, s.columns),
        [x.dtype for x in (order.keys, *s.updates)],
        identity=lambda e: [literal(-1, order.keys.dtype), *(literal(0, x.dtype) for x in s.updates)],
        combine=combine,
        read=lambda e, at: [order.key(e, at[1]), *order.read(e, at[1], at[2])],
    )
    return scan_tasks(scanning, write)


def _sum_neighbours(order: _Order) -> Task:
    """A CPU's way: the first of the entries with one key adds them all, in doubles."""
    s, dtype = order.s, order.s.updates[0].dtype
    wide = DType.F64 if s.target.has_f64 else dtype
    e = emitter_for(s.group, s.target, s.entries, s.updates[0].size)
    with each_job(e, s.entries) as first:
        key = order.key(e, first)
        with e.when(order.lands_alone(e, key, first - 1)):
            for column in _each_vector(e, s, s.extents(moving=False)):
                offset = e.symbol(key, 0, s.results[0].size - 1) + flatten(column, s.shape)
                total = e.variable(literal(-0.0, wide), offset.lanes)
                with order.each_with_key(e, first, key) as rank:
                    update, within = s.locate(order.entry(e, rank), ix.ZERO)
                    (term,) = s.read(e, update, tuple(a + b for a, b in zip(within, column, strict=True)))
                    e.assign([total], [e.apply(Fn.ADD, total, e.convert(term, wide))])
                s.apply(e, offset, [e.convert(total, dtype)])
    return s.task(e)


def _apply_neighbours(order: _Order) -> Task:
    """Of the entries with one key, the last replaces the element; or the first applies them all in order."""
    s = order.s
    e = emitter_for(s.group, s.target, s.entries * s.columns, s.updates[0].size)
    with each_job(e, s.entries * s.columns) as job:
        rank, column = unflatten(job, (s.entries, s.columns))
        key = order.key(e, rank)
        with e.when(order.lands_alone(e, key, rank - 1 if s.op.body else rank + 1)):
            offset = s.offset(e, key, column)
            if not s.op.body:
                s.apply(e, offset, order.read(e, rank, column))
            else:
                element = [e.variable(x) for x in load(e, buffers(e, s.results), offset)]
                with order.each_with_key(e, rank, key) as current:
                    e.assign(element, s.combine(e, element, order.read(e, current, column)))
                store(e, buffers(e, s.results), offset, element)
    return s.task(e)
