"""This module follows the lifetimes of a region's values: who owns a block, and when another may take it over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from anygpu.compiler.draft import Draft
from anygpu.compiler.groups import Action, Task, storage, touched
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Graph, Value
from anygpu.ir.plan import steps as ir


class Lifetimes:
    """A region may overwrite and release the `owned` slots and those that it allocates. The others are only lent."""

    def __init__(
        self,
        draft: Draft,
        graph: Graph,
        actions: Sequence[Action],
        slots: Sequence[ir.Slot],
        owned: Collection[ir.Slot],
    ) -> None:
        self.draft = draft
        self.steps: list[ir.Step] = []
        self._results = [storage(x) for x in graph.results]
        self._slots = dict(zip(graph.parameters, slots, strict=True))
        self._owned = set(owned)
        self._uses = Counter([*self._results, *(x for action in actions for x in touched(action))])
        self._release_unused(graph.parameters)

    def slot(self, value: Value) -> ir.Slot:
        """Return where a value is, to read."""
        value = storage(value)
        if value in self._slots:
            return self._slots[value]
        if isinstance(value.op, ops.Constant):
            return self.draft.constant(value.op, value)
        assert isinstance(value.op, ops.Undefined), f"{value} is read before it is made"
        return self.allocate(value)

    def allocate(self, value: Value, origin: ir.Origin | None = None) -> ir.Slot:
        return self.adopt(value, self._fresh(value, origin))

    def adopt(self, value: Value, slot: ir.Slot) -> ir.Slot:
        self._slots[value] = slot
        self._owned.add(slot)
        return slot

    def can_take(self, value: Value) -> bool:
        """Return whether the block is ours and this is its last use."""
        value = storage(value)
        return self._uses[value] == 1 and self._slots.get(value) in self._owned

    def take(self, value: Value, origin: ir.Origin | None = None) -> ir.Slot:
        """Return a block with the value's contents that the caller may change: its own if possible, else a copy."""
        value = storage(value)
        if self.can_take(value):
            self._owned.remove(self._slots[value])
            return self._slots.pop(value)
        slot = self._fresh(value, origin)
        if value.size and not isinstance(value.op, ops.Undefined):
            self.steps.append(ir.Copy(slot, self.slot(value), value.nbytes, _of_a_copy(value, origin)))
        return slot

    def run(self, task: Task) -> None:
        for output, source in task.updates:
            self.adopt(output, self.take(source, task.origin))
        before = dict(self._slots_of(task.values))
        for output, source in task.overwrites:
            if output not in self._slots and self.can_take(source):
                self.adopt(output, self.take(source))
        for output in task.written:
            if output not in self._slots:
                self.allocate(output, task.origin)
        slots = [before[x] if x in before else self.slot(x) for x in task.values]
        self.steps.append(self.draft.launch(task.kernel, slots, task.origin))

    def finish(self, action: Action) -> None:
        """Release what the action was the last to use."""
        values = touched(action)
        self._uses.subtract(values)
        self._release_unused(values)

    def results(self) -> list[ir.Slot]:
        return [self.slot(x) for x in self._results]

    def own_results(self, origin: ir.Origin) -> list[ir.Slot]:
        """End by giving each result a block of its own."""
        slots = []
        for value in self._results:
            slots.append(self.take(value, origin))
            self._uses[value] -= 1
        return slots

    def hand_over(self, targets: Sequence[ir.Slot], origin: ir.Origin) -> None:
        """End by leaving each result in its target, as a block of its own."""
        sources = self.own_results(origin)
        moves = [(target, source) for target, source in zip(targets, sources, strict=True) if target != source]
        if moves:
            self.steps.append(ir.Move(*zip(*moves, strict=True)))

    def _slots_of(self, values: Sequence[Value]) -> list[tuple[Value, ir.Slot]]:
        return [(x, self._slots[x]) for x in values if x in self._slots]

    def _fresh(self, value: Value, origin: ir.Origin | None) -> ir.Slot:
        slot = self.draft.new_slot(value)
        source = value.node.source if value.node else None
        origin = ir.Origin(f"{value.type} from {source.operation}", source.location) if source else origin
        self.steps.append(ir.Allocate(slot, value.nbytes, origin or ir.Origin()))
        return slot

    def _release_unused(self, values: Sequence[Value]) -> None:
        for value in values:
            if not self._uses[value] and self._slots.get(value) in self._owned:
                self._owned.remove(self._slots[value])
                self.steps.append(ir.Release(self._slots.pop(value)))


def _of_a_copy(value: Value, cause: ir.Origin | None) -> ir.Origin:
    costless = replace(cause or ir.Origin(), flops=0, seconds=0, floor_seconds=0, is_tuned=False)
    return replace(costless, bytes_moved=2 * value.nbytes, types=str(value.type), obstacle="")
