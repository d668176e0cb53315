"""The schedule for each kind of anchor."""

import dataclasses
from collections.abc import Callable, Sequence

from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.choices import Chooser
from anygpu.compiler.schedules.common.map import schedule_map, schedule_update
from anygpu.compiler.schedules.common.scan import schedule_scan
from anygpu.compiler.schedules.common.scatter import schedule_scatter
from anygpu.compiler.schedules.common.sort import schedule_sort
from anygpu.compiler.schedules.gpu.matmul import schedule_matmul
from anygpu.compiler.schedules.gpu.reduce import schedule_reduce
from anygpu.ir.graph import ops

_SCHEDULES: dict[type[ops.Op], Callable[[Group, Chooser], Sequence[Task]]] = {
    ops.Reduce: schedule_reduce,
    ops.Dot: schedule_matmul,
    ops.Update: schedule_update,
    ops.Scan: schedule_scan,
    ops.Scatter: schedule_scatter,
    ops.Sort: schedule_sort,
}


def schedule(group: Group, chooser: Chooser) -> Sequence[Task]:
    """The kernels that compute a group, in order."""
    rule = _SCHEDULES[type(group.anchors[0].op)] if group.anchors else schedule_map
    return rule(group, dataclasses.replace(chooser, group=group))
