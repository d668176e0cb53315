"""A CPU's sort for comparators that just compare an integer key: a stable counting sort for each byte of it."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.compiler.choices import ceil_div
from anygpu.compiler.groups import Task
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.common.merge_sort import Key, Sorting
from anygpu.compiler.schedules.common.records import Record, buffers, each_job, emitter_for, load, position_dtype, store
from anygpu.compiler.schedules.common.scan import Scanning, scan_tasks
from anygpu.compiler.schedules.cpu.scan import scan_blocks
from anygpu.ir.functions import Fn
from anygpu.ir.graph import Value
from anygpu.ir.kernel.builder import literal
from anygpu.ir.kernel.index import Index, flatten, unflatten

# Shorter rows spend their time on the counters, and fewer elements do not repay building more kernels.
_SHORTEST_ROW = 512
_FEWEST_ELEMENTS = 1 << 16
_DIGITS = 256


def suits_radix_sort(s: Sorting) -> bool:
    return s.length >= _SHORTEST_ROW and s.rows * s.length >= _FEWEST_ELEMENTS


def radix_sort(s: Sorting, key: Key) -> list[Task]:
    tasks: list[Task] = []
    source = None
    for byte in range(key.nbytes):
        results = s.results if byte == key.nbytes - 1 else s.scratch()
        tasks += _counting_sort(s, key, byte, source, results)
        source = results
    return tasks


def _counting_sort(
    s: Sorting, key: Key, byte: int, source: Sequence[Value] | None, results: Sequence[Value]
) -> list[Task]:
    """Count each block's digits, add the counts up by digit and then by block, and deal the records out."""
    span = ceil_div(s.length, ceil_div(s.choices.busy_groups, s.rows))
    blocks, dtype = ceil_div(s.length, span), position_dtype(s.length)
    table = (s.rows, _DIGITS, blocks)
    counts, ends = Value(dtype, table), Value(dtype, table)

    def read(e: Emitter, row: Index, place: Index) -> tuple[Record, Index]:
        record = s.read(e, row, place) if source is None else load(e, buffers(e, source), row * s.length + place)
        shifted = e.apply(Fn.SHIFT_RIGHT, key.of(e, row, record), 8 * byte)
        return record, e.symbol(e.apply(Fn.AND, shifted, _DIGITS - 1), 0, _DIGITS - 1)

    counting, dealing = (emitter_for(s.group, s.choices, s.rows * blocks, 4 * s.rows * s.length) for _ in range(2))
    with each_job(e := counting, s.rows * blocks) as job:
        row, block = unflatten(job, (s.rows, blocks))
        seen = e.private_array(dtype, _DIGITS)
        with e.loop(_DIGITS) as digit:
            e.store(seen, digit, literal(0, dtype))
        with e.loop((s.length - block * span).at_most(span)) as step:
            _, digit = read(e, row, block * span + step)
            e.store(seen, digit, e.apply(Fn.ADD, e.load(seen, digit), 1))
        with e.loop(_DIGITS) as digit:
            e.store(e.buffer(counts), flatten((row, digit, block), table), e.load(seen, digit))

    lines = (s.rows, _DIGITS * blocks, 1)
    adding = Scanning(
        s.group,
        s.choices,
        lines,
        [dtype],
        identity=lambda e: [literal(0, dtype)],
        combine=lambda e, a, b: [e.apply(Fn.ADD, a[0], b[0])],
        read=lambda e, at: [e.load(e.buffer(counts), flatten(at, lines))],
    )
    sums = scan_tasks(scan_blocks, adding, lambda e, at, record: e.store(e.buffer(ends), flatten(at, lines), record[0]))

    with each_job(e := dealing, s.rows * blocks) as job:
        row, block = unflatten(job, (s.rows, blocks))
        free = e.private_array(dtype, _DIGITS)
        with e.loop(_DIGITS) as digit:
            end, count = load(e, buffers(e, [ends, counts]), flatten((row, digit, block), table))
            e.store(free, digit, e.apply(Fn.SUB, end, count))
        with e.loop((s.length - block * span).at_most(span)) as step:
            record, digit = read(e, row, block * span + step)
            place = e.load(free, digit)
            e.store(free, digit, e.apply(Fn.ADD, place, 1))
            store(e, buffers(e, results), row * s.length + e.symbol(place, 0, s.length - 1), record)
    return [counting.task("sort_count"), *sums, dealing.task("sort_deal")]
