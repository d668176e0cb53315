"""This module turns scheduled regions into steps over slots: launches, loops, branches and host steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from anygpu.compiler.cost.loops import workload
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.draft import Draft, SingleGroupKernel
from anygpu.compiler.groups import Opaque, Region, Task, updated_inputs
from anygpu.compiler.planning.lifetimes import Lifetimes
from anygpu.compiler.planning.memory import check_fits
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Node
from anygpu.ir.plan import steps as ir

Slots = Sequence[ir.Slot]


def plan_steps(region: Region[Task], donated: Collection[int], costs: CostModel, *, is_copy: bool = False) -> Draft:
    """Return a program's steps. An argument that is handed back shares its block, unless the program `is_copy`."""
    draft = Draft(slots=list(region.graph.parameters))
    main = _Planner(draft, costs).plan(region, range(len(draft.slots)), owned=donated)
    draft.result_slots = tuple(main.own_results(ir.Origin("copy")) if is_copy else main.results())
    draft.steps = tuple(main.steps)
    return draft


@dataclasses.dataclass(frozen=True, slots=True)
class _Planner:
    draft: Draft
    costs: CostModel

    def plan(self, region: Region[Task], slots: Slots, owned: Collection[ir.Slot]) -> Lifetimes:
        live = Lifetimes(self.draft, region.graph, region.steps, slots, owned)
        for action in region.steps:
            if isinstance(action, Task):
                check_fits(action.written, self.costs.target)
                live.run(action)
            else:
                check_fits(action.node.outputs, self.costs.target)
                self._RULES[type(action.node.op)](self, live, action.node.op, action)
            live.finish(action)
        return live

    def _steps(
        self, region: Region[Task], slots: Slots, owned: Collection[ir.Slot], targets: Slots, node: Node
    ) -> ir.Steps:
        live = self.plan(region, slots, owned)
        live.hand_over(targets, _origin(node))
        return tuple(live.steps)

    def _enter(self, live: Lifetimes, node: Node) -> tuple[tuple[ir.Slot, ...], tuple[ir.Slot, ...]]:
        """Return the slots of a node's outputs, filled if they start from an input, and those of its other inputs."""
        updated = updated_inputs(node)
        others = tuple(live.slot(x) for x in node.inputs[len(updated) :])
        outputs = [
            live.adopt(output, live.take(x, _origin(node))) for output, x in zip(node.outputs, updated, strict=False)
        ]
        return (*outputs, *map(live.allocate, node.outputs[len(updated) :])), others

    def _loop(self, live: Lifetimes, op: ops.While | ops.Repeat, step: Opaque[Task]) -> None:
        state, captures = self._enter(live, step.node)
        body = self._steps(step.regions[0], [*state, *captures], state, state, step.node)
        # Lowering has made a While's test the first of its state.
        flag, count = (state[0], None) if isinstance(op, ops.While) else (None, op.count)
        origin = dataclasses.replace(_origin(step.node), obstacle=op.placement.obstacle)
        if op.placement.is_resumable:
            live.steps.append(self.draft.launch(SingleGroupKernel(body, state, flag, None, True, count), [], origin))
        elif op.placement.steps_per_launch:
            launch = self.draft.launch(SingleGroupKernel(body, state, flag), [], origin)
            live.steps += _in_chunks(op, launch, op.placement.steps_per_launch, state[0])
        else:
            live.steps.append(
                ir.While((), state[0], body, origin, state) if count is None else ir.Repeat(count, body, origin)
            )

    def _case(self, live: Lifetimes, op: ops.Case, step: Opaque[Task]) -> None:
        index, *slots = map(live.slot, step.node.inputs)
        given = [live.take(x) for x in step.node.inputs[1:] if live.can_take(x)]
        targets = [live.adopt(x, self.draft.new_slot(x)) for x in step.node.outputs]
        branches = tuple(self._steps(each, slots, given, targets, step.node) for each in step.regions)
        live.steps.append(ir.Branch(index, branches, _origin(step.node)))

    def _grid(self, live: Lifetimes, op: ops.Grid, step: Opaque[Task]) -> None:
        state, captures = self._enter(live, step.node)
        axes = {self.draft.new_slot(x): length for x, length in zip(op.body.parameters, op.shape, strict=False)}
        body = self._steps(step.regions[0], [*axes, *state, *captures], state, state, step.node)
        origin = _origin(step.node, flops=math.prod(op.shape) * workload(op.body, self.costs).flops)
        live.steps.append(
            self.draft.launch(
                SingleGroupKernel(body, state, axes=axes, is_resumable=op.placement.is_resumable), [], origin
            )
        )

    def _host(self, live: Lifetimes, op: ops.Host, step: Opaque[Task]) -> None:
        outputs, inputs = self._enter(live, step.node)
        specs = op.input_specs, op.output_specs
        live.steps.append(ir.HostCall(op.target, op.config, inputs, outputs, *specs, _origin(step.node)))

    def _exchange(self, live: Lifetimes, op: ops.Exchange, step: Opaque[Task]) -> None:
        (target,), (source,) = self._enter(live, step.node)
        live.steps.append(ir.Exchange(target, source, op.transfers, _origin(step.node)))

    def _custom(self, live: Lifetimes, op: ops.Custom, step: Opaque[Task]) -> None:
        outputs, inputs = self._enter(live, step.node)
        parts, words = ((op.source,), b"") if isinstance(op.source, str) else ((), op.source)
        code = ir.Code(op.name, parts, words, builds_alone=True)
        launch = self.draft.launch(code, [*inputs, *outputs], _origin(step.node))
        live.steps.append(dataclasses.replace(launch, groups=op.groups, group_size=op.group_size))

    def _device_index(self, live: Lifetimes, op: ops.DeviceIndex, step: Opaque[Task]) -> None:
        live.steps.append(ir.DeviceIndex(live.allocate(step.node.outputs[0])))

    def _migrate(self, live: Lifetimes, op: ops.Migrate, step: Opaque[Task]) -> None:
        (source,), (copy,) = step.node.inputs, step.node.outputs
        slot = live.adopt(copy, self.draft.new_slot(copy))
        live.steps.append(ir.Allocate(slot, copy.nbytes, on_host=op.to_host))
        live.steps.append(ir.Copy(slot, live.slot(source), copy.nbytes, _origin(step.node)))

    _RULES: ClassVar[dict[type[ops.Op], Callable[[_Planner, Lifetimes, Any, Opaque[Task]], None]]] = {
        ops.While: _loop,
        ops.Repeat: _loop,
        ops.Case: _case,
        ops.Grid: _grid,
        ops.Host: _host,
        ops.Exchange: _exchange,
        ops.Custom: _custom,
        ops.DeviceIndex: _device_index,
        ops.Migrate: _migrate,
    }


def _origin(node: Node, flops: int = 0) -> ir.Origin:
    operation, location, scope, callers = node.source
    return ir.Origin(operation, location, flops, sum(x.nbytes for x in (*node.inputs, *node.outputs)), scope, callers)


def _in_chunks(op: ops.While | ops.Repeat, launch: ir.Launch, chunk: int, flag: ir.Slot) -> list[ir.Step]:
    """Return the launches of a loop's kernel, whose argument is the most steps that it may take."""

    def taking(steps: int) -> ir.Steps:
        return (dataclasses.replace(launch, scalars=(steps,)),)

    if isinstance(op, ops.While):
        return [ir.While(taking(chunk), flag, (), launch.origin)]
    whole, rest = divmod(op.count, chunk)
    return [*([ir.Repeat(whole, taking(chunk))] if whole else ()), *(taking(rest) if rest else ())]
