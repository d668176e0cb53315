"""The GPU family: its choices, and its schedule for each kind of anchor."""

from functools import partial

from anygpu.compiler.schedules.common.family import Family
from anygpu.compiler.schedules.common.map import schedule_map, schedule_update
from anygpu.compiler.schedules.common.reduction import schedule_reduce
from anygpu.compiler.schedules.common.scan import schedule_scan
from anygpu.compiler.schedules.common.scatter import schedule_scatter
from anygpu.compiler.schedules.common.sort import schedule_sort
from anygpu.compiler.schedules.gpu.choices import GpuChoices
from anygpu.compiler.schedules.gpu.fft import schedule_fft
from anygpu.compiler.schedules.gpu.flash import schedule_flash
from anygpu.compiler.schedules.gpu.map import MAPS
from anygpu.compiler.schedules.gpu.matmul import schedule_matmul
from anygpu.compiler.schedules.gpu.reduce import tiled_reduction
from anygpu.compiler.schedules.gpu.scan import scan_blocks
from anygpu.compiler.schedules.gpu.scatter import scatter_tasks
from anygpu.compiler.schedules.gpu.sort import sort_rows
from anygpu.ir.graph import ops

FAMILY = Family(
    GpuChoices,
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
