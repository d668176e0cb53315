"""This stage builds every group's kernels as they were configured, and joins those that can share a launch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from anygpu.compiler.cost.model import CostModel, Scope
from anygpu.compiler.groups import Action, Group, Opaque, Region, Task, storage, touched
from anygpu.compiler.schedules.choosing import Configured, Selection
from anygpu.compiler.schedules.compose.exchange_order import stages_around_exchanges
from anygpu.compiler.schedules.compose.horizontal_fusion import HorizontalFusion
from anygpu.compiler.schedules.compose.prologues import Prologues
from anygpu.compiler.schedules.reuse import Template, template_for
from anygpu.ir.graph.nodes import Source, Value
from anygpu.ir.graph.structure import Structure


def build(region: Region[Configured], costs: CostModel) -> Region[Task]:
    return _Builder(costs).region(region)


class _Builder:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._horizontal, self._prologues = HorizontalFusion(costs), Prologues(costs)
        self._templates: dict[Selection, Template] = {}

    def region(self, region: Region[Configured]) -> Region[Task]:
        actions: list[Action] = []
        for step in region.steps:
            if isinstance(step, Opaque):
                actions.append(Opaque(step.node, tuple(map(self.region, step.regions))))
            else:
                actions += self._tasks(*step)
        actions = _without_unread(actions, region.graph.results)
        if region.scope is Scope.DEVICE:
            stages = stages_around_exchanges(actions, region.graph, self._costs)
            merged = [action for stage in stages for action in self._horizontal.merge_neighbours(stage)]
            actions = self._prologues.absorb(merged, region.graph.results)
        return Region(region.graph, region.scope, tuple(actions))

    def _tasks(self, group: Group, own: Structure, selection: Selection) -> list[Task]:
        if selection not in self._templates:
            self._templates[selection] = template_for(selection)
        sources = [node.source for node in (*group.anchors, *own.nodes)]
        operations = ", ".join(dict.fromkeys(source.operation for source in sources if source.operation))
        _, location, scope_name, callers = next((source for source in sources if source.location), Source())
        names: dict[str, Any] = {
            "operations": operations,
            "location": location,
            "scope": scope_name,
            "callers": callers,
        }
        types = _types_of(group)
        tasks = self._templates[selection].on(own.values)
        return [replace(task, origin=replace(task.origin, types=types, **names)) for task in tasks]


def _types_of(group: Group) -> str:
    """Return the types of a group's two largest inputs, and of its first output."""
    inputs = sorted((-x.nbytes, str(x.type)) for x in group.inputs)[:2]
    return f"{', '.join(name for _, name in inputs)} -> {group.outputs[0].type}".strip()


def _without_unread(actions: Sequence[Action], results: Iterable[Value]) -> list[Action]:
    """Drop the tasks whose results nobody reads. Index ranges can show that a kernel never reads one of its inputs."""
    needed, kept = set(map(storage, results)), []
    for action in reversed(actions):
        if isinstance(action, Opaque) or not needed.isdisjoint([*action.written, *(x for x, _ in action.updates)]):
            needed.update(touched(action))
            kept.append(action)
    return kept[::-1]
