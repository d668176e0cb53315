"""What all regions of one Plan share while it is being made."""

from dataclasses import dataclass, field

from anygpu.ir import plan as ir
from anygpu.ir.graph import Value, ops
from anygpu.ir.kernel import Kernel


@dataclass(slots=True)
class Draft:
    """Until the Plan is linked, a Launch's `kernel` is a position in `kernels`, and its `groups` lie on one axis."""

    # By slot: the value that it was made for, which gives its type and size.
    slots: list[Value] = field(default_factory=list)
    constants: dict[ops.Constant, ir.Slot] = field(default_factory=dict)
    kernels: list[Kernel | ops.Custom] = field(default_factory=list)
    # Whether one of them holds a whole loop or grid, and so may run long on small arrays.
    has_joined_kernels: bool = False

    def new_slot(self, like: Value) -> ir.Slot:
        self.slots.append(like)
        return len(self.slots) - 1

    def constant(self, op: ops.Constant, value: Value) -> ir.Slot:
        if op not in self.constants:
            self.constants[op] = self.new_slot(value)
        return self.constants[op]

    def launch(self, kernel: Kernel | ops.Custom, slots: list[ir.Slot], origin: ir.Origin) -> ir.Launch:
        self.kernels.append(kernel)
        if isinstance(kernel, ops.Custom):
            return ir.Launch(len(self.kernels) - 1, tuple(slots), (), kernel.groups, kernel.group_size, origin)
        return ir.Launch(
            len(self.kernels) - 1, tuple(slots), (), (kernel.groups, 1, 1), (kernel.group_size, 1, 1), origin
        )
