"""The CPU family's parts."""

from anygpu.compiler.schedules.common.family import Family
from anygpu.compiler.schedules.cpu import fft, flash, matmul, reduce, scan, scatter, sort
from anygpu.compiler.schedules.cpu.choices import CpuChoices
from anygpu.compiler.schedules.cpu.map import MAPS

FAMILY = Family(
    CpuChoices,
    MAPS,
    reduce.tiled_reduction,
    matmul.schedule_matmul,
    fft.schedule_fft,
    flash.schedule_flash,
    scan.scan_blocks,
    sort.sort_rows,
    scatter.scatter_tasks,
)
