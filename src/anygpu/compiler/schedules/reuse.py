"""This module keeps the tasks that were built for a group, so that an equal group of a later program can have them."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from anygpu.compiler.cost.launches import MOST_KEPT_KERNELS
from anygpu.compiler.groups import Task
from anygpu.compiler.schedules.choosing import Selection
from anygpu.ir.graph.nodes import Value


class Template(NamedTuple):
    """A Template has tasks on stand-ins for a Structure's values, so that it keeps no program's Graph alive."""

    values: list[Value]
    tasks: list[Task]

    def on(self, values: list[Value]) -> list[Task]:
        """Return the tasks on the values of an equal Structure, with scratch of their own."""
        twins = dict(zip(self.values, values, strict=True))
        twins |= {x: Value(*x.type) for task in self.tasks for x in task.values if x not in twins}
        return [
            replace(
                task,
                values=tuple(twins[x] for x in task.values),
                updates=tuple((twins[output], twins[source]) for output, source in task.updates),
                overwrites=tuple((twins[output], twins[source]) for output, source in task.overwrites),
            )
            for task in self.tasks
        ]


def template_for(selection: Selection) -> Template:
    """Return a selection's tasks, which are built only if no recent program had them."""
    tuned = tuple(bool(decision and decision.is_tuned) for decision in selection.decisions)
    kept = _kept_for(selection.key, tuple(repr(config) for _, config in selection.picks), tuned)
    if not kept:
        tasks = [
            replace(task, origin=replace(task.origin, is_tuned=is_tuned))
            for (schedule, config), is_tuned in zip(selection.picks, tuned, strict=True)
            for task in schedule.build(config)
        ]
        stand_ins = [Value(*x.type) for x in selection.structure.values]
        kept.append(Template(stand_ins, Template(selection.structure.values, tasks).on(stand_ins)))
    return kept[0]


@functools.lru_cache(maxsize=MOST_KEPT_KERNELS)
def _kept_for(*key: Hashable) -> list[Template]:
    return []
