"""Turns a Graph into steps: fuses and schedules each region, and plans loops, branches and host steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from anygpu.compiler.draft import Draft
from anygpu.compiler.fusion.grouping import fuse
from anygpu.compiler.fusion.workload import steps_per_launch, workload
from anygpu.compiler.groups import Task, updated_inputs
from anygpu.compiler.planning.lifetimes import Region
from anygpu.compiler.planning.memory import check_fits
from anygpu.compiler.schedules.choices import Chooser, one_group
from anygpu.compiler.schedules.compose.end_to_end import grid_kernel, loop_kernel
from anygpu.compiler.schedules.compose.side_by_side import Action, merge_neighbours, without_unread
from anygpu.compiler.schedules.registry import schedule
from anygpu.errors import UnsupportedError
from anygpu.ir import plan as ir
from anygpu.ir.graph import Graph, Node, ops

Slots = Sequence[ir.Slot]
Steps = tuple[ir.Step, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Planner:
    draft: Draft
    chooser: Chooser
    # Whether the steps will be laid end to end in one kernel.
    within_kernel: bool = False

    def plan(self, graph: Graph, slots: Slots, owned: Collection[ir.Slot]) -> Region:
        actions = self._actions(graph)
        region = Region(self.draft, graph, actions, slots, owned)
        for action in actions:
            if isinstance(action, Task):
                region.run(action)
            else:
                self._RULES[type(action.op)](self, region, action.op, action)
            region.finish(action)
        return region

    def _actions(self, graph: Graph) -> list[Action]:
        target = self.chooser.target
        actions: list[Action] = []
        for step in fuse(graph, target):
            check_fits(step.outputs, target)
            if isinstance(step, Node):
                actions.append(step)
            else:
                actions += schedule(step, self.chooser)
        actions = without_unread(actions, graph.results)
        return actions if self.within_kernel else merge_neighbours(actions, target)

    def _steps(self, graph: Graph, slots: Slots, owned: Collection[ir.Slot], targets: Slots) -> Steps:
        region = self.plan(graph, slots, owned)
        region.hand_over(targets)
        return tuple(region.steps)

    def _for_one_group(self) -> Planner:
        # What was tuned on the whole device says nothing about one group.
        return Planner(self.draft, Chooser(one_group(self.chooser.target)), True)

    def _enter(self, region: Region, node: Node) -> tuple[list[ir.Slot], list[ir.Slot]]:
        """The slots of a node's outputs, filled where they start from an input; and those of its other inputs."""
        updated = updated_inputs(node)
        others = [region.slot(x) for x in node.inputs[len(updated) :]]
        outputs = [region.adopt(output, region.take(x)) for output, x in zip(node.outputs, updated, strict=False)]
        return [*outputs, *map(region.allocate, node.outputs[len(updated) :])], others

    def _loop(self, region: Region, op: ops.While | ops.Repeat, node: Node) -> None:
        state, captures = self._enter(region, node)
        target, slots = self.chooser.target, [*state, *captures]
        # Lowering has made a While's test the first of its state.
        flag = state[0] if isinstance(op, ops.While) else None
        chunk = 0 if self.within_kernel else steps_per_launch(op.body, target)
        if chunk and len(slots) < target.max_kernel_arguments:
            body = self._for_one_group()._steps(op.body, slots, state, state)
            joined = loop_kernel(self.draft, target, body, state, flag)
            if len(joined.kernel.buffers) < target.max_kernel_arguments:
                with joined.launching(self.draft, region.steps, _origin(node)) as launch:
                    region.steps += _in_chunks(op, launch, chunk, state[0])
                return
        body = self._steps(op.body, slots, state, state)
        region.steps.append(ir.Repeat(op.count, body) if isinstance(op, ops.Repeat) else ir.While((), state[0], body))

    def _case(self, region: Region, op: ops.Case, node: Node) -> None:
        index, *slots = map(region.slot, node.inputs)
        given = [region.take(x) for x in node.inputs[1:] if region.can_take(x)]
        targets = [region.adopt(x, self.draft.new_slot(x)) for x in node.outputs]
        region.steps.append(ir.Branch(index, tuple(self._steps(each, slots, given, targets) for each in op.branches)))

    def _grid(self, region: Region, op: ops.Grid, node: Node) -> None:
        self._check_not_within_kernel(node)
        state, captures = self._enter(region, node)
        position = [self.draft.new_slot(x) for x in op.body.parameters[: len(op.shape)]]
        body = self._for_one_group()._steps(op.body, [*position, *state, *captures], state, state)
        target = self.chooser.target
        origin = _origin(node, flops=math.prod(op.shape) * workload(op.body, target).total)
        joined = grid_kernel(self.draft, target, body, state, dict(zip(position, op.shape, strict=True)), origin)
        with joined.launching(self.draft, region.steps, origin) as launch:
            region.steps.append(launch)

    def _host(self, region: Region, op: ops.Host, node: Node) -> None:
        self._check_not_within_kernel(node)
        outputs, inputs = map(tuple, self._enter(region, node))
        specs = op.input_specs, op.output_specs
        region.steps.append(ir.HostCall(op.target, op.config, inputs, outputs, *specs, _origin(node)))

    def _exchange(self, region: Region, op: ops.Exchange, node: Node) -> None:
        self._check_not_within_kernel(node)
        (target,), (source,) = self._enter(region, node)
        region.steps.append(ir.Exchange(target, source, op.transfers, _origin(node)))

    def _custom(self, region: Region, op: ops.Custom, node: Node) -> None:
        self._check_not_within_kernel(node)
        outputs, inputs = self._enter(region, node)
        region.steps.append(self.draft.launch(op, [*inputs, *outputs], _origin(node)))

    def _device_index(self, region: Region, op: ops.DeviceIndex, node: Node) -> None:
        self._check_not_within_kernel(node)
        region.steps.append(ir.DeviceIndex(region.allocate(node.outputs[0])))

    def _migrate(self, region: Region, op: ops.Migrate, node: Node) -> None:
        (source,), (copy,) = node.inputs, node.outputs
        slot = region.adopt(copy, self.draft.new_slot(copy))
        region.steps += (
            ir.Allocate(slot, copy.nbytes, on_host=op.to_host),
            ir.Copy(slot, region.slot(source), copy.nbytes),
        )

    def _check_not_within_kernel(self, node: Node) -> None:
        if self.within_kernel:
            where = f" at {node.source.location}" if node.source.location else ""
            raise UnsupportedError(f"Cannot run {node.source.operation or 'this operation'}{where} inside a kernel.")

    _RULES: ClassVar[dict[type[ops.Op], Callable[[Planner, Region, Any, Node], None]]] = {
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
    return ir.Origin(*node.source, flops, sum(x.nbytes for x in (*node.inputs, *node.outputs)))


def _in_chunks(op: ops.While | ops.Repeat, launch: ir.Launch, chunk: int, flag: ir.Slot) -> list[ir.Step]:
    """The kernel's argument is the most steps that it may take."""

    def taking(steps: int) -> Steps:
        return (dataclasses.replace(launch, scalars=(steps,)),)

    if isinstance(op, ops.While):
        return [ir.While(taking(chunk), flag, ())]
    whole, rest = divmod(op.count, chunk)
    return [*([ir.Repeat(whole, taking(chunk))] if whole else ()), *(taking(rest) if rest else ())]
