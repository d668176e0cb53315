"""The GPU family's parts."""

from anygpu.compiler.schedules.common.family import Family
from anygpu.compiler.schedules.gpu import fft, matmul, reduce, scan, scatter, sort
from anygpu.compiler.schedules.gpu.choices import GpuChoices
from anygpu.compiler.schedules.gpu.flash.schedule import schedule_flash
from anygpu.compiler.schedules.gpu.map import MAPS

FAMILY = Family(
    GpuChoices,
    MAPS,
    reduce.tiled_reduction,
    matmul.schedule_matmul,
    fft.schedule_fft,
    schedule_flash,
    scan.scan_blocks,
    sort.sort_rows,
    scatter.scatter_tasks,
)
