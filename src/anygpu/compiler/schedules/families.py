"""Which of the two families a target has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.choices import Candidate, Choices, Offer
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.family import Family
from anygpu.ir.target import Target


def _family_of(target: Target) -> Family:
    """Importing the other would only delay a process's first program."""
    if target.family == "cpu":
        from anygpu.compiler.schedules.cpu.family import FAMILY
    else:
        from anygpu.compiler.schedules.gpu.family import FAMILY
    return FAMILY


def choices_for(
    target: Target, tuned: Mapping[str, Candidate] | None = None, offered: dict[str, Offer] | None = None
) -> Choices:
    return _family_of(target).choices(target, tuned or {}, {} if offered is None else offered)


def schedule_group(group: Group, choices: Choices) -> Sequence[Task]:
    """The kernels that compute a group, in order."""
    schedule = _family_of(choices.target).schedule_for(group)
    return schedule(group, replace(choices, group=group))
