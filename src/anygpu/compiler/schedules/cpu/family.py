"""The CPU family: its choices, and its schedule for each kind of anchor."""

from functools import partial

from anygpu.compiler.schedules.common.family import Family
from anygpu.compiler.schedules.common.map import schedule_map, schedule_update
from anygpu.compiler.schedules.common.reduction import schedule_reduce
from anygpu.compiler.schedules.common.scan import schedule_scan
from anygpu.compiler.schedules.common.scatter import schedule_scatter
from anygpu.compiler.schedules.common.sort import schedule_sort
from anygpu.compiler.schedules.cpu.choices import CpuChoices
from anygpu.compiler.schedules.cpu.fft import schedule_fft
from anygpu.compiler.schedules.cpu.flash import schedule_flash
from anygpu.compiler.schedules.cpu.map import MAPS
from anygpu.compiler.schedules.cpu.matmul import schedule_matmul
from anygpu.compiler.schedules.cpu.reduce import tiled_reduction
from anygpu.compiler.schedules.cpu.scan import scan_blocks
from anygpu.compiler.schedules.cpu.scatter import scatter_tasks
from anygpu.compiler.schedules.cpu.sort import sort_rows
from anygpu.ir.graph import ops

FAMILY = Family(
    CpuChoices,
    {
        None: partial(schedule_map, MAPS),
        ops.Update: partial(schedule_update, MAPS),
        ops.Reduce: partial(schedule_reduce, tiled_reduction),
        ops.Dot: schedule_matmul,
        ops.Fft: schedule_fft,
        ops.Flash: schedule_flash,
        ops.Scan: partial(schedule_scan, scan_blocks),
        ops.Sort: partial(schedule_sort, sort_rows),
        ops.Scatter: partial(schedule_scatter, scatter_tasks),
    },
)
