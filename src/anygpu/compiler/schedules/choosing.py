"""This is the stage that picks a configuration for every group. Equal groups, such as a network's layers, share one."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu.compiler.cost.model import CostModel, Scope
from anygpu.compiler.groups import Group, Opaque, Region
from anygpu.compiler.schedules.common.schedule import Schedule
from anygpu.compiler.schedules.families import family_of
from anygpu.compiler.schedules.policy import Decision, Policy
from anygpu.ir.graph import ops
from anygpu.ir.graph.structure import Structure, structure_of


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """A Selection has the schedules of the first of some equal groups, in the order of their launches, each with its
    configuration.
    """

    key: Hashable  # of the groups, and of the device as their scope sees it
    structure: Structure
    picks: list[tuple[Schedule[Any], Any]]
    decisions: list[Decision | None]


class Configured(NamedTuple):
    group: Group
    structure: Structure
    selection: Selection


def choose(region: Region[Group], costs: CostModel, policy: Policy) -> Region[Configured]:
    by_scope, selections = {Scope.DEVICE: costs, Scope.WORK_GROUP: costs.within_group()}, dict[Hashable, Selection]()

    def configured(group: Group, scope: Scope, runs: int) -> Configured:
        own = structure_of([*(node.outputs[0] for node in group.anchors), *group.outputs], group.inputs)
        key = own.key, len(group.anchors), by_scope[scope]
        if key not in selections:
            picks = picks_for(group, by_scope[scope], policy)
            decisions = [policy.decision_of(each, group) if scope is Scope.DEVICE else None for each, _ in picks]
            selections[key] = Selection(key, own, picks, decisions)
        for decision in filter(None, selections[key].decisions):
            decision.runs += runs
        return Configured(group, own, selections[key])

    def inside(step: Opaque[Group], runs: int) -> Opaque[Configured]:
        turns = step.node.op.count if isinstance(step.node.op, ops.Repeat) else 1
        return Opaque(step.node, tuple(visit(each, runs * turns) for each in step.regions))

    def visit(region: Region[Group], runs: int) -> Region[Configured]:
        steps = (inside(x, runs) if isinstance(x, Opaque) else configured(x, region.scope, runs) for x in region.steps)
        return Region(region.graph, region.scope, tuple(steps))

    return visit(region, 1)


def picks_for(group: Group, costs: CostModel, policy: Policy) -> list[tuple[Schedule[Any], Any]]:
    picks = []
    for first in family_of(costs.target).schedules_for(group, costs):
        schedule: Schedule[Any] | None = first
        while schedule:
            picks.append((schedule, config := policy.pick(schedule, group, costs)))
            schedule = schedule.follow_up(config)
    return picks
