"""This module fits launches to the device, and finds those that one kernel can serve."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from anygpu.compiler.cost.launches import MOST_LAUNCHES_OF_ANY_SIZE, groups_per_launch
from anygpu.compiler.cost.model import SCALAR_ELEMENTS, CostModel
from anygpu.compiler.cost.problems import has_sequences
from anygpu.compiler.draft import Draft
from anygpu.compiler.integers import ceil_div
from anygpu.compiler.planning.any_size import for_any_size
from anygpu.compiler.planning.outer_sizes import for_any_outer_size
from anygpu.errors import UnsupportedError
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph.nodes import Graph
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Kernel, Var
from anygpu.ir.kernel.text import fingerprint
from anygpu.ir.plan import steps as ir
from anygpu.ir.plan.walk import replace_launches

# Vulkan guarantees only so many.
_MOST_GROUPS_PER_AXIS = 65_535


def fit_launches(draft: Draft, graph: Graph, costs: CostModel) -> Draft:
    """Return a draft in which no two kernels have the same structure, and each is named after its own."""
    fitter = _Fitter(draft, graph, costs)
    steps = replace_launches(draft.steps, fitter.launches)
    return replace(draft, kernels=list(fitter.kernels), steps=steps)


class _Fitter:
    def __init__(self, draft: Draft, graph: Graph, costs: CostModel) -> None:
        self.kernels: list[Kernel | ir.Code] = []
        self._draft, self._costs = draft, costs
        self._numbers: dict[Hashable, int] = {}
        self._shared: dict[Hashable, Kernel] = {}
        # What a notebook runs line by line: building takes longer than running, so one binary serves every shape.
        self._any_size = (
            len(draft.kernels) <= MOST_LAUNCHES_OF_ANY_SIZE
            and all(x.size < SCALAR_ELEMENTS for x in draft.slots)
            and all(map(_can_take_sizes, draft.kernels))
        )
        # Outer sizes make a kernel slower to build, so it takes them only if it will serve other shapes.
        self._will_vary = costs.takes_sizes and (
            len(draft.kernels) <= MOST_LAUNCHES_OF_ANY_SIZE or has_sequences(graph)
        )
        self._alike = _alike_but_for_sizes(draft, costs) if costs.takes_sizes and not self._will_vary else set()

    def launches(self, step: ir.Launch) -> Iterator[ir.Launch]:
        kernel, origin = self._draft.kernels[step.kernel], step.origin
        if isinstance(kernel, ir.Code):
            yield replace(step, kernel=self._number(kernel, kernel))
            return
        assert isinstance(kernel, Kernel)
        slots = tuple(dict.fromkeys(step.buffers))
        sharing = (kernel, *map(slots.index, step.buffers))
        if sharing not in self._shared:
            self._shared[sharing] = _with_distinct_buffers(kernel, step.buffers)
        kernel = self._shared[sharing]
        whole, share = kernel.groups, self._groups_per_launch(kernel, origin)
        kernel = _from_any_group(kernel, share) if share < whole else _on_two_axes(kernel)
        self._check_arguments(kernel, origin)
        kernel, sizes = self._with_sizes(kernel, is_shared=self._draft.kernels[step.kernel] in self._alike)
        name = self._name(kernel)
        number = self._number(name, replace(kernel, name=name))
        for first in range(0, whole, share):
            groups = min(share, whole - first)
            rows = ceil_div(groups, _MOST_GROUPS_PER_AXIS)
            scalars = (*step.scalars, *([first] if share < whole else []), *sizes)
            part = replace(
                origin,
                flops=origin.flops * groups // whole,
                bytes_moved=origin.bytes_moved * groups // whole,
                seconds=origin.seconds * groups / whole,
                floor_seconds=origin.floor_seconds * groups / whole,
            )
            yield ir.Launch(number, slots, scalars, (ceil_div(groups, rows), rows, 1), (kernel.group_size, 1, 1), part)

    def _with_sizes(self, kernel: Kernel, *, is_shared: bool) -> tuple[Kernel, tuple[int, ...]]:
        """Return a kernel with those of its sizes as arguments that cost little, and their values."""
        if self._any_size:
            return for_any_size(kernel, self._costs.target)
        is_general = is_shared or (self._will_vary and _can_take_sizes(kernel))
        return for_any_outer_size(kernel, self._costs) if is_general else (kernel, ())

    def _name(self, kernel: Kernel) -> str:
        """Return a kernel's name. Its arguments' sizes count only where they change how those are addressed."""
        limits = [(x.size >= 2**31, x.nbytes > self._costs.target.max_bound_bytes) for x in kernel.buffers]
        return f"{kernel.name}_{hashlib.sha256(f'{fingerprint(kernel)}{limits}'.encode()).hexdigest()[:10]}"

    def _number(self, key: Hashable, kernel: Kernel | ir.Code) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.kernels)
            self.kernels.append(kernel)
        return self._numbers[key]

    def _groups_per_launch(self, kernel: Kernel, origin: ir.Origin) -> int:
        share = groups_per_launch(kernel.groups, origin.seconds, self._costs)
        return share if share == kernel.groups else min(share, _MOST_GROUPS_PER_AXIS)

    def _check_arguments(self, kernel: Kernel, origin: ir.Origin) -> None:
        count, most = len(kernel.buffers) + len(kernel.scalars), self._costs.target.max_kernel_arguments
        if count > most:
            where = f" at {origin.location}" if origin.location else ""
            raise UnsupportedError(
                f"Cannot run {origin.operations}{where}: it needs {count} arrays in one kernel, "
                f"and {self._costs.target.name} allows {most}. Give it fewer operands."
            )


def _alike_but_for_sizes(draft: Draft, costs: CostModel) -> set[object]:
    """Return the kernels that differ from another only in their outer sizes."""
    kernels = [
        each for each in dict.fromkeys(x for x in draft.kernels if isinstance(x, Kernel)) if _can_take_sizes(each)
    ]
    kinds = Counter(each.name for each in kernels)
    forms: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in (each for each in kernels if kinds[each.name] > 1):
        forms[fingerprint(for_any_outer_size(kernel, costs)[0])].append(kernel)
    return {each for alike in forms.values() if len(set(map(fingerprint, alike))) > 1 for each in alike}


def _can_take_sizes(kernel: object) -> bool:
    """Return whether a kernel's sizes may be arguments. Registers and matrices need their places known."""
    is_tiled = isinstance(kernel, Kernel) and kernel.name in ("matmul", "flash") and bool(kernel.local_arrays)
    return isinstance(kernel, Kernel) and kernel.name not in ("loop", "grid", "fft", "filter") and not is_tiled


