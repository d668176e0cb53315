"""Add up the timed steps: one row for each kernel, or host step, at each place in the source."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from anygpu.ir.plan import HostCall, Launch
from anygpu.runtime.timing import CompileTime, Record, StepTime

Kind = Literal["kernel", "host", "exchange"]


@dataclass(frozen=True, slots=True)
class Label:
    kind: Kind
    program: str
    name: str  # a kernel's is the one in its dumped source
    operations: str
    location: str
    scope: str
    callers: str
    types: str


@dataclass(slots=True)
class Total:
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes_moved: int = 0


@dataclass(frozen=True, slots=True)
class Summary:
    steps: dict[Label, Total]  # the slowest first
    compilations: list[CompileTime]

    def total(self, kind: Kind) -> Total:
        own = [total for label, total in self.steps.items() if label.kind == kind]
        return Total(sum(total.calls for total in own), sum(total.seconds for total in own))


def label_of(record: StepTime) -> Label:
    step, plan = record.step, record.plan
    origin = step.origin
    where = origin.operations, origin.location, origin.scope, origin.callers, origin.types
    if isinstance(step, Launch):
        return Label("kernel", plan.name, plan.kernels[step.kernel].name, *where)
    if isinstance(step, HostCall):
        return Label("host", plan.name, f"host {step.target}", *where)
    return Label("exchange", plan.name, "between hosts", *where)


def summarise(records: Iterable[Record]) -> Summary:
    steps: dict[Label, Total] = {}
    compilations = []
    for record in records:
        if isinstance(record, CompileTime):
            compilations.append(record)
            continue
        total = steps.setdefault(label_of(record), Total())
        total.calls += 1
        total.seconds += record.seconds
        total.flops += record.step.origin.flops
        total.bytes_moved += record.step.origin.bytes_moved
    return Summary(dict(sorted(steps.items(), key=lambda item: -item[1].seconds)), compilations)
