"""A stable merge sort of rows: blocks are sorted in fast memory, then merged in pairs, pass after pass.

A binary search along the merge path lets any piece of a merge start by itself, so even the last
pass keeps the whole device busy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.choices import ceil_div
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.records import (
    Cursor,
    Record,
    Tiling,
    buffers,
    each_job,
    emitter_for,
    load,
    position_dtype,
    select,
    smaller,
    store,
)
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Value
from anygpu.ir.kernel import Buffer, Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import literal
from anygpu.ir.kernel.index import Index, unflatten
from anygpu.ir.target import Target

# What one CPU work-item sorts by itself. It needs twice this, which stays in the second-level cache.
_CPU_BLOCK_BYTES = 128 * 1024
# What sorting an element costs on a CPU, where copying it costs 1.
_CPU_WORK = 16


@dataclass(frozen=True, slots=True)
class Sorting:
    """`read(e, row, place)` gives the records, and `less(e, row, a, b)` orders them. `results` are dense rows."""

    group: Group
    target: Target
    rows: int
    length: int
    read: Callable[[Emitter, Index, Index], Record]
    less: Callable[[Emitter, Index, Record, Record], Operand]
    results: Sequence[Value]

    @property
    def record_bytes(self) -> int:
        return sum(x.dtype.nbytes for x in self.results)

    def scratch(self) -> list[Value]:
        return [Value(x.dtype, x.shape) for x in self.results]


def merge_sort(s: Sorting) -> list[Task]:
    if s.target.family == "cpu":
        span = min(s.length, _CPU_BLOCK_BYTES // s.record_bytes)
        sort_blocks, merge_pairs = partial(_blocks_on_cpu, s, span), partial(_pass_on_cpu, s, span)
    else:
        tiling = Tiling.fitting(s.rows, s.length, s.record_bytes, s.target)
        assert tiling is not None, "the records are too large for local memory"
        span = tiling.span
        sort_blocks, merge_pairs = partial(_blocks_on_gpu, s, tiling), partial(_pass_on_gpu, s, tiling)
    passes = (ceil_div(s.length, span) - 1).bit_length()
    stages = [*(s.scratch() for _ in range(passes)), s.results]
    # The width of the runs travels in memory, so that all passes have one source and are built once.
    widths = [Value(DType.I32, ()) for _ in stages]
    e = sort_blocks(stages[0])
    if passes:
        _announce(e, widths[0], literal(1, DType.I32))
    tasks = [e.task("sort_blocks")]
    for number in range(passes):
        e = merge_pairs(stages[number], stages[number + 1], widths[number])
        _announce(e, widths[number + 1], e.apply(Fn.MUL, e.load(e.buffer(widths[number]), 0), 2))
        tasks.append(e.task("sort_merge"))
    return tasks


def _announce(e: Emitter, width: Value, blocks: Operand) -> None:
    with e.when(e.is_zero(e.group + e.item)):
        e.store(e.buffer(width), 0, blocks)


class _Merge(NamedTuple):
    """Two sorted runs side by side: from `start` to `middle` to `stop`, counted from `base` in `arrays`."""

    e: Emitter
    less: Callable[[Record, Record], Operand]
    arrays: Sequence[Buffer]
    base: Index
    start: Index
    middle: Index
    stop: Index
    limit: int  # no position is greater

    def at(self, position: Index) -> Record:
        return load(self.e, self.arrays, self.base + position)

    def split(self, position: Index) -> tuple[Index, Index]:
        """How far the merge has come in each run when it is about to write `position`."""
        e = self.e
        low = Cursor(e, self.start + (position - self.start - self.stop + self.middle).at_least(0), self.limit)
        high = Cursor(e, smaller(position, self.middle), self.limit)
        with e.forever():
            least, most = low.get(), high.get()
            e.break_unless(e.less(least - most, 0))
            guess = (least + most) // 2
            too_far = self.less(self.at(self.middle + position - guess - 1), self.at(guess))
            high.set_if(too_far, guess)
            low.set_if(e.apply(Fn.NOT, too_far), guess + 1)
        first = low.get()
        return first, self.middle + position - first

    def copy(
        self, heads: tuple[Index, Index], count: Index, arrays: Sequence[Buffer], base: Index, unroll: bool = False
    ) -> None:
        """Write the next `count` records. Past the end of both runs, the last one is repeated."""
        e = self.e
        first, second = (Cursor(e, head, self.limit + count.high) for head in heads)
        with e.loop(count, unroll=unroll) as step:
            i, j = first.get(), second.get()
            a, b = (self.at(smaller(head, self.stop - 1)) for head in (i, j))
            # Only what is strictly less overtakes, which keeps the sort stable.
            overtakes = e.apply(Fn.OR, e.less(self.middle - i, 1), self.less(b, a))
            from_second = e.all(e.less(j - self.stop, 0), overtakes)
            store(e, arrays, base + step, select(e, from_second, b, a))
            taken = e.symbol(e.convert(from_second, DType.I32), 0, 1)
            first.set(i + 1 - taken)
            second.set(j + taken)


def _pair(e: Emitter, piece: Index, width: Index, size: int, length: Index) -> tuple[Index, Index, Index]:
    """The bounds of the two runs that hold a piece of `size` records, when a run has `width` (2^k) pieces."""
    first = e.symbol(e.apply(Fn.AND, e.value_of(piece), e.value_of(width * -2)), 0, piece.high)
    return first * size, smaller((first + width) * size, length), smaller((first + width * 2) * size, length)


def _global_merge(
    e: Emitter, s: Sorting, source: Sequence[Value], width: Value, span: int, row: Index, block: Index
) -> _Merge:
    blocks = e.symbol(e.load(e.buffer(width), 0), 1, ceil_div(s.length, span))
    bounds = _pair(e, block, blocks, span, ix.of(s.length))
    return _Merge(e, partial(s.less, e, row), buffers(e, source), row * s.length, *bounds, s.length)


def _cpu_emitter(s: Sorting, span: int) -> tuple[Emitter, tuple[int, int]]:
    grid = (s.rows, ceil_div(s.length, span))
    return emitter_for(s.group, s.target, grid[0] * grid[1], s.rows * s.length * _CPU_WORK), grid


def _blocks_on_cpu(s: Sorting, span: int, results: Sequence[Value]) -> Emitter:
    """Runs double as they go back and forth between the halves of a private array."""
    e, grid = _cpu_emitter(s, span)
    halves = [e.private_array(x.dtype, 2 * span) for x in results]
    levels = (span - 1).bit_length()
    with each_job(e, grid[0] * grid[1]) as job:
        row, block = unflatten(job, grid)
        count = (s.length - block * span).at_most(span)
        with e.loop(count) as step:
            store(e, halves, step, s.read(e, row, block * span + step))
        with e.loop(levels) as level:
            width = e.symbol(e.apply(Fn.SHIFT_LEFT, 1, e.value_of(level)), 1, span)
            cursor = Cursor(e, 0, span)
            with e.forever():
                start = cursor.get()
                e.break_unless(e.less(start - count, 0))
                middle, stop = smaller(start + width, count), smaller(start + width * 2, count)
                merge = _Merge(e, partial(s.less, e, row), halves, level % 2 * span, start, middle, stop, span)
                merge.copy((start, middle), stop - start, halves, (1 - level % 2) * span + start)
                cursor.set(stop)
        with e.loop(count) as step:
            store(
                e, buffers(e, results), row * s.length + block * span + step, load(e, halves, levels % 2 * span + step)
            )
    return e


def _pass_on_cpu(s: Sorting, span: int, source: Sequence[Value], results: Sequence[Value], width: Value) -> Emitter:
    e, grid = _cpu_emitter(s, span)
    with each_job(e, grid[0] * grid[1]) as job:
        row, block = unflatten(job, grid)
        merge = _global_merge(e, s, source, width, span, row, block)
        count = (s.length - block * span).at_most(span)
        merge.copy(merge.split(block * span), count, buffers(e, results), merge.base + block * span)
    return e


def _merge_in_place(merge: _Merge, position: Index, count: int, takes_part: Operand) -> None:
    """Each work-item holds its `count` records in registers until all have read the tile."""
    e = merge.e
    held = [e.private_array(array.dtype, count) for array in merge.arrays]
    with e.when(takes_part):
        merge.copy(merge.split(position), ix.of(count), held, ix.ZERO, unroll=True)
    e.barrier()
    with e.when(takes_part), e.loop(count, unroll=True) as step:
        store(e, merge.arrays, merge.base + position + step, load(e, held, step))
    e.barrier()


def _insertion_sort(
    e: Emitter, less: Callable[[Record, Record], Operand], arrays: Sequence[Buffer], base: Index, count: Index
) -> None:
    with e.loop(count, 1) as step:
        record = load(e, arrays, base + step)
        gap = Cursor(e, step, count.high)
        with e.forever():
            place = gap.get()
            e.break_unless(e.less(0 - place, 0))
            previous = load(e, arrays, base + place - 1)
            e.break_unless(less(record, previous))
            store(e, arrays, base + place, previous)
            gap.set(place - 1)
        store(e, arrays, base + gap.get(), record)


def _write_tile(e: Emitter, tiling: Tiling, tile: Sequence[Buffer], results: Sequence[Value]) -> None:
    with tiling.each_cell(e) as cell:
        store(e, buffers(e, results), cell.line * tiling.length + cell.along, load(e, tile, cell.slot))


def _blocks_on_gpu(s: Sorting, tiling: Tiling, results: Sequence[Value]) -> Emitter:
    e = Emitter(s.group, s.target, tiling.groups)
    tile = [e.local_array(x.dtype, tiling.slots) for x in results]
    with tiling.each_cell(e) as cell:
        store(e, tile, cell.slot, s.read(e, cell.line, cell.along))
    e.barrier()
    own, takes_part = tiling.cell(e, e.item * tiling.per_item)
    less, piece = partial(s.less, e, own.line), e.item % tiling.items
    if tiling.per_item > 1:
        with e.when(takes_part):
            _insertion_sort(e, less, tile, own.slot, (s.length - own.along).at_most(tiling.per_item))
        e.barrier()
    if tiling.items > 1:
        count = (s.length - own.block * tiling.span).at_most(tiling.span)
        with tiling.each_doubling(e) as width:
            bounds = _pair(e, piece, width, tiling.per_item, count)
            merge = _Merge(e, less, tile, e.item // tiling.items * tiling.span, *bounds, tiling.span)
            _merge_in_place(merge, piece * tiling.per_item, tiling.per_item, takes_part)
    _write_tile(e, tiling, tile, results)
    return e


def _pass_on_gpu(
    s: Sorting, tiling: Tiling, source: Sequence[Value], results: Sequence[Value], width: Value
) -> Emitter:
    """A work-group finds the parts of both runs that make its block, and merges them in local memory."""
    e, span = Emitter(s.group, s.target, tiling.groups), tiling.span
    tile = [e.local_array(x.dtype, tiling.slots) for x in results]
    ends = e.local_array(position_dtype(s.length), 2)
    row, block = unflatten(e.group, (s.rows, tiling.blocks))
    whole = _global_merge(e, s, source, width, span, row, block)
    with e.spread(2) as end:
        first, _ = whole.split(((block + end) * span).at_most(s.length))
        e.store(ends, end, e.convert(e.value_of(first), ends.dtype))
    e.barrier()
    begin, finish = (e.symbol(e.load(ends, end), 0, s.length) for end in range(2))
    count = (s.length - block * span).at_most(span)
    # The clamps matter only to a comparator that is no ordering, which must not lead out of bounds.
    middle = smaller((finish - begin).at_least(0), count)
    with tiling.each_cell(e) as cell:
        in_second = whole.middle + block * span - begin + cell.slot - middle
        position = Cursor(e, smaller(in_second.at_least(0), whole.stop - 1), s.length)
        position.set_if(e.less(cell.slot - middle, 0), begin + cell.slot)
        store(e, tile, cell.slot, whole.at(position.get()))
    e.barrier()
    own, takes_part = tiling.cell(e, e.item * tiling.per_item)
    _merge_in_place(
        _Merge(e, whole.less, tile, ix.ZERO, ix.ZERO, middle, count, span), own.slot, tiling.per_item, takes_part
    )
    _write_tile(e, tiling, tile, results)
    return e