def _with_distinct_buffers(kernel: Kernel, slots: Sequence[ir.Slot]) -> Kernel:
    """Return a kernel that is passed each block once, since arguments are declared not to alias."""
    passed: dict[ir.Slot, kn.Buffer] = {}
    for slot, buffer in zip(slots, kernel.buffers, strict=True):
        if slot not in passed or buffer in kernel.written:
            passed[slot] = buffer
    if len(passed) == len(slots):
        return kernel
    binds = [kn.Bind(b, passed[slot]) for slot, b in zip(slots, kernel.buffers, strict=True) if b is not passed[slot]]
    return replace(kernel, buffers=tuple(passed.values()), body=(*binds, *kernel.body))


def _from_any_group(kernel: Kernel, groups: int) -> Kernel:
    """Return the kernel with one more argument: the number of its first group."""
    first, group = Var(DType.I32), Var(DType.I32)
    start = kn.Let(kernel.group, kn.Linear(((first, 1), (group, 1))))
    return replace(kernel, scalars=(*kernel.scalars, first), group=group, groups=groups, body=(start, *kernel.body))


def _on_two_axes(kernel: Kernel) -> Kernel:
    """Return a kernel for a rectangle of groups, of which the last few do nothing, if one axis cannot hold them all."""
    if kernel.groups <= _MOST_GROUPS_PER_AXIS:
        return kernel
    exists = kn.Let(Var(DType.BOOL), kn.IndexOp(Fn.LT, kn.Linear(((kernel.group, 1),)), kernel.groups))
    return kernel.with_body((exists, kn.If(exists.var, kernel.body)))
