"""What a family of schedules consists of."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.choices import Choices
from anygpu.compiler.groups import Group, Task
from anygpu.ir.graph import ops


class Family(NamedTuple):
    choices: type[Choices]
    # By the kind of anchor, and None for a group that has none.
    schedules: Mapping[type[ops.Op] | None, Callable[[Group, Choices], Sequence[Task]]]
