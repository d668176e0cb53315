"""From a Draft to a Plan: renders the kernels that are launched, and fits their launches to the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anygpu.compiler.draft import Draft
from anygpu.compiler.emit.c.renderer import MOST_GROUPS_PER_AXIS, Source
from anygpu.compiler.planning.memory import temporary_and_aliased_bytes
from anygpu.compiler.schedules.choices import SCALAR_ELEMENTS, busy_groups, ceil_div
from anygpu.errors import UnsupportedError
from anygpu.ir import kernel as kn
from anygpu.ir import plan as ir
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Program, ops
from anygpu.ir.kernel import Kernel, Var
from anygpu.ir.plan.walk import walk
from anygpu.ir.target import Target

# A third of a second on a slow integrated GPU: Windows resets one that is busy for two.
_MOST_FLOPS_PER_LAUNCH = 1 << 35
_MOST_LAUNCHES_OF_ANY_SIZE = 3


class Linker:
    def __init__(self, draft: Draft, target: Target) -> None:
        self.source = Source(target)
        self.kernels: list[Kernel] = []  # as they were rendered
        self._draft, self._target = draft, target
        self._custom_sources: dict[str, int] = {}
        self._entries: dict[ir.EntryPoint, int] = {}
        self._any_size = False

    def link(self, program: Program, steps: Sequence[ir.Step], result_slots: Sequence[ir.Slot]) -> ir.Plan:
        draft = self._draft
        # What a notebook runs line by line: building takes longer than running, so one binary serves every shape.
        self._any_size = (
            len(draft.kernels) <= _MOST_LAUNCHES_OF_ANY_SIZE
            and all(x.size < SCALAR_ELEMENTS for x in draft.slots)
            and all(isinstance(each, Kernel) for each in draft.kernels)
            and not draft.has_joined_kernels
        )
        linked = self._block(steps)
        sources = [self.source.text()] * bool(self.kernels) + list(self._custom_sources)
        entries = [replace(entry, source=entry.source - (not self.kernels)) for entry in self._entries]
        used = {*result_slots, *(slot for step, _ in walk(linked) for slot in _slots_read(step))}
        constants = [ir.Constant(slot, op.data) for op, slot in draft.constants.items() if slot in used]
        temporary, aliased = temporary_and_aliased_bytes(program, linked)
        return ir.Plan(
            program.name,
            program.arguments,
            program.results,
            tuple(result_slots),
            program.donated,
            len(draft.slots),
            tuple(constants),
            tuple(sources),
            tuple(entries),
            linked,
            temporary,
            aliased,
            program.partitioning,
        )

    def _block(self, steps: Sequence[ir.Step]) -> tuple[ir.Step, ...]:
        return tuple(linked for step in steps for linked in self._step(step))

    def _step(self, step: ir.Step) -> Iterator[ir.Step]:
        if isinstance(step, ir.Launch):
            yield from self._launch(step)
        elif isinstance(step, ir.Repeat):
            yield replace(step, body=self._block(step.body))
        elif isinstance(step, ir.While):
            yield replace(step, test=self._block(step.test), body=self._block(step.body))
        elif isinstance(step, ir.Branch):
            yield replace(step, branches=tuple(map(self._block, step.branches)))
        else:
            yield step

    def _entry(self, source: int, name: str) -> int:
        return self._entries.setdefault(ir.EntryPoint(source, name), len(self._entries))

    def _launch(self, step: ir.Launch) -> Iterator[ir.Launch]:
        kernel, origin = self._draft.kernels[step.kernel], step.origin
        if isinstance(kernel, ops.Custom):
            source = self._custom_sources.setdefault(kernel.source, 1 + len(self._custom_sources))
            yield replace(step, kernel=self._entry(source, kernel.name))
            return
        kernel, slots = _with_distinct_buffers(kernel, step.buffers)
        share = self._groups_per_launch(kernel, origin)
        pieces = range(0, kernel.groups, share)
        whole, kernel = kernel.groups, _from_any_group(kernel, share) if len(pieces) > 1 else kernel
        self._check_arguments(kernel, origin)
        self.kernels.append(kernel)
        label = " at ".join(filter(None, (origin.operations, origin.location)))
        name, sizes = self.source.add(kernel, label, any_size=self._any_size)
        for first in pieces:
            groups = min(share, whole - first)
            rows = ceil_div(groups, MOST_GROUPS_PER_AXIS)
            scalars = (*step.scalars, *([first] if len(pieces) > 1 else []), *sizes)
            part = replace(
                origin, flops=origin.flops * groups // whole, bytes_moved=origin.bytes_moved * groups // whole
            )
            grid = (ceil_div(groups, rows), rows, 1)
            yield ir.Launch(self._entry(0, name), slots, scalars, grid, step.group_size, part)

    def _groups_per_launch(self, kernel: Kernel, origin: ir.Origin) -> int:
        if origin.flops <= _MOST_FLOPS_PER_LAUNCH or self._target.family == "cpu":
            return kernel.groups
        share = max(kernel.groups * _MOST_FLOPS_PER_LAUNCH // origin.flops, 4 * busy_groups(self._target))
        return min(share, kernel.groups, MOST_GROUPS_PER_AXIS)

    def _check_arguments(self, kernel: Kernel, origin: ir.Origin) -> None:
        count, most = len(kernel.buffers) + len(kernel.scalars), self._target.max_kernel_arguments
        if count > most:
            where = f" at {origin.location}" if origin.location else ""
            raise UnsupportedError(
                f"Cannot run {origin.operations}{where}: it needs {count} arrays in one kernel, "
                f"and {self._target.name} allows {most}. Give it fewer operands."
            )


def _slots_read(step: ir.Step) -> tuple[ir.Slot, ...]:
    names = ("source", "flag", "index")
    single = tuple(getattr(step, name) for name in names if hasattr(step, name))
    return (*single, *getattr(step, "buffers", ()), *getattr(step, "inputs", ()))


def _with_distinct_buffers(kernel: Kernel, slots: Sequence[ir.Slot]) -> tuple[Kernel, tuple[ir.Slot, ...]]:
    """Arguments are declared not to alias, so a block that is read and written is passed once."""
    passed: dict[ir.Slot, kn.Buffer] = {}
    for slot, buffer in zip(slots, kernel.buffers, strict=True):
        if slot not in passed or buffer in kernel.written:
            passed[slot] = buffer
    if len(passed) == len(slots):
        return kernel, tuple(slots)
    binds = [kn.Bind(b, passed[slot]) for slot, b in zip(slots, kernel.buffers, strict=True) if b is not passed[slot]]
    return replace(kernel, buffers=tuple(passed.values()), body=(*binds, *kernel.body)), tuple(passed)


def _from_any_group(kernel: Kernel, groups: int) -> Kernel:
    """The kernel with one more argument: the number of its first group."""
    first, group = Var(DType.I32), Var(DType.I32)
    start = kn.Let(kernel.group, kn.Linear(((first, 1), (group, 1))))
    return replace(kernel, scalars=(*kernel.scalars, first), group=group, groups=groups, body=(start, *kernel.body))
