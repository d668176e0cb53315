"""The two families: which one a target has, and each one's schedule for each kind of anchor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from anygpu.compiler.choices import Candidate, Choices, Offer
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.map import schedule_map, schedule_update
from anygpu.compiler.schedules.common.reduction import schedule_reduce
from anygpu.compiler.schedules.common.scan import schedule_scan
from anygpu.compiler.schedules.common.scatter import schedule_scatter
from anygpu.compiler.schedules.common.sort import schedule_sort
from anygpu.compiler.schedules.cpu import fft as cpu_fft
from anygpu.compiler.schedules.cpu import flash as cpu_flash
from anygpu.compiler.schedules.cpu import map as cpu_map
from anygpu.compiler.schedules.cpu import matmul as cpu_matmul
from anygpu.compiler.schedules.cpu import reduce as cpu_reduce
from anygpu.compiler.schedules.cpu import scan as cpu_scan
from anygpu.compiler.schedules.cpu import scatter as cpu_scatter
from anygpu.compiler.schedules.cpu import sort as cpu_sort
from anygpu.compiler.schedules.cpu.choices import CpuChoices
from anygpu.compiler.schedules.gpu import fft as gpu_fft
from anygpu.compiler.schedules.gpu import flash as gpu_flash
from anygpu.compiler.schedules.gpu import map as gpu_map
from anygpu.compiler.schedules.gpu import matmul as gpu_matmul
from anygpu.compiler.schedules.gpu import reduce as gpu_reduce
from anygpu.compiler.schedules.gpu import scan as gpu_scan
from anygpu.compiler.schedules.gpu import scatter as gpu_scatter
from anygpu.compiler.schedules.gpu import sort as gpu_sort
from anygpu.compiler.schedules.gpu.choices import GpuChoices
from anygpu.ir.graph import ops
from anygpu.ir.target import Target

Schedule = Callable[[Group, Choices], Sequence[Task]]

_SCHEDULES: dict[type[Choices], dict[type[ops.Op] | None, Schedule]] = {
    CpuChoices: {
        None: partial(schedule_map, cpu_map.MAPS),
        ops.Update: partial(schedule_update, cpu_map.MAPS),
        ops.Reduce: partial(schedule_reduce, cpu_reduce.tiled_reduction),
        ops.Dot: cpu_matmul.schedule_matmul,
        ops.Fft: cpu_fft.schedule_fft,
        ops.Flash: cpu_flash.schedule_flash,
        ops.Scan: partial(schedule_scan, cpu_scan.scan_blocks),
        ops.Sort: partial(schedule_sort, cpu_sort.sort_rows),
        ops.Scatter: partial(schedule_scatter, cpu_scatter.scatter_tasks),
    },
    GpuChoices: {
        None: partial(schedule_map, gpu_map.MAPS),
        ops.Update: partial(schedule_update, gpu_map.MAPS),
        ops.Reduce: partial(schedule_reduce, gpu_reduce.tiled_reduction),
        ops.Dot: gpu_matmul.schedule_matmul,
        ops.Fft: gpu_fft.schedule_fft,
        ops.Flash: gpu_flash.schedule_flash,
        ops.Scan: partial(schedule_scan, gpu_scan.scan_blocks),
        ops.Sort: partial(schedule_sort, gpu_sort.sort_rows),
        ops.Scatter: partial(schedule_scatter, gpu_scatter.scatter_tasks),
    },
}


def choices_for(
    target: Target, tuned: Mapping[str, Candidate] | None = None, offered: dict[str, Offer] | None = None
) -> Choices:
    family = {"cpu": CpuChoices, "gpu": GpuChoices}[target.family]
    return family(target, tuned or {}, {} if offered is None else offered)


def schedule_group(group: Group, choices: Choices) -> Sequence[Task]:
    """The kernels that compute a group, in order."""
    schedule = _SCHEDULES[type(choices)][type(group.anchors[0].op) if group.anchors else None]
    return schedule(group, replace(choices, group=group))
